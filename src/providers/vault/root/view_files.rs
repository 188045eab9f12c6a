//! Reads the files of the agent's view, for the worker.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};

use super::volume;
use crate::clients::api::is_forbidden;
use crate::clients::cluster::Cluster;
use crate::host::{self, beneath};
use crate::model::object::{Contents, ObjectName};
use crate::model::{limits, text};
use crate::providers::budget::{Hold, PodBudget};
use crate::providers::keep::{Assignment, PodTask, Retry, WAITING_POD_RETRY};
use crate::providers::vault::secrets::{Secrets, VOLUME};
use crate::providers::vault::view::{Location, View, listing, value_in};

/// It asks for each object once, as long as the pod has room for those that it has read.
pub(super) struct ViewFiles<'a> {
    cluster: &'a Cluster,
    task: PodTask<'a>,
    secrets: &'a Secrets,
    budget: &'a PodBudget,
    objects: BTreeMap<ObjectName, Result<Contents, String>>,
    /// Their place in the pod's budget.
    room: Hold,
}

impl<'a> ViewFiles<'a> {
    pub(super) fn new(work: Assignment<'a>, secrets: &'a Secrets, budget: &'a PodBudget) -> Self {
        Self {
            cluster: &work.services.cluster,
            task: work.task,
            secrets,
            budget,
            objects: BTreeMap::new(),
            room: budget.fetched.hold(),
        }
    }

    pub(super) fn forget_objects(&mut self) {
        self.objects.clear();
        self.room.set(0);
    }

    pub(super) async fn read(&mut self, path: &str) -> Result<Vec<u8>> {
        let pod = self.task.pod;
        let view = View {
            pod,
            secrets: self.secrets,
        };
        // The messages of `locate` start with the path, which a template may have made from a secret.
        let location = view.locate(path).map_err(|mistake| {
            anyhow!("it{}", mistake.why.trim_start_matches(&text::quote(path)))
        })?;
        match location {
            Location::Text(text) => Ok(text.into()),
            Location::Object { name, key } => {
                value_in(self.object(&name).await?, &name, key.as_deref())
                    .map_err(|_| anyhow!("{name} has no such key"))
            }
            Location::Secrets(place) => {
                let folder = self
                    .task
                    .folder
                    .path
                    .join(VOLUME)
                    .join(place.folder.to_string());
                read_in(folder, place.path).await
            }
            Location::EmptyDir { volume, path } => {
                let folder = volume::empty_dir(&self.task.config(), &pod.metadata.uid, &volume);
                read_in(folder, path).await
            }
        }
    }

    async fn object(&mut self, name: &ObjectName) -> Result<&Contents> {
        if !self.objects.contains_key(name) {
            let held: usize = self.objects.values().flatten().map(size).sum();
            if held > limits::VAULT_BYTES || self.room.resize(held).is_err() {
                self.forget_objects();
            }
            let fetched = self.fetch(name).await.map_err(|error| format!("{error:#}"));
            self.objects.insert(name.clone(), fetched);
        }
        self.objects[name].as_ref().map_err(|why| anyhow!("{why}"))
    }

    async fn fetch(&self, name: &ObjectName) -> Result<Contents> {
        let namespace = &self.task.pod.metadata.namespace;
        let has_granted = self
            .task
            .config()
            .vault
            .own_reads
            .covers(name.kind, namespace);
        let read = || {
            self.budget
                .call_api(self.cluster.object(namespace, name, has_granted))
        };
        let contents = match Retry::new(WAITING_POD_RETRY).within_grace(read).await {
            Err(error) if is_forbidden(&error) => Err(anyhow!("{}", listing(name))),
            read => read.with_context(|| name.to_string()),
        }?;
        let further_calls = size(&contents) / limits::API_CALL_BYTES;
        self.budget.api_calls.spend(further_calls as f64);
        Ok(contents)
    }
}

fn size(contents: &Contents) -> usize {
    contents
        .iter()
        .map(|(key, value)| key.len() + value.len())
        .sum()
}

/// `folder` is a path on the host.
async fn read_in(folder: PathBuf, path: String) -> Result<Vec<u8>> {
    let read = move || {
        let folder = host::in_host_mounts(|| File::open(&folder))?;
        beneath::read(&folder, &path, limits::VIEW_FILE_BYTES)
    };
    Ok(host::blocking(read).await?)
}
