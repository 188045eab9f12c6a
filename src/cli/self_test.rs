//! `bookend self-test`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::Format;
use super::cluster::ClusterArguments;
use crate::model::text;
use crate::tools::self_test;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// How long the pods may take
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = text::duration)]
    timeout: Duration,
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// Your kubeconfig [default: kubectl's]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    cluster: ClusterArguments,
}

/// Says whether all that was to be tried has worked.
pub(super) async fn run(arguments: Arguments) -> Result<bool> {
    let operator = arguments.cluster.connect(arguments.kubeconfig).await?;
    let installation = arguments.cluster.installation(&operator);
    let report = self_test::run(installation, arguments.timeout).await?;
    super::print(&report, arguments.output)?;
    Ok(report.has_passed())
}
