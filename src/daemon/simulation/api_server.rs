//! A model of the API server: a log of the pods' changes, which lists and watches may lag behind.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use hyper::{Method, StatusCode};
use kube::api::WatchEvent;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use super::promises;
use super::world::{World, between, chance};
use crate::clients::cluster::{ApiServer, Events, Refusal, Request};
use crate::model::time::Moment;

/// For this long after a pod's creation, the node may be refused what is the pod's.
const AUTHORIZER_LAG: Duration = Duration::from_millis(150);

#[derive(Default)]
pub(super) struct Objects {
    /// A version counts the changes up to its own.
    log: Vec<Change>,
    /// Each pod that exists, with the time of its creation.
    pods: BTreeMap<String, (Value, Instant)>,
    pub is_down: bool,
    /// How far the cache is behind, from which watches and most lists are served.
    pub lag: Duration,
    /// To raise it ends every watch with 410.
    pub compactions: u32,
}

struct Change {
    at: Instant,
    is_deletion: bool,
    pod: Value,
}

impl Objects {
    fn record(&mut self, mut pod: Value, is_deletion: bool) {
        pod["metadata"]["resourceVersion"] = (self.log.len() + 1).to_string().into();
        self.log.push(Change {
            at: Instant::now(),
            is_deletion,
            pod,
        });
    }

    /// With no `least` version, the list is the newest.
    fn list(&self, least: Option<usize>) -> String {
        let cached = self
            .log
            .partition_point(|change| change.at.elapsed() >= self.lag);
        let version = least.map_or(self.log.len(), |least| least.max(cached));
        let mut pods = BTreeMap::new();
        for Change {
            is_deletion, pod, ..
        } in &self.log[..version]
        {
            let uid = pod["metadata"]["uid"].as_str();
            match is_deletion {
                true => pods.remove(&uid),
                false => pods.insert(uid, pod),
            };
        }
        let items = Vec::from_iter(pods.into_values());
        json!({"metadata": {"resourceVersion": version.to_string()}, "items": items}).to_string()
    }
}

pub(super) async fn until_up(world: &World) {
    let _ = world
        .objects
        .subscribe()
        .wait_for(|objects| !objects.is_down)
        .await;
}

pub(super) fn create(world: &World, pod: Value) {
    world.objects.send_modify(|objects| {
        let uid = pod["metadata"]["uid"].as_str().unwrap().to_owned();
        objects.pods.insert(uid, (pod.clone(), Instant::now()));
        objects.record(pod, false);
    });
}

pub(super) fn change(world: &World, uid: &str, change: impl FnOnce(&mut Value)) {
    world.objects.send_modify(|objects| {
        let (pod, _) = objects.pods.get_mut(uid).unwrap();
        change(pod);
        let pod = pod.clone();
        objects.record(pod, false);
    });
}

pub(super) fn delete(world: &World, uid: &str) {
    world.objects.send_modify(|objects| {
        let (pod, _) = objects.pods.remove(uid).unwrap();
        objects.record(pod, true);
    });
}

pub(super) fn token_of(uid: &str) -> String {
    format!("the token of {uid}")
}

fn refuse<T>(code: StatusCode) -> Result<T> {
    let message = String::new();
    Err(Refusal { code, message }.into())
}

fn version_in(request: &Request) -> Option<usize> {
    let mut parameters = request.uri().query()?.split('&');
    parameters.find_map(|pair| pair.strip_prefix("resourceVersion=")?.parse().ok())
}

pub(super) struct Model(pub Arc<World>);

impl Model {
    async fn answer(&self, request: Request) -> Result<String> {
        sleep(between(1, 15)).await;
        ensure!(!self.0.objects.borrow().is_down, "connection refused");
        let path: Vec<_> = request.uri().path().split('/').skip(3).collect();
        match (request.method(), &path[..]) {
            (&Method::GET, ["pods"]) => Ok(self.0.objects.borrow().list(version_in(&request))),
            (&Method::GET, ["namespaces", _, "pods", name]) => {
                match self.0.objects.borrow().pods.get(*name) {
                    Some((pod, _)) => Ok(pod.to_string()),
                    None => refuse(StatusCode::NOT_FOUND),
                }
            }
            (&Method::GET, ["nodes", _]) => Ok(json!({"status": {}}).to_string()),
            (&Method::GET, ["namespaces", _, "serviceaccounts", name]) => account(name).await,
            (&Method::POST, ["namespaces", _, "serviceaccounts", name, "token"]) => {
                self.token(name, &serde_json::from_slice(request.body())?)
            }
            (method, _) => {
                let promise = format!("1: the daemon sent {method} {}", request.uri());
                self.0.lock().break_promise("", &promise);
                refuse(StatusCode::FORBIDDEN)
            }
        }
    }

    fn token(&self, account: &str, request: &Value) -> Result<String> {
        let uid = request["spec"]["boundObjectRef"]["uid"]
            .as_str()
            .unwrap_or_default();
        promises::check_token(
            &mut self.0.lock(),
            uid,
            account,
            &request["spec"]["audiences"],
        );
        let created = self.0.objects.borrow().pods.get(uid).map(|(_, at)| *at);
        match created {
            None => refuse(StatusCode::NOT_FOUND),
            Some(at) if at.elapsed() < AUTHORIZER_LAG && chance(0.5) => {
                refuse(StatusCode::FORBIDDEN)
            }
            Some(_) => {
                let expires = Moment::now().plus(Duration::from_secs(3600)).to_string();
                let status = json!({"token": token_of(uid), "expirationTimestamp": expires});
                Ok(json!({"status": status}).to_string())
            }
        }
    }
}

async fn account(name: &str) -> Result<String> {
    let annotations = match name {
        "unreadable" => std::future::pending().await,
        "aws" => json!({"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/app"}),
        "azure" => json!({"azure.workload.identity/client-id": "client"}),
        _ => json!({}),
    };
    Ok(json!({"metadata": {"name": name, "annotations": annotations}}).to_string())
}

/// The change that follows this version.
async fn next_event(world: &World, version: usize, compactions: u32) -> Result<WatchEvent<Value>> {
    let mut changes = world.objects.subscribe();
    loop {
        let due = {
            let objects = changes.borrow_and_update();
            ensure!(!objects.is_down, "connection reset");
            if objects.compactions != compactions {
                let expired = json!({"type": "ERROR", "object": {"code": 410}});
                return Ok(serde_json::from_value(expired)?);
            }
            match objects.log.get(version) {
                Some(change) if change.at.elapsed() < objects.lag => Some(change.at + objects.lag),
                Some(change) if change.is_deletion => {
                    return Ok(WatchEvent::Deleted(change.pod.clone()));
                }
                Some(change) => return Ok(WatchEvent::Modified(change.pod.clone())),
                None => None,
            }
        };
        tokio::select! {
            _ = changes.changed() => {}
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
        }
    }
}

impl ApiServer for Model {
    fn send<'a>(
        &'a self,
        request: Request,
        _: Option<&'a str>,
        limit: Duration,
    ) -> BoxFuture<'a, Result<String>> {
        Box::pin(async move { tokio::time::timeout(limit, self.answer(request)).await? })
    }

    fn watch(&self, request: Request, _: Instant) -> BoxFuture<'_, Result<Events>> {
        Box::pin(async move {
            let objects = self.0.objects.borrow();
            if objects.is_down {
                bail!("connection refused");
            }
            let compactions = objects.compactions;
            let start = (self.0.clone(), version_in(&request).unwrap());
            let events = stream::unfold(start, move |(world, version)| async move {
                let event = next_event(&world, version, compactions).await;
                Some((event, (world, version + 1)))
            });
            Ok(events.boxed())
        })
    }

    fn check_credentials(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    fn location(&self) -> BoxFuture<'_, Result<(String, String)>> {
        Box::pin(async { anyhow::bail!("the model has no address") })
    }

    fn renew_credentials(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}
