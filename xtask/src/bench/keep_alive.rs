//! What the sidecars' init costs: a pod's deletion against a native sidecar's, and a Job against the tracer's.

use anyhow::{Result, ensure};
use serde_json::json;
use testkit::api::{Namespace, Pod};
use testkit::daemon::resident;
use testkit::pod::{Template, sidecar};
use testkit::{node, pause};

use super::now;
use super::rounds::{self, TO_COMPLETE, TO_SIGNAL};
use super::statistics::{compare, mean, median};

/// A pod's end is looked for this often, in seconds.
const LOOK_PERIOD: f64 = 0.02;

/// The sidecar exits with 2 at its signal.
fn beside_sidecar(main_flags: &str) -> Template {
    let containers = [sidecar("main", main_flags), sidecar("side", "--on exit:2")];
    Template::new(containers).bookend("sidecars", "side")
}

/// Gives the seconds until the pod is gone.
fn delete(team: &Namespace, pod: &Pod) -> f64 {
    // Any phase of kubelet's one-second look.
    pause(fastrand::f64());
    let began = now();
    team.delete(&format!("pods/{}", pod.name), None);
    while !pod.get().is_null() {
        pause(LOOK_PERIOD);
    }
    now() - began
}

fn deletions(team: &Namespace, samples: usize) {
    let server = beside_sidecar("--linger 1000").spec(json!({"restartPolicy": "Always"}));
    let templates = [server.clone().kept_alive(), server.with_native_sidecars()];
    let mut pods = Vec::new();
    for round in 0..samples {
        for (kind, template) in templates.iter().enumerate() {
            pods.push((kind, team.pod(&format!("n{round}-{kind}"), template)));
        }
    }
    for (_, pod) in &pods {
        pod.logs("main", "ready");
        pod.logs("side", "ready");
    }
    let ours = pods.iter().filter(|(kind, _)| *kind == 0);
    let memory = ours.map(|(_, pod)| resident(pod.pid("side")).private);
    println!(
        "The init's private memory: {:.2} MB",
        median(&Vec::from_iter(memory))
    );

    // In pairs, so that both kinds meet the same number of other pods.
    let mut times = [Vec::new(), Vec::new()];
    for pair in pods.chunks_mut(2) {
        fastrand::shuffle(pair);
        for (kind, pod) in pair {
            times[*kind].push(delete(team, pod));
        }
    }
    let what = "Deletion until the pod is gone, s, kept alive against native";
    compare(what, &times[0], &times[1], mean);
}

fn jobs(team: &Namespace, samples: usize) -> Result<()> {
    let job = beside_sidecar("--run 2000");
    let variants = [("init", job.clone().kept_alive()), ("tracer", job)];
    let found = rounds::run(team, samples, &variants, rounds::GAP, |kind, pod| {
        let has_init = testkit::daemon::lines(pod, "kept alive").len() == 1;
        ensure!(
            has_init == (kind == "init"),
            "{} is not what it is meant to be",
            pod.name
        );
        let wait = rounds::stamp(pod, "side", "SIGTERM")? - rounds::stamp(pod, "main", "exit")?;
        Ok(vec![(TO_SIGNAL, wait * 1e3)])
    })?;
    let of = |kind, what| &found[&(kind, what)][..];
    let what = format!("{TO_COMPLETE}, s, the init against the tracer");
    compare(
        &what,
        of("init", TO_COMPLETE),
        of("tracer", TO_COMPLETE),
        mean,
    );
    let what = format!("{TO_SIGNAL}, median ms, the same");
    compare(
        &what,
        of("init", TO_SIGNAL),
        of("tracer", TO_SIGNAL),
        median,
    );
    Ok(())
}

pub fn run(team: &Namespace, samples: usize) -> Result<()> {
    if !node::containerd_changes_commands() {
        println!("not run: it needs containerd 2.2 or later");
        return Ok(());
    }
    deletions(team, samples);
    team.clear();
    jobs(team, samples)
}
