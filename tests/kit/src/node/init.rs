//! The node's first process: it cuts the node off from the machine, and keeps its programs running.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::Result;
use nix::mount::{MntFlags, umount2};
use nix::sys::wait::{WaitPidFlag, waitpid};

use super::place::Place;
use super::{
    ADDRESS, API_SERVICE_ADDRESS, CA, FOLDER, KUBECONFIG, METADATA_ADDRESS, NAME, SERVICE_ADDRESS,
    cgroups, files, incidents,
};
use crate::{api, command, pause, run as run_to_end};

pub fn environment() -> [(&'static str, String); 3] {
    let path = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin".into();
    [
        ("PATH", path),
        ("KUBECONFIG", format!("{FOLDER}/admin.conf")),
        ("HOME", format!("{FOLDER}/data")),
    ]
}

/// The programs in the order in which they start, each once the one before works.
fn services(place: Place) -> Vec<(&'static str, String)> {
    let controller = "--kubeconfig=admin.conf --leader-elect=false --kube-api-qps=200 --kube-api-burst=400 --secure-port=0";
    let api_server = format!(
        "--etcd-servers=http://127.0.0.1:2379 --advertise-address={ADDRESS} --tls-cert-file=server.pem \
         --tls-private-key-file=server.pem --client-ca-file={CA} --token-auth-file=tokens.csv \
         --service-cluster-ip-range=203.0.113.0/24 --service-account-issuer=https://{ADDRESS}:6443 \
         --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
         --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --allow-privileged \
         --kubelet-preferred-address-types=InternalIP --audit-policy-file=audit.json --audit-log-path=audit.log \
         --audit-log-maxsize=4096"
    );
    let address = place.address();
    let mut services = vec![
        ("etcd", "--data-dir=data/etcd --unsafe-no-fsync".into()),
        ("containerd", String::new()),
        ("kubectl", "proxy --disable-filter".into()),
        ("kube-apiserver", api_server),
        (
            "kube-controller-manager",
            format!(
                "{controller} --service-account-private-key-file=accounts.key --root-ca-file={CA}"
            ),
        ),
        ("kube-scheduler", controller.into()),
        (
            "kubelet",
            format!("--config=kubelet.json --kubeconfig={KUBECONFIG} --node-ip={address}"),
        ),
    ];
    services.retain(|(name, _)| place.is_first() || !is_control_plane(name));
    services
}

fn is_control_plane(service: &str) -> bool {
    !["containerd", "kubelet"].contains(&service)
}

fn is_held(service: &str) -> bool {
    Path::new(&format!("{service}.hold")).exists()
}

pub fn works(service: &str) -> bool {
    match service {
        "containerd" => {
            std::os::unix::net::UnixStream::connect("/run/containerd/containerd.sock").is_ok()
        }
        "kube-apiserver" => api::call("GET", "/readyz", None).0 == 200,
        _ => true,
    }
}

fn sh(line: &str) -> Result<()> {
    run_to_end(&mut command(line, &[])).map(drop)
}

fn isolate(folder: &Path, place: Place) -> Result<()> {
    cgroups::enter()?;
    nix::unistd::sethostname(place.name())?;
    if !place.is_first() {
        // It has begun with a copy of the first node's mounts.
        for path in [
            "/run",
            "/etc",
            "/opt",
            "/var/lib",
            "/var/log",
            "/usr/local/bin",
        ] {
            umount2(path, MntFlags::MNT_DETACH)?;
        }
    }
    sh("mount -t tmpfs -o mode=755 tmpfs /run")?;
    fs::create_dir(FOLDER)?;
    run_to_end(&mut command("mount --bind", &[&folder, &FOLDER]))?;
    std::env::set_current_dir(FOLDER)?;
    // What the node writes in these lands in a layer of its own.
    for (index, path) in ["/etc", "/opt", "/var/lib"].iter().enumerate() {
        ["upper", "work"]
            .iter()
            .try_for_each(|part| fs::create_dir_all(format!("data/{part}{index}")))?;
        sh(&format!(
            "mount -t overlay -o lowerdir={path},upperdir=data/upper{index},workdir=data/work{index} overlay {path}"
        ))?;
    }
    // These start empty, whatever the machine has there.
    let own = "/var/lib/containerd /var/lib/kubelet /var/lib/cni /var/lib/bookend /etc/containerd /etc/kubernetes /etc/cni /etc/nri /opt/nri";
    let own = own.split(' ').map(|path| (format!("data{path}"), path));
    for (source, path) in own.chain([("log".into(), "/var/log"), ("bin".into(), "/usr/local/bin")])
    {
        [&source, path].iter().try_for_each(fs::create_dir_all)?;
        sh(&format!("mount --bind {source} {path}"))?;
    }
    // A user namespace may mount /proc only where there is one with nothing mounted over it.
    ["mkdir /run/proc", "mount -t proc proc /run/proc"]
        .into_iter()
        .try_for_each(sh)?;
    // Kubelet would write these machine-wide settings, so it is shown files that agree with it already.
    let settings = "vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
                    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000";
    for (index, (name, value)) in settings
        .split_whitespace()
        .filter_map(|setting| setting.split_once('='))
        .enumerate()
    {
        fs::write(format!("data/setting{index}"), format!("{value}\n"))?;
        sh(&format!(
            "mount --bind data/setting{index} /proc/sys/{name}"
        ))?;
    }
    sh("mount --make-rshared /")
}

fn connect(place: Place) -> Result<()> {
    sh("ip link set lo up")?;
    sh(&format!(
        "iptables -t nat -A OUTPUT -p tcp -d {API_SERVICE_ADDRESS} --dport 443 -j DNAT --to {ADDRESS}:6443"
    ))?;
    if place.is_first() {
        return make_network();
    }
    // The warden plugs it in.
    while sh("ip link set n0 up").is_err() {
        pause(0.1);
    }
    sh(&format!("ip addr add {}/24 dev n0", place.address()))?;
    sh(&format!("ip route add 203.0.113.0/24 via {ADDRESS}"))
}

fn make_network() -> Result<()> {
    // With no address of its own, a bridge would change it whenever a node joins.
    sh("ip link add n0 address 02:00:00:00:00:01 type bridge")?;
    sh("ip link set n0 up")?;
    let addresses = [
        ADDRESS,
        METADATA_ADDRESS.trim_end_matches(":80"),
        SERVICE_ADDRESS,
    ];
    addresses
        .iter()
        .try_for_each(|address| sh(&format!("ip addr add {address}/24 dev n0")))
}

pub fn run(folder: &Path) -> Result<()> {
    let place = Place::of(folder);
    let result = isolate(folder, place)
        .and_then(|()| connect(place))
        .and_then(|()| files::write_all(place))
        .and_then(|()| supervise(place));
    fs::write(folder.join("failed"), "")?;
    result
}

fn spawn(name: &str, arguments: &str) -> Result<i32> {
    let log = File::options()
        .create(true)
        .append(true)
        .open(format!("{name}.log"))?;
    let more = fs::read_to_string(format!("{name}.args")).unwrap_or_default();
    let mut program = command(&format!("/usr/local/bin/{name} {arguments} {more}"), &[]);
    // The control plane is not under test. With more memory, it takes less of the processors.
    let pid = program
        .process_group(0)
        .env_clear()
        .envs(environment())
        .envs(is_control_plane(name).then_some(("GOGC", "400")))
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()?
        .id();
    fs::write(format!("{name}.pid"), pid.to_string())?;
    Ok(pid.try_into()?)
}

fn is_first_node_usable() -> bool {
    let node = api::get(&format!("/api/v1/nodes/{NAME}"));
    node.is_some_and(|node| node["spec"]["taints"].is_null())
        && api::get("/api/v1/namespaces/default/serviceaccounts/default").is_some()
}

fn supervise(place: Place) -> Result<()> {
    let mut running = HashMap::new();
    for (name, arguments) in services(place) {
        if is_held(name) {
            continue;
        }
        running.insert(spawn(name, &arguments)?, name);
        while !works(name) {
            pause(0.1);
        }
        for image in fs::read_dir("images")?
            .flatten()
            .filter(|_| name == "containerd")
        {
            run_to_end(&mut command(
                "/usr/local/bin/ctr -n k8s.io images import",
                &[&image.path()],
            ))?;
        }
    }
    while place.is_first() && !is_first_node_usable() {
        pause(0.1);
    }
    fs::write("ready", "")?;
    loop {
        while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG))
            && let Some(pid) = status.pid()
        {
            let Some(name) = running.remove(&pid.as_raw()) else {
                continue;
            };
            if name == "containerd" {
                incidents::record_containerds_end(status);
            }
            fs::remove_file(format!("{name}.pid"))?;
        }
        for (name, arguments) in services(place) {
            if !running.values().any(|known| *known == name) && !is_held(name) {
                running.insert(spawn(name, &arguments)?, name);
            }
        }
        pause(0.1);
    }
}
