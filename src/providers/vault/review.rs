//! What `explain` and `check` find in a pod's setup, with the objects that they have. Pure.

use std::cell::Cell;

use super::config_map::{self, Incomplete};
use super::setup::{Files, Setup};
use super::template::{self, Bytes, Use};
use super::view::{Location, View, value_in};
use crate::model::config;
use crate::model::object::Objects;
use crate::model::pod::Pod;
use crate::providers::mistake::{Mistake, Remedy};
use crate::providers::{Change, Review};

/// The objects that the pod's annotations name, and that Bookend may not read.
pub(super) fn changes(setup: &Setup, pod: &Pod, config: &config::Vault) -> Vec<Change> {
    let view = View {
        pod,
        secrets: &setup.secrets,
    };
    let mut changes = Vec::new();
    for path in setup.agent.paths() {
        if let Ok(Location::Object { name, .. }) = view.locate(path) {
            changes.extend(
                view.change_to_read(&name, config)
                    .filter(|change| !changes.contains(change)),
            );
        }
    }
    changes
}

pub(super) fn review(
    stored: &Setup,
    pod: &Pod,
    config: &config::Vault,
    objects: &Objects,
) -> Review {
    let view = View {
        pod,
        secrets: &stored.secrets,
    };
    let mut review = Review::default();
    let mut files = Files::new();
    let setup = loop {
        let paths = match config_map::complete(stored, pod, config, &files) {
            Ok(setup) => break setup,
            Err(Incomplete::Wrong(why)) => {
                return Review {
                    faults: vec![why],
                    ..review
                };
            }
            Err(Incomplete::Unread(paths)) => paths,
        };
        for path in paths {
            match read(view, &path, objects, &mut review) {
                Ok(Some(content)) => _ = files.insert(path, Bytes(content)),
                Ok(None) if stored.agent.config_files.contains(&path) => return review,
                // The other templates can be checked without it.
                Ok(None) => _ = files.insert(path, Bytes(Vec::new())),
                Err(why) => {
                    return Review {
                        faults: vec![why],
                        ..review
                    };
                }
            }
        }
    };
    let known = changes(stored, pod, config);
    let new = changes(&setup, pod, config)
        .into_iter()
        .filter(|change| !known.contains(change));
    review
        .faults
        .extend(new.map(|change| change.to_string().into()));
    for file in &setup.secrets.files {
        // The linter stops at its first fault, and passes on only that one's text.
        let remedy = Cell::new(Remedy::Change);
        let check = |how, path: &str| {
            check_path(view, config, how, path).map_err(|mistake| {
                remedy.set(mistake.remedy);
                mistake.why
            })
        };
        if let Err(why) = template::lint(&file.template, &check) {
            let remedy = remedy.get();
            let fault = Mistake { why, remedy };
            review.faults.push(fault.within(&file.template.name));
        }
    }
    review.files = setup.file_paths().split_off(stored.file_paths().len());
    review
}

/// `None` for a file that is not at hand.
fn read(
    view: View<'_>,
    path: &str,
    objects: &Objects,
    review: &mut Review,
) -> Result<Option<Vec<u8>>, Mistake> {
    let Location::Object { name, key } = view.locate(path)? else {
        return Ok(None);
    };
    if let Some(contents) = objects.get(&name) {
        return Ok(Some(value_in(contents, &name, key.as_deref())?));
    }
    if !review.unread.contains(&name) && !name.is_in_every_namespace() {
        review.unread.push(name);
    }
    Ok(None)
}

fn check_path(view: View<'_>, config: &config::Vault, how: Use, path: &str) -> Result<(), Mistake> {
    match how {
        Use::Write => view
            .secrets
            .place(path)
            .map(drop)
            .ok_or_else(|| "it may write only inside the secrets folders".into()),
        Use::Read => match view.locate(path)? {
            Location::Object { name, .. } => view
                .change_to_read(&name, config)
                .map_or(Ok(()), |change| Err(change.to_string().into())),
            _ => Ok(()),
        },
    }
}
