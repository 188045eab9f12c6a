//! Runs variants of a Job side by side, in rounds of random order.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::thread::JoinHandle;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use testkit::api::{self, Namespace, Pod, text};
use testkit::pod::Template;
use testkit::{in_parallel, pause};

use super::now;

/// Finished pods slow kubelet down, so they are cleared away after this many Jobs.
const BATCH: usize = 140;
/// The least seconds between two Jobs. With less, they queue up for two cores, and that noise hides a few percent.
pub const GAP: f64 = 1.0;
pub const TO_COMPLETE: &str = "Job to Complete";
pub const TO_SIGNAL: &str = "Main's exit to the signal";

pub type Variant = (&'static str, Template);
/// The samples, by the variant and by what was measured.
pub type Samples = BTreeMap<(&'static str, &'static str), Vec<f64>>;

/// Times each Job, and has `measure` take more figures from its pod.
pub fn run(
    team: &Namespace,
    samples: usize,
    variants: &[Variant],
    least_gap: f64,
    measure: impl Fn(&str, &Pod) -> Result<Vec<(&'static str, f64)>>,
) -> Result<Samples> {
    let mut found = Samples::new();
    let rounds_in_batch = BATCH / variants.len();
    for first in (0..samples).step_by(rounds_in_batch) {
        let rounds = first..samples.min(first + rounds_in_batch);
        let took = batch(team, variants, least_gap, rounds.clone())?;
        for round in rounds {
            for (kind, _) in variants {
                let name = format!("{kind}-{round}");
                let mut figures = measure(kind, &team.labelled(&format!("job-name={name}")))?;
                figures.push((TO_COMPLETE, took[&name]));
                for (what, figure) in figures {
                    found.entry((kind, what)).or_default().push(figure);
                }
            }
        }
        team.clear();
    }
    Ok(found)
}

/// The moment of an event that the test sidecar has logged, such as `exit`.
pub fn stamp(pod: &Pod, container: &str, event: &str) -> Result<f64> {
    let log = pod.log(container);
    let prefix = format!("{event} at ");
    let nanos = log.lines().find_map(|line| line.strip_prefix(&prefix));
    Ok(nanos.context("no time in the log")?.parse::<f64>()? / 1e9)
}

/// Gives the moment at which each Job was Complete, by its name, once `total` of them are.
fn watch(team: &Namespace, total: usize) -> JoinHandle<Result<HashMap<String, f64>>> {
    let path = team.path("jobs?watch=true&resourceVersion=0");
    let url = format!("{}{path}", api::PROXY);
    std::thread::spawn(move || {
        let mut ended = HashMap::new();
        // The API server ends a watch that falls behind. The next begins with every Job as it is.
        while ended.len() < total {
            let events = api::AGENT.get(&url).call()?.into_body().into_reader();
            for line in BufReader::new(events).lines() {
                let job = serde_json::from_str::<Value>(&line?)?["object"].take();
                if let Some(outcome) = api::job_outcome(&job) {
                    let name = text(&job["metadata"]["name"]);
                    ensure!(outcome == "Complete", "{name} failed");
                    ended.entry(name.to_owned()).or_insert_with(now);
                }
                if ended.len() == total {
                    break;
                }
            }
        }
        Ok(ended)
    })
}

/// Creates `count` Jobs together, and gives the seconds until the last is Complete.
pub fn all_at_once(team: &Namespace, count: usize, template: &Template) -> Result<f64> {
    let watcher = watch(team, count);
    let began = now();
    in_parallel(count, 0..count, |n| {
        team.create("jobs", &Namespace::job_object(&format!("n{n}"), template))
    });
    let ended = watcher.join().ok().context("the watch failed")??;
    Ok(ended.into_values().fold(began, f64::max) - began)
}

/// Runs each variant `rounds` times, and gives the seconds from creation to Complete, by the Job's name.
fn batch(
    team: &Namespace,
    variants: &[Variant],
    least_gap: f64,
    rounds: Range<usize>,
) -> Result<HashMap<String, f64>> {
    let watcher = watch(team, rounds.len() * variants.len());
    let mut began = HashMap::new();
    for round in rounds {
        let mut variants = variants.to_vec();
        fastrand::shuffle(&mut variants);
        for (kind, template) in variants {
            pause(least_gap + fastrand::f64()); // any phase of kubelet's one-second look
            began.insert(format!("{kind}-{round}"), now());
            team.create(
                "jobs",
                &Namespace::job_object(&format!("{kind}-{round}"), &template),
            );
        }
    }
    let ended = watcher.join().ok().context("the watch failed")??;
    Ok(began
        .into_iter()
        .map(|(name, began)| (name.clone(), ended[&name] - began))
        .collect())
}
