//! Puts what the renderer gave in the pod's volumes.

use std::collections::BTreeMap;
use std::io;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::plan::Place;
use super::setup::Setup;
use super::template::{Output, Rendered};
use super::volume::{self, Volume};
use crate::providers::keep::{PodTask, Retry, WAITING_POD_RETRY};

struct Volumes<'a> {
    secrets: Volume<'a>,
    /// By the indexes of their folders.
    empty_dirs: BTreeMap<usize, Volume<'a>>,
}

impl<'a> Volumes<'a> {
    fn open(task: PodTask<'_>, setup: &'a Setup, context: Option<&'a str>) -> io::Result<Self> {
        let mut empty_dirs = BTreeMap::new();
        for (index, folder) in &setup.agent.empty_dirs {
            empty_dirs.insert(*index, Volume::open_empty_dir(task, folder)?);
        }
        Ok(Self {
            secrets: Volume::open(task.folder, context, task.pod.in_user_namespace())?,
            empty_dirs,
        })
    }

    fn of(&self, place: &Place) -> &Volume<'a> {
        self.empty_dirs.get(&place.folder).unwrap_or(&self.secrets)
    }
}

/// An emptyDir may be on a slow disk, and other pods' work must not wait for that. The secrets volume is in memory.
fn on_volumes<T>(setup: &Setup, work: impl FnOnce() -> T) -> T {
    match setup.agent.empty_dirs.is_empty() {
        true => work(),
        false => tokio::task::block_in_place(work),
    }
}

/// A new pod's secrets may be ready before kubelet has made its emptyDirs.
pub(super) async fn until_volumes_exist(task: PodTask<'_>, setup: &Setup) -> Result<()> {
    if setup.agent.empty_dirs.is_empty() {
        return Ok(());
    }
    let open = || async {
        Ok(on_volumes(setup, || {
            Volumes::open(task, setup, None).map(drop)
        })?)
    };
    Retry::new(WAITING_POD_RETRY).past_passing(open).await
}

/// Whether one of the pod's files has been removed. The agent would put it back, and a container that restarts needs it.
pub(super) fn any_is_gone(task: PodTask<'_>, setup: &Setup) -> bool {
    let tokens = setup.token_places();
    let mut places = setup
        .secrets
        .files
        .iter()
        .map(|file| &file.place)
        .chain(&tokens);
    on_volumes(setup, || {
        Volumes::open(task, setup, None)
            .is_ok_and(|volumes| places.any(|place| volumes.of(place).lacks(place)))
    })
}

/// The memory that the pod's files will take. Its volume may hold more than the output, such as old files of `writeToFile`.
pub(super) fn bytes_needed(task: PodTask<'_>, setup: &Setup, output: &Output) -> usize {
    const PAGE: usize = 4096;
    let mut bytes = setup.token_places().len() * PAGE;
    for rendered in &output.results {
        if let Rendered::Done { content, extra } = rendered {
            let all = extra.iter().map(|extra| &extra.content).chain([content]);
            let sizes = all.map(|content| content.0.len().next_multiple_of(PAGE));
            bytes += sizes.sum::<usize>();
        }
    }
    bytes.max(volume::bytes_used(task.folder))
}

/// One file's failure does not keep the others from being written.
pub(super) fn files(task: PodTask<'_>, setup: &Setup, output: &Output, token: &str) -> Result<()> {
    on_volumes(setup, || write_all(task, setup, output, token))
}

fn write_all(task: PodTask<'_>, setup: &Setup, output: &Output, token: &str) -> Result<()> {
    let spec = &setup.secrets;
    let config = task.config();
    ensure!(
        output.results.len() == spec.files.len(),
        "the renderer's answer is incomplete"
    );
    let context = task.folder.context(&config.tokens.selinux_context);
    let volumes = Volumes::open(task, setup, context)?;
    let write = |place: &Place, content: &[u8], mode, owner| {
        let written = volumes.of(place).write(place, content, mode, owner);
        // A name from `writeToFile` may have been built from a secret.
        let name = if spec.files.iter().any(|file| file.place == *place) {
            &place.path
        } else {
            "…"
        };
        written.with_context(|| format!("cannot write {}/{name}", spec.folders[place.folder]))
    };
    let mut result = Ok(());
    for (index, (file, rendered)) in spec.files.iter().zip(&output.results).enumerate() {
        let each = || match rendered {
            Rendered::Done { content, extra } => {
                for extra in extra {
                    let Some(place) = setup.place_in_secrets(&extra.path) else {
                        let count = spec.folders.len() - setup.agent.empty_dirs.len();
                        let folders = spec.folders[..count].join(" and ");
                        bail!("writeToFile may write only inside {folders}")
                    };
                    let owner = (
                        extra.user.unwrap_or(spec.owner.0),
                        extra.group.unwrap_or(spec.owner.1),
                    );
                    write(&place, &extra.content.0, Some(extra.mode), owner)?;
                }
                if setup.agent.backups.contains(&index) {
                    let volume = volumes.of(&file.place);
                    let saved = volume.back_up(&file.place, &content.0, spec.owner);
                    saved.context("cannot write its backup")?;
                }
                write(&file.place, &content.0, file.mode, spec.owner)
            }
            Rendered::Failed(why) => Err(anyhow!("{why}")),
            Rendered::Needs(_) => Err(anyhow!("a secret is missing")),
        };
        result = result.and(each().with_context(|| file.template.name.clone()));
    }
    for place in setup.token_places() {
        write(
            &place,
            token.as_bytes(),
            Some(setup.token_mode(&place)),
            spec.owner,
        )?;
    }
    result
}
