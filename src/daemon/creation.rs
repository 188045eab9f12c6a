//! One container that is being created: what admission is asked of it, and what is remembered of the answer.

use tokio::time::Instant;

use super::pods::{Entry, PodState};
use super::tasks::Tasks;
use crate::admission::given::Given;
use crate::admission::hold::{Hold, HoldAttempts, Subject, WaitState};
use crate::admission::one_try::has_one_try;
use crate::admission::policy::{Need, Policy, restart_count};
use crate::admission::preparation::Preparation;
use crate::admission::wrap::{Candidate, Wrap};
use crate::admission::{Cause, ProviderState, Request, Verdict, admit, first_in_line, size};
use crate::clients::nri::{Adjustment, Container, Sandbox};
use crate::model::config::Mode;
use crate::model::runs::State;
use crate::model::time::Moment;
use crate::providers::questions::Questions;

/// What admission needs besides the pod's state.
pub(super) struct Creation<'a> {
    pub pod: &'a Sandbox,
    pub container: &'a Container,
    pub entry: &'a Entry,
    pub mode: Mode,
    /// Every provider's name and need, in their order.
    pub needs: Vec<(String, Need)>,
    pub need_to_wait: Need,
    pub need_of_init: Need,
    /// Why the pod itself cannot be read, if that is so.
    pub outage: Option<String>,
    /// Stands in for a provider whose task has not begun.
    pub not_begun: Preparation,
    pub questions: Questions,
    pub is_last_chance: bool,
    /// `nri.maxContainerSize`.
    pub size_limit: Option<usize>,
}

fn questions_about(container: &Container) -> Questions {
    Questions::about(
        &container.name,
        restart_count(container),
        container.variables(),
    )
}

/// What became of the container.
pub(super) struct Outcome {
    pub answer: Result<Adjustment, String>,
    pub is_refused_for_sidecars: bool,
}

impl Outcome {
    pub(super) fn new(verdict: &Verdict<'_>, answer: Result<Adjustment, String>) -> Self {
        let is_refused_for_sidecars = match verdict {
            Verdict::Refuse(refusals) => refusals
                .iter()
                .any(|refusal| refusal.cause == Cause::Sidecars),
            Verdict::Start(_) => false,
        };
        Self {
            answer,
            is_refused_for_sidecars,
        }
    }
}

impl<'a> Creation<'a> {
    pub(super) fn new(
        tasks: &Tasks,
        pod: &'a Sandbox,
        container: &'a Container,
        entry: &'a Entry,
        state: &PodState,
    ) -> Self {
        let config = tasks.config();
        let policy = Policy::of(&config);
        let has_spec = entry.pod().is_some();
        // Where we have the pod's spec, the plan is what says whether a webhook has served it.
        let name_only = Container {
            name: container.name.clone(),
            ..Container::default()
        };
        let judged = if has_spec { &name_only } else { container };
        let is_ours = || {
            tasks
                .store
                .folder(&pod.uid)
                .is_ok_and(|folder| folder.exists())
        };
        let is_turned_away = policy.mode == Mode::Drain && !is_ours();
        let needs = policy.rules.iter().map(|rule| {
            let need = if is_turned_away {
                Need::No
            } else {
                policy.need_for(rule, pod, judged)
            };
            (rule.provider.clone(), need)
        });
        let mut needs: Vec<_> = needs.collect();
        // A provider that has left the configuration goes on serving the pods that it has.
        for name in state.preparations.keys() {
            if needs.iter().all(|(listed, _)| listed != name) {
                needs.push((name.clone(), Need::Asked));
            }
        }
        // Only a pod that we know can have a restart that is held.
        let may_be_held = !is_turned_away && (has_spec || restart_count(container) == 0);
        Self {
            need_to_wait: if may_be_held {
                policy.need_to_wait(pod)
            } else {
                Need::No
            },
            need_of_init: match is_turned_away {
                true => Need::No,
                false => policy.need_of_init(pod, container),
            },
            pod,
            container,
            entry,
            mode: policy.mode_in(&pod.namespace),
            needs,
            outage: None,
            not_begun: Preparation::default(),
            questions: questions_about(container),
            is_last_chance: false,
            size_limit: size::limit_for(pod, config.nri.max_container_size),
        }
    }
}

impl Creation<'_> {
    fn is_first_start(&self) -> bool {
        restart_count(self.container) == 0
    }

    pub(super) fn verdict<'a>(&'a self, state: &'a PodState) -> Verdict<'a> {
        let request = Request {
            container: &self.container.name,
            sandbox: &self.pod.id,
            mode: self.mode,
            now: Moment::now(),
            outage: self.outage.as_deref(),
            waited: state
                .first_refusal
                .map(|at| at.elapsed())
                .unwrap_or_default(),
            behind: self.behind(state).filter(|_| self.is_first_start()),
            hold: self.hold(state),
            wrap: self.wrap(state),
            questions: Some(&self.questions),
            is_last_chance: self.is_last_chance,
        };
        let providers = self.needs.iter().map(|(name, need)| ProviderState {
            name,
            need: *need,
            preparation: state.preparations.get(name).unwrap_or(&self.not_begun),
        });
        admit(&request, &providers.collect::<Vec<_>>())
    }

    pub(super) fn ask_keepers(&self) {
        let state = self.entry.state.borrow();
        for keeping in state.preparations.values().filter_map(Preparation::keeping) {
            keeping.ask(&self.questions, Moment::now());
        }
    }

    pub(super) fn has_last_values(&self) -> bool {
        let state = self.entry.state.borrow();
        let mut keepings = state.preparations.values().filter_map(Preparation::keeping);
        !self.is_first_start() && keepings.any(|keeping| keeping.has_last_values(&self.questions))
    }

    /// Whether kubelet would try only once to restart it, after a run that has ended like this.
    pub(super) fn has_one_try(&self, last_run: State) -> bool {
        let pod = self.entry.pod();
        pod.is_some_and(|pod| has_one_try(&pod, &self.container.name, last_run))
    }

    /// A main that waits for the sidecars is ahead only of other mains. A sidecar behind it would never start.
    fn behind<'a>(&self, state: &'a PodState) -> Option<&'a str> {
        let name = &self.container.name;
        let held = state.start.held();
        let ahead = state
            .containers
            .in_line()
            .into_iter()
            .filter(|refused| held.contains(name) || !held.contains(refused));
        first_in_line(ahead, self.entry.pod().as_deref(), name)
    }

    fn hold(&self, state: &PodState) -> Hold {
        state.start.hold(&Subject {
            name: &self.container.name,
            runtime_handler: &self.pod.runtime_handler,
            need: self.need_to_wait,
            attempts: &self.attempts(state),
            now: Moment::now(),
        })
    }

    fn wrap(&self, state: &PodState) -> Wrap {
        let name = &self.container.name;
        let restart_count = restart_count(self.container);
        state.keep.wrap(&Candidate {
            name,
            runtime_handler: &self.pod.runtime_handler,
            command: &self.container.args,
            need: self.need_of_init,
            tries: state.containers.tries_with_init(name, restart_count),
        })
    }

    fn attempts(&self, state: &PodState) -> HoldAttempts {
        state
            .containers
            .hold_attempts(&self.container.name, restart_count(self.container))
    }

    /// Notes the outcome, for the siblings' order, for the wait, and for the report of bare containers.
    pub(super) fn remember(&self, outcome: &Outcome, state: &mut PodState) {
        let name = &self.container.name;
        if matches!(state.start, WaitState::Waiting(_)) {
            self.remember_for_wait(outcome, state);
        }
        match &outcome.answer {
            Ok(adjustment) => {
                let given = Given::of(&adjustment.annotations);
                state.containers.forget_refusal(name);
                state.containers.note_run(self.container, given);
                if !adjustment.args.is_empty() {
                    let restart_count = restart_count(self.container);
                    state.containers.note_try_with_init(name, restart_count);
                }
                let preparations = state.preparations.values_mut();
                for keeping in preparations.filter_map(Preparation::keeping_mut) {
                    keeping.note_creation(name, self.has_one_try(State::Unknown));
                }
            }
            Err(why) => {
                state.last_problem = Some(format!("{name} was refused: {why}"));
                state.first_refusal.get_or_insert_with(Instant::now);
                state
                    .containers
                    .note_refusal(self.pod, self.container, self.is_first_start());
            }
        }
    }

    fn remember_for_wait(&self, outcome: &Outcome, state: &mut PodState) {
        let name = &self.container.name;
        let mut attempts = self.attempts(state);
        if outcome.is_refused_for_sidecars {
            attempts.first_refusal.get_or_insert_with(Moment::now);
        }
        if let Ok(adjustment) = &outcome.answer {
            attempts.was_given_hook |= adjustment.hooks.is_some();
        }
        state
            .containers
            .note_try_in_wait(name, attempts, Moment::now());
        self.entry.wake_waiter.notify_one();
    }
}
