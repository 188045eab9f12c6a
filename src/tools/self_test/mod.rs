//! `bookend self-test`: runs a few pods on one node of each kind, and says what worked.
//!
//! It is the only command that creates API objects. They are all in one namespace, which it makes and deletes.

mod kinds;
#[cfg(node)]
pub(crate) mod parts;
mod report;
mod trials;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{sleep, timeout};

use self::kinds::Kind;
use self::report::{Feature, KindReport, Outcome, Report};
use self::trials::Trial;
use super::fleet::ask_doctor;
use super::installation::{Daemon, Installation, parse_config};
use crate::clients::operator::{Collection, Operator};
use crate::model::checkup::Grade;
use crate::model::config::{self, Config, Mode};
use crate::model::pod::Pod;
use crate::model::status::Status;

const NAMESPACE: &str = "bookend-self-test";
pub(crate) const POD_SUBCOMMAND: &str = "self-test-pod";
const POLL: Duration = Duration::from_secs(1);
/// Kubelet can take 90 s to pass on a change to the ConfigMap.
const CONFIG_WAIT: Duration = Duration::from_secs(120);

struct SelfTest<'a> {
    installation: Installation<'a>,
    config: Config,
    config_digest: String,
    /// How long each pod may take.
    limit: Duration,
}

pub(crate) async fn run(installation: Installation<'_>, limit: Duration) -> Result<Report> {
    let file = installation.config_file().await?.with_context(|| {
        format!(
            "the namespace {} has no configuration of Bookend's that you may read (see --bookend-namespace)",
            installation.namespace
        )
    })?;
    let config = parse_config(&file)?;
    ensure!(
        config.mode_in(NAMESPACE) == Mode::Enforce,
        "Bookend does not enforce the namespace {NAMESPACE}; add it to config.enforceNamespaces in the chart"
    );
    let test = SelfTest {
        installation,
        config,
        config_digest: config::digest(file.as_bytes()),
        limit,
    };
    let kinds = kinds::find(installation).await?;
    ensure!(
        kinds.values().any(|kind| kind.daemon.is_some()),
        "no node has a running daemon; see `bookend status --all-nodes`"
    );

    let operator = installation.operator;
    let namespaces = Collection::core("namespaces", None);
    let namespace = json!({"metadata": {"name": NAMESPACE}});
    let made = operator.create::<IgnoredAny>(namespaces, &namespace).await;
    made.with_context(|| {
        format!("cannot make the namespace {NAMESPACE}; if an earlier run has left it, delete it")
    })?;
    let kinds = kinds.into_iter().enumerate();
    let kinds =
        join_all(kinds.map(|(number, (name, kind))| test.try_kind(number, name, kind))).await;
    if let Err(error) = operator.delete(namespaces, NAMESPACE).await {
        eprintln!("bookend: cannot delete the namespace {NAMESPACE}: {error:#}");
    }
    Ok(Report { kinds })
}

/// An error has shown nothing about the feature.
fn feature(title: &str, outcome: Result<Outcome>) -> Feature {
    Feature {
        feature: title.into(),
        outcome: outcome.unwrap_or_else(|error| Outcome::Unknown(format!("{error:#}"))),
    }
}

impl SelfTest<'_> {
    async fn try_kind(&self, number: usize, name: String, kind: Kind) -> KindReport {
        let all = |outcome| vec![feature("everything", outcome)];
        let features = match &kind.daemon {
            None if kind.is_left_out => {
                all(Ok(Outcome::NotTried("Bookend does not run here".into())))
            }
            None => all(Ok(Outcome::Failed(
                "no such node has a running daemon".into(),
            ))),
            Some(daemon) => match self.wait_for_config(daemon).await {
                Ok(()) => self.try_node(number, daemon, &kind.containerd).await,
                Err(error) => all(Err(error)),
            },
        };
        KindReport {
            kind: name,
            nodes: kind.nodes,
            tried_on: kind.daemon.map(|daemon| daemon.node),
            features,
        }
    }

    async fn wait_for_config(&self, daemon: &Daemon) -> Result<()> {
        let arrival = async {
            loop {
                let status: Status = self.installation.status(daemon).await?;
                let digest = status.config_digest.with_context(|| {
                    format!("the daemon's version, {}, is too old", status.version)
                })?;
                if digest == self.config_digest {
                    return Ok(());
                }
                sleep(POLL).await;
            }
        };
        let arrived = timeout(CONFIG_WAIT, arrival).await.ok();
        arrived.context("the node does not have the newest configuration")?
    }

    async fn try_node(&self, kind: usize, daemon: &Daemon, containerd: &str) -> Vec<Feature> {
        let mut features = vec![feature("doctor's checks", self.ask_doctor(daemon).await)];
        let programme = trials::programme(&self.config, daemon, containerd);
        let trials = programme.into_iter().enumerate();
        let trials = trials.map(async |(number, (title, trial))| {
            let name = format!("kind-{kind}-trial-{number}");
            let outcome = match trial {
                Ok(trial) => self.run_trial(&name, &trial, daemon).await,
                Err(why) => Ok(Outcome::NotTried(why)),
            };
            feature(&title, outcome)
        });
        features.extend(join_all(trials).await);
        features
    }

    async fn ask_doctor(&self, daemon: &Daemon) -> Result<Outcome> {
        let report = ask_doctor(self.installation, daemon).await?;
        let failed = report.iter().filter(|found| found.result == Grade::Fail);
        let failed =
            Vec::from_iter(failed.map(|found| format!("{}: {}", found.check, found.detail)));
        if failed.is_empty() {
            return Ok(Outcome::Worked);
        }
        Ok(Outcome::Failed(failed.join("; ")))
    }

    async fn run_trial(&self, name: &str, trial: &Trial, daemon: &Daemon) -> Result<Outcome> {
        let operator = self.installation.operator;
        let accounts = Collection::core("serviceaccounts", Some(NAMESPACE));
        let pods = Collection::core("pods", Some(NAMESPACE));
        let _: IgnoredAny = operator.create(accounts, &trial.account(name)).await?;
        let mut pod: Pod = operator.create(pods, &trial.pod(name, daemon)).await?;
        // One that has not ended in time is judged as it stands.
        if let Ok(result) = timeout(self.limit, follow(operator, pods, &mut pod)).await {
            result?;
        }
        Ok(trial.judge(&pod))
    }
}

async fn follow(operator: &Operator, pods: Collection<'_>, pod: &mut Pod) -> Result<()> {
    while !pod.has_ended() {
        sleep(POLL).await;
        let now = operator.get(pods, &pod.metadata.name).await?;
        *pod = now.context("something has deleted its pod")?;
    }
    Ok(())
}
