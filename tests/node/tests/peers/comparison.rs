//! What a container sees is the same, whether a webhook or Bookend serves it.

use std::collections::BTreeMap;

use node_tests::secrets::POD_IDENTITY;
use serde_json::{Value, json};
use testkit::api::{self, Namespace, Pod};
use testkit::peers::{self, Provider, Webhook};
use testkit::{cloud, daemon, from_base64, in_parallel, laptop, until_true, vault};

use crate::manifests::{self, Manifest};
use crate::{OTHER_AUDIENCES, start_bookend};

/// The sorted lines of each container's report, by `pod/container`.
type Reports = BTreeMap<String, Vec<String>>;

/// A token's claims without those that differ from one token to the next. Other content stays as it is.
fn comparable(content: &str) -> String {
    if content.starts_with("hvs.") {
        let (status, _) = vault::call("POST", "auth/token/lookup", &json!({"token": content}));
        return format!("a Vault token, whose lookup gives {status}");
    }
    let mut audiences = daemon::AUDIENCES.into_iter().chain(OTHER_AUDIENCES);
    let Some(mut claims) = audiences.find_map(|audience| cloud::verify(content, audience).ok())
    else {
        return format!("{content:?}");
    };
    let life = claims["exp"].as_u64().unwrap() - claims["iat"].as_u64().unwrap();
    // The webhook picks the life of Pod Identity's token at random.
    claims["life"] = match claims["aud"][0] == cloud::AGENT_AUDIENCE {
        true if (22 * 3600..=24 * 3600).contains(&life) => "22 to 24 hours".into(),
        _ => life.into(),
    };
    assert!(
        claims["kubernetes.io"]["pod"]["uid"].take().is_string(),
        "it is bound to a pod"
    );
    for claim in ["exp", "iat", "nbf", "jti"] {
        claims[claim] = Value::Null;
    }
    claims.to_string()
}

fn report(pod: &Pod, container: &str) -> Vec<String> {
    pod.logs(container, "end\n");
    let line = |line: &str| match line.rsplit_once(' ') {
        Some((file, content)) if line.starts_with("file ") && content != "unreadable" => {
            format!("{file} {}", comparable(&from_base64(content)))
        }
        _ => line.to_owned(),
    };
    let log = pod.log(container);
    // The manual lists this difference: Azure's token is also at its path before v1.6.
    let lines = log
        .lines()
        .filter(|line| !line.starts_with("file /var/run/secrets/azure/tokens/"));
    let mut lines: Vec<_> = lines
        .filter(|line| line.starts_with("file ") || line.starts_with("variable "))
        .map(line)
        .collect();
    lines.sort();
    lines
}

/// Runs each manifest, and removes its pod again. `check` sees each pod while it exists.
fn run(team: &Namespace, manifests: &[&Manifest], check: impl Fn(&Pod) + Sync) -> Reports {
    let reports = in_parallel(6, manifests, |manifest| {
        let pod = team.pod(&manifest.name, &manifest.pod);
        let report = |name: &String| (format!("{}/{name}", manifest.name), report(&pod, name));
        let reports: Vec<_> = manifest.containers.iter().map(report).collect();
        check(&pod);
        team.delete(&format!("pods/{}", manifest.name), None);
        reports
    });
    until_true("the pods to go", || {
        api::items(&team.path("pods")).is_empty()
    });
    reports.into_iter().flatten().collect()
}

/// The differences that the manual lists.
fn is_listed_difference(name: &str, found: &[String], by_webhook: &Reports) -> bool {
    let want = &by_webhook[name];
    let (pod, container) = name.split_once('/').unwrap();
    // Anyone may read a binding's certificates, so they do not get the pod's fsGroup.
    if pod.starts_with("binding-") {
        let as_roots = |line: &String| line.replace("ca.crt 644 0:2000", "ca.crt 644 0:0");
        return want.iter().map(as_roots).eq(found.iter().cloned());
    }
    // An init container that comes before the agent finds no files. Under Bookend it may find the app's.
    if ["init", "native"].contains(&container) && want.is_empty() {
        let apps = &by_webhook[&format!("{pod}/app")];
        return found
            .iter()
            .all(|line| line.starts_with("file ") && apps.contains(line));
    }
    // The token's file gets the pod's fsGroup, like the other files. The agent gives it its own group.
    let with_fs_group = want.iter().map(|line| {
        line.replace(
            "/vault/secrets/token 640 1000:3000",
            "/vault/secrets/token 640 1000:2000",
        )
    });
    pod.ends_with("group") && with_fs_group.eq(found.iter().cloned())
}

#[track_caller]
fn assert_same(found: &Reports, by_webhook: &Reports) {
    let differ = found.iter().filter(|(name, lines)| {
        by_webhook[*name] != **lines && !is_listed_difference(name, lines, by_webhook)
    });
    let differences: Vec<_> = differ
        .map(|(name, lines)| {
            format!(
                "{name}\nwebhook: {:#?}\nfound: {lines:#?}",
                by_webhook[name]
            )
        })
        .collect();
    assert!(
        differences.is_empty(),
        "{} differ:\n{}",
        differences.len(),
        differences.join("\n")
    );
}

/// `check` finds what the real webhook has added, and judges the pod without it.
fn assert_check_sets_the_webhook_aside(provider: Provider, team: &Namespace, manifest: &Manifest) {
    // Under `Never`, nobody could know whether both of its containers end.
    let always = json!({"restartPolicy": "Always"});
    let server = manifest.pod.clone().spec(always);
    let (name, movable, blocked) = match provider {
        Provider::Azure => ("azure", server.endpoint(), None),
        Provider::Eks => ("aws", server, None),
        Provider::Vault => {
            let blocked = server.clone().vault(&[("auth-type", "gcp")]);
            ("vault", server, Some(blocked))
        }
    };
    team.pod("movable", &movable);
    let mut want = Vec::new();
    if let Some(blocked) = blocked {
        team.pod("blocked", &blocked);
        want.push("Pod/blocked stay 1");
    }
    // Nothing has tried Vault from the node yet.
    want.push(match provider {
        Provider::Vault => "Pod/movable unknown 1",
        _ => "Pod/movable unchanged 1",
    });
    let report = laptop::bookend(&format!("check -n {} -o json", team.0)).json();
    assert_eq!(laptop::verdicts(&report), want, "{report:#}");
    assert_eq!(
        report["workloads"][want.len() - 1]["providers"],
        json!([name])
    );
    let want_given_back = match provider {
        Provider::Azure => json!({"containers": 1, "millicores": 0, "memoryBytes": 0}),
        Provider::Eks => json!({"containers": 0, "millicores": 0, "memoryBytes": 0}),
        Provider::Vault => json!({"containers": 1, "millicores": 1, "memoryBytes": 64 << 20}),
    };
    assert_eq!(report["givenBack"], want_given_back);
    team.delete("pods", Some(1));
    until_true("the pods to go", || {
        api::items(&team.path("pods")).is_empty()
    });
}

fn compare(provider: Provider, program: &str) {
    let team = Namespace::new(program);
    let manifests = manifests::all(provider);
    assert!(manifests.len() >= 40);
    for manifest in &manifests {
        team.account(&manifest.name, &manifest.account_annotations);
    }
    let opting_in = manifests
        .iter()
        .filter(|manifest| manifest.account_annotations.contains(&POD_IDENTITY));
    peers::associate(&team.0, opting_in.map(|manifest| manifest.name.as_str()));
    let all: Vec<_> = manifests.iter().collect();
    // Each way to ask, and each shape, at least once.
    let some: Vec<_> = manifests.iter().step_by(3).collect();

    let mut webhook = Webhook::start(provider, program, &["CREATE"]);
    let by_webhook = run(&team, &all, |_| {});
    for manifest in &manifests {
        let lines = &by_webhook[&format!("{}/app", manifest.name)];
        assert!(
            lines.iter().any(|line| line.starts_with("file ")),
            "the webhook did not serve {}",
            manifest.name
        );
    }

    assert_check_sets_the_webhook_aside(provider, &team, &manifests[0]);

    let _daemon = start_bookend();
    let by_both = run(&team, &some, |pod| {
        assert_eq!(
            daemon::lines(pod, "injected"),
            [] as [Value; 0],
            "nothing is injected twice"
        );
    });
    assert_same(&by_both, &by_webhook);

    webhook.kill();
    let by_bookend = run(&team, &all, |pod| {
        assert!(!daemon::lines(pod, "injected").is_empty())
    });
    assert_same(&by_bookend, &by_webhook);
    println!(
        "{program}: {} manifests and {} containers are the same, but for the listed differences",
        all.len(),
        by_bookend.len()
    );
}

#[test]
fn azure() {
    compare(Provider::Azure, "azure-webhook");
}

#[test]
fn eks() {
    compare(Provider::Eks, "eks-webhook");
}

#[test]
fn vault() {
    vault::start();
    compare(Provider::Vault, "vault-injector");
}
