//! The manual's commands for a cluster work as they are printed, once the reader has filled in the names.

use std::fs;
use std::os::unix::fs::symlink;

use node_tests::team;
use serde_json::json;
use testkit::pod::{Template, idle};
use testkit::{chart, command, daemon, image, must, node, root, run, until_true, vault};

/// In the order in which a reader would meet them.
const PAGES: [&str; 6] = [
    "install",
    "moving",
    "new-nodes",
    "configuration",
    "upgrading",
    "troubleshooting",
];

/// The lines of a page's shell blocks that talk to a cluster which has Bookend.
fn commands(page: &str) -> Vec<String> {
    let text = fs::read_to_string(root().join(format!("docs/{page}.md"))).unwrap();
    let blocks = text.split("```sh\n").skip(1);
    let lines = blocks.flat_map(|block| block.lines().take_while(|line| *line != "```"));
    let wanted =
        lines.filter(|line| line.starts_with("kubectl ") || line.starts_with("helm upgrade "));
    wanted.map(String::from).collect()
}

fn filled_in(line: &str) -> String {
    line.replace("$IMAGE", "bookend.test/bookend")
        .replace("> user-data.sh", "> /run/user-data.sh")
        .replace("NODE", node::NAME)
        .replace("NAMESPACE", "team-a")
        .replace("POD", "app")
        .replace("busybox", image::BUSYBOX)
}

#[test]
fn every_command_for_a_cluster_succeeds_as_printed() {
    let team = team("team-a");
    vault::start();
    chart::apply(json!({"config": {"mode": "observe"}}));
    chart::rolled_out();
    let app = Template::new([idle("app")]).azure().account("app");
    team.pod("app", &app).reaches("app", "running");
    let bin = format!("{}/bin", node::FOLDER);
    symlink("bookend", format!("{bin}/kubectl-bookend")).unwrap();

    for page in PAGES {
        if page == "troubleshooting" {
            // As the earlier pages say, a workload is restarted once its namespace is enforced.
            until_true("the new configuration", || {
                daemon::status()["enforceNamespaces"] == json!(["team-a"])
            });
            must("kubectl -n team-a delete pod app");
            team.pod("app", &app).reaches("app", "running");
        }
        let lines = commands(page);
        assert!(!lines.is_empty(), "{page}");
        for line in lines {
            let mut shell = command("sh -c", &[&filled_in(&line)]);
            let said = run(shell.current_dir(root()));
            println!("$ {line}\n{}", said.unwrap());
        }
    }

    until_true("the debug pod to switch the gate off", || {
        fs::exists("/var/lib/bookend/gate-off").unwrap()
    });
}
