//! Puts the worker's files in a pod's volumes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use super::permit::{Destination, Permit};
use super::volume::{self, Volume};
use crate::host;
use crate::host::store::Folder;
use crate::model::config::Config;
use crate::model::limits;
use crate::providers::budget::{Hold, PodBudget};
use crate::providers::keep::{PodTask, Retry, WAITING_POD_RETRY};
use crate::providers::vault::messages::{FileWrite, WriteFailure};
use crate::providers::vault::setup::EmptyDirFolder;

const PAGE: usize = 4096;

pub(super) struct Writer<'a> {
    task: PodTask<'a>,
    permit: Permit<'a>,
    budget: &'a Arc<PodBudget>,
    /// The place of the pod's files in its budget.
    room: Mutex<Hold>,
    is_volume_empty: AtomicBool,
    /// Keeps writes in their order, even if the worker has given one up.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// What it takes to open a pod's volumes on another thread. An emptyDir may be on a slow disk.
struct Volumes {
    folder: Folder,
    config: Arc<Config>,
    uid: String,
    in_user_namespace: bool,
}

impl Volumes {
    /// Blocks.
    fn open<'a>(&'a self, empty_dir: Option<&'a EmptyDirFolder>) -> io::Result<Volume<'a>> {
        let public = self.in_user_namespace;
        match empty_dir {
            Some(folder) => Volume::open_empty_dir(&self.config, &self.uid, folder, public),
            None => {
                let context = self.folder.context(&self.config.tokens.selinux_context);
                Volume::open(&self.folder, context, public)
            }
        }
    }

    /// Blocks.
    fn write(&self, file: &FileWrite, destination: &Destination) -> io::Result<()> {
        let volume = self.open(destination.empty_dir.as_ref())?;
        let place = &destination.place;
        if file.has_backup {
            let saved = volume.back_up(place, &file.content.0, file.owner);
            saved.map_err(|error| io::Error::other(format!("cannot write its backup: {error}")))?;
        }
        volume.write(place, &file.content.0, file.mode, file.owner)
    }
}

impl<'a> Writer<'a> {
    pub(super) fn new(
        task: PodTask<'a>,
        permit: Permit<'a>,
        budget: &'a Arc<PodBudget>,
        is_volume_new: bool,
    ) -> Self {
        let mut room = budget.files.hold();
        room.set(volume::bytes_used(task.folder));
        Self {
            task,
            permit,
            budget,
            room: Mutex::new(room),
            is_volume_empty: AtomicBool::new(is_volume_new),
            turn: Arc::default(),
        }
    }

    pub(super) fn is_volume_empty(&self) -> bool {
        self.is_volume_empty.load(Ordering::Relaxed)
    }

    /// Runs `work` where it may block, at the pod's expense.
    async fn on_volumes<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Volumes) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let volumes = Volumes {
            folder: self.task.folder.clone(),
            config: self.task.config(),
            uid: self.task.pod.metadata.uid.clone(),
            in_user_namespace: self.task.pod.in_user_namespace(),
        };
        let budget = self.budget.clone();
        Ok(host::blocking(move || budget.charged(|| work(&volumes))).await?)
    }

    pub(super) async fn any_is_gone(&self, paths: &[String]) -> Result<bool> {
        ensure!(paths.len() <= limits::VAULT_VOLUME_INODES, "too many files");
        let destinations = paths.iter().map(|path| self.permit.destination(path));
        let destinations = destinations.collect::<Result<Vec<_>>>()?;
        self.on_volumes(move |volumes| {
            Ok(destinations.iter().any(|destination| {
                let volume = volumes.open(destination.empty_dir.as_ref());
                volume.is_ok_and(|volume| volume.lacks(&destination.place))
            }))
        })
        .await
    }

    /// One list's failure does not keep the others from being written.
    pub(super) async fn write(
        &self,
        lists: Vec<Vec<FileWrite>>,
    ) -> Result<Vec<Option<WriteFailure>>> {
        let turn = self.turn.clone().lock_owned().await;
        let lists = lists.into_iter().map(|list| self.with_destinations(list));
        let lists = lists.collect::<Result<Vec<_>>>()?;
        let all = || lists.iter().flatten();
        self.until_empty_dirs_exist(all().filter_map(|(_, to)| to.empty_dir.clone()).collect())
            .await?;

        // The volume may hold more than these, such as old files of `writeToFile`.
        let sizes = all().map(|(file, _)| file.content.0.len().next_multiple_of(PAGE));
        let bytes = sizes
            .sum::<usize>()
            .max(volume::bytes_used(self.task.folder));
        self.room.lock().resize(bytes)?;

        self.is_volume_empty.store(false, Ordering::Relaxed);
        self.on_volumes(move |volumes| {
            let _turn = turn;
            let first_failure = |list: &Vec<(FileWrite, Destination)>| {
                list.iter().enumerate().find_map(|(index, (file, to))| {
                    let why = volumes.write(file, to).err()?.to_string();
                    Some(WriteFailure { index, why })
                })
            };
            Ok(lists.iter().map(first_failure).collect())
        })
        .await
    }

    fn with_destinations(&self, list: Vec<FileWrite>) -> Result<Vec<(FileWrite, Destination)>> {
        let with_destination = |file: FileWrite| {
            let destination = self.permit.destination(&file.path)?;
            Ok((file, destination))
        };
        list.into_iter().map(with_destination).collect()
    }

    /// A new pod's secrets may be ready before kubelet has made its emptyDirs.
    async fn until_empty_dirs_exist(&self, folders: Vec<EmptyDirFolder>) -> Result<()> {
        if folders.is_empty() {
            return Ok(());
        }
        // An emptyDir has no limit of its own on its files.
        let most = limits::VAULT_FILES + limits::VAULT_FOLDERS;
        ensure!(folders.len() <= most, "too many files in emptyDirs");
        let open = || {
            let folders = folders.clone();
            self.on_volumes(move |volumes| {
                let mut each = folders.iter();
                each.try_for_each(|folder| volumes.open(Some(folder)).map(drop))
            })
        };
        Retry::new(WAITING_POD_RETRY).within_grace(open).await
    }
}
