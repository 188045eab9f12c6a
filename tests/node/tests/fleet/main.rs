//! The chart on three nodes. The tests run in the order of their names, and each has two new nodes beside the first.

mod life;
mod then_leaving;

use node_tests::fleet::add_nodes;
use serde_json::{Value, json};
use testkit::laptop::bookend;
use testkit::node::member::Member;
use testkit::{chart, vault};

const NODES: usize = 3;

/// Three nodes with a daemon each, and the two of them that are new.
fn cluster() -> [Member; 2] {
    vault::start();
    let members = add_nodes(NODES - 1, |_| {});
    chart::apply(json!({}));
    chart::rolled_out_on(NODES);
    members.try_into().ok().unwrap()
}

fn status() -> Value {
    bookend("status --all-nodes -o json").json()
}

/// The nodes that a summary lists under this heading.
fn listed(summary: &Value, heading: &str) -> Vec<Value> {
    let problems = summary["problems"][heading]
        .as_array()
        .into_iter()
        .flatten();
    problems.map(|problem| problem["node"].clone()).collect()
}
