//! The starts of one pod that have yet to take their values: what each is answered, and when that is worked out again. Pure.
//!
//! Kubelet tries a refused container again after anything from a second to five minutes, and a handler cannot wait for a
//! slow Vault. So an answer stands until its container has taken it, and is kept current meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use vecmap::VecMap;

use super::one_try::has_one_try;
use crate::model::limits::{HELD_VARIABLE_BYTES, KEPT_VARIABLE_BYTES};
use crate::model::pod::Pod;
use crate::model::runs::State;
use crate::model::time::{Backoff, Moment};
use crate::providers::budget::Hold;
use crate::providers::keep::WAITING_POD_RETRY;
use crate::providers::plan::Injection;
use crate::providers::questions::{Answer, Question, size_of_variables};
use crate::providers::vault::worker::requests::Occasion;

/// The range of the pause before a good answer is worked out again.
const SHORTEST_REFRESH: Duration = Duration::from_secs(1);
const LONGEST_REFRESH: Duration = Duration::from_secs(10);
/// For this long, what Vault has said for one container is current for those that start beside it.
const SHARED_FOR: Duration = Duration::from_secs(5);
/// A good answer that is not taken for this long is withdrawn. It is more than kubelet's longest pause between tries.
const PATIENCE: Duration = Duration::from_secs(360);
/// How long a question that there is no room for stays refused. It is not kept, so the container has to ask again.
const TURNED_AWAY_FOR: Duration = Duration::from_secs(20);
/// Such a try is over by then, since the runtime gives a handler no longer.
const ONE_TRY_LASTS: Duration = Duration::from_secs(2);

struct Start {
    question: Arc<Question>,
    occasion: Occasion,
    due: Moment,
    backoff: Backoff,
    /// When it was first answered well, if its last answer is good.
    good_since: Option<Moment>,
    value_bytes: usize,
    has_one_try: bool,
    /// The last run's, until there is a good answer.
    kept: Option<Box<Kept>>,
}

/// What a container has been created with. The runtime holds it now.
struct Given {
    bytes: usize,
    kept: Option<Box<Kept>>,
}

/// A container's values, and the digest of the references that they are for.
struct Kept {
    digest: u64,
    injection: Injection,
}

/// Containers that start together: one init container, or all of the others.
struct Stage {
    index: usize,
    began: Moment,
}

pub(super) enum Next {
    /// Work out the answer, and `settle` it.
    Answer(Arc<Question>, Occasion),
    /// Withdraw this container's answer.
    Withdraw(String),
    WaitUntil(Moment),
}

pub(super) struct Waiting<'a> {
    pod: &'a Pod,
    starts: BTreeMap<String, Start>,
    given: VecMap<String, Given>,
    troubles: BTreeMap<String, String>,
    stage: Stage,
    room: Hold,
}

/// Nothing of the pod's runs before the containers of stage 0.
pub(super) fn stage_of(pod: &Pod, container: &str) -> usize {
    let init = &pod.spec.init_containers;
    let index = init.iter().position(|other| other.name == container);
    index.unwrap_or(init.len())
}

impl<'a> Waiting<'a> {
    pub(super) fn new(pod: &'a Pod, room: Hold, now: Moment) -> Self {
        Self {
            pod,
            starts: BTreeMap::new(),
            given: VecMap::new(),
            troubles: BTreeMap::new(),
            stage: Stage {
                index: 0,
                began: now,
            },
            room,
        }
    }

    pub(super) fn trouble(&self) -> Option<&String> {
        self.troubles.values().next()
    }

    pub(super) fn are_all_answered(&self) -> bool {
        self.starts.values().all(|start| start.good_since.is_some())
    }

    /// For a start that the runtime has not asked about yet. Whatever the pod's files have fetched is current for it.
    pub(super) fn expect(&mut self, question: Question, now: Moment) -> Option<Answer> {
        self.add(question, Moment(0), now)
    }

    /// Gives an answer at once if there is no room for the question.
    pub(super) fn ask(&mut self, question: Question, now: Moment) -> Option<Answer> {
        if self.start_mut(&question).is_some() {
            return None;
        }
        if question.restart_count > 0 {
            return self.add(question, now, now);
        }
        let index = stage_of(self.pod, &question.container);
        if index != self.stage.index {
            self.stage = Stage { index, began: now };
        }
        self.add(question, self.stage.began, now)
    }

    fn add(&mut self, question: Question, current_since: Moment, now: Moment) -> Option<Answer> {
        let question = Arc::new(question);
        let given = self.given.remove(&question.container);
        let start = Start {
            question: question.clone(),
            occasion: Occasion {
                asked: now,
                is_restart: question.restart_count > 0,
                is_retry: false,
                current_since,
            },
            // Before any answer that only has to be kept current.
            due: Moment(0),
            backoff: Backoff::new(Duration::from_millis(500), WAITING_POD_RETRY),
            good_since: None,
            value_bytes: 0,
            has_one_try: false,
            kept: given.and_then(|given| given.kept),
        };
        self.troubles.remove(&question.container);
        self.starts.insert(question.container.clone(), start);
        let why = self.charge().err()?;
        self.remove(&question.container);
        Some(self.failure(&question, why, now.plus(TURNED_AWAY_FOR)))
    }

    pub(super) fn note_creation(&mut self, container: &str) {
        if let Some(start) = self.remove(container) {
            let of_kept = |kept: &Kept| size_of_variables(&kept.injection.env);
            let given = Given {
                bytes: start.kept.as_deref().map_or(start.value_bytes, of_kept),
                kept: start.kept,
            };
            self.given.insert(container.into(), given);
            self.given.shrink_to_fit();
        }
    }

    fn remove(&mut self, container: &str) -> Option<Start> {
        self.troubles.remove(container);
        let start = self.starts.remove(container);
        if self.starts.is_empty() {
            // An emptied map keeps its room, which would be for the pod's life.
            self.starts = BTreeMap::new();
        }
        // To hold less never fails.
        let _ = self.charge();
        start
    }

    pub(super) fn next(&mut self, now: Moment) -> Next {
        let Some(start) = self.starts.values().min_by_key(|start| start.due) else {
            return Next::WaitUntil(Moment::NEVER);
        };
        if now < start.due {
            return Next::WaitUntil(start.due);
        }
        let question = start.question.clone();
        if start.good_since.is_some_and(|at| now.since(at) > PATIENCE) {
            self.remove(&question.container);
            return Next::Withdraw(question.container.clone());
        }
        let mut occasion = start.occasion;
        if occasion.current_since > Moment(0) {
            let oldest = Moment(now.0.saturating_sub(SHARED_FOR.as_secs() * 1000));
            occasion.current_since = occasion.current_since.max(oldest);
        }
        Next::Answer(question, occasion)
    }

    /// Takes the values and the end of their life. Gives the answer, unless the container has no more use for one.
    pub(super) fn settle(
        &mut self,
        question: &Question,
        result: Result<(Injection, Moment), String>,
        now: Moment,
    ) -> Option<Answer> {
        let start = self.start_mut(question)?;
        start.occasion.current_since = now;
        start.value_bytes = match &result {
            Ok((injection, _)) => size_of_variables(&injection.env),
            Err(_) => 0,
        };
        match self.charge().and(result) {
            Ok((injection, until)) => {
                let kept = self.copy_to_keep(question, &injection);
                let start = self.start_mut(question)?;
                start.kept = kept;
                let half_life = until.since(now) / 2;
                start.due = now.plus(half_life.clamp(SHORTEST_REFRESH, LONGEST_REFRESH));
                start.good_since.get_or_insert(now);
                start.occasion.is_retry = false;
                start.backoff.reset();
                self.troubles.remove(&question.container);
                Some(Answer {
                    question: question.id(),
                    until,
                    result: Ok(injection),
                })
            }
            Err(why) => {
                let start = self.start_mut(question)?;
                start.due = now.plus(start.backoff.delay());
                start.good_since = None;
                start.occasion.is_retry = true;
                start.value_bytes = 0;
                // To hold less never fails.
                let _ = self.charge();
                let failure = self.failure(question, why, Moment::NEVER);
                self.last_values(question.container.as_str(), now)
                    .or(Some(failure))
            }
        }
    }

    fn copy_to_keep(&self, question: &Question, injection: &Injection) -> Option<Box<Kept>> {
        let name = &question.container;
        let others = self.starts.iter().filter(|(other, _)| *other != name);
        let of_starts = others.map(|(_, start)| &start.kept);
        let of_given = self.given.values().map(|given| &given.kept);
        let all = of_starts.chain(of_given).flatten();
        let bytes: usize = all
            .map(|kept| &kept.injection)
            .chain([injection])
            .map(|injection| size_of_variables(&injection.env))
            .sum();
        let is_worth_keeping =
            has_one_try(self.pod, name, State::Unknown) && bytes <= KEPT_VARIABLE_BYTES;
        is_worth_keeping.then(|| {
            Box::new(Kept {
                digest: question.digest,
                injection: injection.clone(),
            })
        })
    }

    /// Kubelet will not try this container again, so a refusal would be worse than old values.
    pub(super) fn note_one_try(&mut self, container: &str) {
        if let Some(start) = self.starts.get_mut(container) {
            start.has_one_try = true;
        }
    }

    /// The last run's values, for a container that is in its one try and has no better answer.
    pub(super) fn last_values(&self, container: &str, now: Moment) -> Option<Answer> {
        let start = self.starts.get(container)?;
        let kept = start.kept.as_ref()?;
        let until = start.occasion.asked.plus(ONE_TRY_LASTS);
        let is_needed = start.has_one_try && start.good_since.is_none() && now < until;
        (is_needed && kept.digest == start.question.digest).then(|| Answer {
            question: start.question.id(),
            until,
            result: Ok(kept.injection.clone()),
        })
    }

    /// A good answer stands while the next is on its way. With none, the pod's events should say why it waits.
    pub(super) fn note_delay(&mut self, question: &Question) -> Option<Answer> {
        let has_good_answer = self.start_mut(question)?.good_since.is_some();
        let why = "Vault is slow to answer".into();
        (!has_good_answer).then(|| self.failure(question, why, Moment::NEVER))
    }

    fn start_mut(&mut self, question: &Question) -> Option<&mut Start> {
        let start = self.starts.get_mut(&question.container);
        start.filter(|start| start.question.id() == question.id())
    }

    fn failure(&mut self, question: &Question, why: String, until: Moment) -> Answer {
        let container = &question.container;
        self.troubles
            .insert(container.clone(), format!("{container}: {why}"));
        Answer {
            question: question.id(),
            until,
            result: Err(why),
        }
    }

    /// The pod's budget counts the containers that have started too. If it did not, whether a pod starts would depend on
    /// how many of its containers happen to wait at once.
    fn charge(&mut self) -> Result<(), String> {
        let each = self.starts.values();
        let held: usize = each
            .map(|start| start.question.size() + start.value_bytes)
            .sum();
        let given: usize = self.given.values().map(|given| given.bytes).sum();
        if held + given > HELD_VARIABLE_BYTES.pod {
            return Err(format!(
                "the variables of the pod's containers are over the limit of {} MiB in all; give them large secrets as files",
                HELD_VARIABLE_BYTES.pod >> 20
            ));
        }
        let resized = self.room.resize(held);
        resized.map_err(|why| format!("{why}, so it waits for room"))
    }
}

#[cfg(test)]
mod tests;
