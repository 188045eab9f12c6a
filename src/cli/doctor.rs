//! `bookend doctor`.

use anyhow::Result;

use super::Format;
use super::cluster::ClusterArguments;
use crate::tools::fleet::Question;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Check every node through the API server. --kubeconfig is then yours, and kubectl's by default
    #[arg(long, required = cfg!(not(node)))]
    all_nodes: bool,
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[cfg(node)]
    #[command(flatten)]
    node: super::node::NodeArguments,
    /// Your kubeconfig [default: kubectl's]
    #[cfg(not(node))]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<std::path::PathBuf>,
    #[command(flatten)]
    cluster: ClusterArguments,
}

/// Says whether every check has passed.
pub(super) async fn run(arguments: &Arguments) -> Result<bool> {
    #[cfg(node)]
    if !arguments.all_nodes {
        return on_this_node(&arguments.node, arguments.output).await;
    }
    #[cfg(node)]
    let kubeconfig = arguments.node.kubeconfig.clone();
    #[cfg(not(node))]
    let kubeconfig = arguments.kubeconfig.clone();
    arguments
        .cluster
        .ask_all_nodes(kubeconfig, Question::Doctor, arguments.output)
        .await
}

#[cfg(node)]
async fn on_this_node(arguments: &super::node::NodeArguments, format: Format) -> Result<bool> {
    use crate::model::checkup::{CheckResult, Grade};
    use crate::tools::doctor::{Node, examine, warning};

    let node = Node {
        name: &arguments.node_name()?,
        cluster: arguments.cluster()?.into(),
        config_file: arguments.config.as_deref(),
        nri_socket: &arguments.sockets.nri_socket,
        cri_socket: &arguments.sockets.cri_socket,
        state_dir: &arguments.state.state_dir,
    };
    let mut report = Vec::new();
    let mut note = |check: &str, result, detail| {
        let found = CheckResult {
            check: check.into(),
            result,
            detail,
        };
        if format == Format::Text {
            println!("{found}");
        }
        report.push(found);
    };
    examine(&node, |check, result| match result {
        Ok(found) => note(check, Grade::Ok, found),
        Err(error) => note(check, Grade::Fail, format!("{error:#}")),
    })
    .await?;
    if let Some(warning) = warning(&node).await {
        note("version", Grade::Warn, warning);
    }
    if format == Format::Json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    }
    Ok(report.iter().all(|found| found.result != Grade::Fail))
}
