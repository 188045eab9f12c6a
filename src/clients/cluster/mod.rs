//! The API server, as the node: this node's pods, their ServiceAccounts and their tokens.
//!
//! `kube` makes the calls. What is particular to a kubelet's credentials is here: they rotate on disk, and their exec
//! plugin has to run in the host's mount namespace.

mod call;
mod credentials;
mod exec;
mod kubeconfig;
mod token_refusal;
mod transport;
pub(crate) mod watch;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::header::CONTENT_TYPE;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

#[cfg(test)]
pub(crate) use self::call::Events;
use self::call::TIMEOUT;
pub(crate) use self::call::{ApiServer, Request};
use self::credentials::Credentials;
pub(crate) use self::kubeconfig::Location;
pub use super::api::Refusal;
use super::api::{self, is_forbidden, parse};
use crate::clients::api::AUDIENCE_VERB;
use crate::model::object::{Contents, ObjectName};
use crate::model::pod::{Pod, ServiceAccount};
use crate::model::text;
use crate::model::time::Moment;

fn get_request(path: &[&str]) -> Result<Request> {
    Ok(hyper::Request::get(api::path(path)).body(Vec::new())?)
}

/// A token. It has no `Debug`, so that it cannot be logged by accident.
pub struct Token {
    pub value: String,
    pub expires: Moment,
}

pub struct Cluster {
    server: Box<dyn ApiServer>,
    node: String,
    /// The token file of the DaemonSet's own account, which reads ServiceAccounts where a node may not.
    own_token: Option<PathBuf>,
    /// Whether the own account's last read succeeded, and so it is the one to try first.
    own_works: AtomicBool,
}

impl Cluster {
    pub fn new(kubeconfig: PathBuf, node: String, own_token: Option<PathBuf>) -> Self {
        Self::with_location(Location::Own(kubeconfig), node, own_token)
    }

    pub(crate) fn with_location(
        kubeconfig: Location,
        node: String,
        own_token: Option<PathBuf>,
    ) -> Self {
        Self::of(Box::new(Credentials::new(kubeconfig)), node, own_token)
    }

    pub(crate) fn of(server: Box<dyn ApiServer>, node: String, own_token: Option<PathBuf>) -> Self {
        Self {
            server,
            node,
            own_token,
            own_works: AtomicBool::new(true),
        }
    }

    /// Checks that the kubeconfig and what it names can be read, without calling the server.
    pub async fn check(&self) -> Result<()> {
        self.server.check_credentials().await
    }

    /// Renews the credentials ahead of need, so that a pod on a quiet node does not wait for the exec plugin.
    pub(crate) async fn keep_credentials_fresh(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(credentials::RECHECK).await;
            self.server.renew_credentials().await;
        }
    }

    /// The API server's address, and the PEM certificates that vouch for it.
    pub(crate) async fn location(&self) -> Result<(String, String)> {
        self.server.location().await
    }

    /// Makes a call as the node.
    async fn send(&self, request: Request, limit: Duration) -> Result<String> {
        self.server.send(request, None, limit).await
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        parse(&self.send(get_request(path)?, TIMEOUT).await?)
    }

    async fn post(&self, path: &[&str], object: &Value) -> Result<Value> {
        let request =
            hyper::Request::post(api::path(path)).header(CONTENT_TYPE, "application/json");
        parse(
            &self
                .send(request.body(object.to_string().into())?, TIMEOUT)
                .await?,
        )
    }

    pub async fn node_address(&self) -> Result<String> {
        let node: Value = self.get(&["api", "v1", "nodes", &self.node]).await?;
        let mut addresses = node["status"]["addresses"].as_array().into_iter().flatten();
        let internal = addresses.find(|address| address["type"] == "InternalIP");
        Ok(internal
            .and_then(|address| address["address"].as_str())
            .context("the node has no InternalIP")?
            .into())
    }

    /// Kubelet says so in the node's `Ready` condition as soon as it begins to stop the pods.
    pub(crate) async fn is_node_shutting_down(&self) -> Result<bool> {
        let node: Value = self.get(&["api", "v1", "nodes", &self.node]).await?;
        let conditions = node["status"]["conditions"].as_array();
        let mut messages = conditions
            .into_iter()
            .flatten()
            .filter_map(|condition| condition["message"].as_str());
        Ok(messages.any(|message| message.contains("node is shutting down")))
    }

    /// The pod as it is now, which the watch may not have shown yet. `None` if another has taken its name.
    pub(crate) async fn current(&self, pod: &Pod) -> Result<Option<Pod>> {
        let meta = &pod.metadata;
        let path = [
            "api",
            "v1",
            "namespaces",
            &meta.namespace,
            "pods",
            &meta.name,
        ];
        let found: Pod = self.get(&path).await?;
        Ok(Some(found).filter(|found| found.metadata.uid == meta.uid))
    }

    pub async fn service_account(&self, pod: &Pod) -> Result<ServiceAccount> {
        let namespace = &pod.metadata.namespace;
        let name = pod.account_name();
        let path = [
            "api",
            "v1",
            "namespaces",
            namespace,
            "serviceaccounts",
            name,
        ];
        let read = match self.own_token() {
            None => self.get(&path).await,
            Some(token) => {
                let as_own = async || {
                    let read = self.get_as(token.trim(), &path).await;
                    self.own_works.store(read.is_ok(), Ordering::Relaxed);
                    read
                };
                if self.own_works.load(Ordering::Relaxed) {
                    match as_own().await {
                        Err(_) => self.get(&path).await,
                        read => read,
                    }
                } else {
                    match self.get(&path).await {
                        Err(error) if is_forbidden(&error) => as_own().await.or(Err(error)),
                        read => read,
                    }
                }
            }
        };
        read.map_err(|error| {
            let hint = if is_forbidden(&error) {
                " (does it exist? Before Kubernetes 1.34, Bookend's own account needs `get` on serviceaccounts)"
            } else {
                ""
            };
            error.context(format!("cannot read the ServiceAccount {namespace}/{name}{hint}"))
        })
    }

    fn own_token(&self) -> Option<String> {
        std::fs::read_to_string(self.own_token.as_ref()?).ok()
    }

    /// Reads as the node. Where that is forbidden and the operator `has_granted` it, reads as Bookend's own account.
    pub(crate) async fn object(
        &self,
        namespace: &str,
        object: &ObjectName,
        has_granted: bool,
    ) -> Result<Contents> {
        let path = [
            "api",
            "v1",
            "namespaces",
            namespace,
            object.kind.resource(),
            &object.name,
        ];
        let read = match (
            self.get(&path).await,
            self.own_token().filter(|_| has_granted),
        ) {
            (Err(error), Some(token)) if is_forbidden(&error) => {
                self.get_as(token.trim(), &path).await
            }
            (read, _) => read,
        };
        Ok(object.kind.contents(&read?))
    }

    async fn get_as<T: DeserializeOwned>(&self, token: &str, path: &[&str]) -> Result<T> {
        parse(
            &self
                .server
                .send(get_request(path)?, Some(token), TIMEOUT)
                .await?,
        )
    }

    /// Asks for a token that is bound to the pod. An empty audience is the API server's own.
    pub async fn token(&self, pod: &Pod, audience: &str, seconds: u64) -> Result<Token> {
        let meta = &pod.metadata;
        let account = pod.account_name();
        let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {
            "audiences": if audience.is_empty() { vec![] } else { vec![audience] },
            "expirationSeconds": seconds,
            "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": meta.name, "uid": meta.uid},
        }});
        let path = [
            "api",
            "v1",
            "namespaces",
            &meta.namespace,
            "serviceaccounts",
            account,
            "token",
        ];
        let answer = self.post(&path, &request).await.map_err(|error| {
            let why = token_refusal::explain(&error, pod, audience);
            error.context(why)
        })?;
        let status = &answer["status"];
        let token = status["token"].as_str().zip(
            status["expirationTimestamp"]
                .as_str()
                .and_then(Moment::parse),
        );
        let (value, expires) = token.context("the API server's answer holds no token")?;
        Ok(Token {
            value: value.to_owned(),
            expires,
        })
    }

    /// A review stores nothing. Only `doctor` asks for one.
    async fn review(&self, kind: &str, spec: Value) -> Result<Value> {
        let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": kind, "spec": spec});
        let path = [
            "apis",
            "authorization.k8s.io",
            "v1",
            &format!("{}s", kind.to_lowercase()),
        ];
        let mut answer = self.post(&path, &review).await?;
        Ok(answer
            .get_mut("status")
            .map(Value::take)
            .unwrap_or_default())
    }

    /// Whether the node may ask for this audience for this account. Empty strings stand for every account.
    pub async fn may_request(&self, audience: &str, namespace: &str, name: &str) -> Result<bool> {
        let asked = json!({"verb": AUDIENCE_VERB, "resource": audience, "version": "v1", "namespace": namespace, "name": name});
        Ok(self
            .review(
                "SelfSubjectAccessReview",
                json!({"resourceAttributes": asked}),
            )
            .await?["allowed"]
            == true)
    }

    /// Whether a rule lets the node ask for this audience for any accounts at all.
    pub async fn has_audience_rule(&self, audience: &str) -> Result<bool> {
        let status = self
            .review("SelfSubjectRulesReview", json!({"namespace": "default"}))
            .await?;
        let holds = |list: &Value, item: &str| {
            list.as_array()
                .is_some_and(|list| list.iter().any(|each| each == item))
        };
        let mut rules = status["resourceRules"].as_array().into_iter().flatten();
        Ok(rules.any(|rule| {
            holds(&rule["verbs"], AUDIENCE_VERB) && holds(&rule["resources"], audience)
        }))
    }
}

/// Spells out the rule that lets nodes ask for an audience.
pub fn audience_rule(audience: &str) -> String {
    let audience = text::quote(audience);
    format!(
        "nodes may not ask for the audience {audience}: bind the group system:nodes to a ClusterRole with the rule \
         {{apiGroups: [\"\"], verbs: [{AUDIENCE_VERB}], resources: [{audience}]}} \
         (in the chart, add it to rbac.extraAudiences)"
    )
}

#[cfg(test)]
mod tests;
