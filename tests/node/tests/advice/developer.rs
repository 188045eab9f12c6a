//! What a developer finds out with only the role `edit` in their namespace.

use node_tests::holds::{self, let_side_listen, probed, waiting};
use serde_json::{Value, json};
use testkit::api;
use testkit::laptop::{bookend, user_with};
use testkit::pod::*;
use testkit::{must, until_true, vault};

use crate::{says, team};

/// Runs the command that `why` suggests, as the same user.
pub fn follow_advice(pod: &str, as_developer: &str) {
    let answer = says(&format!("why {pod} {as_developer}"), "annotate pod");
    let command = answer
        .output
        .split('`')
        .find(|part| part.starts_with("kubectl"))
        .unwrap();
    must(&format!("{command} {as_developer}"));
}

#[test]
fn a_held_main_says_in_its_own_log_for_what_it_waits() {
    let team = team("held-enforced");
    let as_developer = format!("--kubeconfig {}", user_with("edit", &team));
    let side = probed(holds::side(), json!({"httpGet": {"port": holds::PORT}}));
    let held = team.pod("held", &waiting([idle("main"), side.clone()]));
    let timed_out = team.pod(
        "timed-out",
        &waiting([idle("main"), side]).bookend("start-timeout", "1s"),
    );

    let reason = "the sidecar side is not ready";
    until_true("the probe's answer to be in the log", || {
        let log = held.whole_log("main");
        log.contains(reason) && log.contains("refused")
    });
    assert_eq!(says(&format!("why held {as_developer}"), reason).code, 1);
    let_side_listen(&held);
    held.logs("main", "ready");
    let log = must(&format!("kubectl logs held -c main {as_developer}"));
    assert!(
        log.ends_with("bookend: the wait for the sidecars is over\nready\n"),
        "{log}"
    );
    let released = bookend(&format!("why held {as_developer}"));
    assert!(
        released.code == 2 && !released.output.contains(reason),
        "{}",
        released.output
    );

    timed_out.end();
    let answer = says(
        &format!("why timed-out {as_developer}"),
        "after its start-timeout of 1s",
    );
    assert!(
        answer.code == 1 && answer.output.contains("side is not ready"),
        "{}",
        answer.output
    );
}

#[test]
fn a_pod_with_no_shell_tells_of_a_failing_refresh_once_it_is_asked() {
    let team = team("refresh-enforced");
    let as_developer = format!("--kubeconfig {}", user_with("edit", &team));
    vault::write(
        "secret/data/refreshed",
        &json!({"data": {"v": "first-value"}}),
    );
    let template = Template::new([sidecar("app", "")]).vault(&[
        ("agent-inject-secret-x", "secret/refreshed"),
        ("template-static-secret-render-interval", "2s"),
    ]);
    let [asks, neighbour] = ["asks", "neighbour"].map(|name| team.pod(name, &template));
    asks.reaches("app", "running");
    let why = format!("why asks {as_developer}");
    assert_eq!(bookend(&why).code, 2);
    follow_advice("asks", &as_developer);
    assert_eq!(says(&why, "verdict    it works").code, 0);

    vault::call("DELETE", "secret/metadata/refreshed", &Value::Null);
    assert_eq!(
        says(&why, "cannot get secret/refreshed: Vault said 404").code,
        1
    );
    let log = asks.log("app");
    assert!(
        log.contains("Vault said 404") && !log.contains("first-value"),
        "{log}"
    );
    neighbour.assert_undisturbed("app");
    assert_eq!(api::writes_by_bookend(), [] as [Value; 0]);
}

#[test]
fn a_job_that_hangs_is_given_the_annotation_that_ends_it() {
    let team = team("hang-enforced");
    let as_developer = format!("--kubeconfig {}", user_with("edit", &team));
    let pod = team.job(
        "job",
        &Template::new([shell("main", "true"), sidecar("tunnel", "")]),
    );
    let why = format!("why {} {as_developer}", pod.name);
    says(
        &why,
        r#"this ends the pod: metadata: {annotations: {bookend.dev/sidecars: "tunnel"}}"#,
    );
    must(&format!(
        "kubectl annotate pod {} bookend.dev/sidecars=tunnel {as_developer}",
        pod.name
    ));
    assert_eq!(team.outcome("job"), "Complete");
    assert_eq!(bookend(&why).code, 0);
}

#[test]
fn a_pod_that_got_nothing_is_told_that_its_namespace_is_observed() {
    let team = team("observed");
    let as_developer = format!("--kubeconfig {}", user_with("edit", &team));
    let pod = team.pod("app", &Template::new([idle("app")]).azure().account("app"));
    pod.reaches("app", "running");
    let answer = says(&format!("why app {as_developer}"), "only observed");
    assert!(
        answer.code == 1 && answer.output.contains("gets       nothing"),
        "{}",
        answer.output
    );
}
