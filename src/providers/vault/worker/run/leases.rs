//! Renews the leases of the pod's secrets. One that cannot be renewed is left for `files` to replace.

use std::convert::Infallible;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::{Loop, SessionRun};
use crate::model::time::Moment;
use crate::providers::keep::WAITING_POD_RETRY;
use crate::providers::vault::template::Call;
use crate::providers::vault::worker::failure::{Failure, denial};
use crate::providers::vault::worker::lease::Lease;
use crate::providers::vault::worker::retry::Retries;
use crate::providers::vault::worker::session::{Held, Session};

/// A secret whose lease is to be renewed or confirmed.
struct Due {
    call: Call,
    lease: Lease,
    lease_id: Value,
    /// The secret is itself a token, which renews itself.
    own_token: Option<String>,
}

impl Due {
    fn of(held: &Held) -> Self {
        let answer = held.json();
        let own_token = answer["auth"]["client_token"].as_str().map(String::from);
        Self {
            call: held.call.clone(),
            lease: held.lease,
            lease_id: answer["lease_id"].clone(),
            own_token,
        }
    }

    /// `None` if it has changed meanwhile, as when a new login has marked it for replacement.
    fn still_in<'a>(&self, session: &'a mut Session) -> Option<&'a mut Held> {
        let mut all = session.held.iter_mut();
        all.find(|held| held.call == self.call && held.lease == self.lease)
    }
}

pub(super) async fn keep(run: &SessionRun<'_>) -> Infallible {
    let mut retries = Retries::new(WAITING_POD_RETRY);
    loop {
        let token = run.token_when(|session| session.next_renewal()).await;
        let result = renew_all(run, &token, &mut retries).await;
        run.note(Loop::Leases, &result);
    }
}

async fn renew_all(run: &SessionRun<'_>, token: &str, retries: &mut Retries) -> Result<()> {
    let now = Moment::now();
    let is_due = |held: &&Held| held.lease.renew && held.lease.due <= now;
    let all_due: Vec<_> = run
        .session
        .borrow()
        .held
        .iter()
        .filter(is_due)
        .map(Due::of)
        .collect();
    let results = join_all(all_due.iter().map(|due| renew(run, token, due))).await;
    let mut outcome = Ok(());
    run.update(|session| {
        for (due, result) in all_due.iter().zip(results) {
            let Some(held) = due.still_in(session) else {
                continue;
            };
            held.lease = after_renewal(due.lease, &result, retries);
            if let (Err(error), true) = (result, held.lease.renew) {
                outcome = Err(run.explain(&due.call, "renew", error));
            }
        }
    });
    outcome
}

/// Asks Vault about these calls' leases, for a container that starts. Each that will not do is marked for replacement.
pub(super) async fn confirm(run: &SessionRun<'_>, token: &str, calls: &[Call], is_retry: bool) {
    let began = Moment::now();
    let all: Vec<_> = run
        .session
        .borrow()
        .held
        .iter()
        .filter(|held| calls.contains(&held.call))
        .map(Due::of)
        .collect();
    let results = join_all(all.iter().map(|due| renew_or_look_up(run, token, due))).await;
    run.update(|session| {
        for (due, result) in all.iter().zip(results) {
            if let Some(held) = due.still_in(session) {
                held.lease = match is_retry {
                    true => after_confirmation_for_retry(due.lease, &result, began),
                    false => after_confirmation(due.lease, &result, began),
                };
            }
        }
    });
}

async fn renew_or_look_up(run: &SessionRun<'_>, token: &str, due: &Due) -> Result<Lease> {
    if due.lease.renew {
        return renew(run, token, due).await;
    }
    let client = run.client()?;
    match &due.own_token {
        Some(own) => {
            let path = "auth/token/lookup-self";
            client.send(Method::GET, path, Some(own), None).await?;
        }
        None => {
            let body = json!({"lease_id": due.lease_id});
            client.put("sys/leases/lookup", Some(token), body).await?;
        }
    }
    Ok(due.lease)
}

/// A lease that is worn even after a renewal is near its maximum life. While Vault is away, the old one is the best there is.
fn after_confirmation(old: Lease, result: &Result<Lease>, began: Moment) -> Lease {
    match result {
        Ok(new) if new.is_worn(began) => new.to_replace(began),
        Ok(new) => *new,
        Err(error) if denial(error).is_some() => old.to_replace(began),
        Err(_) => old,
    }
}

/// A start that has failed may do so for ever. So its lease is not replaced for being worn, nor because the pod may not ask
/// about it.
fn after_confirmation_for_retry(old: Lease, result: &Result<Lease>, began: Moment) -> Lease {
    match result {
        Ok(new) => *new,
        Err(error) if Failure::of(error) == Failure::Denied(StatusCode::FORBIDDEN) => old,
        Err(_) => after_confirmation(old, result, began),
    }
}

async fn renew(run: &SessionRun<'_>, token: &str, due: &Due) -> Result<Lease> {
    let began = Moment::now();
    anyhow::ensure!(due.lease.can_renew(began), "its lease has ended");
    let client = run.client()?;
    let granted = match &due.own_token {
        Some(own) => client
            .put("auth/token/renew-self", Some(own), json!({}))
            .await?["auth"]
            .clone(),
        None => {
            client
                .put(
                    "sys/leases/renew",
                    Some(token),
                    json!({"lease_id": due.lease_id}),
                )
                .await?
        }
    };
    renewed(due.lease, began, &granted)
}

/// The lease that an answer to a renewal gives. An answer with no body is a proxy's fault, and no sign of an end.
pub(super) fn renewed(old: Lease, now: Moment, granted: &Value) -> Result<Lease> {
    let ttl = granted["lease_duration"]
        .as_u64()
        .context("Vault's answer to the renewal is empty")?;
    Ok(Lease::with_jitter(
        now,
        ttl,
        old.first,
        granted["renewable"] == true,
        fastrand::f64(),
    ))
}

/// What a token's or a secret's lease is after an attempt to renew it.
pub(super) fn after_renewal(old: Lease, result: &Result<Lease>, retries: &mut Retries) -> Lease {
    match result {
        Ok(new) => {
            retries.reset();
            *new
        }
        Err(error) if denial(error).is_some() => old.to_replace(Moment::now()),
        Err(error) => old.after_failed_renewal(Moment::now(), retries.pause_after(error, false)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::providers::vault::worker::failure::Denied;

    #[test]
    fn a_start_keeps_a_lease_unless_vault_disowns_it_or_it_is_near_its_maximum_life() {
        let now = Moment(1_000_000);
        let granted = |seconds| Lease::granted(now, seconds, 100, true);
        for (result, is_kept) in [
            (Ok(granted(100)), true),
            (Ok(granted(80)), false),
            (Err(Denied::for_test(400, None)), false),
            (Err(Denied::for_test(503, None)), true),
        ] {
            let lease = after_confirmation(granted(70), &result, now);
            assert_eq!(lease.renew && now < lease.due, is_kept, "{result:?}");
        }
    }

    #[test]
    fn a_retry_replaces_only_a_lease_that_is_gone() {
        let now = Moment(1_000_000);
        let worn = Lease::granted(now, 70, 100, false);
        for (result, want) in [
            (Ok(worn), worn),
            (Err(Denied::for_test(403, None)), worn),
            (Err(Denied::for_test(503, None)), worn),
            (Err(Denied::for_test(400, None)), worn.to_replace(now)),
        ] {
            let got = after_confirmation_for_retry(worn, &result, now);
            assert_eq!(got, want, "{result:?}");
        }
    }
}
