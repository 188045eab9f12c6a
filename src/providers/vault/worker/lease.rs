//! When a Vault token or secret is next due, and whether to renew it then or to replace it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::limits;
use crate::model::time::Moment;
use crate::providers::vault::secrets::Secrets;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Lease {
    pub due: Moment,
    /// Whether to renew it when it is due. Otherwise it is replaced.
    pub renew: bool,
    /// When it stops working, if it ever does.
    pub ends: Option<Moment>,
    /// The seconds that it was first granted for.
    pub first: u64,
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count.min(u32::MAX.into()))
}

/// Whether the answer is a static role's password that Vault should have rotated by now, and has not.
pub(crate) fn is_overdue_for_rotation(answer: &Value) -> bool {
    let data = &answer["data"];
    let rotates = !data["rotation_period"].is_null() || !data["rotation_schedule"].is_null();
    rotates && data["ttl"] == 0 && answer["lease_id"].as_str().is_none_or(str::is_empty)
}

impl Lease {
    /// A token or a renewable secret that has `ttl` seconds left.
    pub fn granted(now: Moment, ttl: u64, first: u64, renewable: bool) -> Self {
        Self::with_jitter(now, ttl, first, renewable, 0.5)
    }

    /// As the agent does, this keeps a grace of 10 to 20% of the first life, by `jitter` from 0 to 1. The lease is due
    /// after two thirds of what is left and a third of the grace. A renewal that leaves no more than four times the
    /// grace means that it is near its maximum life, and it is then replaced at once.
    pub(crate) fn with_jitter(
        now: Moment,
        ttl: u64,
        first: u64,
        renewable: bool,
        jitter: f64,
    ) -> Self {
        if first == 0 {
            return Self {
                due: Moment::NEVER,
                renew: false,
                ends: None,
                first,
            };
        }
        let left = seconds(ttl);
        let grace = seconds(first).mul_f64(0.1 + jitter / 10.0);
        let is_near_end = left <= grace * 4;
        let wait = if is_near_end {
            Duration::ZERO
        } else {
            (left * 2 + grace) / 3
        };
        let due = now.plus(wait.max(limits::VAULT_INTERVAL / 2));
        Self {
            due,
            renew: renewable && !is_near_end,
            ends: Some(now.plus(left)),
            first,
        }
    }

    /// After a renewal that got no clear answer: it is tried again after `pause`, until 15% of the first life is left.
    /// From then on it is replaced, so that there is time for that before it ends.
    pub(crate) fn after_failed_renewal(self, now: Moment, pause: Duration) -> Self {
        let spare = seconds(self.first).mul_f64(0.15);
        let time_to_try = self
            .ends
            .map_or(pause, |ends| ends.since(now).saturating_sub(spare));
        if time_to_try.is_zero() {
            self.to_replace(now)
        } else {
            Self {
                due: now.plus(pause.min(time_to_try)),
                ..self
            }
        }
    }

    pub(crate) fn to_replace(self, now: Moment) -> Self {
        Self {
            due: now,
            renew: false,
            ..self
        }
    }

    pub(crate) fn has_ended(&self, now: Moment) -> bool {
        self.ends.is_some_and(|ends| ends <= now)
    }

    /// Whether it has much less life left than a new one would have.
    pub(crate) fn is_worn(&self, now: Moment) -> bool {
        let nearly_all = seconds(self.first).mul_f64(0.9);
        self.ends.is_some_and(|ends| ends.since(now) < nearly_all)
    }

    /// The lease of any answer from Vault. `jitter` is from 0 to 1.
    pub fn of_answer(now: Moment, answer: &Value, spec: &Secrets, jitter: f64) -> Self {
        let data = &answer["data"];
        let holder = if answer["auth"].is_object() {
            &answer["auth"]
        } else {
            answer
        };
        let number = |value: &Value| value.as_u64().map(|n| n.min(u32::MAX.into()));
        let ttl = number(&holder["lease_duration"]).unwrap_or(0);
        if holder["renewable"] == true && ttl > 0 {
            return Self::with_jitter(now, ttl, ttl, true, jitter);
        }
        let leased = answer["lease_id"].as_str().is_some_and(|id| !id.is_empty());
        let field = |marker: &str, name: &str| {
            number(&data[name]).filter(|_| !leased && !data[marker].is_null())
        };
        let certificate =
            field("certificate", "expiration").map(|at| Moment(at * 1000).since(now).as_secs());
        let life = certificate
            .or(field("secret_id", "secret_id_ttl")
                .filter(|ttl| *ttl > 0)
                .map(|ttl| ttl + 1))
            .unwrap_or(ttl);
        let share = Some(spec.threshold + (jitter - 0.5) / 10.0)
            .filter(|share| (0.0..1.0).contains(share))
            .unwrap_or(spec.threshold);
        let wait = match field("rotation_period", "ttl").or(field("rotation_schedule", "ttl")) {
            Some(ttl) => Duration::from_secs(ttl + 1),
            None if life == 0 => spec.interval.mul_f64(share),
            None => Duration::from_secs(life).mul_f64(share),
        };
        let ends = (life > 0 && (leased || certificate.is_some()))
            .then(|| now.plus(Duration::from_secs(life)));
        Self {
            due: now.plus(wait.max(limits::VAULT_INTERVAL)),
            renew: false,
            ends,
            first: life,
        }
    }

    pub fn can_renew(&self, now: Moment) -> bool {
        self.renew && !self.has_ended(now)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::pod::tests::from_yaml;

    const NOW: Moment = Moment(1_000_000);

    fn seconds(lease: Lease) -> (u64, bool) {
        (lease.due.since(NOW).as_secs(), lease.renew)
    }

    #[test]
    fn a_lease_is_renewed_until_little_is_granted() {
        for (ttl, renewable, jitter, want_wait_and_renew) in [
            (300, true, 0.0, (210, true)),
            (300, true, 1.0, (220, true)),
            (200, true, 0.5, (148, true)),
            (180, true, 0.5, (0, false)),
            (90, true, 0.0, (0, false)),
            (300, false, 0.5, (215, false)),
        ] {
            assert_eq!(
                seconds(Lease::with_jitter(NOW, ttl, 300, renewable, jitter)),
                want_wait_and_renew,
                "{ttl}"
            );
        }
        assert_eq!(Lease::granted(NOW, 0, 0, false).due, Moment::NEVER);
    }

    #[test]
    fn each_kind_of_secret_has_its_time() {
        let pod = from_yaml(
            "metadata: {annotations: {vault.hashicorp.com/agent-inject: 'true', vault.hashicorp.com/role: r}}",
        );
        let config = crate::model::config::parse(b"vault: {address: 'http://v'}").unwrap();
        let spec = crate::providers::vault::plan::plan(&pod, &config.vault, &[])
            .unwrap()
            .grant()
            .and_then(crate::providers::vault::secrets_of)
            .unwrap();
        for (answer, want) in [
            (json!({"data": {}}), (270, false)),
            (json!({"lease_duration": 100}), (90, false)),
            (
                json!({"lease_id": "l", "renewable": true, "lease_duration": 90}),
                (64, true),
            ),
            (
                json!({"auth": {"renewable": true, "lease_duration": 90}}),
                (64, true),
            ),
            (
                json!({"data": {"certificate": "c", "expiration": 2000}}),
                (900, false),
            ),
            (
                json!({"data": {"secret_id": "s", "secret_id_ttl": 99}}),
                (90, false),
            ),
            (
                json!({"data": {"rotation_period": 600, "ttl": 41}}),
                (42, false),
            ),
        ] {
            assert_eq!(
                seconds(Lease::of_answer(NOW, &answer, &spec, 0.5)),
                want,
                "{answer}"
            );
        }
    }

    #[test]
    fn a_renewal_that_keeps_failing_gives_way_to_a_replacement_in_time() {
        let with_left = |left: u64| Lease {
            due: NOW,
            renew: true,
            ends: Some(NOW.plus(Duration::from_secs(left))),
            first: 300,
        };
        let next =
            |left| seconds(with_left(left).after_failed_renewal(NOW, Duration::from_secs(10)));
        assert_eq!(
            [next(90), next(50), next(45)],
            [(10, true), (5, true), (0, false)]
        );
    }

    #[test]
    fn a_static_role_with_no_time_left_is_overdue() {
        let role = |ttl| json!({"lease_id": "", "data": {"rotation_period": 600, "ttl": ttl}});
        assert!(is_overdue_for_rotation(&role(0)) && !is_overdue_for_rotation(&role(1)));
        assert!(!is_overdue_for_rotation(&json!({"data": {"ttl": 0}})));
    }
}
