//! What the daemon knows of one sidecar that is to be kept alive, and the orders that it has given.

use std::fmt;
use std::time::Duration;

use anyhow::Result;

use crate::clients::cri::{Run, State};
use crate::daemon::metrics::Metrics;
use crate::host::store::Folder;
use crate::model::config::ExitCode;
use crate::model::time::Moment;
use crate::sidecars::keep_alive::orders::{Hold, Orders};
use crate::sidecars::keep_alive::turn::{Situation, Turn};

/// How long an init goes on holding a signal with no daemon. It covers a daemon's restart.
const HOLD_LEASE: Duration = Duration::from_secs(10);
const RENEWAL_PERIOD: Duration = Duration::from_secs(2);
/// A sidecar that outlives its grace period by this much was not being stopped by kubelet.
const SIGNAL_OUTLIVED: Duration = Duration::from_secs(5);

/// Whether a run has the init, or why not.
pub(super) enum Kept {
    Yes { stop_signal: i32 },
    No(String),
}

pub(super) struct Sidecar {
    pub name: String,
    /// The id of the run that is running.
    run: Option<(String, Kept)>,
    orders: Orders,
    /// As they are in the pod's folder.
    saved: Orders,
    /// Why its signal is held.
    held: Option<String>,
}

impl Sidecar {
    pub(super) fn load(folder: &Folder, index: u16, name: &str) -> Self {
        let saved = Orders::load(folder, index);
        Self {
            name: name.into(),
            run: None,
            orders: saved.clone(),
            saved,
            held: None,
        }
    }

    pub(super) fn has_had_orders(&self) -> bool {
        !self.saved.run.is_empty()
    }

    pub(super) fn run(&self) -> Option<&str> {
        self.run.as_ref().map(|(id, _)| id.as_str())
    }

    pub(super) fn has_init(&self) -> bool {
        matches!(self.run, Some((_, Kept::Yes { .. })))
    }

    /// `None` while it is not running.
    pub(super) fn is_kept(&self) -> Option<bool> {
        self.run.as_ref().map(|_| self.has_init())
    }

    pub(super) fn is_held(&self) -> bool {
        self.held.is_some()
    }

    pub(super) fn restarts(&self) -> u32 {
        self.orders.restarts_so_far
    }

    pub(super) fn begin_run(&mut self, run: Option<(&str, Kept)>) {
        self.held = None;
        if let Some((id, Kept::Yes { stop_signal })) = &run
            && *id != self.orders.run
        {
            self.orders = Orders {
                run: (*id).into(),
                stop_signal: Some(*stop_signal),
                signalled: self.orders.signalled,
                restarts_so_far: self.orders.restarts_so_far,
                ..Orders::default()
            };
        }
        self.run = run.map(|(id, kept)| (id.into(), kept));
    }

    /// Gives the count so far.
    pub(super) fn note_restart(&mut self) -> u32 {
        self.orders.restarts_so_far = self.orders.restarts_so_far.saturating_add(1);
        self.orders.restarts_so_far
    }

    pub(super) fn note_signal(&mut self, now: Moment) {
        self.orders.signalled = Some(now);
    }

    /// When this run's init reported its stop signal. A report does not name its run, and may be false.
    pub(super) fn signalled(&self, run: &Run, now: Moment, grace: Duration) -> Option<Moment> {
        let State::Running { since } = run.state else {
            return None;
        };
        let is_current = |at: &Moment| *at >= since && now < at.plus(grace + SIGNAL_OUTLIVED);
        self.orders.signalled.filter(is_current)
    }

    pub(super) fn order(
        &mut self,
        situation: &Situation<'_>,
        turn: &Turn,
        is_planned: bool,
        metrics: &Metrics,
    ) {
        let pod = situation.facts.pod;
        let container = &self.name;
        let mut members = situation.roles.members.iter();
        let member = members.find(|member| member.name == *container);
        let manner = member.and_then(|member| member.manner);
        let is_neutral = manner.is_some_and(|manner| manner.exit_code == ExitCode::Neutral);
        let orders = &mut self.orders;
        orders.stands_down = !is_planned;
        orders.exits_zero = is_planned && is_neutral && situation.deletion().is_some();
        let was_released = std::mem::take(&mut orders.releases);
        let earlier = orders.hold.take();
        self.held = None;
        match turn {
            _ if !is_planned => {}
            Turn::NotAsked | Turn::NeedsNews => {}
            Turn::Release(reason) => {
                orders.releases = true;
                if !was_released {
                    let pod = pod.full_name();
                    tracing::info!(pod, container, reason, "passing the stop signal on");
                }
            }
            Turn::Hold {
                reason,
                until,
                grace_period,
            } => {
                if earlier.is_none() {
                    metrics.held_signal(&pod.metadata.namespace);
                    let pod = pod.full_name();
                    tracing::info!(pod, container, reason, "holding the stop signal");
                }
                let lease = lease(earlier, situation.now);
                orders.hold = Some(Hold {
                    until: until.map_or(lease, |until| until.min(lease)),
                    grace_period: *grace_period,
                });
                self.held = Some(reason.clone());
            }
        }
    }

    pub(super) fn save(&mut self, folder: &Folder, index: u16, context: &str) -> Result<()> {
        if self.orders != self.saved {
            self.orders.save(folder, index, context)?;
            self.saved = self.orders.clone();
        }
        Ok(())
    }
}

/// When a hold runs out. One that is still fresh stands, so that its file is not written at every look.
fn lease(earlier: Option<Hold>, now: Moment) -> Moment {
    let renewed = now.plus(HOLD_LEASE);
    let standing = earlier.map(|hold| hold.until);
    let fresh = standing.filter(|until| renewed.since(*until) < RENEWAL_PERIOD);
    fresh.unwrap_or(renewed)
}

impl fmt::Display for Sidecar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        match (&self.run, &self.held) {
            (None, _) => write!(f, "{name} is not running"),
            (Some((_, Kept::No(why))), _) => write!(f, "{name} is NOT kept alive: {why}"),
            _ if self.orders.stands_down => write!(f, "{name} is no longer kept alive"),
            (_, Some(why)) => write!(f, "{name} waits for its stop signal: {why}"),
            (_, None) => write!(f, "{name} is kept alive"),
        }
    }
}
