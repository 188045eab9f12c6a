//! Whether a pod's main containers wait, and for what. Pure.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::{READY, TIMEOUT, WAIT};
use crate::model::check::{Check, Form};
use crate::model::config;
use crate::model::pod::{Container, HttpGet, Pairs, Pod, Probe, Profile, RestartPolicy, Security};
use crate::model::{limits, text};
use crate::sidecars::catalogue::{self, Kind};
use crate::sidecars::classify::classify;
use crate::sidecars::{ending, target};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct WaitPlan {
    /// The wait, or why there is none although the pod or the configuration asks for one.
    pub wait: Result<Wait, String>,
    /// What the pod's author should hear of.
    pub mistakes: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Wait {
    pub mains: Vec<String>,
    pub sidecars: Vec<Awaited>,
    pub timeout: Duration,
    /// Why the start hook is not safe in this pod, if it is not. The mains' creation is then refused.
    pub bars_hook: Option<String>,
}

/// One sidecar.
#[derive(Debug, PartialEq)]
pub(crate) struct Awaited {
    pub name: String,
    pub criterion: Criterion,
    pub checked_by: CheckedBy,
    /// What would make it ready but for the catalogue's check.
    pub own_criterion: Criterion,
}

/// What makes a sidecar ready.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Criterion {
    StartupProbe,
    ReadinessProbe,
    Annotation,
    Catalogue,
    /// The catalogue's check, where that is `listening`.
    Listening,
    PostStart,
    Running,
}

/// Who finds out whether the criterion is met.
#[derive(Debug, PartialEq)]
pub(crate) enum CheckedBy {
    Bookend(Test),
    /// Bookend only watches what kubelet does and reports.
    Kubelet,
    /// The check has this mistake, so the sidecar is never ready.
    Invalid(String),
}

/// A probe that Bookend can run.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Test {
    pub action: Action,
    pub initial_delay: Duration,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    Exec(Vec<String>),
    /// A look at the sidecar's sockets.
    FindListener,
    Call {
        /// The pod's loopback, or empty for the pod's address.
        host: String,
        port: u16,
        protocol: Protocol,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Protocol {
    Tcp,
    Http(HttpGet),
    Grpc { service: String },
}

impl fmt::Display for Criterion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::StartupProbe => "its startup probe has passed",
            Self::ReadinessProbe => "its readiness probe has passed",
            Self::Annotation => "its check in bookend.dev/ready has passed",
            Self::Catalogue => "its check in the catalogue has passed",
            Self::Listening => "it listens",
            Self::PostStart => "its postStart hook has ended",
            Self::Running => "it is running",
        })
    }
}

impl Criterion {
    /// What to say of a sidecar that does not meet it yet.
    pub(super) fn unmet(self) -> &'static str {
        match self {
            Self::StartupProbe => "its startup probe has not passed",
            Self::ReadinessProbe => "its readiness probe has not passed",
            Self::Annotation | Self::Catalogue => "its check has not passed",
            Self::Listening => "it does not listen",
            Self::PostStart => "its postStart hook has not ended",
            Self::Running => "it has not started",
        }
    }

    /// What the sidecar's spec has.
    fn of(sidecar: &Container) -> Self {
        if sidecar.startup_probe.is_some() {
            Self::StartupProbe
        } else if sidecar.readiness_probe.is_some() {
            Self::ReadinessProbe
        } else if sidecar.lifecycle.post_start.is_some() {
            Self::PostStart
        } else {
            Self::Running
        }
    }

    pub(super) fn is_probe(self) -> bool {
        matches!(self, Self::StartupProbe | Self::ReadinessProbe)
    }
}

impl Awaited {
    /// Whether kubelet could count the sidecar as ready while Bookend still waits for it.
    fn is_unknown_to_kubelet(&self) -> bool {
        match self.criterion {
            Criterion::Annotation => true,
            Criterion::Catalogue | Criterion::Listening => !self.own_criterion.is_probe(),
            _ => false,
        }
    }
}

/// What the pod's own annotation says, if it has one. A value that cannot be read asks for the wait.
pub(crate) fn is_asked_for(annotations: &Pairs) -> Option<bool> {
    let value = annotations.get(WAIT).filter(|v| !v.trim().is_empty())?;
    Some(text::boolean(value).unwrap_or(true))
}

/// `None` where neither the pod nor the configuration asks for a wait.
pub(crate) fn plan(pod: &Pod, config: &config::Sidecars) -> Option<WaitPlan> {
    if !is_asked_for(&pod.metadata.annotations).unwrap_or(config.wait_for_sidecars) {
        return None;
    }
    let mut planner = Planner {
        pod,
        config,
        mistakes: Vec::new(),
    };
    Some(WaitPlan {
        wait: planner.wait(),
        mistakes: planner.mistakes,
    })
}

struct Planner<'a> {
    pod: &'a Pod,
    config: &'a config::Sidecars,
    mistakes: Vec<String>,
}

impl<'a> Planner<'a> {
    fn mistake(&mut self, what: String) {
        if self.mistakes.len() < 8 {
            self.mistakes.push(what);
        }
    }

    fn annotation(&self, key: &str) -> Option<&'a str> {
        let value = self.pod.annotation(key);
        value.filter(|value| !value.trim().is_empty())
    }

    fn wait(&mut self) -> Result<Wait, String> {
        let pod = self.pod;
        let namespace = &pod.metadata.namespace;
        if !self.config.enabled {
            return Err("sidecars.enabled is false".into());
        }
        if !self.config.namespaces.has(namespace) {
            return Err(format!("sidecars.namespaces leaves out {namespace}"));
        }
        let roles = classify(pod, self.config);
        let with_role = |kind| -> Vec<&Container> {
            let members = pod.spec.containers.iter().zip(&roles.members);
            let chosen = members.filter(|(_, member)| member.kind == kind);
            chosen.map(|(container, _)| container).collect()
        };
        let mains = with_role(Kind::Main);
        let sidecars = with_role(Kind::Sidecar);
        self.check_annotations(&sidecars);
        if sidecars.is_empty() {
            return Err("the pod has no sidecar".into());
        }
        if mains.is_empty() {
            return Err("the pod has no main container".into());
        }
        let sidecars: Vec<_> = sidecars.iter().map(|side| self.awaited(side)).collect();
        Ok(Wait {
            timeout: self.timeout(),
            bars_hook: bars_hook(pod, &mains, &sidecars),
            mains: mains.iter().map(|main| main.name.clone()).collect(),
            sidecars,
        })
    }

    fn check_annotations(&mut self, sidecars: &[&Container]) {
        if let Some(value) = self.annotation(WAIT)
            && text::boolean(value).is_none()
        {
            let value = text::quote(value);
            self.mistake(format!(
                "{WAIT}: {value} is neither true nor false, and counts as true"
            ));
        }
        let keys = self.pod.metadata.annotations.keys();
        for name in keys.filter_map(|key| key.strip_prefix(READY)) {
            if !sidecars.iter().any(|sidecar| sidecar.name == name) {
                self.mistake(format!("{READY}{name} names no sidecar of this pod"));
            }
        }
    }

    fn timeout(&mut self) -> Duration {
        let Some(value) = self.annotation(TIMEOUT) else {
            return DEFAULT_TIMEOUT;
        };
        let why = match text::duration(value) {
            Ok(timeout) if timeout.is_zero() || timeout > limits::START_WAIT => {
                format!("{} has to be over 0 and at most 24h", text::quote(value))
            }
            Ok(timeout) => return timeout,
            Err(why) => why,
        };
        self.mistake(format!("{TIMEOUT}: {why}, so the default of 5m holds"));
        DEFAULT_TIMEOUT
    }

    /// The annotation comes before the sidecar's probes, because some of those wait for the app.
    fn awaited(&mut self, sidecar: &Container) -> Awaited {
        let key = format!("{READY}{}", sidecar.name);
        let entry = catalogue::of_sidecar(&self.config.catalogue, self.pod, sidecar);
        let own_criterion = Criterion::of(sidecar);
        let entry = entry.filter(|entry| entry.probe_waits_for_app || !own_criterion.is_probe());
        let (criterion, checked_by) = if let Some(written) = self.annotation(&key) {
            let checked_by = self.judge_of_check(&key, written.parse(), sidecar);
            (Criterion::Annotation, checked_by)
        } else if let Some(check) = entry.and_then(|entry| entry.ready.clone()) {
            let source = format!("the catalogue's check for {}", sidecar.name);
            let criterion = match check.0 {
                Form::Listening => Criterion::Listening,
                Form::Probe(_) => Criterion::Catalogue,
            };
            (criterion, self.judge_of_check(&source, Ok(check), sidecar))
        } else if let Some(probe) = &sidecar.startup_probe {
            (
                own_criterion,
                self.judge_of_probe("startup", probe, sidecar),
            )
        } else if let Some(probe) = &sidecar.readiness_probe {
            (
                own_criterion,
                self.judge_of_probe("readiness", probe, sidecar),
            )
        } else {
            (own_criterion, CheckedBy::Kubelet)
        };
        Awaited {
            name: sidecar.name.clone(),
            criterion,
            checked_by,
            own_criterion,
        }
    }

    fn judge_of_check(
        &mut self,
        source: &str,
        check: Result<Check, String>,
        sidecar: &Container,
    ) -> CheckedBy {
        let test = check.and_then(|check| match check.0 {
            Form::Probe(probe) => test(&probe, sidecar).map_err(|why| why.to_string()),
            Form::Listening => Ok(Test {
                action: Action::FindListener,
                initial_delay: Duration::ZERO,
                timeout: Duration::ZERO,
            }),
        });
        match test {
            Ok(test) => CheckedBy::Bookend(test),
            Err(why) => {
                let mistake = format!("{source}: {why}");
                self.mistake(mistake.clone());
                CheckedBy::Invalid(mistake)
            }
        }
    }

    fn judge_of_probe(&mut self, kind: &str, probe: &Probe, sidecar: &Container) -> CheckedBy {
        // Only kubelet has the variables' values, and only its pace gives a number of successes a meaning.
        let mut words = probe.exec.iter().flat_map(|exec| &exec.command);
        let has_variable = |word: &String| {
            let mut references = word.split("$(").skip(1);
            references.any(|rest| {
                rest.split(')')
                    .next()
                    .is_some_and(|name| sidecar.sets(name))
            })
        };
        if probe.success_threshold > 1 || words.any(has_variable) {
            return CheckedBy::Kubelet;
        }
        test(probe, sidecar).map_or_else(
            |why| {
                let name = &sidecar.name;
                self.mistake(format!(
                    "Bookend does not run the {kind} probe of {name}, and waits for kubelet's result: {why}"
                ));
                CheckedBy::Kubelet
            },
            CheckedBy::Bookend,
        )
    }
}

fn test(probe: &Probe, sidecar: &Container) -> Result<Test> {
    let call = |host: &str, port, protocol| {
        target::address(host, None)?;
        anyhow::Ok(Action::Call {
            host: host.into(),
            port: target::port(port, sidecar)?,
            protocol,
        })
    };
    let action = if let Some(exec) = &probe.exec {
        ensure!(!exec.command.is_empty(), "it has no command");
        Action::Exec(exec.command.clone())
    } else if let Some(get) = &probe.http_get {
        call(&get.host, &get.port, Protocol::Http(get.clone()))?
    } else if let Some(socket) = &probe.tcp_socket {
        call(&socket.host, &socket.port, Protocol::Tcp)?
    } else if let Some(grpc) = &probe.grpc {
        let service = grpc.service.clone();
        call("", &grpc.port.into(), Protocol::Grpc { service })?
    } else {
        bail!("it is of a kind that Bookend does not know");
    };
    Ok(Test {
        action,
        initial_delay: Duration::from_secs(probe.initial_delay_seconds.into()),
        timeout: Duration::from_secs(probe.timeout_seconds.max(1).into()),
    })
}

/// To kubelet, a container that the hook holds is running. This finds what would go wrong because of that.
///
/// One main that cannot have the hook decides for all, so that the mains keep their order.
fn bars_hook(pod: &Pod, mains: &[&Container], sidecars: &[Awaited]) -> Option<String> {
    // A hold would hide the mistake until the time-out. A refusal shows it at once.
    let mut judges = sidecars.iter().map(|sidecar| &sidecar.checked_by);
    if judges.any(|checked_by| matches!(checked_by, CheckedBy::Invalid(_))) {
        return Some("a check has a mistake".into());
    }
    for main in mains {
        let name = &main.name;
        for (is_so, what) in [
            (main.lifecycle.post_start.is_some(), "a postStart hook"),
            (main.startup_probe.is_some(), "a startup probe"),
            (main.liveness_probe.is_some(), "a liveness probe"),
            (has_own_profile(pod, main), "a security profile of its own"),
        ] {
            if is_so {
                return Some(format!("{name} has {what}"));
            }
        }
    }
    let is_server = |main: &&Container| ending::policy(pod, main) == RestartPolicy::Always;
    let is_probed = |main: &&Container| main.readiness_probe.is_some();
    let would_be_ready = mains.iter().any(is_server)
        && !mains.iter().any(is_probed)
        && sidecars.iter().any(Awaited::is_unknown_to_kubelet);
    would_be_ready.then(|| "no probe keeps the pod from counting as Ready meanwhile".into())
}

/// The hook runs under the container's seccomp and AppArmor profiles. A custom one may forbid it.
fn has_own_profile(pod: &Pod, container: &Container) -> bool {
    let is_custom = |profile: fn(&Security) -> Option<&Profile>| {
        let in_force = profile(&container.security_context).or(profile(&pod.spec.security_context));
        in_force.is_some_and(|profile| profile.r#type == "Localhost")
    };
    is_custom(|security| security.seccomp_profile.as_deref())
        || is_custom(|security| security.app_armor_profile.as_deref())
}

#[cfg(test)]
mod tests;
