//! How often work has had to wait, or been refused, by the name of the budget. The worker sends its counts to the core.

use std::collections::BTreeMap;

use parking_lot::Mutex;

/// The worker chooses the names that it sends, and each becomes a series of the metrics.
const MOST_NAMES: usize = 24;
const LONGEST_NAME: usize = 40;

static COUNTS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

pub(super) fn count(budget: &str) {
    *COUNTS.lock().entry(budget.into()).or_default() += 1;
}

pub(crate) fn all() -> BTreeMap<String, u64> {
    COUNTS.lock().clone()
}

pub(crate) fn take() -> BTreeMap<String, u64> {
    std::mem::take(&mut COUNTS.lock())
}

pub(crate) fn add(more: BTreeMap<String, u64>) {
    let mut counts = COUNTS.lock();
    for (name, times) in more {
        let is_words = name.chars().all(|c| c.is_ascii_alphabetic() || c == ' ');
        let has_room = counts.contains_key(&name) || counts.len() < MOST_NAMES;
        if is_words && name.len() <= LONGEST_NAME && has_room {
            let count = counts.entry(name).or_default();
            *count = count.saturating_add(times);
        }
    }
}
