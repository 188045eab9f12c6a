//! `bookend why`: what one pod gets, what it is waiting for, and what to change.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context, Result};
use kube::api::ListParams;
use serde::{Deserialize, Serialize};

use super::check::{explain_with_config_maps, has_started_under_bookend, workload};
use super::explain::Explainer;
use super::explain::endings::lines_to_stop;
use super::explain::report::Explained;
use super::explain::verdict::{Finding, Proof, Verdict, Weight};
use super::installation::Installation;
use crate::clients::operator::Collection;
use crate::model::config::{Config, Mode};
use crate::model::object::Objects;
use crate::model::pod::{Pod, ServiceAccount};
use crate::model::status::{Identity, PodStatus, Status};
use crate::sidecars::catalogue::Kind;
use crate::sidecars::classify::classify;
use crate::sidecars::hanging::{doubtful_mains, hang, likely_sidecars};
use crate::sidecars::start::progress::not_started;

/// Its JSON is part of the interface.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Answer {
    namespace: String,
    name: String,
    node: String,
    phase: String,
    pub verdict: Verdict,
    gets: Vec<String>,
    waits_for: Vec<String>,
    change: Vec<String>,
    /// What cannot be known from here, and what would settle it.
    unknown: Vec<String>,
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

    let explainer =
        Explainer::new(config.as_ref()).within(super::survey::surroundings(installation).await?);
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
    let evidence = Evidence {
        pod,
        has_started: has_started_under_bookend(pod, &explained, config.as_ref()),
        has_config: config.is_some(),
        config: &explainer.config_for(pod, &account),
        events: &events,
        daemon: daemons_view(installation, pod)
            .await
            .map_err(|error| error.root_cause().to_string()),
    };
    Ok(Answer::of(explained, evidence))
}

/// What is known of a pod besides its plans.
struct Evidence<'a> {
    pod: &'a Pod,
    has_started: bool,
    /// Without it, `config` is only assumed.
    has_config: bool,
    config: &'a Config,
    events: &'a [Event],
    /// Or why it was not asked.
    daemon: Result<PodStatus, String>,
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
    fn of(explained: Explained, evidence: Evidence<'_>) -> Self {
        let Evidence { pod, config, .. } = evidence;
        let why_idle = why_idle(&explained, &evidence);
        let mut waits_for = [
            refusals(pod, evidence.events),
            hangs(pod, config),
            timeouts(pod),
        ]
        .concat();
        let daemon = evidence.daemon.as_ref().ok();
        waits_for.extend(
            daemon
                .filter(|view| !view.held.is_empty())
                .and_then(|view| view.start.clone()),
        );
        let unknown = unknowns(&explained, &evidence);
        let mut change = [&explained.refused[..], &explained.warnings].concat();
        change.retain(|line| !unknown.contains(line));
        if explained.verdict == Verdict::Broken
            && classify(pod, &config.sidecars).has(Kind::Sidecar)
            && !explained.stops_sidecars
        {
            change.push(explained.sidecars.clone());
        }
        let gets = gets(&explained);
        let goes_without = why_idle.is_some() && explained.served_by.is_empty() && !gets.is_empty();
        let is_broken = explained.verdict == Verdict::Broken
            || !waits_for.is_empty()
            || goes_without
            || daemon.is_some_and(has_trouble);
        let mut notes = Vec::from_iter(why_idle.map(String::from));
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
            verdict: match (is_broken, unknown.is_empty()) {
                (true, _) => Verdict::Broken,
                (false, false) => Verdict::Unknown,
                (false, true) => Verdict::Works,
            },
            gets: if goes_without { Vec::new() } else { gets },
            waits_for,
            change,
            unknown,
            notes,
            daemon: evidence.daemon.ok(),
        }
    }
}

fn has_trouble(view: &PodStatus) -> bool {
    !view.bare.is_empty()
        || view
            .identity
            .iter()
            .any(|identity| identity.state == "failing")
}

/// Why Bookend does nothing for the pod, whatever it asks for.
fn why_idle(explained: &Explained, evidence: &Evidence<'_>) -> Option<&'static str> {
    let is_served = |view: &PodStatus| {
        view.identity
            .iter()
            .any(|identity| identity.state != "none")
    };
    let has_grant = explained
        .containers
        .iter()
        .flat_map(|role| &role.identity)
        .any(|gets| gets.injected);
    match evidence.config.mode_in(&evidence.pod.metadata.namespace) {
        Mode::Enforce => None,
        Mode::Observe => Some("this namespace is only observed, so Bookend changes nothing yet"),
        Mode::Drain => {
            let is_turned_away =
                has_grant && evidence.daemon.as_ref().is_ok_and(|view| !is_served(view));
            is_turned_away.then_some("Bookend is draining, and takes no new pods")
        }
    }
}

fn unknowns(explained: &Explained, evidence: &Evidence<'_>) -> Vec<String> {
    let is_settled = |finding: &&Finding| match finding.proof {
        Proof::None => false,
        Proof::Start => evidence.has_started,
        Proof::Daemon => evidence.daemon.is_ok(),
    };
    let open = explained
        .findings
        .iter()
        .filter(|finding| finding.weight == Weight::Unknown);
    let mut lines = Vec::from_iter(
        open.filter(|finding| !is_settled(finding))
            .map(Finding::to_string),
    );
    lines.extend(unmarked_and_running(evidence.pod, evidence.config));
    if !evidence.has_config && explained.uses_bookend {
        lines.push("whether Bookend serves this namespace, since its configuration cannot be read; give --config".into());
    }
    match &evidence.daemon {
        Err(why) if explained.uses_bookend && !evidence.pod.has_ended() => {
            let more = match evidence.config.mode {
                Mode::Drain => "; Bookend is draining, and a pod that came after that gets nothing",
                _ => "",
            };
            lines.push(format!("only the daemon knows of a hold, a bare container or a failing refresh, and it was not asked: {why}{more}"));
        }
        _ => {}
    }
    lines
}

/// A pod that looks as if it hung on a container which is not marked as a sidecar.
fn unmarked_and_running(pod: &Pod, config: &Config) -> Option<String> {
    let roles = classify(pod, &config.sidecars);
    let statuses = &pod.status.container_statuses;
    let has_ended = |name: &&str| {
        statuses
            .iter()
            .any(|status| status.name == *name && status.state.terminated.is_some())
    };
    let names = doubtful_mains(pod, &roles)
        .into_iter()
        .map(|main| main.name.as_str());
    let (ended, running): (Vec<_>, Vec<_>) = names.partition(has_ended);
    (!ended.is_empty() && !running.is_empty()).then(|| {
        let lines = lines_to_stop(pod, &running);
        format!("{} has ended, and {} goes on; only if that has no work left, this ends the pod: {lines}", ended.join(", "), running.join(", "))
    })
}

/// The main containers that never ran, because their sidecars did not get ready.
fn timeouts(pod: &Pod) -> Vec<String> {
    let opening = not_started("");
    let statuses = pod.status.container_statuses.iter();
    let lines = statuses.filter_map(|status| {
        let message = &status.state.terminated.as_ref()?.message;
        Some(format!(
            "{}: {}",
            status.name,
            &message[message.find(&opening)?..]
        ))
    });
    lines.collect()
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
        let nothing = [match self.unknown.is_empty() {
            true => "nothing".to_owned(),
            false => "nothing that can be seen from here".to_owned(),
        }];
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
        for line in &self.unknown {
            writeln!(f, "  unknown    {line}")?;
        }
        for note in &self.notes {
            writeln!(f, "  note       {note}")?;
        }
        writeln!(f, "  verdict    {}", self.verdict)
    }
}
