//! The last test, since it changes the mode.

use testkit::api;
use testkit::laptop::{bookend, user_with};
use testkit::pod::{Template, idle};
use testkit::{chart, daemon};

use crate::developer::follow_advice;
use crate::{says, team, values};

#[test]
fn a_developer_is_told_that_a_pod_came_after_the_drain_began() {
    let team = team("drain-enforced");
    let as_developer = format!("--kubeconfig {}", user_with("edit", &team));
    let template = Template::new([idle("app")]).azure().account("app");
    team.pod("before", &template).reaches("app", "running");
    chart::apply(values("drain"));
    // Kubelet updates a pod's volumes when the pod changes.
    let nudge = serde_json::json!({"metadata": {"annotations": {"mode": "drain"}}});
    api::send("PATCH", &chart::rolled_out().path(), &nudge);
    says("status --all-nodes", "Config:   the newest on 1");
    assert_eq!(daemon::status()["mode"], "drain");
    team.pod("after", &template).reaches("app", "running");

    for pod in ["before", "after"] {
        let answer = bookend(&format!("why {pod} {as_developer}"));
        assert!(
            answer.code == 2 && answer.output.contains("began to drain"),
            "{}",
            answer.output
        );
        follow_advice(pod, &as_developer);
    }
    says(&format!("why before {as_developer}"), "verdict    it works");
    let after = says(
        &format!("why after {as_developer}"),
        "note       Bookend is draining",
    );
    assert!(
        after.code == 1 && after.output.contains("gets       nothing"),
        "{}",
        after.output
    );
}
