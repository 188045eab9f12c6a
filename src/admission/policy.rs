//! Whether a container needs Bookend, as far as the runtime alone can tell.
//!
//! The gate always goes by this. The daemon does while it has no plan for the pod.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::given::SEEN;
use super::hold::{self, Hold};
use super::policy_v1::{FirstKeys, Stored};
use super::preparation::Preparation;
use super::size::{self, Size};
use super::wrap::Wrap;
use super::{ProviderState, Request, Verdict, admit};
use crate::clients::nri::{Container, Sandbox};
use crate::model::config::{Config, Mode, Namespaces};
use crate::model::pod::{OWN_POD, is_on};
use crate::model::text;
use crate::providers::{self, Scope, Trigger};
use crate::sidecars::{keep_alive, start};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Need {
    No,
    /// Its ServiceAccount may ask, and it starts all the same if that cannot be read.
    Maybe,
    /// As `Maybe`, but it is in a `failClosed` namespace, so it waits.
    FailClosed,
    /// A label or an annotation asks.
    Asked,
}

/// The daemon leaves this in a file for the gate.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(from = "Stored", rename_all = "camelCase")]
pub struct Policy {
    pub mode: Mode,
    pub(super) enforce_namespaces: Vec<String>,
    pub(super) fail_closed: Namespaces,
    pub(crate) rules: Vec<Rule>,
    pub(crate) start: StartRule,
    pub(crate) daemon: Option<Daemon>,
    pub(super) max_container_size: Option<usize>,
    #[serde(flatten)]
    pub(super) first_keys: FirstKeys,
}

/// Which containers need one provider.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Rule {
    pub provider: String,
    pub(super) namespaces: Namespaces,
    trigger: Trigger,
}

/// Which pods may have to wait for their sidecars, or to have them kept alive.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct StartRule {
    namespaces: Namespaces,
    /// Otherwise only those that ask.
    is_for_all: bool,
    keeps_all_alive: bool,
}

/// Where the gate finds the daemon, and how long it waits for a quiet moment to register again.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Daemon {
    pub status_socket: PathBuf,
    pub quiet_wait: Duration,
}

/// For a node where no daemon has run yet. It goes by labels and annotations alone.
impl Default for Policy {
    fn default() -> Self {
        let first_keys = FirstKeys::default();
        Self {
            fail_closed: Namespaces::none(),
            rules: first_keys.rules(),
            first_keys,
            ..Self::of(&Config::default())
        }
    }
}

/// Static pods and Bookend's own are never held up: the node cannot recover without them.
pub fn is_exempt(pod: &Sandbox) -> bool {
    is_static(pod) || is_on(&pod.labels, OWN_POD)
}

pub(super) fn is_static(pod: &Sandbox) -> bool {
    // Kubelet sets this annotation itself, over any that a pod's author wrote.
    pod.annotations
        .get("kubernetes.io/config.source")
        .is_some_and(|source| source != "api")
}

/// How often kubelet has restarted the container.
pub(crate) fn restart_count(container: &Container) -> u32 {
    let count = container
        .annotations
        .get("io.kubernetes.container.restartCount");
    count.and_then(|count| count.parse().ok()).unwrap_or(0)
}

impl Rule {
    /// A variable alone may come from the image, and proves nothing without the token's mount.
    fn is_served_by_webhook(&self, pod: &Sandbox, container: &Container) -> bool {
        let Trigger {
            served_variables,
            served_marker,
            other_markers,
            served_label,
            served_annotations,
            ..
        } = &self.trigger;
        served_variables
            .iter()
            .any(|variable| container.has_mounted_file(variable))
            || served_marker
                .iter()
                .chain(other_markers)
                .any(|marker| container.variables().any(|(name, _)| name == *marker))
            || served_label
                .iter()
                .any(|label| pod.labels.contains_key(label))
            || served_annotations
                .iter()
                .any(|(key, value)| pod.annotations.get(key) == Some(value))
    }

    fn skips(&self, pod: &Sandbox, container: &Container) -> bool {
        let list = self
            .trigger
            .skip_annotation
            .as_ref()
            .and_then(|key| pod.annotations.get(key));
        list.is_some_and(|list| text::names(list).contains(&container.name.as_str()))
    }
}

impl Policy {
    pub fn of(config: &Config) -> Self {
        let selectors = providers::selectors(config);
        let rules = selectors.iter().map(|provider| Rule {
            provider: provider.name().into(),
            namespaces: match provider.scope() {
                Scope::Namespaces(served) => served,
                Scope::Off(_) => Namespaces::none(),
            },
            trigger: provider.trigger(),
        });
        Self {
            mode: config.mode,
            enforce_namespaces: config.enforce_namespaces.clone(),
            fail_closed: config.fail_closed.namespaces(),
            rules: rules.collect(),
            start: StartRule {
                namespaces: match config.sidecars.enabled {
                    true => config.sidecars.namespaces.clone(),
                    false => Namespaces::none(),
                },
                is_for_all: config.sidecars.wait_for_sidecars,
                keeps_all_alive: config.sidecars.keep_alive,
            },
            daemon: None,
            max_container_size: config.nri.max_container_size,
            first_keys: FirstKeys::of(config),
        }
    }

    /// The daemon's state folder, where its status socket is.
    pub(crate) fn state_folder(&self) -> Option<&Path> {
        self.daemon.as_ref()?.status_socket.parent()
    }

    pub(crate) fn mode_in(&self, namespace: &str) -> Mode {
        self.mode.in_namespace(namespace, &self.enforce_namespaces)
    }

    pub(crate) fn need_for(&self, rule: &Rule, pod: &Sandbox, container: &Container) -> Need {
        let is_covered = rule.namespaces.has(&pod.namespace) && !rule.skips(pod, container);
        if !is_covered || rule.is_served_by_webhook(pod, container) {
            return Need::No;
        }
        if rule.trigger.is_asked_by(&pod.labels, &pod.annotations) {
            return Need::Asked;
        }
        let opts_out = rule
            .trigger
            .opt_out_label
            .iter()
            .any(|label| pod.labels.contains_key(label));
        if opts_out || !rule.trigger.by_account {
            Need::No
        } else {
            self.need_without_asking(pod)
        }
    }

    /// Whether the pod may have to wait for its sidecars. Only its spec tells whether it has any.
    pub(crate) fn need_to_wait(&self, pod: &Sandbox) -> Need {
        let asked = start::plan::is_asked_for(&pod.annotations);
        self.need_for_sidecars(pod, asked, self.start.is_for_all)
    }

    /// Whether the container may be a sidecar that is to be kept alive. A restart does not wait to find out.
    pub(crate) fn need_of_init(&self, pod: &Sandbox, container: &Container) -> Need {
        if restart_count(container) > 0 {
            return Need::No;
        }
        let asked = keep_alive::plan::is_asked_for(&pod.annotations);
        self.need_for_sidecars(pod, asked, self.start.keeps_all_alive)
    }

    fn need_for_sidecars(&self, pod: &Sandbox, asked: Option<bool>, is_for_all: bool) -> Need {
        if !self.start.namespaces.has(&pod.namespace) {
            return Need::No;
        }
        match asked {
            Some(true) => Need::Asked,
            None if is_for_all => self.need_without_asking(pod),
            _ => Need::No,
        }
    }

    fn need_without_asking(&self, pod: &Sandbox) -> Need {
        if self.fail_closed.has(&pod.namespace) {
            Need::FailClosed
        } else {
            Need::Maybe
        }
    }

    /// Why the gate refuses this container for its size, if it does.
    pub(crate) fn refusal_for_size(&self, pod: &Sandbox, container: &Container) -> Option<String> {
        if self.mode_in(&pod.namespace) != Mode::Enforce {
            return None;
        }
        let size = Size {
            own: container.bytes(),
            added: 0,
        };
        size.over_operators_limit(size::limit_for(pod, self.max_container_size))
    }

    /// The provider for whose sake the gate refuses this container, or `hold::NAME`.
    ///
    /// It is the daemon's own admission, for a pod that nobody has prepared or is going to. `held_mains` are the
    /// pod's containers that the daemon was holding when it went away.
    pub(crate) fn refusal_by_gate(
        &self,
        pod: &Sandbox,
        container: &Container,
        held_mains: &[String],
    ) -> Option<&str> {
        if self.mode == Mode::Drain || is_exempt(pod) || container.annotations.contains_key(SEEN) {
            return None;
        }
        // A pod that the webhooks serve, and that asks Bookend for nothing, does not depend on Bookend.
        let has_webhook = self
            .rules
            .iter()
            .any(|rule| rule.is_served_by_webhook(pod, container));
        let outage = "the daemon is not answering";
        let preparation = Preparation::abandoned(outage);
        let states = self.rules.iter().map(|rule| ProviderState {
            name: &rule.provider,
            need: match self.need_for(rule, pod, container) {
                Need::FailClosed if has_webhook => Need::No,
                need => need,
            },
            preparation: &preparation,
        });
        let hold = match self.need_to_wait(pod) {
            _ if held_mains.contains(&container.name) => Hold::Unknown(Need::Asked),
            Need::No => Hold::No,
            _ if restart_count(container) > 0 => Hold::No,
            need => Hold::Unknown(need),
        };
        let request = Request {
            container: &container.name,
            mode: self.mode_in(&pod.namespace),
            outage: Some(outage),
            hold,
            wrap: match self.need_of_init(pod, container) {
                Need::No => Wrap::No,
                need => Wrap::Unknown(need),
            },
            ..Request::default()
        };
        let Verdict::Refuse(refusals) = admit(&request, &states.collect::<Vec<_>>()) else {
            return None;
        };
        // What the pod asks for says more than what any pod may need.
        let mut rules = Vec::from_iter(&self.rules);
        rules.sort_by_key(|rule| self.need_for(rule, pod, container) != Need::Asked);
        let providers = rules.into_iter().map(|rule| rule.provider.as_str());
        let mut names = providers.chain([hold::NAME]);
        names.find(|name| refusals.iter().any(|refusal| refusal.provider == *name))
    }
}

#[cfg(test)]
mod tests;
