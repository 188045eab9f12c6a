//! How long a Job takes, and how soon its sidecar is told to stop.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod, text};
use testkit::pod::{Template, sidecar, with};
use testkit::{daemon, node, pause};

use super::statistics::{compare, interval, mean, median};
use super::{now, seconds};

fn variants() -> [(&'static str, Template); 5] {
    let main = || sidecar("main", "--run 2000");
    let stopped = |flags| Template::new([sidecar("side", flags), main()]).bookend("sidecars", "side");
    let native = |flags| {
        Template::new([main()])
            .spec(json!({"initContainers": [with(sidecar("side", flags), json!({"restartPolicy": "Always"}))]}))
    };
    [
        ("none", Template::new([main()])),
        ("ours", stopped("--on exit:2")),
        ("native", native("--on exit:2")),
        ("ours-deaf", stopped("--on nothing")),
        ("native-deaf", native("--on nothing")),
    ]
}

/// The moment at which the test sidecar said that it exits, or that it got its signal.
fn stamp(pod: &Pod, container: &str) -> Result<f64> {
    Ok(pod.log(container).split(" at ").nth(1).context("no time in the log")?.trim().parse::<f64>()? / 1e9)
}

/// containerd renames a container's status file into place just before CRI shows the change.
fn shown_by_cri(pod: &Pod) -> Result<f64> {
    let id = text(&pod.status("main")["containerID"]).replace("containerd://", "");
    let file = std::fs::metadata(format!("/var/lib/containerd/io.containerd.grpc.v1.cri/containers/{id}/status"))?;
    Ok(file.ctime() as f64 + file.ctime_nsec() as f64 / 1e9)
}

fn decided(pod: &Pod) -> Result<f64> {
    seconds(text(&daemon::lines(pod, "stopping").first().context("no stop in the log")?["timestamp"]))
}

/// When containerd logged that it is about to signal the sidecar.
fn asked(pod: &Pod) -> Result<f64> {
    let id = text(&pod.status("side")["containerID"]).replace("containerd://", "");
    let log = std::fs::read_to_string(format!("{}/containerd.log", node::FOLDER))?;
    let line = log.lines().find(|line| line.contains(&id) && line.contains("with signal"));
    seconds(line.and_then(|line| line.split('"').nth(1)).context("no stop in containerd's log")?)
}

pub fn run(team: &Namespace, samples: usize) -> Result<()> {
    let events = api::AGENT
        .get(format!("{}{}", api::PROXY, team.path("jobs?watch=true&resourceVersion=0")))
        .call()?
        .into_body()
        .into_reader();
    let total = samples * variants().len();
    let watcher = std::thread::spawn(move || {
        let mut ended = HashMap::new();
        for line in BufReader::new(events).lines() {
            let job = serde_json::from_str::<Value>(&line?)?["object"].take();
            if let Some(outcome) = api::job_outcome(&job) {
                ensure!(outcome == "Complete", "{} failed", job["metadata"]["name"]);
                ended.entry(text(&job["metadata"]["name"]).to_owned()).or_insert_with(now);
            }
            if ended.len() == total {
                return Ok(ended);
            }
        }
        anyhow::bail!("the watch on Jobs ended early")
    });
    let mut began = HashMap::new();
    for round in 0..samples {
        let mut variants = variants();
        fastrand::shuffle(&mut variants);
        for (kind, template) in variants {
            pause(0.3 + fastrand::f64()); // any phase of kubelet's one-second look
            began.insert(format!("{kind}-{round}"), now());
            team.create("jobs", &Namespace::job_object(&format!("{kind}-{round}"), &template));
        }
    }
    let ended = watcher.join().ok().context("the watch failed")??;
    let names = |kind: &'static str| (0..samples).map(move |round| format!("{kind}-{round}"));
    let took = |kind| names(kind).map(|name| ended[&name] - began[&name]).collect::<Vec<_>>();
    compare("Job to Complete, s, against no sidecar", &took("ours"), &took("none"), mean);
    compare("Job to Complete, s, against a native sidecar", &took("ours"), &took("native"), mean);
    compare("The same with no signal handler", &took("ours-deaf"), &took("native-deaf"), mean);

    let to_signal = |kind, from: fn(&Pod) -> Result<f64>| {
        let pods = names(kind).map(|name| team.labelled(&format!("job-name={name}")));
        pods.map(|pod| Ok((stamp(&pod, "side")? - from(&pod)?) * 1e3)).collect::<Result<Vec<_>>>()
    };
    let exit = |pod: &Pod| stamp(pod, "main");
    compare("Main's exit to the signal, median ms", &to_signal("ours", exit)?, &to_signal("native", exit)?, median);
    for (what, from) in [
        ("CRI shows the exit", shown_by_cri as fn(&Pod) -> _),
        ("Bookend decides", decided),
        ("containerd has the call", asked),
    ] {
        println!("{what}, to the signal, median ms: {}", interval([&to_signal("ours", from)?], |[set]| median(set)));
    }
    Ok(())
}
