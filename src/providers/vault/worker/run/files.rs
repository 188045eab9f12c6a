//! Fetches the secrets that the templates ask for, fetches them again when they are due, and renders the files.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures_util::future::join_all;
use reqwest::{Method, StatusCode};
use serde_json::json;

use super::{Loop, SessionRun, commands, rehearsal};
use crate::model::limits;
use crate::model::time::Moment;
use crate::providers::budget::Hold;
use crate::providers::keep::{Progress, WAITING_POD_RETRY};
use crate::providers::vault::messages::Request;
use crate::providers::vault::renderer::Overrun;
use crate::providers::vault::template::{Call, Job, Output, Rendered, Verb};
use crate::providers::vault::worker::client::{Client, Kv2Mount, parse};
use crate::providers::vault::worker::deliver;
use crate::providers::vault::worker::failure::{Failure, denial};
use crate::providers::vault::worker::lease::{Lease, is_overdue_for_rotation};
use crate::providers::vault::worker::retry::{READ_CEILING, Retries};
use crate::providers::vault::worker::session::{Held, Session};
use crate::providers::vault::worker::view_files::ViewFiles;

/// The pause after a template has overrun a limit. It will again, and each try costs the node.
const AFTER_OVERRUN: Duration = Duration::from_secs(300);
/// How often a token may be given up on suspicion alone.
pub(super) const RELOGIN_INTERVAL: Duration = Duration::from_secs(600);
/// Only a few, since each answer may be as large as the limit on all of them.
const FETCHES_AT_ONCE: usize = 4;

pub(super) struct Files<'a> {
    run: &'a SessionRun<'a>,
    /// The token that the last round used.
    token: String,
    /// The mounts of the calls that have worked with that token.
    mounts: BTreeMap<Call, Kv2Mount>,
    /// It has the objects that this round has read.
    view: tokio::sync::Mutex<ViewFiles<'a>>,
    /// The limit that its templates went over, and when they may run again.
    overrun: Option<(String, Moment)>,
    /// When a token was last given up on suspicion alone.
    pub last_relogin: Moment,
    /// No call is made that could make a lease or change anything.
    pub is_rehearsal: bool,
}

impl<'a> Files<'a> {
    pub(super) fn new(run: &'a SessionRun<'a>) -> Self {
        Self {
            run,
            token: String::new(),
            mounts: BTreeMap::new(),
            view: ViewFiles::new(run.task).into(),
            overrun: None,
            last_relogin: Moment(0),
            is_rehearsal: false,
        }
    }

    /// Waits until every template parses and calls only functions that exist. It needs no Vault.
    pub(super) async fn until_templates_parse(&mut self) {
        while let Err(error) = self.check_templates().await {
            self.run
                .task
                .report(Progress::Trouble(format!("{error:#}")));
            let pause = match Failure::of(&error) {
                Failure::OverLimit => AFTER_OVERRUN,
                _ => WAITING_POD_RETRY,
            };
            tokio::time::sleep(pause).await;
        }
    }

    pub(super) async fn check_templates(&mut self) -> Result<()> {
        let output = self.run_renderer(true).await?;
        self.run
            .spec
            .files
            .iter()
            .zip(&output.results)
            .try_for_each(|(file, result)| match result {
                Rendered::Failed(why) => bail!("{}: {why}", file.template.name),
                _ => Ok(()),
            })
    }

    pub(super) async fn keep(&mut self) -> Infallible {
        let run = self.run;
        let mut retries = Retries::new(READ_CEILING);
        loop {
            let due = |session: &Session| match session.current {
                true => session.next_replacement_after(Moment(0)),
                false => Moment(0),
            };
            let token = tokio::select! {
                biased;
                token = run.token_when(due) => token,
                token = token_when_file_is_gone(run) => token,
            };
            self.use_token(token);
            let began = Moment::now();
            let result = self.round().await;
            self.view.get_mut().forget_objects();
            run.note(Loop::Files, &result);
            let Err(error) = result else {
                retries.reset();
                continue;
            };
            if Failure::of(&error) == Failure::OverLimit {
                self.overrun = Some((
                    run.session.borrow().redact(&format!("{error:#}")),
                    Moment::now().plus(AFTER_OVERRUN),
                ));
            }
            // A new token, or another secret that falls due, cuts the pause short.
            let retry_at = Moment::now().plus(retries.pause_after(&error, !run.is_rendered()));
            run.token_when(
                |session| match session.working_token(began) == Some(&self.token) {
                    true => retry_at.min(session.next_replacement_after(began)),
                    false => Moment(0),
                },
            )
            .await;
        }
    }

    pub(super) fn use_token(&mut self, token: String) {
        if token != self.token {
            self.mounts.clear();
            self.token = token;
        }
    }

    /// Does all that is due. One secret's failure does not keep the others from their files.
    async fn round(&mut self) -> Result<()> {
        let run = self.run;
        let _fetching = run.fetching.lock().await;
        let client = run.client()?;
        let stale = stale_calls(&run.session.borrow(), Moment::now());
        let fetched = self.fetch(&client, stale).await;
        let is_current = run.session.borrow().current;
        let rendered = if is_current && !deliver::any_is_gone(run.task, run.setup).await {
            Ok(())
        } else {
            self.render(&client).await
        };
        let result = fetched.and(rendered);
        if result
            .as_ref()
            .is_err_and(|error| denial(error) == Some(StatusCode::FORBIDDEN))
        {
            self.drop_token_if_revoked(&client).await;
        }
        result
    }

    /// A 403 is also what a token that someone has revoked gets.
    pub(super) async fn drop_token_if_revoked(&mut self, client: &Client<'_>) {
        let Err(error) = client
            .send(
                Method::GET,
                "auth/token/lookup-self",
                Some(&self.token),
                None,
            )
            .await
        else {
            return;
        };
        // Older servers do not say "invalid token", and a sound token may lack the right to look itself up.
        let may_log_in_again =
            self.run.is_rendered() && Moment::now().since(self.last_relogin) > RELOGIN_INTERVAL;
        let is_revoked = match Failure::of(&error) {
            Failure::InvalidToken => true,
            Failure::Denied(_) => may_log_in_again,
            Failure::OverLimit | Failure::Temporary => false,
        };
        if is_revoked {
            self.last_relogin = Moment::now();
            self.run
                .update(|session| _ = session.login.take_if(|login| login.token == self.token));
        }
    }

    /// Fetches these, holds what comes, and gives the first failure.
    async fn fetch(&mut self, client: &Client<'_>, calls: Vec<Call>) -> Result<()> {
        let failures = self.fetch_each(client, &calls).await.into_values();
        let first = failures.min_by_key(|error| error.is::<rehearsal::Untried>());
        first.map_or(Ok(()), Err)
    }

    /// The same, but it gives each call that has failed.
    pub(super) async fn fetch_each(
        &mut self,
        client: &Client<'_>,
        calls: &[Call],
    ) -> BTreeMap<Call, anyhow::Error> {
        let mut failures = BTreeMap::new();
        for calls in calls.chunks(FETCHES_AT_ONCE) {
            let answers =
                join_all(calls.iter().map(|call| self.counted_answer(client, call))).await;
            for (call, answer) in calls.iter().zip(answers) {
                self.mounts.remove(call);
                let held = answer
                    .and_then(|(mount, answer, _room)| self.hold(call, answer).map(|()| mount));
                match held {
                    Ok(mount) => _ = self.mounts.insert(call.clone(), mount),
                    Err(error) => {
                        _ = failures.insert(call.clone(), self.run.explain(call, "get", error))
                    }
                }
            }
            self.run.save();
        }
        failures
    }

    /// An answer counts against the pod's budget while it waits for those that are fetched with it.
    async fn counted_answer(
        &self,
        client: &Client<'_>,
        call: &Call,
    ) -> Result<(Kv2Mount, String, Hold)> {
        let (mount, answer) = self.answer(client, call).await?;
        let mut room = self.run.plan.budget.fetched.hold();
        room.resize(answer.len())?;
        Ok((mount, answer, room))
    }

    async fn answer(&self, client: &Client<'_>, call: &Call) -> Result<(Kv2Mount, String)> {
        if call.is_for_file() {
            let content = self.view.lock().await.read(&call.path).await?;
            let lease_duration = self.run.view_interval().as_secs();
            return Ok((
                Kv2Mount::default(),
                json!({"data": content, "lease_duration": lease_duration}).to_string(),
            ));
        }
        if call.verb == Verb::Address {
            let request = Request::Address(call.path.clone());
            let address: String = self.run.task.core.ask(request).await?;
            return Ok((Kv2Mount::default(), json!({"address": address}).to_string()));
        }
        if self.is_rehearsal {
            rehearsal::admit(client, call, &self.token).await?;
        }
        // A variable's write is sent as it stands. Wrapped for KV version 2, it could replace a secret.
        let is_as_written =
            call.verb == Verb::Write && self.run.session.borrow().for_variables.contains(call);
        let mount = match self.mounts.get(call) {
            _ if is_as_written => Kv2Mount::default(),
            Some(mount) => mount.clone(),
            None => client.mount_of(call, &self.token).await?,
        };
        let answer = client.fetch_in(&mount, call, &self.token).await?;
        Ok((mount, answer))
    }

    fn hold(&self, call: &Call, answer: String) -> Result<()> {
        if self.run.session.borrow().bytes_besides(call) + call.size() + answer.len()
            > limits::VAULT_BYTES
        {
            return Err(Overrun(format!(
                "the pod's secrets are over the limit of {} bytes",
                limits::VAULT_BYTES
            ))
            .into());
        }
        self.run
            .make_room(answer.len().saturating_sub(self.size_held_for(call)))?;
        let json = parse(&answer)?;
        ensure!(
            !is_overdue_for_rotation(&json),
            "Vault has not rotated its password yet"
        );
        let now = Moment::now();
        let mut new = Held {
            call: call.clone(),
            lease: Lease::of_answer(now, &json, self.run.spec, fastrand::f64()),
            answer,
        };
        self.run.session.send_modify(|session| {
            let token_has_changed = session
                .login
                .as_ref()
                .is_none_or(|login| login.token != self.token);
            if token_has_changed && new.depends_on_token() {
                new.lease = new.lease.to_replace(now);
            }
            session.hold(new, &json);
        });
        Ok(())
    }

    fn size_held_for(&self, call: &Call) -> usize {
        let session = self.run.session.borrow();
        let held = session.held.iter().find(|held| held.call == *call);
        held.map_or(0, |held| held.answer.len())
    }

    async fn run_renderer(&mut self, check_only: bool) -> Result<Output> {
        let pod = self.run.task.pod;
        let job = Job {
            templates: self
                .run
                .spec
                .files
                .iter()
                .map(|file| file.template.clone())
                .collect(),
            namespace: pod.metadata.namespace.clone(),
            hostname: pod.hostname(),
            now: Moment::now(),
            answers: self
                .run
                .session
                .borrow()
                .held
                .iter()
                .map(|held| (held.call.clone(), held.answer.clone()))
                .collect(),
            check_only,
        };
        self.run.task.render(&job).await
    }

    /// The renderer cannot call out. It stops each template at the first answer that it lacks, and runs again with more.
    pub(super) async fn render(&mut self, client: &Client<'_>) -> Result<()> {
        let run = self.run;
        run.session.send_modify(|session| session.current = false);
        if let Some((why, _)) = self
            .overrun
            .as_ref()
            .filter(|(_, until)| Moment::now() < *until)
        {
            bail!("{why}");
        }
        let mut fetched = Ok(());
        let output = loop {
            let output = self.run_renderer(false).await?;
            let mut needed: Vec<_> = output
                .results
                .iter()
                .filter_map(Rendered::needs)
                .cloned()
                .collect();
            needed.sort();
            needed.dedup();
            if needed.is_empty() || fetched.is_err() {
                break output;
            }
            if run.session.borrow().held.len() + needed.len() > limits::VAULT_REQUESTS {
                let limit = limits::VAULT_REQUESTS;
                return Err(Overrun(format!(
                    "the pod's templates make more than {limit} requests, the limit"
                ))
                .into());
            }
            fetched = self.fetch(client, needed).await;
        };
        let written = deliver::files(run.task, run.setup, &output, &self.token).await?;
        if written.is_ok() || run.is_rendered() {
            commands::note_changes(run, &output);
        }
        fetched.and(written)?;
        run.update(|session| {
            session.keep_used(&output.used);
            self.mounts
                .retain(|call, _| session.held.iter().any(|held| held.call == *call));
            session.rendered = true;
            // The token's file is out of date already if there has been a new login meanwhile.
            session.current = run.setup.token_places().is_empty()
                || session
                    .login
                    .as_ref()
                    .is_some_and(|login| login.token == self.token);
        });
        Ok(())
    }
}

/// The other loops change the session, so a file that the app has removed is noticed at each renewal.
async fn token_when_file_is_gone(run: &SessionRun<'_>) -> String {
    let mut changes = run.session.subscribe();
    while !deliver::any_is_gone(run.task, run.setup).await {
        // The run outlives this call, so the wait cannot fail.
        let _ = changes.changed().await;
    }
    run.token_when(|_| Moment(0)).await
}

/// The calls to make again. The pod's own files are all read when one is due, since many may be in one object.
fn stale_calls(session: &Session, now: Moment) -> Vec<Call> {
    let is_due = |held: &Held| !held.lease.renew && held.lease.due <= now;
    let is_any_file_due = session
        .held_for_files()
        .any(|held| held.call.is_for_file() && is_due(held));
    session
        .held_for_files()
        .filter(|held| is_due(held) || (is_any_file_due && held.call.is_for_file()))
        .map(|held| held.call.clone())
        .collect()
}
