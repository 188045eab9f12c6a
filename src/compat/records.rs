//! `tests/state-v1/` holds records as each release wrote them. Every later release has to open them whole.

use std::fs;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::admission::policy::Policy;
use crate::host::store::Store;
use crate::metadata::Network;
use crate::model::pod::Pod;
use crate::providers::plan::Plan;
use crate::providers::token::Life;
use crate::providers::vault::setup::{Files, Setup};
use crate::providers::vault::worker::session::Session;
use crate::sidecars::start::hook;

/// Whether all of `old` is in `new`, which may have more.
fn holds(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => {
            old.iter().all(|(key, old)| holds(&new[key], old))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| holds(new, old))
        }
        _ => new == old,
    }
}

fn opens_whole<T: DeserializeOwned + Serialize>(sample: &str) -> T {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/state-v1");
    let written = fs::read(samples.join(format!("{sample}.json"))).unwrap();
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("v1/uid")).unwrap();
    fs::write(root.path().join("v1/uid/record.json"), &written).unwrap();
    let folder = Store::open(root.path()).unwrap().folder("uid").unwrap();
    let record: T = folder.load("record").expect(sample);
    let rewritten = serde_json::to_value(&record).unwrap();
    let written = serde_json::from_slice(&written).unwrap();
    assert!(holds(&rewritten, &written), "{sample}: {rewritten}");
    record
}

#[test]
fn the_first_releases_records_open_whole() {
    opens_whole::<Pod>("pod");
    for plan in ["azure", "aws", "vault"] {
        opens_whole::<Plan>(plan);
        opens_whole::<crate::identity::Plan>(plan);
    }
    opens_whole::<Life>("azure-token");
    opens_whole::<Life>("aws-token");
    opens_whole::<Network>("sandbox");
    opens_whole::<Session>("vault-session");
}

#[test]
fn the_second_releases_records_open_whole() {
    opens_whole::<Pod>("second-release/pod");
    opens_whole::<Pod>("second-release/agent-pod");
    opens_whole::<Plan>("second-release/acme");
    opens_whole::<Plan>("second-release/gcp");
    opens_whole::<Plan>("second-release/vault-env");
    opens_whole::<Life>("second-release/gcp-token");
    opens_whole::<Session>("second-release/vault-session");
    opens_whole::<Session>("second-release/vault-env-session");
    opens_whole::<bool>("second-release/vault-env-fetched");
    opens_whole::<Files>("second-release/vault-view");
    opens_whole::<hook::Record>("second-release/start-state");
    opens_whole::<Policy>("second-release/policy");
}

#[test]
fn the_second_releases_setup_of_an_agent_opens_whole() {
    let plan: Plan = opens_whole("second-release/vault");
    let setup = Setup::of(plan.grant().unwrap()).unwrap();
    let written = serde_json::to_value(&plan).unwrap();
    let rewritten = serde_json::to_value(&setup).unwrap();
    assert!(holds(&rewritten, &written["grant"]["vaultAgent"]));
}
