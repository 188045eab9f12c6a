//! What the daemon remembers of a pod's containers: one record for each. Pure.

use std::collections::BTreeMap;

use prost::Message;

use crate::admission::given::Given;
use crate::admission::hold::HoldAttempts;
use crate::clients::nri::{Container, Sandbox};
use crate::model::limits::REFUSED_BYTES;
use crate::model::pod::Syntax;
use crate::model::time::Moment;

#[derive(Default)]
struct Record {
    /// What each run that NRI shows as alive was given, by its id. The next can be created before the last one's end is told.
    runs: BTreeMap<String, Given>,
    /// Set while it has been refused its first start. The first of the pod's containers to be refused has the lowest.
    place_in_line: Option<usize>,
    /// Its last try, if that was refused, at a first start or a later one.
    refused_try: Option<RefusedTry>,
    /// Set once kubelet has asked for it in this round of the wait for the sidecars.
    in_wait: Option<InWait>,
    /// The restart count of its last run that was given the init, and how often that run was.
    given_init: (u32, u32),
}

struct InWait {
    attempts: HoldAttempts,
    last_asked: Moment,
}

/// One of kubelet's tries at a container, as NRI told of it.
pub(super) struct RefusedTry {
    pub sandbox: Sandbox,
    pub container: Container,
}

impl RefusedTry {
    /// Of the container's variables, admission needs only the references and their settings.
    fn new(sandbox: &Sandbox, container: &Container) -> Self {
        let references = container
            .variables()
            .filter(|(name, value)| Syntax::ALL.iter().any(|syntax| syntax.needs(name, value)))
            .map(|(name, value)| format!("{name}={value}").into_bytes());
        Self {
            sandbox: sandbox.clone(),
            container: Container {
                name: container.name.clone(),
                annotations: container.annotations.clone(),
                env: references.collect(),
                ..Container::default()
            },
        }
    }

    fn bytes(&self) -> usize {
        self.sandbox.encoded_len() + self.container.encoded_len()
    }
}

/// One run of a container, and the identities that it has.
#[derive(Clone, Copy)]
pub(super) struct Started<'a> {
    pub name: &'a str,
    pub id: &'a str,
    pub given: &'a Given,
}

/// By the containers' names.
#[derive(Default)]
pub(super) struct Containers(BTreeMap<String, Record>);

impl Containers {
    fn record(&mut self, name: &str) -> &mut Record {
        self.0.entry(name.into()).or_default()
    }

    pub(super) fn running(&self) -> impl Iterator<Item = Started<'_>> {
        self.0.iter().flat_map(|(name, record)| {
            let runs = record.runs.iter();
            runs.map(move |(id, given)| Started { name, id, given })
        })
    }

    pub(super) fn note_run(&mut self, container: &Container, given: Given) {
        let runs = &mut self.record(&container.name).runs;
        runs.insert(container.id.clone(), given);
    }

    /// Says whether the run was known.
    pub(super) fn note_end(&mut self, container: &Container) -> bool {
        let record = self.0.get_mut(&container.name);
        record.is_some_and(|record| record.runs.remove(&container.id).is_some())
    }

    /// Starts afresh from what NRI says is alive. A container may have run and ended while the daemon was away.
    pub(super) fn synchronize(&mut self, alive: &[&Container]) {
        for record in self.0.values_mut() {
            record.runs.clear();
            record.place_in_line = None;
            record.refused_try = None;
        }
        for container in alive {
            self.note_run(container, Given::of(&container.annotations));
        }
    }

    /// Past the pod's budget, the try is not remembered, and so the container starts at kubelet's own next one.
    pub(super) fn note_refusal(
        &mut self,
        sandbox: &Sandbox,
        container: &Container,
        is_first_start: bool,
    ) {
        self.record(&container.name).refused_try = None;
        let refused = RefusedTry::new(sandbox, container);
        let held: usize = self.refused_tries().map(RefusedTry::bytes).sum();
        let places = self.0.values().filter_map(|record| record.place_in_line);
        let next_place = places.max().map_or(0, |last| last + 1);

        let record = self.record(&container.name);
        if held + refused.bytes() <= REFUSED_BYTES {
            record.refused_try = Some(refused);
        }
        if is_first_start {
            record.place_in_line.get_or_insert(next_place);
        }
    }

    pub(super) fn forget_refusal(&mut self, name: &str) {
        if let Some(record) = self.0.get_mut(name) {
            record.place_in_line = None;
            record.refused_try = None;
        }
    }

    /// Those that were refused their first start and have not had it since, in the order of their refusals.
    pub(super) fn in_line(&self) -> Vec<&String> {
        let places = self
            .0
            .iter()
            .filter_map(|(name, record)| Some((record.place_in_line?, name)));
        BTreeMap::from_iter(places).into_values().collect()
    }

    pub(super) fn refused_tries(&self) -> impl Iterator<Item = &RefusedTry> {
        let records = self.0.values();
        records.filter_map(|record| record.refused_try.as_ref())
    }

    pub(super) fn forget_refused_tries(&mut self) {
        for record in self.0.values_mut() {
            record.refused_try = None;
        }
    }

    /// Of this run, in this round of the wait.
    pub(super) fn hold_attempts(&self, name: &str, restart_count: u32) -> HoldAttempts {
        let in_wait = self.0.get(name).and_then(|record| record.in_wait.as_ref());
        match in_wait.map(|in_wait| &in_wait.attempts) {
            Some(known) if known.restart_count == restart_count => known.clone(),
            _ => HoldAttempts {
                restart_count,
                ..HoldAttempts::default()
            },
        }
    }

    pub(super) fn note_try_in_wait(&mut self, name: &str, attempts: HoldAttempts, now: Moment) {
        self.record(name).in_wait = Some(InWait {
            attempts,
            last_asked: now,
        });
    }

    pub(super) fn tries_with_init(&self, name: &str, restart_count: u32) -> u32 {
        match self.0.get(name).map(|record| record.given_init) {
            Some((run, tries)) if run == restart_count => tries,
            _ => 0,
        }
    }

    pub(super) fn note_try_with_init(&mut self, name: &str, restart_count: u32) {
        let tries = self.tries_with_init(name, restart_count);
        self.record(name).given_init = (restart_count, tries + 1);
    }

    /// When kubelet last asked to create each, in this round of the wait.
    pub(super) fn last_asked(&self) -> BTreeMap<String, Moment> {
        let asked = |(name, record): (&String, &Record)| {
            Some((name.clone(), record.in_wait.as_ref()?.last_asked))
        };
        self.0.iter().filter_map(asked).collect()
    }

    /// Whether kubelet has come to it in this round of the wait, or it is alive.
    pub(super) fn has_had_its_turn(&self, name: &str) -> bool {
        let record = self.0.get(name);
        record.is_some_and(|record| record.in_wait.is_some() || !record.runs.is_empty())
    }

    pub(super) fn begin_round_of_wait(&mut self) {
        for record in self.0.values_mut() {
            record.in_wait = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refused_containers_keep_their_places_until_they_start() {
        let mut containers = Containers::default();
        for (name, is_first_start) in [("b", true), ("c", false), ("a", true), ("b", true)] {
            let container = Container {
                name: name.into(),
                ..Container::default()
            };
            containers.note_refusal(&Sandbox::default(), &container, is_first_start);
        }
        assert_eq!(containers.in_line(), ["b", "a"]);
        assert_eq!(containers.refused_tries().count(), 3);
        containers.forget_refusal("b");
        assert_eq!(containers.in_line(), ["a"]);
        containers.synchronize(&[]);
        assert!(containers.in_line().is_empty());
    }
}
