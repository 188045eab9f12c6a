//! Keeps one pod's secrets for as long as it lives: when to go to Vault, what to report, and what to revoke at the end.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::time::Instant;

use super::client::{Connections, denial};
use super::plan::Spec;
use super::renderer::{Overrun, Renderer};
use super::round::Run;
use super::session::{RECORD, Session};
use super::volume;
use crate::cluster::Cluster;
use crate::config::Config;
use crate::cri::Cri;
use crate::host;
use crate::identity::keep::{Keeper, Progress, Retry, WAITING};
use crate::store::Folder;
use crate::time::{Backoff, Moment};

/// The pause after a template has overrun a limit. It will again, and each try costs the node.
const AFTER_OVERRUN: Duration = Duration::from_secs(300);
/// A round that takes longer than this is reported, so that a waiting pod's events say why it waits.
const SLOW: Duration = Duration::from_secs(2);

pub struct Vault {
    pub connections: Connections,
    pub(super) renderer: Renderer,
    pub(super) cluster: Arc<Cluster>,
    pub(super) cri: Cri,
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
        let mut run = Run::new(self, keeper, spec);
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
        // The error of a slow round says more than that the next one is slow too.
        let mut was_slow = false;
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
            let (quiet, began) = (run.session.rendered || was_slow, Instant::now());
            let result = tokio::select! { result = Box::pin(run.round()) => result, never = slow, if !quiet => never };
            was_slow = began.elapsed() >= SLOW;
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
