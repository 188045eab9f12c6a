//! The part of a pod's task that prepares its sidecars' inits, hears their reports, and gives them their orders.

mod sidecar;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep, timeout};

use self::sidecar::{Kept, Sidecar};
use super::metrics::Metrics;
use super::pods::Entry;
use super::waiter::catch_up_pause;
use crate::admission::policy::Need;
use crate::admission::wrap::{Candidate, KeepState, Wrap};
use crate::clients::cri::{Observed, Run, State};
use crate::host::store::Folder;
use crate::model::bucket::{Bucket, Rate};
use crate::model::config::{Config, Mode};
use crate::model::pod::{Container, Meta, Pod};
use crate::model::time::Moment;
use crate::providers::Services;
use crate::sidecars::ending::Facts;
use crate::sidecars::keep_alive::init::End;
use crate::sidecars::keep_alive::reports::{Receiver, Report};
use crate::sidecars::keep_alive::turn::{News, Situation, Turn};
use crate::sidecars::keep_alive::{orders, why_too_old};
use crate::sidecars::reading::Reading;
use crate::sidecars::start::support::{Support, Survey};
use crate::sidecars::stop::stop_signal;

/// While a signal is held, and after an error.
const LOOK_PERIOD: Duration = Duration::from_secs(1);
/// Kubelet reports a shutdown while it stops the pods, so the API server is asked only after this pause.
const PAUSE_BEFORE_NEWS: Duration = Duration::from_millis(200);
const NEWS_TIMEOUT: Duration = Duration::from_secs(1);
/// For one pod, whose reports can be false.
const QUESTIONS: Rate = Rate {
    per_second: 0.1,
    burst: 4.0,
};

/// What `bookend status` and the stops know of a pod's inits. The keys are the sidecars' names.
#[derive(Default)]
pub(super) struct InitsStatus {
    pub line: Option<String>,
    /// Whether each has the init. `None` until that is known.
    pub are_all_kept: Option<bool>,
    pub restarts: BTreeMap<String, u32>,
    /// How each program ended in Bookend's stop.
    pub ends: BTreeMap<String, End>,
}

struct Inits<'a> {
    entry: &'a Entry,
    folder: &'a Folder,
    services: &'a Services,
    metrics: &'a Metrics,
    support: Option<Result<Support, String>>,
    reports: Option<Receiver>,
    /// By their places among the pod's regular containers.
    sidecars: BTreeMap<u16, Sidecar>,
    /// The API server's last answer, and when it was asked.
    news: Option<(Moment, News)>,
    questions: Bucket,
    /// Why the whole pod gets no init, as last reported.
    obstacle: Option<String>,
    last_event: Instant,
}

/// Serves one pod. Most pods have no init, and for them this keeps nothing but a subscription to changes.
pub(super) async fn run(
    entry: &Entry,
    folder: &Folder,
    services: &Services,
    metrics: &Metrics,
) -> Infallible {
    let mut objects = entry.object.subscribe();
    let mut configs = services.config.clone();
    let was_prepared = orders::is_prepared(folder);
    loop {
        let config = configs.borrow_and_update().clone();
        if was_prepared || entry.reading(&config).keep_plan.is_some() {
            break;
        }
        publish(entry, KeepState::Off);
        tokio::select! {
            _ = objects.changed() => {}
            _ = configs.changed() => {}
        }
    }
    let inits = Inits {
        entry,
        folder,
        services,
        metrics,
        support: None,
        reports: None,
        sidecars: BTreeMap::new(),
        news: None,
        questions: Bucket::with_rate(QUESTIONS),
        obstacle: None,
        last_event: Instant::now(),
    };
    Box::pin(inits.run()).await
}

/// Tells the NRI handler.
fn publish(entry: &Entry, keep: KeepState) {
    entry.state.send_if_modified(|state| {
        let earlier = std::mem::replace(&mut state.keep, keep);
        matches!(earlier, KeepState::Unplanned)
    });
}

async fn next_reports(reports: Option<&mut Receiver>) -> Vec<(u16, Report)> {
    match reports {
        Some(reports) => reports.next().await,
        None => pending().await,
    }
}

impl Inits<'_> {
    async fn run(mut self) -> Infallible {
        let mut configs = self.services.config.clone();
        loop {
            let config = configs.borrow_and_update().clone();
            let next = self.look(&config).await.unwrap_or_else(|error| {
                let problem = format!("cannot look after the sidecars' inits: {error:#}");
                self.entry.set_problem(&problem);
                Some(Moment::now().plus(LOOK_PERIOD))
            });
            tokio::select! {
                () = self.entry.wake_inits.notified() => self.last_event = Instant::now(),
                _ = configs.changed() => {}
                reports = next_reports(self.reports.as_mut()) => self.hear(&reports),
                () = next.unwrap_or_default().arrive(), if next.is_some() => {}
            }
        }
    }

    /// Says when to look again, if not only at an event.
    async fn look(&mut self, config: &Arc<Config>) -> Result<Option<Moment>> {
        let reading = self.entry.reading(config);
        let (keep, line) = self.plan(&reading, config).await?;
        let is_on = matches!(keep, KeepState::On { .. });
        publish(self.entry, keep);
        if self.reports.is_none() && orders::is_prepared(self.folder) {
            self.open_reports(config)?;
        }
        if !is_on && self.reports.is_none() {
            self.show(line);
            return Ok(None);
        }
        let observed = self.services.cri.observe(&self.entry.uid).await?;
        self.follow_runs(&reading, &observed).await?;
        let next = self.give_orders(&reading, &observed, config).await;
        self.show(line);
        next
    }

    /// What admission is to do, and a line for `bookend status` where that says it all.
    async fn plan(
        &mut self,
        reading: &Reading,
        config: &Config,
    ) -> Result<(KeepState, Option<String>)> {
        let sidecars = match &reading.keep_plan {
            None => return Ok((KeepState::Off, None)),
            Some(Err(why)) => return Ok(self.turn_off(why)),
            Some(Ok(sidecars)) => sidecars.clone(),
        };
        if config.mode == Mode::Drain && !self.folder.exists() {
            let line = "not kept alive: Bookend is draining";
            return Ok((KeepState::Off, Some(line.into())));
        }
        let is_observed = config.mode_in(&reading.pod.metadata.namespace) == Mode::Observe;
        if is_observed && !orders::is_prepared(self.folder) {
            let (_, version) = self.services.cri.version().await?;
            if let Some(why) = why_too_old(&version) {
                return Ok(self.turn_off(&why));
            }
            let possible = sidecars.into_iter().filter(|(_, init)| init.is_ok());
            let names = possible.map(|(name, _)| name).collect();
            let line = "would be kept alive, but for mode: observe";
            return Ok((KeepState::Observed(names), Some(line.into())));
        }
        let support = match &self.support {
            Some(known) => known.clone(),
            None => self.prepare(config).await?,
        };
        self.support = Some(support.clone());
        Ok((KeepState::On { sidecars, support }, None))
    }

    fn turn_off(&mut self, reason: &str) -> (KeepState, Option<String>) {
        if self.obstacle.as_deref() != Some(reason) {
            tracing::warn!(pod = self.entry.name(), reason, "not kept alive");
            self.obstacle = Some(reason.into());
        }
        (KeepState::Off, Some(format!("NOT kept alive: {reason}")))
    }

    /// Fails only while the runtime does not answer. Any other obstacle lets the pod start without inits.
    async fn prepare(&mut self, config: &Config) -> Result<Result<Support, String>> {
        let Services { cri, shared, .. } = self.services;
        let (_, version) = cri.version().await?;
        if let Some(why) = why_too_old(&version) {
            return Ok(Err(why));
        }
        let context = self.folder.context(&config.tokens.selinux_context);
        let survey = shared.get(Survey::default);
        let support = survey.support_of_init(cri, context).await;
        let support = support.and_then(|support| self.open_reports(config).map(|()| support));
        Ok(support.map_err(|error| format!("{error:#}")))
    }

    fn open_reports(&mut self, config: &Config) -> Result<()> {
        if self.reports.is_none() {
            let context = &config.tokens.selinux_context;
            self.reports = Some(Receiver::open(self.folder, context)?);
        }
        Ok(())
    }

    /// The record of a container that has, or is to have, the init.
    fn sidecar(&mut self, reading: &Reading, index: u16) -> Option<&mut Sidecar> {
        let name = &reading.pod.spec.containers.get(usize::from(index))?.name;
        if !self.sidecars.contains_key(&index) {
            let sidecar = Sidecar::load(self.folder, index, name);
            if !sidecar.has_had_orders() && !is_planned(reading, name) {
                return None;
            }
            self.sidecars.insert(index, sidecar);
        }
        self.sidecars.get_mut(&index)
    }

    fn hear(&mut self, reports: &[(u16, Report)]) {
        let reading = self.entry.reading(&self.services.config.borrow());
        let mut last_restart = None;
        for (index, report) in reports {
            let Some(sidecar) = self.sidecar(&reading, *index) else {
                continue;
            };
            let name = sidecar.name.clone();
            match *report {
                Report::Signalled => sidecar.note_signal(Moment::now()),
                Report::Restarted(end) => {
                    last_restart = Some((name, end, sidecar.note_restart()));
                    self.metrics.restarted(&reading.pod.metadata.namespace);
                }
                Report::Stopped(end) => {
                    let state = &self.entry.state;
                    state.send_modify(|state| _ = state.inits.ends.insert(name, end));
                }
            }
        }
        // One line for each read, however many reports it held.
        if let Some((container, end, restarts)) = last_restart {
            let pod = self.entry.name();
            tracing::warn!(pod, container, reason = %end, restarts, "restarted");
        }
    }

    /// Finds out, for each new run of a sidecar, whether it really has the init.
    async fn follow_runs(&mut self, reading: &Reading, observed: &Observed) -> Result<()> {
        for (index, container) in (0..).zip(&reading.pod.spec.containers) {
            let id = observed.running_id(&container.name);
            let Some(sidecar) = self.sidecar(reading, index) else {
                continue;
            };
            if sidecar.run() == id {
                continue;
            }
            let kept = match id {
                Some(id) => Some((id, self.examine(&reading.pod, container, id).await?)),
                None => None,
            };
            if let Some(sidecar) = self.sidecars.get_mut(&index) {
                sidecar.begin_run(kept);
            }
        }
        Ok(())
    }

    async fn examine(&self, pod: &Pod, container: &Container, id: &str) -> Result<Kept> {
        let cri = &self.services.cri;
        let command = cri.command(id).await?;
        if orders::has_init(id, &command) {
            let image = cri.details(id).await?.unwrap_or_default().image;
            let stop_signal = stop_signal(cri, container, &image).await?;
            return Ok(Kept::Yes { stop_signal });
        }
        let network = self.entry.network.borrow().clone();
        let wrap = self.entry.state.borrow().keep.wrap(&Candidate {
            name: &container.name,
            runtime_handler: network.as_ref().map_or("", |known| &known.runtime_handler),
            command: &command,
            need: Need::No,
            tries: 0,
        });
        let reason = match wrap {
            Wrap::Barred(why) => why,
            _ => "it was created without the init, and gets it at its next start".into(),
        };
        let container = &container.name;
        tracing::warn!(pod = pod.full_name(), container, reason, "not kept alive");
        self.metrics.not_kept_alive(&pod.metadata.namespace);
        let problem = format!("{container} is not kept alive: {reason}");
        self.entry.set_problem(&problem);
        Ok(Kept::No(reason))
    }

    async fn give_orders(
        &mut self,
        reading: &Reading,
        observed: &Observed,
        config: &Config,
    ) -> Result<Option<Moment>> {
        let reported = self.entry.container_statuses.lock().clone();
        let facts = Facts {
            pod: &reading.pod,
            reported: &reported,
            observed,
        };
        let now = Moment::now();
        let mut needs_news = false;
        let mut next = Vec::new();
        for (index, sidecar) in &mut self.sidecars {
            let container = reading.pod.container(&sidecar.name);
            let run = observed.runs.get(&sidecar.name);
            let Some((container, run)) = container.zip(run).filter(|_| sidecar.has_init()) else {
                continue;
            };
            let signalled = sidecar.signalled(run, now, reading.pod.grace_period());
            let news = self
                .news
                .as_ref()
                .filter(|(asked, _)| Some(*asked) >= signalled);
            let situation = Situation {
                facts,
                roles: &reading.roles,
                sidecar: container,
                run,
                signalled,
                news: news.filter(|_| signalled.is_some()).map(|(_, news)| news),
                now,
            };
            let turn = situation.turn();
            match &turn {
                Turn::NeedsNews => needs_news = true,
                Turn::Hold { until, .. } => {
                    next.extend(*until);
                    next.push(now.plus(LOOK_PERIOD));
                }
                // A release is taken back when the signal is forgotten.
                Turn::Release(_) => next.extend(signalled.map(|_| now.plus(LOOK_PERIOD))),
                Turn::NotAsked => next.extend(reading.pod.deadline().filter(|at| *at > now)),
            }
            let is_planned = is_planned(reading, &sidecar.name);
            sidecar.order(&situation, &turn, is_planned, self.metrics);
            sidecar.save(self.folder, *index, &config.tokens.selinux_context)?;
        }
        if needs_news {
            self.ask_for_news(&reading.pod).await;
            return Ok(Some(now));
        }
        if self.sidecars.values().any(Sidecar::is_held) {
            next.extend(self.when_cri_has_caught_up(observed));
        }
        Ok(next.into_iter().min())
    }

    fn when_cri_has_caught_up(&self, observed: &Observed) -> Option<Moment> {
        let lags = |run: &Run| {
            matches!(run.state, State::Running { .. }) && !self.entry.nri_shows_running(&run.id)
        };
        let pause = catch_up_pause(self.last_event.elapsed())?;
        let is_behind = observed.runs.values().any(lags);
        is_behind.then(|| Moment::now().plus(pause))
    }

    /// What cannot be asked is no news.
    async fn ask_for_news(&mut self, pod: &Pod) {
        let asked = Moment::now();
        let cluster = &self.services.cluster;
        let mut news = News::default();
        if self.questions.take() {
            sleep(PAUSE_BEFORE_NEWS).await;
            let (current, is_shutting_down) = tokio::join!(
                timeout(NEWS_TIMEOUT, cluster.current(pod)),
                timeout(NEWS_TIMEOUT, cluster.is_node_shutting_down()),
            );
            if let Ok(Ok(Some(current))) = current {
                news.pod = Some(Meta {
                    deletion_timestamp: current.metadata.deletion_timestamp,
                    deletion_grace_period_seconds: current.metadata.deletion_grace_period_seconds,
                    ..Meta::default()
                });
            }
            news.is_node_shutting_down = matches!(is_shutting_down, Ok(Ok(true)));
        }
        self.news = Some((asked, news));
    }

    /// `line` stands for the whole pod. Without one, each sidecar has its part.
    fn show(&self, line: Option<String>) {
        let parts: Vec<_> = self.sidecars.values().map(Sidecar::to_string).collect();
        let restarts = self.sidecars.values().filter_map(|sidecar| {
            let count = sidecar.restarts();
            (count > 0).then(|| (sidecar.name.clone(), count))
        });
        let kept = Vec::from_iter(self.sidecars.values().filter_map(Sidecar::is_kept));
        self.entry.state.send_if_modified(|state| {
            state.inits.are_all_kept = match &state.keep {
                // Whether the pod's runtime can run the init is not tried in `observe` mode.
                KeepState::Observed(_) => None,
                KeepState::Off => line.as_ref().map(|_| false),
                _ if kept.contains(&false) => Some(false),
                _ => (!kept.is_empty() && kept.len() == self.sidecars.len()).then_some(true),
            };
            state.inits.line = line.or((!parts.is_empty()).then(|| parts.join("; ")));
            state.inits.restarts = restarts.collect();
            false // nothing waits for this
        });
    }
}

fn is_planned(reading: &Reading, name: &str) -> bool {
    matches!(&reading.keep_plan, Some(Ok(sidecars)) if sidecars.contains_key(name))
}
