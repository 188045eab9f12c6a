//! What an object is to `explain`: by its kind where Kubernetes defines that, and otherwise by its shape.

use serde_json::Value;

use super::argo::{self, Steps};
use crate::model::object::ObjectKind;
use crate::model::{text, yaml};

const TEMPLATE: &[&str] = &["spec", "template"];
/// Kubernetes' own kinds that make pods: the group, the kind, and the way to the pod.
const WORKLOADS: [(&str, &str, &[&str]); 9] = [
    ("", "Pod", &[]),
    ("", "PodTemplate", &["template"]),
    ("", "ReplicationController", TEMPLATE),
    ("apps", "Deployment", TEMPLATE),
    ("apps", "StatefulSet", TEMPLATE),
    ("apps", "DaemonSet", TEMPLATE),
    ("apps", "ReplicaSet", TEMPLATE),
    ("batch", "Job", TEMPLATE),
    (
        "batch",
        "CronJob",
        &["spec", "jobTemplate", "spec", "template"],
    ),
];
/// The other kinds of those three groups.
const OTHER_KINDS: &str = "Binding ComponentStatus ConfigMap ControllerRevision Endpoints Event LimitRange List Namespace \
    Node PersistentVolume PersistentVolumeClaim ResourceQuota Secret Service ServiceAccount";
/// These describe other objects, and make no pod themselves.
const SCHEMAS: [&str; 2] = ["CustomResourceDefinition", "CompositeResourceDefinition"];
/// In a custom resource, each of these keys shows that its controller makes pods.
const SIGNS_OF_PODS: [&str; 11] = [
    "image",
    "imageName",
    "container",
    "podMetadata",
    "podAnnotations",
    "podTemplate",
    "serviceAccountName",
    "workflowTemplateRef",
    "pipelineRef",
    "taskRef",
    "chart",
];

#[derive(Debug, PartialEq)]
pub(crate) enum Shape<'a> {
    List {
        /// The kind of its items, if its own kind says.
        of: Option<&'a str>,
    },
    Account,
    Data(ObjectKind),
    Workload {
        /// The way to each pod or pod's spec in it. A step is a key, or an index in brackets.
        templates: Vec<Vec<String>>,
    },
    Argo(Steps),
    /// OpenShift's, which has its objects under `objects`.
    Template,
    /// It may make pods, and they cannot be seen.
    Opaque {
        why: String,
    },
    Other,
}

pub(crate) fn of<'a>(kind: &'a str, object: &Value) -> Shape<'a> {
    let version = object["apiVersion"].as_str().unwrap_or_default();
    let group = version.split_once('/').map_or("", |(group, _)| group);
    // Kubernetes demands a dot in the group of a custom resource.
    let is_custom = group.contains('.');
    if let Some(item) = kind
        .strip_suffix("List")
        .filter(|_| !is_custom || object["items"].is_array())
    {
        let of = Some(item).filter(|item| !item.is_empty());
        return Shape::List { of };
    }
    if let Some(steps) = argo::steps(group, kind, object) {
        return Shape::Argo(steps);
    }
    if kind == "Template" && object["objects"].is_array() {
        return Shape::Template;
    }
    if is_custom {
        return of_custom(kind, object);
    }
    let workload = WORKLOADS.iter().find(|(_, known, _)| *known == kind);
    let is_workloads_group = WORKLOADS.iter().any(|(known, ..)| *known == group);
    match (kind, workload) {
        ("ServiceAccount", _) => Shape::Account,
        ("Secret", _) => Shape::Data(ObjectKind::Secret),
        ("ConfigMap", _) => Shape::Data(ObjectKind::ConfigMap),
        (_, Some((_, _, steps))) if is_workloads_group => Shape::Workload {
            templates: vec![steps.iter().map(|step| step.to_string()).collect()],
        },
        (_, Some(_)) if group == "extensions" => Shape::Opaque {
            why: format!(
                "Kubernetes 1.16 removed it from {}; write apps/v1",
                text::quote(version)
            ),
        },
        (_, Some(_)) => Shape::Opaque {
            why: format!(
                "{} has no such kind; is the apiVersion misspelt?",
                text::quote(version)
            ),
        },
        _ if is_workloads_group && !OTHER_KINDS.split(' ').any(|known| known == kind) => {
            misspelt(kind)
        }
        _ => Shape::Other,
    }
}

pub(crate) fn is_built_in(kind: &str) -> bool {
    WORKLOADS.iter().any(|(_, known, _)| *known == kind)
}

fn misspelt<'a>(kind: &str) -> Shape<'a> {
    let known = WORKLOADS
        .iter()
        .map(|(_, kind, _)| *kind)
        .chain(OTHER_KINDS.split(' '));
    let why = match text::nearest(kind, known) {
        Some(near) => format!("Kubernetes has no such kind; did you mean {near}?"),
        None => "Kubernetes has no such kind; is the apiVersion missing?".into(),
    };
    Shape::Opaque { why }
}

fn of_custom<'a>(kind: &str, object: &Value) -> Shape<'a> {
    if SCHEMAS.contains(&kind) {
        return Shape::Other;
    }
    let mut search = Search {
        steps: vec!["spec".into()],
        ..Search::default()
    };
    search.look_in(&object["spec"]);
    // Some have no `spec` around their parts.
    if object["spec"].is_null() {
        search.steps.clear();
        search.look_in(object);
    }
    match search.sign {
        _ if !search.templates.is_empty() => Shape::Workload {
            templates: search.templates,
        },
        Some(key) => Shape::Opaque {
            why: format!("it has the key {key} and no pod template; check one of its pods"),
        },
        None => Shape::Other,
    }
}

#[derive(Default)]
struct Search {
    steps: Vec<String>,
    templates: Vec<Vec<String>>,
    sign: Option<&'static str>,
}

impl Search {
    fn look_in(&mut self, value: &Value) {
        if is_pod_spec(&value["spec"]) || is_pod_spec(value) {
            return self.templates.push(self.steps.clone());
        }
        let own_sign = SIGNS_OF_PODS
            .into_iter()
            .find(|key| value.get(key).is_some());
        self.sign = self.sign.or(own_sign);
        let keys = value.as_object().into_iter().flatten();
        let items = value.as_array().into_iter().flatten().enumerate();
        let parts = keys
            .map(|(key, part)| (key.clone(), part))
            .chain(items.map(|(index, part)| (format!("[{index}]"), part)));
        for (step, part) in parts {
            self.steps.push(step);
            self.look_in(part);
            self.steps.pop();
        }
    }
}

pub(crate) fn is_pod_spec(value: &Value) -> bool {
    let first = &value["containers"][0];
    first["name"].is_string() || first["image"].is_string()
}

/// The part of `value` that these steps lead to, or null.
pub(crate) fn at<'a>(value: &'a Value, steps: &[String]) -> &'a Value {
    steps.iter().fold(value, |value, step| {
        match step.trim_matches(['[', ']']).parse::<usize>() {
            Ok(index) if value.is_array() => &value[index],
            _ => &value[step],
        }
    })
}

/// The steps, written after `start` as in `spec.jobs[0].template`.
pub(crate) fn path(start: &str, steps: &[String]) -> String {
    steps
        .iter()
        .fold(start.into(), |path, step| match step.starts_with('[') {
            true => path + step,
            false => yaml::child(&path, step),
        })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_object_is_checked_or_known_to_make_no_pod_or_reported() {
        let pod = json!({"spec": {"containers": [{"name": "a"}]}});
        for (version, kind, spec, want) in [
            (
                "keda.sh/v1",
                "ScaledJob",
                json!({"jobTargetRef": {"template": pod}}),
                "spec.jobTargetRef.template",
            ),
            (
                "ray.io/v1",
                "RayCluster",
                json!({"head": pod, "workers": [{"t": pod}]}),
                "spec.head spec.workers[0].t",
            ),
            (
                "x.io/v1",
                "Bare",
                json!({"podSpec": pod["spec"]}),
                "spec.podSpec",
            ),
            (
                "x.io/v1",
                "Flow",
                json!({"templates": [{"container": {}}]}),
                "the key container",
            ),
            (
                "apps/v1",
                "Deploymnet",
                json!({"template": pod}),
                "did you mean Deployment?",
            ),
            ("batch/v1", "job", json!({}), "did you mean Job?"),
            (
                "app/v1",
                "Deployment",
                json!({}),
                "is the apiVersion misspelt?",
            ),
            (
                "extensions/v1beta1",
                "Deployment",
                json!({}),
                "1.16 removed it",
            ),
            ("v1", "Node", json!({}), "Other"),
            ("policy/v1", "PodDisruptionBudget", json!({}), "Other"),
            ("x.io/v1", "AllowList", json!({"hosts": []}), "Other"),
            (
                "apiextensions.k8s.io/v1",
                "CustomResourceDefinition",
                json!({"image": {}}),
                "Other",
            ),
        ] {
            let found = match of(kind, &json!({"apiVersion": version, "spec": spec})) {
                Shape::Workload { templates } => {
                    Vec::from_iter(templates.iter().map(|steps| path("", steps))).join(" ")
                }
                other => format!("{other:?}"),
            };
            assert!(found.contains(want), "{kind}: {found}");
        }
    }
}
