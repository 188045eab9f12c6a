//! Weighs all that is known of one pod. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::symptoms::{self, Event};
use crate::model::config::{Config, Mode};
use crate::model::pod::{LOG_STATUS, Pod, is_on};
use crate::model::status::{Identity, PodStatus};
use crate::sidecars::catalogue::Kind;
use crate::sidecars::classify::classify;
use crate::tools::explain::evidence;
use crate::tools::explain::report::Explained;
use crate::tools::explain::verdict::{Finding, Proof, Verdict, Weight};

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
    /// Set if the user may ask the daemon, or the pod's log has its view.
    daemon: Option<PodStatus>,
}

/// What is known of a pod besides its plans.
pub(super) struct Known<'a> {
    pub pod: &'a Pod,
    /// Without it, `config` is only assumed.
    pub has_config: bool,
    pub config: &'a Config,
    pub events: &'a [Event],
    /// Why its main containers are held.
    pub holds: Vec<String>,
    /// Or why it was not asked.
    pub daemon: Result<PodStatus, String>,
}

impl Answer {
    pub(super) fn of(mut explained: Explained, known: Known<'_>) -> Self {
        let Known { pod, config, .. } = known;
        let advice_of_unknowns = Vec::from_iter(open_findings(&explained).map(Finding::to_string));
        if let Ok(view) = &known.daemon {
            evidence::weigh(&mut explained, pod, view);
        }
        let waits_for = [
            symptoms::refusals(pod, known.events),
            symptoms::hangs(pod, config),
            symptoms::failures(pod),
            known.holds.clone(),
        ]
        .concat();
        let unknown = unknowns(&explained, &known, !waits_for.is_empty());
        let mut change = [&explained.refused[..], &explained.warnings].concat();
        change.retain(|line| !advice_of_unknowns.contains(line));
        let roles = classify(pod, &config.sidecars);
        if explained.verdict == Verdict::Broken
            && roles.hands_off.is_some()
            && roles.has(Kind::Sidecar)
        {
            change.push(explained.sidecars.clone());
        }
        let why_idle = why_idle(&known);
        let gets = gets(&explained);
        let goes_without = why_idle.is_some() && explained.served_by.is_empty() && !gets.is_empty();
        let is_broken = explained.verdict == Verdict::Broken
            || pod.status.phase == "Failed"
            || !waits_for.is_empty()
            || goes_without;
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
            daemon: known.daemon.ok(),
        }
    }
}

/// Why Bookend does nothing for the pod, whatever it asks for. The daemon knows better than a file.
fn why_idle(known: &Known<'_>) -> Option<&'static str> {
    let of_daemon = known.daemon.as_ref().ok().and_then(|view| view.mode);
    let of_config = known.config.mode_in(&known.pod.metadata.namespace);
    match (of_daemon, of_config) {
        (Some(Mode::Observe), _) | (None, Mode::Observe) => {
            Some("this namespace is only observed, so Bookend changes nothing yet")
        }
        (Some(Mode::Drain), _) => Some("Bookend is draining, and takes no new pods"),
        _ => None,
    }
}

fn open_findings(explained: &Explained) -> impl Iterator<Item = &Finding> {
    let all = explained.findings.iter();
    all.filter(|finding| finding.weight == Weight::Unknown)
}

fn unknowns(explained: &Explained, known: &Known<'_>, has_fault: bool) -> Vec<String> {
    let pod = known.pod;
    let has_succeeded = pod.status.phase == "Succeeded";
    // Nothing can hold or hang a pod that has succeeded.
    let is_moot = |finding: &&Finding| has_succeeded && finding.proof == Proof::Release;
    let open = open_findings(explained).filter(|finding| !is_moot(finding));
    let mut lines = Vec::from_iter(open.map(Finding::to_string));
    lines.extend(symptoms::possible_hang(pod, known.config));
    if symptoms::is_starting(pod) && !has_fault {
        lines.push("whether it will start, which it has not yet; ask again".into());
    }
    if !explained.uses_bookend {
        return lines;
    }
    let mode = known.daemon.as_ref().ok().and_then(|view| view.mode);
    if !known.has_config && mode.is_none() {
        lines.push("whether Bookend serves this namespace, since its configuration cannot be read; give --config".into());
    }
    if known.config.mode == Mode::Drain && mode.is_none() {
        lines.push(
            "whether it came before Bookend began to drain, since a later pod gets nothing".into(),
        );
    }
    match &known.daemon {
        Ok(view) if view.identity.iter().any(|identity| identity.state == "preparing") => {
            lines.push("whether it gets its files, which are not ready yet; ask again".into());
        }
        Ok(_) => {}
        Err(_) if pod.has_ended() && has_grant(explained) => {
            lines.push("whether it had its identity, which the daemon forgets at a pod's end; ask about a pod that is running".into());
        }
        Err(_) if pod.has_ended() => {}
        Err(why) => lines.push(format!(
            "only the daemon knows of a bare container or a failing refresh, and it was not asked: {why}; {}",
            way_to_ask(pod)
        )),
    }
    lines
}

fn has_grant(explained: &Explained) -> bool {
    let mut all = explained.containers.iter().flat_map(|role| &role.identity);
    all.any(|gets| gets.injected)
}

fn way_to_ask(pod: &Pod) -> String {
    let Pod { metadata, .. } = pod;
    match is_on(&metadata.annotations, LOG_STATUS) {
        true => "it has written nothing to the pod's log lately, so if a container is running, tell Bookend's operator".into(),
        false => format!(
            "to have it answer in the pod's log, run `kubectl -n {} annotate pod {} {LOG_STATUS}=true`, and ask again",
            metadata.namespace, metadata.name
        ),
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
                writeln!(f, "  {title:<9}  {}", printable(line))?;
            }
        }
        // Most providers give a pod nothing.
        let is_shown = |identity: &Identity| identity.state != "none";
        for line in self.daemon.iter().flat_map(|pod| pod.lines(is_shown)) {
            writeln!(f, "  daemon     {}", printable(&line))?;
        }
        for line in &self.unknown {
            writeln!(f, "  unknown    {}", printable(line))?;
        }
        for note in &self.notes {
            writeln!(f, "  note       {note}")?;
        }
        writeln!(f, "  verdict    {}", self.verdict)
    }
}

/// A pod can write its own log and its termination message.
fn printable(line: &str) -> String {
    line.replace(char::is_control, " ")
}
