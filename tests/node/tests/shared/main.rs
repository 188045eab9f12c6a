//! Tests that share one daemon. In the suite `shared-by-chart`, it is the DaemonSet's, under the chart's own rights.

mod agent;
mod dashboard;
mod endpoint;
mod holds;
mod identity;
mod laptop;
mod newer_identities;
mod providers;
mod secrets;
mod sidecars;
mod templates;
mod variables;
mod vault;

use std::sync::Once;

use node_tests::providers::{all_on, allow_audiences};
use serde_json::json;
use testkit::api::Namespace;
use testkit::chart;
use testkit::daemon::Daemon;
use testkit::pod::with;

fn team(name: &str) -> Namespace {
    static STARTED: Once = Once::new();
    let namespace = node_tests::team(name);
    STARTED.call_once(|| {
        let proxy = format!("http://{}", testkit::vault::PROXY);
        let for_agent = json!({"vault": {"allowedProxies": [proxy], "allowCommands": true}});
        let config = with(all_on(), for_agent);
        if std::env::var("BOOKEND_SUITE").is_ok_and(|suite| suite == "shared-by-chart") {
            assert!(
                !std::path::Path::new("/var/run/nri/nri.sock").exists(),
                "NRI should start out off"
            );
            // The chart puts a Role in it.
            std::mem::forget(Namespace::new(agent::GRANTED));
            let own_reads = json!({"vault": {"ownReads": {"secrets": [agent::GRANTED]}}});
            chart::apply(json!({"config": with(config, own_reads)}));
            chart::rolled_out();
        } else {
            allow_audiences();
            std::mem::forget(Daemon::start(config)); // it ends with the node
        }
    });
    namespace
}
