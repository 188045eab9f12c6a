//! What Kubernetes makes of a pod that fails, or that cannot end.

use super::*;

/// A stopped sidecar does not get the code of a main container that has failed. With `keep`, this one has it anyway.
#[test]
fn the_mains_code_in_a_sidecar_would_show_as_error_but_would_match_a_failure_policy() {
    let team = team("failure-policy");
    let codes = json!({"containerName": "a-side", "operator": "NotIn", "values": [0]});
    let policy = json!({"rules": [{"action": "FailJob", "onExitCodes": codes}]});
    let cases = [
        ("neutral", "Completed", "BackoffLimitExceeded"),
        ("keep", "Error", "PodFailurePolicy"),
    ];
    let pods = cases.map(|(exit_code, ..)| {
        let main = shell("main", &format!("{UNTIL_TOLD}; exit 3"));
        let template = Template::new([sidecar("a-side", "--on exit:3"), main])
            .bookend("sidecars", "a-side")
            .bookend("exit-code", exit_code);
        let job = Namespace::job_object(exit_code, &template);
        let job = with(job, json!({"spec": {"podFailurePolicy": policy}}));
        team.create("jobs", &job);
        team.labelled(&format!("job-name={exit_code}"))
    });
    pods.iter().for_each(|pod| finish(pod, "a-side"));
    for (pod, (job, want_status, want_reason)) in pods.iter().zip(cases) {
        assert_eq!(team.outcome(job), "Failed");
        assert_eq!(pod.end(), "Failed");
        let row = testkit::must(&format!(
            "kubectl --namespace failure-policy get pod {} --no-headers",
            pod.name
        ));
        assert_eq!(row.split_whitespace().nth(2), Some(want_status));
        let job = api::get(&team.path(&format!("jobs/{job}"))).unwrap();
        assert_eq!(job["status"]["conditions"][0]["reason"], want_reason);
    }
}

#[test]
fn a_sidecar_that_cannot_be_pulled_is_reported_with_the_remedy() {
    let team = team("unpullable");
    let missing = json!({"image": "bookend.test/missing:1", "imagePullPolicy": "Never"});
    let template = Template::new([shell("main", "true"), with(sidecar("side", ""), missing)])
        .bookend("sidecars", "side");
    let plain = team.job("plain", &template);
    let waiting = template
        .bookend("wait-for-sidecars", "true")
        .bookend("start-timeout", "2s");
    let waiting = team.job("waiting", &waiting);
    for pod in [&plain, &waiting] {
        let reason = daemon::logged(pod, "cannot end");
        assert!(reason.contains("side has not started (ErrImageNeverPull)"));
        assert!(reason.contains("kubectl set image"), "{reason}");
        assert_eq!(daemon::status_of(pod)["unstartedSidecars"], json!(["side"]));
    }
    for (job, pod, want) in [("plain", plain, "Complete"), ("waiting", waiting, "Failed")] {
        testkit::must(&format!(
            "kubectl --namespace unpullable set image pod/{} side={}",
            pod.name,
            image::SIDECAR
        ));
        assert_eq!(team.outcome(job), want);
    }
}
