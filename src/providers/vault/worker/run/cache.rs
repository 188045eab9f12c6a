//! The renewable leases and tokens that a pod has taken through its listener. As in the agent, the same request gets the
//! same answer, and Bookend renews it until it ends or is revoked.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::SessionRun;
use super::leases::{after_renewal, renewed};
use crate::model::limits;
use crate::model::time::Moment;
use crate::providers::keep::WAITING_POD_RETRY;
use crate::providers::vault::secrets::Target;
use crate::providers::vault::worker::client::{Client, parse};
use crate::providers::vault::worker::lease::Lease;
use crate::providers::vault::worker::retry::Retries;
use crate::providers::vault::worker::session::{Cached, Session};

/// A request that has come to the listener.
pub(super) struct Asked<'a> {
    pub digest: String,
    pub path: &'a str,
    pub token: &'a str,
    pub namespace: &'a str,
    pub body: &'a str,
}

/// The answer, and its age.
pub(super) fn look_up(run: &SessionRun<'_>, asked: &Asked<'_>) -> Option<(String, Duration)> {
    let now = Moment::now();
    let session = run.session.borrow();
    let cached = session
        .cached
        .iter()
        .find(|cached| cached.request == asked.digest && !cached.lease.has_ended(now))?;
    Some((cached.answer.clone(), now.since(cached.since)))
}

/// Takes note of an answer that says yes. Past the limits it is only passed on.
pub(super) fn note(run: &SessionRun<'_>, asked: &Asked<'_>, answer: &str) {
    if asked.path.contains("/revoke") {
        return drop_where(run, |cached| is_revoked_by(asked, cached));
    }
    let json: Value = serde_json::from_str(answer).unwrap_or_default();
    let now = Moment::now();
    let lease = Lease::of_answer(now, &json, run.spec, fastrand::f64());
    let is_new = lease.renew && !asked.path.contains("/renew");
    if !is_new || !is_ours_to_renew(&run.session.borrow(), asked.token, &json) {
        return;
    }
    let has_room = {
        let cached = &run.session.borrow().cached;
        let bytes: usize = cached.iter().map(|cached| cached.answer.len()).sum();
        cached.len() < limits::VAULT_REQUESTS && bytes + answer.len() <= limits::VAULT_BYTES
    };
    if !has_room || run.make_room(answer.len()).is_err() {
        return;
    }
    let cached = Cached {
        request: asked.digest.clone(),
        token: asked.token.into(),
        namespace: asked.namespace.into(),
        answer: answer.into(),
        since: now,
        lease,
    };
    run.update(|session| session.cached.push(cached));
}

/// As in the agent: a new token that has no parent, as from a login, and whatever is taken with a token that Bookend renews.
/// What the app takes with a token of its own is the app's to look after.
fn is_ours_to_renew(session: &Session, token: &str, answer: &Value) -> bool {
    let is_pods = session.login.iter().any(|login| login.token == token);
    let is_cached_token = |cached: &Cached| {
        cached.answer.contains(token)
            && parse(&cached.answer).is_ok_and(|json| json["auth"]["client_token"] == token)
    };
    answer["auth"]["orphan"] == true || is_pods || session.cached.iter().any(is_cached_token)
}

/// The session is stored only if this changes it.
pub(super) fn drop_where(run: &SessionRun<'_>, is_dropped: impl Fn(&Cached) -> bool) {
    let has_changed = run.session.send_if_modified(|session| {
        let before = session.cached.len();
        session.cached.retain(|cached| !is_dropped(cached));
        session.cached.len() < before
    });
    if has_changed {
        run.save();
    }
}

/// By its lease's id or a prefix of that, by its own token, or by the token that it was taken with.
fn is_revoked_by(asked: &Asked<'_>, cached: &Cached) -> bool {
    let answer: Value = serde_json::from_str(&cached.answer).unwrap_or_default();
    let auth = &answer["auth"];
    let lease_id = answer["lease_id"].as_str();
    let names = [
        lease_id,
        auth["client_token"].as_str(),
        auth["accessor"].as_str(),
        Some(&cached.token),
    ];
    let is_named = |name: &str| {
        let by_itself = asked.path.ends_with("/revoke-self") && asked.token == name;
        !name.is_empty() && (by_itself || asked.path.contains(name) || asked.body.contains(name))
    };
    let prefix = ["/revoke-prefix/", "/revoke-force/"]
        .iter()
        .find_map(|verb| asked.path.split_once(verb));
    let is_under_prefix = prefix
        .zip(lease_id)
        .is_some_and(|((_, prefix), id)| id.starts_with(prefix));
    is_under_prefix || names.into_iter().flatten().any(is_named)
}

pub(super) async fn renew<'a>(
    run: &SessionRun<'_>,
    client: impl Fn() -> Result<Client<'a>>,
) -> Infallible {
    let mut retries = Retries::new(WAITING_POD_RETRY);
    let mut changes = run.session.subscribe();
    loop {
        let next = changes
            .borrow_and_update()
            .cached
            .iter()
            .min_by_key(|cached| cached.lease.due)
            .cloned();
        let due = next
            .as_ref()
            .map_or(Moment::NEVER, |cached| cached.lease.due);
        tokio::select! {
            () = due.arrive() => {}
            _ = changes.changed() => continue,
        }
        let Some(cached) = next else { continue };
        let result = async { renew_one(client()?, &cached).await }.await;
        let lease = after_renewal(cached.lease, &result, &mut retries);
        run.update(|session| {
            for kept in session
                .cached
                .iter_mut()
                .filter(|kept| kept.answer == cached.answer)
            {
                kept.lease = lease;
            }
            session.cached.retain(|kept| kept.lease.renew);
        });
    }
}

async fn renew_one(client: Client<'_>, cached: &Cached) -> Result<Lease> {
    let target = &Target {
        namespace: cached.namespace.clone(),
        ..client.target.clone()
    };
    let client = Client { target, ..client };
    let answer: Value = serde_json::from_str(&cached.answer)?;
    let began = Moment::now();
    let granted = match answer["auth"]["client_token"].as_str() {
        Some(token) => client
            .put("auth/token/renew-self", Some(token), json!({}))
            .await?["auth"]
            .take(),
        None => {
            client
                .put(
                    "sys/leases/renew",
                    Some(&cached.token),
                    json!({"lease_id": answer["lease_id"]}),
                )
                .await?
        }
    };
    renewed(cached.lease, began, &granted)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::providers::vault::worker::session::Login;

    #[test]
    fn only_what_descends_from_a_token_that_bookend_renews_is_cached() {
        let lease = Lease::granted(Moment(0), 60, 60, true);
        let from_login = json!({"auth": {"client_token": "second", "orphan": true}});
        let session = Session {
            login: Some(Login {
                token: "pods".into(),
                lease,
            }),
            cached: vec![Cached {
                request: String::new(),
                token: String::new(),
                namespace: String::new(),
                answer: from_login.to_string(),
                since: Moment(0),
                lease,
            }],
            ..Session::default()
        };
        let secret = json!({"lease_id": "a"});
        let child = json!({"auth": {"client_token": "child", "orphan": false}});
        for (token, answer, want) in [
            ("pods", &secret, true),
            ("second", &secret, true),
            ("second", &child, true),
            ("", &from_login, true),
            ("apps", &secret, false),
            ("apps", &child, false),
            ("", &secret, false),
        ] {
            assert_eq!(
                is_ours_to_renew(&session, token, answer),
                want,
                "{token} {answer}"
            );
        }
    }
}
