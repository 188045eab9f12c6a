//! How far one provider has got with one pod, and what that means for a container.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use super::one_try::LastValues;
use super::policy::Need;
use super::{Cause, Request};
use crate::model::config::Mode;
use crate::model::time::Moment;
use crate::providers::keep::Progress;
use crate::providers::plan::{AtStart, Grant, Injection, Plan};
use crate::providers::questions::{Answer, Notice, Notices, Question, Questions};

/// What the plan has for a container whose keeper answers for each start is only for show.
static NO_INJECTION: LazyLock<Injection> = LazyLock::new(Injection::default);

/// In each state, `trouble` says why the last attempt at the next step failed.
pub(crate) enum Preparation {
    /// The pod or its ServiceAccount is yet to be read.
    Unplanned { trouble: Option<String> },
    /// The plan is not stored, and may still change.
    Provisional {
        plan: Arc<Plan>,
        /// It was made in `observe` mode, and only says what would happen.
        is_observed: bool,
        trouble: Option<String>,
    },
    /// The plan no longer changes, and is being carried out.
    Final(Keeping),
}

/// What a keeper has done so far.
pub(crate) struct Keeping {
    plan: Arc<Plan>,
    files: Files,
    /// Every container has to wait for the provider's endpoint.
    needs_endpoint: bool,
    /// The last attempt to set that up.
    endpoint: Option<Endpoint>,
    trouble: Option<String>,
    notices: Arc<Notices>,
    /// The keeper's latest answer for each container that has yet to take one.
    answers: BTreeMap<String, Answer>,
    last_values: LastValues,
}

#[derive(Clone, Copy, PartialEq)]
enum Files {
    Missing,
    /// The folders to mount exist, with nothing in them.
    Mounted,
    InPlace {
        expires: Option<Moment>,
    },
}

struct Endpoint {
    sandbox: String,
    error: Option<String>,
}

pub(super) enum Step<'a> {
    Nothing(&'a str),
    Inject {
        injection: &'a Injection,
        reason: &'a str,
    },
    /// The same, with the last run's values.
    Repeat {
        injection: &'a Injection,
        reason: &'a str,
    },
    Wait(Cause, &'a str),
}

impl Default for Preparation {
    fn default() -> Self {
        Self::Unplanned { trouble: None }
    }
}

impl Preparation {
    /// What the gate knows of every provider: that nobody is preparing anything.
    pub(crate) fn abandoned(why: &str) -> Self {
        Self::Unplanned {
            trouble: Some(why.into()),
        }
    }

    pub(crate) fn provisional(plan: Arc<Plan>, mode: Mode) -> Self {
        Self::Provisional {
            plan,
            is_observed: mode == Mode::Observe,
            trouble: None,
        }
    }

    /// Withdraws a plan that would let containers start bare. Says whether there was one.
    pub(crate) fn withdraw(&mut self) -> bool {
        let lets_start = matches!(self.plan(), Some(Plan::Nothing(_) | Plan::Grant(_)));
        if lets_start {
            *self = Self::default();
        }
        lets_start
    }

    /// Gives the notices that the keeper is to take. What a keeper has done before, for the same plan, still counts.
    pub(crate) fn make_final(&mut self, plan: Arc<Plan>, needs_endpoint: bool) -> Arc<Notices> {
        if let Self::Final(keeping) = self
            && keeping.plan == plan
        {
            keeping.trouble = None;
            return keeping.notices.clone();
        }
        let notices = Arc::<Notices>::default();
        *self = Self::Final(Keeping {
            plan,
            files: Files::Missing,
            needs_endpoint,
            endpoint: None,
            trouble: None,
            notices: notices.clone(),
            answers: BTreeMap::new(),
            last_values: LastValues::default(),
        });
        notices
    }

    pub(crate) fn advance(&mut self, progress: Progress) {
        match (self, progress) {
            (Self::Final(keeping), progress) => keeping.advance(progress),
            (
                Self::Unplanned { trouble } | Self::Provisional { trouble, .. },
                Progress::Trouble(why),
            ) => *trouble = Some(why),
            // Only a keeper reports the others.
            _ => {}
        }
    }

    pub(crate) fn plan(&self) -> Option<&Plan> {
        match self {
            Self::Unplanned { .. } => None,
            Self::Provisional { plan, .. } | Self::Final(Keeping { plan, .. }) => Some(plan),
        }
    }

    pub(crate) fn keeping(&self) -> Option<&Keeping> {
        match self {
            Self::Final(keeping) => Some(keeping),
            _ => None,
        }
    }

    pub(crate) fn keeping_mut(&mut self) -> Option<&mut Keeping> {
        match self {
            Self::Final(keeping) => Some(keeping),
            _ => None,
        }
    }

    pub(crate) fn trouble(&self) -> Option<&str> {
        match self {
            Self::Unplanned { trouble }
            | Self::Provisional { trouble, .. }
            | Self::Final(Keeping { trouble, .. }) => trouble.as_deref(),
        }
    }

    pub(crate) fn endpoint_error(&self) -> Option<&str> {
        self.keeping()?.endpoint.as_ref()?.error.as_deref()
    }

    /// Whether a container of this name should have been given its identity, or refused.
    pub(crate) fn owes(&self, container: &str) -> bool {
        match self {
            Self::Unplanned { .. } => false,
            Self::Provisional {
                plan, is_observed, ..
            } => matches!(**plan, Plan::Refuse(_)) && !is_observed,
            Self::Final(keeping) => {
                let injection = keeping.injection(container);
                injection.is_some_and(|injection| !injection.extras_only)
            }
        }
    }

    pub(super) fn step(&self, request: &Request<'_>, need: Need) -> Step<'_> {
        let grant = match self.plan() {
            None if need == Need::No => return Step::Nothing("the container does not ask for it"),
            None => return self.wait("the pod or its ServiceAccount has not been read yet"),
            Some(Plan::Nothing(why)) => return Step::Nothing(why),
            Some(Plan::Refuse(mistake)) => return Step::Wait(Cause::Invalid, &mistake.why),
            Some(Plan::Grant(grant)) => grant,
        };
        // The endpoint is the whole pod's, so even a container that is skipped waits for it.
        let keeping = self.keeping();
        if let Some(wait) = keeping.and_then(|keeping| keeping.wait_for_endpoint(request.sandbox)) {
            return wait;
        }
        let Some(injection) = grant.containers.get(request.container) else {
            let why = grant.passed_over.get(request.container);
            return Step::Nothing(why.map_or("it is not in the pod's plan", String::as_str));
        };
        let can_start = match (keeping, request.questions) {
            (Some(keeping), Some(questions)) if injection.at_start.is_some() => {
                let question = questions.of(grant.syntax);
                let step = keeping.step_by_answer(grant, question, request.now);
                return match (&step, keeping.last_values.of(question)) {
                    (Step::Wait(..), Some(injection)) if request.is_last_chance => Step::Repeat {
                        injection,
                        reason: &grant.reason,
                    },
                    _ => step,
                };
            }
            (Some(keeping), _) => keeping.files.will_do_for(injection, request.now),
            (None, _) => request.mode == Mode::Observe,
        };
        if !can_start {
            return self.wait("its files are not ready yet");
        }
        Step::Inject {
            injection,
            reason: &grant.reason,
        }
    }

    fn wait<'a>(&'a self, for_what: &'a str) -> Step<'a> {
        match self.trouble() {
            Some(why) => Step::Wait(Cause::Failing, why),
            None => Step::Wait(Cause::NotReady, for_what),
        }
    }
}

impl Files {
    fn will_do_for(self, injection: &Injection, now: Moment) -> bool {
        match self {
            Self::Missing => false,
            Self::Mounted => injection.early,
            Self::InPlace { expires } => injection.early || expires.is_none_or(|end| now < end),
        }
    }
}

impl Keeping {
    fn advance(&mut self, progress: Progress) {
        match progress {
            Progress::Mounted => {
                if self.files == Files::Missing {
                    self.files = Files::Mounted;
                }
                self.trouble = None;
            }
            Progress::Ready(expires) => {
                self.files = Files::InPlace { expires };
                self.trouble = None;
            }
            Progress::Partly(expires, why) => {
                self.files = Files::InPlace { expires };
                self.trouble = Some(why);
            }
            Progress::Trouble(why) => self.trouble = Some(why),
            Progress::Endpoint(sandbox, result) => {
                let error = result.err();
                self.endpoint = Some(Endpoint { sandbox, error });
            }
        }
    }

    pub(crate) fn has_files(&self) -> bool {
        matches!(self.files, Files::InPlace { .. })
    }

    pub(crate) fn expires(&self) -> Option<Moment> {
        match self.files {
            Files::InPlace { expires } => expires,
            Files::Missing | Files::Mounted => None,
        }
    }

    fn injection(&self, container: &str) -> Option<&Injection> {
        self.plan.grant()?.containers.get(container)
    }

    fn wait_for_endpoint(&self, sandbox: &str) -> Option<Step<'_>> {
        if !self.needs_endpoint {
            return None;
        }
        match &self.endpoint {
            Some(endpoint) if endpoint.sandbox == sandbox => {
                Some(Step::Wait(Cause::Failing, endpoint.error.as_ref()?))
            }
            _ => {
                let why = "its endpoint in the pod is not set up yet";
                Some(Step::Wait(Cause::NotReady, why))
            }
        }
    }

    fn step_by_answer<'a>(
        &'a self,
        grant: &'a Grant,
        question: &Question,
        now: Moment,
    ) -> Step<'a> {
        match self.answer_to(question, now).map(|answer| &answer.result) {
            Some(Ok(injection)) => Step::Inject {
                injection,
                reason: &grant.reason,
            },
            Some(Err(why)) => Step::Wait(Cause::Failing, why),
            None if self.has_to_ask(question, now) => {
                // With any answer here, the trouble may be that other container's.
                let trouble = self.trouble.as_deref().filter(|_| self.answers.is_empty());
                Step::Wait(
                    Cause::NotReady,
                    trouble.unwrap_or("its variables are not ready yet"),
                )
            }
            None => Step::Inject {
                injection: &NO_INJECTION,
                reason: "none of its variables stands for a secret",
            },
        }
    }

    fn answer_to(&self, question: &Question, now: Moment) -> Option<&Answer> {
        let answer = self.answers.get(&question.container);
        answer.filter(|answer| answer.question == question.id() && now < answer.until)
    }

    /// Passes the question on to the keeper, unless it has been answered.
    pub(crate) fn ask(&self, questions: &Questions, now: Moment) {
        let Some(grant) = self.plan.grant() else {
            return;
        };
        let question = questions.of(grant.syntax);
        if self.has_to_ask(question, now) {
            self.notices.tell(Notice::Asked(question.clone()));
        }
    }

    pub(crate) fn has_last_values(&self, questions: &Questions) -> bool {
        let question = self.plan.grant().map(|grant| questions.of(grant.syntax));
        question.is_some_and(|question| self.last_values.of(question).is_some())
    }

    /// The container has been given its answer, which serves no other start unless that has only one try.
    pub(crate) fn note_creation(&mut self, container: &str, may_have_one_try: bool) {
        if self.at_start(container).is_none() {
            return;
        }
        let answer = self.answers.remove(container);
        if let Some(answer) = answer.filter(|answer| may_have_one_try && answer.result.is_ok()) {
            self.last_values.keep(container, answer);
        }
        self.notices.tell(Notice::Created(container.into()));
    }

    pub(crate) fn set_answer(&mut self, container: &str, answer: Option<Answer>) {
        match answer {
            Some(answer) => _ = self.answers.insert(container.into(), answer),
            None => _ = self.answers.remove(container),
        }
    }

    fn at_start(&self, container: &str) -> Option<AtStart> {
        self.injection(container)?.at_start
    }

    /// Whether this start needs an answer from the keeper, and there is none.
    fn has_to_ask(&self, question: &Question, now: Moment) -> bool {
        let needs_answer = match self.at_start(&question.container) {
            Some(AtStart::Always) => true,
            Some(AtStart::WithReferences) => question.may_need_secrets(),
            None => false,
        };
        needs_answer && self.answer_to(question, now).is_none()
    }
}
