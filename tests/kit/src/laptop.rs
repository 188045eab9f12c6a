//! Runs the commands that an operator or a developer runs against the cluster.

use serde_json::{Value, json};

use crate::api::{self, Namespace};
use crate::{command, must, node, until_true};

pub struct Outcome {
    pub code: i32,
    pub output: String,
    pub errors: String,
}

impl Outcome {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.output)
            .unwrap_or_else(|_| panic!("{}{}", self.output, self.errors))
    }
}

/// As the cluster's administrator, unless the arguments name a kubeconfig.
pub fn bookend(arguments: &str) -> Outcome {
    let output = command(&format!("bookend {arguments}"), &[])
        .output()
        .unwrap();
    Outcome {
        code: output.status.code().unwrap(),
        output: String::from_utf8(output.stdout).unwrap(),
        errors: String::from_utf8(output.stderr).unwrap(),
    }
}

/// Gives the path of a kubeconfig whose user has this role in this namespace, and no other right.
pub fn user_with(role: &str, team: &Namespace) -> String {
    let name = &team.0;
    team.account(role, &[]);
    must(&format!(
        "kubectl -n {name} create rolebinding {role} --clusterrole {role} --serviceaccount {name}:{role}"
    ));
    let token = must(&format!("kubectl -n {name} create token {role}"));
    let file = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": name}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("https://{}:6443", node::ADDRESS), "certificate-authority": node::CA}}],
        "users": [{"name": "u", "user": {"token": token.trim()}}],
    });
    let path = format!("{}/{role}-{name}.conf", node::FOLDER);
    std::fs::write(&path, file.to_string()).unwrap();
    until_true("the role to hold", || {
        crate::run(&mut command(
            &format!("kubectl --kubeconfig {path} get pods"),
            &[],
        ))
        .is_ok()
    });
    path
}

/// Each workload of `check`'s report, as `Kind/name verdict pods`.
pub fn verdicts(report: &Value) -> Vec<String> {
    let line = |workload: &Value| {
        let [kind, name, verdict] =
            ["kind", "name", "verdict"].map(|key| api::text(&workload[key]));
        format!("{kind}/{name} {verdict} {}", workload["pods"])
    };
    report["workloads"]
        .as_array()
        .unwrap()
        .iter()
        .map(line)
        .collect()
}
