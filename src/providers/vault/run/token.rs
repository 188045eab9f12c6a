//! Logs in as the pod, renews its token, and logs in again when that is no longer possible.

use std::convert::Infallible;

use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::{Value, json};

use super::leases::{self, renewed};
use super::{Loop, Run, login};
use crate::model::time::Moment;
use crate::providers::keep::WAITING_POD_RETRY;
use crate::providers::vault::failure::{Failure, denial};
use crate::providers::vault::lease::Lease;
use crate::providers::vault::retry::{LOGIN_CEILING, Retries};
use crate::providers::vault::session::{Login, Session};

pub(super) async fn keep(run: &Run<'_>) -> Infallible {
    let mut login_retries = Retries::new(LOGIN_CEILING);
    let mut renewal_retries = Retries::new(WAITING_POD_RETRY);
    loop {
        let login = until_due(run).await;
        if let Some(Due { token, lease }) = login.filter(|due| due.lease.can_renew(Moment::now())) {
            let result = Box::pin(renew(run, &token, lease, &mut renewal_retries)).await;
            run.note(Loop::Token, &result);
            continue;
        }
        let result = Box::pin(log_in(run)).await;
        run.note(Loop::Token, &result);
        match result {
            Ok(()) => login_retries.reset(),
            // The other loops go on with the old token meanwhile.
            Err(error) => {
                tokio::time::sleep(login_retries.pause_after(&error, !run.is_rendered())).await
            }
        }
    }
}

/// A token whose lease is due.
struct Due {
    token: String,
    lease: Lease,
}

/// Waits until there is no token, or it is due. Gives the one that there is.
async fn until_due(run: &Run<'_>) -> Option<Due> {
    let mut changes = run.session.subscribe();
    loop {
        let due = changes
            .borrow_and_update()
            .login
            .as_ref()
            .map(|login| Due {
                token: login.token.clone(),
                lease: login.lease,
            })?;
        tokio::select! {
            () = due.lease.due.arrive() => return Some(due),
            _ = changes.changed() => {}
        }
    }
}

async fn renew(run: &Run<'_>, token: &str, lease: Lease, retries: &mut Retries) -> Result<()> {
    let began = Moment::now();
    let call = async {
        let answer = run
            .client()?
            .put("auth/token/renew-self", Some(token), json!({}))
            .await?;
        renewed(lease, began, &answer["auth"])
    };
    let result = call.await;
    let next = leases::after_renewal(lease, &result, retries);
    run.update(|session| {
        if let Some(login) = session.login.as_mut().filter(|login| login.token == token) {
            login.lease = next;
        }
    })?;
    match result {
        Err(error) if denial(&error).is_none() => {
            Err(error.context("cannot renew the pod's token"))
        }
        _ => Ok(()),
    }
}

/// Has the token replaced if a container that starts now should not get it, or a lease that ends with it. Says whether so.
pub(super) async fn give_up_if_unfit(run: &Run<'_>, token: &str) -> Result<bool> {
    let is_worn = is_better_replaced(&run.session.borrow(), Moment::now());
    if !is_worn && !is_revoked(run, token).await? {
        return Ok(false);
    }
    run.update(|session| {
        if let Some(login) = session.login.as_mut().filter(|login| login.token == token) {
            login.lease = login.lease.to_replace(Moment::now());
        }
    })?;
    Ok(true)
}

/// A new login ends the renewal of every lease, and running containers may depend on those.
fn is_better_replaced(session: &Session, now: Moment) -> bool {
    let lease = session.login.as_ref().map(|login| login.lease);
    let is_worn = lease.is_some_and(|lease| !lease.renew && lease.is_worn(now));
    is_worn && session.next_renewal() == Moment::NEVER
}

/// While Vault is away, the token counts as good.
async fn is_revoked(run: &Run<'_>, token: &str) -> Result<bool> {
    let client = run.client()?;
    let lookup = client.send(Method::GET, "auth/token/lookup-self", Some(token), None);
    Ok(match lookup.await.map_err(|error| Failure::of(&error)) {
        Err(Failure::InvalidToken) => true,
        // Older servers do not say "invalid token", and a sound token may lack the right to look itself up.
        Err(Failure::Denied(_)) => {
            let renewal = client.put("auth/token/renew-self", Some(token), json!({}));
            renewal.await.is_err_and(|error| denial(&error).is_some())
        }
        _ => false,
    })
}

async fn log_in(run: &Run<'_>) -> Result<()> {
    let client = run.client()?;
    let credentials = login::credentials(run, &client).await?;
    let began = Moment::now();
    let answer = client
        .put(&format!("{}/login", run.spec.auth_path), None, credentials)
        .await;
    let answer = answer.with_context(|| login::failure(run))?;
    let login = read_login(&answer["auth"], began)?;
    run.update(|session| {
        session.replace_login(login, began);
        session.current &= run.setup.token_places().is_empty();
    })
}

fn read_login(auth: &Value, now: Moment) -> Result<Login> {
    let token = auth["client_token"]
        .as_str()
        .context("Vault's answer to the login holds no token")?;
    let ttl = auth["lease_duration"].as_u64().unwrap_or(0);
    Ok(Login {
        token: token.into(),
        lease: Lease::with_jitter(now, ttl, ttl, auth["renewable"] == true, fastrand::f64()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::providers::vault::session::Held;
    use crate::providers::vault::template::Call;

    #[test]
    fn a_worn_token_is_replaced_for_a_start_only_if_that_ends_no_renewal() {
        let now = Moment(1_000_000);
        let lease = |seconds_left, renewable| Lease::granted(now, seconds_left, 100, renewable);
        for (of_token, of_secret, want) in [
            (lease(70, false), lease(70, false), true),
            (lease(70, false), lease(70, true), false),
            (lease(95, false), lease(70, false), false),
            (lease(70, true), lease(70, false), false),
        ] {
            let session = Session {
                login: Some(Login {
                    token: "t".into(),
                    lease: of_token,
                }),
                held: vec![Held {
                    call: Call::write("p".into(), Default::default()),
                    answer: String::new(),
                    lease: of_secret,
                }],
                ..Session::default()
            };
            let got = is_better_replaced(&session, now);
            assert_eq!(got, want, "{of_token:?} {of_secret:?}");
        }
    }
}
