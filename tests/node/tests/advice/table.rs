//! Each command is asked about each case. No broken pod may be called fine, and no sound one broken.

use std::collections::BTreeMap;
use std::fs;

use node_tests::holds;
use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod, text};
use testkit::laptop::{bookend, user_with};
use testkit::{must, node, until_true};

use crate::cases::{self, Case, Fate};
use crate::team;

/// By the cases' names: `works`, `broken` or `unknown`.
type Verdicts = BTreeMap<String, String>;

fn verdicts_in(report: &Value) -> Verdicts {
    let workloads = report["workloads"].as_array().unwrap().iter();
    let verdict = |workload: &Value| match text(&workload["verdict"]) {
        "unchanged" => "works".to_owned(),
        "change" | "stay" => "broken".to_owned(),
        other => other.to_owned(),
    };
    workloads
        .map(|workload| (text(&workload["name"]).into(), verdict(workload)))
        .collect()
}

fn explain(team: &Namespace) -> Verdicts {
    let manifests = format!("{}/table.json", node::FOLDER);
    let config = format!("{}/table-config.yaml", node::FOLDER);
    fs::write(
        &manifests,
        must(&format!(
            "kubectl -n {} get jobs,serviceaccounts -o json",
            team.0
        )),
    )
    .unwrap();
    let installed = api::get("/api/v1/namespaces/bookend/configmaps/bookend").unwrap();
    fs::write(&config, text(&installed["data"]["config.yaml"])).unwrap();
    verdicts_in(&bookend(&format!("explain -f {manifests} --config {config} -o json")).json())
}

fn check(team: &Namespace) -> Verdicts {
    verdicts_in(&bookend(&format!("check -n {} -o json", team.0)).json())
}

fn why(runs: &[(&Case, Pod)], flags: &str) -> Verdicts {
    let ask = |(case, pod): &(&Case, Pod)| {
        let answer = bookend(&format!("why {} -o json {flags}", pod.name)).json();
        (case.name.into(), text(&answer["verdict"]).into())
    };
    runs.iter().map(ask).collect()
}

fn await_fate(team: &Namespace, case: &Case, pod: &Pod) {
    let says = |word: &str| {
        pod.reaches("main", "running");
        pod.logs("main", "ready");
        assert!(pod.log("main").starts_with(word), "{}", case.name);
    };
    match case.fate {
        Fate::Runs => says("found"),
        Fate::GoesWithout => says("missing"),
        Fate::Completes => assert_eq!(team.outcome(case.name), "Complete", "{}", case.name),
        Fate::Fails => assert_eq!(team.outcome(case.name), "Failed"),
        Fate::Refused(cause) => {
            pod.event(cause);
            pod.reaches("main", "waiting");
        }
        Fate::Hangs => {
            pod.reaches("main", "terminated");
            pod.reaches("side", "running");
        }
        Fate::Held => {
            holds::assert_held_by_hook(pod);
            until_true("the hold", || pod.whole_log("main").contains("is held"));
        }
        Fate::StuckInInit => _ = pod.reaches("first", "running"),
        Fate::Unscheduled => _ = pod.event("didn't match Pod's node affinity/selector"),
    }
}

/// After all the questions, and long after the sound Jobs have completed.
fn assert_still_stuck(case: &Case, pod: &Pod) {
    let stuck = match case.fate {
        Fate::Hangs | Fate::Held => "side",
        Fate::StuckInInit => "first",
        _ => return,
    };
    assert!(
        pod.status(stuck)["state"]["running"].is_object(),
        "{}",
        case.name
    );
}

/// Prints the counts, and gives the wrong verdicts and the number of unknowns.
fn compare(command: &str, verdicts: &Verdicts, cases: &[Case]) -> (Vec<String>, usize) {
    let mut wrong = Vec::new();
    let mut unknown = Vec::new();
    let mut asked = 0;
    for case in cases {
        let Some(verdict) = verdicts.get(case.name) else {
            continue;
        };
        asked += 1;
        match (verdict.as_str(), case.fate.is_sound()) {
            ("works", true) | ("broken", false) => {}
            ("unknown", _) => unknown.push(case.name),
            _ => wrong.push(format!(
                "{command}: {} is {verdict}, and {:?}",
                case.name, case.fate
            )),
        }
    }
    println!(
        "{command}: of {asked}, {} are wrong and {} cannot be known: {unknown:?}",
        wrong.len(),
        unknown.len()
    );
    (wrong, unknown.len())
}

#[test]
fn no_broken_pod_is_called_fine_and_no_sound_pod_broken() {
    let team = team("table-enforced");
    let cases = cases::all(&team);
    let sound = cases.iter().filter(|case| case.fate.is_sound()).count();
    assert!(sound >= 20 && cases.len() - sound >= 20);
    for case in &cases {
        let mut job = Namespace::job_object(case.name, &case.template);
        job["spec"]["suspend"] = true.into();
        team.create("jobs", &job);
    }
    let explained = explain(&team);
    let checked = check(&team);
    assert_eq!([explained.len(), checked.len()], [cases.len(); 2]);

    let mut runs = Vec::new();
    // A few at a time, since no test should rest on how a busy node copes.
    for batch in cases.chunks(10) {
        for case in batch {
            let job = team.path(&format!("jobs/{}", case.name));
            api::send("PATCH", &job, &json!({"spec": {"suspend": false}}));
        }
        for case in batch {
            let pod = team.labelled(&format!("job-name={}", case.name));
            await_fate(&team, case, &pod);
            runs.push((case, pod));
        }
    }
    let as_developer = format!("--kubeconfig {}", user_with("edit", &team));
    // Each with the most that it may leave unknown. `check` no longer lists a Job that has ended.
    let answers = [
        ("explain", explained, 23),
        ("check, before they run", checked, 22),
        ("check, while they run", check(&team), 4),
        ("why, with the role edit", why(&runs, &as_developer), 17),
        (
            "why, with the daemon's view",
            why(&runs, &format!("-n {}", team.0)),
            4,
        ),
    ];
    let mut faults = Vec::new();
    for (command, verdicts, most_unknown) in answers {
        let (wrong, unknown) = compare(command, &verdicts, &cases);
        faults.extend(wrong);
        faults
            .extend((unknown > most_unknown).then(|| format!("{command}: {unknown} are unknown")));
    }
    runs.iter()
        .for_each(|(case, pod)| assert_still_stuck(case, pod));
    assert!(faults.is_empty(), "{faults:#?}");
}
