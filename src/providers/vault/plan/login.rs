//! How a pod logs in. Where the agent would use a projected token, Bookend asks the API server for one like it.

use std::collections::BTreeMap;

use super::clean;
use crate::model::config::{self, AuthType};
use crate::model::pod::{Pod, ProjectedToken};
use crate::model::text;
use crate::providers::vault::annotations::{Annotations, PREFIX};
use crate::providers::vault::setup::{Method, Setup, Tls};
use crate::providers::vault::view::View;

const VOLUME_NAME: &str = "agent-service-account-token-volume-name";
const JWT_PATH: &str = "auth-config-path";
const KUBERNETES_PATH: &str = "auth-config-token-path";
/// The token that the API server adds to every pod, and that a manifest therefore does not show.
const ORDINARY_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
/// Where the injector mounts the named volume, if no container mounts it.
const AGENTS_MOUNT: &str = "/var/run/secrets/vault.hashicorp.com/serviceaccount";

/// A login method with its options, from annotations or from the agent's configuration.
pub(crate) struct Login<'a> {
    kind: &'a str,
    pub options: BTreeMap<&'static str, String>,
    /// With no path, the injector takes the first mount that has `serviceaccount` in its path, and that can be a cloud's.
    /// The agent by itself, and bank-vaults, take the token at the usual path.
    takes_first_mount: bool,
    /// What to call an option in a message.
    key: Box<dyn Fn(&str) -> String + 'a>,
}

impl<'a> Login<'a> {
    pub(crate) fn new(kind: &'a str, key: impl Fn(&str) -> String + 'a) -> Self {
        Self {
            kind,
            options: BTreeMap::new(),
            takes_first_mount: false,
            key: Box::new(key),
        }
    }

    pub(crate) fn options_of(kind: &str) -> &'static [&'static str] {
        match kind {
            "jwt" => &["role", "path"],
            "approle" => &[
                "role_id_file_path",
                "secret_id_file_path",
                "secret_id_response_wrapping_path",
            ],
            "cert" => &["name", "ca_cert", "client_cert", "client_key"],
            _ => &["role", "token_path"],
        }
    }

    pub(super) fn annotated(
        annotations: Annotations<'a>,
        config: &config::Vault,
    ) -> Result<Self, String> {
        let name = |option: &str| format!("auth-config-{}", option.replace('_', "-"));
        let usual = if config.auth_type == AuthType::Jwt {
            "jwt"
        } else {
            "kubernetes"
        };
        let kind = annotations.text("auth-type")?.unwrap_or(usual);
        let mut login = Self::new(kind, move |option| match option {
            "role" => annotations.key(option),
            _ => annotations.key(&name(option)),
        });
        login.takes_first_mount = true;
        for option in Self::options_of(kind) {
            let value = annotations
                .text(&name(option))?
                .or(annotations.text(&format!("auth-config-{option}"))?);
            login
                .options
                .extend(value.map(|value| (*option, value.into())));
        }
        login
            .options
            .extend(annotations.text("role")?.map(|role| ("role", role.into())));
        Ok(login)
    }

    fn option(&self, name: &str) -> Option<String> {
        self.options.get(name).cloned()
    }

    fn required(&self, name: &str) -> Result<String, String> {
        self.option(name)
            .ok_or_else(|| format!("{} is missing", (self.key)(name)))
    }

    /// The `cert` method may name files of its own.
    pub(crate) fn add_certificate_to(&self, tls: &mut Tls) {
        tls.authority = self.option("ca_cert").or(tls.authority.take());
        tls.certificate = self.option("client_cert").or(tls.certificate.take());
        tls.key = self.option("client_key").or(tls.key.take());
    }

    pub(crate) fn apply(&self, pod: &Pod, setup: &mut Setup) -> Result<(), String> {
        setup.agent.method = match self.kind {
            "approle" => Method::AppRole {
                role_id: self.required("role_id_file_path")?,
                secret_id: self.option("secret_id_file_path"),
                wrapping_path: self.option("secret_id_response_wrapping_path"),
            },
            "cert" => Method::Certificate {
                name: self.option("name").unwrap_or_default(),
            },
            // A jwt mount may have a default role.
            "jwt" => {
                self.with_token(pod, setup, self.option("role").unwrap_or_default(), "path")?
            }
            _ => self.with_token(pod, setup, self.required("role")?, "token_path")?,
        };
        Ok(())
    }

    fn with_token(
        &self,
        pod: &Pod,
        setup: &mut Setup,
        role: String,
        path_option: &str,
    ) -> Result<Method, String> {
        setup.secrets.role = role;
        let path = self.option(path_option);
        let is_default = |folder: &str, token: &ProjectedToken| match self.takes_first_mount {
            true => folder.contains("serviceaccount"),
            false => is_same_file(&format!("{folder}/{}", token.path), ORDINARY_TOKEN),
        };
        let cloud_tokens = &setup.agent.cloud_tokens;
        if let Some(audience) =
            audience(Annotations(pod), path.as_deref(), cloud_tokens, is_default)?
        {
            setup.secrets.audience = audience;
            return Ok(Method::ServiceAccount);
        }
        let view = View {
            pod,
            secrets: &setup.secrets,
        };
        let file = path
            .filter(|path| view.locate(path).is_ok())
            .map(Method::JwtFile);
        file.ok_or_else(|| {
            let key = (self.key)(path_option);
            format!("{key} is not a projected serviceAccountToken that a container mounts, nor a file of the agent's")
        })
    }
}

/// Whether the pod's annotations name this file as the token to log in with.
pub(crate) fn logs_in_with(pod: &Pod, file: &str) -> bool {
    [JWT_PATH, KUBERNETES_PATH]
        .iter()
        .filter_map(|key| Annotations(pod).raw(key))
        .any(|path| is_same_file(path.trim(), file))
}

/// In nearly every image /var/run is a link to /run.
fn is_same_file(one: &str, other: &str) -> bool {
    let plain = |path: &str| {
        clean(path).map(|path| {
            path.strip_prefix("var/run/")
                .map_or(path.clone(), |rest| format!("run/{rest}"))
        })
    };
    plain(one).is_some_and(|one| Some(one) == plain(other))
}

fn tokens_in<'a>(pod: &'a Pod, volume: &'a str) -> impl Iterator<Item = &'a ProjectedToken> {
    let volumes = pod
        .spec
        .volumes
        .iter()
        .filter(move |found| found.name == volume);
    volumes
        .flat_map(|volume| &volume.projected.sources)
        .filter_map(|source| source.service_account_token.as_ref())
}

/// The pod's projected tokens that its containers mount, each with the folder that it is in.
fn mounted_tokens(pod: &Pod) -> impl Iterator<Item = (&str, &ProjectedToken)> {
    let mounts = pod
        .spec
        .containers
        .iter()
        .flat_map(|container| &container.volume_mounts);
    mounts.flat_map(|mount| {
        tokens_in(pod, &mount.name).map(|token| (mount.mount_path.as_str(), token))
    })
}

/// Empty for the API server's own, and `None` if the path is no such token. As with the injector, a path wins over a
/// volume's name.
fn audience(
    annotations: Annotations<'_>,
    path: Option<&str>,
    cloud_tokens: &[ProjectedToken],
    is_default: impl Fn(&str, &ProjectedToken) -> bool,
) -> Result<Option<String>, String> {
    let pod = annotations.0;
    let volume = annotations.text(VOLUME_NAME)?;
    let in_volume: Vec<_> = volume
        .into_iter()
        .flat_map(|volume| tokens_in(pod, volume))
        .collect();
    if let Some(volume) = volume.filter(|_| in_volume.is_empty()) {
        let volume = text::quote(volume);
        return Err(format!(
            "{PREFIX}{VOLUME_NAME}: the pod has no volume {volume} with a projected serviceAccountToken"
        ));
    }

    let at_path = path.and_then(|path| {
        let in_agent = in_volume.iter().map(|token| (AGENTS_MOUNT, *token));
        let from_clouds = cloud_tokens.iter().map(|token| ("", token));
        let mut all = mounted_tokens(pod).chain(in_agent).chain(from_clouds);
        all.find(|(folder, token)| is_same_file(path, &format!("{folder}/{}", token.path)))
            .map(|(_, token)| token)
    });
    let has_ordinary = pod.spec.automount_service_account_token != Some(false);
    let names_ordinary = path.is_some_and(|path| is_same_file(path, ORDINARY_TOKEN));
    if let Some(token) = at_path {
        return Ok(Some(token.audience.clone()));
    }
    if names_ordinary && has_ordinary {
        return Ok(Some(String::new()));
    }
    if let Some(token) = in_volume.first() {
        return Ok(Some(token.audience.clone()));
    }
    if path.is_some() && !names_ordinary {
        return Ok(None);
    }
    match mounted_tokens(pod).find(|(folder, token)| path.is_none() && is_default(folder, token)) {
        Some((_, token)) => Ok(Some(token.audience.clone())),
        None if has_ordinary => Ok(Some(String::new())),
        None => Err(format!(
            "the pod has no token to log in with: remove automountServiceAccountToken: false, or set {PREFIX}{VOLUME_NAME}"
        )),
    }
}
