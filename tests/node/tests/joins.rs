//! New nodes with nothing to guard them, and with the gate in their user data.

use node_tests::fleet::found;
use node_tests::joins::{Pool, nodes_warned_of};
use node_tests::team;
use serde_json::json;
use testkit::node::member::Member;
use testkit::{chart, command, image, node, run, vault};

fn install() {
    vault::start();
    chart::apply(json!({}));
    chart::rolled_out();
}

#[test]
fn a_with_no_guard_pods_start_bare_and_doctor_warns() {
    install();
    let pool = Pool {
        prepare: &|_| {},
        kubelet_flags: "",
    };
    let (_member, _) = pool.join(&team("unguarded"));
    assert_eq!(found("bare", "unguarded").len(), 2);
    chart::rolled_out_on(2);
    assert_eq!(nodes_warned_of(), 2);
}

#[test]
fn b_with_the_gate_in_user_data_no_pod_starts_bare() {
    install();
    let print = format!(
        "kubectl -n bookend exec ds/bookend -c bookend -- bookend node-setup --gate --print \
         --config /etc/bookend/config.yaml --image {} --restart-command",
        image::BOOKEND
    );
    let script = run(&mut command(&print, &[&node::RESTART_CONTAINERD])).unwrap();
    let prepare = |member: &Member| {
        member.import("bookend.tar");
        member.shell(&script);
        // The script's pull would otherwise leave the daemon nothing to wait for.
        let names = "$(ctr -n k8s.io images list | grep $digest | cut -d ' ' -f 1)";
        member.shell(&format!(
            "digest=$(ctr -n k8s.io images list | grep {} | grep -o 'sha256:[0-9a-f]*'); ctr -n k8s.io images rm --sync {names}",
            image::BOOKEND
        ));
    };
    let pool = Pool {
        prepare: &prepare,
        kubelet_flags: "",
    };
    let team = team("first");
    let (member, _) = pool.join(&team);
    let plain = team.labelled(&format!("job-name=first-{}-plain", member.name));
    plain.event("bookend gate");
    chart::rolled_out_on(2);
    assert_eq!(nodes_warned_of(), 1, "only of the first node");
    drop(member);
    pool.assert_that_no_join_has_a_bare_pod("user-data");
}
