//! The files that a pod wants from Vault, as its plan stores them. Pure.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::paths::clean;
use super::template::Template;
use crate::model::config::{self, Address};
use crate::model::limits;

/// The pod's tmpfs, in its state folder. Each mounted folder is a numbered one inside it.
pub const VOLUME: &str = "vault";

/// The files that a pod wants, and how it logs in for them.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Secrets {
    pub target: Target,
    pub auth_path: String,
    pub role: String,
    /// Of the token that the pod logs in with. Empty for the API server's own.
    pub audience: String,
    /// Where the folders are mounted. The first is the shared one.
    pub folders: Vec<String>,
    pub files: Vec<SecretFile>,
    pub owner: (u32, u32),
    pub write_token: bool,
    /// Render once, and renew nothing.
    pub once: bool,
    /// How long after the pod's end its token is revoked, if it is.
    pub revoke_after: Option<Duration>,
    pub interval: Duration,
    /// The share of its life after which a secret that cannot be renewed is fetched again.
    pub threshold: f64,
}

/// Which Vault to talk to, and how.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    pub address: Address,
    pub namespace: String,
    pub skip_verify: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct SecretFile {
    pub place: Place,
    pub mode: Option<u32>,
    pub template: Template,
}

/// A file in one of the pod's folders. `path` has no `.`, `..` or empty part.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Place {
    pub folder: usize,
    pub path: String,
}

impl Secrets {
    /// No file, no login yet, and the operator's defaults.
    pub(crate) fn new(target: Target, config: &config::Vault) -> Self {
        Self {
            target,
            auth_path: String::new(),
            role: String::new(),
            audience: String::new(),
            folders: Vec::new(),
            files: Vec::new(),
            owner: (config.run_as_user, config.run_as_group),
            write_token: false,
            once: false,
            revoke_after: None,
            interval: config.render_interval.0.max(limits::VAULT_INTERVAL),
            threshold: config.lease_renewal_threshold,
        }
    }

    /// As containers see it.
    pub(crate) fn path_of(&self, place: &Place) -> String {
        let folder = self.folders.get(place.folder).map_or("", String::as_str);
        format!("{folder}/{}", place.path)
    }

    /// The place of a path as containers see it, if it is in one of the folders.
    pub fn place(&self, path: &str) -> Option<Place> {
        let path = format!("/{}", clean(path).filter(|_| path.starts_with('/'))?);
        let inside = |(folder, at): (usize, &String)| {
            Some(Place {
                folder,
                path: path.strip_prefix(at)?.strip_prefix('/')?.into(),
            })
        };
        self.folders
            .iter()
            .enumerate()
            .filter_map(inside)
            .min_by_key(|place| place.path.len())
    }
}
