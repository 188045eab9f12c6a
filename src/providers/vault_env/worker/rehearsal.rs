//! Works out the values of each container's references, and drops them.

use anyhow::{Context, Result};

use super::render;
use super::values::Wanted;
use crate::model::pod::Container;
use crate::model::rehearsal::Rehearsal;
use crate::providers::plan::Grant;
use crate::providers::questions::Question;
use crate::providers::references::starts_to_rehearse;
use crate::providers::vault::setup::Setup;
use crate::providers::vault::worker::task::SessionTask;
use crate::providers::vault::worker::{Subject, Trial, rehearse};
use crate::providers::vault_env::plan::Settings;
use crate::providers::wall::worker::WorkerTask;

pub(crate) async fn work(task: WorkerTask<'_>) -> Result<Rehearsal> {
    let (grant, setup): (Grant, Setup) = task.work()?;
    let starts = Starts {
        task: SessionTask::new(task),
        settings: Settings::of(&grant).context("the pod's plan has no settings")?,
        grant,
    };
    rehearse(task, &setup, &starts).await
}

struct Starts<'a> {
    task: SessionTask<'a>,
    grant: Grant,
    settings: Settings,
}

impl Subject for Starts<'_> {
    async fn try_with(&self, trial: &mut Trial<'_>) -> Result<Rehearsal> {
        let (starts, mut rehearsal) =
            starts_to_rehearse(self.task.pod, &self.grant, &self.settings);
        for (container, question) in starts {
            let tried = self.try_start(trial, container, &question).await;
            rehearsal = rehearsal.and(tried.unwrap_or_else(Rehearsal::Failed));
        }
        Ok(rehearsal)
    }
}

impl Starts<'_> {
    async fn try_start(
        &self,
        trial: &mut Trial<'_>,
        container: &Container,
        question: &Question,
    ) -> Result<Rehearsal, String> {
        let wanted = Wanted::new(question, &self.settings)?;
        let reply = match trial.fetch(wanted.calls()).await {
            Ok(reply) => reply,
            Err(rehearsal) => return Ok(rehearsal),
        };
        let values = wanted.with(&reply);
        let rendered = render(self.task, values.templates()?).await?;
        values.variables(container, &rendered)?;
        Ok(Rehearsal::Passed)
    }
}
