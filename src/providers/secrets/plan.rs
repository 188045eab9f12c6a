//! What a pod asks of the two providers. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::FILES;
use super::access::Access;
use super::reference::{self, Reference};
use crate::model::config::Config;
use crate::model::config::defined::SECRET_FILES_PATH;
use crate::model::pod::references::{SECRET_ENV, SECRET_FILE, SECRET_REFRESH, SECRET_SKIP};
use crate::model::pod::{Container, Pod, ServiceAccount, Syntax};
use crate::model::{access, limits, text};
use crate::providers::plan::{AtStart, Grant, Injection, Mount, Plan};
use crate::providers::questions::Question;
use crate::providers::references::{
    Rules, has_reference_in_env, question_in_spec, unskipped, without_env_from,
};
use crate::providers::token;

const DETAIL: &str = "secrets";
/// Each call costs money.
const USUAL_REFRESH: Duration = Duration::from_secs(3600);

#[derive(Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Variables {
    pub access: Access,
    without_env_from: Vec<String>,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Files {
    pub access: Access,
    /// By the files' names.
    pub references: BTreeMap<String, Reference>,
    pub refresh: Duration,
    pub owners: access::Access,
}

impl Variables {
    pub(super) fn of(grant: &Grant) -> Option<Self> {
        grant.detail(DETAIL)
    }

    /// One start's references, by their variables' names.
    pub(super) fn read(&self, question: &Question) -> Result<BTreeMap<String, Reference>, String> {
        let references = question.references.iter();
        read_all(
            references.map(|(name, value)| (name.as_str(), value.as_str())),
            &self.access,
        )
    }
}

impl Rules for Variables {
    fn first_start(&self, container: &Container) -> Option<Question> {
        Some(question_in_spec(Syntax::Cloud, container))
            .filter(|question| !question.references.is_empty())
    }

    fn serves(&self, container: &Container, question: &Question) -> bool {
        has_reference_in_env(container, question)
            || !self.without_env_from.contains(&container.name)
    }
}

impl Files {
    pub(super) fn of(grant: &Grant) -> Option<Self> {
        grant.detail(DETAIL)
    }
}

/// Reads references that have names, and checks that the pod has a way to each.
fn read_all<'a>(
    named: impl Iterator<Item = (&'a str, &'a str)>,
    access: &Access,
) -> Result<BTreeMap<String, Reference>, String> {
    let mut references = BTreeMap::new();
    let mut hosts = BTreeSet::new();
    for (name, value) in named {
        let within = |why| format!("{}: {why}", text::clip(name, 120));
        let reference = reference::parse(value).map_err(within)?;
        hosts.insert(access.host(&reference.secret).map_err(within)?);
        references.insert(name.to_owned(), reference);
        if references.len() > limits::CLOUD_SECRETS {
            return Err(format!(
                "there are more than {} references, the limit",
                limits::CLOUD_SECRETS
            ));
        }
        check_hosts(&hosts)?;
    }
    Ok(references)
}

pub(super) fn check_hosts(hosts: &BTreeSet<String>) -> Result<(), String> {
    let most = limits::CLOUD_HOSTS;
    match hosts.len() > most {
        true => Err(format!(
            "the pod's secrets are in more than {most} key vaults and regional services, the limit"
        )),
        false => Ok(()),
    }
}

pub(super) fn variables(
    pod: &Pod,
    account: &ServiceAccount,
    config: &Config,
) -> Result<Plan, String> {
    let value = pod.annotation(SECRET_ENV).unwrap_or_default();
    if text::boolean(value).is_none() {
        let value = text::quote(value);
        return Err(format!(
            "{SECRET_ENV} is {value}, and must be true or false"
        ));
    }
    let containers = unskipped(pod, SECRET_SKIP);
    let settings = Variables {
        access: Access::of(pod, account, config),
        without_env_from: without_env_from(pod, &containers),
    };
    for start in containers
        .iter()
        .filter_map(|container| settings.first_start(container))
    {
        settings
            .read(&start)
            .map_err(|why| format!("{}: {why}", start.container))?;
    }
    let mut grant = Grant {
        reason: format!("the pod has the annotation {SECRET_ENV}"),
        syntax: Syntax::Cloud,
        ..Grant::default()
    };
    grant.serve(pod, SECRET_SKIP, |container| Injection {
        env: container.references(Syntax::Cloud).into_iter().collect(),
        at_start: Some(AtStart::WithReferences),
        ..Injection::default()
    });
    grant.set_detail(DETAIL, &settings)?;
    Ok(Plan::Grant(grant.into()))
}

pub(super) fn files(pod: &Pod, account: &ServiceAccount, config: &Config) -> Result<Plan, String> {
    let access = Access::of(pod, account, config);
    let annotations = pod.metadata.annotations.iter();
    let asked = annotations.filter(|(key, _)| key.starts_with(SECRET_FILE));
    let by_key = read_all(
        asked.map(|(key, value)| (key.as_str(), value.as_str())),
        &access,
    )?;
    let mut references = BTreeMap::new();
    for (key, reference) in by_key {
        references.insert(file_name(&key)?.to_owned(), reference);
    }
    let mut containers = unskipped(pod, SECRET_SKIP).into_iter();
    if let Some(container) = containers.find(|container| container.mounts_at(SECRET_FILES_PATH)) {
        return Err(format!(
            "{} has a volume at {SECRET_FILES_PATH}, where its secrets would be; move that, or list it in {SECRET_SKIP}",
            container.name
        ));
    }
    let mut grant = Grant {
        reason: format!("the pod has an annotation {SECRET_FILE}NAME"),
        ..Grant::default()
    };
    let settings = Files {
        access,
        references,
        refresh: refresh(pod, &mut grant.notes)?,
        owners: token::access(pod),
    };
    let mount = Mount {
        destination: SECRET_FILES_PATH.into(),
        source: FILES.into(),
        writable: false,
    };
    grant.serve(pod, SECRET_SKIP, |_| Injection {
        mounts: vec![mount.clone()],
        ..Injection::default()
    });
    grant.set_detail(DETAIL, &settings)?;
    Ok(Plan::Grant(grant.into()))
}

/// The rule is Kubernetes's for the end of an annotation's key, so `.` and `..` are no names.
fn file_name(key: &str) -> Result<&str, String> {
    let name = key.strip_prefix(SECRET_FILE).unwrap_or_default();
    match text::is_made_of(name, 1..=51, "._-") && !name.ends_with(['.', '_', '-']) {
        true => Ok(name),
        false => Err(format!(
            "{}: a file's name has 1 to 51 letters, digits and ._-, and ends with a letter or a digit",
            text::quote(key)
        )),
    }
}

fn refresh(pod: &Pod, notes: &mut Vec<String>) -> Result<Duration, String> {
    let Some(value) = pod
        .annotation(SECRET_REFRESH)
        .filter(|value| !value.trim().is_empty())
    else {
        return Ok(USUAL_REFRESH);
    };
    let asked = text::duration(value).map_err(|why| format!("{SECRET_REFRESH}: {why}"))?;
    let least = limits::CLOUD_REFRESH;
    // Elsewhere, zero often means never.
    if asked.is_zero() {
        return Err(format!(
            "{SECRET_REFRESH} is zero; write {least:?} or more, such as 365d for hardly ever"
        ));
    }
    if asked < least {
        notes.push(format!(
            "{SECRET_REFRESH} is under the limit, and counts as {least:?}"
        ));
    }
    Ok(asked.max(least))
}
