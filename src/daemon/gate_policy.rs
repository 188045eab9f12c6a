//! Leaves the policy for the gate, and notices when the gate dies.

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use super::LiveConfig;
use super::health::Health;
use super::pods::Pods;
use crate::admission::policy::{Daemon, Policy};
use crate::host;
use crate::host::files;
use crate::host::gate_folder::{FOLDER, GateFolder};
use crate::model::off_switch;
use crate::model::status::GateState;

const CHECK_PERIOD: Duration = Duration::from_secs(5);
/// A daemon that runs this long after an uninstall switched the gate off belongs to a new install.
const UNINSTALL_IS_OVER: Duration = Duration::from_secs(900);
/// A gate that containerd kept dying with is left aside for at least this long.
const TIME_ASIDE: Duration = Duration::from_secs(600);

/// Lets such a gate try again, once the daemon's own registration has shown that the cause has gone.
fn readmit_gate(gate: &GateFolder, health: &Health) {
    let next = health.next_registration.lock().clone();
    let is_safe = health.is_connected() && next.is_some_and(|next| next.problem.is_none());
    let has_waited = files::is_older_than(&gate.registrations_record(), TIME_ASIDE);
    if is_safe && has_waited && gate.registrations().has_been_fatal() {
        tracing::info!("letting the gate register again");
        // A failure shows as a gate that still stands aside.
        let _ = gate.forget_registrations();
    }
}

/// Switches the gate on again, once the DaemonSet that has switched it off is gone.
fn follow_off_switch(gate: &GateFolder, pods: &Pods, health: &Health) {
    let is_known = pods.is_listed() && health.api_server().is_ok();
    if !is_known || !files::is_older_than(&gate.daemon_sets_mark(), CHECK_PERIOD) {
        return;
    }
    let mut on_node = pods.all().into_iter().filter_map(|entry| entry.pod());
    if on_node.any(|pod| off_switch::is_its_pod(&pod)) {
        return;
    }
    match gate.remove_daemon_sets_switch() {
        Ok(()) => tracing::info!("switched the gate on again"),
        Err(reason) => tracing::warn!(%reason, "cannot switch the gate on again"),
    }
}

fn report_dead_gate(gate: &GateFolder) {
    match gate.aside() {
        Some(reason) => tracing::error!(reason, "the gate stands aside"),
        None => tracing::error!(
            "the gate is installed but not running; unless its supervisor brings it back, \
             `bookend node-setup --gate` does, by a restart of containerd"
        ),
    }
}

pub(super) async fn keep(
    mut configs: LiveConfig,
    status_socket: PathBuf,
    pods: &Pods,
    health: &Health,
) -> Infallible {
    let gate = GateFolder::on_node();
    let mut saved = None;
    let mut has_warned = false;
    let mut last_state = GateState::Absent;
    loop {
        let config = configs.borrow_and_update().clone();
        let mut policy = Policy::of(&config);
        policy.daemon = Some(Daemon {
            status_socket: status_socket.clone(),
            quiet_wait: config.nri.quiet_wait.0,
        });
        if saved.as_ref() != Some(&policy) {
            let result = host::blocking(move || {
                GateFolder::on_node().write_policy(&policy).map(|()| policy)
            })
            .await;
            if let (Err(reason), false) = (&result, has_warned) {
                tracing::warn!(folder = FOLDER, %reason, "cannot leave the policy for the gate");
            }
            has_warned = result.is_err();
            saved = result.ok();
        }
        // A failure shows as a gate that is still off.
        let _ = gate.reinstate(UNINSTALL_IS_OVER);
        follow_off_switch(&gate, pods, health);
        readmit_gate(&gate, health);
        let state = gate.state();
        if state == GateState::Dead && last_state != GateState::Dead {
            report_dead_gate(&gate);
        }
        last_state = state;
        let _ = tokio::time::timeout(CHECK_PERIOD, configs.changed()).await;
    }
}
