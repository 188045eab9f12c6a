//! Reads the kubelet's kubeconfig, and the files that it names.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{Config, Kubeconfig};
use serde_json::{Map, Value};

use crate::clients::tls;
use crate::host;
use crate::model::yaml;

/// The keys that name a file, each with the key that holds such a file's content.
const CLUSTER_FILES: [(&str, &str); 1] = [("certificate-authority", "certificate-authority-data")];
const USER_FILES: [(&str, &str); 2] = [
    ("client-certificate", "client-certificate-data"),
    ("client-key", "client-key-data"),
];

/// Where the kubelet's kubeconfig is.
pub(crate) enum Location {
    /// At this path, as Bookend itself sees it.
    Own(PathBuf),
    /// At the first of these paths that exists on the host. One list serves nodes of different kinds.
    Host(Vec<PathBuf>),
}

impl Location {
    pub(super) fn load(&self) -> Result<Snapshot> {
        match self {
            Self::Own(path) => Snapshot::load(path),
            Self::Host(paths) => host::in_host_mounts(|| Ok(load_first(paths)))
                .context("cannot look for the kubelet's kubeconfig")?,
        }
    }
}

fn load_first(paths: &[PathBuf]) -> Result<Snapshot> {
    // A folder is what kubelet leaves where some DaemonSet has mounted a path that did not exist.
    let path = paths.iter().find(|path| path.is_file()).with_context(|| {
        format!("this node has no kubeconfig at any of {paths:?}; add the kubelet's to kubelet.searchPaths in the chart, or to --host-kubeconfig")
    })?;
    Snapshot::load(path)
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(path) => path.display().fmt(f),
            Self::Host(_) => f.write_str("the kubelet's kubeconfig"),
        }
    }
}

/// The current context of a kubeconfig, with the content of its files in place of their names. Two of these are equal
/// unless something has changed on disk, as it does when kubelet rotates its certificate.
#[derive(Clone, PartialEq)]
pub(super) struct Snapshot {
    cluster: Map<String, Value>,
    user: Map<String, Value>,
}

impl Snapshot {
    fn load(path: &Path) -> Result<Self> {
        let read = || Self::parse(&std::fs::read(path)?);
        let mut snapshot = read().with_context(|| {
            format!(
                "cannot use the kubeconfig {} (run as root and give --kubeconfig the kubelet's: \
                 /var/lib/kubelet/kubeconfig on AKS and EKS, /etc/kubernetes/kubelet.conf with kubeadm)",
                path.display()
            )
        })?;
        let folder = path.parent().unwrap_or(Path::new("/"));
        snapshot.take_in_files(folder).with_context(|| {
            format!(
                "{} names a file that has to be there, at the same path",
                path.display()
            )
        })?;
        Ok(snapshot)
    }

    /// kube's own reader would quote the file in its errors, and the file may hold a token.
    fn parse(bytes: &[u8]) -> Result<Self> {
        let file = yaml::read(bytes)?.pop().context("it is empty")?.value;
        let context = Value::from(entry(&file, "context", &file["current-context"])?);
        let cluster = entry(&file, "cluster", &context["cluster"])?;
        let user = entry(&file, "user", &context["user"])?;
        ensure!(cluster.contains_key("server"), "it names no server");
        Ok(Self { cluster, user })
    }

    fn take_in_files(&mut self, folder: &Path) -> Result<()> {
        take_in(&mut self.cluster, &CLUSTER_FILES, folder)?;
        take_in(&mut self.user, &USER_FILES, folder)?;
        if let Some(Value::String(path)) = self.user.remove("tokenFile") {
            let token = tls::read(&folder.join(path))?;
            self.user.insert(
                "token".into(),
                String::from_utf8_lossy(&token).trim().into(),
            );
        }
        let command = self
            .user
            .get_mut("exec")
            .and_then(|exec| exec.get_mut("command"));
        if let Some(Value::String(command)) = command
            && command.contains('/')
        {
            *command = folder.join(&command).display().to_string();
        }
        Ok(())
    }

    pub(super) fn authority(&self) -> Option<String> {
        let encoded = self.cluster.get("certificate-authority-data")?.as_str()?;
        String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()
    }

    pub(super) fn has_exec_plugin(&self) -> bool {
        self.user.contains_key("exec")
    }

    /// Uses a certificate that the exec plugin printed.
    pub(super) fn use_certificate(&mut self, certificate: &str, key: &str) {
        self.user.insert(
            "client-certificate-data".into(),
            BASE64_STANDARD.encode(certificate).into(),
        );
        self.user
            .insert("client-key-data".into(), BASE64_STANDARD.encode(key).into());
    }

    /// Takes the token out, since a new token needs no new connection.
    pub(super) fn take_token(&mut self) -> Option<String> {
        self.user.remove("token")?.as_str().map(str::to_owned)
    }

    /// The same server, with no credentials.
    pub(super) fn anonymous(&self) -> Self {
        Self {
            cluster: self.cluster.clone(),
            user: Map::new(),
        }
    }

    pub(super) fn config(&self) -> Result<Config> {
        let file = serde_json::json!({
            "current-context": "node",
            "contexts": [{"name": "node", "context": {"cluster": "node", "user": "node"}}],
            "clusters": [{"name": "node", "cluster": self.cluster}],
            "users": [{"name": "node", "user": self.user}],
        });
        let kubeconfig: Kubeconfig = serde_path_to_error::deserialize(file)
            .map_err(|error| anyhow::anyhow!("{} has the wrong type", error.path()))?;
        Ok(Config::try_from(kubeconfig)?)
    }
}

/// The cluster, user or context with this name, without its empty strings. With no name, the only one.
fn entry(file: &Value, kind: &str, name: &Value) -> Result<Map<String, Value>> {
    let entries = file[format!("{kind}s")]
        .as_array()
        .map(Vec::as_slice)
        .unwrap_or_default();
    let entry = match entries {
        [only] if name.is_null() || name == "" => Some(only),
        _ => entries.iter().find(|entry| entry["name"] == *name),
    };
    let entry = entry.with_context(|| format!("it has no {kind} named {name}"))?;
    let mut keys = entry[kind].as_object().cloned().unwrap_or_default();
    keys.retain(|_, value| value != "");
    Ok(keys)
}

fn take_in(section: &mut Map<String, Value>, files: &[(&str, &str)], folder: &Path) -> Result<()> {
    for (path_key, data_key) in files {
        let path = section.remove(*path_key);
        match (section.get_mut(*data_key), path) {
            // People wrap long lines.
            (Some(Value::String(data)), _) => data.retain(|letter| !letter.is_whitespace()),
            (None, Some(Value::String(path))) => {
                let content = tls::read(&folder.join(path))?;
                section.insert((*data_key).into(), BASE64_STANDARD.encode(content).into());
            }
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "
clusters:
- {name: a, cluster: {server: 'https://a'}}
- {name: b, cluster: {server: 'https://b', tls-server-name: api.test, proxy-url: ''}}
users:
- name: u
  user: {tokenFile: pki/token, exec: {command: ./aws, args: [eks], env: null, provideClusterInfo: true}}
contexts: [{name: c, context: {cluster: b, user: u}}]
";

    #[test]
    fn the_only_context_is_read_with_paths_beside_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kubeconfig");
        std::fs::write(&path, FILE).unwrap();
        std::fs::create_dir(folder.path().join("pki")).unwrap();
        std::fs::write(folder.path().join("pki/token"), "first\n").unwrap();

        let mut snapshot = Snapshot::load(&path).unwrap();
        let config = snapshot.config().unwrap();
        assert_eq!(config.cluster_url, "https://b/");
        assert_eq!(config.tls_server_name.as_deref(), Some("api.test"));
        let plugin = config.auth_info.exec.unwrap();
        assert_eq!(
            Path::new(&plugin.command.unwrap()),
            folder.path().join("aws")
        );
        assert_eq!(plugin.cluster.unwrap().server.as_deref(), Some("https://b"));

        std::fs::write(folder.path().join("pki/token"), "second").unwrap();
        assert!(Snapshot::load(&path).unwrap() != snapshot);
        assert_eq!(snapshot.take_token().as_deref(), Some("first"));
    }

    #[test]
    fn what_is_missing_is_named() {
        let error = |text: &str| Snapshot::parse(text.as_bytes()).err().unwrap().to_string();
        assert_eq!(
            error(&format!("{FILE}current-context: other")),
            "it has no context named \"other\""
        );
        assert_eq!(
            error(&FILE.replace("user: u}", "user: v}")),
            "it has no user named \"v\""
        );
        assert_eq!(error(""), "it is empty");
        assert!(error("just words").contains("no context"));
    }

    #[test]
    fn a_value_of_the_wrong_type_is_named_and_not_quoted() {
        let snapshot = Snapshot::parse(
            FILE.replace("tokenFile: pki/token", "token: 12345")
                .as_bytes(),
        )
        .unwrap();
        assert_eq!(
            snapshot.config().unwrap_err().to_string(),
            "users[0].user.token has the wrong type"
        );
    }

    #[test]
    fn the_first_file_of_a_list_is_read_and_a_list_with_none_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["missing", "folder", "first", "second"].map(|name| folder.path().join(name));
        std::fs::create_dir(&paths[1]).unwrap();
        let error = load_first(&paths).err().unwrap().to_string();
        assert!(
            error.contains("missing") && error.contains("kubelet.searchPaths"),
            "{error}"
        );

        std::fs::write(&paths[2], FILE.replace("tokenFile: pki/token", "token: t")).unwrap();
        std::fs::write(&paths[3], "").unwrap();
        assert_eq!(
            load_first(&paths).unwrap().take_token().as_deref(),
            Some("t")
        );
    }
}
