//! `bookend check`.

use std::path::PathBuf;

use anyhow::Result;

use super::Format;
use super::cluster::{ClusterArguments, show_progress, with_progress};
use crate::model::config;
use crate::tools::check::check;
use crate::tools::check::markdown::Markdown;
use crate::tools::views::Views;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Text,
    Json,
    Markdown,
}

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Check this namespace [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Check every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// The configuration to check against [default: the cluster's own, or else every provider on]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,
    /// Your kubeconfig [default: kubectl's]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    cluster: ClusterArguments,
}

pub(super) async fn run(arguments: &Arguments) -> Result<bool> {
    let operator = arguments
        .cluster
        .connect(arguments.kubeconfig.clone())
        .await?;
    let installation = arguments.cluster.installation(&operator);
    let config = match &arguments.config {
        Some(path) => Some(config::load(Some(path))?),
        None => installation.config().await?,
    };
    // A pod that is running shows nothing of a configuration that is only proposed.
    let views = match arguments.config {
        None if config.is_some() => Views::of_cluster(installation).await?,
        _ => Views::default(),
    };
    let namespace = arguments
        .namespace
        .as_deref()
        .unwrap_or(operator.namespace());
    let namespace = (!arguments.all_namespaces).then_some(namespace);
    let mut report = with_progress(check(
        installation,
        namespace,
        config.as_ref(),
        views,
        &show_progress,
    ))
    .await?;
    if config.is_none() {
        report.notes.push(
            "with no --config and none in the cluster, every provider is taken to be on".into(),
        );
    }
    report
        .notes
        .extend(namespace.map(|name| format!("this is only the namespace {name}; -A checks all")));
    match arguments.output {
        Output::Text => super::print(&report, Format::Text)?,
        Output::Json => super::print(&report, Format::Json)?,
        Output::Markdown => super::print(&Markdown(&report), Format::Text)?,
    }
    Ok(report.all_can_move())
}
