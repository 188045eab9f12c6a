//! `bookend doctor`: whether this node is fit to run Bookend. It changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use tokio::sync::watch;

use crate::clients::cluster::{Cluster, audience_rule};
use crate::clients::cri::sizes::Sizes;
use crate::clients::cri::{self, Cri, State};
use crate::clients::daemon;
use crate::clients::nri::NRI_REMEDY;
use crate::host::gate_folder::GateFolder;
use crate::host::{config_file, store};
use crate::model::checkup;
use crate::model::config::{self, Config, ExitCode};
use crate::model::pod::{Pod, ServiceAccount};
use crate::model::status::{GateState, STATUS_SOCKET};
use crate::providers::wall::root::Launch;
use crate::providers::{self, Services};
use crate::sidecars::keep_alive;
use crate::sidecars::process::Process;

/// The gate's guarantee rests on how NRI treats a validator that it has just dropped. These are the newest releases of
/// containerd, in each line with validators, on which that has been tested.
const TESTED: [[u32; 3]; 2] = [[2, 2, 7], [2, 3, 4]];

/// The node, as the command line describes it.
pub(crate) struct Node<'a> {
    pub name: &'a str,
    pub cluster: Arc<Cluster>,
    pub config_file: Option<&'a Path>,
    pub nri_socket: &'a Path,
    pub cri_socket: &'a Path,
    pub state_dir: &'a Path,
}

/// Gives `report` each check's name and result as soon as it is known.
pub(crate) async fn examine(
    node: &Node<'_>,
    mut report: impl FnMut(&str, Result<String>),
) -> Result<()> {
    let mode = config::load(node.config_file)
        .map(|config| format!("mode {:?}", config.mode).to_lowercase());
    report("configuration", mode);
    let in_force = config_file::load_or_last_good(node.config_file, &GateFolder::on_node());
    let config = Arc::new(in_force.unwrap_or_default());
    let cluster = &node.cluster;
    let cri = Cri::new(node.cri_socket)?;
    report("NRI", nri(node).await);
    report("CRI", runtime(node.cri_socket, &cri).await);
    report("next registration", next_registration(&cri).await);
    match cluster.list().await {
        Ok((pods, _)) => {
            report("credentials", node_address(node).await);
            for (name, users) in audiences(cluster, &config, &pods).await {
                report(
                    &format!("audience {name}"),
                    audience(cluster, &name, &users).await,
                );
            }
            if !providers::configured_audiences(&config).is_empty() {
                report("ServiceAccounts", accounts(cluster, &pods).await);
            }
        }
        Err(error) => {
            let advice = "cannot list this node's pods; check --kubeconfig, --node-name and the way to the API server";
            report("credentials", Err(error.context(advice)));
        }
    }
    report("tmpfs", tmpfs(node.state_dir));
    report("tracing", tracing(&config, &cri).await);
    if config.sidecars.enabled && config.sidecars.keep_alive {
        report("keepAlive", can_keep_alive(&cri).await);
    }
    let configs = watch::channel(config.clone()).1;
    let services = Services::new(cluster.clone(), cri, configs, Launch::Process);
    for provider in providers::listed(&config) {
        if let Some(check) = provider.check(&services) {
            report(check.title, check.result.await);
        }
    }
    if let Ok(status) = daemon::status(&node.state_dir.join(STATUS_SOCKET)).await
        && let Some(worker) = status.worker
    {
        report(
            "worker",
            worker
                .problem()
                .map_or(Ok(worker.to_string()), |why| Err(anyhow!("{why}"))),
        );
    }
    report("gate", gate());
    if GateFolder::on_node().user_datas_mark().exists() {
        let found = "it has installed the gate, with a policy";
        report(checkup::USER_DATA, Ok(found.into()));
    }
    if let Some(failure) = GateFolder::on_node().setup_failure() {
        report("node-setup", Err(anyhow::Error::msg(failure.reason)));
    }
    Ok(())
}

async fn node_address(node: &Node<'_>) -> Result<String> {
    let name = node.name;
    let address = node.cluster.node_address().await;
    let address = address.with_context(|| format!("is this the node {name}? Set --node-name"))?;
    Ok(format!("this is {name}, at {address}"))
}

async fn nri(node: &Node<'_>) -> Result<String> {
    // The daemon knows best, and asking it spares containerd a connection.
    if let Ok(status) = daemon::status(&node.state_dir.join(STATUS_SOCKET)).await {
        ensure!(status.nri.ok, "{}", status.nri.detail);
        return Ok(format!("the daemon is {}", status.nri.detail));
    }
    let path = node.nri_socket;
    std::os::unix::net::UnixStream::connect(path)
        .with_context(|| format!("cannot connect to {} ({NRI_REMEDY})", path.display()))?;
    Ok(format!("{} answers; no daemon is running", path.display()))
}

async fn runtime(socket: &Path, cri: &Cri) -> Result<String> {
    cri::check_socket(socket)?;
    let (name, version) = cri
        .version()
        .await
        .context("is containerd running, and is this root?")?;
    ensure!(
        name == "containerd",
        "the runtime is {name}, and Bookend supports only containerd"
    );
    let too_old = matches!(
        cri::version_numbers(&version)[..],
        [0, ..] | [1, 0..7, ..] | [1, 7, 0..16]
    );
    ensure!(
        !too_old,
        "containerd {version} has no NRI, or one that can deadlock; upgrade to 1.7.16 or later"
    );
    Ok(format!("{name} {version}"))
}

/// A patch release can bring another NRI. A version that cannot be read counts as newer.
fn is_newer_than_tested(version: &str) -> bool {
    let [major, minor, patch] = cri::version_numbers(version)[..] else {
        return true;
    };
    let tested = TESTED
        .iter()
        .find(|line| [major, minor] <= [line[0], line[1]]);
    tested.is_none_or(|newest| [major, minor, patch] > *newest)
}

/// What is not known to work. It fails no check.
pub(crate) async fn warning(node: &Node<'_>) -> Option<String> {
    let (_name, version) = Cri::new(node.cri_socket).ok()?.version().await.ok()?;
    let tested = TESTED.map(|[major, minor, patch]| format!("{major}.{minor}.{patch}"));
    is_newer_than_tested(&version).then(|| {
        format!(
            "containerd {version} is newer than the tested {}, so the gate's guarantee is not known to hold",
            tested.join(" and ")
        )
    })
}

async fn next_registration(cri: &Cri) -> Result<String> {
    let measured = cri.forecast_registration(&mut Sizes::default()).await;
    let (state, forecast) = measured.context("cannot measure the node's pods")?;
    if let Some(problem) = forecast.problem(&state) {
        bail!(problem);
    }
    Ok(format!(
        "NRI can send the node's {} KiB",
        state.bytes() >> 10
    ))
}

/// ServiceAccounts, by namespace and name.
type Users<'a> = BTreeSet<(&'a str, &'a str)>;

/// The configured audiences and those that this node's pods need, each with the accounts that need it.
async fn audiences<'a>(
    cluster: &Cluster,
    config: &Config,
    pods: &'a [Pod],
) -> BTreeMap<String, Users<'a>> {
    let configured = providers::configured_audiences(config).into_iter();
    let mut found: BTreeMap<_, _> = configured.map(|name| (name, Users::new())).collect();
    for pod in pods.iter().filter(|pod| has_account(pod)) {
        let account = if providers::any_needs_account(pod, config) {
            // Whether accounts can be read is a check of its own.
            cluster.service_account(pod).await.unwrap_or_default()
        } else {
            ServiceAccount::default()
        };
        for provider in providers::listed(config) {
            let plan = provider.plan_for(pod, &account);
            let Some(grant) = plan.grant() else { continue };
            let of_file = grant.token.as_ref().map(|token| token.audience.clone());
            let needed = of_file
                .into_iter()
                .chain(provider.describe(grant).login_audiences);
            for name in needed.filter(|name| !name.is_empty()) {
                found
                    .entry(name)
                    .or_default()
                    .insert((&pod.metadata.namespace, pod.account_name()));
            }
        }
    }
    found
}

async fn audience(cluster: &Cluster, name: &str, users: &Users<'_>) -> Result<String> {
    if cluster.may_request(name, "", "").await? {
        return Ok("nodes may ask for it".into());
    }
    let version: Value = cluster.get(&["version"]).await?;
    let minor = version["minor"]
        .as_str()
        .and_then(|minor| minor.trim_end_matches('+').parse::<u32>().ok());
    if minor.is_some_and(|minor| minor < 33) {
        return Ok("Kubernetes before 1.33 needs no rule".into());
    }
    let has_rule = cluster.has_audience_rule(name).await?;
    ensure!(has_rule || !users.is_empty(), audience_rule(name));
    for (namespace, account) in users {
        if !cluster.may_request(name, namespace, account).await? {
            ensure!(
                has_rule,
                "{namespace}/{account} needs it, and {}",
                audience_rule(name)
            );
            bail!(
                "{namespace}/{account} needs it, and the rule names other accounts (add it to rbac.serviceAccountNames)"
            );
        }
    }
    Ok("nodes may ask for it for some accounts, and this node needs it for no other".into())
}

fn has_account(pod: &Pod) -> bool {
    !pod.spec.service_account_name.is_empty() && !pod.has_ended()
}

async fn accounts(cluster: &Cluster, pods: &[Pod]) -> Result<String> {
    let Some(pod) = pods.iter().find(|pod| has_account(pod)) else {
        return Ok("not checked: no pod on this node has one".into());
    };
    cluster.service_account(pod).await.map(|account| {
        format!(
            "read {}/{}",
            account.metadata.namespace, account.metadata.name
        )
    })
}

fn tmpfs(folder: &Path) -> Result<String> {
    let nearest = folder
        .ancestors()
        .find(|path| path.exists())
        .unwrap_or(folder);
    ensure!(
        store::is_tmpfs(nearest),
        "{} is not on tmpfs, so tokens would reach the disk; set --state-dir to a folder in /run",
        folder.display()
    );
    let stats = nix::sys::statvfs::statvfs(nearest)?;
    let free = (stats.blocks_available() * stats.fragment_size()) >> 20;
    ensure!(
        free >= 2,
        "{} is full, so new pods would be refused; free some space",
        nearest.display()
    );
    Ok(format!("{} has {free} MiB free", folder.display()))
}

/// Opening a process's memory needs the same rights as tracing it, and disturbs nothing.
async fn tracing(config: &Config, cri: &Cri) -> Result<String> {
    const REMEDY: &str = "without it, only sidecars that are known to exit 0 or are marked exit-code: keep are stopped";
    if !config.sidecars.enabled || config.sidecars.exit_code == ExitCode::Keep {
        return Ok("not needed".into());
    }
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    ensure!(
        scope.trim() != "3",
        "kernel.yama.ptrace_scope is 3, and has to be lower from boot; {REMEDY}"
    );
    for uid in cri
        .running(None)
        .await
        .context("cannot list containers")?
        .keys()
    {
        for run in cri
            .observe(uid)
            .await?
            .runs
            .values()
            .filter(|run| matches!(run.state, State::Running { .. }))
        {
            let Some(details) = cri
                .details(&run.id)
                .await?
                .filter(|details| details.is_runc() && !shares_our_cgroup(details.pid))
            else {
                continue;
            };
            let opened =
                Process::of_container(details.pid, &run.id).and_then(|process| process.open("mem"));
            opened.with_context(|| {
                format!("it needs hostPID, SYS_PTRACE, DAC_OVERRIDE and an AppArmor profile that allows it; {REMEDY}")
            })?;
            return Ok("a container's process is within reach".into());
        }
    }
    Ok("not checked: no other container is running".into())
}

async fn can_keep_alive(cri: &Cri) -> Result<String> {
    let (_name, version) = cri.version().await?;
    if let Some(why) = keep_alive::why_too_old(&version) {
        bail!("{why}; pods start as they would without sidecars.keepAlive");
    }
    Ok(format!("containerd {version} lets sidecars have the init"))
}

/// Under cgroup v2, Bookend's own container sees its cgroup as `/`, so nothing shows which container it is.
fn shares_our_cgroup(pid: i32) -> bool {
    let cgroup = |process: &str| std::fs::read(format!("/proc/{process}/cgroup")).ok();
    cgroup(&pid.to_string()).is_some_and(|theirs| Some(theirs) == cgroup("self"))
}

fn gate() -> Result<String> {
    let files = GateFolder::on_node();
    if let Some(why) = files.aside() {
        bail!("it stands aside: {why}");
    }
    Ok(match files.state() {
        GateState::Running if files.is_supervised() => "running, with a supervisor".into(),
        GateState::Running => "running, with no supervisor until containerd next starts".into(),
        GateState::Off if files.daemon_sets_mark().exists() => {
            bail!("it is switched off on every node; delete the DaemonSet bookend-all-gates-off from kube-system")
        }
        GateState::Off => {
            bail!("it is switched off; remove {} from the node", files.off_switch().display())
        }
        GateState::Absent => {
            "not installed, so pods start bare while the daemon is down; `bookend node-setup --gate` installs it".into()
        }
        GateState::Dead => {
            bail!("it is installed but not running; `bookend node-setup --gate` restarts containerd to bring it back")
        }
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_later_patch_or_line_is_newer_than_tested() {
        for (version, is_newer) in [
            ("1.7.34", false),
            ("v2.1.20", false),
            ("v2.2.7", false),
            ("v2.2.8", true),
            ("2.3.4+unknown", false),
            ("2.3.5", true),
            ("2.4.0-beta", true),
            ("main", true),
        ] {
            assert_eq!(super::is_newer_than_tested(version), is_newer, "{version}");
        }
    }
}
