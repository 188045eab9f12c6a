//! What has to be done before a container that starts can have an answer that the session holds. Pure.

use crate::model::time::Moment;
use crate::providers::references::worker::Occasion;
use crate::providers::vault::template::Verb;
use crate::providers::vault::worker::failure::Failure;
use crate::providers::vault::worker::session::Held;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Need {
    Nothing,
    /// Vault has to say that the lease is still alive.
    Confirmation,
    Fetch,
}

/// One answer, and what is known of it.
pub(super) struct Known<'a> {
    pub held: &'a Held,
    /// When Vault last gave or confirmed it for a start.
    pub confirmed: Moment,
    pub is_in_file: bool,
}

impl Known<'_> {
    pub(super) fn need(&self, occasion: Occasion, now: Moment) -> Need {
        let lease = self.held.lease;
        let has_lease = self.held.depends_on_token();
        let is_write = self.held.call.verb != Verb::Read;
        if is_write && !has_lease {
            return self.need_of_write(occasion, now);
        }
        if is_due_for_replacement(self.held, now) {
            return Need::Fetch;
        }
        if self.confirmed >= occasion.current_since {
            return Need::Nothing;
        }
        // A running container may have the same lease, so one that can be renewed is kept for as long as it can.
        if has_lease && (lease.renew || !self.is_too_worn(occasion, now)) {
            Need::Confirmation
        } else {
            Need::Fetch
        }
    }

    /// A write may change something, so it is made at most once for a start, unless what it gave wears out.
    fn need_of_write(&self, occasion: Occasion, now: Moment) -> Need {
        let lease = self.held.lease;
        let is_for_this_start = self.confirmed >= occasion.asked;
        // To repeat a write that a file shows, such as the issue of a certificate, would change that file.
        let is_repeated = occasion.is_restart && !self.is_in_file;
        let is_wanted = !is_for_this_start && (is_repeated || lease.due <= now);
        if is_wanted || self.is_too_worn(occasion, now) {
            Need::Fetch
        } else {
            Need::Nothing
        }
    }

    fn is_too_worn(&self, occasion: Occasion, now: Moment) -> bool {
        let lease = self.held.lease;
        let is_kept = occasion.keeps_worn(self.confirmed) && now < lease.due;
        lease.is_worn(now) && !is_kept
    }
}

/// A lease that is known to be revoked is due too.
fn is_due_for_replacement(held: &Held, now: Moment) -> bool {
    held.lease.due <= now && !held.lease.can_renew(now)
}

/// Whether a start gets this answer after all, when the fetch of a new one has failed in this way.
pub(super) fn stands_in(held: &Held, failure: &Failure, now: Moment) -> bool {
    *failure == Failure::Temporary
        && held.depends_on_token()
        && !is_due_for_replacement(held, now)
        && !held.lease.has_ended(now)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::providers::vault::template::Call;
    use crate::providers::vault::worker::lease::Lease;

    const LEASED: &str = r#"{"lease_id": "l"}"#;
    const NOW: Moment = Moment(1_000_000);
    const ASKED: Moment = Moment(999_000);

    /// Of a life of 100 s, if it has one.
    fn lease(seconds_left: Option<u64>, renew: bool) -> Lease {
        Lease {
            due: Moment(NOW.0 + 1),
            renew,
            ends: seconds_left.map(|seconds| Moment(NOW.0 + seconds * 1000)),
            first: 100,
        }
    }

    fn held(verb: Verb, answer: &str, lease: Lease) -> Held {
        Held {
            call: Call {
                verb,
                path: "p".into(),
                data: Default::default(),
            },
            answer: answer.into(),
            lease,
        }
    }

    fn need(held: &Held, confirmed: Moment, is_restart: bool, is_in_file: bool) -> Need {
        let occasion = Occasion {
            asked: ASKED,
            is_restart,
            is_retry: false,
            current_since: ASKED,
        };
        let known = Known {
            held,
            confirmed,
            is_in_file,
        };
        known.need(occasion, NOW)
    }

    #[test]
    fn a_read_from_before_the_start_is_repeated_or_its_lease_confirmed() {
        let replaced = lease(Some(99), true).to_replace(NOW);
        for (answer, lease, want_if_old, want_if_recent) in [
            ("{}", lease(None, false), Need::Fetch, Need::Nothing),
            (
                LEASED,
                lease(Some(40), true),
                Need::Confirmation,
                Need::Nothing,
            ),
            (
                LEASED,
                lease(Some(95), false),
                Need::Confirmation,
                Need::Nothing,
            ),
            (LEASED, lease(Some(85), false), Need::Fetch, Need::Nothing),
            (LEASED, replaced, Need::Fetch, Need::Fetch),
        ] {
            let held = held(Verb::Read, answer, lease);
            let got = [Moment(0), ASKED].map(|confirmed| need(&held, confirmed, false, false));
            assert_eq!(got, [want_if_old, want_if_recent], "{answer} {lease:?}");
        }
    }

    #[test]
    fn a_start_that_goes_on_failing_keeps_its_own_lease_until_that_is_due() {
        let worn = lease(Some(50), false);
        let due = worn.to_replace(NOW);
        let retry = Occasion {
            asked: ASKED,
            is_restart: true,
            is_retry: true,
            current_since: NOW,
        };
        for (verb, answer, lease, confirmed, want) in [
            (Verb::Read, LEASED, worn, ASKED, Need::Confirmation),
            (Verb::Read, LEASED, worn, Moment(0), Need::Fetch),
            (Verb::Read, LEASED, due, ASKED, Need::Fetch),
            (Verb::Write, "{}", worn, ASKED, Need::Nothing),
            (Verb::Write, "{}", due, ASKED, Need::Fetch),
        ] {
            let known = Known {
                held: &held(verb, answer, lease),
                confirmed,
                is_in_file: false,
            };
            assert_eq!(
                known.need(retry, NOW),
                want,
                "{answer} {lease:?} {confirmed:?}"
            );
        }
    }

    #[test]
    fn a_lease_that_is_only_worn_stands_in_while_vault_is_away() {
        let worn = lease(Some(50), false);
        let denied = Failure::Denied(reqwest::StatusCode::FORBIDDEN);
        for (answer, lease, failure, want) in [
            (LEASED, worn, Failure::Temporary, true),
            (LEASED, worn, denied, false),
            (LEASED, worn.to_replace(NOW), Failure::Temporary, false),
            (LEASED, lease(Some(0), false), Failure::Temporary, false),
            ("{}", lease(None, false), Failure::Temporary, false),
        ] {
            let got = stands_in(&held(Verb::Read, answer, lease), &failure, NOW);
            assert_eq!(got, want, "{answer} {lease:?} {failure:?}");
        }
    }

    #[test]
    fn a_write_is_made_once_for_a_start() {
        let lasting = lease(None, false);
        let due = lasting.to_replace(NOW);
        for (lease, confirmed, is_restart, is_in_file, want) in [
            (lasting, Moment(0), false, false, Need::Nothing),
            (lasting, Moment(0), true, false, Need::Fetch),
            (lasting, Moment(0), true, true, Need::Nothing),
            (due, Moment(0), false, false, Need::Fetch),
            (due, ASKED, true, false, Need::Nothing),
            (lease(Some(10), false), Moment(0), false, true, Need::Fetch),
        ] {
            let held = held(Verb::Write, "{}", lease);
            assert_eq!(
                need(&held, confirmed, is_restart, is_in_file),
                want,
                "{lease:?} {confirmed:?} {is_restart} {is_in_file}"
            );
        }
    }
}
