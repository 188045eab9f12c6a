//! Answers for each start of a pod's containers, with the values that their references stand for.

pub(crate) mod sizes;
mod waiting;

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

pub(crate) use self::waiting::Occasion;
use self::waiting::{Next, Waiting, stage_of};
use super::Rules;
use crate::model::pod::{Container, Pod};
use crate::model::time::Moment;
use crate::providers::budget::PodBudget;
use crate::providers::plan::{Grant, Injection};
use crate::providers::questions::{Answer, Notice, Notices, Question};
use crate::providers::wall::worker::WorkerTask;

/// A request that takes longer is reported, so that the pod's events say why it waits.
const SLOW: Duration = Duration::from_secs(3);

/// A start's variables, and when the first of them stops working.
pub(crate) type Values = Result<(Injection, Moment), String>;

/// One provider's way to its secrets, and to its half in the core.
pub(crate) trait Store: Sync {
    /// For messages.
    const NAME: &str;

    fn values(
        &self,
        container: &Container,
        question: &Question,
        occasion: Occasion,
    ) -> impl Future<Output = Values> + Send;

    /// Sets or withdraws the answer for the container of this name.
    fn set_answer(&self, container: &str, answer: Option<Answer>);

    /// Why one of the starts has to wait, if one has.
    fn report(&self, trouble: Option<String>);

    /// Every start that was fetched for ahead has its values.
    fn note_first_fetch(&self) {}
}

/// With `has_fetched`, an earlier worker has fetched ahead for the first starts, and that is not done again.
pub(crate) async fn answer<S: Store>(
    task: WorkerTask<'_>,
    grant: &Grant,
    rules: &dyn Rules,
    store: &S,
    has_fetched: bool,
) -> Infallible {
    let budget = PodBudget::of(task.pod);
    let waiting = Waiting::new(task.pod, budget.variables.hold(), Moment::now());
    let answerer = Answerer {
        pod: task.pod,
        grant,
        notices: task.notices,
        rules,
        store,
        waiting: Mutex::new(waiting),
        news: Notify::new(),
    };
    if !has_fetched {
        answerer.expect_first_starts();
    }
    answerer.report();
    tokio::select! {
        never = answerer.take_notices() => never,
        never = budget.metered(answerer.answer_all(has_fetched)) => never,
    }
}

struct Answerer<'a, S> {
    pod: &'a Pod,
    grant: &'a Grant,
    notices: &'a Notices,
    rules: &'a dyn Rules,
    store: &'a S,
    waiting: Mutex<Waiting<'a>>,
    /// Told when `waiting` may have a new start.
    news: Notify,
}

impl<S: Store> Answerer<'_, S> {
    fn report(&self) {
        let trouble = self.waiting.lock().trouble().cloned();
        self.store.report(trouble);
    }

    fn publish(&self, container: &str, answer: Option<Answer>) {
        if answer.is_some() {
            self.store.set_answer(container, answer);
            self.report();
        }
    }

    /// Only the containers that start first are fetched for ahead. An init container may change what the next one reads.
    fn expect_first_starts(&self) {
        let pod = self.pod;
        let first = pod.all_containers().filter(|container| {
            let is_served = self.grant.containers.contains_key(&container.name);
            is_served && stage_of(pod, &container.name) == 0
        });
        for question in first.filter_map(|container| self.rules.first_start(container)) {
            let container = question.container.clone();
            let refusal = self.waiting.lock().expect(question, Moment::now());
            self.publish(&container, refusal);
        }
    }

    /// It never waits for the store, so each question counts against the budgets as it comes.
    async fn take_notices(&self) -> Infallible {
        loop {
            match self.notices.take().await {
                Notice::Asked(question) => self.take_question(question),
                Notice::Created(container) => {
                    self.waiting.lock().note_creation(&container);
                    self.store.set_answer(&container, None);
                    self.report();
                }
            }
        }
    }

    fn take_question(&self, question: Question) {
        let pod = self.pod;
        let name = question.container.clone();
        let container = pod.container(&name);
        if container.is_none_or(|container| !self.rules.serves(container, &question)) {
            return self.leave_alone(&question);
        }
        let refusal = self.waiting.lock().ask(question, Moment::now());
        self.publish(&name, refusal);
        self.news.notify_one();
    }

    fn leave_alone(&self, question: &Question) {
        let pod = self.pod.full_name();
        let container = &question.container;
        let reason = "only its image has references";
        tracing::warn!(pod, container, reason, "leaving its variables as they are");
        let nothing = Answer {
            question: question.id(),
            until: Moment::NEVER,
            result: Ok(Injection::default()),
        };
        self.publish(container, Some(nothing));
    }

    async fn answer_all(&self, mut has_fetched: bool) -> Infallible {
        loop {
            if !has_fetched && self.waiting.lock().are_all_answered() {
                self.store.note_first_fetch();
                has_fetched = true;
            }
            let next = self.waiting.lock().next(Moment::now());
            match next {
                Next::Answer(question, occasion) => {
                    let result = self.values(&question, occasion).await;
                    let answer = self.waiting.lock().settle(&question, result, Moment::now());
                    self.publish(&question.container, answer);
                }
                Next::Withdraw(container) => self.store.set_answer(&container, None),
                Next::WaitUntil(due) => tokio::select! {
                    () = due.arrive() => {}
                    () = self.news.notified() => {}
                },
            }
        }
    }

    async fn values(&self, question: &Question, occasion: Occasion) -> Values {
        let container = self.pod.container(&question.container);
        let container = container.ok_or("it is no container of this pod")?;
        let mut values = pin!(self.store.values(container, question, occasion));
        if let Ok(values) = timeout(SLOW, &mut values).await {
            return values;
        }
        let answer = self.waiting.lock().note_delay(question, S::NAME);
        self.publish(&question.container, answer);
        values.await
    }
}
