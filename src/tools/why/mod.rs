//! `bookend why`: what one pod gets, what it is waiting for, and what to change.
//!
//! This file reads the cluster. `answer` weighs what it finds, and `symptoms` reads the pod's status.

mod answer;
mod symptoms;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kube::api::ListParams;

pub(crate) use self::answer::Answer;
use self::answer::Known;
use super::check::explain_with_config_maps;
use super::explain::Explainer;
use super::explain::manifests::Workload;
use super::explain::report::Explained;
use super::installation::Installation;
use super::survey;
use crate::clients::api::is_forbidden;
use crate::clients::operator::{Collection, Operator};
use crate::model::config::Config;
use crate::model::object::Objects;
use crate::model::pod::{LOG_STATUS, Pod, ServiceAccount, is_on};
use crate::model::pod_log;
use crate::model::status::{PodStatus, Status};

/// A line of the daemon's that is older than this no longer holds.
const LOG_AGE: Duration = pod_log::REPEAT_AFTER.saturating_add(Duration::from_secs(15));

/// `config` stands in for the cluster's own.
pub(crate) async fn why(
    installation: Installation<'_>,
    namespace: &str,
    name: &str,
    config: Option<Config>,
) -> Result<Answer> {
    let operator = installation.operator;
    let core = |resource| Collection::core(resource, Some(namespace));
    let pod: Option<Pod> = operator.get(core("pods"), name).await?;
    let pod =
        pod.with_context(|| format!("there is no pod {name} in the namespace {namespace}"))?;
    let account: Option<ServiceAccount> = operator
        .get(core("serviceaccounts"), pod.account_name())
        .await?;
    let account = account.unwrap_or_default();
    let about_pod = ListParams::default().fields(&format!(
        "involvedObject.uid={},type=Warning",
        pod.metadata.uid
    ));
    let events = operator.list(core("events"), about_pod).all().await?;
    let config = match config {
        Some(config) => Some(config),
        None => installation.config().await?,
    };

    let surroundings = match pod.spec.node_name.as_str() {
        "" => survey::surroundings(installation).await?,
        node => survey::surroundings_of_node(installation, node).await?,
    };
    let explainer = Explainer::new(config.as_ref()).within(surroundings);
    let workload = Workload::of_pod(pod);
    let mut objects = Objects::new();
    let explained =
        explain_with_config_maps(operator, &explainer, &workload, &account, &mut objects).await?;
    let pod = &workload.pod;
    let daemon = match ask_daemon(installation, pod).await {
        Ok(view) => Ok(view),
        Err(error) => logged_view(operator, pod)
            .await
            .ok_or_else(|| error.root_cause().to_string()),
    };
    let holds = match &daemon {
        Ok(view) => Vec::from_iter(view.start.clone().filter(|_| !view.held.is_empty())),
        Err(_) => logged_holds(operator, pod, &explained).await,
    };
    let known = Known {
        pod,
        has_config: config.is_some(),
        config: &explainer.config_for(pod, &account),
        events: &events,
        holds,
        daemon,
    };
    Ok(Answer::of(explained, known))
}

async fn ask_daemon(installation: Installation<'_>, pod: &Pod) -> Result<PodStatus> {
    ensure!(!pod.spec.node_name.is_empty(), "the pod has no node yet");
    let daemons = installation.daemons(Some(&pod.spec.node_name)).await;
    let daemons = daemons.map_err(|error| match is_forbidden(&error) {
        true => anyhow!("you may not list the pods in {}", installation.namespace),
        false => error,
    })?;
    let daemon = daemons.first().context("the pod's node has none")?;
    let status: Status = installation.status(daemon).await?;
    let view = status
        .pods
        .into_iter()
        .find(|view| view.uid == pod.metadata.uid);
    view.context("it follows no such pod")
}

/// A log that cannot be read only leaves more unknown.
async fn recent_log(operator: &Operator, pod: &Pod, container: &str) -> Option<String> {
    let Pod { metadata, .. } = pod;
    let log = operator.recent_log(&metadata.namespace, &metadata.name, container, LOG_AGE);
    log.await.ok()?
}

async fn logged_view(operator: &Operator, pod: &Pod) -> Option<PodStatus> {
    if !is_on(&pod.metadata.annotations, LOG_STATUS) {
        return None;
    }
    let container = symptoms::running(pod).next()?;
    let view = pod_log::last_status(&recent_log(operator, pod, container).await?);
    view.filter(|view| view.uid == pod.metadata.uid)
}

async fn logged_holds(operator: &Operator, pod: &Pod, explained: &Explained) -> Vec<String> {
    let mut holds = Vec::new();
    let mains = Vec::from_iter(explained.start.iter().flat_map(|start| &start.holds));
    for main in symptoms::running(pod).filter(|name| mains.iter().any(|main| main == name)) {
        let log = recent_log(operator, pod, main).await.unwrap_or_default();
        holds.extend(pod_log::last_hold(&log).map(|reason| format!("{main}: {reason}")));
    }
    holds
}
