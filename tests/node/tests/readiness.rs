//! New nodes with a start-up taint, which the real node-readiness-controller removes.

use node_tests::joins::{Pool, nodes_warned_of};
use node_tests::team;
use serde_json::json;
use testkit::node::member::Member;
use testkit::peers::{self, Program};
use testkit::{api, chart, command, must, node, run, vault};

/// As `docs/new-nodes.md` has them.
const KUBELET_FLAGS: &str = "--node-labels=bookend.dev/wait-for-daemon=true \
                             --register-with-taints=readiness.k8s.io/bookend=pending:NoSchedule";

/// Sends a node's status back with its labels, as the reporter of `member` would, and gives the refusal.
fn report_as(member: &Member, node: &str, change: impl Fn(&mut serde_json::Value)) -> String {
    let pod = must(&format!(
        "kubectl -n bookend get pods -l app.kubernetes.io/name=bookend-reporter --field-selector spec.nodeName={} -o name",
        member.name
    ));
    let token = must(&format!(
        "kubectl -n bookend create token bookend-reporter --bound-object-kind Pod --bound-object-name {}",
        pod.trim().trim_start_matches("pod/")
    ));
    let path = format!("/api/v1/nodes/{node}");
    let mut object = api::get(&path).unwrap();
    object["metadata"]["resourceVersion"].take();
    change(&mut object);
    let file = format!("{}/node-status.json", node::FOLDER);
    std::fs::write(&file, object.to_string()).unwrap();
    let line = format!(
        "kubectl --token {} replace --raw {path}/status -f {file}",
        token.trim()
    );
    run(&mut command(&line, &[])).unwrap_err().to_string()
}

#[test]
fn with_a_start_up_taint_no_pod_starts_bare() {
    vault::start();
    let definition = peers::folder().unwrap().join("readiness-crd.yaml");
    must(&format!("kubectl apply -f {}", definition.display()));
    must("kubectl wait --for=condition=Established crd/nodereadinessrules.readiness.node.x-k8s.io");
    let _controller = Program::start("readiness-controller", "", &[]);
    let rule = json!({"readinessRule": true, "reporterImage": peers::READINESS_REPORTER});
    chart::apply(json!({"newNodes": rule}));
    chart::rolled_out();
    let pool = Pool {
        prepare: &|member| member.import("reporter.tar"),
        kubelet_flags: KUBELET_FLAGS,
    };

    let (member, _) = pool.join(&team("first"));
    chart::rolled_out_on(2);
    assert_eq!(nodes_warned_of(), 1, "only of the first node");
    let refusal = report_as(&member, node::NAME, |_| {});
    assert!(refusal.contains("only on its own node"), "{refusal}");
    let refusal = report_as(&member, &member.name, |node| {
        node["metadata"]["labels"]["trusted"] = "yes".into()
    });
    assert!(
        refusal.contains("may not change a node's labels"),
        "{refusal}"
    );
    drop(member);

    pool.assert_that_no_join_has_a_bare_pod("tainted");
}
