//! Finds the pods and ServiceAccounts in people's manifests.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::argo::Steps;
use super::cores::in_shares;
use super::shapes::{self, Shape};
use crate::model::limits;
use crate::model::object::{ObjectName, Objects};
use crate::model::pod::{Meta, Pod, RestartPolicy, ServiceAccount};
use crate::model::yaml::{self, Booleans, Document, dump};

/// The kind of an unchecked file that holds no objects that can be read.
pub(crate) const STRAY_FILE: &str = "file";

/// An object that makes pods.
pub struct Workload {
    pub kind: String,
    /// `file:line`.
    pub source: String,
    /// Named and placed as the object is.
    pub pod: Pod,
    /// The metadata around the pod's template, which does not reach the pod, and whose it is.
    pub outer: Vec<(String, Meta)>,
}

impl Workload {
    /// For a pod or a template that comes from a cluster.
    pub(crate) fn of_pod(pod: Pod) -> Self {
        Self {
            kind: "Pod".into(),
            source: String::new(),
            pod,
            outer: Vec::new(),
        }
    }
}

#[derive(Default)]
pub struct Manifests {
    pub workloads: Vec<Workload>,
    pub accounts: Vec<ServiceAccount>,
    /// The kinds of the objects that are neither.
    pub others: Vec<String>,
    /// Keys that stand twice in one mapping. Each is a warning with its file and line.
    pub repeated: Vec<String>,
    /// Objects that may make pods, and that cannot be checked.
    pub unchecked: Vec<Unchecked>,
    /// Secrets and ConfigMaps, by their namespaces.
    pub objects: BTreeMap<String, Objects>,
}

#[derive(Clone, serde::Serialize)]
pub struct Unchecked {
    pub kind: String,
    /// `file:line`.
    pub source: String,
    pub why: String,
}

/// One object of a file.
#[derive(Clone, Copy)]
struct Place<'a> {
    file: &'a str,
    document: &'a Document,
    namespace: &'a str,
    value: &'a Value,
    /// The way to it in its document.
    path: &'a str,
}

pub(crate) fn ensure_within_limit(pods: usize) -> Result<()> {
    ensure!(
        pods <= limits::PODS,
        "there are more than {} pods, the limit; take one namespace at a time",
        limits::PODS
    );
    Ok(())
}

impl Manifests {
    /// `namespace` is for objects that name none.
    pub fn read(&mut self, file: &str, bytes: &[u8], namespace: &str) -> Result<()> {
        self.read_file(file, bytes, namespace)
            .with_context(|| format!("cannot read {file}"))
    }

    /// For a file that was only found in a folder. If it cannot be read, it is noted as unchecked, and nothing of it counts.
    pub(crate) fn read_or_note(&mut self, file: &str, bytes: &[u8], namespace: &str) {
        let mut found = Self::default();
        match found.read_file(file, bytes, namespace) {
            Ok(()) => self.append(found),
            Err(error) => self.unchecked.push(Unchecked {
                kind: STRAY_FILE.into(),
                source: file.into(),
                why: format!("{error:#}"),
            }),
        }
    }

    fn read_file(&mut self, file: &str, bytes: &[u8], namespace: &str) -> Result<()> {
        let text = yaml::decode(bytes)?;
        let Some(items) = dump::items(&text) else {
            return self.documents(
                file,
                &yaml::read_text(&text, Booleans::AsKubectl)?,
                namespace,
            );
        };
        ensure_within_limit(items.iter().filter(|item| item.is_pod()).count())?;
        for found in in_shares(&items, |share| Self::of_items(file, share, namespace)) {
            self.append(found?);
        }
        Ok(())
    }

    fn of_items(file: &str, items: &[dump::Item<'_>], namespace: &str) -> Result<Self> {
        let mut found = Self::default();
        for item in items {
            found.documents(file, &item.read()?, namespace)?;
        }
        Ok(found)
    }

    fn append(&mut self, later: Self) {
        let Self {
            workloads,
            accounts,
            others,
            repeated,
            unchecked,
            objects,
        } = later;
        self.workloads.extend(workloads);
        self.accounts.extend(accounts);
        self.others.extend(others);
        self.repeated.extend(repeated);
        self.unchecked.extend(unchecked);
        for (namespace, objects) in objects {
            self.objects.entry(namespace).or_default().extend(objects);
        }
    }

    fn documents(&mut self, file: &str, documents: &[Document], namespace: &str) -> Result<()> {
        for document in documents {
            for (key, line) in &document.repeated {
                self.repeated.push(format!(
                    "{file}:{line}: the key {key} stands twice, and this one wipes out the first"
                ));
            }
            let place = Place {
                file,
                document,
                namespace,
                value: &document.value,
                path: "",
            };
            self.object(place, None)?;
        }
        Ok(())
    }

    fn list(&mut self, place: Place<'_>, implied: Option<&str>) -> Result<()> {
        for (index, value) in place.value.as_array().into_iter().flatten().enumerate() {
            let path = &format!("{}[{index}]", place.path);
            self.object(
                Place {
                    value,
                    path,
                    ..place
                },
                implied,
            )?;
        }
        Ok(())
    }

    /// The items of a `PodList` from the API server do not say their kind, so it is `implied`.
    fn object(&mut self, place: Place<'_>, implied: Option<&str>) -> Result<()> {
        let object = place.value;
        if object.is_array() {
            return self.list(place, None);
        }
        let Some(kind) = object["kind"].as_str().or(implied) else {
            bail!(
                "line {}: this is not a Kubernetes object: it has no kind",
                place.line()
            )
        };
        match shapes::of(kind, object) {
            Shape::List { of } => {
                let path = &yaml::child(place.path, "items");
                let value = &object["items"];
                self.list(
                    Place {
                        value,
                        path,
                        ..place
                    },
                    of,
                )?;
            }
            Shape::Template => {
                let path = &yaml::child(place.path, "objects");
                let value = &object["objects"];
                self.list(
                    Place {
                        value,
                        path,
                        ..place
                    },
                    None,
                )?;
                if object["parameters"]
                    .as_array()
                    .is_some_and(|all| !all.is_empty())
                {
                    let why = "its parameters were not filled in; check the output of `oc process`";
                    self.note_unchecked(kind, place, why.into());
                }
            }
            Shape::Argo(steps) => self.argo(place, kind, steps)?,
            Shape::Account => self.accounts.push(place.account()?),
            Shape::Data(object_kind) => {
                let Meta {
                    namespace, name, ..
                } = place.own_metadata()?;
                let name = ObjectName {
                    kind: object_kind,
                    name,
                };
                let objects = self.objects.entry(namespace).or_default();
                objects.insert(name, object_kind.contents(object));
                self.others.push(kind.into());
            }
            Shape::Workload { templates } => {
                for steps in &templates {
                    let mut workload = place.workload(kind, steps)?;
                    if templates.len() > 1 {
                        workload.source += &format!(", {}", shapes::path("", steps));
                    }
                    self.workloads.push(workload);
                }
            }
            Shape::Opaque { why } => self.note_unchecked(kind, place, why),
            Shape::Other => self.others.push(kind.into()),
        }
        Ok(())
    }

    fn note_unchecked(&mut self, kind: &str, place: Place<'_>, why: String) {
        self.unchecked.push(Unchecked {
            kind: kind.into(),
            source: place.source(),
            why,
        });
    }

    fn argo(&mut self, place: Place<'_>, kind: &str, steps: Steps) -> Result<()> {
        let own = place.own_metadata()?;
        let (workloads, gaps) = steps.workloads(kind, &own, &place.source());
        if workloads.is_empty() && gaps.is_empty() {
            self.others.push(kind.into());
        }
        self.workloads.extend(workloads);
        for why in gaps {
            self.note_unchecked(kind, place, why);
        }
        Ok(())
    }

    /// The last one wins, as it would when applied.
    pub fn account(&self, pod: &Pod) -> Option<&ServiceAccount> {
        let wanted = (pod.metadata.namespace.as_str(), pod.account_name());
        self.accounts.iter().rfind(|account| {
            (
                account.metadata.namespace.as_str(),
                account.metadata.name.as_str(),
            ) == wanted
        })
    }
}

impl Place<'_> {
    fn line(&self) -> usize {
        self.document.line(self.path)
    }

    fn source(&self) -> String {
        format!("{}:{}", self.file, self.line())
    }

    /// The object's metadata, with the name and the namespace that it would get.
    fn own_metadata(&self) -> Result<Meta> {
        let mut own = self.metadata(&[])?;
        if own.namespace.is_empty() {
            own.namespace = self.namespace.into();
        }
        if own.name.is_empty() {
            let prefix = self.value["metadata"]["generateName"].as_str();
            own.name = prefix.unwrap_or("unnamed").into();
        }
        Ok(own)
    }

    fn account(&self) -> Result<ServiceAccount> {
        let metadata = self.own_metadata()?;
        let name = self.value["metadata"]["name"].as_str().unwrap_or_default();
        let is_allowed =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
        ensure!(
            name.bytes().all(is_allowed) && name.ends_with(|c: char| c.is_ascii_alphanumeric()),
            "line {}: Kubernetes would reject the ServiceAccount's name, {name:?}; use a-z, 0-9, - and .",
            self.line()
        );
        Ok(ServiceAccount { metadata })
    }

    /// `steps` lead from the object to its pod's template.
    fn workload(&self, kind: &str, steps: &[String]) -> Result<Workload> {
        let own = self.own_metadata()?;
        let mut pod = self.pod(steps)?;
        if pod.spec.containers.is_empty() {
            let path = shapes::path(self.path, steps);
            let line = self.document.line(&path);
            let containers = yaml::child(&path, "spec.containers");
            bail!("line {line}: the {kind} {} has no {containers}", own.name);
        }
        if !shapes::is_built_in(kind) && pod.spec.restart_policy.is_none() {
            pod.spec.restart_policy = self.restart_policy_around(kind, steps);
        }
        pod.metadata.name = own.name.clone();
        pod.metadata.namespace = own.namespace.clone();
        let mut outer = Vec::new();
        if !steps.is_empty() {
            outer.push((kind.to_owned(), own));
        }
        if let Some(index) = steps.iter().position(|step| step == "jobTemplate") {
            outer.push((steps[index].clone(), self.metadata(&steps[..=index])?));
        }
        Ok(Workload {
            kind: kind.into(),
            source: self.source(),
            pod,
            outer,
        })
    }

    /// A controller takes it from beside the template, or has its own. That of a job lets the pod end.
    fn restart_policy_around(&self, kind: &str, steps: &[String]) -> Option<RestartPolicy> {
        let mut around = (0..steps.len())
            .rev()
            .map(|depth| &shapes::at(self.value, &steps[..depth])["restartPolicy"]);
        let written = around.find_map(|policy| serde_json::from_value(policy.clone()).ok());
        let known = written.filter(|policy| *policy != RestartPolicy::Unknown);
        known.or(kind.ends_with("Job").then_some(RestartPolicy::OnFailure))
    }

    /// Some custom resources hold a pod's spec with no template around it.
    fn pod(&self, steps: &[String]) -> Result<Pod> {
        if !shapes::is_pod_spec(shapes::at(self.value, steps)) {
            return self.typed(steps);
        }
        Ok(Pod {
            spec: self.typed(steps)?,
            ..Pod::default()
        })
    }

    fn metadata(&self, steps: &[String]) -> Result<Meta> {
        self.typed(&[steps, &["metadata".into()]].concat())
    }

    fn typed<T: DeserializeOwned + Default>(&self, steps: &[String]) -> Result<T> {
        let value = shapes::at(self.value, steps);
        if value.is_null() {
            return Ok(T::default());
        }
        serde_path_to_error::deserialize(value).map_err(|error| {
            let path = yaml::child(&shapes::path(self.path, steps), &error.path().to_string());
            let why = error.inner().to_string();
            let fix = if why.ends_with("expected a string") {
                "; put it in quotes, or Kubernetes will reject it too"
            } else {
                ""
            };
            anyhow!("line {}: {path}: {why}{fix}", self.document.line(&path))
        })
    }
}
