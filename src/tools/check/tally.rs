//! Groups pods by their owners, and keeps only what the report needs of each. Pure.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::report::{Cause, Checked, GivenBack, Hanging, Outlook, Report, Totals};
use crate::model::pod::{Meta, Pod, RestartPolicy};
use crate::model::{config, quantity};
use crate::sidecars::classify::classify;
use crate::sidecars::hanging::{hang, left_running};
use crate::tools::explain::report::Explained;
use crate::tools::explain::verdict::{Finding, Proof, Weight};

/// Owners could name each other in a circle.
const MAX_OWNER_DEPTH: usize = 8;

#[derive(Clone, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct Name {
    namespace: String,
    kind: String,
    name: String,
}

impl Name {
    pub(super) fn of(kind: &str, metadata: &Meta) -> Self {
        Self {
            namespace: metadata.namespace.clone(),
            kind: kind.into(),
            name: metadata.name.clone(),
        }
    }

    fn of_owner(metadata: &Meta) -> Option<Self> {
        let owners = &metadata.owner_references;
        let owner = owners
            .iter()
            .find(|owner| owner.controller)
            .or(owners.first())?;
        Some(Self {
            namespace: metadata.namespace.clone(),
            kind: owner.kind.clone(),
            name: owner.name.clone(),
        })
    }
}

#[derive(Default)]
struct Group {
    pods: usize,
    providers: BTreeSet<String>,
    /// Most have one or none, for which a set would take many times the room.
    findings: Vec<Finding>,
    stops: BTreeSet<String>,
    holds: BTreeSet<String>,
    takes_over: BTreeSet<String>,
    uses_bookend: bool,
    /// What any of its pods has shown.
    proofs: BTreeSet<Proof>,
}

#[derive(Default)]
pub(super) struct Tally {
    owners: HashMap<Name, Name>,
    groups: BTreeMap<Name, Group>,
    hanging: Vec<Hanging>,
    given_back: GivenBack,
}

impl Tally {
    /// Says whether the object has an owner that makes its pods. A chart's release or an operator that only made the
    /// Deployment does not count, so that the Deployment's own template is checked.
    pub(super) fn note_owner(&mut self, kind: &str, metadata: &Meta) -> bool {
        let Some(owner) =
            Name::of_owner(metadata).filter(|_| ["ReplicaSet", "Job"].contains(&kind))
        else {
            return false;
        };
        self.owners.insert(Name::of(kind, metadata), owner);
        true
    }

    pub(super) fn add_template(&mut self, name: Name, explained: Explained) {
        self.groups.entry(name).or_default().add(explained);
    }

    pub(super) fn add_finding(&mut self, name: Name, finding: Finding) {
        let group = self.groups.entry(name).or_default();
        group.uses_bookend = true;
        group.add_finding(finding);
    }

    pub(super) fn add_pod(
        &mut self,
        pod: &Pod,
        explained: Explained,
        config: &config::Sidecars,
        proofs: Vec<Proof>,
    ) {
        // Kubelet runs these from files, and neither a webhook nor Bookend serves them.
        if pod.annotation("kubernetes.io/config.mirror").is_some() {
            return;
        }
        let direct =
            Name::of_owner(&pod.metadata).unwrap_or_else(|| Name::of("Pod", &pod.metadata));
        self.hanging.extend(hanging(pod, &direct, config));
        if explained
            .findings
            .iter()
            .all(|finding| finding.weight != Weight::Stay)
        {
            self.give_back(pod, &explained);
        }
        let chain = std::iter::successors(Some(&direct), |name| self.owners.get(name));
        let top = chain
            .take(MAX_OWNER_DEPTH)
            .last()
            .unwrap_or(&direct)
            .clone();
        let group = self.groups.entry(top).or_default();
        group.pods += 1;
        group.proofs.extend(proofs);
        group.add(explained);
    }

    /// Counts the agents and proxies that would go. An init container holds its requests only for a moment.
    fn give_back(&mut self, pod: &Pod, explained: &Explained) {
        let init = pod.spec.init_containers.iter();
        let native =
            init.filter(|container| container.restart_policy == Some(RestartPolicy::Always));
        for container in native.chain(&pod.spec.containers) {
            if explained
                .containers
                .iter()
                .any(|kept| kept.name == container.name)
            {
                continue;
            }
            let request = |name: &str| {
                container
                    .resources
                    .requests
                    .get(name)
                    .and_then(quantity::parse)
                    .unwrap_or(0.0)
            };
            self.given_back.containers += 1;
            self.given_back.millicores += (request("cpu") * 1000.0).round() as u64;
            self.given_back.memory_bytes += request("memory") as u64;
        }
    }

    pub(super) fn report(self) -> Report {
        let mut totals = Totals::default();
        let mut counts: BTreeMap<(Weight, String), usize> = BTreeMap::new();
        let mut workloads = Vec::new();
        let mut namespaces: BTreeMap<String, Totals> = BTreeMap::new();
        for (name, mut group) in self.groups {
            group.drop_what_is_settled();
            let causes: BTreeSet<_> = group
                .findings
                .iter()
                .map(|finding| (finding.weight, &finding.cause))
                .collect();
            for (weight, cause) in causes {
                *counts.entry((weight, cause.clone())).or_default() += 1;
            }
            let checked = group.checked(name);
            totals.add(&checked);
            namespaces
                .entry(checked.namespace.clone())
                .or_default()
                .add(&checked);
            workloads.push(checked);
        }
        let mut causes: Vec<_> = counts
            .into_iter()
            .map(|((weight, cause), workloads)| Cause {
                weight,
                cause,
                workloads,
            })
            .collect();
        causes.sort_by_key(|cause| std::cmp::Reverse((cause.weight, cause.workloads)));
        Report {
            totals,
            namespaces,
            causes,
            workloads,
            hanging: self.hanging,
            given_back: self.given_back,
            notes: Vec::new(),
        }
    }
}

impl Group {
    fn add(&mut self, explained: Explained) {
        let identities = explained.containers.iter().flat_map(|role| &role.identity);
        self.providers.extend(
            identities
                .filter(|gets| gets.injected)
                .map(|gets| gets.provider.into()),
        );
        self.providers.extend(explained.served_by.iter().cloned());
        self.takes_over.extend(explained.served_by);
        self.stops
            .extend(explained.stops.into_iter().map(|stop| stop.container));
        self.holds
            .extend(explained.start.into_iter().flat_map(|start| start.holds));
        self.uses_bookend |= explained.uses_bookend;
        for finding in explained.findings {
            self.add_finding(finding);
        }
    }

    fn add_finding(&mut self, finding: Finding) {
        if let Err(place) = self.findings.binary_search(&finding) {
            self.findings.reserve_exact(1);
            self.findings.insert(place, finding);
        }
    }

    /// The rest lose their proofs, so that two which read the same become one.
    fn drop_what_is_settled(&mut self) {
        let findings = std::mem::take(&mut self.findings).into_iter();
        let open = findings.filter(|finding| !self.proofs.contains(&finding.proof));
        self.findings = open.map(|finding| finding.shown_by(Proof::None)).collect();
        self.findings.dedup();
    }

    fn checked(self, name: Name) -> Checked {
        let verdict = match self.findings.iter().map(|finding| finding.weight).max() {
            Some(Weight::Stay) => Outlook::Stay,
            Some(Weight::Change) => Outlook::Change,
            Some(Weight::Unknown) => Outlook::Unknown,
            Some(Weight::Advice) | None => Outlook::Unchanged,
        };
        Checked {
            namespace: name.namespace,
            kind: name.kind,
            name: name.name,
            verdict,
            pods: self.pods,
            providers: self.providers.into_iter().collect(),
            uses_bookend: self.uses_bookend,
            stops: self.stops.into_iter().collect(),
            holds: self.holds.into_iter().collect(),
            takes_over: self.takes_over.into_iter().collect(),
            findings: self.findings.into_iter().rev().collect(),
        }
    }
}

fn hanging(pod: &Pod, owner: &Name, config: &config::Sidecars) -> Option<Hanging> {
    let roles = classify(pod, config);
    let likely = left_running(pod, &roles);
    let hang = hang(pod, &pod.status.container_statuses, &roles, &likely)?;
    let needs_annotation = hang
        .running
        .iter()
        .any(|name| likely.contains(&name.as_str()));
    Some(Hanging {
        namespace: owner.namespace.clone(),
        kind: owner.kind.clone(),
        name: owner.name.clone(),
        pod: pod.metadata.name.clone(),
        since: hang.since,
        bookend_ends_it: !needs_annotation
            && hang.not_started.is_empty()
            && roles.hands_off.is_none(),
        sidecars: [hang.running, hang.not_started].concat(),
    })
}
