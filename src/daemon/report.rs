//! Gathers what `bookend status` shows.

use std::sync::Arc;

use super::LiveConfig;
use super::health::{Condition, Health};
use super::pods::{Entry, Pods};
use super::role::{Phase, Role};
use crate::admission::hold::WaitState;
use crate::admission::preparation::{Keeping, Preparation};
use crate::admission::wrap::KeepState;
use crate::host::gate_folder::GateFolder;
use crate::model::config::{Config, Mode};
use crate::model::status::{Identity, Link, PodStatus, Status};
use crate::providers::plan::Plan;
use crate::providers::wall::root::Worker;
use crate::sidecars::decide::never;
use crate::sidecars::hanging;

pub(super) struct Reporter {
    pub node_name: String,
    pub config: LiveConfig,
    pub health: Arc<Health>,
    pub role: Arc<Role>,
    pub pods: Arc<Pods>,
    pub worker: Arc<Worker>,
}

impl Reporter {
    pub(super) fn readiness(&self) -> Result<(), String> {
        self.health.readiness(self.pods.is_listed())
    }

    pub(super) fn status(&self) -> Status {
        let config = self.config.borrow().clone();
        let mut pods: Vec<_> = self
            .pods
            .all()
            .iter()
            .filter_map(|entry| pod_status(entry, &config))
            .collect();
        pods.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        let role = match self.role.phase() {
            Phase::Standby => "standby",
            Phase::Active => "active",
            Phase::Retired(_) => "retiring",
        };
        let nri = self.health.nri.borrow().clone();
        let config_problem = self.health.config_problem.lock().clone();
        let next_registration = self.health.next_registration.lock().clone();
        let gate = GateFolder::on_node();
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            node: self.node_name.clone(),
            mode: config.mode,
            enforce_namespaces: config.enforce_namespaces.clone(),
            wakes_kubelet: config.nri.wake_kubelet,
            role: role.into(),
            nri: link(nri),
            api_server: link(self.health.api_server()),
            gate: gate.state(),
            gate_version: gate.running_version(),
            gate_aside: gate.aside(),
            next_registration,
            max_container_size: config.nri.max_container_size,
            worker: Some(self.worker.status()),
            config_problem,
            config_digest: self.health.config_digest.lock().clone(),
            pods,
            not_ready: self.readiness().err(),
            gate_supervised: Some(gate.is_supervised()),
            node_setup_failure: gate.setup_failure().map(|failure| failure.reason),
        }
    }
}

fn link(condition: Condition) -> Link {
    Link {
        ok: condition.is_ok(),
        detail: condition.unwrap_or_else(|why| why),
    }
}

pub(super) fn pod_status(entry: &Entry, config: &Arc<Config>) -> Option<PodStatus> {
    let pod = entry.pod()?;
    let roles = &entry.reading(config).roles;
    let hang = hanging::hang(&pod, &entry.container_statuses.lock(), roles, &[]);
    let state = entry.state.borrow();
    let not_begun = Preparation::default();
    let providers = state.provider_names(config);
    let identities = providers.iter().map(|name| Identity {
        rehearsal: state.rehearsals.get(name).cloned(),
        ..identity(name, state.preparations.get(name).unwrap_or(&not_begun))
    });
    let identities = Vec::from_iter(identities);
    let mode = match config.mode_in(&pod.metadata.namespace) {
        Mode::Drain if !state.is_turned_away => Mode::Enforce,
        mode => mode,
    };
    let is_ours_to_end = mode == Mode::Enforce && config.sidecars.enabled;
    let would = [
        (
            "inject",
            identities
                .iter()
                .any(|identity| identity.state == "observed"),
        ),
        ("hold", matches!(state.start, WaitState::Observed { .. })),
        ("keep_alive", matches!(state.keep, KeepState::Observed(_))),
        (
            "stop",
            mode == Mode::Observe && never(&pod, roles).is_none(),
        ),
    ];
    let would = would.into_iter().filter(|(_, is_so)| *is_so);
    let held = state.start.held().iter();
    let held = held.filter(|main| state.containers.has_had_its_turn(main));
    Some(PodStatus {
        namespace: pod.metadata.namespace.clone(),
        name: pod.metadata.name.clone(),
        uid: entry.uid.clone(),
        identity: identities,
        sidecars: state.sidecars.clone(),
        bare: state.bare(&pod),
        last_problem: state.last_problem.clone(),
        start: state.start_status.clone(),
        held: held.cloned().collect(),
        hangs_since: hang
            .as_ref()
            .filter(|_| is_ours_to_end)
            .map(|hang| hang.since.clone()),
        unstarted_sidecars: hang.unwrap_or_default().not_started,
        keep_alive: state.inits.line.clone(),
        sidecar_restarts: state.inits.restarts.clone(),
        mode: Some(mode),
        would: would.map(|(action, _)| action.into()).collect(),
        released: state.is_released,
        kept_alive: state.inits.are_all_kept,
    })
}

fn identity(provider: &str, preparation: &Preparation) -> Identity {
    let trouble = preparation.trouble().or(preparation.endpoint_error());
    let keeping = preparation.keeping();
    let (state, detail) = match (trouble, preparation.plan()) {
        (Some(why), _) => ("failing", why),
        (_, Some(Plan::Nothing(why))) => ("none", why.as_str()),
        (_, Some(Plan::Refuse(mistake))) => ("refused", mistake.why.as_str()),
        (_, Some(Plan::Grant(grant))) if keeping.is_none() => ("observed", grant.reason.as_str()),
        (_, Some(Plan::Grant(grant))) if keeping.is_some_and(Keeping::has_files) => {
            ("ready", grant.reason.as_str())
        }
        _ => ("preparing", "not ready yet"),
    };
    Identity {
        provider: provider.into(),
        state: state.into(),
        detail: detail.into(),
        expires: keeping.and_then(Keeping::expires).map(|at| at.to_string()),
        rehearsal: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::providers::keep::Progress;

    #[test]
    fn an_identitys_state_follows_its_preparation() {
        let mut preparation = Preparation::default();
        let state = |preparation: &Preparation| identity("p", preparation).state;
        assert_eq!(state(&preparation), "preparing");
        let plan = Arc::new(Plan::Grant(Box::default()));
        preparation = Preparation::provisional(plan.clone(), Default::default());
        assert_eq!(state(&preparation), "observed");
        preparation.make_final(plan, false);
        assert_eq!(state(&preparation), "preparing");
        preparation.advance(Progress::Ready(None));
        assert_eq!(state(&preparation), "ready");
        preparation.advance(Progress::Endpoint("sandbox".into(), Err("no".into())));
        assert_eq!(state(&preparation), "failing");
    }
}
