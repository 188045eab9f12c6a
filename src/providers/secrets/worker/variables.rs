//! Gets the values of a container's references from the clouds.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::reader::{Held, Reader};
use crate::model::pod::Container;
use crate::model::runs::Observed;
use crate::model::time::Moment;
use crate::providers::plan::{Grant, Injection};
use crate::providers::questions::{Answer, Question};
use crate::providers::references::worker::sizes::{add_size, check_passable};
use crate::providers::references::worker::{Occasion, Store, Values, answer};
use crate::providers::secrets::messages::Request;
use crate::providers::secrets::plan::Variables;
use crate::providers::secrets::reference::{Reference, Secret};
use crate::providers::wall::worker::{Core, WorkerTask};

/// A container that goes on waiting has its values worked out again every few seconds. Each call costs money, so a value
/// serves that start for this long.
const CURRENT_FOR: Duration = Duration::from_secs(60);

pub(crate) async fn work(task: WorkerTask<'_>) -> Result<Infallible> {
    let grant: Grant = task.work()?;
    let settings = Variables::of(&grant).context("the pod's plan has no settings")?;
    let store = CloudStore {
        core: task.core,
        settings: &settings,
        reader: Reader::new(task, &settings.access),
        recent: Mutex::default(),
        has_read: Notify::new(),
    };
    // A new worker would otherwise read ahead for containers that have long been running.
    let mut statuses = task.pod.status.container_statuses.iter();
    let has_started = statuses.any(|status| !status.container_id.is_empty())
        || task
            .core
            .ask::<Observed>(Request::Containers)
            .await
            .is_ok_and(|observed| !observed.runs.is_empty());
    Ok(tokio::select! {
        never = store.forget_old_values() => never,
        never = answer(task, &grant, &settings, &store, has_started) => never,
    })
}

struct CloudStore<'a> {
    core: &'a Arc<Core>,
    settings: &'a Variables,
    reader: Reader,
    /// With the moment at which each was asked for.
    recent: Mutex<BTreeMap<Secret, (Moment, Held)>>,
    has_read: Notify,
}

/// What was read since then will do for this start.
fn current_since(occasion: Occasion, now: Moment) -> Moment {
    occasion
        .current_since
        .min(occasion.asked)
        .max(now.minus(CURRENT_FOR))
}

impl CloudStore<'_> {
    async fn forget_old_values(&self) -> Infallible {
        loop {
            self.has_read.notified().await;
            while !self.recent.lock().is_empty() {
                tokio::time::sleep(CURRENT_FOR).await;
                let oldest = Moment::now().minus(2 * CURRENT_FOR);
                self.recent.lock().retain(|_, (at, _)| *at > oldest);
            }
        }
    }

    /// Reads what `recent` lacks. Gives the failures.
    async fn read(
        &self,
        mut secrets: BTreeSet<&Secret>,
        occasion: Occasion,
    ) -> BTreeMap<Secret, String> {
        let now = Moment::now();
        let since = current_since(occasion, now);
        {
            let recent = self.recent.lock();
            secrets.retain(|secret| recent.get(secret).is_none_or(|(at, _)| *at < since));
        }
        let mut failures = BTreeMap::new();
        for (secret, result) in self.reader.read(secrets).await {
            match result {
                Ok(held) => _ = self.recent.lock().insert(secret, (now, held)),
                Err(why) => _ = failures.insert(secret, why),
            }
        }
        self.has_read.notify_one();
        failures
    }

    fn text_of(&self, name: &str, Reference { secret, key }: &Reference) -> Result<String, String> {
        let recent = self.recent.lock();
        let (_, held) = recent.get(secret).ok_or("it has to be read again")?;
        let text = held
            .value
            .part(key.as_deref())
            .and_then(|part| part.into_text());
        let text = text.map_err(|why| format!("{secret}: {why}"))?;
        check_passable(name, &text)?;
        Ok(text)
    }
}

impl Store for CloudStore<'_> {
    const NAME: &'static str = "the cloud";

    async fn values(&self, _: &Container, question: &Question, occasion: Occasion) -> Values {
        let references = self.settings.read(question)?;
        let secrets = references
            .values()
            .map(|reference| &reference.secret)
            .collect();
        let failures = self.read(secrets, occasion).await;
        let mut injection = Injection::default();
        let mut size = 0;
        for (name, reference) in references {
            let text = match failures.get(&reference.secret) {
                Some(why) => Err(why.clone()),
                None => self.text_of(&name, &reference),
            };
            let text = text.map_err(|why| format!("{name}: {why}"))?;
            size = add_size(size, name.len() + text.len())?;
            injection.env.push((name, text));
        }
        Ok((injection, Moment::NEVER))
    }

    fn set_answer(&self, container: &str, answer: Option<Answer>) {
        self.core.tell(&Request::Answer(container.into(), answer));
    }

    fn report(&self, trouble: Option<String>) {
        self.core.tell_latest("report", &Request::Report(trouble));
    }
}
