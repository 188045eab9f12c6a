//! `bookend check`: what would happen to a cluster if Bookend took the place of its webhooks.
//!
//! This file reads the cluster, a page at a time. `tally` keeps what is found, and `report` shows it.

pub(crate) mod markdown;
pub(crate) mod report;
mod tally;

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use kube::api::ListParams;
use serde_json::Value;

use self::report::Report;
use self::tally::{Name, Tally};
use super::explain::manifests::{Workload, ensure_within_limit};
use super::explain::report::Explained;
use super::explain::shapes::{self, Shape};
use super::explain::verdict::Finding;
use super::explain::{Explainer, evidence};
use super::installation::Installation;
use super::views::Views;
use crate::clients::operator::{Collection, Operator};
use crate::model::config::Config;
use crate::model::object::{ObjectKind, Objects};
use crate::model::pod::{Meta, Pod, ServiceAccount};

/// The version, the resource and the kind.
const WORKLOADS: [(&str, &str, &str); 7] = [
    ("apps/v1", "deployments", "Deployment"),
    ("apps/v1", "statefulsets", "StatefulSet"),
    ("apps/v1", "daemonsets", "DaemonSet"),
    ("apps/v1", "replicasets", "ReplicaSet"),
    ("batch/v1", "cronjobs", "CronJob"),
    ("batch/v1", "jobs", "Job"),
    ("v1", "replicationcontrollers", "ReplicationController"),
];
/// A Workflow that is running counts through its pods.
const ARGO: [(&str, &str); 2] = [
    ("workflowtemplates", "WorkflowTemplate"),
    ("cronworkflows", "CronWorkflow"),
];

/// `progress` is told each resource's name, and how many of its objects have been read.
pub(crate) async fn check(
    installation: Installation<'_>,
    namespace: Option<&str>,
    config: Option<&Config>,
    views: Views,
    progress: &dyn Fn(&str, usize),
) -> Result<Report> {
    let operator = installation.operator;
    count_pods(operator, namespace).await?;
    let mut survey = Survey {
        installation,
        namespace,
        progress,
        explainer: Explainer::new(config).within(super::survey::surroundings(installation).await?),
        views,
        accounts: HashMap::new(),
        objects: BTreeMap::new(),
        tally: Tally::default(),
    };
    survey.read_accounts().await?;
    for (version, resource, kind) in WORKLOADS {
        survey
            .read_workloads(
                Collection {
                    version,
                    resource,
                    namespace,
                },
                kind,
            )
            .await?;
    }
    let unread = survey.read_argo().await?;
    survey.read_pods().await?;
    let mut report = survey.tally.report();
    report.notes.extend(
        unread
            .iter()
            .map(|kind| format!("you may not list Argo's {kind}, so they were not checked")),
    );
    report.notes.extend(survey.views.note());
    Ok(report)
}

/// So that a cluster over the limit is refused before any other work.
async fn count_pods(operator: &Operator, namespace: Option<&str>) -> Result<()> {
    let mut pages = operator.list(Collection::core("pods", namespace), ListParams::default());
    let first = pages.next::<serde::de::IgnoredAny>().await?;
    ensure_within_limit(first.map_or(0, |page| page.items.len() + page.remaining()))
}

struct Survey<'a> {
    installation: Installation<'a>,
    namespace: Option<&'a str>,
    progress: &'a dyn Fn(&str, usize),
    explainer: Explainer<'a>,
    views: Views,
    /// By namespace and name. Those with no labels and no annotations are left out.
    accounts: HashMap<(String, String), ServiceAccount>,
    objects: BTreeMap<String, Objects>,
    tally: Tally,
}

impl Survey<'_> {
    async fn read_accounts(&mut self) -> Result<()> {
        let collection = Collection::core("serviceaccounts", self.namespace);
        let mut pages = self
            .installation
            .operator
            .list(collection, ListParams::default());
        while let Some(page) = pages.next::<ServiceAccount>().await? {
            for mut account in page.items {
                let metadata = &mut account.metadata;
                metadata
                    .annotations
                    .retain(|key, _| !key.starts_with("kubectl.kubernetes.io/"));
                if !metadata.annotations.is_empty() || !metadata.labels.is_empty() {
                    self.accounts
                        .insert((metadata.namespace.clone(), metadata.name.clone()), account);
                }
            }
            (self.progress)(collection.resource, self.accounts.len());
        }
        Ok(())
    }

    async fn read_workloads(&mut self, collection: Collection<'_>, kind: &str) -> Result<()> {
        let operator = self.installation.operator;
        let mut pages = operator.list(collection, ListParams::default());
        let mut count = 0;
        while let Some(page) = pages.next::<Box<serde_json::value::RawValue>>().await? {
            count += page.items.len();
            for json in page.items {
                let object = serde_json::from_str(json.get())?;
                self.add_workload(kind, &object).await?;
            }
            (self.progress)(collection.resource, count);
        }
        Ok(())
    }

    /// One that has an owner counts through that owner's template, and through its pods.
    async fn add_workload(&mut self, kind: &str, object: &Value) -> Result<()> {
        let metadata: Meta = serde_path_to_error::deserialize(&object["metadata"])?;
        if self.tally.note_owner(kind, &metadata) || has_finished(object) {
            return Ok(());
        }
        let Shape::Workload { templates } = shapes::of(kind, object) else {
            return Ok(());
        };
        for steps in templates {
            let pod = serde_path_to_error::deserialize(shapes::at(object, &steps));
            let mut pod: Pod =
                pod.with_context(|| format!("cannot read the {kind} {}", metadata.name))?;
            pod.metadata.name = metadata.name.clone();
            pod.metadata.namespace = metadata.namespace.clone();
            let explained = self.explain(&Workload::of_pod(pod)).await?;
            self.tally
                .add_template(Name::of(kind, &metadata), explained);
        }
        Ok(())
    }

    /// Gives the resources that the user may not list.
    async fn read_argo(&mut self) -> Result<Vec<&'static str>> {
        let mut unread = Vec::new();
        for (resource, kind) in ARGO {
            let collection = Collection {
                version: "argoproj.io/v1alpha1",
                resource,
                namespace: self.namespace,
            };
            let Some(objects) = self
                .installation
                .operator
                .list(collection, ListParams::default())
                .all_if_allowed::<Value>()
                .await?
            else {
                unread.push(resource);
                continue;
            };
            for object in objects {
                self.add_argo(kind, &object).await?;
            }
        }
        Ok(unread)
    }

    async fn add_argo(&mut self, kind: &str, object: &Value) -> Result<()> {
        let metadata: Meta = serde_path_to_error::deserialize(&object["metadata"])?;
        let Shape::Argo(steps) = shapes::of(kind, object) else {
            return Ok(());
        };
        let (workloads, gaps) = steps.workloads(kind, &metadata, "");
        for workload in workloads {
            let explained = self.explain(&workload).await?;
            self.tally
                .add_template(Name::of(kind, &metadata), explained);
        }
        for gap in gaps {
            let finding = Finding::unknown(
                "a part of a workflow that cannot be read",
                gap,
                "`bookend why` does that",
            );
            self.tally.add_finding(Name::of(kind, &metadata), finding);
        }
        Ok(())
    }

    async fn read_pods(&mut self) -> Result<()> {
        let operator = self.installation.operator;
        let running = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
        let mut pages = operator.list(Collection::core("pods", self.namespace), running);
        let mut count = 0;
        while let Some(page) = pages.next::<Pod>().await? {
            count += page.items.len();
            ensure_within_limit(count)?;
            self.add_pods(page.items).await?;
            (self.progress)("pods", count);
        }
        Ok(())
    }

    async fn add_pods(&mut self, pods: Vec<Pod>) -> Result<()> {
        let mut all = Vec::new();
        for pod in pods {
            let workload = Workload::of_pod(pod);
            let explained = self.explain(&workload).await?;
            all.push((workload.pod, explained));
        }
        let served = all.iter().filter(|(_, explained)| explained.uses_bookend);
        let nodes = served.map(|(pod, _)| pod.spec.node_name.as_str());
        self.views.ask(self.installation, nodes.collect()).await;
        for (pod, mut explained) in all {
            let view = self.views.take(&pod.metadata.uid);
            let proofs = view.map(|view| evidence::weigh(&mut explained, &pod, &view));
            let config = self.explainer.config_for(&pod, &ServiceAccount::default());
            self.tally.add_pod(
                &pod,
                explained,
                &config.sidecars,
                proofs.unwrap_or_default(),
            );
        }
        Ok(())
    }

    async fn explain(&mut self, workload: &Workload) -> Result<Explained> {
        let namespace = &workload.pod.metadata.namespace;
        let no_account = ServiceAccount::default();
        let key = (namespace.clone(), workload.pod.account_name().to_owned());
        let account = self.accounts.get(&key).unwrap_or(&no_account);
        let objects = self.objects.entry(namespace.clone()).or_default();
        explain_with_config_maps(
            self.installation.operator,
            &self.explainer,
            workload,
            account,
            objects,
        )
        .await
    }
}

/// Reads the ConfigMaps that the workload turns out to need into `objects`. It never reads a Secret.
pub(super) async fn explain_with_config_maps(
    operator: &Operator,
    explainer: &Explainer<'_>,
    workload: &Workload,
    account: &ServiceAccount,
    objects: &mut Objects,
) -> Result<Explained> {
    let config_maps = Collection::core("configmaps", Some(&workload.pod.metadata.namespace));
    loop {
        let explained = explainer.explain(workload, Some(account), objects);
        let known = objects.len();
        for name in explained
            .unread
            .iter()
            .filter(|name| name.kind == ObjectKind::ConfigMap)
        {
            if let Some(object) = operator.get_if_allowed(config_maps, &name.name).await? {
                objects.insert(name.clone(), name.kind.contents(&object));
            }
        }
        if objects.len() == known {
            return Ok(explained);
        }
    }
}

fn has_finished(job: &Value) -> bool {
    let mut conditions = job["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| {
        condition["status"] == "True"
            && (condition["type"] == "Complete" || condition["type"] == "Failed")
    })
}
