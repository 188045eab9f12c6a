//! Whether a container is too large to be created. Pure.
//!
//! Large containers can keep every plugin from registering with NRI: see `clients::nri::split`.

use super::policy::is_static;
use super::{Cause, Refusal, Verdict};
use crate::clients::nri::Sandbox;
use crate::model::config::Mode;
use crate::model::limits::{INJECTION_ALLOWANCE, SAFE_CONTAINER_BYTES};
use crate::model::pod::{OWN_POD, is_on};

/// What stands for a provider in the log and the metrics.
const NAME: &str = "size";

/// What `nri.maxContainerSize` comes to for this pod.
pub(crate) fn limit_for(pod: &Sandbox, configured: Option<usize>) -> Option<usize> {
    let limit = configured.filter(|_| !is_static(pod))?;
    // No limit may hold up Bookend's own pod, which is small. But any pod's author can set its label.
    match is_on(&pod.labels, OWN_POD) {
        true => Some(limit.max(SAFE_CONTAINER_BYTES)),
        false => Some(limit),
    }
}

/// A container's bytes, as NRI counts them.
#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub own: usize,
    /// What Bookend would add.
    pub added: usize,
}

impl Size {
    /// Has the last word on a container that could otherwise start.
    pub(crate) fn judge(
        self,
        verdict: Verdict<'_>,
        mode: Mode,
        limit: Option<usize>,
    ) -> Verdict<'_> {
        let Verdict::Start(mut admission) = verdict else {
            return verdict;
        };
        let refusal = |reason| Refusal {
            provider: NAME,
            cause: Cause::Invalid,
            reason,
        };
        if let Some(reason) = self.made_unsafe_by_bookend() {
            return Verdict::Refuse(vec![refusal(reason)]);
        }
        match (self.over_operators_limit(limit), mode) {
            (Some(reason), Mode::Enforce) => return Verdict::Refuse(vec![refusal(reason)]),
            (Some(reason), Mode::Observe) => admission.would_refuse.push(refusal(reason)),
            _ => {}
        }
        Verdict::Start(admission)
    }

    fn kibibytes(self) -> usize {
        (self.own + self.added).div_ceil(1024)
    }

    /// `limit` is `nri.maxContainerSize`.
    pub(crate) fn over_operators_limit(self, limit: Option<usize>) -> Option<String> {
        let limit = limit.filter(|limit| self.own + self.added > *limit)?;
        Some(format!(
            "its variables, arguments and labels come to {} KiB, and nri.maxContainerSize allows {} KiB; \
             set enableServiceLinks: false, or use less envFrom",
            self.kibibytes(),
            limit >> 10
        ))
    }

    /// A container that is large by itself still gets an identity, which is small.
    fn made_unsafe_by_bookend(self) -> Option<String> {
        let is_unsafe = self.own + self.added > SAFE_CONTAINER_BYTES;
        (is_unsafe && self.added > INJECTION_ALLOWANCE).then(|| {
            format!(
                "the {} KiB that Bookend would add bring it to {} KiB, and over {} KiB it can keep plugins from \
                 registering with containerd; give it large secrets as files",
                self.added.div_ceil(1024),
                self.kibibytes(),
                SAFE_CONTAINER_BYTES >> 10
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(own: usize, added: usize) -> Size {
        Size {
            own: own << 10,
            added: added << 10,
        }
    }

    #[test]
    fn bookend_adds_much_only_to_a_container_that_stays_safe() {
        for (own, added, is_refused) in [
            (5, 435, false),
            (5, 436, true),
            (960, 2, false),
            (960, 13, true),
        ] {
            let refusal = size(own, added).made_unsafe_by_bookend();
            assert_eq!(refusal.is_some(), is_refused, "{own} and {added}");
        }
    }

    #[test]
    fn the_operators_limit_refuses_only_where_bookend_enforces() {
        let judge =
            |mode| size(99, 2).judge(Verdict::Start(Default::default()), mode, Some(1 << 16));
        assert!(matches!(judge(Mode::Enforce), Verdict::Refuse(_)));
        assert!(
            matches!(judge(Mode::Observe), Verdict::Start(start) if start.would_refuse.len() == 1)
        );
        assert_eq!(judge(Mode::Drain), Verdict::Start(Default::default()));
    }

    #[test]
    fn only_a_static_pod_has_no_limit() {
        let limit = Some(32 << 10);
        let mut pod = Sandbox::default();
        assert_eq!(limit_for(&pod, limit), limit);
        pod.labels.insert(OWN_POD.into(), "true".into());
        assert_eq!(limit_for(&pod, limit), Some(SAFE_CONTAINER_BYTES));
        assert_eq!(limit_for(&pod, None), None);
        let source = "kubernetes.io/config.source";
        pod.annotations.insert(source.into(), "file".into());
        assert_eq!(limit_for(&pod, limit), None);
    }

    #[test]
    fn the_operators_limit_counts_what_bookend_adds() {
        assert_eq!(size(2000, 0).over_operators_limit(None), None);
        assert_eq!(size(99, 1).over_operators_limit(Some(100 << 10)), None);
        let refusal = size(99, 2).over_operators_limit(Some(100 << 10)).unwrap();
        assert!(refusal.contains("101 KiB, and nri.maxContainerSize allows 100 KiB"));
    }
}
