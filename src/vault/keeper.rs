//! Runs one pod's session with Vault: logs in as the pod, fetches what its templates ask for, and keeps it all alive.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::client::{Client, Connections, denial, parse, without_details};
use super::lease::Lease;
use super::plan::{Place, Spec};
use super::renderer::{Overrun, Renderer};
use super::session::{Held, Login, RECORD, Session};
use super::template::{Call, Job, Output, Rendered, Verb};
use super::volume::{self, Volume};
use crate::bucket::Bucket;
use crate::cluster::Cluster;
use crate::config::Config;
use crate::cri::Cri;
use crate::identity::keep::{Keeper, Progress, Retry, WAITING};
use crate::store::Folder;
use crate::time::{Backoff, Moment};
use crate::{host, limits, text};

/// The pause after a template has overrun a limit. It will again, and each try costs the node.
const AFTER_OVERRUN: Duration = Duration::from_secs(300);
const DOUBT_INTERVAL: Duration = Duration::from_secs(600);
/// A round that takes longer than this is reported, so that a waiting pod's events say why it waits.
const SLOW: Duration = Duration::from_secs(2);

pub struct Vault {
    pub connections: Connections,
    renderer: Renderer,
    cluster: Arc<Cluster>,
    cri: Cri,
}

impl Vault {
    pub fn new(cluster: Arc<Cluster>, cri: Cri) -> Self {
        Self { connections: Connections::new(cluster.clone()), renderer: Renderer::default(), cluster, cri }
    }

    /// `awaited` says whether any container waits for the files, and so would be refused over a bad template.
    pub async fn keep(&self, keeper: Keeper<'_>, spec: &Spec, awaited: bool) -> Infallible {
        let mount = || {
            let (config, folder, folders) = (keeper.config(), keeper.folder.clone(), spec.folders.len());
            async move { Ok(host::blocking(move || volume::mount(&folder, folders, &config.tokens.selinux_context)).await?) }
        };
        let fresh = Retry::new(WAITING).until_ok(keeper.report, mount).await;
        let (session, rendering) = (keeper.folder.load(RECORD).unwrap_or_default(), Bucket::new(limits::RENDER_SHARE));
        let mut run = Run { vault: self, keeper, spec, session, rendering, overrun: None, doubted: Moment(0) };
        if fresh {
            (run.session.rendered, run.session.current) = (false, false);
        }
        while !awaited
            && !run.session.rendered
            && let Err(error) = Box::pin(run.check()).await
        {
            (keeper.report)(Progress::Trouble(format!("{error:#}")));
            tokio::time::sleep(if error.is::<Overrun>() { AFTER_OVERRUN } else { WAITING }).await;
        }
        (keeper.report)(Progress::Mounted);
        if run.session.rendered {
            (keeper.report)(Progress::Ready(run.expires()));
        }
        let mut backoff = Backoff::new(Duration::from_millis(250), WAITING);
        loop {
            if spec.once && run.session.rendered {
                return std::future::pending().await;
            }
            let slow = async {
                tokio::time::sleep(SLOW).await;
                (keeper.report)(Progress::Trouble(format!(
                    "Vault at {} is slow to answer, or the templates to render",
                    spec.target.address
                )));
                std::future::pending().await
            };
            let was_rendered = run.session.rendered;
            let result =
                tokio::select! { result = Box::pin(run.round()) => result, never = slow, if !was_rendered => never };
            match result.and(run.save()) {
                Ok(()) => {
                    (keeper.report)(Progress::Ready(run.expires()));
                    backoff.reset();
                    run.session.next_due_after(Moment(0)).arrive().await;
                }
                Err(error) => {
                    let why = run.session.redact(&format!("{error:#}"));
                    if error.is::<Overrun>() {
                        run.overrun = Some((why.clone(), Moment::now().plus(AFTER_OVERRUN)));
                    }
                    (keeper.report)(match run.session.rendered {
                        true => Progress::Partly(run.expires(), why),
                        false => Progress::Trouble(why),
                    });
                    // A lease that falls due meanwhile is not kept waiting.
                    let (now, due) = (Moment::now(), run.session.next_due_after(Moment::now()));
                    tokio::time::sleep(backoff.delay().min(due.since(now))).await;
                }
            }
        }
    }

    /// Revokes an ended pod's token, and with it its leases, if the pod asked for that.
    pub async fn revoke(&self, folder: &Folder, spec: &Spec, config: &Config) -> Result<bool> {
        let login = folder.load::<Session>(RECORD).and_then(|session| session.login);
        let Some((grace, login)) = spec.revoke_after.zip(login) else { return Ok(false) };
        tokio::time::sleep(grace).await;
        let client = self.connections.client(&config.vault, &spec.target)?;
        let (mut backoff, mut tries) = (Backoff::new(Duration::from_secs(1), WAITING), 0);
        loop {
            match client.put("auth/token/revoke-self", Some(&login.token), json!({})).await {
                Err(error) if denial(&error).is_none() && tries < 8 => backoff.wait().await,
                result => return result.map(|_| true),
            }
            tries += 1;
        }
    }
}

struct Run<'a> {
    vault: &'a Vault,
    keeper: Keeper<'a>,
    spec: &'a Spec,
    session: Session,
    /// The pod's share of the renderers' time.
    rendering: Bucket,
    /// The limit that its templates went over, and when they may run again. Leases are renewed all the while.
    overrun: Option<(String, Moment)>,
    /// When a token was last given up on suspicion alone.
    doubted: Moment,
}

impl Run<'_> {
    fn save(&self) -> Result<()> {
        self.keeper.folder.save(RECORD, &self.session)
    }

    fn expires(&self) -> Option<Moment> {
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
    async fn check(&mut self) -> Result<()> {
        let output = self.vault.renderer.render(&self.job(true), &mut self.rendering).await?;
        self.spec.files.iter().zip(&output.results).try_for_each(|(file, result)| match result {
            Rendered::Failed(why) => bail!("{}: {why}", file.template.name),
            _ => Ok(()),
        })
    }

    /// Does all that is due. One secret's failure does not keep the others from their files.
    async fn round(&mut self) -> Result<()> {
        let client = self.vault.connections.client(&self.keeper.config().vault, &self.spec.target)?;
        let token = self.token(&client).await?;
        let refreshed = self.refresh(&client, &token).await;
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
        let (spec, jwt) = (self.spec, self.vault.cluster.token(self.keeper.pod, &self.spec.audience, 600));
        let login = json!({"role": spec.role, "jwt": jwt.await?.value});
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
        let written = self.write(&output, token);
        fetched.and(written)?;
        let mut index = 0..;
        self.session.held.retain(|_| index.next().is_some_and(|i| output.used.contains(&i)));
        (self.session.rendered, self.session.current) = (true, true);
        Ok(())
    }

    fn write(&self, output: &Output, token: &str) -> Result<()> {
        let (config, spec) = (self.keeper.config(), self.spec);
        ensure!(output.results.len() == spec.files.len(), "the renderer's answer is incomplete");
        let context = self.keeper.folder.context(&config.tokens.selinux_context);
        let volume = Volume::open(self.keeper.folder, context, self.keeper.pod.in_user_namespace())?;
        let write = |place: &Place, content: &[u8], mode, owner| {
            let written = volume.write(place, content, mode, owner);
            // A name from `writeToFile` may have been built from a secret.
            let name = if spec.files.iter().any(|file| file.place == *place) { &place.path } else { "…" };
            written.with_context(|| format!("cannot write {}/{name}", spec.folders[place.folder]))
        };
        let mut result = Ok(());
        for (file, rendered) in spec.files.iter().zip(&output.results) {
            let each = || match rendered {
                Rendered::Done { content, extra } => {
                    for extra in extra {
                        let Some(place) = spec.place(&extra.path) else {
                            bail!("writeToFile may write only inside {}", spec.folders.join(" and "))
                        };
                        let owner = (extra.user.unwrap_or(spec.owner.0), extra.group.unwrap_or(spec.owner.1));
                        write(&place, &extra.content.0, Some(extra.mode), owner)?;
                    }
                    write(&file.place, &content.0, file.mode, spec.owner)
                }
                Rendered::Failed(why) => Err(anyhow!("{why}")),
                Rendered::Needs(_) => Err(anyhow!("a secret is missing")),
            };
            result = result.and(each().with_context(|| file.template.name.clone()));
        }
        if spec.write_token {
            write(&Place { folder: 0, path: "token".into() }, token.as_bytes(), Some(0o640), spec.owner)?;
        }
        result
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
