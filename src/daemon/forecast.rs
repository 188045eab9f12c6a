//! Measures the node, to say what a registration with NRI would come to.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::Mutex;

use super::health::Health;
use crate::clients::cri::Cri;
use crate::clients::cri::sizes::Sizes;
use crate::clients::nri::split::{Forecast, NodeState};
use crate::model::status::NextRegistration;

const PERIOD: Duration = Duration::from_secs(60);

pub(super) struct Forecaster {
    cri: Cri,
    health: Arc<Health>,
    sizes: Mutex<Sizes>,
}

impl Forecaster {
    pub(super) fn new(cri: Cri, health: Arc<Health>) -> Self {
        Self {
            cri,
            health,
            sizes: Mutex::default(),
        }
    }

    /// It also leaves the result for `status`, and logs a change for the worse.
    pub(super) async fn measure(&self) -> Result<(NodeState, Forecast)> {
        let mut sizes = self.sizes.lock().await;
        let measured = self.cri.forecast_registration(&mut sizes).await;
        let next = measured
            .as_ref()
            .ok()
            .map(|(state, forecast)| NextRegistration {
                bytes: state.bytes(),
                problem: forecast.problem(state),
            });
        let problem = next.as_ref().and_then(|next| next.problem.clone());
        let before = std::mem::replace(&mut *self.health.next_registration.lock(), next);
        let was_known = before.is_some_and(|before| before.problem.is_some());
        if let Some(reason) = problem.filter(|_| !was_known) {
            tracing::warn!(reason, "the node's pods are too large for NRI");
        }
        measured.context("cannot measure the node's pods through CRI")
    }

    /// Warns ahead, while the daemon is connected. Otherwise each try at registering measures.
    pub(super) async fn keep_current(&self) -> Infallible {
        loop {
            tokio::time::sleep(PERIOD).await;
            if self.health.is_connected() {
                // A failure shows as a forecast that is not known.
                let _ = self.measure().await;
            }
        }
    }
}
