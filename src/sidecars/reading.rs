//! What a pod's spec and annotations say of its sidecars, read once for each version of the pod.

use std::sync::Arc;

use parking_lot::Mutex;

use super::classify::{Roles, classify};
use super::keep_alive::{self, plan::KeepPlan};
use super::start::plan::{WaitPlan, plan};
use crate::model::config::Config;
use crate::model::pod::Pod;

pub(crate) struct Reading {
    pub pod: Arc<Pod>,
    pub roles: Roles,
    /// `None` where nothing asks for a wait.
    pub plan: Option<WaitPlan>,
    /// `None` where nothing asks for the sidecars to be kept alive.
    pub keep_plan: Option<KeepPlan>,
    config: Arc<Config>,
}

/// One pod's latest reading. The pod is looked at far more often than it changes.
#[derive(Default)]
pub(crate) struct LastReading(Mutex<Option<Arc<Reading>>>);

impl LastReading {
    pub(crate) fn of(&self, pod: Arc<Pod>, config: &Arc<Config>) -> Arc<Reading> {
        let last = self.0.lock().clone();
        if let Some(last) = last
            && Arc::ptr_eq(&last.pod, &pod)
            && Arc::ptr_eq(&last.config, config)
        {
            return last;
        }
        let roles = classify(&pod, &config.sidecars);
        let reading = Arc::new(Reading {
            keep_plan: keep_alive::plan::plan(&pod, &roles, &config.sidecars),
            roles,
            plan: plan(&pod, &config.sidecars),
            config: config.clone(),
            pod,
        });
        *self.0.lock() = Some(reading.clone());
        reading
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_read_again_only_when_it_or_the_configuration_is_new() {
        let last = LastReading::default();
        let pod = Arc::new(Pod::default());
        let config = Arc::new(Config::default());
        let first = last.of(pod.clone(), &config);
        assert!(Arc::ptr_eq(&first, &last.of(pod.clone(), &config)));

        let mut waits = Config::default();
        waits.sidecars.wait_for_sidecars = true;
        let waits = Arc::new(waits);
        assert!(first.plan.is_none());
        assert!(last.of(pod, &waits).plan.is_some());

        let edited = Arc::new(Pod::default());
        assert!(Arc::ptr_eq(&last.of(edited.clone(), &waits).pod, &edited));
    }
}
