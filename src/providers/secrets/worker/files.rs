//! Reads a pod's files when they are due, and has the core write them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::reader::Reader;
use crate::model::limits;
use crate::model::time::{Backoff, Moment};
use crate::providers::budget::PodBudget;
use crate::providers::keep::WAITING_POD_RETRY;
use crate::providers::secrets::messages::Request;
use crate::providers::secrets::plan::Files;
use crate::providers::wall::worker::WorkerTask;

/// After an outage every node's files are overdue at once, so they are spread over up to this long.
const LONGEST_SPREAD: Duration = Duration::from_secs(120);
/// The range of the pause after a failure, for a file that has a last good value.
const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

pub(crate) async fn work(task: WorkerTask<'_>) -> Result<Infallible> {
    let settings: Files = task.work()?;
    let refreshed = task.core.ask(Request::Refreshed).await?;
    let schedule = Schedule::new(&settings, &refreshed, Moment::now(), fastrand::f64());
    let budget = PodBudget::of(task.pod);
    budget.metered(keep_fresh(task, &settings, schedule)).await
}

async fn keep_fresh(
    task: WorkerTask<'_>,
    settings: &Files,
    mut schedule: Schedule<'_>,
) -> Result<Infallible> {
    let reader = Reader::new(task, &settings.access);
    loop {
        task.core
            .tell_latest("report", &Request::Report(schedule.trouble()));
        schedule.next().arrive().await;
        let due = schedule.due(Moment::now());
        let mut failures = refresh(task, &reader, settings, &due).await?;
        let now = Moment::now();
        let jitter = fastrand::f64();
        for name in due {
            schedule.settle(name, failures.remove(name), now, jitter);
        }
    }
}

/// Gives the failures, by the files' names. One bad secret holds up no other.
async fn refresh(
    task: WorkerTask<'_>,
    reader: &Reader,
    settings: &Files,
    names: &[&str],
) -> Result<BTreeMap<String, String>> {
    let mut references = Vec::from_iter(&settings.references);
    references.retain(|(name, _)| names.contains(&name.as_str()));
    let secrets = references
        .iter()
        .map(|(_, reference)| &reference.secret)
        .collect();
    let read = reader.read(secrets).await;
    let mut failures = BTreeMap::new();
    let mut contents = Vec::new();
    for (name, reference) in references {
        let secret = &reference.secret;
        let part = match read.get(secret) {
            Some(Ok(held)) => held
                .value
                .part(reference.key.as_deref())
                .map_err(|why| format!("{secret}: {why}")),
            Some(Err(why)) => Err(why.clone()),
            None => Err(format!("{secret} was not read")),
        };
        match part {
            Ok(part) => contents.push((name.clone(), BASE64_STANDARD.encode(part.bytes()))),
            Err(why) => _ = failures.insert(name.clone(), why),
        }
    }
    let sent = Vec::from_iter(contents.iter().map(|(name, _)| name.clone()));
    let refusals: Vec<Option<String>> = task.core.ask(Request::Write(contents)).await?;
    failures.extend(
        sent.into_iter()
            .zip(refusals)
            .filter_map(|(name, why)| Some((name, why?))),
    );
    Ok(failures)
}

/// When each file is read next. Pure. A `jitter` is from 0 to 1, and one serves all files, so that they go on sharing calls.
struct Schedule<'a> {
    interval: Duration,
    files: BTreeMap<&'a str, File>,
}

struct File {
    due: Moment,
    backoff: Backoff,
    trouble: Option<String>,
}

/// A file that is due this soon goes with those that are due now.
const TOGETHER: Duration = Duration::from_secs(1);

impl<'a> Schedule<'a> {
    fn new(
        settings: &'a Files,
        refreshed: &BTreeMap<String, Moment>,
        now: Moment,
        jitter: f64,
    ) -> Self {
        let mut schedule = Self {
            interval: settings.refresh,
            files: BTreeMap::new(),
        };
        let earliest = now.plus((settings.refresh / 10).min(LONGEST_SPREAD).mul_f64(jitter));
        for name in settings.references.keys() {
            let file = match refreshed.get(name) {
                Some(at) => {
                    let file = schedule.refreshed_at(now.min(*at), jitter);
                    File {
                        due: file.due.max(earliest),
                        ..file
                    }
                }
                None => File {
                    due: now,
                    backoff: Backoff::new(Duration::from_millis(500), WAITING_POD_RETRY),
                    trouble: None,
                },
            };
            schedule.files.insert(name, file);
        }
        schedule
    }

    /// It is read up to a tenth early, so that pods which started together drift apart.
    fn refreshed_at(&self, at: Moment, jitter: f64) -> File {
        let interval = self.interval.mul_f64(1.0 - jitter / 10.0);
        File {
            due: at.plus(interval.max(limits::CLOUD_REFRESH)),
            backoff: Backoff::new(FIRST_RETRY, self.interval.min(LONGEST_RETRY)),
            trouble: None,
        }
    }

    fn next(&self) -> Moment {
        let each = self.files.values().map(|file| file.due);
        each.min().unwrap_or(Moment::NEVER)
    }

    fn due(&self, now: Moment) -> Vec<&'a str> {
        let due = self
            .files
            .iter()
            .filter(|(_, file)| file.due <= now.plus(TOGETHER));
        due.map(|(name, _)| *name).collect()
    }

    fn settle(&mut self, name: &str, failure: Option<String>, now: Moment, jitter: f64) {
        let refreshed = self.refreshed_at(now, jitter);
        match (self.files.get_mut(name), failure) {
            (Some(file), None) => *file = refreshed,
            (Some(file), Some(why)) => {
                file.due = now.plus(file.backoff.delay());
                file.trouble = Some(why);
            }
            (None, _) => {}
        }
    }

    fn trouble(&self) -> Option<String> {
        let mut files = self.files.iter();
        files.find_map(|(name, file)| Some(format!("{name}: {}", file.trouble.as_ref()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::providers::secrets::tests::{ARN, files};

    fn at(seconds: u64) -> Moment {
        Moment((100_000 + seconds) * 1000)
    }

    fn settings(refresh: &str) -> Files {
        files(&format!(
            "secret-file.a: '{ARN}', secret-file.b: '{ARN}', secret-refresh: '{refresh}'"
        ))
    }

    #[test]
    fn a_file_that_fails_is_tried_sooner_and_holds_up_no_other() {
        let settings = settings("");
        let mut schedule = Schedule::new(&settings, &BTreeMap::new(), at(0), 0.0);
        assert_eq!(schedule.due(at(0)), ["a", "b"]);
        schedule.settle("a", None, at(0), 0.0);
        schedule.settle("b", Some("denied".into()), at(0), 0.0);
        assert!(schedule.next() < at(1));
        assert_eq!(schedule.due(at(1)), ["b"]);
        assert_eq!(schedule.due(at(3600)), ["a", "b"]);
        assert_eq!(schedule.trouble().unwrap(), "b: denied");
        schedule.settle("b", None, at(1), 0.0);
        assert_eq!((schedule.next(), schedule.trouble()), (at(3600), None));
    }

    #[test]
    fn a_new_worker_reads_nothing_early_and_spreads_what_is_overdue() {
        for (refresh, last, jitter, want) in [
            ("1h", at(0), 0.0, at(3600)),
            ("1h", at(0), 1.0, at(3240)),
            ("1h", Moment(0), 0.5, at(61)),
            ("10s", at(0), 1.0, at(10)),
            ("1h", Moment::NEVER, 0.0, at(3601)),
        ] {
            let settings = settings(refresh);
            let refreshed = [("a".into(), last), ("b".into(), last)].into();
            assert_eq!(
                Schedule::new(&settings, &refreshed, at(1), jitter).next(),
                want,
                "{refresh}"
            );
        }
    }
}
