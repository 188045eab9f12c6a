//! What the keepers of all the node's pods share, in the core.

use std::sync::Arc;

use tokio::sync::watch;

use super::by_type::ByType;
use super::wall::root::{Launch, Worker};
use crate::clients::cluster::Cluster;
use crate::clients::cri::Cri;
use crate::model::config::Config;

pub(crate) struct Services {
    pub cluster: Arc<Cluster>,
    pub cri: Cri,
    pub config: watch::Receiver<Arc<Config>>,
    pub worker: Arc<Worker>,
    /// The providers' own.
    pub shared: ByType,
}

impl Services {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        cri: Cri,
        config: watch::Receiver<Arc<Config>>,
        launch: Launch,
    ) -> Self {
        let worker = Worker::new(launch, config.clone(), Some(cluster.clone()));
        Self {
            cluster,
            cri,
            config,
            worker: Arc::new(worker),
            shared: ByType::default(),
        }
    }
}
