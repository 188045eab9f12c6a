//! The files that the agent's container would see. Pure.
//!
//! Every path that a pod gives is looked up here, and never on the host. A path leads to a key of an object in the pod's
//! own namespace, to a file in one of the pod's own emptyDirs or secrets folders, or nowhere.

use super::annotations::Annotations;
use super::paths::clean;
use super::secrets::{Place, Secrets};
use super::setup::EmptyDirFolder;
use crate::model::object::{Contents, ObjectKind, ObjectName};
use crate::model::pod::{KeyToPath, ObjectVolume, Pod, Volume, VolumeMount};
use crate::model::{config, limits, quantity, text};
use crate::providers::Change;
use crate::providers::mistake::Mistake;

pub(super) const CONFIGS: &str = "/vault/configs";
const TOKEN_MOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The annotations that name an object, each with its kind and its folder.
const NAMED_OBJECTS: [(&str, ObjectKind, &str); 3] = [
    ("tls-secret", ObjectKind::Secret, "/vault/tls"),
    ("agent-extra-secret", ObjectKind::Secret, "/vault/custom"),
    ("agent-configmap", ObjectKind::ConfigMap, CONFIGS),
];

#[derive(Debug, PartialEq)]
pub(crate) enum Location {
    /// With no key, all of the object's values, one after the other.
    Object {
        name: ObjectName,
        key: Option<String>,
    },
    EmptyDir {
        volume: String,
        path: String,
    },
    Secrets(Place),
    Text(String),
}

/// A file that the agent writes in an emptyDir.
pub(crate) struct InEmptyDir {
    /// Its folder, as containers see it.
    pub at: String,
    pub folder: EmptyDirFolder,
    pub name: String,
}

#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub pod: &'a Pod,
    pub secrets: &'a Secrets,
}

/// The rest of `path` below `folder`. Both are clean.
fn below<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(folder)?;
    if rest.is_empty() {
        Some(rest)
    } else {
        rest.strip_prefix('/')
    }
}

/// In nearly every image /var/run is a link to /run.
fn plain(path: &str) -> Option<String> {
    let path = clean(path)?;
    Some(
        path.strip_prefix("var/run/")
            .map_or(path.clone(), |rest| format!("run/{rest}")),
    )
}

impl<'a> View<'a> {
    /// A path that ends in a slash stands for all the files of an object's folder.
    pub(crate) fn locate(self, path: &str) -> Result<Location, Mistake> {
        let quoted = text::quote(path);
        let clean_path =
            plain(path).ok_or_else(|| format!("{quoted} is not a path, or has .. in it"))?;
        let found = self
            .in_copied_mounts(&clean_path)
            .or_else(|| self.in_named_objects(&clean_path).map(Ok))
            .or_else(|| self.in_token_mount(&clean_path).map(Ok))
            .or_else(|| {
                self.secrets
                    .place(path)
                    .map(|place| Ok(Location::Secrets(place)))
            });
        let found = found.ok_or_else(|| {
            format!("{quoted} is in none of the agent's folders; see tls-secret, agent-extra-secret and agent-copy-volume-mounts")
        })?;
        match found.map_err(|why| why.after(format!("{quoted} ")))? {
            Location::Object { key: None, .. } if !path.ends_with('/') => {
                Err(format!("{quoted} is a folder").into())
            }
            location => Ok(location),
        }
    }

    fn in_named_objects(self, path: &str) -> Option<Location> {
        NAMED_OBJECTS.iter().find_map(|(annotation, kind, folder)| {
            let rest = below(&folder[1..], path)?;
            let name = Annotations(self.pod).raw(annotation)?.trim();
            in_object(*kind, name, &[], rest)
        })
    }

    fn in_token_mount(self, path: &str) -> Option<Location> {
        let rest = below(&plain(TOKEN_MOUNT)?, path)?;
        if rest == "namespace" {
            return Some(Location::Text(self.pod.metadata.namespace.clone()));
        }
        let mut mounts = self
            .pod
            .all_containers()
            .flat_map(|container| &container.volume_mounts);
        match mounts.find(|mount| plain(&mount.mount_path) == plain(TOKEN_MOUNT)) {
            Some(mount) => in_volume(self.pod.volume(&mount.name)?, rest).ok(),
            // A manifest does not show the volume that the API server adds.
            None => in_object(
                ObjectKind::ConfigMap,
                ObjectName::ROOT_CERTIFICATE,
                &[],
                rest,
            )
            .filter(|_| rest == "ca.crt"),
        }
    }

    fn in_copied_mounts(self, path: &str) -> Option<Result<Location, Mistake>> {
        let container = self.pod.container(
            Annotations(self.pod)
                .raw("agent-copy-volume-mounts")?
                .trim(),
        )?;
        let copied = container
            .volume_mounts
            .iter()
            .filter(|mount| !mount.mount_path.to_lowercase().contains("serviceaccount"));
        let holding =
            copied.filter_map(|mount| Some((mount, below(&plain(&mount.mount_path)?, path)?)));
        let (mount, rest) = holding.min_by_key(|(_, rest)| rest.len())?;
        Some(self.in_mount(mount, rest))
    }

    fn in_mount(self, mount: &VolumeMount, rest: &str) -> Result<Location, Mistake> {
        if !mount.sub_path_expr.is_empty() {
            return Err("is in a mount with a subPathExpr; use a subPath".into());
        }
        let inner = match (mount.sub_path.as_str(), rest) {
            ("", "") => String::new(),
            (sub_path, rest) => clean(&format!("{sub_path}/{rest}"))
                .ok_or("is in a mount whose subPath has .. in it")?,
        };
        in_volume(
            self.pod
                .volume(&mount.name)
                .ok_or("is in a volume that the pod does not have")?,
            &inner,
        )
    }

    pub(crate) fn in_empty_dir(self, file: &str) -> Option<InEmptyDir> {
        let file = clean(file).filter(|_| file.starts_with('/'))?;
        let (parent, name) = file.rsplit_once('/')?;
        let at = format!("/{parent}");
        let Ok(Location::EmptyDir { volume, path }) = self.locate(&at) else {
            return None;
        };
        // A file that is a mount of its own would not show a new file that is renamed into its place.
        let in_folder = Location::EmptyDir {
            volume: volume.clone(),
            path: clean(&format!("{path}/{name}"))?,
        };
        let is_in_folder = self.locate(&file).is_ok_and(|found| found == in_folder);
        is_in_folder.then(|| InEmptyDir {
            at,
            folder: EmptyDirFolder { volume, path },
            name: name.into(),
        })
    }

    /// What the daemon writes to a tmpfs counts as its own memory, for as long as the pod keeps a link to it.
    pub(crate) fn check_size(self, volume: &str) -> Result<(), String> {
        let found = self.pod.volume(volume);
        let empty_dir = found.and_then(|found| found.empty_dir.as_ref());
        let Some(in_memory) = empty_dir.filter(|found| !found.medium.is_empty()) else {
            return Ok(());
        };
        let most = limits::VAULT_VOLUME_BYTES;
        match quantity::parse(&in_memory.size_limit) {
            Some(size) if (1.0..=most as f64).contains(&size) => Ok(()),
            _ => Err(format!(
                "the volume {volume} is in memory, so it needs a sizeLimit of at most {}Mi",
                most >> 20
            )),
        }
    }

    /// What the pod needs before Bookend may read this object, if anything.
    pub(crate) fn change_to_read(
        self,
        object: &ObjectName,
        config: &config::Vault,
    ) -> Option<Change> {
        let mut listed = self.pod.spec.volumes.iter().flat_map(objects_in);
        let is_listed =
            listed.any(|(kind, source)| kind == object.kind && source.name == object.name);
        let is_granted = config
            .own_reads
            .covers(object.kind, &self.pod.metadata.namespace);
        (!object.is_in_every_namespace() && !is_listed && !is_granted).then(|| listing(object))
    }

    /// Whether the path leads to something that Bookend may read.
    pub(crate) fn is_readable(self, path: &str, config: &config::Vault) -> bool {
        match self.locate(path) {
            Ok(Location::Object { name, .. }) => self.change_to_read(&name, config).is_none(),
            other => other.is_ok(),
        }
    }
}

/// A node may read an object that its pod lists under `volumes`, even with no mount.
pub(crate) fn listing(object: &ObjectName) -> Change {
    let name = text::quote(&object.name);
    let source = match object.kind {
        ObjectKind::Secret => format!("secret: {{secretName: {name}}}"),
        ObjectKind::ConfigMap => format!("configMap: {{name: {name}}}"),
    };
    let volume: String = object.name.replace('.', "-").chars().take(50).collect();
    Change {
        cause: "a Secret or a ConfigMap that the pod does not list under volumes",
        why: format!(
            "a node may read {object} only if the pod lists it, or vault.ownReads has the namespace"
        ),
        lines: Some(format!(
            "spec: {{volumes: [{{name: {volume}-{}, {source}}}]}}",
            object.kind.resource()
        )),
    }
}

/// The content of a location in this object.
pub(crate) fn value_in(
    contents: &Contents,
    name: &ObjectName,
    key: Option<&str>,
) -> Result<Vec<u8>, String> {
    let Some(key) = key else {
        return Ok(Vec::from_iter(contents.values().cloned()).join(&b'\n'));
    };
    let value = contents.get(key).cloned();
    value.ok_or_else(|| format!("{name} has no key {}", text::quote(key)))
}

fn objects_in(volume: &Volume) -> impl Iterator<Item = (ObjectKind, &ObjectVolume)> {
    let projected = volume
        .projected
        .sources
        .iter()
        .map(|source| (&source.secret, &source.config_map));
    let all = projected.chain([(&volume.secret, &volume.config_map)]);
    all.flat_map(|(secret, config_map)| {
        let secret = secret.as_deref().map(|source| (ObjectKind::Secret, source));
        secret.into_iter().chain(
            config_map
                .as_deref()
                .map(|source| (ObjectKind::ConfigMap, source)),
        )
    })
}

fn in_volume(volume: &Volume, path: &str) -> Result<Location, Mistake> {
    if volume.empty_dir.is_some() && clean(&volume.name).as_ref() == Some(&volume.name) {
        return Ok(Location::EmptyDir {
            volume: volume.name.clone(),
            path: path.into(),
        });
    }
    let sources: Vec<_> = objects_in(volume).collect();
    if sources.is_empty() && volume.projected.sources.is_empty() {
        return Err(Mistake::needs_injector(format!(
            "is in the volume {}, which is no Secret, ConfigMap or emptyDir;",
            volume.name
        )));
    }
    let holding = sources.iter().filter_map(|(kind, source)| {
        Some((source, in_object(*kind, &source.name, &source.items, path)?))
    });
    let (by_item, whole): (Vec<_>, Vec<_>) =
        holding.partition(|(source, _)| !source.items.is_empty());
    if by_item.is_empty() && whole.len() > 1 {
        return Err(format!(
            "could be in several sources of the volume {}; give them items",
            volume.name
        )
        .into());
    }
    let found = by_item.into_iter().chain(whole).next();
    found.map(|(_, location)| location).ok_or_else(|| {
        format!(
            "is no key of a Secret or a ConfigMap in the volume {}",
            volume.name
        )
        .into()
    })
}

fn in_object(kind: ObjectKind, name: &str, items: &[KeyToPath], path: &str) -> Option<Location> {
    let key = match items {
        [] if path.is_empty() => None,
        [] if path.contains('/') => return None,
        [] => Some(path.to_owned()),
        _ => Some(
            items
                .iter()
                .find(|item| clean(&item.path).is_some_and(|at| at == path))?
                .key
                .clone(),
        ),
    };
    let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte));
    let name = ObjectName {
        kind,
        name: name.into(),
    };
    is_name.then_some(Location::Object { name, key })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;
    use crate::providers::vault::plan::tests::spec;

    const POD: &str = "
metadata:
  namespace: team
  annotations:
    vault.hashicorp.com/tls-secret: tls
    vault.hashicorp.com/agent-extra-secret: ../../other/secrets/theirs
    vault.hashicorp.com/agent-copy-volume-mounts: app
spec:
  containers:
  - name: app
    volumeMounts:
    - {name: host, mountPath: /host}
    - {name: work, mountPath: /work, subPath: sub}
    - {name: work, mountPath: /climbs, subPath: ../..}
    - {name: items, mountPath: /work/inner}
    - {name: whole, mountPath: /etc/one.tpl, subPath: one}
    - {name: work, mountPath: /my/serviceaccount}
  - {name: other, volumeMounts: [{name: work, mountPath: /uncopied}]}
  volumes:
  - {name: host, hostPath: {path: /}}
  - {name: work, emptyDir: {}}
  - {name: whole, configMap: {name: templates}}
  - {name: items, projected: {sources: [{secret: {name: s, items: [{key: k, path: a/b}]}}]}}";

    #[test]
    fn a_path_leads_into_the_pods_own_volumes_or_nowhere() {
        let pod = &from_yaml(POD);
        let view = View {
            pod,
            secrets: &spec("", ""),
        };
        for (path, want) in [
            ("/vault/tls//ca.crt", "the Secret tls, ca.crt"),
            ("/vault/tls/", "the Secret tls, all"),
            ("/work/inner/a/b", "the Secret s, k"),
            ("/etc/one.tpl", "the ConfigMap templates, one"),
            ("/work/x", "EmptyDir { volume: \"work\", path: \"sub/x\" }"),
            (
                "/run/secrets/kubernetes.io/serviceaccount/ca.crt",
                "the ConfigMap kube-root-ca.crt, ca.crt",
            ),
            (
                "/var/run/secrets/kubernetes.io/serviceaccount/namespace",
                "Text(\"team\")",
            ),
            ("/vault/secrets/a", "Secrets("),
            ("/vault/tls", "is a folder"),
            ("/vault/tls/../../etc/shadow", "has .. in it"),
            ("/climbs/etc/shadow", "subPath has .. in it"),
            ("/host/etc/shadow", "the volume host, which is no Secret"),
            ("/work/inner/other", "is no key of"),
            ("/vault/custom/k", "in none of"),
            ("/vault/tlsx/k", "in none of"),
            ("/etc/shadow", "in none of"),
            ("/uncopied/x", "in none of"),
            ("/my/serviceaccount/x", "in none of"),
            (
                "/var/run/secrets/kubernetes.io/serviceaccount/token",
                "in none of",
            ),
        ] {
            let found = match view.locate(path) {
                Ok(Location::Object { name, key }) => {
                    format!("{name}, {}", key.as_deref().unwrap_or("all"))
                }
                Ok(other) => format!("{other:?}"),
                Err(mistake) => mistake.why,
            };
            assert!(found.contains(want), "{path}: {found}");
        }
    }

    #[test]
    fn an_object_is_readable_if_the_pod_lists_it_or_the_operator_grants_it() {
        let pod = &from_yaml(POD);
        let view = View {
            pod,
            secrets: &spec("", ""),
        };
        for (path, config, want) in [
            ("/etc/one.tpl", "", true),
            ("/vault/tls/ca.crt", "", false),
            ("/vault/tls/ca.crt", "ownReads: {secrets: [team]}", true),
            (
                "/vault/tls/ca.crt",
                "ownReads: {secrets: [other], configMaps: [team]}",
                false,
            ),
        ] {
            assert_eq!(
                view.is_readable(path, &from_yaml(config)),
                want,
                "{path} {config}"
            );
        }
    }
}
