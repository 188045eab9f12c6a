//! What a provider's keeper works with, and the keeper that most need: one for a token file.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

use super::Services;
use super::budget::PodBudget;
use super::plan::Grant;
use super::questions::{Answer, Notices};
use super::token::{Life, TokenFile};
use crate::clients::cluster::Cluster;
use crate::host::files::{Access, FileAttributes};
use crate::host::store::Folder;
use crate::model::config::Config;
use crate::model::pod::Pod;
use crate::model::rehearsal::Rehearsal;
use crate::model::sandbox::Network;
use crate::model::time::{Backoff, Moment};

/// What a keeper tells the daemon.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Progress {
    /// The folders to mount exist.
    Mounted,
    /// The files are in place, and good until then.
    Ready(Option<Moment>),
    /// The last attempt failed. What is in place stays.
    Trouble(String),
    /// As `Ready`, but something else has failed.
    Partly(Option<Moment>, String),
    /// Whether the provider's endpoint is set up in the sandbox with this id.
    Endpoint(String, Result<(), String>),
}

/// What every keeper of one pod's files works with.
#[derive(Clone, Copy)]
pub struct PodTask<'a> {
    pub pod: &'a Pod,
    pub folder: &'a Folder,
    pub config: &'a watch::Receiver<Arc<Config>>,
    pub report: &'a (dyn Fn(Progress) + Sync),
}

/// One grant to carry out, and all that it takes.
#[derive(Clone, Copy)]
pub(crate) struct Assignment<'a> {
    pub grant: &'a Grant,
    pub task: PodTask<'a>,
    pub services: &'a Services,
    /// The pod's sandbox, once the runtime has told of one.
    pub network: &'a watch::Receiver<Option<Network>>,
    /// These two are for containers whose injection has `at_start`.
    pub notices: &'a Notices,
    /// Sets or withdraws the answer for the container of this name.
    pub answer: &'a (dyn Fn(&str, Option<Answer>) + Sync),
}

impl Assignment<'_> {
    /// Writes the grant's files, and keeps its token file. A grant that has no token is then ready.
    pub(crate) async fn keep_token(self, provider: &str) -> Infallible {
        if !self.grant.files.is_empty() {
            let write = || std::future::ready(self.write_files());
            Retry::new(WAITING_POD_RETRY)
                .until_ok(self.task.report, write)
                .await;
        }
        let Some(file) = &self.grant.token else {
            (self.task.report)(Progress::Ready(None));
            return std::future::pending().await;
        };
        self.task
            .token(&self.services.cluster, file, &format!("{provider}-token"))
            .await
    }

    /// Asks for the grant's token, and drops it.
    pub(crate) async fn rehearse_token(self) -> Rehearsal {
        let Some(file) = &self.grant.token else {
            return Rehearsal::Passed;
        };
        let pod = self.task.pod;
        let budget = PodBudget::of(pod);
        let cluster = &self.services.cluster;
        let request = || budget.call_api(cluster.token(pod, &file.audience, file.seconds));
        let token = Retry::new(WAITING_POD_RETRY).within_grace(request).await;
        token.map_or_else(Rehearsal::from, |_| Rehearsal::Passed)
    }

    /// For a grant whose settings cannot be read.
    pub(crate) async fn report_damage(self) -> Infallible {
        let why = "the pod's stored plan is damaged; delete the pod";
        (self.task.report)(Progress::Trouble(why.into()));
        std::future::pending().await
    }

    fn write_files(&self) -> Result<()> {
        for (path, content) in &self.grant.files {
            if !self.task.folder.path.join(path).exists() {
                self.task.write_public(path, content.as_bytes())?;
            }
        }
        Ok(())
    }
}

/// Retries a call about a pod. The API server learns which node a new pod is on a little after the pod's own watch
/// does, so the first tries often get a 403 that passes.
pub struct Retry {
    backoff: Backoff,
    first_failure: Option<Instant>,
}

impl Retry {
    /// For this long a failing call counts as work in flight, and is not reported.
    const FAILURE_GRACE: Duration = Duration::from_secs(1);

    /// A pod that is waiting needs a low ceiling. One that has its files can spare the API server.
    pub fn new(ceiling: Duration) -> Self {
        Self {
            backoff: Backoff::new(Duration::from_millis(20), ceiling),
            first_failure: None,
        }
    }

    /// Tries until the call succeeds, or has been failing for longer than its grace.
    pub(crate) async fn within_grace<T, F: Future<Output = Result<T>>>(
        &mut self,
        call: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            match call().await {
                Err(_)
                    if self
                        .first_failure
                        .get_or_insert_with(Instant::now)
                        .elapsed()
                        < Self::FAILURE_GRACE =>
                {
                    self.backoff.wait().await
                }
                result => return result,
            }
        }
    }

    pub async fn until_ok<T, F: Future<Output = Result<T>>>(
        mut self,
        report: &(dyn Fn(Progress) + Sync),
        call: impl Fn() -> F,
    ) -> T {
        loop {
            match self.within_grace(&call).await {
                Ok(value) => return value,
                Err(error) => report(Progress::Trouble(format!("{error:#}"))),
            }
            self.backoff.wait().await;
        }
    }
}

/// The longest pause between tries while a pod waits.
pub const WAITING_POD_RETRY: Duration = Duration::from_secs(10);

/// Reads a record, which is `None` only if there is none. While it cannot be read, this reports that and tries again. To
/// start afresh instead would mean a new plan, a new login or new leases.
pub(crate) async fn stored<T: DeserializeOwned>(
    folder: &Folder,
    name: &str,
    report: &(dyn Fn(Progress) + Sync),
) -> Option<T> {
    let read = || std::future::ready(folder.read(name));
    Retry::new(WAITING_POD_RETRY).until_ok(report, read).await
}

impl PodTask<'_> {
    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    /// Writes a file in the pod's folder that any of its containers' users can read.
    pub(crate) fn write_public(&self, path: &str, content: &[u8]) -> Result<()> {
        let config = self.config();
        let attributes = FileAttributes {
            access: Access {
                mode: 0o644,
                user: 0,
                group: 0,
            },
            context: self.folder.context(&config.tokens.selinux_context),
        };
        self.folder.write(path, content, Some(attributes))
    }

    /// `record` names the state file for the token's life.
    pub async fn token(&self, cluster: &Cluster, spec: &TokenFile, record: &str) -> Infallible {
        let mut life = stored::<Life>(self.folder, record, self.report)
            .await
            .filter(|_| self.folder.path.join(&spec.file).exists());
        let max_age = self.config().tokens.max_age.0;
        let mut earliest =
            life.map(|life| life.not_before_within(max_age, Moment::now(), fastrand::f64()));
        let mut changes = self.config.clone();
        loop {
            if let Some(life) = life {
                (self.report)(Progress::Ready(Some(life.expires)));
                let jitter = fastrand::f64();
                let earliest = earliest.take().unwrap_or_default();
                loop {
                    let due = life
                        .refresh_at(changes.borrow_and_update().tokens.max_age.0, jitter)
                        .max(earliest);
                    tokio::select! {
                        () = due.arrive() => break,
                        Ok(()) = changes.changed() => {}
                    }
                }
            }
            let retry = Retry::new(if life.is_some() {
                Duration::from_secs(30)
            } else {
                WAITING_POD_RETRY
            });
            let new = retry.until_ok(self.report, || self.mint(cluster, spec, record));
            if life.replace(new.await).is_some() {
                let pod = self.pod.full_name();
                tracing::info!(pod, audience = spec.audience, "refreshed its token");
            }
        }
    }

    async fn mint(&self, cluster: &Cluster, spec: &TokenFile, record: &str) -> Result<Life> {
        let issued = Moment::now();
        let token = cluster
            .token(self.pod, &spec.audience, spec.seconds)
            .await?;
        let config = self.config();
        let attributes = FileAttributes {
            access: spec.access,
            context: self.folder.context(&config.tokens.selinux_context),
        };
        self.folder
            .write(&spec.file, token.value.as_bytes(), Some(attributes))?;
        let life = Life {
            issued,
            expires: token.expires,
        };
        self.folder.save(record, &life)?;
        Ok(life)
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;
    use crate::host::store::Store;

    #[tokio::test(start_paused = true)]
    async fn a_record_that_cannot_be_read_is_reported_and_waited_for() {
        let root = tempfile::tempdir().unwrap();
        let folder = Store::open(root.path()).unwrap().folder("a").unwrap();
        let obstacle = folder.path.join("life.json");
        std::fs::create_dir_all(&obstacle).unwrap();
        let reports = Mutex::new(Vec::new());
        let report = |progress| reports.lock().push(format!("{progress:?}"));
        let mend = async {
            tokio::time::sleep(Duration::from_secs(30)).await;
            std::fs::remove_dir(&obstacle).unwrap();
            folder.save("life", &7).unwrap();
        };

        let (record, ()) = tokio::join!(stored::<u8>(&folder, "life", &report), mend);
        assert_eq!(record, Some(7));
        assert!(reports.lock()[0].starts_with("Trouble(\"cannot read"));
        assert_eq!(stored::<u8>(&folder, "absent", &report).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_failure_that_lasts_comes_out() {
        for (lasts, passes) in [(100, true), (5000, false)] {
            let began = Instant::now();
            let call = || async {
                anyhow::ensure!(began.elapsed().as_millis() >= lasts, "403");
                Ok(())
            };
            assert_eq!(
                Retry::new(WAITING_POD_RETRY)
                    .within_grace(call)
                    .await
                    .is_ok(),
                passes
            );
            assert!(began.elapsed().as_millis() < if passes { 300 } else { 2500 });
        }
    }
}
