//! May this container start, and with what. Pure.
//!
//! The daemon and the gate both call [`admit`]. It only gives a verdict: to log it, to count it
//! and to carry it out is the caller's job.

pub(crate) mod given;
pub(crate) mod hold;
pub(crate) mod one_try;
pub(crate) mod policy;
mod policy_v1;
pub(crate) mod preparation;
pub(crate) mod size;
pub(crate) mod wrap;

use std::time::Duration;

use self::hold::Hold;
use self::policy::Need;
use self::preparation::{Preparation, Step};
use self::wrap::Wrap;
use crate::model::config::Mode;
use crate::model::pod::Pod;
use crate::model::time::Moment;
use crate::providers::plan::Injection;
use crate::providers::questions::Questions;

/// How long a pod outside the `failClosed` namespaces waits for a ServiceAccount that is slow to be read.
const ACCOUNT_WAIT: Duration = Duration::from_secs(10);

/// A container that is being created.
#[derive(Default)]
pub(crate) struct Request<'a> {
    pub container: &'a str,
    /// The id of its sandbox.
    pub sandbox: &'a str,
    pub mode: Mode,
    pub now: Moment,
    /// Why the pod itself cannot be read, if that is so.
    pub outage: Option<&'a str>,
    /// The time since one of the pod's containers was first refused.
    pub waited: Duration,
    /// A container that comes earlier in the pod, and that is still waiting for its first start.
    pub behind: Option<&'a str>,
    /// What the pod's wait for its sidecars asks of it.
    pub hold: Hold,
    pub wrap: Wrap,
    /// What a keeper has to know of this start. The gate has no keepers, and leaves it out.
    pub questions: Option<&'a Questions>,
    /// Kubelet would not try this restart again, and there is no time left to wait for the keepers.
    pub is_last_chance: bool,
}

/// What is known of one provider for this pod.
pub(crate) struct ProviderState<'a> {
    pub name: &'a str,
    /// What the pod's labels and annotations suggest. It counts only while there is no plan.
    pub need: Need,
    pub preparation: &'a Preparation,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict<'a> {
    Start(Admission<'a>),
    Refuse(Vec<Refusal<'a>>),
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Admission<'a> {
    pub injections: Vec<Injected<'a>>,
    /// What `enforce` would have done, in `observe` mode.
    pub would_inject: Vec<Injected<'a>>,
    pub would_refuse: Vec<Refusal<'a>>,
    /// The providers that give this container nothing.
    pub passed_over: Vec<Skipped<'a>>,
    /// The providers that it starts without, because its ServiceAccount has not been read.
    pub unchecked: Vec<Skipped<'a>>,
    /// The providers among `injections` that give it its last run's values.
    pub outdated: Vec<&'a str>,
    /// How its program is kept from running before the sidecars are ready.
    pub hold: Hold,
    /// Whether it gets the init that keeps a sidecar alive.
    pub wrap: Wrap,
}

/// What one provider gives the container.
#[derive(Debug, PartialEq)]
pub(crate) struct Injected<'a> {
    pub provider: &'a str,
    pub injection: &'a Injection,
    pub reason: &'a str,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Skipped<'a> {
    pub provider: &'a str,
    pub reason: &'a str,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Refusal<'a> {
    pub provider: &'a str,
    pub cause: Cause,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Cause {
    /// Work is in flight.
    NotReady,
    /// Something that the work depends on is failing.
    Failing,
    /// The pod asks for what it cannot have.
    Invalid,
    /// An earlier container has to start first.
    Order,
    /// The pod's sidecars are not ready.
    Sidecars,
}

impl Cause {
    /// Its name in the metrics.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::NotReady => "not_ready",
            Self::Failing => "failing",
            Self::Invalid => "invalid",
            Self::Order => "order",
            Self::Sidecars => "waiting",
        }
    }
}

impl Verdict<'_> {
    /// Whether only work in flight stands in the container's way, so that a short wait may let it start.
    pub(crate) fn is_worth_waiting(&self) -> bool {
        match self {
            Self::Start(_) => false,
            Self::Refuse(refusals) => refusals
                .iter()
                .all(|refusal| refusal.cause == Cause::NotReady),
        }
    }
}

pub(crate) fn admit<'a>(request: &Request<'a>, providers: &[ProviderState<'a>]) -> Verdict<'a> {
    let mut admission = Admission::default();
    let mut refusals = Vec::new();
    for state in providers {
        let provider = state.name;
        // A plan that is stored is carried out, whatever the mode has become since.
        let only_observes = request.mode == Mode::Observe && state.preparation.keeping().is_none();
        let (cause, reason) = match state.preparation.step(request, state.need) {
            Step::Nothing(reason) => {
                admission.passed_over.push(Skipped { provider, reason });
                continue;
            }
            Step::Inject { injection, reason } => {
                let list = if only_observes {
                    &mut admission.would_inject
                } else {
                    &mut admission.injections
                };
                list.push(Injected {
                    provider,
                    injection,
                    reason,
                });
                continue;
            }
            Step::Repeat { injection, reason } => {
                admission.outdated.push(provider);
                admission.injections.push(Injected {
                    provider,
                    injection,
                    reason,
                });
                continue;
            }
            Step::Wait(Cause::NotReady, reason) => match request.outage {
                Some(outage) => (Cause::Failing, outage),
                None => (Cause::NotReady, reason),
            },
            Step::Wait(cause, reason) => (cause, reason),
        };
        // A read that is only slow is no reason to start yet, since the account may have a role.
        let has_waited_enough = cause == Cause::Failing || request.waited >= ACCOUNT_WAIT;
        if state.need == Need::Maybe && state.preparation.plan().is_none() && has_waited_enough {
            admission.unchecked.push(Skipped { provider, reason });
            continue;
        }
        let list = if only_observes {
            &mut admission.would_refuse
        } else {
            &mut refusals
        };
        list.push(Refusal {
            provider,
            cause,
            reason: reason.into(),
        });
    }
    // A wait for the sidecars begins only when nothing else is in the way, since its time-out counts from then.
    if refusals.is_empty() {
        refusals.extend(refusal_for_sidecars(request));
    }
    if !refusals.is_empty() {
        return Verdict::Refuse(refusals);
    }
    admission.hold = request.hold.clone();
    admission.wrap = request.wrap.clone();
    let keeps_order = request.mode != Mode::Observe && !matches!(request.hold, Hold::Fail(_));
    match request.behind.filter(|_| keeps_order) {
        Some(earlier) => Verdict::Refuse(vec![Refusal {
            provider: "order",
            cause: Cause::Order,
            reason: format!("{earlier} comes first in the pod, and is still waiting"),
        }]),
        None => Verdict::Start(admission),
    }
}

fn refusal_for_sidecars<'a>(request: &Request<'a>) -> Option<Refusal<'a>> {
    let has_waited_enough = request.outage.is_some() || request.waited >= ACCOUNT_WAIT;
    let must_wait =
        |need: &Need| request.mode != Mode::Observe && !(*need == Need::Maybe && has_waited_enough);
    let unread = || match request.outage {
        Some(outage) => (Cause::Failing, outage),
        None => (Cause::NotReady, "the pod has not been read yet"),
    };
    let (cause, reason) = match (&request.hold, &request.wrap) {
        (Hold::ByRefusal(reason), _) => (Cause::Sidecars, reason.as_str()),
        (Hold::Unknown(need), _) if must_wait(need) => unread(),
        (_, Wrap::Unknown(need)) if must_wait(need) => unread(),
        _ => return None,
    };
    Some(Refusal {
        provider: hold::NAME,
        cause,
        reason: reason.into(),
    })
}

/// The refused container that this one has to let start first. `refused` is in the order of the refusals.
///
/// When one container is refused, kubelet goes on to the next. But pods count on their order, for
/// a proxy to come first.
pub(crate) fn first_in_line<'a>(
    refused: impl IntoIterator<Item = &'a String, IntoIter: Clone>,
    pod: Option<&Pod>,
    container: &str,
) -> Option<&'a str> {
    let mut refused = refused.into_iter();
    let found = match pod {
        Some(pod) => {
            let mut earlier = pod
                .all_containers()
                .take_while(|other| other.name != container);
            earlier.find_map(|other| refused.clone().find(|name| **name == other.name))
        }
        None => refused.next().filter(|name| *name != container),
    };
    found.map(String::as_str)
}

#[cfg(test)]
mod tests;
