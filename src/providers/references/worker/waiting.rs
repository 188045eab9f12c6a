//! The starts of one pod that have yet to take their values: what each is answered, and when that is worked out again. Pure.
//!
//! Kubelet tries a refused container again after anything from a second to five minutes, and a handler cannot wait for a
//! slow store. So an answer stands until its container has taken it, and is kept current meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use vecmap::VecMap;

use crate::model::limits::HELD_VARIABLE_BYTES;
use crate::model::pod::Pod;
use crate::model::time::{Backoff, Moment};
use crate::providers::budget::Hold;
use crate::providers::keep::WAITING_POD_RETRY;
use crate::providers::plan::Injection;
use crate::providers::questions::{Answer, Question, size_of_variables};

/// The range of the pause before a good answer is worked out again.
const SHORTEST_REFRESH: Duration = Duration::from_secs(1);
const LONGEST_REFRESH: Duration = Duration::from_secs(10);
/// For this long, what the store has said for one container is current for those that start beside it.
const SHARED_FOR: Duration = Duration::from_secs(5);
/// A good answer that is not taken for this long is withdrawn. It is more than kubelet's longest pause between tries.
const PATIENCE: Duration = Duration::from_secs(360);
/// How long a question that there is no room for stays refused. It is not kept, so the container has to ask again.
const TURNED_AWAY_FOR: Duration = Duration::from_secs(20);

/// The start that a request is for.
#[derive(Clone, Copy)]
pub(crate) struct Occasion {
    /// When it was first asked about. There is a request for it again for as long as it waits.
    pub asked: Moment,
    pub is_restart: bool,
    /// The last answer for it was a failure.
    pub is_retry: bool,
    /// What the store has said since then is current. At zero, all that the provider holds is.
    pub current_since: Moment,
}

struct Start {
    question: Arc<Question>,
    occasion: Occasion,
    due: Moment,
    backoff: Backoff,
    /// When it was first answered well, if its last answer is good.
    good_since: Option<Moment>,
    value_bytes: usize,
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
    /// The bytes that each container has been created with. The runtime holds them now.
    given: VecMap<String, usize>,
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
        self.given.remove(&question.container);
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
        };
        self.troubles.remove(&question.container);
        self.starts.insert(question.container.clone(), start);
        let why = self.charge().err()?;
        self.remove(&question.container);
        Some(self.failure(&question, why, now.plus(TURNED_AWAY_FOR)))
    }

    pub(super) fn note_creation(&mut self, container: &str) {
        if let Some(start) = self.remove(container) {
            self.given.insert(container.into(), start.value_bytes);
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
                let start = self.start_mut(question)?;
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
                Some(self.failure(question, why, Moment::NEVER))
            }
        }
    }

    /// A good answer stands while the next is on its way. With none, the pod's events should say why it waits.
    pub(super) fn note_delay(&mut self, question: &Question, store: &str) -> Option<Answer> {
        let has_good_answer = self.start_mut(question)?.good_since.is_some();
        let why = format!("{store} is slow to answer");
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
        let given: usize = self.given.values().sum();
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
