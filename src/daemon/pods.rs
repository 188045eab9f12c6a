//! What the daemon knows of each pod. The watch, the NRI handlers and the pod's own task meet here.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::containers::{Containers, Started};
use super::inits::InitsStatus;
use crate::admission::hold::WaitState;
use crate::admission::preparation::Preparation;
use crate::admission::wrap::KeepState;
use crate::model::config::Config;
use crate::model::pod::{ContainerStatus, Pod};
use crate::model::rehearsal::Rehearsal;
use crate::model::sandbox::Network;
use crate::providers;
use crate::sidecars::reading::{LastReading, Reading};

/// What the API server last said of whether a pod exists.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Presence {
    #[default]
    Present,
    /// A list left it out. It may have been deleted, or the list may be older than the pod.
    Unlisted,
    Deleted,
}

/// The pod, as the API server last showed it or as the state folder has it.
#[derive(Clone, Default)]
pub(super) struct Object {
    pub pod: Option<Arc<Pod>>,
    presence: Presence,
}

impl Object {
    /// Whether the pod is to be cleared away, once the runtime has nothing of it running.
    pub(super) fn has_ended(&self) -> bool {
        self.presence != Presence::Present || self.pod.as_ref().is_some_and(|pod| pod.has_ended())
    }

    /// Whether kubelet is known to be stopping the pod's containers, or to have stopped them.
    pub(super) fn is_terminating(&self) -> bool {
        let says_so = |pod: &Pod| pod.has_ended() || pod.metadata.deletion_timestamp.is_some();
        self.presence == Presence::Deleted || self.pod.as_deref().is_some_and(says_so)
    }
}

#[derive(Default)]
pub(super) struct PodState {
    /// By the provider's name.
    pub preparations: BTreeMap<String, Preparation>,
    /// Of the plans that are only observed, by the provider's name.
    pub rehearsals: BTreeMap<String, Rehearsal>,
    pub containers: Containers,
    /// When a container was first refused. The wait for the pod's ServiceAccount counts from then.
    pub first_refusal: Option<Instant>,
    pub start: WaitState,
    /// The sidecars got ready, and the mains were let run.
    pub is_released: bool,
    /// Bookend is draining, and this pod came after that.
    pub is_turned_away: bool,
    pub keep: KeepState,
    pub inits: InitsStatus,
    /// These two are lines for `bookend status`.
    pub start_status: Option<String>,
    pub sidecars: String,
    pub last_problem: Option<String>,
}

impl PodState {
    pub(super) fn preparation_mut(&mut self, provider: &str) -> &mut Preparation {
        self.preparations.entry(provider.into()).or_default()
    }

    /// The configuration's providers, and then any that the pod has from an earlier one.
    pub(super) fn provider_names(&self, config: &Config) -> Vec<String> {
        let listed = providers::listed(config);
        let mut names: Vec<_> = listed
            .iter()
            .map(|provider| provider.name().to_owned())
            .collect();
        for name in self.preparations.keys() {
            if !names.contains(name) {
                names.push(name.clone());
            }
        }
        names
    }

    /// The providers whose identity the container should have, by the pod's plans, and was not given.
    pub(super) fn lacking(&self, pod: &Pod, container: Started<'_>) -> Vec<&str> {
        let is_ephemeral = pod.container(container.name).is_none();
        if is_ephemeral {
            return Vec::new();
        }
        let owing = self
            .preparations
            .iter()
            .filter(|(_, preparation)| preparation.owes(container.name));
        owing
            .map(|(provider, _)| provider.as_str())
            .filter(|provider| !container.given.has(provider))
            .collect()
    }

    /// The names of the running containers that lack something.
    pub(super) fn bare(&self, pod: &Pod) -> Vec<String> {
        let bare = self
            .containers
            .running()
            .filter(|container| !self.lacking(pod, *container).is_empty());
        bare.map(|container| container.name.into()).collect()
    }
}

/// One pod.
#[derive(Default)]
pub(super) struct Entry {
    pub uid: String,
    pub object: watch::Sender<Object>,
    pub state: watch::Sender<PodState>,
    pub network: watch::Sender<Option<Network>>,
    /// Kept apart from the pod, so that a change in them is no news to the providers.
    pub container_statuses: Mutex<Vec<ContainerStatus>>,
    /// Each of these three is told when a container may have started or stopped.
    pub wake_stopper: Notify,
    pub wake_waiter: Notify,
    pub wake_inits: Notify,
    /// NRI is connected anew, so containers may have come and gone unseen.
    pub resynchronized: Notify,
    /// The ids of containers that NRI says have stopped. CRI may not agree yet.
    pub exiting: Mutex<Vec<String>>,
    pub has_task: AtomicBool,
    pub last_reading: LastReading,
}

impl Entry {
    pub(super) fn pod(&self) -> Option<Arc<Pod>> {
        self.object.borrow().pod.clone()
    }

    /// The pod, with its containers' roles and its wait.
    pub(super) fn reading(&self, config: &Arc<Config>) -> Arc<Reading> {
        self.last_reading.of(self.pod().unwrap_or_default(), config)
    }

    /// `namespace/name`, for the log.
    pub(super) fn name(&self) -> String {
        self.pod()
            .map_or_else(|| self.uid.clone(), |pod| pod.full_name())
    }

    pub(super) fn wake(&self) {
        self.wake_stopper.notify_one();
        self.wake_waiter.notify_one();
        self.wake_inits.notify_one();
    }

    pub(super) fn nri_shows_running(&self, id: &str) -> bool {
        let state = self.state.borrow();
        state.containers.running().any(|run| run.id == id)
    }

    pub(super) fn set_problem(&self, problem: &str) {
        self.state
            .send_modify(|state| state.last_problem = Some(problem.into()));
    }

    pub(super) fn mark_deleted(&self) {
        self.object
            .send_modify(|object| object.presence = Presence::Deleted);
    }

    fn mark_unlisted(&self) {
        self.object.send_if_modified(|object| {
            let is_news = object.presence == Presence::Present;
            if is_news {
                object.presence = Presence::Unlisted;
            }
            is_news
        });
    }
}

#[derive(Default)]
pub(super) struct Pods {
    by_uid: Mutex<BTreeMap<String, Arc<Entry>>>,
    /// Whether the API server has listed this node's pods yet.
    is_listed: AtomicBool,
}

fn entry_in(by_uid: &mut BTreeMap<String, Arc<Entry>>, uid: &str) -> Arc<Entry> {
    let new = || {
        Arc::new(Entry {
            uid: uid.into(),
            ..Entry::default()
        })
    };
    by_uid.entry(uid.into()).or_insert_with(new).clone()
}

impl Pods {
    pub(super) fn get(&self, uid: &str) -> Option<Arc<Entry>> {
        self.by_uid.lock().get(uid).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<Entry>> {
        self.by_uid.lock().values().cloned().collect()
    }

    pub(super) fn namespaces(&self) -> HashSet<String> {
        let pods = self.all().into_iter().filter_map(|entry| entry.pod());
        pods.map(|pod| pod.metadata.namespace.clone()).collect()
    }

    pub(super) fn is_listed(&self) -> bool {
        self.is_listed.load(Ordering::Relaxed)
    }

    pub(super) fn entry(&self, uid: &str) -> Arc<Entry> {
        entry_in(&mut self.by_uid.lock(), uid)
    }

    /// Takes a new or changed pod from the watch, and gives its entry if it has one.
    pub(super) fn apply(&self, pod: Pod) -> Option<Arc<Entry>> {
        self.update(pod, Presence::Present)
    }

    pub(super) fn delete(&self, pod: Pod) -> Option<Arc<Entry>> {
        self.update(pod, Presence::Deleted)
    }

    fn update(&self, mut pod: Pod, presence: Presence) -> Option<Arc<Entry>> {
        let mut by_uid = self.by_uid.lock();
        let is_mirror = pod.annotation("kubernetes.io/config.mirror").is_some();
        let is_over = presence == Presence::Deleted || pod.has_ended();
        if is_mirror || (is_over && !by_uid.contains_key(&pod.metadata.uid)) {
            return None;
        }
        let entry = entry_in(&mut by_uid, &pod.metadata.uid);
        pod.note_changed_images(entry.pod().as_deref());
        *entry.container_statuses.lock() = std::mem::take(&mut pod.status.container_statuses);
        // Only its end is news. Any other change would have the pod read again.
        if !pod.has_ended() {
            pod.status.phase = String::new();
        }
        entry.object.send_if_modified(|object| {
            let has_changed = object.presence != presence || object.pod.as_deref() != Some(&pod);
            if has_changed {
                *object = Object {
                    pod: Some(Arc::new(pod)),
                    presence,
                };
            }
            has_changed
        });
        entry.wake();
        Some(entry)
    }

    /// Takes a full list. Any other pod is served for as long as the runtime has it running.
    pub(super) fn replace(&self, pods: Vec<Pod>) -> Vec<Arc<Entry>> {
        let listed: HashSet<_> = pods
            .into_iter()
            .filter_map(|pod| Some(self.apply(pod)?.uid.clone()))
            .collect();
        self.is_listed.store(true, Ordering::Relaxed);
        let all = self.all();
        for entry in all.iter().filter(|entry| !listed.contains(&entry.uid)) {
            entry.mark_unlisted();
        }
        all
    }

    /// Takes a pod from the state folder, unless the watch has told of it.
    pub(super) fn restore(&self, uid: &str, pod: Option<Pod>) {
        let presence = if self.is_listed() {
            Presence::Unlisted
        } else {
            Presence::Present
        };
        self.entry(uid).object.send_if_modified(|object| {
            let is_unknown = object.pod.is_none();
            if is_unknown {
                *object = Object {
                    pod: pod.map(Arc::new),
                    presence,
                };
            }
            is_unknown
        });
    }

    /// Forgets the pod if it has ended, and says whether it has.
    pub(super) fn forget_if_ended(&self, entry: &Entry) -> bool {
        let mut by_uid = self.by_uid.lock();
        let has_ended = entry.object.borrow().has_ended();
        if has_ended {
            by_uid.remove(&entry.uid);
        }
        has_ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::given::{self, Given};
    use crate::model::pod::tests::from_yaml;
    use crate::providers::plan::Plan;

    fn pod(uid: &str, more: &str) -> Pod {
        from_yaml(&format!(
            "{{metadata: {{uid: {uid}}}, spec: {{containers: [{{name: app}}]}}, {more}}}"
        ))
    }

    #[test]
    fn a_pod_that_is_over_gets_no_entry_but_keeps_one_that_it_has() {
        let pods = Pods::default();
        assert!(pods.apply(pod("a", "status: {phase: Succeeded}")).is_none());
        assert!(pods.delete(pod("a", "")).is_none());
        let entry = pods.apply(pod("a", "")).unwrap();
        assert!(!pods.forget_if_ended(&entry));
        pods.delete(pod("a", "")).unwrap();
        assert!(pods.forget_if_ended(&entry));
        assert!(pods.all().is_empty());
    }

    #[test]
    fn a_pod_that_begins_to_run_is_not_held_twice() {
        let pods = Pods::default();
        let in_phase = |phase| {
            let entry = pods.apply(pod("a", &format!("status: {{phase: {phase}}}")));
            entry.unwrap().pod().unwrap()
        };
        assert!(Arc::ptr_eq(&in_phase("Pending"), &in_phase("Running")));
        assert!(in_phase("Failed").has_ended());
    }

    #[test]
    fn a_stored_pod_lives_until_a_list_leaves_it_out() {
        let pods = Pods::default();
        let has_ended = |uid| pods.get(uid).unwrap().object.borrow().has_ended();
        pods.restore("stored", Some(pod("stored", "")));
        assert!(!has_ended("stored"));
        pods.replace(vec![pod("listed", "")]);
        pods.restore("listed", None);
        pods.restore("late", Some(pod("late", "")));
        assert_eq!(
            ["stored", "listed", "late"].map(has_ended),
            [true, false, true]
        );
    }

    #[test]
    fn a_pod_is_terminating_only_if_the_api_server_has_said_so() {
        let pods = Pods::default();
        let object = |uid| pods.get(uid).unwrap().object.borrow().clone();
        pods.apply(pod("seen", ""));
        pods.restore("stored", Some(pod("stored", "")));
        pods.apply(pod("deleted", ""));
        pods.delete(pod("deleted", ""));
        pods.replace(Vec::new());
        pods.restore("late", Some(pod("late", "")));
        assert!(object("deleted").is_terminating());
        for uid in ["seen", "stored", "late"] {
            assert!(!object(uid).is_terminating(), "{uid}");
            assert!(object(uid).has_ended(), "{uid}");
            pods.apply(pod(uid, ""));
            assert!(!object(uid).has_ended(), "{uid}");
        }
    }

    #[test]
    fn a_container_is_bare_if_it_lacks_what_it_is_owed_and_is_not_ephemeral() {
        let mut state = PodState::default();
        *state.preparation_mut("p") =
            Preparation::provisional(Plan::Refuse("no".into()).into(), Default::default());
        for (name, was_given, want_lacking) in [
            ("app", "other", 1),
            ("app", "p", 0),
            ("debugger", "other", 0),
        ] {
            let container = Started {
                name,
                id: "",
                given: &Given::of(&given::annotations(&[was_given])),
            };
            assert_eq!(
                state.lacking(&pod("a", ""), container).len(),
                want_lacking,
                "{name} {was_given}"
            );
        }
    }
}
