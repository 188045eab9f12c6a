//! What `explain`, `check`, `why` and `status` say of pods, beside what becomes of those pods.
//!
//! The chart observes and rehearses, and enforces the namespaces whose names end in `-enforced`. The tests run in the order
//! of their names.

mod cases;
mod developer;
mod operator;
mod rehearsal;
mod table;
mod then_draining;

use std::sync::Once;

use node_tests::providers::all_on;
use serde_json::{Value, json};
use testkit::api::Namespace;
use testkit::laptop::{Outcome, bookend};
use testkit::pod::with;
use testkit::{chart, until};

fn values(mode: &str) -> Value {
    let own = json!({"mode": mode, "rehearse": true, "enforceNamespaces": ["*-enforced"]});
    json!({"config": with(all_on(), own)})
}

fn team(name: &str) -> Namespace {
    static STARTED: Once = Once::new();
    let namespace = node_tests::team(name);
    STARTED.call_once(|| {
        testkit::vault::start();
        chart::apply(values("observe"));
        chart::rolled_out();
    });
    namespace
}

/// Runs `bookend` until its output has this text.
#[track_caller]
fn says(arguments: &str, text: &str) -> Outcome {
    until(&format!("`bookend {arguments}` to say {text:?}"), || {
        Some(bookend(arguments)).filter(|outcome| outcome.output.contains(text))
    })
}
