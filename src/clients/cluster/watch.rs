//! The one watch on this node's pods.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::StreamExt;
use hyper::StatusCode;
use kube::api::{ListParams, VersionMatch, WatchEvent, WatchParams};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::Cluster;
use crate::clients::api::{parse, refused_with};
use crate::model::pod::{Meta, Pod};
use crate::model::time::Backoff;

const PODS: &str = "/api/v1/pods";
const LIST_TIMEOUT: Duration = Duration::from_secs(60);
/// A watch lasts a random time in this range, so that nodes do not renew theirs together.
const WATCH_SECONDS: std::ops::Range<u32> = 300..600;
/// How long after its time a watch may still be open.
const WATCH_MARGIN: Duration = Duration::from_secs(30);

pub enum Change {
    /// Every pod on the node. Any other is gone.
    All(Vec<Pod>),
    Applied(Pod),
    Deleted(Pod),
    /// Whether the watch works, and if not, why.
    Health(Result<(), String>),
}

/// How far the watch has come. No list that follows may be older than that.
enum Position {
    Start,
    At(String),
    /// The API server cannot watch from this version, so it takes a new list.
    Expired(String),
    /// It cannot list from that version either, as after a restore of etcd. Only the newest list will do.
    Lost,
}

impl Position {
    fn fall_back(&mut self) {
        *self = match std::mem::replace(self, Self::Lost) {
            Self::Start => Self::Start,
            Self::At(version) => Self::Expired(version),
            Self::Expired(_) | Self::Lost => Self::Lost,
        };
    }
}

#[derive(Deserialize)]
struct List<'a> {
    metadata: Meta,
    #[serde(borrow, default)]
    items: Vec<&'a RawValue>,
}

impl Cluster {
    fn own_pods(&self) -> String {
        format!("spec.nodeName={}", self.node)
    }

    /// This node's pods, and the version to watch from.
    pub async fn list(&self) -> Result<(Vec<Pod>, String)> {
        self.list_from(&Position::Start).await
    }

    async fn list_from(&self, position: &Position) -> Result<(Vec<Pod>, String)> {
        let parameters = ListParams::default().fields(&self.own_pods());
        let parameters = match position {
            // Any version is served from the API server's cache, so a whole cluster's restart does not reach etcd. It
            // may be a little old: the watch makes up for that, and a pod's absence from a list ends none of its work.
            Position::Start => parameters.match_any(),
            Position::At(version) | Position::Expired(version) => {
                parameters.at(version).matching(VersionMatch::NotOlderThan)
            }
            Position::Lost => parameters,
        };
        let body = self
            .send(
                kube::core::Request::new(PODS).list(&parameters)?,
                LIST_TIMEOUT,
            )
            .await?;
        let Ok(list) = serde_json::from_str::<List<'_>>(&body) else {
            bail!("the API server sent no list of pods")
        };
        let pods = list
            .items
            .into_iter()
            .filter_map(|json| read_pod(json.get()));
        Ok((pods.collect(), list.metadata.resource_version))
    }

    /// Reports changes for ever, through outages.
    pub async fn watch(&self, mut report: impl FnMut(Change)) {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(8));
        let mut position = Position::Start;
        loop {
            let began = Instant::now();
            if let Err(error) = self.follow(&mut position, &mut report).await {
                // The version is too old, or newer than this API server has.
                if matches!(
                    refused_with(&error),
                    Some(StatusCode::GONE | StatusCode::GATEWAY_TIMEOUT)
                ) {
                    position.fall_back();
                }
                report(Change::Health(Err(format!("{error:#}"))));
            }
            if began.elapsed() > Duration::from_secs(30) {
                backoff.reset();
            }
            // A watch that ran its course is renewed at once.
            if began.elapsed() < Duration::from_secs(WATCH_SECONDS.start.into()) {
                backoff.wait().await;
            }
        }
    }

    async fn follow(&self, position: &mut Position, report: &mut impl FnMut(Change)) -> Result<()> {
        let from = match position {
            Position::At(version) => version.clone(),
            _ => {
                let (pods, listed) = self.list_from(position).await?;
                report(Change::All(pods));
                *position = Position::At(listed.clone());
                listed
            }
        };
        let seconds = fastrand::u32(WATCH_SECONDS);
        let parameters = WatchParams::default()
            .fields(&self.own_pods())
            .timeout(seconds);
        let request = kube::core::Request::new(PODS).watch(&parameters, &from)?;
        let deadline = Instant::now() + Duration::from_secs(seconds.into()) + WATCH_MARGIN;
        let mut events = self.server.watch(request, deadline).await?;
        report(Change::Health(Ok(())));
        while let Some(event) = events.next().await.transpose()? {
            let (object, change): (_, fn(Pod) -> Change) = match event {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                    (object, Change::Applied)
                }
                WatchEvent::Deleted(object) => (object, Change::Deleted),
                WatchEvent::Bookmark(bookmark) => {
                    *position = Position::At(bookmark.metadata.resource_version);
                    continue;
                }
                // As a rule, the version has become too old.
                WatchEvent::Error(_) => {
                    position.fall_back();
                    return Ok(());
                }
            };
            let version = object["metadata"]["resourceVersion"].as_str();
            *position = version.map_or(Position::Lost, |version| Position::At(version.into()));
            if let Some(pod) = read_pod(&object.to_string()) {
                report(change(pod));
            }
        }
        Ok(())
    }
}

/// One pod that cannot be read must not hide the others.
fn read_pod(json: &str) -> Option<Pod> {
    let read = parse::<Pod>(json);
    let mut pod = read
        .inspect_err(|error| tracing::warn!(reason = %error, "passing over a pod"))
        .ok()?;
    // Otherwise every change of status would look like a change to the pod.
    pod.metadata.resource_version = String::new();
    pod.slim();
    Some(pod)
}
