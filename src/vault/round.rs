//! One round of a pod's session: logs in as the pod, renews or fetches what is due, and renders.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::client::{Client, denial, parse, without_details};
use super::deliver;
use super::keeper::Vault;
use super::lease::Lease;
use super::plan::Spec;
use super::renderer::Overrun;
use super::session::{Held, Login, RECORD, Session};
use super::template::{Call, Job, Rendered, Verb};
use crate::bucket::Bucket;
use crate::identity::keep::{Keeper, Retry, WAITING};
use crate::time::Moment;
use crate::{limits, text};

const DOUBT_INTERVAL: Duration = Duration::from_secs(600);

pub struct Run<'a> {
    vault: &'a Vault,
    keeper: Keeper<'a>,
    spec: &'a Spec,
    pub session: Session,
    /// The pod's share of the renderers' time.
    rendering: Bucket,
    /// The limit that its templates went over, and when they may run again. Leases are renewed all the while.
    pub overrun: Option<(String, Moment)>,
    /// When a token was last given up on suspicion alone.
    doubted: Moment,
}

impl<'a> Run<'a> {
    /// Takes up the stored session, if there is one.
    pub fn new(vault: &'a Vault, keeper: Keeper<'a>, spec: &'a Spec) -> Self {
        let (session, rendering) = (keeper.folder.load(RECORD).unwrap_or_default(), Bucket::new(limits::RENDER_SHARE));
        Self { vault, keeper, spec, session, rendering, overrun: None, doubted: Moment(0) }
    }

    pub fn save(&self) -> Result<()> {
        self.keeper.folder.save(RECORD, &self.session)
    }

    pub fn expires(&self) -> Option<Moment> {
        self.session.expires().filter(|_| !self.spec.once)
    }

    fn job(&self, check_only: bool) -> Job {
        Job {
            templates: self.spec.files.iter().map(|file| file.template.clone()).collect(),
            namespace: self.keeper.pod.metadata.namespace.clone(),
            answers: self.session.held.iter().map(|held| (held.call.clone(), held.answer.clone())).collect(),
            check_only,
        }
    }

    /// Whether every template parses and calls only functions that exist. It needs no Vault.
    pub async fn check(&mut self) -> Result<()> {
        let output = self.vault.renderer.render(&self.job(true), &mut self.rendering).await?;
        self.spec.files.iter().zip(&output.results).try_for_each(|(file, result)| match result {
            Rendered::Failed(why) => bail!("{}: {why}", file.template.name),
            _ => Ok(()),
        })
    }

    /// Does all that is due. One secret's failure does not keep the others from their files.
    pub async fn round(&mut self) -> Result<()> {
        let client = self.vault.connections.client(&self.keeper.config().vault, &self.spec.target)?;
        let token = self.token(&client).await?;
        let refreshed = self.refresh(&client, &token).await;
        self.session.current = self.session.current && !deliver::any_is_gone(self.keeper, self.spec);
        let rendered = if self.session.current { Ok(()) } else { self.render(&client, &token).await };
        let result = refreshed.and(rendered);
        // A 403 is also what a token that someone has revoked gets.
        if result.as_ref().is_err_and(|error| denial(error) == Some(StatusCode::FORBIDDEN)) {
            let lookup = client.send(Method::GET, "auth/token/lookup-self", Some(&token), None).await;
            // Older servers do not say "invalid token", and a sound token may lack the right to look itself up.
            let may_doubt = self.session.rendered && Moment::now().since(self.doubted) > DOUBT_INTERVAL;
            if lookup.is_err_and(|error| {
                denial(&error).is_some() && (may_doubt || error.to_string().contains("invalid token"))
            }) {
                (self.session.login, self.doubted) = (None, Moment::now());
            }
        }
        result
    }

    async fn token(&mut self, client: &Client<'_>) -> Result<String> {
        let now = Moment::now();
        let lease = |auth: &Value, first: Option<u64>| {
            let ttl = auth["lease_duration"].as_u64().unwrap_or(0);
            Lease::granted(now, ttl, first.unwrap_or(ttl), auth["renewable"] == true)
        };
        if let Some(login) = &mut self.session.login {
            if now < login.lease.due {
                return Ok(login.token.clone());
            }
            if login.lease.can_renew(now) {
                match client.put("auth/token/renew-self", Some(&login.token), json!({})).await {
                    Ok(answer) => {
                        login.lease = lease(&answer["auth"], Some(login.lease.first));
                        return Ok(login.token.clone());
                    }
                    Err(error) if denial(&error).is_none() => return Err(error.context("cannot renew the pod's token")),
                    Err(_) => {}
                }
            }
        }
        let (spec, cluster, pod) = (self.spec, &self.vault.cluster, self.keeper.pod);
        let jwt = Retry::new(WAITING).past_passing(|| cluster.token(pod, &spec.audience, 600)).await?;
        let login = json!({"role": spec.role, "jwt": jwt.value});
        let answer = client.put(&format!("{}/login", spec.auth_path), None, login).await;
        let answer = answer.with_context(|| {
            format!("cannot log in at {} with the role {}", spec.auth_path, text::quote(&spec.role))
        })?;
        let token = answer["auth"]["client_token"].as_str().context("Vault's answer to the login holds no token")?;
        self.session.login = Some(Login { token: token.into(), lease: lease(&answer["auth"], None) });
        self.session.current &= !spec.write_token;
        // Leases and child tokens end with the token that made them.
        for held in &mut self.session.held {
            let answer = held.json();
            if answer["auth"].is_object() || answer["lease_id"].as_str().is_some_and(|id| !id.is_empty()) {
                (held.lease.due, held.lease.renew) = (now, false);
            }
        }
        self.save()?;
        Ok(token.into())
    }

    async fn refresh(&mut self, client: &Client<'_>, token: &str) -> Result<()> {
        let now = Moment::now();
        let mut result = Ok(());
        let mut stale = Vec::new();
        for held in self.session.held.iter_mut().filter(|held| held.lease.due <= now) {
            if held.lease.can_renew(now) {
                match renew(client, token, held).await {
                    Ok(()) => continue,
                    Err(error) if denial(&error).is_none() => {
                        result = Err(explain(self.spec, &held.call, "renew", error));
                        continue;
                    }
                    Err(_) => {}
                }
            }
            stale.push(held.call.clone());
        }
        self.fetch(client, token, stale).await.and(result)
    }

    /// Fetches these at once, and holds what comes.
    async fn fetch(&mut self, client: &Client<'_>, token: &str, calls: Vec<Call>) -> Result<()> {
        let mut result = Ok(());
        // A few at a time, since each answer may be as large as the limit on all of them.
        for calls in calls.chunks(4) {
            let answers = join_all(calls.iter().map(|call| self.answer(client, token, call))).await;
            for (call, answer) in calls.iter().zip(answers) {
                let held = answer.and_then(|answer| self.hold(call, answer));
                result = result.and(held.map_err(|error| explain(self.spec, call, "get", error)));
            }
            self.save()?;
        }
        result
    }

    async fn answer(&self, client: &Client<'_>, token: &str, call: &Call) -> Result<String> {
        if call.verb != Verb::Address {
            return client.fetch(call, token).await;
        }
        let pod = self.keeper.pod;
        let address = if call.path == "HOST_IP" || pod.spec.host_network {
            self.vault.cluster.node_address().await?
        } else {
            let sandbox =
                self.vault.cri.observe(&pod.metadata.uid).await?.sandbox.context("the pod has no address yet")?;
            self.vault.cri.pod_address(&sandbox).await?.context("the pod has no address")?.to_string()
        };
        Ok(json!({"address": address}).to_string())
    }

    fn hold(&mut self, call: &Call, answer: String) -> Result<()> {
        let session = &mut self.session;
        let others =
            session.held.iter().filter(|held| held.call != *call).map(|held| held.call.size() + held.answer.len());
        if others.sum::<usize>() + call.size() + answer.len() > limits::VAULT_BYTES {
            return Err(
                Overrun(format!("the pod's secrets are over the limit of {} bytes", limits::VAULT_BYTES)).into()
            );
        }
        let json = parse(&answer)?;
        let new = Held {
            call: call.clone(),
            lease: Lease::of_answer(Moment::now(), &json, self.spec, fastrand::f64()),
            answer,
        };
        match session.held.iter_mut().find(|held| held.call == *call) {
            Some(held) => {
                let old = std::mem::replace(held, new).json();
                session.current &= ["data", "auth", "lease_id", "address"].iter().all(|key| old[key] == json[key]);
            }
            None => session.held.push(new),
        }
        Ok(())
    }

    /// The renderer cannot call out. It stops each template at the first answer that it lacks, and runs again with more.
    async fn render(&mut self, client: &Client<'_>, token: &str) -> Result<()> {
        if let Some((why, _)) = self.overrun.as_ref().filter(|(_, until)| Moment::now() < *until) {
            bail!("{why}");
        }
        let mut fetched = Ok(());
        let output = loop {
            let output = self.vault.renderer.render(&self.job(false), &mut self.rendering).await?;
            let mut needed: Vec<_> = output.results.iter().filter_map(Rendered::needs).cloned().collect();
            needed.sort();
            needed.dedup();
            if needed.is_empty() || fetched.is_err() {
                break output;
            }
            if self.session.held.len() + needed.len() > limits::VAULT_REQUESTS {
                return Err(Overrun(format!(
                    "the pod's templates make more than {} requests, the limit",
                    limits::VAULT_REQUESTS
                ))
                .into());
            }
            fetched = self.fetch(client, token, needed).await;
        };
        let written = deliver::files(self.keeper, self.spec, &output, token);
        fetched.and(written)?;
        let mut index = 0..;
        self.session.held.retain(|_| index.next().is_some_and(|i| output.used.contains(&i)));
        (self.session.rendered, self.session.current) = (true, true);
        Ok(())
    }
}

/// Says which call failed. A template may have built its path from a secret, so this shows only as much of the path as
/// stands in a template's own text.
fn explain(spec: &Spec, call: &Call, verb: &str, error: anyhow::Error) -> anyhow::Error {
    let written = |part: &&str| spec.files.iter().any(|file| file.template.text.contains(part));
    let path = text::clip(&call.path, 200);
    if written(&path.as_str()) {
        return error.context(format!("cannot {verb} {path}"));
    }
    let known = path.rmatch_indices('/').map(|(at, _)| &path[..=at]).find(written).unwrap_or_default();
    without_details(error).context(format!("cannot {verb} {known}…"))
}

async fn renew(client: &Client<'_>, token: &str, held: &mut Held) -> Result<()> {
    let (now, answer) = (Moment::now(), held.json());
    let granted = match answer["auth"]["client_token"].as_str() {
        Some(own) => client.put("auth/token/renew-self", Some(own), json!({})).await?["auth"].clone(),
        None => client.put("sys/leases/renew", Some(token), json!({"lease_id": answer["lease_id"]})).await?,
    };
    let ttl = granted["lease_duration"].as_u64().unwrap_or(0);
    held.lease = Lease::granted(now, ttl, held.lease.first, granted["renewable"] == true);
    Ok(())
}
