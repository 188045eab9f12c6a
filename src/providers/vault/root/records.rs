//! Stores the worker's records for one pod, and passes on its reports.
//!
//! The worker does not wait for a record to be stored. So one that cannot be is kept here until it can, and a pod is not
//! first reported as ready before that.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::Notify;

use crate::model::{limits, text};
use crate::providers::keep::{PodTask, Progress};
use crate::providers::plan::Plan;
use crate::providers::vault::messages::Record;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Records<'a> {
    task: PodTask<'a>,
    allowed: &'static [Record],
    state: Mutex<Held>,
    has_failed: Notify,
}

#[derive(Default)]
struct Held {
    /// Each with the reason.
    unsaved: BTreeMap<Record, (Box<RawValue>, String)>,
    /// The worker's last word on the pod's files.
    last_report: Option<Progress>,
    has_been_ready: bool,
}

impl<'a> Records<'a> {
    pub(super) fn new(task: PodTask<'a>, allowed: &'static [Record]) -> Self {
        Self {
            task,
            allowed,
            state: Mutex::default(),
            has_failed: Notify::new(),
        }
    }

    fn name(&self, record: Record) -> Result<&'static str> {
        let name = record.name();
        ensure!(
            self.allowed.contains(&record),
            "this work has no record {name}"
        );
        Ok(name)
    }

    pub(super) fn load(&self, record: Record) -> Result<Option<Box<RawValue>>> {
        let name = self.name(record)?;
        match self.state.lock().unsaved.get(&record) {
            Some((json, _)) => Ok(Some(json.clone())),
            None => self.task.folder.read(name),
        }
    }

    pub(super) fn set_aside(&self, record: Record) -> Result<()> {
        self.task.folder.set_aside(self.name(record)?);
        Ok(())
    }

    pub(super) fn save(&self, record: Record, json: Box<RawValue>) -> Result<()> {
        let name = self.name(record)?;
        // A daemon takes any plan in the folder for that of a provider which has left the configuration, and carries it out.
        let is_plan = serde_json::from_str::<Plan>(json.get()).is_ok();
        ensure!(!is_plan, "the worker may store no plan");

        let saved = self.task.folder.save(name, &json);
        let mut state = self.state.lock();
        let had_failure = state.unsaved.remove(&record).is_some();
        if let Err(error) = &saved {
            state.unsaved.insert(record, (json, format!("{error:#}")));
            self.has_failed.notify_one();
        }
        let has_changed = had_failure != saved.is_err();
        let report = has_changed.then(|| state.progress()).flatten();
        drop(state);
        report.into_iter().for_each(self.task.report);
        Ok(())
    }

    pub(super) fn check_saved(&self) -> Result<()> {
        match self.state.lock().unsaved.values().next() {
            Some((_, failure)) => bail!("{failure}"),
            None => Ok(()),
        }
    }

    pub(super) async fn store_unsaved(&self) -> Infallible {
        loop {
            self.has_failed.notified().await;
            tokio::time::sleep(RETRY_PAUSE).await;
            let unsaved = self.state.lock().unsaved.clone();
            for (record, (json, _)) in unsaved {
                // It has passed the checks before.
                let _ = self.save(record, json);
            }
        }
    }

    pub(super) fn report(&self, progress: Progress) {
        let clip = |why: String| text::clip(&why, limits::WORKER_REASON_CHARACTERS);
        let progress = match progress {
            Progress::Endpoint(sandbox, result) => {
                let progress = Progress::Endpoint(clip(sandbox), result.map_err(clip));
                return (self.task.report)(progress);
            }
            Progress::Mounted => return (self.task.report)(Progress::Mounted),
            Progress::Trouble(why) => Progress::Trouble(clip(why)),
            Progress::Partly(expires, why) => Progress::Partly(expires, clip(why)),
            Progress::Ready(expires) => Progress::Ready(expires),
        };
        let mut state = self.state.lock();
        state.last_report = Some(progress);
        let report = state.progress();
        drop(state);
        report.into_iter().for_each(self.task.report);
    }
}

impl Held {
    /// What the daemon is to be told now.
    fn progress(&mut self) -> Option<Progress> {
        let Some((_, failure)) = self.unsaved.values().next() else {
            let is_ready = matches!(
                self.last_report,
                Some(Progress::Ready(_) | Progress::Partly(..))
            );
            self.has_been_ready |= is_ready;
            return self.last_report.clone();
        };
        Some(match self.last_report {
            Some(Progress::Ready(expires) | Progress::Partly(expires, _))
                if self.has_been_ready =>
            {
                Progress::Partly(expires, failure.clone())
            }
            _ => Progress::Trouble(failure.clone()),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::host::store::{Folder, Store};

    /// Gives the kinds of the reports.
    async fn with_records(test: impl AsyncFnOnce(&Records<'_>, &Folder)) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        let folder = Store::open(root.path()).unwrap().folder("a").unwrap();
        let reports = Mutex::new(Vec::new());
        let report = |progress| {
            let shown = format!("{progress:?}");
            reports.lock().push(shown.split('(').next().unwrap().into());
        };
        let task = PodTask {
            pod: &Default::default(),
            folder: &folder,
            config: &tokio::sync::watch::channel(Default::default()).1,
            report: &report,
        };
        let records = Records::new(task, &[Record::Session]);
        tokio::select! {
            never = records.store_unsaved() => match never {},
            () = test(&records, &folder) => {}
        }
        reports.into_inner()
    }

    fn raw(json: &str) -> Box<RawValue> {
        RawValue::from_string(json.into()).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_record_that_cannot_be_stored_is_kept_and_a_new_pod_waits_for_it() {
        let reports = with_records(async |records, folder| {
            let obstacle = folder.path.join("vault-session.json");
            fs::create_dir_all(&obstacle).unwrap();
            records.save(Record::Session, raw("7")).unwrap();
            records.report(Progress::Ready(None));
            assert_eq!(records.load(Record::Session).unwrap().unwrap().get(), "7");
            assert!(records.check_saved().is_err());

            tokio::time::sleep(RETRY_PAUSE * 3).await;
            fs::remove_dir(&obstacle).unwrap();
            tokio::time::sleep(RETRY_PAUSE * 2).await;
            assert_eq!(fs::read_to_string(&obstacle).unwrap(), "7");
            records.check_saved().unwrap();

            fs::remove_file(&obstacle).unwrap();
            fs::create_dir(&obstacle).unwrap();
            records.save(Record::Session, raw("8")).unwrap();
        });
        assert_eq!(reports.await, ["Trouble", "Trouble", "Ready", "Partly"]);
    }

    #[tokio::test]
    async fn the_worker_stores_no_plan_and_no_other_works_record() {
        with_records(async |records, folder| {
            let plan = r#"{"grant": {"containers": {"app": {"mounts": [
                {"destination": "/host", "source": "/", "writable": true}]}}}}"#;
            assert!(records.save(Record::Session, raw(plan)).is_err());
            assert!(records.save(Record::View, raw("{}")).is_err());
            assert!(records.load(Record::View).is_err());
            assert!(!folder.exists());
        })
        .await;
    }
}
