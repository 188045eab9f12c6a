//! Sorts what is wrong with a workload: what refuses it, what a move from the webhooks needs, and what is only advice.

use super::Planned;
use super::mistakes::{self, Vocabulary};
use super::verdict::{Finding, Owner, Weight};
use crate::model::config::Config;
use crate::model::object::Objects;
use crate::model::pod::Pod;
use crate::model::text;
use crate::providers::mistake::{Mistake, Remedy};
use crate::providers::plan::Plan;
use crate::providers::{self, Change, Provider};

/// Each finding but an unknown is also a line in `refused` or in `warnings`.
pub(super) struct Findings<'a> {
    vocabulary: &'a Vocabulary,
    pub list: Vec<Finding>,
    pub refused: Vec<String>,
    pub warnings: Vec<String>,
}

fn weight_of(remedy: Remedy) -> Weight {
    match remedy {
        Remedy::Stay => Weight::Stay,
        Remedy::Change => Weight::Change,
    }
}

impl<'a> Findings<'a> {
    pub(super) fn new(vocabulary: &'a Vocabulary) -> Self {
        Self {
            vocabulary,
            list: Vec::new(),
            refused: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub(super) fn add_plan(
        &mut self,
        pod: &Pod,
        planned: &Planned<'_>,
        was_served: bool,
        has_account: bool,
    ) {
        let provider = &*planned.provider;
        let name = provider.name();
        for change in provider.faults(pod) {
            self.warn(Finding::of_change(change));
        }
        match &planned.plan {
            Plan::Refuse(why) => self.refuse(why.clone().within(name)),
            Plan::Grant(grant) => {
                // They could be about a ServiceAccount that is not at hand.
                if has_account || !provider.needs_account(pod) {
                    self.warnings.extend(grant.notes.iter().cloned());
                }
                for change in provider.changes(pod, grant) {
                    self.refused.push(format!("{name}: {change}"));
                    self.list.push(Finding::of_change(change));
                }
                for why in &planned.review.faults {
                    self.refuse(why.clone().within(name));
                }
            }
            Plan::Nothing(why) => self.add_nothing(pod, provider, why, was_served),
        }
    }

    fn add_nothing(&mut self, pod: &Pod, provider: &dyn Provider, why: &str, was_served: bool) {
        let name = provider.name();
        if was_served || (provider.why_left_out(pod).is_some() && provider.is_asked_by(pod)) {
            let change = Change {
                cause: "a pod that would start without its identity or secrets",
                why: format!("the pod needs {name}, and would start without it: {why}"),
                lines: provider.lines_to_ask(pod),
            };
            let owner = match provider.why_left_out(pod) {
                Some(_) if change.lines.is_none() => Owner::Platform,
                _ => Owner::Team,
            };
            self.warn(Finding::of_change(change).owned_by(owner));
        }
    }

    pub(super) fn add_objects(&mut self, pod: &Pod, objects: &Objects, config: &Config) {
        if objects.is_empty() {
            return;
        }
        for provider in providers::every(config) {
            for Mistake { why, remedy } in provider.object_faults(pod, objects) {
                let cause = "a Secret that only a webhook fills in";
                self.warn(Finding::new(weight_of(remedy), cause, why));
            }
        }
    }

    pub(super) fn add_early_expansions(&mut self, pod: &Pod, plans: &[Planned<'_>]) {
        for container in pod.all_containers() {
            for why in mistakes::early_expansions(container, plans, self.vocabulary) {
                let change = Change {
                    cause: "a $(VARIABLE) that kubelet expands before Bookend sets it",
                    why,
                    lines: None,
                };
                self.warn(Finding::of_change(change));
            }
        }
    }

    /// `limit` is `nri.maxContainerSize`. A container has at least what its own spec says.
    pub(super) fn add_oversized(&mut self, pod: &Pod, limit: Option<usize>) {
        let Some(limit) = limit else { return };
        for container in pod.all_containers() {
            let variables = container
                .env
                .iter()
                .flat_map(|each| [&each.name, &each.value]);
            let texts = variables.chain(&container.command).chain(&container.args);
            let bytes: usize = texts.map(String::len).sum();
            if bytes > limit {
                self.refuse(format!(
                    "size: the variables and arguments of {} come to {} KiB, and nri.maxContainerSize allows {} KiB",
                    container.name,
                    bytes.div_ceil(1024),
                    limit >> 10
                ));
            }
        }
    }

    /// Its text starts with the provider's name.
    pub(super) fn refuse(&mut self, mistake: impl Into<Mistake>) {
        let Mistake { why, remedy } = mistake.into();
        self.list
            .push(Finding::new(weight_of(remedy), self.cause_of(&why), &why));
        self.refused.push(why);
    }

    /// The first key that a refusal names, with no secret's name in it. Or else the refusal's start.
    fn cause_of(&self, why: &str) -> String {
        let mut words = why.split([' ', ':', ',']).filter(|word| word.contains('/'));
        let key = words.find_map(|word| self.vocabulary.pattern_of(word));
        key.map_or_else(|| text::clip(why, 80), String::from)
    }

    pub(super) fn warn(&mut self, finding: Finding) {
        self.warnings.push(finding.to_string());
        self.list.push(finding);
    }
}
