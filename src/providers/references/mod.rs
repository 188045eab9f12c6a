//! Variables that stand for secrets, whichever store has those.
//!
//! A provider says what its plan allows, by `Rules`, and how to get values, by `worker::Store`. The rest is here: `worker`
//! answers for each start of a container, and `root` checks those answers.

#[cfg(node)]
pub(super) mod root;
#[cfg(node)]
pub(super) mod worker;

#[cfg(node)]
use {super::plan::Grant, crate::model::rehearsal::Rehearsal};

use super::plan::Mount;
use super::questions::Question;
use crate::model::pod::{Container, Pod, Syntax};
use crate::model::{limits, text};

/// What one pod's plan says of its containers' starts. The defaults allow nothing but the values of references.
pub(super) trait Rules: Sync {
    /// The container's first start as far as its spec tells of it, if that has anything to fetch.
    fn first_start(&self, container: &Container) -> Option<Question>;

    /// An image cannot ask for secrets by itself. It may be a third party's sidecar.
    fn serves(&self, container: &Container, question: &Question) -> bool;

    /// Whether the start asks for whole secrets, whose keys only the store knows.
    fn wants_whole_secrets(&self, _question: &Question) -> bool {
        false
    }

    /// Whether an answer may set this variable, though the container has no reference in it.
    fn may_add(&self, _name: &str) -> bool {
        false
    }

    fn mounts(&self, _container: &Container) -> Vec<Mount> {
        Vec::new()
    }
}

/// The containers that the annotation `skip_key` does not list.
pub(super) fn unskipped<'a>(pod: &'a Pod, skip_key: &str) -> Vec<&'a Container> {
    let skipped = text::names(pod.annotation(skip_key).unwrap_or_default());
    let all = pod.all_containers().take(limits::CONTAINERS);
    all.filter(|container| !skipped.contains(&container.name.as_str()))
        .collect()
}

/// The containers whose variables all come from their `env` or their image. The annotations of a pod with one container can
/// only be meant for that one, so it is never among them.
pub(super) fn without_env_from(pod: &Pod, containers: &[&Container]) -> Vec<String> {
    let has_several = pod.all_containers().nth(1).is_some();
    let plain = containers
        .iter()
        .filter(|container| has_several && container.env_from.is_empty());
    plain.map(|container| container.name.clone()).collect()
}

/// The starts that the pod's spec tells of, and what a rehearsal comes to if all of those work.
#[cfg(node)]
pub(super) fn starts_to_rehearse<'a>(
    pod: &'a Pod,
    grant: &Grant,
    rules: &impl Rules,
) -> (Vec<(&'a Container, Question)>, Rehearsal) {
    let served = pod.all_containers();
    let served = Vec::from_iter(served.filter(|each| grant.containers.contains_key(&each.name)));
    let starts = served
        .iter()
        .filter_map(|each| Some((*each, rules.first_start(each)?)));
    let starts = Vec::from_iter(starts);
    let has_unseen = |container: &&&Container| {
        let mut values = container.references(grant.syntax).into_values();
        container.has_variables_from_objects() || values.any(|value| is_expanded_by_kubelet(&value))
    };
    let at_best = match served.iter().find(has_unseen) {
        Some(container) => Rehearsal::Unknown(format!(
            "{} has variables that only its start shows, and they may be references",
            container.name
        )),
        None if starts.is_empty() => {
            Rehearsal::Unknown("the pod's spec has no reference, and its images may have".into())
        }
        None => Rehearsal::Passed,
    };
    (starts, at_best)
}

pub(super) fn has_reference_in_env(container: &Container, question: &Question) -> bool {
    let mut references = question.references.iter();
    references.any(|(name, _)| container.sets(name))
}

pub(super) fn question_in_spec(syntax: Syntax, container: &Container) -> Question {
    let known = container
        .env
        .iter()
        .filter(|variable| !is_expanded_by_kubelet(&variable.value))
        .map(|variable| (variable.name.clone(), variable.value.clone()));
    Question::about(syntax, &container.name, 0, &known.collect())
}

/// Such a value is not yet what the container will have.
fn is_expanded_by_kubelet(value: &str) -> bool {
    value.contains("$(") || value.contains("$$")
}
