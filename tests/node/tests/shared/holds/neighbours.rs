//! What one pod's checks may cost the others.

use node_tests::needs_identity;
use testkit::pod::Template;

use super::*;

/// Each level is a list of nine aliases of the one before.
fn nested_aliases() -> String {
    let mut check = "a0: &a0 [x,x,x,x,x,x,x,x,x]\n".to_owned();
    for level in 1..6 {
        let aliases = vec![format!("*a{}", level - 1); 9].join(",");
        check += &format!("a{level}: &a{level} [{aliases}]\n");
    }
    check
}

#[test]
fn checks_with_nested_aliases_cost_other_pods_nothing() {
    let team = team("hold-aliases");
    let names: Vec<_> = (0..8).map(|index| format!("side-{index}")).collect();
    // Their checks are read whether they run or not.
    let missing = json!({"image": "bookend.test/missing:1", "imagePullPolicy": "Never"});
    let sidecars = names
        .iter()
        .map(|name| with(sidecar(name, ""), missing.clone()));
    let mut costly = waiting(sidecars.chain([holds::main()]));
    for name in &names {
        costly = costly.bookend(&format!("ready.{name}"), &nested_aliases());
    }
    let costly = ["costly-0", "costly-1"].map(|name| team.pod(name, &costly));

    let ordinary = Template::new([needs_identity("main", "true")])
        .azure()
        .account("app");
    let ordinary = ["a", "b", "c"].map(|name| team.pod(name, &ordinary));
    for pod in &ordinary {
        assert_eq!(pod.end(), "Succeeded", "{} started bare", pod.name);
    }
    for pod in &costly {
        pod.event("YAML anchors and aliases are not allowed");
    }
}
