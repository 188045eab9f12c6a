//! A node like AKS's and EKS's: a Debian guest under QEMU, with systemd, cgroup v2 and a security module.
//!
//! It runs inside the sealed node, and takes the place of that node's kubelet and containerd. The control plane, Vault
//! and the stand-ins stay outside the guest.

pub mod disk;

use std::fs::{self, File};
use std::process::{Command, Stdio};

use anyhow::Result;
use serde_json::{Value, json};

use crate::node::incidents::Disturbance;
use crate::node::{self, FOLDER, Service};
use crate::pod::with;
use crate::{api, command, daemon, image, must, run, tools, until_true};

pub const ADDRESS: &str = "192.0.2.10";
/// The variables by which `cargo xtask vm-test` tells the tests `kvm` or `tcg`, and `apparmor` or `selinux`.
pub const ACCELERATOR: &str = "BOOKEND_GUEST_ACCELERATOR";
pub const SECURITY_MODULE: &str = "BOOKEND_GUEST_SECURITY";

const KUBELET_UNIT: &str = "[Unit]
Wants=containerd.service
After=containerd.service
[Service]
ExecStart=/usr/bin/kubelet --config=/var/lib/kubelet/config.json --kubeconfig=/var/lib/kubelet/kubeconfig --node-ip=192.0.2.10
Restart=always
[Install]
WantedBy=multi-user.target
";

/// Debian packages `runsc` without its shim. runc's shim sees an exit only if each container has a sandbox of its own,
/// so this hides from `runsc` that containers share a pod.
const RUNSC: &str = r#"#!/bin/sh
for word; do
    [ "$last" = --bundle ] && sed -i 's/io.kubernetes.cri.container-type/hidden/' "$word/config.json"
    last=$word
done
# After an exit containerd kills what is left, and runsc takes a sandbox that has gone for an error.
case "$*" in *" kill --all "*) /usr/bin/runsc "$@"; exit 0 ;; esac
exec /usr/bin/runsc --network=host --ignore-cgroups "$@"
"#;

/// Call this before a pod runs under `runsc`.
///
/// A runtime's scope is what makes systemd keep the `cpuset` controller on for a pod's slice and its siblings, and `RUNSC`
/// makes none. Once systemd has turned it off, kubelet takes those pods' cgroups for gone, and kills them all.
pub fn keep_pods_controllers_on() {
    sh("systemctl is-active keep-controllers || \
        systemd-run --unit=keep-controllers --slice=kubepods-besteffort.slice --property=Delegate=yes sleep infinity");
}

pub fn has_selinux() -> bool {
    std::env::var(SECURITY_MODULE).unwrap() == "selinux"
}

/// In the shape of AKS's on Ubuntu 22.04, where NRI is off.
pub fn containerd_config() -> String {
    format!(
        r#"version = 2
oom_score = -999
[timeouts]
  # Under emulation, one call of runsc can take longer than the usual 2 s.
  "io.containerd.timeout.task.state" = "30s"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{}"
  enable_selinux = {}
  [plugins."io.containerd.grpc.v1.cri".containerd]
    default_runtime_name = "runc"
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
      runtime_type = "io.containerd.runc.v2"
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
      SystemdCgroup = true
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.old]
      runtime_type = "io.containerd.runc.v2"
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.old.options]
      BinaryName = "/usr/local/old/runc"
      SystemdCgroup = true
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runsc]
      runtime_type = "io.containerd.runc.v2"
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runsc.options]
      BinaryName = "/usr/local/bin/runsc"
      SystemdCgroup = true
[plugins."io.containerd.nri.v1.nri"]
  disable = true
"#,
        image::BUSYBOX,
        has_selinux()
    )
}

fn ssh(script: &str) -> Command {
    let options = "-o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=error \
                   -o ConnectTimeout=20 -o ServerAliveInterval=30 -F /dev/null";
    command(
        &format!("ssh root@{ADDRESS} {options} -i"),
        &[&tools::cache().join("guest/key"), &script],
    )
}

/// Runs a script in the guest, as root.
pub fn try_sh(script: &str) -> Result<String> {
    run(&mut ssh(script))
}

#[track_caller]
pub fn sh(script: &str) -> String {
    try_sh(script).unwrap().trim().into()
}

fn pipe(file: &str, script: &str) {
    let status = ssh(script)
        .stdin(File::open(file).unwrap())
        .stdout(Stdio::null())
        .status()
        .unwrap();
    assert!(status.success(), "cannot send {file} to `{script}`");
}

fn copy(file: &str, to: &str) {
    pipe(file, &format!("install -D /dev/stdin {to}"));
}

fn write(to: &str, text: &str) {
    let file = format!("{FOLDER}/for-guest");
    fs::write(&file, text).unwrap();
    pipe(&file, &format!("install -D -m 644 /dev/stdin {to}"));
}

/// Boots the guest, and waits until it is a node that takes pods. It ends with the sealed node.
pub fn start() {
    Service("kubelet").stop();
    Service("containerd").stop();
    must(&format!("kubectl delete node {}", node::NAME));
    must("ip tuntap add guest0 mode tap");
    must("ip link set guest0 master n0 up");
    must(&format!("ip route add 198.51.100.0/24 via {ADDRESS}"));
    boot();
    until_true("the guest to boot", || try_sh("true").is_ok());
    provision();
    follow_logs();
    until_true("the guest to take pods", is_schedulable);
}

/// Sends the guest's logs to where the sealed node's are, which are searched for incidents when it ends.
fn follow_logs() {
    fs::create_dir_all("/var/log/bookend").unwrap();
    let journal = "journalctl -f -b -n all -o cat";
    for (script, file) in [
        (
            format!("{journal} -u containerd"),
            format!("{FOLDER}/containerd.log"),
        ),
        (
            format!("{journal} -u kubelet"),
            format!("{FOLDER}/kubelet.log"),
        ),
        (format!("tail -F -n +1 {}", daemon::LOG), daemon::LOG.into()),
    ] {
        let log = File::options().create(true).append(true).open(file);
        let mut follow = ssh(&script);
        follow.stdin(Stdio::null()).stderr(Stdio::null());
        follow.stdout(log.unwrap());
        std::thread::spawn(move || follow.status());
    }
}

fn boot() {
    let accelerator = std::env::var(ACCELERATOR).unwrap();
    // Wide vector instructions are slow to emulate.
    let processor = if accelerator == "kvm" {
        "host"
    } else {
        "Westmere"
    };
    let security = std::env::var(SECURITY_MODULE).unwrap();
    let line = format!(
        "qemu-system-x86_64 -nodefaults -display none -accel {accelerator} -cpu {processor} -smp 2 -m 4G \
         -kernel vmlinuz -initrd initrd.img -drive file=disk,format=raw,if=virtio,snapshot=on \
         -nic tap,ifname=guest0,script=no,downscript=no,model=virtio-net-pci -device virtio-rng-pci \
         -serial file:{FOLDER}/guest.log -append"
    );
    // With two emulated processors, a kernel that patches its own code while it boots can meet a stale breakpoint, and
    // panic. It then boots again.
    let kernel = format!(
        "root=/dev/vda rw console=ttyS0 net.ifnames=0 mitigations=off panic=1 security={security}"
    );
    let mut qemu = command(&line, &[&kernel]);
    qemu.current_dir(tools::cache().join("guest"))
        .env("TMPDIR", format!("{FOLDER}/data"));
    qemu.stdin(Stdio::null());
    std::thread::spawn(move || qemu.status());
}

fn provision() {
    for program in ["containerd", "containerd-shim-runc-v2", "ctr", "kubelet"] {
        copy(
            &format!("/usr/local/bin/{program}"),
            &format!("/usr/bin/{program}"),
        );
    }
    sh("install -D $(command -v runc) /usr/local/old/runc");
    copy("/usr/local/bin/runc", "$(command -v runc)");
    copy("/usr/local/bin/etcd", "/usr/local/bin/etcd");
    for plugin in ["bridge", "host-local", "loopback"] {
        copy(
            &format!("{FOLDER}/cni/{plugin}"),
            &format!("/opt/cni/bin/{plugin}"),
        );
    }
    let certificate = "/var/lib/kubelet/pki/kubelet-client-current.pem";
    for file in [
        node::KUBECONFIG,
        node::CA,
        certificate,
        "/etc/cni/net.d/10-pods.conflist",
    ] {
        write(file, &fs::read_to_string(file).unwrap());
    }
    let kubelet: Value =
        serde_json::from_slice(&fs::read(format!("{FOLDER}/kubelet.json")).unwrap()).unwrap();
    let kubelet = with(
        kubelet,
        json!({"cgroupDriver": "systemd", "oomScoreAdj": -999, "staticPodPath": ""}),
    );
    write("/var/lib/kubelet/config.json", &kubelet.to_string());
    write("/etc/containerd/config.toml", &containerd_config());
    write("/etc/systemd/system/kubelet.service", KUBELET_UNIT);
    write("/usr/local/bin/runsc", RUNSC);
    sh("chmod +x /usr/local/bin/runsc");
    if has_selinux() {
        sh("restorecon -RF /etc /opt /usr/bin /usr/sbin /var/lib");
        sh("chcon --reference=$(command -v runc) /usr/local/old/runc");
        sh("chcon -t container_file_t /usr/local/bin/etcd");
        sh("sed -i s/^SELINUX=.*/SELINUX=enforcing/ /etc/selinux/config && setenforce 1");
    }
    sh("systemctl enable --now containerd");
    for archive in fs::read_dir(format!("{FOLDER}/images")).unwrap() {
        pipe(
            &archive.unwrap().path().to_string_lossy(),
            "ctr -n k8s.io images import -",
        );
    }
    sh("systemctl enable --now kubelet");
}

fn node_object() -> Value {
    api::get(&format!("/api/v1/nodes/{}", node::NAME)).unwrap_or_default()
}

fn is_schedulable() -> bool {
    let node = node_object();
    !node.is_null() && node["spec"]["taints"].is_null()
}

/// Runs `meanwhile` while kubelet is down, and waits until it is back after the reboot.
pub fn reboot(meanwhile: impl FnOnce()) {
    let boot_id = || node_object()["status"]["nodeInfo"]["bootID"].clone();
    let before = boot_id();
    let _disturbance = Disturbance::loses_nri();
    sh("systemctl stop kubelet");
    meanwhile();
    // The connection may drop before the command returns.
    let _ = try_sh("systemctl reboot");
    until_true("the guest to reboot", || {
        boot_id() != before && is_schedulable()
    });
    follow_logs();
}
