//! How long a Job takes, and how soon its sidecar is told to stop.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use serde_json::json;
use testkit::api::{Namespace, Pod, text};
use testkit::pod::{Template, sidecar, with};
use testkit::{daemon, node};

use super::rounds::{self, TO_COMPLETE, TO_SIGNAL, stamp};
use super::seconds;
use super::statistics::{compare, interval, mean, median};

fn variants() -> [(&'static str, Template); 8] {
    let main = || sidecar("main", "--run 2000");
    let stopped = |containers| Template::new(containers).bookend("sidecars", "side");
    let ours = |flags| stopped([main(), sidecar("side", flags)]);
    let native = |flags| {
        Template::new([main()])
            .spec(json!({"initContainers": [with(sidecar("side", flags), json!({"restartPolicy": "Always"}))]}))
    };
    // It never runs. That it could is what makes Bookend wait for kubelet's report.
    let probe = json!({"livenessProbe": {"tcpSocket": {"port": 1}, "initialDelaySeconds": 3600}});
    let probed = stopped([with(main(), probe), sidecar("side", "--on exit:2")]);
    [
        ("none", Template::new([main()])),
        ("ours", ours("--on exit:2")),
        (
            "ours-first",
            stopped([sidecar("side", "--on exit:2"), main()]),
        ),
        (
            "ours-on-failure",
            ours("--on exit:2").spec(json!({"restartPolicy": "OnFailure"})),
        ),
        (
            "ours-liveness",
            probed.spec(json!({"restartPolicy": "OnFailure"})),
        ),
        ("native", native("--on exit:2")),
        ("ours-deaf", ours("--on nothing")),
        ("native-deaf", native("--on nothing")),
    ]
}

/// containerd renames a container's status file into place just before CRI shows the change.
fn shown_by_cri(pod: &Pod, container: &str) -> Result<f64> {
    let id = pod.container_id(container);
    let file = std::fs::metadata(format!(
        "/var/lib/containerd/io.containerd.grpc.v1.cri/containers/{id}/status"
    ))?;
    Ok(file.ctime() as f64 + file.ctime_nsec() as f64 / 1e9)
}

fn decided(pod: &Pod) -> Result<f64> {
    seconds(text(
        &daemon::lines(pod, "stopping")
            .first()
            .context("no stop in the log")?["timestamp"],
    ))
}

/// When containerd logged that it is about to signal the sidecar.
fn asked(pod: &Pod) -> Result<f64> {
    let id = pod.container_id("side");
    let log = std::fs::read_to_string(format!("{}/containerd.log", node::FOLDER))?;
    let line = log
        .lines()
        .find(|line| line.contains(&id) && line.contains("with signal"));
    seconds(
        line.and_then(|line| line.split('"').nth(1))
            .context("no stop in containerd's log")?,
    )
}

/// The steps of a stop, in milliseconds.
fn steps(pod: &Pod, by_bookend: bool) -> Result<Vec<(&'static str, f64)>> {
    let signal = stamp(pod, "side", "SIGTERM")?;
    let shown = shown_by_cri(pod, "main")?;
    let mut steps = vec![(TO_SIGNAL, signal - stamp(pod, "main", "exit")?)];
    if by_bookend {
        steps.extend([
            ("CRI shows that exit, to the signal", signal - shown),
            ("Bookend decides, to the signal", signal - decided(pod)?),
            (
                "containerd has the call, to the signal",
                signal - asked(pod)?,
            ),
            (
                "CRI shows the main's exit, to the sidecar's",
                shown_by_cri(pod, "side")? - shown,
            ),
        ]);
    }
    Ok(steps
        .into_iter()
        .map(|(what, time)| (what, time * 1e3))
        .collect())
}

pub fn run(team: &Namespace, samples: usize) -> Result<()> {
    let found = rounds::run(
        team,
        samples,
        &variants(),
        rounds::GAP,
        |kind, pod| match kind {
            "ours" | "ours-on-failure" => steps(pod, true),
            "native" => steps(pod, false),
            _ => Ok(Vec::new()),
        },
    )?;
    for (ours, rival) in [
        ("ours", "none"),
        ("ours-first", "none"),
        ("ours-on-failure", "none"),
        ("ours-liveness", "none"),
        ("ours", "native"),
        ("ours-first", "native"),
        ("ours-deaf", "native-deaf"),
    ] {
        let what = format!("{TO_COMPLETE}, s, {ours} against {rival}");
        compare(
            &what,
            &found[&(ours, TO_COMPLETE)],
            &found[&(rival, TO_COMPLETE)],
            mean,
        );
    }
    for kind in ["ours", "ours-on-failure"] {
        let what = format!("{TO_SIGNAL}, median ms, {kind} against native");
        compare(
            &what,
            &found[&(kind, TO_SIGNAL)],
            &found[&("native", TO_SIGNAL)],
            median,
        );
        let others = found
            .iter()
            .filter(|((of, what), _)| *of == kind && ![TO_COMPLETE, TO_SIGNAL].contains(what));
        others.for_each(|((_, what), times)| {
            println!("  {what}: {}", interval([times], |[set]| median(set)))
        });
    }
    Ok(())
}
