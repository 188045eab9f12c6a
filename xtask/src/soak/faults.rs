//! What the soak does to the node.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::sys::statvfs::statvfs;
use node_tests::providers;
use serde_json::json;
use testkit::daemon::{self, Daemon, Gate};
use testkit::frozen::Frozen;
use testkit::node::Service;
use testkit::node::incidents::Disturbance;
use testkit::pod::with;
use testkit::secrets::{Refusal, stores};
use testkit::{must, pause, until_true, vault};

/// Longer than NRI's deadline of 2 s.
const OUTAGE_SECONDS: f64 = 3.0;
const LONGEST_WAIT_FOR_HOLD: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Fault {
    DaemonKilled,
    DaemonKilledDuringHold,
    DaemonUpgraded,
    DaemonFrozen,
    GateFrozen,
    GateKilled,
    ContainerdKilled,
    KubeletKilled,
    ControlPlaneKilled,
    VaultSealed,
    VaultKilled,
    CloudsDown,
    RunFull,
}

impl Fault {
    pub(super) const END_THE_DAEMON: [Self; 3] = [
        Self::DaemonKilled,
        Self::DaemonKilledDuringHold,
        Self::DaemonUpgraded,
    ];
    pub(super) const SPARE_THE_DAEMON: [Self; 10] = [
        Self::DaemonFrozen,
        Self::GateFrozen,
        Self::GateKilled,
        Self::ContainerdKilled,
        Self::KubeletKilled,
        Self::ControlPlaneKilled,
        Self::VaultSealed,
        Self::VaultKilled,
        Self::CloudsDown,
        Self::RunFull,
    ];
}

/// Each fault so far, with the time at which it was over, or none while it lasts.
#[derive(Default)]
pub(super) struct History(Mutex<Vec<(Fault, Option<Instant>)>>);

impl History {
    /// `inflict` gives the fault that it came to.
    pub(super) fn during(&self, fault: Fault, inflict: impl FnOnce() -> Fault) {
        self.0.lock().unwrap().push((fault, None));
        let inflicted = inflict();
        *self.0.lock().unwrap().last_mut().unwrap() = (inflicted, Some(Instant::now()));
    }

    pub(super) fn since(&self, moment: Instant) -> Vec<Fault> {
        let faults = self.0.lock().unwrap();
        let lately = faults
            .iter()
            .filter(|(_, over)| over.is_none_or(|over| moment < over));
        lately.map(|(fault, _)| *fault).collect()
    }

    pub(super) fn counts(&self) -> BTreeMap<Fault, usize> {
        let mut counts = BTreeMap::new();
        for (fault, _) in self.0.lock().unwrap().iter() {
            *counts.entry(*fault).or_default() += 1;
        }
        counts
    }
}

pub(super) struct Victims {
    daemon: Daemon,
    gate: Gate,
    vault: vault::Durable,
}

fn spawn_daemon() -> Daemon {
    let config = with(providers::all_on(), json!({"metrics": {"retention": "1s"}}));
    // What glibc caches for each thread would count as heap that is in use.
    Daemon::spawn(
        config,
        "env GLIBC_TUNABLES=glibc.malloc.tcache_count=0 bookend run",
    )
}

/// Says whether a main container came to be held.
fn wait_for_hold() -> bool {
    let began = Instant::now();
    while began.elapsed() < LONGEST_WAIT_FOR_HOLD {
        if daemon::metric("bookend_held_containers", "") > 0.0 {
            return true;
        }
        pause(0.1);
    }
    false
}

/// After a restart of the API server, they would back off from it for up to a minute, and no Job would move.
pub(super) fn restart_controllers() {
    Service("kube-controller-manager").restart();
    Service("kube-scheduler").restart();
}

/// To shrink it is much quicker than to write gigabytes.
fn fill_run() {
    let space = statvfs("/run").unwrap();
    let resize = |blocks| must(&format!("mount -o remount,nr_blocks={blocks} /run"));
    let megabyte = (1 << 20) / space.fragment_size();
    resize(space.blocks() - space.blocks_free() + megabyte);
    let began = Instant::now();
    let mut filler = std::fs::File::create("/run/filler").unwrap();
    while began.elapsed().as_secs_f64() < OUTAGE_SECONDS {
        // It ends at the error, and then takes whatever has been freed since.
        let _ = std::io::copy(&mut std::io::repeat(1), &mut filler);
        pause(0.1);
    }
    resize(space.blocks());
    std::fs::remove_file("/run/filler").unwrap();
}

impl Victims {
    pub(super) fn start(vault: vault::Durable) -> Self {
        let gate = Gate::install_required();
        let daemon = spawn_daemon().ready();
        Self {
            daemon,
            gate,
            vault,
        }
    }

    pub(super) fn daemon(&self) -> &Daemon {
        &self.daemon
    }

    /// Gives the fault that it came to: with no hold to be seen, a kill is only a kill.
    pub(super) fn inflict(&mut self, fault: Fault, rng: &mut Rng) -> Fault {
        match fault {
            Fault::DaemonKilledDuringHold if !wait_for_hold() => {
                return self.inflict(Fault::DaemonKilled, rng);
            }
            Fault::DaemonKilled | Fault::DaemonKilledDuringHold => {
                self.daemon.signal(Signal::SIGKILL);
                pause(0.1 + rng.f64() * 2.0);
                self.daemon = spawn_daemon();
            }
            Fault::DaemonUpgraded => {
                let successor = spawn_daemon().ready();
                std::mem::replace(&mut self.daemon, successor).stop();
            }
            Fault::DaemonFrozen => {
                let _frozen = Frozen::new(self.daemon.pid());
                pause(OUTAGE_SECONDS);
            }
            Fault::GateFrozen | Fault::GateKilled => self.strike_gate(fault),
            Fault::ContainerdKilled => Service("containerd").restart(),
            Fault::KubeletKilled => Service("kubelet").restart(),
            Fault::ControlPlaneKilled => {
                Service("kube-apiserver").restart();
                restart_controllers();
            }
            Fault::VaultSealed => self.vault.seal_for(OUTAGE_SECONDS),
            Fault::VaultKilled => self.vault.restart(),
            Fault::CloudsDown => {
                stores().outage = Some(Refusal::Down);
                pause(OUTAGE_SECONDS);
                stores().outage = None;
            }
            Fault::RunFull => fill_run(),
        }
        fault
    }

    /// Only the daemon is left to serve meanwhile. Before containerd 2.2, nothing can promise more.
    fn strike_gate(&self, fault: Fault) {
        until_true("the daemon to serve", || self.daemon.is_ready());
        let [gate, _] = self.gate.pair();
        if fault == Fault::GateKilled {
            kill(gate, Signal::SIGKILL).unwrap();
            until_true("the gate to end", || self.gate.serving() != Some(gate));
        } else {
            let _disturbance = Disturbance::loses_nri();
            // Its supervisor may kill it before the thaw.
            kill(gate, Signal::SIGSTOP).unwrap();
            pause(OUTAGE_SECONDS);
            let _ = kill(gate, Signal::SIGCONT);
        }
        self.gate.pair();
    }
}
