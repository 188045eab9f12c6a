//! Answers the provider of variables from the session, and fetches what the session lacks.

use std::convert::Infallible;

use anyhow::{Result, anyhow, ensure};
use reqwest::StatusCode;

use super::files::Files;
use super::{Loop, REPORT_WAIT_AFTER, Run};
use crate::model::limits;
use crate::model::time::Moment;
use crate::providers::vault::failure::denial;
use crate::providers::vault::requests::{Repeats, Reply, Request, Unanswered};
use crate::providers::vault::session::{Held, Session};
use crate::providers::vault::template::{Call, Verb};

pub(super) async fn keep(run: &Run<'_>) -> Infallible {
    let mut changes = run.session.subscribe();
    let mut fetcher = None;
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
            requests = run.work.requests.take() => {
                let fetcher = fetcher.get_or_insert_with(|| Box::new(Files::new(run)));
                for request in requests {
                    let reply = Box::pin(reply_to(run, fetcher, &request)).await;
                    let _ = request.reply.send(reply.map_err(|error| shown(run, &error)));
                }
            }
            _ = changes.changed() => {}
            () = end.arrive(), if !has_ended => {}
        }
    }
}

fn shown(run: &Run<'_>, error: &anyhow::Error) -> String {
    run.session.borrow().redact(&format!("{error:#}"))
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

/// Whether a start can have this answer as it is.
fn will_do(held: &Held, session: &Session, repeats: Repeats, now: Moment) -> bool {
    let is_live = now < held.lease.due || held.lease.can_renew(now);
    let is_repeated = match held.call.verb {
        Verb::Read => repeats != Repeats::Nothing,
        // To repeat a write that a file shows, such as the issue of a certificate, would change that file.
        _ => repeats == Repeats::ReadsAndWrites && session.only_for_variables.contains(&held.call),
    };
    let has_to_repeat = is_repeated && !held.depends_on_token();
    is_live && !has_to_repeat
}

/// Notes the request's calls in the session, and gives those that have to be fetched.
fn claim(session: &mut Session, request: &Request, now: Moment) -> Vec<Call> {
    let mut lacking = Vec::new();
    for call in &request.calls {
        session.for_variables.insert(call.clone());
        match session.held.iter().find(|held| held.call == *call) {
            Some(held) if will_do(held, session, request.repeats, now) => continue,
            Some(_) => {}
            None => _ = session.only_for_variables.insert(call.clone()),
        }
        lacking.push(call.clone());
    }
    lacking
}

async fn token(run: &Run<'_>) -> Result<String> {
    let token = tokio::time::timeout(REPORT_WAIT_AFTER, run.token_when(|_| Moment(0))).await;
    token.map_err(|_| match run.troubles.lock().get(&Loop::Token) {
        Some(why) => anyhow!("{why}"),
        None => anyhow!(
            "Vault at {} is slow to answer the login",
            run.spec.target.address
        ),
    })
}

async fn reply_to(run: &Run<'_>, fetcher: &mut Files<'_>, request: &Request) -> Result<Reply> {
    let token = token(run).await?;
    fetcher.use_token(token.clone());
    let _fetching = run.fetching.lock().await;
    let mut distinct = request.calls.clone();
    distinct.extend(run.session.borrow().for_variables.iter().cloned());
    let limit = limits::VAULT_REQUESTS;
    ensure!(
        distinct.len() <= limit,
        "the pod's variables make more than {limit} requests, the limit"
    );

    let mut lacking = Vec::new();
    run.update(|session| {
        lacking = claim(session, request, Moment::now());
        session.rendered |= run.spec.folders.is_empty();
    })?;
    let client = run.client()?;
    let failures = fetcher.fetch_each(&client, &lacking).await?;
    if failures
        .values()
        .any(|error| denial(error) == Some(StatusCode::FORBIDDEN))
    {
        fetcher.drop_token_if_revoked(&client).await?;
    }

    let session = run.session.borrow();
    let mut reply = Reply {
        answers: Default::default(),
        token,
        target: run.spec.target.clone(),
        until: session
            .login
            .as_ref()
            .and_then(|login| login.lease.ends)
            .unwrap_or(Moment::NEVER),
    };
    for (call, error) in failures {
        let unanswered = Unanswered {
            why: session.redact(&format!("{error:#}")),
            is_missing: denial(&error) == Some(StatusCode::NOT_FOUND),
        };
        reply.answers.insert(call, Err(unanswered));
    }
    for held in session
        .held
        .iter()
        .filter(|held| request.calls.contains(&held.call))
    {
        reply.until = reply.until.min(held.lease.due);
        reply
            .answers
            .entry(held.call.clone())
            .or_insert_with(|| Ok(held.answer.clone()));
    }
    Ok(reply)
}
