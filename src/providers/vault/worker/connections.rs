//! The node's connections to Vault, and which authorities each pod trusts.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::client::Client;
use crate::clients::tls::{self, Reloading, Trust};
use crate::model::config;
use crate::model::pod::Pod;
use crate::providers::vault::annotations::Annotations;
use crate::providers::vault::certificate;
use crate::providers::vault::secrets::Target;
use crate::providers::vault::setup::{Agent, Files, Tls};
use crate::providers::wall::worker::{Outside, Resolver};

/// As in the agent.
const TIMEOUT: Duration = crate::model::limits::VAULT_USUAL_CALL_TIME;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// A pod's own connections are closed after this long at rest, since there may be hundreds of pods.
const OWN_IDLE_TIME: Duration = Duration::from_secs(5);

/// What a pod's annotations say about its connections.
#[derive(Clone, Copy, Default)]
struct PodOptions {
    names_authority: bool,
    timeout: Option<Duration>,
}

impl PodOptions {
    fn of(pod: &Pod) -> Self {
        Self {
            names_authority: Annotations(pod).names_authority(),
            timeout: Annotations(pod).client_timeout(),
        }
    }
}

/// How one pod reaches Vault.
#[derive(Default)]
pub(crate) struct PodConnection {
    options: PodOptions,
    tls: Tls,
    own: Own,
    /// Used only if `own` has anything in it.
    pool: Reloading,
}

/// What sets a pod's connections apart from those that pods share.
#[derive(Default, PartialEq)]
struct Own {
    authority: Option<Vec<u8>>,
    /// A certificate and its key.
    identity: Option<Vec<u8>>,
    server_name: Option<String>,
    proxy: Option<config::Address>,
    shuns_operators_certificate: bool,
}

impl PodConnection {
    pub(crate) fn new(pod: &Pod, agent: &Agent, files: &Files) -> Self {
        let content = |path: &Option<String>| Some(files.get(path.as_ref()?)?.0.clone());
        let pair = content(&agent.tls.certificate).zip(content(&agent.tls.key));
        let mut options = PodOptions::of(pod);
        options.names_authority |= agent.tls.trusts_only_ca_file;
        let own = Own {
            authority: content(&agent.tls.authority),
            identity: pair.map(|(certificate, key)| [certificate, key].join(&b'\n')),
            server_name: agent.tls.server_name.clone(),
            proxy: agent.proxy.clone(),
            shuns_operators_certificate: false,
        };
        Self {
            options,
            tls: agent.tls.clone(),
            own,
            pool: Reloading::default(),
        }
    }

    /// For requests that the pod's own programs make. With the operator's certificate, they could log in as the node.
    pub(crate) fn without_operators_certificate(mut self) -> Self {
        self.own.shuns_operators_certificate = true;
        self
    }
}

/// Who may vouch for Vault.
#[derive(Debug, PartialEq)]
enum Authority<'a> {
    NotChecked,
    PodsOwn(&'a [u8]),
    Only(&'a Path),
    PublicAnd(Option<&'a Path>),
}

impl<'a> Authority<'a> {
    fn of(config: &'a config::Vault, target: &Target, options: PodOptions) -> Result<Self> {
        let is_narrowed = config.trust_only_ca_file || options.names_authority;
        Ok(match config.ca_file.as_deref() {
            _ if target.skip_verify => Self::NotChecked,
            Some(file) if is_narrowed => Self::Only(file),
            None if is_narrowed && target.address.url().scheme() == "https" => {
                bail!("the pod names a certificate authority, and vault.caFile is not set")
            }
            file => Self::PublicAnd(file),
        })
    }
}

/// The node's connections to Vault. Pods that have no settings of their own share these, and never a token or an answer.
pub struct Connections {
    outside: Arc<dyn Outside>,
    /// A pool for each `Authority`, so that no pod gets a connection that was checked more loosely than it asks.
    not_checked: Reloading,
    only_ca_file: Reloading,
    public: Reloading,
}

impl Connections {
    pub(crate) fn with_outside(outside: Arc<dyn Outside>) -> Self {
        Self {
            outside,
            not_checked: Reloading::default(),
            only_ca_file: Reloading::default(),
            public: Reloading::default(),
        }
    }

    pub fn client<'a>(&self, config: &config::Vault, target: &'a Target) -> Result<Client<'a>> {
        self.client_with(config, target, &PodConnection::default())
    }

    /// Checks the addresses each time, since the operator may have taken one off its list.
    pub(crate) fn client_with<'a>(
        &self,
        config: &config::Vault,
        target: &'a Target,
        pod: &PodConnection,
    ) -> Result<Client<'a>> {
        let own = &pod.own;
        ensure!(
            config.allows(&target.address),
            "{} is no longer in vault.address or vault.allowedAddresses",
            target.address
        );
        if let Some(proxy) = &own.proxy {
            ensure!(
                config.allowed_proxies.contains(proxy),
                "{proxy} is no longer in vault.allowedProxies"
            );
        }
        let authority = match &own.authority {
            Some(pem) => Authority::PodsOwn(pem),
            None => Authority::of(config, target, pod.options)?,
        };
        // Whether a pool shows the operator's certificate must not depend on which pod used it first.
        let can_share = *own == Own::default() && pod.tls.authority.is_none();
        let pool = match authority {
            Authority::NotChecked if can_share => &self.not_checked,
            Authority::Only(_) if can_share => &self.only_ca_file,
            Authority::PublicAnd(_) if can_share => &self.public,
            _ => &pod.pool,
        };
        let files = [
            &config.ca_file,
            &config.client_cert_file,
            &config.client_key_file,
        ];
        let stands_in = own.identity.is_none()
            && !own.shuns_operators_certificate
            && config.client_cert_file.is_some();
        let withheld_for = certificate::withheld_for(target, &pod.tls).filter(|_| stands_in);
        let shows_operators = stands_in && withheld_for.is_none();
        let read = |path: &Path| self.outside.read(path);
        let http = pool.get_with(&files, &read, || {
            let identity = match shows_operators {
                true => operators_identity(config, &*self.outside)?,
                false => own.identity.clone(),
            };
            self.builder(target, &authority, own, identity)
        });
        Ok(Client {
            http: http.context("cannot set up TLS for Vault")?,
            target,
            allowed: config
                .address
                .iter()
                .chain(&config.allowed_addresses)
                .cloned()
                .collect(),
            timeout: pod.options.timeout.unwrap_or(TIMEOUT),
            has_certificate: shows_operators,
            withheld_for,
            pool: None,
            server_name: own.server_name.clone(),
        })
    }

    fn builder(
        &self,
        target: &Target,
        authority: &Authority<'_>,
        own: &Own,
        identity: Option<Vec<u8>>,
    ) -> Result<reqwest::ClientBuilder> {
        let trust = match *authority {
            Authority::NotChecked => Trust::Anyone,
            Authority::PodsOwn(pem) => Trust::Only(pem),
            Authority::Only(file) => Trust::Only(&self.outside.read(file)?),
            Authority::PublicAnd(file) => Trust::Public(file),
        };
        let resolver = Resolver::new(self.outside.clone())
            .with_alias(own.server_name.as_deref(), &target.address);
        let read = |path: &Path| self.outside.read(path);
        let mut builder = tls::client(tls::config_with(&trust, identity.as_deref(), &read)?)
            .connect_timeout(CONNECT_TIMEOUT)
            .no_proxy()
            .dns_resolver(resolver);
        if let Some(proxy) = &own.proxy {
            builder = builder.proxy(reqwest::Proxy::https(proxy.url().clone())?);
        }
        if *own != Own::default() {
            builder = builder.pool_idle_timeout(OWN_IDLE_TIME);
        }
        Ok(builder)
    }
}

fn operators_identity(config: &config::Vault, outside: &dyn Outside) -> Result<Option<Vec<u8>>> {
    let (Some(certificate), Some(key)) = (&config.client_cert_file, &config.client_key_file) else {
        return Ok(None);
    };
    Ok(Some(
        [outside.read(certificate)?, outside.read(key)?].join(&b'\n'),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_public_authorities_are_left_out_where_the_operator_or_the_pod_says_so() {
        let file = Path::new("/ca");
        for (config, names_authority, want) in [
            ("caFile: /ca", false, Some(Authority::PublicAnd(Some(file)))),
            (
                "caFile: /ca, trustOnlyCaFile: true",
                false,
                Some(Authority::Only(file)),
            ),
            ("caFile: /ca", true, Some(Authority::Only(file))),
            ("", true, None),
        ] {
            let config = config::parse(format!("vault: {{{config}}}").as_bytes())
                .unwrap()
                .vault;
            let target = Target {
                address: "https://v".parse().unwrap(),
                namespace: String::new(),
                skip_verify: false,
            };
            assert_eq!(
                Authority::of(
                    &config,
                    &target,
                    PodOptions {
                        names_authority,
                        timeout: None
                    }
                )
                .ok(),
                want
            );
        }
    }
}
