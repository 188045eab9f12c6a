//! The same Vault with its data on disk, so that it can be sealed and killed.

use std::fs;
use std::sync::OnceLock;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use serde_json::json;

use super::{raw, spawn_server, write};
use crate::node::{ADDRESS, FOLDER};
use crate::{pause, until, until_true};

pub(super) static STORAGE: OnceLock<String> = OnceLock::new();

pub struct Durable {
    pid: Pid,
    unseal_key: String,
}

impl Durable {
    /// Call it before anything else has started Vault.
    pub fn start() -> Self {
        STORAGE.set(format!("{FOLDER}/data/vault")).unwrap();
        let pid = super::start();
        // Vault prints the key only a while after it has begun to serve.
        let unseal_key = until("Vault to print its unseal key", || {
            let log = fs::read_to_string(format!("{FOLDER}/vault.log")).unwrap();
            let key = log
                .lines()
                .find_map(|line| line.strip_prefix("Unseal Key: "));
            key.map(String::from)
        });
        Self { pid, unseal_key }
    }

    pub fn seal_for(&self, seconds: f64) {
        write("sys/seal", &json!({}));
        pause(seconds);
        self.unseal();
    }

    /// Dev mode would refuse data that is there already, so this starts an ordinary server.
    pub fn restart(&mut self) {
        kill(self.pid, Signal::SIGKILL).unwrap();
        waitpid(self.pid, None).unwrap();
        let plain = json!({"address": format!("{ADDRESS}:8200"), "tls_disable": true});
        let as_in_dev_mode = json!({"disable_mlock": true, "listener": [{"tcp": plain}]});
        fs::write(
            format!("{FOLDER}/vault-plain.json"),
            as_in_dev_mode.to_string(),
        )
        .unwrap();
        self.pid = spawn_server(&format!("-config={FOLDER}/vault-plain.json"));
        self.unseal();
    }

    fn unseal(&self) {
        let key = json!({"key": self.unseal_key});
        until_true("Vault to be unsealed", || {
            raw("POST", "sys/unseal", Some(&key));
            raw("GET", "secret/config", None).0 == 200
        });
    }
}
