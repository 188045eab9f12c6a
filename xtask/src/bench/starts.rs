//! How long a pod takes from its creation until its app runs.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use testkit::api::{self, Namespace, Pod};
use testkit::daemon::{self, Daemon};
use testkit::pod::*;
use testkit::{cloud, in_parallel, node, pause, tools, until, vault};

use super::statistics::{compare, mean};
use super::{now, seconds};

pub(super) const BURST: usize = 50;
const BURSTS: usize = 3;

fn app() -> Template {
    Template::new([idle("app")]).account("app")
}

/// A pod that Bookend has nothing to do for.
pub fn rival(template: Template) -> Template {
    template.label("eks.amazonaws.com/skip-pod-identity-webhook", "true")
}

/// What the two webhooks would have written.
fn written_in_the_spec() -> Template {
    let tokens = [
        ("azure", AZURE_TOKEN, daemon::AUDIENCES[0]),
        ("aws", AWS_TOKEN, daemon::AUDIENCES[1]),
    ];
    let tokens = tokens
        .map(|(name, path, audience)| (name, path.rsplit_once('/').unwrap_or_default(), audience));
    let volumes = tokens.map(|(name, (_, file), audience)| json!({"name": name, "projected": {"sources": [{"serviceAccountToken": {"audience": audience, "path": file}}]}}));
    let mounts = tokens
        .map(|(name, (folder, _), _)| json!({"name": name, "mountPath": folder, "readOnly": true}));
    let env = [
        ("AZURE_CLIENT_ID", "bench"),
        ("AZURE_TENANT_ID", cloud::TENANT),
        ("AZURE_FEDERATED_TOKEN_FILE", AZURE_TOKEN),
        ("AZURE_AUTHORITY_HOST", cloud::ENTRA),
        ("AWS_ROLE_ARN", ROLE.1),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", AWS_TOKEN),
    ];
    let container = with(
        idle("app"),
        json!({"volumeMounts": mounts, "env": env.map(|(name, value)| json!({"name": name, "value": value}))}),
    );
    rival(app().spec(json!({"containers": [container], "volumes": volumes})))
}

/// What the injector would have written, with the node's own `vault` program in place of its image.
fn with_agent() -> Template {
    let program = tools::cache().join("node/bin/vault");
    let host = [
        ("vault", program.to_str().unwrap_or_default(), "/vault/bin"),
        ("lib", "/lib", "/lib"),
        ("lib64", "/lib64", "/lib64"),
    ];
    let secrets = json!({"name": "secrets", "mountPath": "/vault/secrets"});
    let mut mounts = host
        .map(|(name, _, at)| json!({"name": name, "mountPath": at, "readOnly": true}))
        .to_vec();
    let mut volumes = host
        .map(|(name, path, _)| json!({"name": name, "hostPath": {"path": path}}))
        .to_vec();
    mounts.push(secrets.clone());
    volumes.push(json!({"name": "secrets", "emptyDir": {"medium": "Memory"}}));
    let agent = |name, once| {
        let config = json!({"exit_after_auth": once, "vault": {"address": vault::PLAIN_ADDRESS},
            "auto_auth": {"method": [{"type": "kubernetes", "config": {"role": "app"}}]},
            "template": [{"destination": "/vault/secrets/password", "contents": vault::PASSWORD_FILE.1}]});
        let script =
            r#"echo "$CONFIG" >/tmp/config.json; exec /vault/bin agent -config=/tmp/config.json"#;
        with(
            shell(name, script),
            json!({"volumeMounts": mounts, "env": [{"name": "CONFIG", "value": config.to_string()}]}),
        )
    };
    let containers = [
        with(idle("app"), json!({"volumeMounts": [secrets]})),
        agent("vault-agent", false),
    ];
    rival(app().spec(
        json!({"initContainers": [agent("vault-agent-init", true)], "containers": containers, "volumes": volumes}),
    ))
}

/// Seconds from `created` to the app's first line, by the runtime's stamp on it. The API shows it up to a second later.
fn start_time(pod: &Pod, created: f64) -> Result<f64> {
    pod.reaches("app", "running");
    let line = until("a first line", || {
        Some(
            api::call(
                "GET",
                &format!("{}/log?container=app&timestamps=true", pod.path()),
                None,
            )
            .1,
        )
        .filter(|log| log.contains("ready"))
    });
    let stamp = line.split(' ').next().context("no stamp")?;
    Ok(seconds(stamp)? - created)
}

/// The start times of each variant, from rounds in random order.
pub fn side_by_side(
    team: &Namespace,
    samples: usize,
    variants: &[Template],
) -> Result<Vec<Vec<f64>>> {
    let mut times = vec![Vec::new(); variants.len()];
    for round in 0..samples {
        let mut order = Vec::from_iter(0..variants.len());
        fastrand::shuffle(&mut order);
        let pods = order.into_iter().map(|kind| {
            pause(0.3 + fastrand::f64());
            (
                kind,
                now(),
                team.pod(&format!("kind{kind}-{round}"), &variants[kind]),
            )
        });
        for (kind, created, pod) in Vec::from_iter(pods) {
            times[kind].push(start_time(&pod, created)?);
        }
        // Removing pods is work too, and is over before the next round begins.
        if round % 15 == 14 {
            team.clear();
        }
    }
    Ok(times)
}

pub fn one_by_one(team: &Namespace, samples: usize) -> Result<()> {
    let variants = [
        app().azure(),
        written_in_the_spec(),
        rival(app()).vault(&[vault::PASSWORD_FILE]),
        with_agent(),
    ];
    let times = side_by_side(team, samples, &variants)?;
    compare(
        "Pod to running with Azure and AWS identity, s",
        &times[0],
        &times[1],
        mean,
    );
    compare(
        "Pod to running with a Vault secret, s",
        &times[2],
        &times[3],
        mean,
    );
    Ok(())
}

fn burst(team: &Namespace, template: &Template) -> Result<Vec<f64>> {
    let times = start_together(team, template);
    team.clear();
    times
}

/// Gives the start time of each of `BURST` pods, and leaves them running.
pub(super) fn start_together(team: &Namespace, template: &Template) -> Result<Vec<f64>> {
    let pods = in_parallel(BURST, 0..BURST, |n| {
        (now(), team.pod(&format!("n{n}"), template))
    });
    let running =
        || api::items(&team.path("pods?fieldSelector=status.phase=Running")).len() == BURST;
    testkit::until_true("the burst to run", || (pause(1.0), running()).1);
    pods.iter()
        .map(|(created, pod)| start_time(pod, *created))
        .collect()
}

pub fn in_bursts(team: &Namespace, mut daemon: Daemon) -> Result<()> {
    // Only Bookend's calls are slowed, and not kubelet's for the rival.
    testkit::server::relay(
        "127.0.0.1:6444",
        format!("{}:6443", node::ADDRESS),
        Duration::from_millis(50),
    );
    let slow = std::fs::read_to_string(node::KUBECONFIG)?
        .replace(&format!("{}:6443", node::ADDRESS), "127.0.0.1:6444");
    std::fs::write("/run/slow.conf", slow)?;
    burst(team, &written_in_the_spec())?; // to warm the node up
    for (what, kubeconfig) in [
        ("", node::KUBECONFIG),
        (", 50 ms added to each API call", "/run/slow.conf"),
    ] {
        drop(daemon);
        daemon =
            Daemon::spawn(json!({}), &format!("bookend run --kubeconfig {kubeconfig}")).ready();
        // Pods of one burst are not independent, so each burst is one sample.
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        for _ in 0..BURSTS {
            ours.push(mean(&burst(team, &app().azure())?));
            theirs.push(mean(&burst(team, &written_in_the_spec())?));
        }
        compare(
            &format!("Mean of {BURST} pods at once{what}, s"),
            &ours,
            &theirs,
            mean,
        );
        println!(
            "  refusals in those {} starts: {}",
            BURST * BURSTS,
            daemon::metric("bookend_refused_total", "").abs()
        );
    }
    Ok(())
}
