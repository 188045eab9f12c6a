//! What Vault tells of a path: its mount, how a KV store spells it, and what a token may do there.

use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::{Value, json};

use super::{Client, parse, without_query};
use crate::providers::vault::paths::clean;
use crate::providers::vault::template::{Call, Verb};
use crate::providers::vault::worker::failure::denial;

/// The KV store of version 2 that a path is in, if it is in one.
#[derive(Clone, Default)]
pub(crate) struct Kv2Mount(pub(super) Option<String>);

impl Client<'_> {
    pub(crate) async fn mount_of(&self, call: &Call, token: &str) -> Result<Kv2Mount> {
        if call.verb == Verb::Issue {
            return Ok(Kv2Mount::default());
        }
        let path = without_query(&call.path);
        let mount = self.describe_mount(path, token).await?;
        let is_kv2 = mount["type"] == "kv" && mount["options"]["version"] == "2";
        let mount = mount["path"].as_str().filter(|_| is_kv2);
        Ok(Kv2Mount(mount.map(|mount| {
            as_written(mount, path, &self.target.namespace).into()
        })))
    }

    /// Null if Vault does not tell this token.
    async fn describe_mount(&self, path: &str, token: &str) -> Result<Value> {
        let path = format!("sys/internal/ui/mounts/{path}");
        match self.send(Method::GET, &path, Some(token), None).await {
            Err(error) if denial(&error).is_some() => Ok(Value::Null),
            answer => Ok(parse(&answer?)?["data"].take()),
        }
    }

    /// Whether the call is known to make no lease, and to change nothing.
    pub(crate) async fn is_harmless(&self, call: &Call, token: &str) -> Result<bool> {
        match call.verb {
            Verb::List | Verb::Address => Ok(true),
            Verb::Write | Verb::Issue => Ok(false),
            Verb::Read => {
                let mount = self
                    .describe_mount(without_query(&call.path), token)
                    .await?;
                Ok(mount["type"] == "kv")
            }
        }
    }

    /// Whether the token's policies allow the call. `None` if it may not ask.
    pub(crate) async fn is_allowed(&self, call: &Call, token: &str) -> Result<Option<bool>> {
        let path = without_query(&call.path);
        let path = match self.mount_of(call, token).await? {
            Kv2Mount(Some(mount)) => kv2_path(path, &mount, "data"),
            Kv2Mount(None) => path.into(),
        };
        let body = json!({"paths": [clean(&path).context("that is not a Vault path")?]});
        let answer = match self.put("sys/capabilities-self", Some(token), body).await {
            Err(error) if denial(&error).is_some() => return Ok(None),
            answer => answer?,
        };
        let enough: &[&str] = match call.verb {
            Verb::Read => &["root", "read"],
            _ => &["root", "create", "update"],
        };
        let granted = answer["data"]["capabilities"].as_array();
        Ok(granted.map(|all| enough.iter().any(|one| all.contains(&json!(one)))))
    }
}

/// A mount's name as `path` has it. For a mount in a child of the request's namespace, Vault gives the whole way from the root.
fn as_written<'a>(mount: &'a str, path: &str, namespace: &str) -> &'a str {
    let within = mount
        .strip_prefix(namespace.trim_matches('/'))
        .and_then(|rest| rest.strip_prefix('/'));
    within
        .filter(|_| !format!("{path}/").starts_with(mount))
        .unwrap_or(mount)
        .trim_end_matches('/')
}

/// Puts `data` or `metadata` after the mount, unless the path has it already.
pub(super) fn kv2_path(path: &str, mount: &str, infix: &str) -> String {
    let Some(rest) = path
        .strip_prefix(mount)
        .filter(|rest| rest.is_empty() || rest.starts_with('/'))
    else {
        return path.into();
    };
    let spelt_out = ["/data/", "/metadata/", "/subkeys/"]
        .iter()
        .any(|prefix| rest.starts_with(prefix));
    if spelt_out || (infix == "metadata" && rest == "/metadata") {
        path.into()
    } else {
        format!("{mount}/{infix}{rest}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_named_from_the_requests_namespace() {
        for (mount, path, namespace, want) in [
            ("kv/", "kv/a", "", "kv"),
            ("kv/", "kv/a", "admin", "kv"),
            ("admin/team/kv/", "team/kv/a", "admin/", "team/kv"),
            ("admin/kv/", "admin/kv/a", "admin", "admin/kv"),
            ("admin/", "admin", "admin", "admin"),
        ] {
            assert_eq!(
                as_written(mount, path, namespace),
                want,
                "{mount} {path} {namespace}"
            );
        }
    }

    #[test]
    fn kv2_paths_get_their_infix_once() {
        for (path, infix, want) in [
            ("kv/a", "data", "kv/data/a"),
            ("kv/a?version=1", "data", "kv/data/a?version=1"),
            ("kv/data/a", "data", "kv/data/a"),
            ("kv/metadata/a", "data", "kv/metadata/a"),
            ("kv/database", "data", "kv/data/database"),
            ("kv", "metadata", "kv/metadata"),
            ("kv/metadata", "metadata", "kv/metadata"),
            ("kv2/a", "data", "kv2/a"),
        ] {
            assert_eq!(kv2_path(path, "kv", infix), want);
        }
    }
}
