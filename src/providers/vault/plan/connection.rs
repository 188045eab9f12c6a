//! Which Vault a pod talks to, and how. Every address has to be on one of the operator's lists.

use url::Host;

use crate::model::config::{self, Address};
use crate::model::pod::Pod;
use crate::model::text;
use crate::providers::mistake::Mistake;
use crate::providers::vault::annotations::Annotations;
use crate::providers::vault::certificate;
use crate::providers::vault::paths::clean;
use crate::providers::vault::secrets::Target;
use crate::providers::vault::setup::{Listener, Method, Setup, Tls, TokenUse};
use crate::providers::vault::view::View;

pub(crate) const LISTENER_PORT: u16 = 8200;

/// The address that the annotation `key` names, or else the operator's.
pub(crate) fn allowed_address(
    key: &str,
    named: Option<&str>,
    config: &config::Vault,
) -> Result<Address, String> {
    let Some(named) = named else {
        return config
            .address
            .clone()
            .ok_or_else(|| "vault.address is not set".into());
    };
    let not_one = |_| {
        format!(
            "{key} is {}, and must be an address such as https://vault:8200",
            text::quote(named)
        )
    };
    let address = named.parse().map_err(not_one)?;
    if !config.allows(&address) {
        return Err(format!(
            "{key}: {address} is not in vault.allowedAddresses; add it there, or remove the annotation"
        ));
    }
    Ok(address)
}

pub(super) fn target(
    annotations: Annotations<'_>,
    config: &config::Vault,
) -> Result<Target, String> {
    let root = annotations.is_blank("namespace").then_some("");
    Ok(Target {
        address: allowed_address(
            &annotations.key("service"),
            annotations.text("service")?,
            config,
        )?,
        namespace: annotations
            .text("namespace")?
            .or(root)
            .unwrap_or(&config.vault_namespace)
            .into(),
        skip_verify: annotations.is_on("tls-skip-verify")?,
    })
}

pub(super) fn auth_path(
    annotations: Annotations<'_>,
    config: &config::Vault,
) -> Result<String, String> {
    let named = annotations.parsed("auth-path", "a path such as auth/kubernetes", clean)?;
    let path = named.or(clean(&config.auth_path)).unwrap_or_default();
    listed_auth_path(path, config).map_err(|why| format!("{}: {why}", annotations.key("auth-path")))
}

/// For a login with the pod's token, where the pod has no certificate.
pub(crate) fn allowed_auth_path(path: String, config: &config::Vault) -> Result<String, String> {
    certificate::check_mount(&path, config)?;
    listed_auth_path(path, config)
}

pub(crate) fn listed_auth_path(path: String, config: &config::Vault) -> Result<String, String> {
    let mut allowed = config.allowed_auth_paths.iter().chain([&config.auth_path]);
    let is_listed = allowed.any(|allowed| clean(allowed).unwrap_or_default() == path);
    if !is_listed && (config.client_cert_file.is_some() || !config.allowed_auth_paths.is_empty()) {
        return Err(format!(
            "{path} is not in vault.allowedAuthPaths; add it there"
        ));
    }
    Ok(path)
}

fn is_encrypted(target: &Target) -> bool {
    target.address.url().scheme() == "https"
}

/// The agent gets it as `HTTPS_PROXY`, so it does nothing over plain HTTP.
pub(super) fn proxy(
    annotations: Annotations<'_>,
    config: &config::Vault,
    target: &Target,
) -> Result<Option<Address>, String> {
    let read = |value: &str| {
        value
            .parse()
            .or_else(|_| format!("http://{value}").parse())
            .ok()
    };
    let proxy: Option<Address> = annotations.parsed(
        "proxy-address",
        "an address such as http://proxy:3128",
        read,
    )?;
    match proxy.filter(|_| is_encrypted(target)) {
        Some(proxy) if !config.allowed_proxies.contains(&proxy) => Err(format!(
            "{}: {proxy} is not in vault.allowedProxies; add it there, or remove the annotation",
            annotations.key("proxy-address")
        )),
        proxy => Ok(proxy),
    }
}

pub(crate) fn annotated_tls(annotations: Annotations<'_>) -> Result<Tls, String> {
    let path = |name| Ok::<_, String>(annotations.text(name)?.map(String::from));
    // Despite its name, `ca-key` is a folder of certificates.
    let folder = path("ca-key")?.map(|folder| format!("{folder}/"));
    Ok(Tls {
        authority: path("ca-cert")?.or(folder),
        certificate: path("client-cert")?,
        key: path("client-key")?,
        server_name: path("tls-server-name")?,
        trusts_only_ca_file: false,
    })
}

/// Keeps those of the pod's settings that have an effect. Where Bookend may not read the pod's file and the operator has
/// one for that purpose, the operator's stands in. It never does for a login by certificate, nor for a server that
/// only the pod vouches for.
pub(crate) fn apply_tls(
    given: Tls,
    pod: &Pod,
    config: &config::Vault,
    setup: &mut Setup,
) -> Result<(), Mistake> {
    let target = &setup.secrets.target;
    let view = View {
        pod,
        secrets: &setup.secrets,
    };
    let is_own =
        |path: &String, has_stand_in: bool| !has_stand_in || view.is_readable(path, config);
    let is_login = matches!(setup.agent.method, Method::Certificate { .. });
    let mut tls = Tls::default();
    if is_encrypted(target) && !target.skip_verify {
        tls.authority = given
            .authority
            .filter(|path| is_own(path, config.ca_file.is_some()));
        tls.server_name = given
            .server_name
            .filter(|name| Some(name.as_str()) != target.address.url().host_str());
    }
    let has_stand_in = config.client_cert_file.is_some()
        && !is_login
        && certificate::withheld_for(target, &tls).is_none();
    let mut pair = given.certificate.iter().chain(&given.key);
    if is_encrypted(target) && pair.any(|path| is_own(path, has_stand_in)) {
        tls.certificate = given.certificate;
        tls.key = given.key;
    }
    if tls.certificate.is_some() != tls.key.is_some() || (is_login && tls.key.is_none()) {
        return Err("a client certificate, and so a cert login, needs https and the pod's own certificate and key".into());
    }
    if tls.key.is_none() {
        certificate::check_mount(&setup.secrets.auth_path, config)?;
    }
    if let Some(name) = &tls.server_name {
        check_server_name(name, setup)?;
    }
    setup.agent.tls = tls;
    Ok(())
}

/// Says so if the pod will show no certificate, though the operator has one.
pub(crate) fn note_on_certificate(setup: &Setup, config: &config::Vault) -> Option<String> {
    let target = &setup.secrets.target;
    let tls = &setup.agent.tls;
    let would_need_it =
        config.client_cert_file.is_some() && is_encrypted(target) && tls.key.is_none();
    let cause = certificate::withheld_for(target, tls).filter(|_| would_need_it)?;
    Some(certificate::say_withheld(cause))
}

/// The name takes the host's place in each URL, and resolves to that host. An IP address or a proxy would get around that.
fn check_server_name(name: &str, setup: &Setup) -> Result<(), Mistake> {
    match Host::parse(name) {
        Ok(Host::Domain(_)) if setup.agent.proxy.is_none() => Ok(()),
        Ok(Host::Domain(_)) => Err(Mistake::needs_injector(
            "tls-server-name does not work through a proxy;",
        )),
        _ => Err(format!(
            "tls-server-name is {}, and must be a host's name",
            text::quote(name)
        )
        .into()),
    }
}

pub(super) fn annotated_listener(
    annotations: Annotations<'_>,
    setup: &Setup,
) -> Result<Option<Listener>, Mistake> {
    if !annotations.is_on("agent-cache-enable")? {
        return Ok(None);
    }
    let port = annotations.parsed("agent-cache-listener-port", "a port", |port| {
        port.parse().ok()
    })?;
    let token = annotations.parsed(
        "agent-cache-use-auto-auth-token",
        "true, false or force",
        TokenUse::parse,
    )?;
    let wanted = Listener {
        port: port.unwrap_or(LISTENER_PORT),
        token: token.unwrap_or(TokenUse::IfNone),
    };
    listener(annotations.0, setup, wanted)
        .map_err(|why| why.within(annotations.key("agent-cache-enable")))
}

/// A pod that renders once has no sidecar, and so no listener.
pub(crate) fn listener(
    pod: &Pod,
    setup: &Setup,
    wanted: Listener,
) -> Result<Option<Listener>, Mistake> {
    if setup.secrets.once {
        return Ok(None);
    }
    if pod.spec.host_network {
        return Err(Mistake::needs_injector(
            "with hostNetwork, the listener would give the pod's token to the whole node;",
        ));
    }
    Ok(Some(wanted))
}
