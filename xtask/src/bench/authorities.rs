//! Memory with 200 pods that each trust a certificate authority of their own.

use std::fs;

use anyhow::Result;
use serde_json::json;
use testkit::api::Namespace;
use testkit::daemon::Daemon;
use testkit::pod::{Template, idle};
use testkit::{in_parallel, node, pause, vault};

const PODS: usize = 200;

pub fn run(team: &Namespace, daemon: &Daemon) -> Result<()> {
    let of_server = fs::read_to_string(vault::SELF_SIGNED_CERTIFICATE)?;
    let mut bundles = Vec::new();
    for number in 0..PODS {
        let path = format!("{}/authority-{number}.pem", node::FOLDER);
        vault::self_signed(&path, &format!("DNS:authority-{number}"));
        bundles.push(fs::read_to_string(path)? + &of_server);
    }
    in_parallel(4, 0..PODS, |number| {
        let name = format!("authority-{number}");
        let secret = json!({"metadata": {"name": name}, "stringData": {"ca.crt": bundles[number]}});
        team.create("secrets", &secret);
        let annotations = [
            vault::PASSWORD_FILE,
            ("service", vault::SELF_SIGNED_ADDRESS),
            ("tls-secret", &name),
            ("ca-cert", "/vault/tls/ca.crt"),
        ];
        let template = Template::new([idle("app")])
            .vault(&annotations)
            .spec(json!({"volumes": [{"name": "tls", "secret": {"secretName": name}}]}));
        team.pod(&name, &template).reaches("app", "running")
    });
    pause(3.0);
    let memory = super::memory::total_size(daemon.processes())?;
    println!("{PODS} pods, each with an authority of its own: {memory:.1} MB");
    Ok(())
}
