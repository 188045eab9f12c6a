//! What one pod is, and what its programs and its owner will do.

use std::time::Duration;

use serde_json::{Value, json};

use super::world::{between, chance};

pub(super) const NAMESPACE: &str = "team";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Identity {
    None,
    Aws,
    Azure,
    /// The API server never answers for its ServiceAccount.
    Unreadable,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Main,
    /// It exits with 0 when it is told to stop, and Bookend can know that.
    Sidecar,
    /// It would exit with 2. The model has no processes to trace, so it has to be left alone unless it has the init.
    UnsafeSidecar,
}

/// Why kubelet will stop a container and start it again. The container exits with 0 when it is told to stop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Restart {
    FailedProbe,
    Resize,
}

#[derive(Debug)]
pub(super) struct ContainerScript {
    pub name: String,
    pub role: Role,
    /// How long a main's run lasts, or how long a sidecar takes to be ready.
    pub time: Duration,
    pub time_to_stop: Duration,
    /// A main's first runs exit with 1.
    pub failures: u32,
    /// How often a sidecar's program exits with 1 behind its init.
    pub crashes: u32,
    pub restart: Option<Restart>,
}

#[derive(Debug)]
pub(super) struct Script {
    pub uid: String,
    /// Otherwise its policy is `Never`.
    pub restarts_on_failure: bool,
    pub identity: Identity,
    pub waits_for_sidecars: bool,
    pub keeps_sidecars_alive: bool,
    pub containers: Vec<ContainerScript>,
    pub loses_sandbox_after: Option<Duration>,
    pub is_deleted_after: Option<Duration>,
}

impl Identity {
    pub(super) fn account(self) -> &'static str {
        match self {
            Self::None => "default",
            Self::Aws => "aws",
            Self::Azure => "azure",
            Self::Unreadable => "unreadable",
        }
    }

    /// The audience of its token, and the variable that names the token's file.
    pub(super) fn token(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Aws => Some(("sts.amazonaws.com", "AWS_WEB_IDENTITY_TOKEN_FILE")),
            Self::Azure => Some(("api://AzureADTokenExchange", "AZURE_FEDERATED_TOKEN_FILE")),
            Self::None | Self::Unreadable => None,
        }
    }
}

impl ContainerScript {
    fn draw(name: String, role: Role, restarts_on_failure: bool) -> Self {
        let is_main = role == Role::Main;
        let restart = fastrand::choice([Restart::FailedProbe, Restart::Resize]);
        Self {
            name,
            role,
            time: between(0, if is_main { 6000 } else { 2000 }),
            time_to_stop: between(0, 500),
            failures: u32::from(is_main && chance(0.15)),
            crashes: 0,
            restart: restart.filter(|_| is_main && restarts_on_failure && chance(0.3)),
        }
    }

    /// Adds what only a pod whose sidecars are kept alive could survive, or would notice.
    fn draw_for_init(&mut self, restarts_on_failure: bool) {
        match self.role {
            Role::Main => self.time_to_stop = between(0, 4000),
            _ if !restarts_on_failure => self.crashes = fastrand::u32(0..=2),
            Role::Sidecar if chance(0.3) => self.restart = Some(Restart::FailedProbe),
            _ => {}
        }
    }

    pub(super) fn code_at_stop(&self) -> u8 {
        match self.role {
            Role::UnsafeSidecar => 2,
            Role::Main | Role::Sidecar => 0,
        }
    }

    fn spec(&self) -> Value {
        let mut spec = json!({"name": self.name, "image": "app"});
        match self.restart {
            Some(Restart::FailedProbe) => spec["livenessProbe"] = json!({}),
            Some(Restart::Resize) => {
                spec["resizePolicy"] = json!([{"restartPolicy": "RestartContainer"}]);
            }
            None => {}
        }
        if self.role != Role::Main {
            spec["readinessProbe"] = json!({"exec": {"command": ["ready"]}});
        }
        spec
    }
}

impl Script {
    pub(super) fn draw(number: u64) -> Self {
        let restarts_on_failure = fastrand::bool();
        let identity = match fastrand::u32(0..50) {
            0 => Identity::Unreadable,
            1..20 => Identity::Aws,
            20..35 => Identity::Azure,
            _ => Identity::None,
        };
        let mut containers = Vec::new();
        let mut add = |name, role| {
            containers.push(ContainerScript::draw(name, role, restarts_on_failure));
        };
        (0..fastrand::u32(1..=2)).for_each(|index| add(format!("main-{index}"), Role::Main));
        (0..fastrand::u32(0..=2)).for_each(|index| add(format!("side-{index}"), Role::Sidecar));
        let keeps_sidecars_alive = chance(0.2);
        let is_unsafe = chance(if keeps_sidecars_alive { 0.3 } else { 0.03 });
        if is_unsafe {
            add("unsafe".into(), Role::UnsafeSidecar);
        }
        fastrand::shuffle(&mut containers);
        for container in containers.iter_mut().filter(|_| keeps_sidecars_alive) {
            container.draw_for_init(restarts_on_failure);
        }
        let never_ends = (is_unsafe && !keeps_sidecars_alive) || identity == Identity::Unreadable;
        let deletions = if keeps_sidecars_alive { 0.3 } else { 0.05 };
        let is_deleted_after = match never_ends {
            true => Some(between(20_000, 60_000)),
            false => chance(deletions).then(|| between(0, 8000)),
        };
        Self {
            uid: format!("pod-{number}"),
            restarts_on_failure,
            identity,
            waits_for_sidecars: chance(0.4),
            keeps_sidecars_alive,
            containers,
            loses_sandbox_after: (restarts_on_failure && chance(0.1)).then(|| between(1000, 8000)),
            is_deleted_after,
        }
    }

    pub(super) fn with_role(&self, role: Role) -> impl Iterator<Item = usize> {
        (0..self.containers.len()).filter(move |index| self.containers[*index].role == role)
    }

    pub(super) fn sidecars(&self) -> impl Iterator<Item = usize> {
        let safe = self.with_role(Role::Sidecar);
        safe.chain(self.with_role(Role::UnsafeSidecar))
    }

    pub(super) fn labels(&self) -> Vec<(String, String)> {
        let label = ("azure.workload.identity/use".into(), "true".into());
        Vec::from_iter((self.identity == Identity::Azure).then_some(label))
    }

    pub(super) fn annotations(&self) -> Vec<(String, String)> {
        let name = |index: usize| self.containers[index].name.as_str();
        let sidecars: Vec<_> = self.sidecars().map(name).collect();
        let mut annotations = Vec::new();
        let mut add = |key: &str, value: &str| {
            annotations.push((format!("bookend.dev/{key}"), value.into()));
        };
        if !sidecars.is_empty() {
            add("sidecars", &sidecars.join(","));
            add("wait-for-sidecars", &self.waits_for_sidecars.to_string());
        }
        if self.keeps_sidecars_alive {
            add("keep-sidecars-alive", "true");
        }
        let without_init = |_: &usize| !self.keeps_sidecars_alive;
        for index in self.with_role(Role::Sidecar).filter(without_init) {
            add(&format!("exit-code.{}", name(index)), "keep");
        }
        annotations
    }

    /// As the API server has it.
    pub(super) fn object(&self) -> Value {
        let policy = if self.restarts_on_failure {
            "OnFailure"
        } else {
            "Never"
        };
        json!({
            "metadata": {
                "name": self.uid,
                "namespace": NAMESPACE,
                "uid": self.uid,
                "labels": Value::from_iter(self.labels()),
                "annotations": Value::from_iter(self.annotations()),
            },
            "spec": {
                "serviceAccountName": self.identity.account(),
                "restartPolicy": policy,
                "containers": Value::from_iter(self.containers.iter().map(ContainerScript::spec)),
            },
            "status": {"phase": "Pending"},
        })
    }
}
