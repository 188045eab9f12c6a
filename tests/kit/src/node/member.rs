//! More nodes for the cluster, each with a kubelet and a containerd of its own.
//!
//! A test starts them from inside the first node, so they share its sealed network, and end with it at the latest.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::Result;
use nix::unistd::Pid;
use serde_json::json;

use super::place::Place;
use super::{CA, FOLDER, Node, files, incidents};
use crate::{api, command, must, run, until_true};

/// Links in the first node's folder: to the program that runs nodes, and to that folder as the machine has it.
pub(super) const RUNNER: &str = "runner";
pub(super) const MACHINES_PATH: &str = "on-machine";

/// Dropping it takes it out of the cluster. Its logs stay in the first node's folder.
pub struct Member {
    pub name: String,
    pub address: String,
    folder: PathBuf,
    /// Absent while its power is off.
    node: Option<Node>,
}

/// For its warden: gives the new node its cable to the first node's bridge.
pub(super) fn plug_in(place: Place, init: Pid) -> Result<()> {
    let Place(number) = place;
    // The last boot's cable can outlive its node for a moment.
    let cable = format!("v{init}");
    for line in [
        format!(
            "ip link add {cable} type veth peer name n0 address 02:00:00:00:00:{number:02x} netns {init}"
        ),
        format!("ip link set {cable} master n0 up"),
        format!(
            "ip route replace {} via {}",
            place.pod_network(),
            place.address()
        ),
    ] {
        run(&mut command(&line, &[]))?;
    }
    Ok(())
}

impl Member {
    /// A new machine, with containerd running, NRI off, and the tests' images but not Bookend's. It has not joined yet.
    pub fn boot() -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(2);
        let place = Place(NEXT.fetch_add(1, Ordering::Relaxed));
        let first = fs::read_link(Path::new(FOLDER).join(MACHINES_PATH)).unwrap();
        let folder = first.join(place.name());
        fs::create_dir_all(folder.join("images")).unwrap();
        place.record(&folder).unwrap();
        run(&mut command(
            "cp -a",
            &[&first.join("bin"), &first.join("cni"), &folder],
        ))
        .unwrap();
        for archive in ["busybox.tar", "sidecar.tar"] {
            let path = Path::new("images").join(archive);
            symlink(first.join(&path), folder.join(&path)).unwrap();
        }
        let subject = format!("/O=system:nodes/CN=system:node:{}", place.name());
        for (file, content) in [
            ("containerd.toml", files::containerd_config(false)),
            (files::GIVEN_CA, fs::read_to_string(CA).unwrap()),
            (
                files::GIVEN_KEY,
                files::issue_certificate(&subject).unwrap(),
            ),
            ("kubelet.hold", String::new()),
        ] {
            fs::write(folder.join(file), content).unwrap();
        }
        let mut member = Self {
            name: place.name(),
            address: place.address(),
            folder,
            node: None,
        };
        member.power_on();
        member
    }

    /// Starts its kubelet with these flags, and waits until the node is Ready.
    pub fn join(&self, flags: &str) {
        fs::write(self.folder.join("kubelet.args"), flags).unwrap();
        fs::remove_file(self.folder.join("kubelet.hold")).unwrap();
        until_true(&format!("{} to be Ready", self.name), || self.is_ready());
    }

    pub fn is_ready(&self) -> bool {
        let node = api::get(&format!("/api/v1/nodes/{}", self.name)).unwrap_or_default();
        let mut conditions = node["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten();
        conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
    }

    /// Stands in for a pull that has ended. `archive` is in the first node's `images`, or is a whole path.
    pub fn import(&self, archive: &str) {
        let first = self.folder.parent().unwrap();
        let path = first.join("images").join(archive);
        self.shell(&format!("ctr -n k8s.io images import {}", path.display()));
    }

    /// Runs a script on the node, as root.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let node = self.node.as_ref().expect("its power is off");
        run(node.command(Path::new("sh")).args(["-ec", script])).unwrap()
    }

    /// Every process ends at once, and `/run` is lost. The disk stays.
    pub fn power_off(&mut self) {
        self.node = None;
    }

    pub fn power_on(&mut self) {
        let _ = fs::remove_file(self.folder.join("ready"));
        let runner = fs::read_link(Path::new(FOLDER).join(RUNNER)).unwrap();
        let node = Node::launch(&runner, self.folder.clone()).and_then(Node::booted);
        self.node = Some(node.unwrap());
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.power_off();
        let _ = fs::remove_dir_all(self.folder.join("data"));
        must(&format!(
            "kubectl delete node {} --ignore-not-found",
            self.name
        ));
        // The controllers would take a minute over this.
        for pod in api::items(&format!(
            "/api/v1/pods?fieldSelector=spec.nodeName={}",
            self.name
        )) {
            let at_once = json!({"gracePeriodSeconds": 0});
            api::call("DELETE", &api::Pod::of(&pod).path(), Some(&at_once));
        }
        if !std::thread::panicking() {
            incidents::check(&self.folder).unwrap();
        }
    }
}
