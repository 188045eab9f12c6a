//! `status --all-nodes` and `doctor --all-nodes`: asks every node's daemon, through the API server.

mod joining;
mod problems;
pub(crate) mod summary;
mod switch;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use kube::api::ListParams;
use serde::Deserialize;

use self::summary::Summary;
use super::check::check;
use super::installation::{Daemon, Installation, NODES_AT_ONCE, NoOutput};
use super::views::Views;
use crate::clients::api::is_forbidden;
use crate::clients::operator::Collection;
use crate::model::checkup::{self, CheckResult};
use crate::model::config::{self, Mode};
use crate::model::nodes::unservable_kind;
use crate::model::pod::Meta;
use crate::model::status::Status;

#[derive(Clone, Copy)]
pub(crate) enum Question<'a> {
    /// Of the pods in one namespace, or in all.
    Status {
        namespace: Option<&'a str>,
    },
    Doctor,
}

#[derive(Deserialize)]
struct Node {
    metadata: Meta,
}

/// A node that does not answer is a problem in the summary. Only the user's own lack of rights is an error.
pub(crate) async fn ask_all(
    installation: Installation<'_>,
    question: Question<'_>,
    progress: &dyn Fn(&str, usize),
) -> Result<Summary> {
    let mut daemons = installation.daemon_of_each_node().await?;
    let config_file = installation.config_file().await?;
    let newest = config_file.map(|file| config::digest(file.as_bytes()));
    let mut views = Views::default();
    let mut summary = Summary::default();
    let mut to_ask = Vec::new();
    let switches = switch::pods(installation.operator).await?;
    let has_rule = matches!(question, Question::Doctor)
        && joining::has_readiness_rule(installation.operator).await?;
    let mut with_taint = BTreeSet::new();
    let mut nodes = installation
        .operator
        .list(Collection::core("nodes", None), ListParams::default());
    while let Some(page) = nodes.next::<Node>().await? {
        for Node { metadata } in page.items {
            summary.nodes += 1;
            let is_servable = unservable_kind(&metadata.labels).is_none();
            if is_servable {
                switch::on_node(&metadata.name, &switches, &mut summary);
            }
            if has_rule && joining::asks_for_taint(&metadata.labels) {
                with_taint.insert(metadata.name.clone());
            }
            match daemons.remove(&metadata.name) {
                Some(daemon) => to_ask.push(daemon),
                None if !is_servable => summary.unservable += 1,
                None => summary.add(
                    problems::NO_DAEMON,
                    &metadata.name,
                    format!("it has no pod of Bookend's in {}", installation.namespace),
                ),
            }
        }
    }
    let asks = to_ask
        .iter()
        .map(async |daemon| (daemon, ask(installation, daemon, question).await));
    let mut answers = stream::iter(asks)
        .buffer_unordered(NODES_AT_ONCE)
        .enumerate();
    while let Some((index, (daemon, answer))) = answers.next().await {
        match answer {
            Ok(Answer::Status(status)) => {
                problems::in_status(&status, &mut summary);
                problems::in_configuration(&status, newest.as_deref(), &mut summary);
                views.add(status.pods);
            }
            Ok(Answer::Doctor(report)) => {
                let has_taint = with_taint.contains(&daemon.node);
                joining::warn_if_unguarded(has_taint, &report, &mut summary);
                problems::in_doctors_report(&daemon.node, report, &mut summary)
            }
            Err(error) if is_forbidden(&error) => return Err(error),
            Err(error) => summary.add(problems::NO_ANSWER, &daemon.node, format!("{error:#}")),
        }
        progress("nodes", index + 1);
    }
    if let Question::Status { namespace } = question
        && summary.modes.contains_key("observe")
        && let Err(error) =
            check_observed(installation, namespace, views, progress, &mut summary).await
    {
        let warning = format!("the observed workloads' manifests were not checked: {error:#}");
        summary.warnings.insert(warning, summary.answered);
    }
    summary.finish();
    Ok(summary)
}

/// A daemon is root, and so parses no template and looks for no misspelt key. `check` knows of those.
async fn check_observed(
    installation: Installation<'_>,
    namespace: Option<&str>,
    views: Views,
    progress: &dyn Fn(&str, usize),
    summary: &mut Summary,
) -> Result<()> {
    let config = installation.config().await?;
    let config = config.context("you may not read Bookend's configuration")?;
    let mut report = check(installation, namespace, Some(&config), views, progress).await?;
    report
        .workloads
        .retain(|workload| config.mode_in(&workload.namespace) == Mode::Observe);
    problems::in_observed_workloads(&report.workloads, summary);
    Ok(())
}

enum Answer {
    Status(Box<Status>),
    Doctor(Vec<CheckResult>),
}

pub(super) async fn ask_doctor(
    installation: Installation<'_>,
    daemon: &Daemon,
) -> Result<Vec<CheckResult>> {
    match installation.run(daemon, &["doctor", "-o", "json"]).await {
        Ok(json) => serde_json::from_str(&json).context("cannot read the daemon's answer"),
        // Version 0.1.0 refuses the flag.
        Err(error) if error.is::<NoOutput>() => {
            let text = installation.run(daemon, &["doctor"]).await?;
            Ok(checkup::from_first_release(&text))
        }
        Err(error) => Err(error),
    }
}

async fn ask(
    installation: Installation<'_>,
    daemon: &Daemon,
    question: Question<'_>,
) -> Result<Answer> {
    match question {
        Question::Doctor => Ok(Answer::Doctor(ask_doctor(installation, daemon).await?)),
        Question::Status { namespace } => {
            let mut status = Box::new(match installation.status(daemon).await {
                Err(error) if is_forbidden(&error) => installation.anonymous_status(daemon).await?,
                status => status?,
            });
            status
                .pods
                .retain(|pod| namespace.is_none_or(|wanted| pod.namespace == wanted));
            Ok(Answer::Status(status))
        }
    }
}
