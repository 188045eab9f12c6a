//! Follows the configuration file.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::health::Health;
use crate::host;
use crate::host::config_file::{self, Reload};
use crate::host::gate_folder::{FOLDER, GateFolder};
use crate::model::config::{Config, digest};

/// Polling sees every way of replacing a file, a ConfigMap's swap of links included.
const POLL: Duration = Duration::from_secs(1);
/// A change counts once the file has stayed the same for this long. One that is being rewritten is half there for a
/// moment, and half a file may be valid.
const SETTLE_TIME: Duration = Duration::from_millis(250);

pub(super) async fn follow(
    file: Option<&Path>,
    in_force: &watch::Sender<Arc<Config>>,
    health: &Health,
) -> Infallible {
    let Some(path) = file else {
        return std::future::pending().await;
    };
    let mut content = config_file::read(path);
    loop {
        let Reload { config, problem } = Reload::of(&content, &in_force.borrow());
        if let Some(reason) = &problem {
            tracing::error!(reason, "the configuration has mistakes");
        }
        *health.config_problem.lock() = problem;
        if let (Some(config), Ok(bytes)) = (config, &content) {
            put_in_force(config, in_force);
            *health.config_digest.lock() = Some(digest(bytes));
            keep_as_last_good(bytes.clone()).await;
        }
        content = next_change(path, &content).await;
    }
}

async fn next_change(path: &Path, known: &Result<Vec<u8>, String>) -> Result<Vec<u8>, String> {
    loop {
        sleep(POLL).await;
        let found = config_file::read(path);
        if found == *known {
            continue;
        }
        sleep(SETTLE_TIME).await;
        if config_file::read(path) == found {
            return found;
        }
    }
}

fn put_in_force(config: Config, in_force: &watch::Sender<Arc<Config>>) {
    if config != **in_force.borrow() {
        let mode = config.mode;
        in_force.send_replace(Arc::new(config));
        tracing::info!(?mode, "reloaded the configuration");
    }
}

async fn keep_as_last_good(content: Vec<u8>) {
    let keep = move || config_file::keep_as_last_good(&content, &GateFolder::on_node());
    if let Err(reason) = host::blocking(keep).await {
        tracing::warn!(folder = FOLDER, %reason, "cannot keep a copy of the configuration");
    }
}
