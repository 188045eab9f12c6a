//! The pods that Argo Workflows would make of a workflow or a template. Pure.

use serde_json::{Map, Value, json};

use super::manifests::Workload;
use crate::model::pod::{Meta, Pod};

const KINDS: [&str; 4] = [
    "Workflow",
    "WorkflowTemplate",
    "ClusterWorkflowTemplate",
    "CronWorkflow",
];
/// A template's value wins over the workflow's.
const PASSED_ON: [&str; 5] = [
    "serviceAccountName",
    "automountServiceAccountToken",
    "nodeSelector",
    "affinity",
    "securityContext",
];
/// A template with none of these makes no pod.
const WORK: [&str; 5] = ["container", "script", "containerSet", "resource", "data"];
/// Argo fills these in. A Vault template has braces too.
const PARAMETERS: [&str; 4] = ["{{inputs.", "{{workflow.", "{{item", "{{="];

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Steps {
    /// Each template's name, and its pod.
    pods: Vec<(String, Value)>,
    /// What could not be checked.
    gaps: Vec<String>,
}

pub(super) fn steps(group: &str, kind: &str, object: &Value) -> Option<Steps> {
    if group != "argoproj.io" || !KINDS.contains(&kind) {
        return None;
    }
    let workflow = object["spec"]
        .get("workflowSpec")
        .unwrap_or(&object["spec"]);
    let mut steps = Steps::default();
    for key in ["workflowTemplateRef", "templateDefaults", "podSpecPatch"] {
        if workflow.get(key).is_some() {
            steps
                .gaps
                .push(format!("its {key} was not applied; check one of its pods"));
        }
    }
    let templates = items(&workflow["templates"]);
    let calls = Vec::from_iter(templates.iter().flat_map(calls));
    if calls.iter().any(|call| call.get("templateRef").is_some()) {
        steps.gaps.push(
            "it calls another object's template by templateRef; check one of those pods".into(),
        );
    }
    for template in templates
        .iter()
        .chain(calls.iter().filter_map(|call| call.get("inline")))
    {
        if WORK.iter().any(|key| template.get(key).is_some()) {
            steps.add(workflow, template);
        }
    }
    Some(steps)
}

impl Steps {
    /// Also gives what could not be checked. `own` is the object's metadata.
    pub(crate) fn workloads(
        mut self,
        kind: &str,
        own: &Meta,
        source: &str,
    ) -> (Vec<Workload>, Vec<String>) {
        let mut workloads = Vec::new();
        for (template, pod) in self.pods {
            match serde_path_to_error::deserialize::<_, Pod>(&pod) {
                Ok(mut pod) => {
                    pod.metadata.name = own.name.clone();
                    pod.metadata.namespace = own.namespace.clone();
                    workloads.push(Workload {
                        kind: kind.into(),
                        source: format!("{source}, template {template}"),
                        pod,
                        outer: vec![(kind.into(), own.clone())],
                    });
                }
                Err(error) => self
                    .gaps
                    .push(format!("the pod of {template} cannot be read: {error}")),
            }
        }
        (workloads, self.gaps)
    }

    fn add(&mut self, workflow: &Value, template: &Value) {
        let name = template["name"].as_str().unwrap_or("inline");
        let pod = pod(workflow, template);
        let marks = json!([pod["metadata"], pod["spec"]["serviceAccountName"]])
            .to_string()
            .replace("{{ ", "{{");
        if PARAMETERS.iter().any(|parameter| marks.contains(parameter)) {
            return self.gaps.push(format!(
                "the marks or the ServiceAccount of {name} have a parameter; check one of its pods"
            ));
        }
        if template.get("podSpecPatch").is_some() {
            self.gaps.push(format!(
                "the podSpecPatch of {name} was not applied; check one of its pods"
            ));
        }
        self.pods.push((name.into(), pod));
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The template's steps or tasks.
fn calls(template: &Value) -> impl Iterator<Item = &Value> {
    items(&template["steps"])
        .iter()
        .flat_map(items)
        .chain(items(&template["dag"]["tasks"]))
}

fn pod(workflow: &Value, template: &Value) -> Value {
    let pairs = |key: &str| -> Map<_, _> {
        let both = [&workflow["podMetadata"][key], &template["metadata"][key]];
        both.into_iter()
            .filter_map(Value::as_object)
            .flat_map(Map::clone)
            .collect()
    };
    let mut labels = pairs("labels");
    labels.insert("workflows.argoproj.io/workflow".into(), "".into());
    let mut spec = json!({
        "restartPolicy": "Never",
        "initContainers": Vec::from_iter(items(&template["initContainers"]).iter().map(|init| container(init, "init"))),
        "containers": containers(template),
        "volumes": ([items(&workflow["volumes"]), items(&template["volumes"])].concat()),
    });
    for key in PASSED_ON {
        spec[key] = template.get(key).unwrap_or(&workflow[key]).clone();
    }
    json!({"metadata": {"labels": labels, "annotations": pairs("annotations")}, "spec": spec})
}

fn containers(template: &Value) -> Vec<Value> {
    let mut all = vec![container(&Value::Null, "wait")];
    match template.get("containerSet") {
        Some(set) => all.extend(
            items(&set["containers"])
                .iter()
                .map(|each| container(each, "main")),
        ),
        None => {
            let mut main = container(
                template.get("container").unwrap_or(&template["script"]),
                "main",
            );
            main["name"] = "main".into();
            all.push(main);
        }
    }
    all.extend(
        items(&template["sidecars"])
            .iter()
            .map(|each| container(each, "sidecar")),
    );
    all
}

/// With the variable by which Argo marks its own.
fn container(written: &Value, default_name: &str) -> Value {
    let mut container = Value::Object(written.as_object().cloned().unwrap_or_default());
    if written["name"].as_str().is_none_or(str::is_empty) {
        container["name"] = default_name.into();
    }
    let mark = json!({"name": "ARGO_CONTAINER_NAME", "value": container["name"]});
    container["env"] = [items(&written["env"]), &[mark]].concat().into();
    container
}
