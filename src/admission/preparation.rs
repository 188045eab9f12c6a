//! How far one provider has got with one pod, and what that means for a container.

use std::sync::{Arc, LazyLock};

use vecmap::VecMap;

use super::policy::Need;
use super::{Cause, Request};
use crate::model::config::Mode;
use crate::model::time::Moment;
use crate::providers::keep::Progress;
use crate::providers::plan::{AtStart, Injection, Plan};
use crate::providers::starts::{Answer, Inbox, Notice, Question};

/// What the plan has for a container whose keeper answers for each start is only for show.
static NO_INJECTION: LazyLock<Injection> = LazyLock::new(Injection::default);

#[derive(Default)]
pub(crate) struct Preparation {
    pub plan: Option<Arc<Plan>>,
    /// The plan is stored and is being carried out. It no longer changes.
    pub is_stored: bool,
    /// The plan was made in `observe` mode, and only says what would happen.
    pub is_observed: bool,
    /// Every container has to wait for the provider's endpoint.
    pub needs_endpoint: bool,
    pub has_mounts: bool,
    pub has_files: bool,
    pub expires: Option<Moment>,
    pub trouble: Option<String>,
    pub endpoint: Option<Box<Endpoint>>,
    pub notices: Arc<Inbox<Notice>>,
    /// The keeper's latest answer for each container that has yet to take one.
    pub answers: VecMap<String, Box<Answer>>,
}

/// The last attempt to set up the provider's endpoint.
pub(crate) struct Endpoint {
    pub sandbox: String,
    pub error: Option<String>,
}

pub(super) enum Step<'a> {
    Nothing(&'a str),
    Inject {
        injection: &'a Injection,
        reason: &'a str,
    },
    Wait(Cause, &'a str),
}

impl Preparation {
    /// What the gate knows of every provider: that nobody is preparing anything.
    pub(crate) fn abandoned(why: &str) -> Self {
        Self {
            trouble: Some(why.into()),
            ..Self::default()
        }
    }

    pub(crate) fn advance(&mut self, progress: Progress) {
        match progress {
            Progress::Mounted => {
                self.has_mounts = true;
                self.trouble = None;
            }
            Progress::Ready(expires) => self.set_files(expires, None),
            Progress::Partly(expires, why) => self.set_files(expires, Some(why)),
            Progress::Trouble(why) => self.trouble = Some(why),
            Progress::Endpoint(sandbox, result) => {
                self.endpoint = Some(Box::new(Endpoint {
                    sandbox,
                    error: result.err(),
                }))
            }
        }
    }

    fn set_files(&mut self, expires: Option<Moment>, trouble: Option<String>) {
        self.has_files = true;
        self.expires = expires;
        self.trouble = trouble;
    }

    pub(crate) fn endpoint_error(&self) -> Option<&str> {
        self.endpoint.as_ref()?.error.as_deref()
    }

    /// Whether a container of this name should have been given its identity, or refused.
    pub(crate) fn owes(&self, container: &str) -> bool {
        match self.plan.as_deref() {
            Some(Plan::Grant(grant)) => {
                self.is_stored
                    && grant
                        .containers
                        .get(container)
                        .is_some_and(|injection| !injection.extras_only)
            }
            Some(Plan::Refuse(_)) => !self.is_observed,
            Some(Plan::Nothing(_)) | None => false,
        }
    }

    pub(super) fn step(&self, request: &Request<'_>, need: Need) -> Step<'_> {
        let grant = match self.plan.as_deref() {
            None if need == Need::No => return Step::Nothing("the container does not ask for it"),
            None => return self.wait("the pod or its ServiceAccount has not been read yet"),
            Some(Plan::Nothing(why)) => return Step::Nothing(why),
            Some(Plan::Refuse(why)) => return Step::Wait(Cause::Invalid, why),
            Some(Plan::Grant(grant)) => grant,
        };
        // The endpoint is the whole pod's, so even a container that is skipped waits for it.
        if self.is_stored && self.needs_endpoint {
            match self
                .endpoint
                .as_deref()
                .filter(|endpoint| endpoint.sandbox == request.sandbox)
            {
                None => {
                    return Step::Wait(
                        Cause::NotReady,
                        "its endpoint in the pod is not set up yet",
                    );
                }
                Some(Endpoint {
                    error: Some(why), ..
                }) => return Step::Wait(Cause::Failing, why),
                Some(_) => {}
            }
        }
        let Some(injection) = grant.containers.get(request.container) else {
            let why = grant.passed_over.get(request.container);
            return Step::Nothing(why.map_or("it is not in the pod's plan", String::as_str));
        };
        if let Some(question) = request
            .question
            .filter(|_| self.is_stored && injection.at_start.is_some())
        {
            return match self
                .answer_to(question, request.now)
                .map(|answer| &answer.result)
            {
                Some(Ok(injection)) => Step::Inject {
                    injection,
                    reason: &grant.reason,
                },
                Some(Err(why)) => Step::Wait(Cause::Failing, why),
                None if self.has_to_ask(question, request.now) => {
                    Step::Wait(Cause::NotReady, "its variables are not ready yet")
                }
                None => Step::Inject {
                    injection: &NO_INJECTION,
                    reason: "none of its variables stands for a secret",
                },
            };
        }
        let files_are_good =
            self.has_files && self.expires.is_none_or(|expires| request.now < expires);
        let can_start = if self.is_stored {
            files_are_good || (injection.early && self.has_mounts)
        } else {
            request.mode == Mode::Observe
        };
        if can_start {
            Step::Inject {
                injection,
                reason: &grant.reason,
            }
        } else {
            self.wait("its files are not ready yet")
        }
    }

    fn answer_to(&self, question: &Question, now: Moment) -> Option<&Answer> {
        let answer = self.answers.get(&question.container).map(Box::as_ref);
        answer.filter(|answer| answer.question == question.id() && now < answer.until)
    }

    /// Passes the question on to the keeper, unless it has been answered.
    pub(crate) fn ask(&self, question: &Question, now: Moment) {
        if self.has_to_ask(question, now) {
            self.notices.tell(Notice::Asked(question.clone()));
        }
    }

    /// The container has been given its answer, which serves no other start.
    pub(crate) fn note_creation(&mut self, container: &str) {
        if self.at_start(container).is_some() {
            self.set_answer(container, None);
            self.notices.tell(Notice::Created(container.into()));
        }
    }

    pub(crate) fn set_answer(&mut self, container: &str, answer: Option<Answer>) {
        match answer {
            Some(answer) => _ = self.answers.insert(container.into(), answer.into()),
            None => _ = self.answers.remove(container),
        }
        // Spare room would be kept for the pod's life.
        self.answers.shrink_to_fit();
    }

    fn at_start(&self, container: &str) -> Option<AtStart> {
        let plan = self.plan.as_deref().filter(|_| self.is_stored)?;
        plan.grant()?.containers.get(container)?.at_start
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

    fn wait<'a>(&'a self, for_what: &'a str) -> Step<'a> {
        match &self.trouble {
            Some(why) => Step::Wait(Cause::Failing, why),
            None => Step::Wait(Cause::NotReady, for_what),
        }
    }
}
