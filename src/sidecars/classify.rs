//! Gives each of a pod's regular containers its role.

use std::time::Duration;

use super::catalogue::{self, DEFAULT_ORDER, Entry, Kind, Sign};
use super::{keep_alive, start};
use crate::model::config::{self, ExitCode};
use crate::model::pod::references::is_cloud_key;
use crate::model::pod::{
    COMMAND_CONTAINER, Container, GATE_TOLERATION, KRUISE_SIDECAR, LOG_STATUS, OPT_IN, OWN_POD,
    Pod, VAULT_ENV, VAULT_ENV_SKIP,
};
use crate::model::{limits, text};

pub const SIDECARS: &str = "bookend.dev/sidecars";
pub const MAIN: &str = "bookend.dev/main";
pub const IGNORE: &str = "bookend.dev/ignore";
pub const ENABLED: &str = "bookend.dev/stop-sidecars";
pub const DELAY: &str = "bookend.dev/stop-delay";
pub const TIMEOUT: &str = "bookend.dev/stop-timeout";
pub const EXIT_CODE: &str = "bookend.dev/exit-code";
pub const KEYS: [&str; 7] = [SIDECARS, MAIN, IGNORE, ENABLED, DELAY, TIMEOUT, EXIT_CODE];
/// These may end in `.NAME`, for one container.
pub const CONTAINER_KEYS: [&str; 3] = [DELAY, TIMEOUT, EXIT_CODE];
/// Follows the key in the report of one that is unknown.
pub const UNKNOWN: &str = " is not an annotation that Bookend knows";
const SIDECAR_LISTS: [&str; 4] = [
    SIDECARS,
    "lemonade.com/sidecars",
    "nrmitchi.com/sidecars",
    "riskified.com/sidecars",
];
/// The reason of a main that no rule has matched.
pub(crate) const UNMARKED: &str = "nothing marks it as a sidecar";
/// Despite its name, Riskified's annotation lists the mains.
const MAIN_LISTS: [&str; 2] = [MAIN, "riskified.com/main_sidecars"];

/// Its released name.
pub use self::StopSettings as Manner;

/// How a sidecar is stopped.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct StopSettings {
    pub order: u8,
    pub delay: Duration,
    /// Without one, what the preStop hook leaves of the pod's grace period.
    pub timeout: Option<Duration>,
    pub exits_zero: bool,
    pub exit_code: ExitCode,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Member {
    pub name: String,
    pub kind: Kind,
    pub reason: String,
    /// Set for sidecars.
    pub manner: Option<StopSettings>,
}

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Roles {
    /// In the order of the pod's regular containers.
    pub members: Vec<Member>,
    /// Why nothing in this pod is ever stopped, whatever the roles.
    pub hands_off: Option<String>,
    /// Mistakes in the pod's annotations.
    pub mistakes: Vec<String>,
    /// Those of them that are about a key which Bookend does not know.
    pub about_unknown_keys: Vec<String>,
}

impl Roles {
    pub fn has(&self, kind: Kind) -> bool {
        self.members.iter().any(|member| member.kind == kind)
    }
}

/// Reads the annotations, and keeps track of mistakes in them.
struct Reader<'a> {
    pod: &'a Pod,
    mistakes: Vec<String>,
    about_unknown_keys: Vec<String>,
    /// A mistake could get the wrong container stopped, or the right one too early.
    blocks_stop: bool,
}

impl<'a> Reader<'a> {
    fn unknown_key(&mut self, key: &str) {
        let what = format!("{key}{UNKNOWN}");
        self.mistake(what.clone(), true);
        if self.mistakes.last() == Some(&what) {
            self.about_unknown_keys.push(what);
        }
    }

    fn mistake(&mut self, what: String, blocks_stop: bool) {
        self.blocks_stop |= blocks_stop;
        if self.mistakes.len() < 8 && !self.mistakes.contains(&what) {
            self.mistakes.push(what);
        }
    }

    fn is_regular(&self, name: &str) -> bool {
        self.pod
            .spec
            .containers
            .iter()
            .any(|container| container.name == name)
    }

    /// The names in these annotations, each with the annotation that it is in.
    fn names(&mut self, keys: &[&'static str], blocks_stop: bool) -> Vec<(&'a str, &'static str)> {
        let pod = self.pod;
        let lists = keys
            .iter()
            .filter_map(|key| Some((text::names(pod.annotation(key)?), *key)));
        let mut names: Vec<_> = lists
            .flat_map(|(names, key)| names.into_iter().map(move |name| (name, key)))
            .collect();
        if let Some((_, key)) = names.get(limits::CONTAINERS) {
            self.mistake(
                format!(
                    "{key} has more than {} names, the limit",
                    limits::CONTAINERS
                ),
                true,
            );
            names.truncate(limits::CONTAINERS);
        }
        for (name, key) in &names {
            match pod.container(name) {
                None => self.mistake(
                    format!(
                        "{key} names {}, which is no container of this pod",
                        text::quote(name)
                    ),
                    blocks_stop,
                ),
                Some(_) if self.is_regular(name) => {}
                Some(_) => self.mistake(
                    format!("{key} names the init container {name}, which is kubelet's to stop"),
                    *key == MAIN,
                ),
            }
        }
        names
    }

    fn value<T>(&mut self, key: &str, read: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let value = self.pod.annotation(key)?;
        // The pod's value is read for each of its sidecars.
        let found = if value.len() > limits::VALUE_BYTES {
            let limit = limits::VALUE_BYTES;
            Err(format!("it is longer than {limit} bytes, the limit"))
        } else if value.trim().is_empty() {
            return None;
        } else {
            read(value)
        };
        found
            .map_err(|why| self.mistake(format!("{key}: {why}"), true))
            .ok()
    }

    /// The value for one container, or else for the whole pod.
    fn value_for<T>(
        &mut self,
        key: &str,
        name: &str,
        read: fn(&str) -> Result<T, String>,
    ) -> Option<T> {
        let general = self.value(key, read);
        self.value(&format!("{key}.{name}"), read).or(general)
    }

    /// A misspelt key may have been meant to protect a container.
    fn check_keys(&mut self) {
        let known = |key: &str| {
            KEYS.contains(&key)
                || [
                    OPT_IN,
                    OWN_POD,
                    GATE_TOLERATION,
                    LOG_STATUS,
                    COMMAND_CONTAINER,
                    VAULT_ENV,
                    VAULT_ENV_SKIP,
                ]
                .contains(&key)
                || is_cloud_key(key)
                || start::is_key(key)
                || keep_alive::is_key(key)
        };
        let keys = self.pod.metadata.annotations.keys();
        for key in keys.filter(|key| key.starts_with("bookend.dev/") && !known(key)) {
            match CONTAINER_KEYS
                .iter()
                .find_map(|base| key.strip_prefix(base)?.strip_prefix('.'))
            {
                Some(name) if self.pod.container(name).is_some() => {}
                Some(_) => self.mistake(format!("{key} names no container of this pod"), true),
                None => self.unknown_key(key),
            }
        }
    }

    /// The catalogue may doubt that the container is a sidecar. Once that is settled, its order and its times hold.
    fn manner(
        &mut self,
        sidecar: &Container,
        known: Option<(&Entry, Sign)>,
        config: &config::Sidecars,
    ) -> StopSettings {
        let name = &sidecar.name;
        let entry = known.map(|(entry, _)| entry);
        StopSettings {
            order: entry.and_then(|entry| entry.order).unwrap_or(DEFAULT_ORDER),
            delay: self
                .value_for(DELAY, name, wait)
                .or(entry.and_then(|e| e.delay).map(|span| span.0))
                .unwrap_or_default(),
            timeout: self
                .value_for(TIMEOUT, name, wait)
                .or(entry.and_then(|e| e.timeout).map(|span| span.0)),
            exits_zero: known
                .is_some_and(|(entry, sign)| entry.exits_zero && sign != Sign::Inconclusive),
            exit_code: self.exit_code(sidecar, config),
        }
    }

    /// Kubelet cannot tell a stop from a crash. A code that matched a rule would restart the sidecar, or the whole pod,
    /// after every stop.
    fn exit_code(&mut self, sidecar: &Container, config: &config::Sidecars) -> ExitCode {
        let name = &sidecar.name;
        let asked_for = self
            .value_for(EXIT_CODE, name, exit_code)
            .unwrap_or(config.exit_code);
        if asked_for == ExitCode::Keep && !sidecar.restart_policy_rules.is_empty() {
            let why = format!(
                "{name} cannot keep its exit code, which could match one of its restartPolicyRules, so it exits with 0"
            );
            self.mistake(why, false);
            return ExitCode::Neutral;
        }
        asked_for
    }
}

fn wait(value: &str) -> Result<Duration, String> {
    let wait = text::duration(value)?;
    if wait > limits::STOP_WAIT {
        Err(format!("{} is over the limit of 24h", text::quote(value)))
    } else {
        Ok(wait)
    }
}

fn exit_code(value: &str) -> Result<ExitCode, String> {
    match value.trim().to_ascii_lowercase().as_str() {
        "keep" => Ok(ExitCode::Keep),
        "neutral" => Ok(ExitCode::Neutral),
        _ => Err(format!(
            "{} is neither keep nor neutral",
            text::quote(value)
        )),
    }
}

pub(super) fn made_by_argo(container: &Container) -> bool {
    container.sets("ARGO_CONTAINER_NAME") || container.mounts_at("/var/run/argo")
}

/// The label is not enough: workflows hand it down to pods that Argo did not make. Nor is a container's name.
///
/// Argo's pods for artifact clean-up have a label of their own, and one container, `main`, with no sign of Argo in it.
fn is_argo_pod(pod: &Pod) -> bool {
    let in_workflow = pod.label("workflows.argoproj.io/workflow").is_some();
    let cleans_up = pod.label("workflows.argoproj.io/component") == Some("artifact-gc")
        && pod.container("main").is_some();
    in_workflow && (cleans_up || pod.spec.containers.iter().any(made_by_argo))
}

pub fn classify(pod: &Pod, config: &config::Sidecars) -> Roles {
    if pod.all_containers().count() > limits::CONTAINERS {
        let why = format!(
            "the pod has more than {} containers, the limit",
            limits::CONTAINERS
        );
        return Roles {
            members: Vec::new(),
            hands_off: Some(why.clone()),
            mistakes: vec![why],
            about_unknown_keys: Vec::new(),
        };
    }
    let mut reader = Reader {
        pod,
        mistakes: Vec::new(),
        about_unknown_keys: Vec::new(),
        blocks_stop: false,
    };
    // A misspelt sidecar stays a main, which only makes the Job wait. The other two lists protect containers.
    let sidecars = reader.names(&SIDECAR_LISTS, false);
    let mains = reader.names(&MAIN_LISTS, true);
    let ignored = reader.names(&[IGNORE], true);
    let enabled = reader.value(ENABLED, |v| {
        text::boolean(v).ok_or_else(|| format!("{} is neither true nor false", text::quote(v)))
    });
    reader.check_keys();
    let argo = is_argo_pod(pod);

    let mut roles = Roles::default();
    // The places of the sidecars that only their image shows to be such.
    let mut known_by_image = Vec::new();
    for container in &pod.spec.containers {
        let name = container.name.as_str();
        let known = catalogue::recognise(&config.catalogue, pod, container);
        let certain = known.filter(|(_, sign)| *sign != Sign::Inconclusive);
        let entry = certain.map(|(entry, _)| entry);
        let listed = |list: &[(&str, &str)]| {
            list.iter()
                .find(|(n, _)| *n == name)
                .map(|(_, key)| format!("it is in {key}"))
        };
        let kruise = container
            .env
            .iter()
            .any(|v| v.name == KRUISE_SIDECAR && text::boolean(&v.value) == Some(true));
        let (kind, reason) = if let Some(pin) = entry.filter(|entry| entry.role != Kind::Sidecar) {
            (pin.role, format!("the catalogue pins it ({})", pin.name))
        } else if let Some(reason) = listed(&mains) {
            (Kind::Main, reason)
        } else if let Some(reason) = listed(&ignored) {
            (Kind::Ignored, reason)
        } else if let Some(reason) = listed(&sidecars) {
            (Kind::Sidecar, reason)
        } else if kruise {
            (Kind::Sidecar, format!("it sets {KRUISE_SIDECAR}"))
        } else if let Some(option) = container.option_to_exit() {
            (
                Kind::Main,
                format!("it ends by itself, as {option} tells it to"),
            )
        } else if let Some((entry, Sign::Name)) = known {
            (
                Kind::Sidecar,
                format!("the catalogue knows it ({})", entry.name),
            )
        } else if let Some((_, key)) = mains.first() {
            (Kind::Sidecar, format!("it is not in {key}"))
        } else if argo && !made_by_argo(container) {
            (Kind::Sidecar, "Argo did not create it".into())
        } else if let Some(entry) = entry.filter(|_| !made_by_argo(container)) {
            known_by_image.push(roles.members.len());
            (
                Kind::Sidecar,
                format!("the catalogue knows its image ({})", entry.name),
            )
        } else {
            (Kind::Main, UNMARKED.into())
        };
        let manner = (kind == Kind::Sidecar).then(|| reader.manner(container, known, config));
        roles.members.push(Member {
            name: name.into(),
            kind,
            reason,
            manner,
        });
    }
    if !roles.has(Kind::Main) {
        for index in known_by_image {
            let member = &mut roles.members[index];
            member.kind = Kind::Main;
            member.reason = "its image is a sidecar's, but the pod has no other main".into();
            member.manner = None;
        }
    }
    let namespace = &pod.metadata.namespace;
    roles.hands_off = if !config.enabled {
        Some("sidecars.enabled is false".into())
    } else if !config.namespaces.has(namespace) {
        Some(format!("sidecars.namespaces leaves out {namespace}"))
    } else if enabled == Some(false) {
        Some(format!("{ENABLED} is false"))
    } else if reader.blocks_stop {
        Some("a mistake in the pod's annotations leaves in doubt what to stop, or when".into())
    } else if !roles.has(Kind::Main) {
        Some("the pod has no main container".into())
    } else {
        None
    };
    Roles {
        mistakes: reader.mistakes,
        about_unknown_keys: reader.about_unknown_keys,
        ..roles
    }
}

#[cfg(test)]
mod tests;
