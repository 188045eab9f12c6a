//! When a Vault token or secret is next due, and whether to renew it then or to replace it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::plan::Spec;
use crate::limits;
use crate::time::Moment;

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

impl Lease {
    /// A token or a renewable secret that has `ttl` seconds left. It is renewed at two thirds of that, until Vault
    /// grants so little that it is time to replace it, with 15% of its first life to spare.
    pub fn granted(now: Moment, ttl: u64, first: u64, renewable: bool) -> Self {
        if first == 0 {
            return Self { due: Moment(u64::MAX), renew: false, ends: None, first };
        }
        let seconds = |n: u64| Duration::from_secs(n.min(u32::MAX.into()));
        let (left, spare) = (seconds(ttl), seconds(first).mul_f64(0.15));
        let renew = renewable && left / 3 > spare;
        let wait = if renew { left * 2 / 3 } else { left.saturating_sub(spare) };
        Self { due: now.plus(wait.max(limits::VAULT_INTERVAL / 2)), renew, ends: Some(now.plus(left)), first }
    }

    /// The lease of any answer from Vault. `jitter` is from 0 to 1.
    pub fn of_answer(now: Moment, answer: &Value, spec: &Spec, jitter: f64) -> Self {
        let (data, holder) = (&answer["data"], if answer["auth"].is_object() { &answer["auth"] } else { answer });
        let number = |value: &Value| value.as_u64().map(|n| n.min(u32::MAX.into()));
        let ttl = number(&holder["lease_duration"]).unwrap_or(0);
        if holder["renewable"] == true && ttl > 0 {
            return Self::granted(now, ttl, ttl, true);
        }
        let leased = answer["lease_id"].as_str().is_some_and(|id| !id.is_empty());
        let field = |marker: &str, name: &str| number(&data[name]).filter(|_| !leased && !data[marker].is_null());
        let certificate = field("certificate", "expiration").map(|at| Moment(at * 1000).since(now).as_secs());
        let life = certificate
            .or(field("secret_id", "secret_id_ttl").filter(|ttl| *ttl > 0).map(|ttl| ttl + 1))
            .unwrap_or(ttl);
        let share = Some(spec.threshold + (jitter - 0.5) / 10.0)
            .filter(|share| (0.0..1.0).contains(share))
            .unwrap_or(spec.threshold);
        let wait = match field("rotation_period", "ttl").or(field("rotation_schedule", "ttl")) {
            Some(ttl) => Duration::from_secs(ttl + 1),
            None if life == 0 => spec.interval.mul_f64(share),
            None => Duration::from_secs(life).mul_f64(share),
        };
        let ends = (life > 0 && (leased || certificate.is_some())).then(|| now.plus(Duration::from_secs(life)));
        Self { due: now.plus(wait.max(limits::VAULT_INTERVAL)), renew: false, ends, first: life }
    }

    pub fn can_renew(&self, now: Moment) -> bool {
        self.renew && self.ends.is_none_or(|ends| now < ends)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::tests::from_yaml;

    const NOW: Moment = Moment(1_000_000);

    fn seconds(lease: Lease) -> (u64, bool) {
        (lease.due.since(NOW).as_secs(), lease.renew)
    }

    #[test]
    fn a_lease_is_renewed_until_little_is_granted() {
        assert_eq!(seconds(Lease::granted(NOW, 300, 300, true)), (200, true));
        assert_eq!(seconds(Lease::granted(NOW, 100, 300, true)), (55, false));
        assert_eq!(seconds(Lease::granted(NOW, 10, 300, true)), (0, false));
        assert_eq!(seconds(Lease::granted(NOW, 300, 300, false)), (255, false));
        assert_eq!(Lease::granted(NOW, 0, 0, false).due, Moment(u64::MAX));
    }

    #[test]
    fn each_kind_of_secret_has_its_time() {
        let pod = from_yaml(
            "metadata: {annotations: {vault.hashicorp.com/agent-inject: 'true', vault.hashicorp.com/role: r}}",
        );
        let config = crate::config::parse(b"vault: {address: 'http://v'}").unwrap();
        let spec = crate::vault::plan::plan(&pod, &config.vault).unwrap().grant().unwrap().vault.clone().unwrap();
        for (answer, want) in [
            (json!({"data": {}}), (270, false)),
            (json!({"lease_duration": 100}), (90, false)),
            (json!({"lease_id": "l", "renewable": true, "lease_duration": 90}), (60, true)),
            (json!({"auth": {"renewable": true, "lease_duration": 90}}), (60, true)),
            (json!({"data": {"certificate": "c", "expiration": 2000}}), (900, false)),
            (json!({"data": {"secret_id": "s", "secret_id_ttl": 99}}), (90, false)),
            (json!({"data": {"rotation_period": 600, "ttl": 41}}), (42, false)),
            (json!({"data": {"rotation_period": 600, "ttl": 0}}), (1, false)),
        ] {
            assert_eq!(seconds(Lease::of_answer(NOW, &answer, &spec, 0.5)), want, "{answer}");
        }
    }
}
