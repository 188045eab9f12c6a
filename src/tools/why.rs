//! `bookend why`: what one pod gets, what it is waiting for, and what to change.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context, Result};
use kube::api::ListParams;
use serde::{Deserialize, Serialize};

use super::check::{explain_with_config_maps, workload};
use super::explain::Explainer;
use super::explain::report::Explained;
use super::installation::Installation;
use crate::clients::operator::Collection;
use crate::model::config::{Config, Mode};
use crate::model::object::Objects;
use crate::model::pod::{Pod, ServiceAccount};
use crate::model::status::{Identity, PodStatus, Status};
use crate::sidecars::classify::classify;
use crate::sidecars::hanging::{hang, likely_sidecars};

/// Its JSON is part of the interface.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Answer {
    namespace: String,
    name: String,
    node: String,
    phase: String,
    gets: Vec<String>,
    waits_for: Vec<String>,
    change: Vec<String>,
    notes: Vec<String>,
    /// Set if the user may ask the daemon.
    daemon: Option<PodStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Event {
    message: String,
    last_timestamp: Option<String>,
}

/// `config` stands in for the cluster's own.
pub(crate) async fn why(
    installation: Installation<'_>,
    namespace: &str,
    name: &str,
    config: Option<Config>,
) -> Result<Answer> {
    let operator = installation.operator;
    let core = |resource| Collection::core(resource, Some(namespace));
    let pod: Option<Pod> = operator.get(core("pods"), name).await?;
    let pod =
        pod.with_context(|| format!("there is no pod {name} in the namespace {namespace}"))?;
    let account: Option<ServiceAccount> = operator
        .get(core("serviceaccounts"), pod.account_name())
        .await?;
    let account = account.unwrap_or_default();
    let about_pod = ListParams::default().fields(&format!(
        "involvedObject.uid={},type=Warning",
        pod.metadata.uid
    ));
    let events = operator.list(core("events"), about_pod).all().await?;
    let config = match config {
        Some(config) => Some(config),
        None => installation.config().await?,
    };

    let explainer = Explainer::new(config.as_ref());
    let workload = workload(pod);
    let explained = explain_with_config_maps(
        operator,
        &explainer,
        &workload,
        &account,
        &mut Objects::new(),
    )
    .await?;
    let pod = &workload.pod;
    let mut answer = Answer::of(
        pod,
        explained,
        &events,
        &explainer.config_for(pod, &account),
    );
    if config.is_none() {
        answer.notes.push(
            "Bookend's configuration cannot be read, so this takes every provider to be on".into(),
        );
    }
    match daemons_view(installation, pod).await {
        Ok(view) => answer.add_daemons_view(view),
        Err(error) => answer.notes.push(format!(
            "only the daemon knows of a failing refresh, and it was not asked: {}",
            error.root_cause()
        )),
    }
    Ok(answer)
}

async fn daemons_view(installation: Installation<'_>, pod: &Pod) -> Result<PodStatus> {
    anyhow::ensure!(!pod.spec.node_name.is_empty(), "the pod has no node yet");
    let daemons = installation.daemons(Some(&pod.spec.node_name)).await;
    let daemons = daemons.map_err(|error| match crate::clients::api::is_forbidden(&error) {
        true => anyhow::anyhow!("you may not list the pods in {}", installation.namespace),
        false => error,
    })?;
    let daemon = daemons.first().context("the pod's node has none")?;
    let status: Status = installation.status(daemon).await?;
    let view = status
        .pods
        .into_iter()
        .find(|view| view.uid == pod.metadata.uid);
    view.context("it follows no such pod")
}

impl Answer {
    fn of(pod: &Pod, explained: Explained, events: &[Event], config: &Config) -> Self {
        let mut notes = Vec::from_iter(
            explained
                .unread
                .iter()
                .map(|object| format!("{object} was not read")),
        );
        if config.mode_in(&pod.metadata.namespace) == Mode::Observe {
            notes.push("this namespace is only observed, so Bookend changes nothing yet".into());
        }
        if !explained.served_by.is_empty() {
            notes.push(format!(
                "a webhook has served it for {}, and this is what Bookend would do without that",
                explained.served_by.join(", ")
            ));
        }
        Self {
            namespace: pod.metadata.namespace.clone(),
            name: pod.metadata.name.clone(),
            node: pod.spec.node_name.clone(),
            phase: pod.status.phase.clone(),
            gets: gets(&explained),
            waits_for: [refusals(pod, events), hangs(pod, config)].concat(),
            change: [explained.refused, explained.warnings].concat(),
            notes,
            daemon: None,
        }
    }

    fn add_daemons_view(&mut self, view: PodStatus) {
        if !view.held.is_empty() {
            self.waits_for.extend(view.start.clone());
        }
        self.daemon = Some(view);
    }

    pub(crate) fn is_well(&self) -> bool {
        let has_trouble = |view: &PodStatus| {
            !view.bare.is_empty()
                || view
                    .identity
                    .iter()
                    .any(|identity| identity.state == "failing")
        };
        self.waits_for.is_empty()
            && self.change.is_empty()
            && !self.daemon.as_ref().is_some_and(has_trouble)
    }
}

fn gets(explained: &Explained) -> Vec<String> {
    let mut by_provider: BTreeMap<_, (Vec<_>, BTreeSet<_>)> = BTreeMap::new();
    for role in &explained.containers {
        for gets in role.identity.iter().filter(|gets| gets.injected) {
            let (containers, things) = by_provider.entry(gets.provider).or_default();
            containers.push(role.name.as_str());
            things.extend(gets.env.keys().chain(&gets.files).map(String::as_str));
        }
    }
    let mut lines = Vec::new();
    for (provider, (containers, things)) in by_provider {
        lines.push(format!(
            "{provider} in {}: {}",
            containers.join(", "),
            Vec::from_iter(things).join(", ")
        ));
    }
    lines.extend(explained.start.iter().map(|start| start.reason.clone()));
    let stopped: Vec<_> = explained
        .stops
        .iter()
        .map(|stop| stop.container.as_str())
        .collect();
    if !stopped.is_empty() {
        lines.push(format!(
            "a stop of {}, when the main containers have finished",
            stopped.join(", ")
        ));
    }
    lines
}

/// Why each container is waiting. Between two tries kubelet may show no reason, and the last event has it.
fn refusals(pod: &Pod, events: &[Event]) -> Vec<String> {
    let from_bookend = |message: &str| {
        Some(
            message[message
                .find("bookend: ")
                .or(message.find("bookend gate: "))?..]
                .to_owned(),
        )
    };
    let ours = events
        .iter()
        .filter(|event| from_bookend(&event.message).is_some());
    let last_event = ours.max_by_key(|event| &event.last_timestamp);
    let statuses = pod
        .status
        .init_container_statuses
        .iter()
        .chain(&pod.status.container_statuses);
    let reasons = statuses.filter_map(|status| {
        let waiting = status.state.waiting.as_ref()?;
        let in_event = || {
            last_event
                .filter(|_| waiting.message.is_empty())
                .and_then(|event| from_bookend(&event.message))
        };
        let reason = from_bookend(&waiting.message).or_else(in_event);
        let reason =
            reason.unwrap_or_else(|| format!("{} (not because of Bookend)", waiting.reason));
        Some(format!("{}: {reason}", status.name))
    });
    reasons.collect()
}

fn hangs(pod: &Pod, config: &Config) -> Vec<String> {
    let roles = classify(pod, &config.sidecars);
    let likely = likely_sidecars(pod, &roles, &config.sidecars);
    let hang = hang(pod, &pod.status.container_statuses, &roles, &likely).unwrap_or_default();
    let line = |sidecar: &String| {
        format!(
            "{sidecar} to end: the main containers finished at {}",
            hang.since
        )
    };
    hang.running
        .iter()
        .chain(&hang.not_started)
        .map(line)
        .collect()
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            namespace,
            name,
            node,
            phase,
            ..
        } = self;
        match node.is_empty() {
            true => writeln!(f, "{namespace}/{name} is {phase}, with no node")?,
            false => writeln!(f, "{namespace}/{name} is {phase} on {node}")?,
        }
        let nothing = ["nothing".to_owned()];
        for (title, lines) in [
            ("gets", &self.gets),
            ("waits for", &self.waits_for),
            ("change", &self.change),
        ] {
            for line in if lines.is_empty() {
                &nothing
            } else {
                &lines[..]
            } {
                writeln!(f, "  {title:<9}  {line}")?;
            }
        }
        // Most providers give a pod nothing.
        let is_shown = |identity: &Identity| identity.state != "none";
        for line in self.daemon.iter().flat_map(|pod| pod.lines(is_shown)) {
            writeln!(f, "  daemon     {line}")?;
        }
        self.notes
            .iter()
            .try_for_each(|note| writeln!(f, "  note       {note}"))
    }
}
