//! Logs in as the pod, renews its token, and logs in again when that is no longer possible.

use std::convert::Infallible;

use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::{Value, json};

use super::files::RELOGIN_INTERVAL;
use super::leases::{self, renewed};
use super::{Loop, SessionRun, login};
use crate::model::time::Moment;
use crate::providers::keep::WAITING_POD_RETRY;
use crate::providers::vault::worker::failure::{Failure, denial};
use crate::providers::vault::worker::lease::Lease;
use crate::providers::vault::worker::retry::{LOGIN_CEILING, Retries};
use crate::providers::vault::worker::session::{Login, Session};

pub(super) async fn keep(run: &SessionRun<'_>) -> Infallible {
    let mut login_retries = Retries::new(LOGIN_CEILING);
    let mut renewal_retries = Retries::new(WAITING_POD_RETRY);
    loop {
        let login = until_due(run).await;
        if let Some(Due { token, lease }) = login.filter(|due| due.lease.can_renew(Moment::now())) {
            let result = renew(run, &token, lease, &mut renewal_retries).await;
            run.note(Loop::Token, &result);
            continue;
        }
        let result = log_in(run).await;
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
async fn until_due(run: &SessionRun<'_>) -> Option<Due> {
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

async fn renew(
    run: &SessionRun<'_>,
    token: &str,
    lease: Lease,
    retries: &mut Retries,
) -> Result<()> {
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
    });
    match result {
        Err(error) if denial(&error).is_none() => {
            Err(error.context("cannot renew the pod's token"))
        }
        _ => Ok(()),
    }
}

/// What Vault says of a token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Standing {
    Good,
    /// It may neither look itself up nor renew itself. Older servers do not say "invalid token", and a sound token may lack
    /// those rights.
    Suspect,
    Revoked,
}

/// Why a container that starts should not get a token, or a lease that ends with it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flaw {
    Worn,
    Suspect,
    Revoked,
}

/// `last_relogin` is when a token was last given up on suspicion alone.
pub(super) fn flaw(
    session: &Session,
    standing: Standing,
    last_relogin: Moment,
    now: Moment,
) -> Option<Flaw> {
    let lease = session.login.as_ref().map(|login| login.lease);
    let is_given_up = lease.is_some_and(|lease| !lease.renew && lease.due <= now);
    let may_log_in_again = now.since(last_relogin) > RELOGIN_INTERVAL;
    match standing {
        Standing::Revoked => Some(Flaw::Revoked),
        Standing::Suspect if may_log_in_again || is_given_up => Some(Flaw::Suspect),
        _ => is_better_replaced(session, now).then_some(Flaw::Worn),
    }
}

/// Has the token replaced. It stays in use until there is a new one.
pub(super) fn give_up(run: &SessionRun<'_>, token: &str) {
    run.update(|session| {
        if let Some(login) = session.login.as_mut().filter(|login| login.token == token) {
            login.lease = login.lease.to_replace(Moment::now());
        }
    });
}

/// Whether a start gets the old token after all, when the login for a new one has failed.
pub(super) fn stands_in(session: &Session, token: &str, flaw: Flaw, now: Moment) -> bool {
    flaw == Flaw::Worn && session.working_token(now) == Some(token)
}

/// A new login ends the renewal of every lease, and running containers may depend on those.
fn is_better_replaced(session: &Session, now: Moment) -> bool {
    let lease = session.login.as_ref().map(|login| login.lease);
    let is_worn = lease.is_some_and(|lease| !lease.renew && lease.is_worn(now));
    is_worn && session.next_renewal() == Moment::NEVER
}

/// While Vault is away, the token counts as good.
pub(super) async fn standing(run: &SessionRun<'_>, token: &str) -> Result<Standing> {
    let client = run.client()?;
    let lookup = client.send(Method::GET, "auth/token/lookup-self", Some(token), None);
    let mut failure = lookup.await.err().map(|error| Failure::of(&error));
    if matches!(failure, Some(Failure::Denied(_))) {
        let renewal = client.put("auth/token/renew-self", Some(token), json!({}));
        failure = renewal.await.err().map(|error| Failure::of(&error));
    }
    Ok(match failure {
        Some(Failure::InvalidToken) => Standing::Revoked,
        Some(Failure::Denied(_)) => Standing::Suspect,
        _ => Standing::Good,
    })
}

pub(super) async fn log_in(run: &SessionRun<'_>) -> Result<()> {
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
    });
    Ok(())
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
    use crate::providers::vault::template::Call;
    use crate::providers::vault::worker::session::Held;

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

    const NOW: Moment = Moment(1_000_000);

    fn session_with(lease: Lease) -> Session {
        Session {
            login: Some(Login {
                token: "t".into(),
                lease,
            }),
            ..Session::default()
        }
    }

    #[test]
    fn suspicion_alone_seldom_replaces_a_token_and_a_revocation_always_does() {
        let new = Lease::granted(NOW, 100, 100, true);
        let worn = Lease::granted(NOW, 70, 100, false);
        let given_up = new.to_replace(NOW);
        let lately = Moment(NOW.0 - 10_000);
        for (lease, standing, last_relogin, want) in [
            (new, Standing::Good, Moment(0), None),
            (new, Standing::Suspect, Moment(0), Some(Flaw::Suspect)),
            (new, Standing::Suspect, lately, None),
            (given_up, Standing::Suspect, lately, Some(Flaw::Suspect)),
            (new, Standing::Revoked, lately, Some(Flaw::Revoked)),
            (worn, Standing::Revoked, lately, Some(Flaw::Revoked)),
            (worn, Standing::Good, lately, Some(Flaw::Worn)),
        ] {
            let got = flaw(&session_with(lease), standing, last_relogin, NOW);
            assert_eq!(got, want, "{lease:?} {standing:?} {last_relogin:?}");
        }
    }

    #[test]
    fn only_a_worn_token_that_has_not_ended_stands_in_for_a_new_one() {
        for (seconds_left, flaw, want) in [
            (70, Flaw::Worn, true),
            (0, Flaw::Worn, false),
            (70, Flaw::Suspect, false),
            (70, Flaw::Revoked, false),
        ] {
            let lease = Lease::granted(NOW, seconds_left, 100, false).to_replace(NOW);
            let got = stands_in(&session_with(lease), "t", flaw, NOW);
            assert_eq!(got, want, "{seconds_left} {flaw:?}");
        }
    }
}
