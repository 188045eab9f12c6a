//! `bookend why`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Format;
use super::cluster::ClusterArguments;
use crate::model::config;
use crate::tools::explain::verdict::Verdict;
use crate::tools::why::why;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The pod's name
    pod: String,
    /// The pod's namespace [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Bookend's configuration, if you may not read the cluster's own
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// Your kubeconfig [default: kubectl's]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    cluster: ClusterArguments,
}

pub(super) async fn run(arguments: &Arguments) -> Result<bool> {
    let config = arguments
        .config
        .as_deref()
        .map(|path| config::load(Some(path)))
        .transpose()?;
    let operator = arguments
        .cluster
        .connect(arguments.kubeconfig.clone())
        .await?;
    let namespace = arguments
        .namespace
        .as_deref()
        .unwrap_or(operator.namespace());
    // As `kubectl get -o name` prints it.
    let name = arguments
        .pod
        .trim_start_matches("pod/")
        .trim_start_matches("pods/");
    let answer = why(
        arguments.cluster.installation(&operator),
        namespace,
        name,
        config,
    )
    .await?;
    super::print(&answer, arguments.output)?;
    ensure!(
        answer.verdict != Verdict::Unknown,
        "whether the pod is well cannot be known from here"
    );
    Ok(answer.verdict == Verdict::Works)
}
