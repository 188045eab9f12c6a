//! The flags of the commands that run on a node, and the commands that Bookend starts for itself there.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};

use super::{helper, run, setup, worker};
use crate::clients::cluster::{Cluster, Location};
use crate::model::text;
use crate::providers::{vault, wall};
use crate::tools::{rollout, self_test};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Run the daemon on this node
    Run(Box<run::Arguments>),
    /// Turn NRI on in containerd, and install the gate
    NodeSetup(Box<setup::Arguments>),
    /// Sleep for the sum of these times. The chart's hooks need that, and the image has no other program
    #[command(hide = true)]
    Sleep {
        #[arg(value_parser = text::duration)]
        times: Vec<Duration>,
        /// End when this DaemonSet is Ready on every node, and fail if it is not by then. An older image ignores the variable
        #[arg(long, env = "BOOKEND_UNTIL_READY")]
        until_ready: Option<String>,
    },
    #[command(name = self_test::POD_SUBCOMMAND, hide = true, subcommand)]
    SelfTestPod(self_test::parts::Part),
    #[command(name = vault::renderer::SUBCOMMAND, hide = true)]
    Render,
    #[command(name = wall::root::SUBCOMMAND, hide = true)]
    Worker,
    #[command(flatten)]
    Helper(helper::Command),
}

impl Command {
    pub(super) fn run(self) -> Result<bool> {
        match self {
            Self::Run(arguments) => run::run(*arguments)?,
            Self::NodeSetup(arguments) => setup::run(*arguments)?,
            Self::Helper(command) => return command.run(),
            Self::Sleep { times, until_ready } => return sleep(times.iter().sum(), until_ready),
            Self::SelfTestPod(part) => part.play()?,
            Self::Worker => worker::run()?,
            Self::Render => std::process::exit(vault::renderer::child()?),
        }
        Ok(true)
    }
}

fn sleep(time: Duration, until_ready: Option<String>) -> Result<bool> {
    let Some(daemon_set) = until_ready else {
        std::thread::sleep(time);
        return Ok(true);
    };
    super::block_on(async { Ok(rollout::wait(&daemon_set, time).await) })
}

/// Those of AKS and Amazon Linux, of kubeadm, and of Bottlerocket.
const USUAL_KUBECONFIGS: [&str; 3] = [
    "/var/lib/kubelet/kubeconfig",
    "/etc/kubernetes/kubelet.conf",
    "/etc/kubernetes/kubelet/kubeconfig",
];

#[derive(Args)]
pub(super) struct Sockets {
    /// containerd's NRI socket
    #[arg(
        long,
        env = "BOOKEND_NRI_SOCKET",
        value_name = "PATH",
        default_value = "/var/run/nri/nri.sock"
    )]
    pub nri_socket: PathBuf,
    /// containerd's CRI socket
    #[arg(long, env = "BOOKEND_CRI_SOCKET", value_name = "PATH", default_value = "/run/containerd/containerd.sock", value_parser = socket_path)]
    pub cri_socket: PathBuf,
}

/// Kubelet and crictl write a socket as a URL.
fn socket_path(text: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(text.strip_prefix("unix://").unwrap_or(text))
}

#[derive(Args)]
pub(super) struct StateDir {
    /// Where tokens and state are kept. It should be on tmpfs, and at the same path on the host
    #[arg(
        long,
        env = "BOOKEND_STATE_DIR",
        value_name = "DIR",
        default_value = "/run/bookend"
    )]
    pub state_dir: PathBuf,
}

#[derive(Args)]
pub(super) struct NodeArguments {
    /// The configuration file, which is reloaded when it changes
    #[arg(long, env = "BOOKEND_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The kubelet's kubeconfig [default: the first that exists of AKS's and EKS's, kubeadm's and Bottlerocket's]
    #[arg(long, env = "BOOKEND_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Without --kubeconfig: paths at which to look for it among the host's files, from inside a container
    #[arg(
        long,
        env = "BOOKEND_HOST_KUBECONFIG",
        value_name = "FILE,...",
        value_delimiter = ','
    )]
    host_kubeconfig: Vec<PathBuf>,
    /// This node's name in the cluster [default: the host's name]
    #[arg(long, env = "BOOKEND_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    /// The token of an account that may read ServiceAccounts, for Kubernetes before 1.34. Used if the file exists
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/var/run/secrets/kubernetes.io/serviceaccount/token"
    )]
    account_token: PathBuf,
    #[command(flatten)]
    pub sockets: Sockets,
    #[command(flatten)]
    pub state: StateDir,
}

impl NodeArguments {
    pub(super) fn node_name(&self) -> Result<String> {
        let host = || {
            Ok(nix::unistd::gethostname()
                .context("cannot tell the host's name; set --node-name")?
                .to_string_lossy()
                .to_lowercase())
        };
        self.node_name.clone().map_or_else(host, Ok)
    }

    fn kubeconfig(&self) -> Location {
        if let Some(path) = &self.kubeconfig {
            return Location::Own(path.clone());
        }
        if !self.host_kubeconfig.is_empty() {
            return Location::Host(self.host_kubeconfig.clone());
        }
        let found = USUAL_KUBECONFIGS
            .into_iter()
            .find(|path| Path::new(path).is_file());
        Location::Own(found.unwrap_or(USUAL_KUBECONFIGS[0]).into())
    }

    pub(super) fn cluster(&self) -> Result<Cluster> {
        let own_token = Some(self.account_token.clone()).filter(|file| file.exists());
        Ok(Cluster::with_location(
            self.kubeconfig(),
            self.node_name()?,
            own_token,
        ))
    }
}
