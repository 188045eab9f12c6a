//! How long a pod takes to run with five of a cloud's secrets, against a Kubernetes Secret and the Secrets Store CSI driver.

use std::time::Duration;

use anyhow::Result;
use node_tests::providers::{all_on, with_variables};
use node_tests::secrets::{add_reader, reading};
use serde_json::{Value, json};
use testkit::api::Namespace;
use testkit::csi::{self, Driver};
use testkit::daemon::{Daemon, Gate, metric};
use testkit::pod::{Template, idle, with};
use testkit::secrets::Store;
use testkit::{cloud, pause};

use super::memory::{SETTLE_SECONDS, total_size};
use super::starts::{BURST, rival, side_by_side, start_together};
use super::statistics::{compare, mean, quantile};

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
const USUAL_DELAY: u64 = 50;

struct Variant {
    name: &'static str,
    template: Template,
}

struct Variants {
    ours: [Variant; 2],
    rivals: Vec<Variant>,
}

fn from_store(store: Store, owner: &str) -> Template {
    let references = NAMES.map(|name| store.put(owner, name, "value"));
    let variables = NAMES.into_iter().zip(references.iter().map(String::as_str));
    reading([with_variables(idle("app"), &Vec::from_iter(variables))])
}

fn from_kubernetes(team: &Namespace) -> Template {
    let data = Value::from_iter(NAMES.map(|name| (name, "value")));
    team.create(
        "secrets",
        &json!({"metadata": {"name": "five"}, "stringData": data}),
    );
    let app = with(
        idle("app"),
        json!({"envFrom": [{"secretRef": {"name": "five"}}]}),
    );
    rival(Template::new([app]))
}

/// It gets only files, which is the driver's quickest way.
fn from_driver(driver: &Driver, team: &Namespace, owner: &str) -> Template {
    let app = with(
        idle("app"),
        json!({"volumeMounts": [{"name": "secrets", "mountPath": "/secrets"}]}),
    );
    let volumes = json!({"volumes": [driver.volume(team, owner, &NAMES)]});
    rival(Template::new([app]).account("reader").spec(volumes))
}

impl Variants {
    fn new(team: &Namespace, driver: Option<&Driver>) -> Self {
        let owner = add_reader(team);
        let variant = |name, template| Variant { name, template };
        let mut rivals = vec![variant("a Kubernetes Secret", from_kubernetes(team))];
        rivals.extend(
            driver.map(|driver| variant("the CSI driver", from_driver(driver, team, &owner))),
        );
        let ours = [
            variant("Secrets Manager", from_store(Store::SecretsManager, &owner)),
            variant("Key Vault", from_store(Store::KeyVault, &owner)),
        ];
        Self { ours, rivals }
    }

    fn all(&self) -> impl Iterator<Item = &Variant> {
        self.ours.iter().chain(&self.rivals)
    }
}

fn refusals() -> f64 {
    metric("bookend_refused_total", "").abs()
}

fn set_delay(milliseconds: u64) {
    cloud::cloud().delay = Duration::from_millis(milliseconds);
}

fn one_by_one(team: &Namespace, variants: &Variants, samples: usize) -> Result<()> {
    let before = refusals();
    let templates = Vec::from_iter(variants.all().map(|variant| variant.template.clone()));
    let times = side_by_side(team, samples, &templates)?;
    let (of_ours, of_rivals) = times.split_at(variants.ours.len());
    for (ours, our_times) in variants.ours.iter().zip(of_ours) {
        for (rival, their_times) in variants.rivals.iter().zip(of_rivals) {
            compare(
                &format!("  {} against {}", ours.name, rival.name),
                our_times,
                their_times,
                mean,
            );
        }
    }
    println!("  refusals: {}", refusals() - before);
    team.clear();
    Ok(())
}

/// Leaves the pods running.
fn burst(team: &Namespace, variant: &Variant) -> Result<()> {
    team.clear();
    let before = refusals();
    let times = start_together(team, &variant.template)?;
    println!(
        "{BURST} pods at once with {}, s: mean {:.1}, last {:.1}; refusals: {}",
        variant.name,
        mean(&times),
        quantile(&times, 1.0),
        refusals() - before
    );
    Ok(())
}

pub(super) fn run(team: &Namespace, daemon: &Daemon, gate: &Gate, samples: usize) -> Result<()> {
    daemon.reconfigure(all_on());
    let driver = Driver::start();
    if driver.is_none() {
        println!(
            "leaving out the CSI driver, since {} is not set",
            csi::VARIABLE
        );
    }
    let variants = Variants::new(team, driver.as_ref());
    for (delay, wakes, samples) in [
        (USUAL_DELAY, false, samples),
        (250, false, samples.div_ceil(3)),
        (1000, false, samples.div_ceil(6)),
        (1000, true, samples.div_ceil(6)),
    ] {
        println!(
            "Pod to running, s, with {delay} ms added to each answer, and nri.wakeKubelet {wakes}:"
        );
        if wakes {
            daemon.reconfigure(with(all_on(), json!({"nri": {"wakeKubelet": true}})));
        }
        set_delay(delay);
        one_by_one(team, &variants, samples)?;
    }

    daemon.reconfigure(all_on());
    set_delay(USUAL_DELAY);
    for variant in &variants.ours {
        burst(team, variant)?;
    }
    pause(SETTLE_SECONDS);
    let of_gate = total_size(gate.pair())?;
    let of_daemon = total_size(daemon.processes())?;
    println!(
        "Proportional set size, MB: the core and the worker {of_daemon:.1}, the gate {of_gate:.1}"
    );
    for variant in &variants.rivals {
        burst(team, variant)?;
    }
    if let Some(driver) = &driver {
        pause(SETTLE_SECONDS);
        println!(
            "Proportional set size of the CSI driver's four processes, MB: {:.1}",
            total_size(driver.pids())?
        );
    }
    team.clear();
    set_delay(0);
    Ok(())
}
