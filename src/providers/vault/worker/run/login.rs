//! What each method of login sends.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::SessionRun;
use crate::model::text;
use crate::providers::vault::setup::Method;
use crate::providers::vault::worker::client::Client;
use crate::providers::vault::worker::session::digest;

/// The body of the login.
pub(super) async fn credentials(run: &SessionRun<'_>, client: &Client<'_>) -> Result<Value> {
    let spec = run.spec;
    Ok(match &run.setup.agent.method {
        Method::ServiceAccount => {
            let jwt = run.task.token(&spec.audience).await?;
            json!({"role": spec.role, "jwt": jwt})
        }
        Method::JwtFile(path) => json!({"role": spec.role, "jwt": content(run, path)?}),
        Method::Certificate { name } => json!({"name": name}),
        Method::AppRole {
            role_id,
            secret_id,
            wrapping_path,
        } => {
            let secret_id = match (secret_id, wrapping_path) {
                (Some(path), Some(made_at)) => {
                    Some(unwrapped(run, client, content(run, path)?, made_at).await?)
                }
                (Some(path), None) => Some(content(run, path)?.into()),
                (None, _) => None,
            };
            json!({"role_id": content(run, role_id)?, "secret_id": secret_id.unwrap_or_default()})
        }
    })
}

pub(super) fn failure(run: &SessionRun<'_>) -> String {
    let mount = &run.spec.auth_path;
    match run.setup.agent.method {
        Method::ServiceAccount | Method::JwtFile(_) => format!(
            "cannot log in at {mount} with the role {}",
            text::quote(&run.spec.role)
        ),
        Method::AppRole { .. } | Method::Certificate { .. } => format!("cannot log in at {mount}"),
    }
}

fn content<'a>(run: &'a SessionRun<'_>, path: &str) -> Result<&'a str> {
    let text = run
        .view
        .get(path)
        .and_then(|content| str::from_utf8(&content.0).ok());
    text.map(str::trim)
        .with_context(|| format!("{} is not text", text::quote(path)))
}

/// A wrapping token works once, so what it held is kept for later logins.
async fn unwrapped(
    run: &SessionRun<'_>,
    client: &Client<'_>,
    token: &str,
    made_at: &str,
) -> Result<String> {
    let token_digest = digest(token);
    if let Some(secret_id) = run.session.borrow().unwrapped.get(&token_digest) {
        return Ok(secret_id.clone());
    }
    let lookup = client
        .put("sys/wrapping/lookup", None, json!({"token": token}))
        .await;
    let lookup = lookup.context("cannot look up the secret id's wrapping token")?;
    ensure!(
        lookup["data"]["creation_path"] == made_at,
        "the secret id's wrapping token was not made at {}",
        text::quote(made_at)
    );
    let answer = client
        .put("sys/wrapping/unwrap", Some(token), json!({}))
        .await;
    let answer = answer.context("cannot unwrap the secret id")?;
    let secret_id = answer["data"]["secret_id"]
        .as_str()
        .context("the wrapping token holds no secret id")?;
    run.update(|session| session.unwrapped = [(token_digest, secret_id.into())].into());
    Ok(secret_id.into())
}
