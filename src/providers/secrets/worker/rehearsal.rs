//! Reads a pod's secrets as the pod, and drops their values. A read makes no lease, and changes nothing.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};

use super::reader::Reader;
use super::value::Value;
use crate::model::rehearsal::Rehearsal;
use crate::providers::plan::Grant;
use crate::providers::references::starts_to_rehearse;
use crate::providers::references::worker::sizes::check_passable;
use crate::providers::secrets::plan::{Files, Variables};
use crate::providers::secrets::reference::Reference;
use crate::providers::wall::worker::WorkerTask;

pub(crate) async fn of_variables(task: WorkerTask<'_>) -> Result<Rehearsal> {
    let grant: Grant = task.work()?;
    let settings = Variables::of(&grant).context("the pod's plan has no settings")?;
    let reader = Reader::new(task, &settings.access);
    let (starts, at_best) = starts_to_rehearse(task.pod, &grant, &settings);
    for (_, question) in starts {
        let references = settings.read(&question).map_err(anyhow::Error::msg)?;
        let check = |name: &str, value: Value| check_passable(name, &value.into_text()?);
        try_each(&reader, &references, check).await?;
    }
    Ok(at_best)
}

pub(crate) async fn of_files(task: WorkerTask<'_>) -> Result<Rehearsal> {
    let settings = Files::of(&task.work()?).context("the pod's plan has no settings")?;
    let reader = Reader::new(task, &settings.access);
    try_each(&reader, &settings.references, |_, _| Ok(())).await?;
    Ok(Rehearsal::Passed)
}

async fn try_each(
    reader: &Reader,
    references: &BTreeMap<String, Reference>,
    check: impl Fn(&str, Value) -> Result<(), String>,
) -> Result<()> {
    let secrets = references.values().map(|reference| &reference.secret);
    let read = reader.read(secrets.collect()).await;
    for (name, Reference { secret, key }) in references {
        let held = read.get(secret).context("a secret was not read")?;
        let held = held.as_ref().map_err(|why| anyhow!("{name}: {why}"))?;
        let checked = held
            .value
            .part(key.as_deref())
            .and_then(|part| check(name, part));
        checked.map_err(|why| anyhow!("{name}: {secret}: {why}"))?;
    }
    Ok(())
}
