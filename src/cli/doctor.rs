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
    /// With --all-nodes
    #[arg(short, long, value_name = "FORMAT", requires = "all_nodes")]
    output: Option<Format>,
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
        return on_this_node(&arguments.node).await;
    }
    #[cfg(node)]
    let kubeconfig = arguments.node.kubeconfig.clone();
    #[cfg(not(node))]
    let kubeconfig = arguments.kubeconfig.clone();
    let format = arguments.output.unwrap_or_default();
    arguments
        .cluster
        .ask_all_nodes(kubeconfig, Question::Doctor, format)
        .await
}

#[cfg(node)]
async fn on_this_node(arguments: &super::node::NodeArguments) -> Result<bool> {
    use crate::tools::doctor::{Node, examine, warning};

    let node = Node {
        name: &arguments.node_name()?,
        cluster: arguments.cluster()?.into(),
        config_file: arguments.config.as_deref(),
        nri_socket: &arguments.sockets.nri_socket,
        cri_socket: &arguments.sockets.cri_socket,
        state_dir: &arguments.state.state_dir,
    };
    let mut all_passed = true;
    let print = |name: &str, result: Result<String>| match result {
        Ok(found) => println!("ok    {name}: {found}"),
        Err(error) => {
            println!("FAIL  {name}: {error:#}");
            all_passed = false;
        }
    };
    examine(&node, print).await?;
    if let Some(warning) = warning(&node).await {
        println!("WARN  version: {warning}");
    }
    Ok(all_passed)
}
