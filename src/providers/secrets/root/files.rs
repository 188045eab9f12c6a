//! Hands a pod's files to the worker, and writes what comes back.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs;

use anyhow::{Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;

use super::{allow_hosts, clipped, serve_login};
use crate::host::files::FileAttributes;
use crate::model::limits;
use crate::model::time::Moment;
use crate::providers::budget::{Hold, PodBudget};
use crate::providers::keep::{Assignment, Progress, stored};
use crate::providers::secrets::FILES;
use crate::providers::secrets::messages::Request;
use crate::providers::secrets::plan::Files;
use crate::providers::wall::root::{Broker, Delegation, Reply};

/// The record of when each file was last read from its cloud. With it, a restart costs no call.
const REFRESHED: &str = "secret-files-refreshed";

pub(crate) async fn keep(work: Assignment<'_>) -> Infallible {
    let Some(settings) = Files::of(work.grant) else {
        return work.report_damage().await;
    };
    allow_hosts(&work.services.worker, &settings.access);
    let written = Written::find(work, &settings).await;
    let broker = FilesBroker {
        work,
        settings: &settings,
        written: Mutex::new(written),
    };
    broker.report(None);
    let delegation = Delegation {
        provider: FILES,
        pod: work.task.pod,
        work: &settings,
        network: None,
        notices: None,
    };
    work.services.worker.delegate(delegation, &broker).await
}

/// The files that are in place, by their names.
struct Written {
    refreshed: BTreeMap<String, Moment>,
    rooms: BTreeMap<String, Hold>,
}

impl Written {
    async fn find(work: Assignment<'_>, settings: &Files) -> Self {
        let task = work.task;
        let recorded: Option<BTreeMap<String, Moment>> =
            stored(task.folder, REFRESHED, task.report).await;
        let mut written = Self {
            refreshed: BTreeMap::new(),
            rooms: BTreeMap::new(),
        };
        for name in settings.references.keys() {
            let mut room = PodBudget::of(task.pod).files.hold();
            if let Ok(file) = fs::metadata(task.folder.path.join(FILES).join(name)) {
                room.set(file.len().try_into().unwrap_or_default());
                let at = recorded.as_ref().and_then(|times| times.get(name).copied());
                written
                    .refreshed
                    .insert(name.clone(), at.unwrap_or_default());
            }
            written.rooms.insert(name.clone(), room);
        }
        written
    }
}

struct FilesBroker<'a> {
    work: Assignment<'a>,
    settings: &'a Files,
    written: Mutex<Written>,
}

impl FilesBroker<'_> {
    /// Whether containers may start goes by the files themselves, and not by the worker's word.
    fn report(&self, trouble: Option<String>) {
        let are_in_place = self.written.lock().refreshed.len() == self.settings.references.len();
        (self.work.task.report)(match (are_in_place, trouble) {
            (true, None) => Progress::Ready(None),
            (true, Some(why)) => {
                Progress::Partly(None, format!("its files keep their last values: {why}"))
            }
            (false, Some(why)) => Progress::Trouble(why),
            (false, None) => return,
        });
    }

    fn write_all(&self, files: &[(String, String)]) -> Vec<Option<String>> {
        let mut written = self.written.lock();
        let write = |(name, content): &(String, String)| {
            let failure = self.write(name, content, &mut written).err();
            failure.map(|error| format!("{error:#}"))
        };
        let failures = files
            .iter()
            .take(limits::CLOUD_SECRETS)
            .map(write)
            .collect();
        // To lose it costs only one early refresh.
        let _ = self.work.task.folder.save(REFRESHED, &written.refreshed);
        failures
    }

    fn write(&self, name: &str, encoded: &str, written: &mut Written) -> Result<()> {
        let Some(room) = written.rooms.get_mut(name) else {
            bail!("the pod's plan has no such file");
        };
        let content = BASE64_STANDARD
            .decode(encoded)
            .map_err(|_| anyhow!("it is not in base64"))?;
        let most = limits::CLOUD_SECRET_BYTES;
        ensure!(
            content.len() <= most,
            "it is over the limit of {most} bytes"
        );
        let task = self.work.task;
        let path = format!("{FILES}/{name}");
        // An app that watches the file hears only of a real change.
        if fs::read(task.folder.path.join(&path)).ok().as_ref() != Some(&content) {
            room.resize(content.len()).map_err(|why| anyhow!("{why}"))?;
            let config = task.config();
            let attributes = FileAttributes {
                access: self.settings.owners,
                context: task.folder.context(&config.tokens.selinux_context),
            };
            task.folder.write(&path, &content, Some(attributes))?;
        }
        written.refreshed.insert(name.into(), Moment::now());
        Ok(())
    }
}

impl Broker for FilesBroker<'_> {
    type Request = Request;

    async fn serve(&self, request: Request) -> Result<Reply> {
        match request {
            Request::Login(request) => serve_login(self.work, &self.settings.access, request).await,
            Request::Report(trouble) => Reply::of(&self.report(trouble.as_deref().map(clipped))),
            Request::Refreshed => Reply::of(&self.written.lock().refreshed),
            Request::Write(files) => Reply::of(&self.write_all(&files)),
            Request::Answer(..) | Request::Containers => bail!("this work allows no such request"),
        }
    }

    fn report_outage(&self, why: &str) {
        self.report(Some(why.into()));
    }
}
