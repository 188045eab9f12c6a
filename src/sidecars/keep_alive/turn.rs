//! Whether a sidecar's stop signal is part of the pod's end, and if so, when the sidecar's turn comes. Pure.
//!
//! The runtime does not tell why kubelet stops a container, and the API server shows only a deletion and a deadline in
//! time. So any other stop counts as the pod's end only where kubelet can have no reason to stop that sidecar alone.

use std::time::Duration;

use super::orders::LAST_CALL;
use crate::model::limits;
use crate::model::pod::{Container, Meta};
use crate::model::runs::{Run, State};
use crate::model::time::Moment;
use crate::sidecars::catalogue::Kind;
use crate::sidecars::classify::Roles;
use crate::sidecars::ending::Facts;

/// What the API server says when it is asked, which may be ahead of the watch.
#[derive(Debug, Default)]
pub(crate) struct News {
    pub pod: Option<Meta>,
    pub is_node_shutting_down: bool,
}

/// One sidecar that runs behind the init.
#[derive(Clone, Copy)]
pub(crate) struct Situation<'a> {
    pub facts: Facts<'a>,
    pub roles: &'a Roles,
    pub sidecar: &'a Container,
    pub run: &'a Run,
    /// When its init reported the stop signal.
    pub signalled: Option<Moment>,
    /// Asked for since then.
    pub news: Option<&'a News>,
    pub now: Moment,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Turn {
    /// The init needs no orders yet.
    NotAsked,
    NeedsNews,
    Hold {
        reason: String,
        /// When its turn comes, if nothing else happens.
        until: Option<Moment>,
        /// From its signal until kubelet's SIGKILL.
        grace_period: Duration,
    },
    Release(&'static str),
}

/// What kubelet gives the pod's containers.
struct Allowance {
    grace_period: Duration,
    /// Known for a deletion and for a deadline.
    ends: Option<Moment>,
}

fn seconds(count: i64) -> Duration {
    Duration::from_secs(count.try_into().unwrap_or(0))
}

impl<'a> Situation<'a> {
    /// The pod's metadata, if either source shows that it is being deleted.
    pub(crate) fn deletion(&self) -> Option<&'a Meta> {
        let watched = Some(&self.facts.pod.metadata);
        let asked = self.news.and_then(|news| news.pod.as_ref());
        let mut sources = watched.into_iter().chain(asked);
        sources.find(|meta| meta.deletion_timestamp.is_some())
    }

    /// Set where the whole pod is known to be ending.
    fn known_end(&self) -> Option<Allowance> {
        let pod = self.facts.pod;
        let grace_period = pod.grace_period();
        if let Some(meta) = self.deletion() {
            let given = meta.deletion_grace_period_seconds.map(seconds);
            return Some(Allowance {
                grace_period: given.unwrap_or(grace_period).min(limits::STOP_WAIT),
                ends: meta.deletion_timestamp.as_deref().and_then(Moment::parse),
            });
        }
        let deadline = pod.deadline().filter(|deadline| *deadline <= self.now);
        let has_lost_sandbox = self.facts.observed.sandbox.as_ref() != Some(&self.run.sandbox);
        let is_shutdown = self.news.is_some_and(|news| news.is_node_shutting_down);
        (deadline.is_some() || has_lost_sandbox || is_shutdown).then(|| Allowance {
            grace_period,
            ends: deadline.map(|deadline| deadline.plus(grace_period)),
        })
    }

    fn why_alone(&self) -> Option<&'static str> {
        let sidecar = self.sidecar;
        let report = self.facts.report_of(self.run);
        let has_started = report.is_some_and(|status| status.started);
        let mut resize_policies = sidecar.resize_policy.iter();
        if sidecar.image_may_have_changed {
            Some("its image may have been changed")
        } else if sidecar.startup_probe.is_some() && !has_started {
            Some("its startup probe may have failed")
        } else if sidecar.lifecycle.post_start.is_some() && !has_started {
            Some("its postStart hook may have failed")
        } else if sidecar.liveness_probe.is_some() {
            Some("its liveness probe may have failed")
        } else if resize_policies.any(|policy| policy.restart_policy == "RestartContainer") {
            Some("it may have been resized")
        } else {
            None
        }
    }

    pub(crate) fn turn(&self) -> Turn {
        match (self.known_end(), self.signalled, self.why_alone()) {
            (Some(allowance), ..) => self.turn_at_end(&allowance),
            (None, None, _) => Turn::NotAsked,
            (None, Some(_), Some(_)) if self.news.is_none() => Turn::NeedsNews,
            (None, Some(_), Some(why)) => Turn::Release(why),
            (None, Some(_), None) => self.turn_at_end(&Allowance {
                grace_period: self.facts.pod.grace_period(),
                ends: None,
            }),
        }
    }

    fn turn_at_end(&self, allowance: &Allowance) -> Turn {
        // Kubelet takes the time of the sidecar's own preStop hook from what follows the signal.
        let hook = self.sidecar.lifecycle.pre_stop.as_deref();
        let sleep = hook.and_then(|hook| hook.sleep.as_ref());
        let sleep = Duration::from_secs(sleep.map_or(0, |sleep| sleep.seconds));
        let last_call = allowance.ends.filter(|_| hook.is_some());
        let last_call = last_call.map(|end| end.minus(LAST_CALL));
        if last_call.is_some_and(|at| at <= self.now) {
            return Turn::Release("the grace period is nearly over");
        }
        let (reason, due) = match self.due() {
            // Kubelet may still be starting a main container, and signals nothing before it has finished that. An init that
            // cannot report its signal passes it on by itself.
            Ok(due) if due <= self.now && self.signalled.is_none() => return Turn::NotAsked,
            Ok(due) if due <= self.now => return Turn::Release("its turn has come"),
            Ok(due) => ("its delay is not over".into(), Some(due)),
            Err(running) => (format!("{running} is still running"), None),
        };
        Turn::Hold {
            reason,
            until: due.into_iter().chain(last_call).min(),
            grace_period: allowance.grace_period.saturating_sub(sleep),
        }
    }

    /// When its delay is over, or the container that has to exit first.
    fn due(&self) -> Result<Moment, &'a str> {
        let members = &self.roles.members;
        let own = members.iter().find(|one| one.name == self.sidecar.name);
        let Some(own) = own.and_then(|member| member.manner) else {
            return Ok(self.now);
        };
        let mut mains_ended = Moment(0);
        let mains = members.iter().filter(|member| member.kind == Kind::Main);
        let earlier = members
            .iter()
            .filter(|member| member.manner.is_some_and(|other| other.order < own.order));
        for member in mains.chain(earlier) {
            let run = self.facts.observed.runs.get(&member.name);
            match run.map(|run| run.state) {
                Some(State::Running { .. } | State::Unknown) => return Err(&member.name),
                Some(State::Exited { at, .. }) if member.kind == Kind::Main => {
                    mains_ended = mains_ended.max(at);
                }
                _ => {}
            }
        }
        Ok(mains_ended.plus(own.delay))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::Pod;
    use crate::model::pod::tests::from_yaml;
    use crate::model::runs::Observed;
    use crate::sidecars::classify::classify;

    const DELETED: &str =
        "deletionTimestamp: '1970-01-01T00:01:00Z', deletionGracePeriodSeconds: 50";
    const PROBED: &str = "livenessProbe: {}";

    /// At second 20, in a pod that has `app`, `fluent-bit` and `istio-proxy`.
    #[derive(Default)]
    struct Case {
        metadata: &'static str,
        spec: &'static str,
        proxy: &'static str,
        /// Those that have exited, each with its second.
        exited: &'static [(&'static str, u64)],
        is_signalled: bool,
        news: Option<News>,
    }

    impl Case {
        fn turn(&self, name: &str) -> String {
            let Self {
                metadata,
                spec,
                proxy,
                ..
            } = self;
            let pod: Pod = from_yaml(&format!(
                "{{metadata: {{{metadata}}}, status: {{startTime: '1970-01-01T00:00:05Z'}},
                  spec: {{containers: [{{name: app}}, {{name: fluent-bit}}, {{name: istio-proxy, {proxy}}}], {spec}}}}}"
            ));
            let run = |container: &Container| {
                let exit = self.exited.iter().find(|exit| exit.0 == container.name);
                let state = match exit {
                    Some((_, second)) => State::Exited {
                        code: 0,
                        at: Moment(second * 1000),
                    },
                    None => State::Running { since: Moment(0) },
                };
                let id = container.name.clone();
                let sandbox = String::new();
                (id.clone(), Run { id, sandbox, state })
            };
            let observed = Observed {
                sandbox: Some(String::new()),
                runs: pod.spec.containers.iter().map(run).collect(),
            };
            let situation = Situation {
                facts: Facts {
                    pod: &pod,
                    reported: &[],
                    observed: &observed,
                },
                roles: &classify(&pod, &Default::default()),
                sidecar: pod.container(name).unwrap(),
                run: &observed.runs[name],
                signalled: self.is_signalled.then_some(Moment(10_000)),
                news: self.news.as_ref(),
                now: Moment(20_000),
            };
            match situation.turn() {
                Turn::Hold {
                    reason,
                    until,
                    grace_period,
                } => {
                    let until = until.map(|at| format!(", until {}", at.0 / 1000));
                    format!("{reason}, of {grace_period:?}{}", until.unwrap_or_default())
                }
                Turn::Release(why) => why.into(),
                other => format!("{other:?}"),
            }
        }
    }

    #[test]
    fn at_a_deletion_sidecars_follow_the_mains_in_their_order_and_with_their_delays() {
        let come = "its turn has come";
        let shipper_runs = "fluent-bit is still running, of 50s";
        for (exited, shipper, proxy) in [
            (
                &[][..],
                "app is still running, of 50s",
                "app is still running, of 50s",
            ),
            (
                &[("app", 18)],
                "its delay is not over, of 50s, until 23",
                shipper_runs,
            ),
            (&[("app", 15)], come, shipper_runs),
            (&[("app", 15), ("fluent-bit", 20)], come, come),
        ] {
            let case = Case {
                metadata: DELETED,
                exited,
                is_signalled: true,
                ..Case::default()
            };
            assert_eq!(case.turn("fluent-bit"), shipper);
            assert_eq!(case.turn("istio-proxy"), proxy);
        }
    }

    #[test]
    fn no_sidecar_is_released_while_kubelet_may_still_be_starting_a_main() {
        let case = Case {
            metadata: DELETED,
            exited: &[("app", 1)],
            ..Case::default()
        };
        assert_eq!(case.turn("fluent-bit"), "NotAsked");
    }

    #[test]
    fn a_signal_that_may_be_for_the_sidecar_alone_is_passed_on() {
        for (proxy, want) in [
            (PROBED, "liveness probe"),
            ("startupProbe: {}", "startup probe"),
            ("lifecycle: {postStart: {}}", "postStart hook"),
            ("imageMayHaveChanged: true", "image"),
            (
                "resizePolicy: [{restartPolicy: RestartContainer}]",
                "resized",
            ),
        ] {
            let mut case = Case {
                proxy,
                ..Case::default()
            };
            assert_eq!(case.turn("istio-proxy"), "NotAsked");
            case.is_signalled = true;
            assert_eq!(case.turn("istio-proxy"), "NeedsNews");
            case.news = Some(News::default());
            assert!(case.turn("istio-proxy").contains(want), "{proxy}");
        }
    }

    #[test]
    fn any_other_signal_is_the_pods_end() {
        let deleted = News {
            pod: Some(from_yaml(&format!("{{{DELETED}}}"))),
            ..News::default()
        };
        let shutdown = News {
            is_node_shutting_down: true,
            ..News::default()
        };
        let held = "app is still running, of 30s";
        for (proxy, spec, news, want) in [
            ("readinessProbe: {}", "", None, held),
            (PROBED, "", Some(deleted), "app is still running, of 50s"),
            (PROBED, "", Some(shutdown), held),
            (PROBED, "activeDeadlineSeconds: 15", None, held),
            (PROBED, "activeDeadlineSeconds: 16", None, "NeedsNews"),
        ] {
            let case = Case {
                spec,
                proxy,
                is_signalled: true,
                news,
                ..Case::default()
            };
            assert_eq!(case.turn("istio-proxy"), want, "{proxy} {spec}");
        }
    }

    #[test]
    fn the_sidecars_own_hook_counts_against_the_grace_period() {
        let exec = "lifecycle: {preStop: {exec: {}}}";
        let sleep = "lifecycle: {preStop: {sleep: {seconds: 10}}}";
        let nearly_over = "deletionTimestamp: '1970-01-01T00:00:22Z'";
        for (metadata, proxy, want) in [
            (DELETED, exec, "app is still running, of 50s, until 58"),
            (nearly_over, exec, "the grace period is nearly over"),
            // With no hook the init's own clock is the better one.
            (nearly_over, "", "app is still running, of 30s"),
            ("", sleep, "app is still running, of 20s"),
        ] {
            let case = Case {
                metadata,
                proxy,
                is_signalled: true,
                ..Case::default()
            };
            assert_eq!(case.turn("istio-proxy"), want);
        }
    }
}
