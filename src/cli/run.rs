//! `bookend run`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::log;
use super::node::NodeArguments;
use crate::daemon;
use crate::host::config_file;
use crate::host::gate_folder::GateFolder;
use crate::providers::wall::root::Launch;

const THREADS: usize = 4;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    node: NodeArguments,
    /// Serve /metrics, /healthz and /readyz here, as in 0.0.0.0:9479
    #[arg(long, value_name = "ADDRESS")]
    metrics_address: Option<SocketAddr>,
    /// Also answer on a socket that is this process's alone, for probes while two daemons overlap
    #[arg(long, value_name = "PATH")]
    probe_socket: Option<PathBuf>,
    #[command(flatten)]
    log: log::Arguments,
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    crate::host::memory::configure();
    let node = arguments.node;
    // The daemon reports any mistake when it first looks at the file again.
    let config = config_file::load_or_last_good(node.config.as_deref(), &GateFolder::on_node())?;
    let cluster = node.cluster()?;
    let _log = log::start(&arguments.log)?;
    // Each pod's metadata endpoint may hold connections, and the usual soft limit is 1024.
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
    let options = daemon::Options {
        node_name: node.node_name()?,
        config_file: node.config,
        nri_socket: node.sockets.nri_socket,
        cri_socket: node.sockets.cri_socket,
        state_dir: node.state.state_dir,
        metrics_address: arguments.metrics_address,
        probe_socket: arguments.probe_socket,
    };
    // The work is light, so a large node needs no more threads than this. NRI has its own.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(THREADS)
        .enable_all()
        .build()?;
    let result = runtime.block_on(daemon::run_with(options, config, cluster, Launch::Process));
    runtime.shutdown_timeout(Duration::from_secs(1));
    result
}
