//! A pod's token file: whose it is, and when it is replaced.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::access::Access;
use crate::model::pod::Pod;
use crate::model::time::Moment;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct TokenFile {
    pub audience: String,
    pub seconds: u64,
    /// Relative to the pod's folder.
    pub file: String,
    pub access: Access,
}

impl TokenFile {
    pub fn new(pod: &Pod, audience: &str, seconds: u64, file: &str) -> Self {
        Self {
            audience: audience.into(),
            seconds,
            file: file.into(),
            access: access(pod),
        }
    }
}

/// The mode and owner that kubelet gives a projected token.
pub(super) fn access(pod: &Pod) -> Access {
    // NRI's mounts are not id-mapped, so in a user namespace the file is nobody's. Only the pod can reach its folder.
    if pod.in_user_namespace() {
        return Access {
            mode: 0o644,
            user: 0,
            group: 0,
        };
    }
    let security = &pod.spec.security_context;
    let mut users = pod
        .all_containers()
        .map(|c| c.security_context.run_as_user.or(security.run_as_user));
    let common = users
        .next()
        .flatten()
        .filter(|first| users.all(|user| user == Some(*first)));
    let mode = match (common, security.fs_group) {
        (_, Some(_)) => 0o640,
        (Some(_), None) => 0o600,
        (None, None) => 0o644,
    };
    Access {
        mode,
        user: common.unwrap_or(0),
        group: security.fs_group.unwrap_or(0),
    }
}

/// The life of the token that is in place.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Life {
    pub issued: Moment,
    pub expires: Moment,
}

impl Life {
    /// When to replace it: at 80% of the life that was granted or at `max_age`, whichever is first, less up to a
    /// twentieth so that pods which started together drift apart. `jitter` is from 0 to 1.
    pub fn refresh_at(self, max_age: Duration, jitter: f64) -> Moment {
        // A clock far ahead of the API server's makes every token look expired, and must not make us ask without pause.
        let life = self.expires.since(self.issued).max(Duration::from_secs(60));
        self.issued
            .plus(life.mul_f64(0.8).min(max_age).mul_f64(1.0 - jitter / 20.0))
    }

    /// The earliest that a daemon which has just started replaces it. After an outage every node's tokens are overdue
    /// at once, so this spreads them over up to two minutes, as far as the life that is left allows.
    pub fn not_before(self, now: Moment, jitter: f64) -> Moment {
        now.plus(
            (self.expires.since(now) / 10)
                .min(Duration::from_secs(120))
                .mul_f64(jitter),
        )
    }

    /// The same, but spread over no more than `max_age`, within which every token is asked for again anyway.
    pub(crate) fn not_before_within(self, max_age: Duration, now: Moment, jitter: f64) -> Moment {
        let latest = now.plus(max_age.mul_f64(jitter));
        self.not_before(now, jitter).min(latest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;

    #[test]
    fn a_new_daemon_spreads_overdue_tokens_over_no_more_than_their_maximum_age() {
        let life = Life {
            issued: Moment(0),
            expires: Moment(3_600_000),
        };
        let earliest =
            |seconds| life.not_before_within(Duration::from_secs(seconds), Moment(0), 0.5);
        assert_eq!(earliest(10), Moment(5000));
        assert_eq!(earliest(86_400), Moment(60_000));
    }

    #[test]
    fn modes_and_owners_are_kubelets() {
        let user = |n| format!("{{securityContext: {{runAsUser: {n}}}}}");
        for (spec, mode, owner, group) in [
            ("containers: [{}]".to_owned(), 0o644, 0, 0),
            (
                "securityContext: {runAsUser: 7}, containers: [{}, {}]".into(),
                0o600,
                7,
                0,
            ),
            (
                format!("containers: [{}, {}]", user(7), user(7)),
                0o600,
                7,
                0,
            ),
            (
                format!("containers: [{}], initContainers: [{}]", user(7), user(8)),
                0o644,
                0,
                0,
            ),
            (format!("containers: [{}, {{}}]", user(7)), 0o644, 0, 0),
            (
                "securityContext: {fsGroup: 9}, containers: [{}]".into(),
                0o640,
                0,
                9,
            ),
            (
                "securityContext: {runAsUser: 7, fsGroup: 9}, containers: [{}]".into(),
                0o640,
                7,
                9,
            ),
            (
                "hostUsers: false, securityContext: {runAsUser: 7}, containers: [{}]".into(),
                0o644,
                0,
                0,
            ),
        ] {
            assert_eq!(
                access(&from_yaml(&format!("spec: {{{spec}}}"))),
                Access {
                    mode,
                    user: owner,
                    group
                },
                "{spec}"
            );
        }
    }

    #[test]
    fn overdue_tokens_are_spread_out_but_never_past_their_end() {
        let wait = |left: u64| {
            Life {
                issued: Moment(0),
                expires: Moment(5000 + left * 1000),
            }
            .not_before(Moment(5000), 1.0)
            .since(Moment(5000))
        };
        assert_eq!(
            [7200, 600, 0].map(|left| wait(left).as_secs()),
            [120, 60, 0]
        );
    }

    #[test]
    fn refresh_comes_at_four_fifths_of_the_granted_life() {
        let day = Duration::from_secs(86_400);
        let life = |seconds: u64| Life {
            issued: Moment(1000),
            expires: Moment(1000 + seconds * 1000),
        };
        let after = |seconds, jitter| {
            life(seconds)
                .refresh_at(day, jitter)
                .since(Moment(1000))
                .as_secs()
        };
        assert_eq!(
            [
                after(3600, 0.0),
                after(3600, 1.0),
                after(864_000, 0.0),
                after(0, 0.0)
            ],
            [2880, 2736, 86_400, 48]
        );
    }
}
