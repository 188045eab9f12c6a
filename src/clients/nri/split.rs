//! Whether the runtime can send a plugin the node's state, and whether it would crash in trying. Pure.
//!
//! From NRI 0.7, a state that is over ttrpc's 4 MiB goes in parts. The runtime takes its pods and containers in a random
//! order, and scales a part that is too large down by the excess. But it never goes below 8 objects: it then takes 4 pods
//! and 4 containers. If those are too large, the registration fails. If fewer than 4 of either are left, the runtime
//! slices past the end of its list, and panics.

use std::collections::{BTreeMap, HashSet};

use crate::clients::cri::version_numbers;

/// ttrpc's limit, less the request's own fields.
const MESSAGE_BYTES: usize = (4 << 20) - 256;
const FEWEST_OBJECTS: usize = 8;
const FEWEST_OF_EACH: usize = FEWEST_OBJECTS / 2;
/// A part that is too large shrinks to this share of its objects, or to less.
const MOST_KEPT: f64 = 0.9;
/// What Kubernetes allows for a pod's annotations, and room for the rest of it.
pub(crate) const LARGE_POD_BYTES: usize = 264 << 10;
/// The orders that a forecast tries.
const TRIALS: usize = 200;

/// A sandbox or a container.
#[derive(Clone, Debug)]
pub(crate) struct Object {
    pub id: String,
    /// `namespace/name`.
    pub pod: String,
    /// Its size on the wire, or a little more.
    pub bytes: usize,
}

/// All that the runtime has to send to a plugin that registers.
#[derive(Clone, Debug, Default)]
pub struct NodeState {
    pub(crate) pods: Vec<Object>,
    pub(crate) containers: Vec<Object>,
    /// The runtime may have more pods than these.
    pub(crate) may_lack_pods: bool,
    /// So many of the pods do not run. CRI lists one whose state is unknown as such a pod, and NRI leaves it out.
    pub(crate) stopped_pods: usize,
}

/// A number of pods and of containers.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Part {
    pub pods: usize,
    pub containers: usize,
}

/// What a registration would come to.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Forecast {
    Succeeds,
    /// The daemon's would succeed. The gate sees less of the node, and could not rule a crash out.
    GateStandsAside,
    /// In more than half of the orders. Another try may be lucky.
    MostlyFails,
    Fails,
    MayCrash,
}

impl Forecast {
    pub(crate) fn is_worth_trying(self) -> bool {
        !matches!(self, Self::Fails | Self::MayCrash)
    }

    /// What stands in the way of the next registration, and what to do.
    pub(crate) fn problem(self, state: &NodeState) -> Option<String> {
        let outcome = match self {
            Self::Succeeds => return None,
            Self::GateStandsAside => {
                "is too close to a crash for the gate, which would stand aside"
            }
            Self::MostlyFails => "would fail more often than not",
            Self::Fails => "would fail",
            Self::MayCrash => "could crash containerd",
        };
        Some(format!("to register {outcome}. {}", state.obstacle()))
    }
}

/// Whether this containerd has NRI 0.7 or later. A version that cannot be read counts as a recent one.
pub(crate) fn splits(version: &str) -> bool {
    !matches!(version_numbers(version)[..], [1, 7, 0..26])
}

impl Part {
    const EVERYTHING: Self = Self {
        pods: usize::MAX,
        containers: usize::MAX,
    };

    fn count(self) -> usize {
        self.pods + self.containers
    }

    fn within(self, most: Self) -> Self {
        Self {
            pods: self.pods.min(most.pods),
            containers: self.containers.min(most.containers),
        }
    }

    /// What the runtime scales this part to, if it came to so many bytes.
    fn scaled_down(self, bytes: usize) -> Self {
        let factor = (MESSAGE_BYTES as f64 / bytes as f64).min(MOST_KEPT);
        Self {
            pods: (self.pods as f64 * factor) as usize,
            containers: (self.containers as f64 * factor) as usize,
        }
    }
}

/// The sizes of what the runtime has yet to send, in its order.
#[derive(Clone, Copy)]
struct Unsent<'a> {
    pods: &'a [usize],
    containers: &'a [usize],
    may_lack_pods: bool,
}

impl Unsent<'_> {
    fn all(self) -> Part {
        Part {
            pods: self.pods.len(),
            containers: self.containers.len(),
        }
    }

    fn bytes_of_next(self, part: Part) -> usize {
        let pods = self.pods.iter().take(part.pods);
        let containers = self.containers.iter().take(part.containers);
        pods.chain(containers).sum()
    }

    fn after(self, part: Part) -> Self {
        Self {
            pods: self.pods.get(part.pods..).unwrap_or_default(),
            containers: self.containers.get(part.containers..).unwrap_or_default(),
            ..self
        }
    }

    /// Whether, in any order, the runtime could panic while it makes its next part. That is no larger than `last`.
    fn may_crash(self, last: Part) -> bool {
        if self.pods.len().min(self.containers.len()) >= FEWEST_OF_EACH {
            return false;
        }
        let unknown_pods = usize::from(self.may_lack_pods) * FEWEST_OBJECTS;
        let mut pods = self.pods.to_vec();
        pods.extend(std::iter::repeat_n(LARGE_POD_BYTES, unknown_pods));
        let pod_bytes = largest_sums(pods, last.pods);
        let container_bytes = largest_sums(self.containers.to_vec(), last.containers);
        for (pods, pod_bytes) in pod_bytes.iter().enumerate() {
            for (containers, container_bytes) in container_bytes.iter().enumerate() {
                let part = Part { pods, containers };
                let bytes = pod_bytes + container_bytes;
                let is_scaled_down = bytes > MESSAGE_BYTES && part.count() > FEWEST_OBJECTS;
                if is_scaled_down && part.scaled_down(bytes).count() < FEWEST_OBJECTS {
                    return true;
                }
            }
        }
        false
    }

    /// The part that the runtime sends next, starting from the last one's size. `None` if it gives up.
    fn next_part(self, last: Part) -> Option<Part> {
        let mut part = last.within(self.all());
        loop {
            let bytes = self.bytes_of_next(part);
            if bytes <= MESSAGE_BYTES {
                return Some(part);
            }
            if part.count() <= FEWEST_OBJECTS {
                return None;
            }
            part = part.scaled_down(bytes);
            if part.count() < FEWEST_OBJECTS {
                part = Part {
                    pods: FEWEST_OF_EACH,
                    containers: FEWEST_OF_EACH,
                };
            }
        }
    }

    /// Whether all of it arrives, at a plugin that breaks off where the runtime could crash.
    fn arrives(mut self) -> bool {
        let mut part = self.all();
        while self.all().count() > 0 {
            if self.may_crash(part) {
                return false;
            }
            match self.next_part(part) {
                // With a part of nothing, the runtime goes round until its time is up.
                Some(next) if next.count() > 0 => part = next,
                _ => return false,
            }
            self = self.after(part);
        }
        true
    }
}

/// The most that 0, 1, 2 and up to `most` of these objects come to.
fn largest_sums(mut sizes: Vec<usize>, most: usize) -> Vec<usize> {
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    let mut sum = 0;
    let sums = sizes.into_iter().take(most).map(|size| {
        sum += size;
        sum
    });
    std::iter::once(0).chain(sums).collect()
}

fn sizes(objects: &[Object]) -> Vec<usize> {
    objects.iter().map(|object| object.bytes).collect()
}

impl NodeState {
    fn objects(&self) -> impl Iterator<Item = &Object> {
        self.pods.iter().chain(&self.containers)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.objects().map(|object| object.bytes).sum()
    }

    /// Whether the runtime could panic before it has sent the plugin anything.
    pub(crate) fn may_crash_at_once(&self) -> bool {
        let mut pods = sizes(&self.pods);
        if self.running_pods() < FEWEST_OF_EACH {
            // The runtime may have too few, whichever of the stopped ones it counts.
            pods.sort_unstable_by(|a, b| b.cmp(a));
            pods.truncate(FEWEST_OF_EACH - 1);
        }
        let with_few_pods = Unsent {
            pods: &pods,
            containers: &sizes(&self.containers),
            may_lack_pods: self.may_lack_pods,
        };
        self.may_crash_after(Part::EVERYTHING) || with_few_pods.may_crash(Part::EVERYTHING)
    }

    fn running_pods(&self) -> usize {
        self.pods.len().saturating_sub(self.stopped_pods)
    }

    /// Whether a gate would decline. It sees only the pods that run, and not their sizes.
    pub(crate) fn would_put_gate_aside(&self) -> bool {
        let as_seen = Unsent {
            pods: &vec![LARGE_POD_BYTES; self.running_pods()],
            containers: &sizes(&self.containers),
            may_lack_pods: true,
        };
        as_seen.may_crash(Part::EVERYTHING)
    }

    /// Whether the runtime could panic over this rest of the state, after it has sent a part of this size.
    pub(crate) fn may_crash_after(&self, last: Part) -> bool {
        let unsent = Unsent {
            pods: &sizes(&self.pods),
            containers: &sizes(&self.containers),
            may_lack_pods: self.may_lack_pods,
        };
        unsent.may_crash(last)
    }

    pub(crate) fn remove(&mut self, ids: &HashSet<&str>) {
        self.pods.retain(|pod| !ids.contains(pod.id.as_str()));
        self.containers
            .retain(|container| !ids.contains(container.id.as_str()));
    }

    /// The same state always has the same forecast.
    pub(crate) fn forecast(&self, version: &str) -> Forecast {
        if !splits(version) {
            return match self.bytes() > super::mux::MAX_MESSAGE_IN {
                true => Forecast::Fails,
                false => Forecast::Succeeds,
            };
        }
        if self.may_crash_at_once() {
            return Forecast::MayCrash;
        }
        if self.bytes() <= MESSAGE_BYTES {
            return Forecast::Succeeds;
        }
        match self.successes_in_trials() {
            0 => Forecast::Fails,
            successes if successes < TRIALS / 2 => Forecast::MostlyFails,
            _ => Forecast::Succeeds,
        }
    }

    fn successes_in_trials(&self) -> usize {
        let mut pods = sizes(&self.pods);
        let mut containers = sizes(&self.containers);
        pods.sort_unstable();
        containers.sort_unstable();
        let mut random = fastrand::Rng::with_seed(0);
        let trial = |_: &usize| {
            random.shuffle(&mut pods);
            random.shuffle(&mut containers);
            let unsent = Unsent {
                pods: &pods,
                containers: &containers,
                may_lack_pods: self.may_lack_pods,
            };
            unsent.arrives()
        };
        (0..TRIALS).filter(trial).count()
    }

    /// Names the pod that is most in the way, and says what to do.
    pub(crate) fn obstacle(&self) -> String {
        let mut by_pod = BTreeMap::<_, usize>::new();
        for object in self.objects() {
            *by_pod.entry(&object.pod).or_default() += object.bytes;
        }
        let Some((pod, bytes)) = by_pod.into_iter().max_by_key(|(_, bytes)| *bytes) else {
            return "the node has no pods".into();
        };
        format!(
            "The largest pod is {pod}, with {} KiB of the {} KiB that NRI has to send to a plugin. \
             Delete it, or give its containers fewer variables (enableServiceLinks: false, less envFrom)",
            bytes >> 10,
            self.bytes() >> 10
        )
    }
}

#[cfg(test)]
mod tests;
