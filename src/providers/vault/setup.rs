//! All that a pod asks of the agent. Annotations and the agent's own configuration files both become this. Pure.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::secrets::{Place, Secrets};
use super::template::Bytes;
use crate::model::config::Address;
use crate::model::pod::ProjectedToken;
use crate::model::text;
use crate::providers::mistake::Mistake;
use crate::providers::plan::Grant;

/// The keys among a grant's details. Version 0.1.0 knows only the first, so after a rollback it keeps the pods that need
/// no more than `Secrets`, and serves no other in the wrong way.
const PLAIN: &str = "vault";
const WITH_AGENT: &str = "vaultAgent";
const USUAL_TOKEN_MODE: u32 = 0o640;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Setup {
    pub secrets: Secrets,
    pub agent: Agent,
}

/// Each path in here is one in the agent's view.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Agent {
    /// The agent's configuration files, in the order in which they apply.
    pub config_files: Vec<String>,
    /// For a login that those files describe.
    pub cloud_tokens: Vec<ProjectedToken>,
    pub tls: Tls,
    pub proxy: Option<Address>,
    pub method: Method,
    /// The files that hold templates, by the indexes of the files that they render.
    pub sources: BTreeMap<usize, String>,
    pub commands: Vec<Command>,
    pub listener: Option<Listener>,
    pub token_files: Vec<Place>,
    /// The modes of those that have one, by their indexes.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub token_modes: BTreeMap<usize, u32>,
    /// The indexes of the files whose last content is kept beside them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub backups: BTreeSet<usize>,
    /// The folders that are in one of the pod's own emptyDirs and not in the secrets volume, by their indexes.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub empty_dirs: BTreeMap<usize, EmptyDirFolder>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct EmptyDirFolder {
    pub volume: String,
    /// Within the volume. It is empty for the top.
    pub path: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Tls {
    pub authority: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
    pub server_name: Option<String>,
    /// The pod's configuration names an authority, and `vault.caFile` stands in for it.
    pub trusts_only_ca_file: bool,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Method {
    /// `kubernetes` or `jwt`, with a token that Bookend asks the API server for.
    #[default]
    ServiceAccount,
    JwtFile(String),
    AppRole {
        role_id: String,
        secret_id: Option<String>,
        /// If set, the secret's file holds a wrapping token that has to have been made at this path.
        wrapping_path: Option<String>,
    },
    Certificate {
        name: String,
    },
}

/// What to do when a file has changed.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Command {
    /// An index into the files.
    pub file: usize,
    pub steps: Vec<Step>,
    /// It ends in `|| true`.
    pub may_fail: bool,
    /// The indexes of the steps that follow a `;`, and so run even after a failure.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after_semicolon: Vec<usize>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Step {
    Signal {
        signal: i32,
        to: Selector,
    },
    Run {
        container: String,
        command: Vec<String>,
    },
}

/// Which processes get a signal.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Selector {
    Named(String),
    NameHolds(String),
    CommandLineHolds(String),
}

impl Selector {
    /// As BusyBox does, this goes by the kernel's name for the process and by the first word of its command line.
    pub(crate) fn selects(&self, kernel_name: &str, command_line: &[String]) -> bool {
        let program = command_line.first().map_or("", String::as_str);
        let names = [
            kernel_name,
            program,
            program.rsplit('/').next().unwrap_or_default(),
        ];
        match self {
            Self::Named(name) => names.contains(&name.as_str()),
            Self::NameHolds(part) => names.iter().any(|name| name.contains(part)),
            Self::CommandLineHolds(part) => command_line.join(" ").contains(part),
        }
    }
}

impl Command {
    /// The container that it runs in, unless it only sends signals.
    pub(crate) fn container(&self) -> Option<&str> {
        self.steps.iter().find_map(|step| match step {
            Step::Run { container, .. } => Some(container.as_str()),
            Step::Signal { .. } => None,
        })
    }

    pub(crate) fn does_the_same_as(&self, other: &Self) -> bool {
        self.steps == other.steps && self.after_semicolon == other.after_semicolon
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Listener {
    pub port: u16,
    pub token: TokenUse,
}

/// When the listener gives a request the pod's token.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) enum TokenUse {
    Never,
    IfNone,
    Always,
}

/// Files of the agent's view, by their paths as the pod gave them.
pub(crate) type Files = BTreeMap<String, Bytes>;

impl Method {
    pub(crate) fn check_kind(kind: &str) -> Result<(), Mistake> {
        match kind {
            "kubernetes" | "jwt" | "approle" | "cert" => Ok(()),
            _ => Err(Mistake::needs_injector(format!(
                "the login {} is not supported, as kubernetes, jwt, approle and cert are;",
                text::quote(kind)
            ))),
        }
    }
}

impl TokenUse {
    pub(crate) fn parse(value: &str) -> Option<Self> {
        match text::boolean(value) {
            Some(true) => Some(Self::IfNone),
            Some(false) => Some(Self::Never),
            None => (value == "force").then_some(Self::Always),
        }
    }
}

impl Agent {
    /// The files that have to be read before a login.
    pub(crate) fn paths(&self) -> Vec<&String> {
        let of_login = match &self.method {
            Method::JwtFile(path) => vec![path],
            Method::AppRole {
                role_id, secret_id, ..
            } => [role_id].into_iter().chain(secret_id).collect(),
            Method::ServiceAccount | Method::Certificate { .. } => Vec::new(),
        };
        let of_tls = [&self.tls.authority, &self.tls.certificate, &self.tls.key]
            .into_iter()
            .flatten();
        self.config_files
            .iter()
            .chain(of_tls)
            .chain(of_login)
            .chain(self.sources.values())
            .collect()
    }
}

impl Setup {
    pub(crate) fn plain(secrets: Secrets) -> Self {
        Self {
            secrets,
            agent: Agent::default(),
        }
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.agent == Agent::default()
    }

    pub(crate) fn of(grant: &Grant) -> Option<Self> {
        grant
            .detail(PLAIN)
            .map(Self::plain)
            .or_else(|| grant.detail(WITH_AGENT))
    }

    pub(crate) fn store_in(&self, grant: &mut Grant) -> Result<(), String> {
        match self.is_plain() {
            true => grant.set_detail(PLAIN, &self.secrets),
            false => grant.set_detail(WITH_AGENT, self),
        }
    }

    /// The place of a path, if it is in the secrets volume, whose size and number of files are bounded.
    pub(crate) fn place_in_secrets(&self, path: &str) -> Option<Place> {
        let place = self.secrets.place(path)?;
        (!self.agent.empty_dirs.contains_key(&place.folder)).then_some(place)
    }

    /// Where the pod's token is written.
    pub(crate) fn token_places(&self) -> Vec<Place> {
        let usual = self.secrets.write_token.then(|| Place {
            folder: 0,
            path: "token".into(),
        });
        usual
            .into_iter()
            .chain(self.agent.token_files.iter().cloned())
            .collect()
    }

    pub(crate) fn token_mode(&self, place: &Place) -> u32 {
        let index = self.agent.token_files.iter().position(|file| file == place);
        let mode = index.and_then(|index| self.agent.token_modes.get(&index));
        mode.copied().unwrap_or(USUAL_TOKEN_MODE)
    }

    /// As containers see them.
    pub(crate) fn file_paths(&self) -> Vec<String> {
        let places = self.secrets.files.iter().map(|file| file.place.clone());
        places
            .chain(self.token_places())
            .map(|place| self.secrets.path_of(&place))
            .collect()
    }
}
