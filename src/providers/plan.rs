//! What one pod gets from one provider, and the steps that several providers' plans share. Pure.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vecmap::VecMap;

use super::mistake::Mistake;
use super::token::TokenFile;
use crate::model::pod::{Container, Pod, ServiceAccount, Syntax};
use crate::model::{limits, text};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Plan {
    /// The pod gets nothing, for this reason.
    Nothing(String),
    /// The pod asks for what it cannot have. None of its containers start.
    Refuse(Mistake),
    Grant(Box<Grant>),
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Grant {
    pub reason: String,
    pub containers: VecMap<String, Injection>,
    /// The containers that get nothing, and why.
    pub passed_over: VecMap<String, String>,
    /// A ServiceAccount token that is kept in a file.
    pub token: Option<TokenFile>,
    /// Files that never change, by their paths in the pod's folder.
    #[serde(skip_serializing_if = "VecMap::is_empty")]
    pub files: VecMap<String, String>,
    /// What the pod's author should know, though it stops nothing.
    pub notes: Vec<String>,
    /// Of the references that the keeper is asked about, where an injection has `at_start`.
    #[serde(skip_serializing_if = "Syntax::is_default")]
    pub syntax: Syntax,
    /// What else the provider's keeper needs, under keys of the provider's own choice.
    #[serde(flatten)]
    pub details: VecMap<String, Value>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Injection {
    pub env: Vec<(String, String)>,
    pub mounts: Vec<Mount>,
    /// The container may start once the mounts exist, before there is anything in them.
    pub early: bool,
    /// The container's own spec gives it its identity, and these are only settings beside that.
    pub extras_only: bool,
    /// Folders that the container can write to. Each is a small tmpfs of its own.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scratch: Vec<String>,
    /// If set, the variables here are only for show, and the keeper gives the real ones for each start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_start: Option<AtStart>,
}

/// Which starts of a container wait for the keeper's answer.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum AtStart {
    WithReferences,
    Always,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Mount {
    pub destination: String,
    /// Relative to the pod's folder.
    pub source: String,
    pub writable: bool,
}

impl Injection {
    fn gives_nothing(&self) -> bool {
        self.env.is_empty() && self.mounts.is_empty() && self.at_start.is_none()
    }
}

impl Plan {
    pub(crate) fn grant(&self) -> Option<&Grant> {
        match self {
            Self::Grant(grant) => Some(grant),
            Self::Nothing(_) | Self::Refuse(_) => None,
        }
    }
}

impl Grant {
    pub(crate) fn detail<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        T::deserialize(self.details.get(key)?).ok()
    }

    pub(crate) fn set_detail(&mut self, key: &str, detail: &impl Serialize) -> Result<(), String> {
        let detail = serde_json::to_value(detail).map_err(|error| error.to_string())?;
        self.details.insert(key.into(), detail);
        Ok(())
    }

    /// Gives each container what `inject` says, except those that the annotation `skip_key` lists.
    pub(super) fn serve(
        &mut self,
        pod: &Pod,
        skip_key: &str,
        inject: impl Fn(&Container) -> Injection,
    ) {
        let skipped = text::names(pod.annotation(skip_key).unwrap_or_default());
        let unknown = skipped.iter().filter(|name| pod.container(name).is_none());
        for name in unknown.take(8).map(|name| text::quote(name)) {
            self.notes.push(format!(
                "{skip_key} names {name}, which is no container of this pod"
            ));
        }
        for container in pod.all_containers().take(limits::CONTAINERS) {
            let name = container.name.clone();
            let injection = inject(container);
            if skipped.contains(&name.as_str()) {
                self.passed_over
                    .insert(name, format!("it is in {skip_key}"));
            } else if injection.gives_nothing() {
                let why = "its spec has the variables and the mount already";
                self.passed_over.insert(name, why.into());
            } else {
                self.containers.insert(name, injection);
            }
        }
    }
}

/// Whether every container is `served`, but for those that the annotation `skip_key` lists, and at least one is.
pub(super) fn all_are_served(
    pod: &Pod,
    skip_key: &str,
    served: impl Fn(&Container) -> bool,
) -> bool {
    let skipped = text::names(pod.annotation(skip_key).unwrap_or_default());
    let mut wanting = pod
        .all_containers()
        .take(limits::CONTAINERS + 1)
        .filter(|container| !skipped.contains(&container.name.as_str()))
        .peekable();
    wanting.peek().is_some() && wanting.all(served)
}

/// Checks an annotation's value that is passed on, in a variable or a request.
pub fn checked<'a>(key: &str, value: &'a str) -> Result<&'a str, String> {
    if value.len() > limits::VALUE_BYTES {
        return Err(format!(
            "{} is over the limit of {} bytes",
            text::clip(key, 120),
            limits::VALUE_BYTES
        ));
    }
    if value.contains(char::is_control) {
        return Err(format!(
            "{} holds a control character",
            text::clip(key, 120)
        ));
    }
    Ok(value)
}

/// The seconds in the annotation `key`, of the pod or else of its ServiceAccount.
pub(super) fn token_seconds(
    key: &str,
    pod: &Pod,
    account: &ServiceAccount,
) -> Result<Option<u64>, String> {
    let Some(value) = pod.annotation(key).or(account.annotation(key)) else {
        return Ok(None);
    };
    let most = *limits::TOKEN_SECONDS.end();
    let seconds = value.trim().parse().ok().filter(|seconds| *seconds <= most);
    let mistake = || {
        format!(
            "{key} is {}, and must be a number of seconds up to {most}",
            text::quote(value)
        )
    };
    seconds.map(Some).ok_or_else(mistake)
}

/// A read-only mount of a token's folder, unless the container has one of its own there.
pub(super) fn token_mount(container: &Container, destination: &str, source: &str) -> Option<Mount> {
    let mount = || Mount {
        destination: destination.into(),
        source: source.into(),
        writable: false,
    };
    (!container.mounts_at(destination)).then(mount)
}
