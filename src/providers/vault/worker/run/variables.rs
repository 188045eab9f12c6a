//! Answers the provider of variables from the session, and first makes sure that each answer is current and alive.

mod need;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use reqwest::StatusCode;
use tokio::time::timeout;

use self::need::{Known, Need};
use super::files::Files;
use super::token::Flaw;
use super::{Loop, REPORT_WAIT_AFTER, SessionRun, leases, token};
use crate::model::limits;
use crate::model::time::Moment;
use crate::providers::vault::template::Call;
use crate::providers::vault::worker::failure::{Failure, denial};
use crate::providers::vault::worker::requests::{Reply, Request, Unanswered};
use crate::providers::vault::worker::session::Session;

/// After this long with no request, the session drops the answers that the next start would fetch again anyway.
const IDLE: Duration = Duration::from_secs(30);

type Failures = BTreeMap<Call, anyhow::Error>;

pub(super) async fn keep(run: &SessionRun<'_>) -> Infallible {
    let mut changes = run.session.subscribe();
    let mut requests = run.plan.requests.receiver.lock().await;
    let mut replier = Replier::new(run);
    let mut idle_at = Moment::now().plus(IDLE);
    let mut had_ended = false;
    loop {
        let end = first_end(&changes.borrow_and_update());
        let has_ended = end <= Moment::now();
        if has_ended != had_ended {
            had_ended = has_ended;
            let ended = anyhow!(
                "a secret in a variable has reached the end of its life; a restarted container gets a new one"
            );
            run.note(
                Loop::Variables,
                &if has_ended { Err(ended) } else { Ok(()) },
            );
        }
        tokio::select! {
            Some(request) = requests.recv() => {
                let reply = replier.reply_to(&request).await;
                let _ = request.reply.send(reply.map_err(|error| shown(run, &error)));
                idle_at = Moment::now().plus(IDLE);
            }
            () = idle_at.arrive() => {
                idle_at = Moment::NEVER;
                forget_reads(run).await;
                replier.confirmed.clear();
            }
            _ = changes.changed() => {}
            () = end.arrive(), if !has_ended => {}
        }
    }
}

pub(super) fn shown(run: &SessionRun<'_>, error: &anyhow::Error) -> String {
    run.session.borrow().redact(&format!("{error:#}"))
}

pub(super) fn unanswered(session: &Session, error: &anyhow::Error) -> Unanswered {
    Unanswered {
        why: session.redact(&format!("{error:#}")),
        is_missing: denial(error) == Some(StatusCode::NOT_FOUND),
    }
}

fn first_end(session: &Session) -> Moment {
    let held = session
        .held
        .iter()
        .filter(|held| session.only_for_variables.contains(&held.call));
    held.filter_map(|held| held.lease.ends)
        .min()
        .unwrap_or(Moment::NEVER)
}

async fn forget_reads(run: &SessionRun<'_>) {
    // A rendering refers to the answers by their indexes.
    let _fetching = run.fetching.lock().await;
    let reads = run.session.borrow().plain_reads_of_variables();
    if !reads.is_empty() {
        run.update(|session| session.forget_for_variables(&reads));
    }
}

/// Waits a little for a token that is not `old`.
async fn token_besides(run: &SessionRun<'_>, old: &str) -> Result<String> {
    let when_new = |session: &Session| match &session.login {
        Some(login) if login.token == old => Moment::NEVER,
        _ => Moment(0),
    };
    let token = timeout(REPORT_WAIT_AFTER, run.token_when(when_new)).await;
    token.map_err(|_| match run.troubles.lock().get(&Loop::Token) {
        Some(why) => anyhow!("{why}"),
        None => anyhow!(
            "Vault at {} is slow to answer the login",
            run.spec.target.address
        ),
    })
}

/// Whether the start gets the pod's token, or something that ends with it.
fn depends_on_token(session: &Session, request: &Request) -> bool {
    let mut held = session.held.iter();
    request.wants_token
        || held.any(|held| request.calls.contains(&held.call) && held.depends_on_token())
}

struct Replier<'a> {
    run: &'a SessionRun<'a>,
    fetcher: Files<'a>,
    /// When Vault last gave or confirmed each answer for a start. Containers that start together share the work by this.
    confirmed: BTreeMap<Call, Moment>,
    token_confirmed: Moment,
}

impl<'a> Replier<'a> {
    fn new(run: &'a SessionRun<'a>) -> Self {
        Self {
            run,
            fetcher: Files::new(run),
            confirmed: BTreeMap::new(),
            token_confirmed: Moment(0),
        }
    }

    /// A token may turn out to be revoked on the way. The container then gets the next one's answers, and no failure.
    async fn reply_to(&mut self, request: &Request) -> Result<Reply> {
        let reply = self.attempt(request).await?;
        let is_same_token =
            self.run.session.borrow().working_token(Moment::now()) == Some(&reply.token);
        if is_same_token {
            return Ok(reply);
        }
        self.attempt(request).await
    }

    async fn attempt(&mut self, request: &Request) -> Result<Reply> {
        let run = self.run;
        let token = self.live_token(request).await?;
        self.fetcher.use_token(token.clone());

        let fetching = run.fetching.lock().await;
        self.note_calls(request)?;
        self.confirm_leases(request, &token).await;
        let lacking = self.calls_that_need(Need::Fetch, request);
        let failures = self.fetch(&lacking).await?;
        let reply = self.reply(request, token, failures);
        drop(fetching);

        // A lease that is not stored would run out under its container, after a restart of the daemon.
        run.task.check_saved().await?;
        self.let_files_catch_up(&lacking).await;
        Ok(reply)
    }

    async fn live_token(&mut self, request: &Request) -> Result<String> {
        let run = self.run;
        let token = token_besides(run, "").await?;
        let is_confirmed = self.token_confirmed >= request.occasion.current_since;
        if is_confirmed || !depends_on_token(&run.session.borrow(), request) {
            return Ok(token);
        }
        let began = Moment::now();
        let Some(flaw) = self.flaw_of(&token, request).await? else {
            self.token_confirmed = began;
            return Ok(token);
        };
        if flaw == Flaw::Suspect {
            self.fetcher.last_relogin = began;
        }
        token::give_up(run, &token);
        match token_besides(run, &token).await {
            Ok(new) => {
                self.token_confirmed = began;
                Ok(new)
            }
            Err(error) => {
                let has_login_failed = run.troubles.lock().contains_key(&Loop::Token);
                let will_do = token::stands_in(&run.session.borrow(), &token, flaw, Moment::now());
                (has_login_failed && will_do).then_some(token).ok_or(error)
            }
        }
    }

    async fn flaw_of(&self, token: &str, request: &Request) -> Result<Option<Flaw>> {
        let standing = token::standing(self.run, token).await?;
        let session = self.run.session.borrow();
        let flaw = token::flaw(&session, standing, self.fetcher.last_relogin, Moment::now());
        let keeps_worn = request.occasion.keeps_worn(self.token_confirmed);
        Ok(flaw.filter(|flaw| *flaw != Flaw::Worn || !keeps_worn))
    }

    fn note_calls(&self, request: &Request) -> Result<()> {
        let run = self.run;
        let known = run.session.borrow().for_variables.len();
        let is_new = |call: &&Call| !run.session.borrow().for_variables.contains(*call);
        let new: Vec<_> = request.calls.iter().filter(is_new).collect();
        let limit = limits::VAULT_REQUESTS;
        ensure!(
            known + new.len() <= limit,
            "the pod's variables make more than {limit} requests, the limit"
        );
        // A write's body can be large, and is kept even if Vault never answers it.
        run.make_room(new.into_iter().map(Call::size).sum())?;
        run.update(|session| {
            for call in &request.calls {
                session.for_variables.insert(call.clone());
                if session.held.iter().all(|held| held.call != *call) {
                    session.only_for_variables.insert(call.clone());
                }
            }
            session.rendered |= run.spec.folders.is_empty();
        });
        Ok(())
    }

    fn calls_that_need(&self, wanted: Need, request: &Request) -> Vec<Call> {
        let session = self.run.session.borrow();
        let now = Moment::now();
        let need_of = |call: &Call| {
            let Some(held) = session.held.iter().find(|held| held.call == *call) else {
                return Need::Fetch;
            };
            let known = Known {
                held,
                confirmed: self.confirmed.get(call).copied().unwrap_or_default(),
                is_in_file: !session.only_for_variables.contains(call),
            };
            known.need(request.occasion, now)
        };
        let calls = request.calls.iter().filter(|call| need_of(call) == wanted);
        calls.cloned().collect()
    }

    /// A lease that will not do is left due, so that it is fetched next.
    async fn confirm_leases(&mut self, request: &Request, token: &str) {
        let calls = self.calls_that_need(Need::Confirmation, request);
        if calls.is_empty() {
            return;
        }
        let began = Moment::now();
        leases::confirm(self.run, token, &calls, request.occasion.is_retry).await;
        self.confirmed
            .extend(calls.into_iter().map(|call| (call, began)));
    }

    async fn fetch(&mut self, calls: &[Call]) -> Result<Failures> {
        let client = self.run.client()?;
        let began = Moment::now();
        let failures = self.fetcher.fetch_each(&client, calls).await;
        let fetched = calls.iter().filter(|call| !failures.contains_key(call));
        self.confirmed
            .extend(fetched.map(|call| (call.clone(), began)));
        let mut denials = failures.values().filter_map(denial);
        if denials.any(|code| code == StatusCode::FORBIDDEN) {
            self.fetcher.drop_token_if_revoked(&client).await;
        }
        Ok(failures)
    }

    fn reply(&self, request: &Request, token: String, failures: Failures) -> Reply {
        let session = self.run.session.borrow();
        let token_ends = session.login.as_ref().and_then(|login| login.lease.ends);
        let mut reply = Reply {
            answers: BTreeMap::new(),
            token,
            target: self.run.spec.target.clone(),
            until: token_ends
                .filter(|_| depends_on_token(&session, request))
                .unwrap_or(Moment::NEVER),
        };
        for (call, error) in failures {
            let held = session.held.iter().find(|held| held.call == call);
            if held.is_some_and(|held| need::stands_in(held, &Failure::of(&error), Moment::now())) {
                continue;
            }
            reply
                .answers
                .insert(call, Err(unanswered(&session, &error)));
        }
        for held in &session.held {
            if request.calls.contains(&held.call) && !reply.answers.contains_key(&held.call) {
                reply.until = reply.until.min(held.lease.ends.unwrap_or(Moment::NEVER));
                let answer = Ok(held.answer.clone());
                reply.answers.insert(held.call.clone(), answer);
            }
        }
        reply
    }

    /// So that a program finds the same credentials in its files as in its variables. Files that fail hold it up only a little.
    async fn let_files_catch_up(&self, fetched: &[Call]) {
        let has_caught_up = |session: &Session| {
            let mut calls = fetched.iter();
            let is_in_file = calls.any(|call| !session.only_for_variables.contains(call));
            session.current || !session.rendered || !is_in_file
        };
        let mut changes = self.run.session.subscribe();
        let caught_up = async { drop(changes.wait_for(has_caught_up).await) };
        let _ = timeout(REPORT_WAIT_AFTER, caught_up).await;
    }
}
