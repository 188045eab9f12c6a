//! The usual reasons why a manifest does not do what its author meant.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use super::Planned;
use super::manifests::Workload;
use super::verdict::{Finding, Weight};
use crate::model::config::Config;
use crate::model::pod::{
    Container, GATE_TOLERATION, LOG_STATUS, OPT_IN, OWN_POD, Pairs, Pod, RestartPolicy,
    ServiceAccount,
};
use crate::model::text;
use crate::providers::{self, Keys};
use crate::sidecars::{classify, keep_alive, start};

/// Where a key has an effect.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    PodLabel,
    PodAnnotation,
    AccountAnnotation,
}

impl Place {
    fn name(self) -> &'static str {
        match self {
            Self::PodLabel => "a label of the pod",
            Self::PodAnnotation => "an annotation of the pod",
            Self::AccountAnnotation => "an annotation of the ServiceAccount",
        }
    }
}

/// Bookend's own keys, which belong to no provider.
fn own_keys() -> Keys {
    let mut pod_annotations: Vec<_> = classify::KEYS.map(String::from).into();
    pod_annotations.extend([GATE_TOLERATION, LOG_STATUS].map(String::from));
    pod_annotations.extend(start::KEYS.map(String::from));
    pod_annotations.extend(keep_alive::KEYS.map(String::from));
    pod_annotations.extend(classify::CONTAINER_KEYS.map(|key| format!("{key}.*")));
    Keys {
        pod_labels: vec![OPT_IN.into(), OWN_POD.into()],
        pod_annotations,
        own_prefixes: &["bookend.dev/"],
        ..Keys::default()
    }
}

/// What a label's or an annotation's key is to Bookend.
#[derive(Clone)]
enum Meaning {
    WorksIn(Vec<Place>),
    Mistake(Weight, String),
    Foreign,
}

/// The keys that Bookend and its providers read.
pub(super) struct Vocabulary {
    /// Every key, as a pattern, once for each of its places.
    pub known: Vec<(String, Place)>,
    own_prefixes: Vec<&'static str>,
    optional_variables: Vec<&'static str>,
    /// A cluster's pods share most of their keys, and the search for a misspelling is slow.
    meanings: RefCell<HashMap<String, Meaning>>,
}

impl Vocabulary {
    pub(super) fn new(config: &Config) -> Self {
        let mut all: Vec<_> = providers::every(config)
            .iter()
            .map(|provider| provider.keys())
            .collect();
        all.push(own_keys());
        let mut known = Vec::new();
        for keys in &all {
            let lists = [
                (&keys.pod_labels, Place::PodLabel),
                (&keys.pod_annotations, Place::PodAnnotation),
                (&keys.account_annotations, Place::AccountAnnotation),
            ];
            for (list, place) in lists {
                known.extend(list.iter().map(|key| (key.clone(), place)));
            }
        }
        Self {
            known,
            own_prefixes: all
                .iter()
                .flat_map(|keys| keys.own_prefixes)
                .copied()
                .collect(),
            optional_variables: all
                .iter()
                .flat_map(|keys| keys.optional_variables)
                .copied()
                .collect(),
            meanings: RefCell::default(),
        }
    }

    pub(super) fn pattern_of(&self, key: &str) -> Option<&str> {
        let mut patterns = self.known.iter().map(|(pattern, _)| pattern.as_str());
        patterns.find(|pattern| text::matches(pattern, key))
    }

    /// Checks the labels and annotations of one workload and its ServiceAccount.
    pub(super) fn findings(
        &self,
        workload: &Workload,
        account: Option<&ServiceAccount>,
    ) -> Vec<Finding> {
        let outer = workload
            .outer
            .iter()
            .map(|(owner, metadata)| (owner.as_str(), metadata));
        let pod = [("pod", &workload.pod.metadata)];
        let of_account = account.map(|account| ("ServiceAccount", &account.metadata));
        let mut findings = Vec::new();
        for (owner, metadata) in outer.chain(pod).chain(of_account) {
            for (kind, pairs) in [
                ("label", &metadata.labels),
                ("annotation", &metadata.annotations),
            ] {
                for key in pairs.keys() {
                    let fault = match self.meaning(key) {
                        // Older versions of Azure's webhook wanted their label on the ServiceAccount.
                        Meaning::WorksIn(places) => {
                            let weight = if owner == "ServiceAccount" {
                                Weight::Unknown
                            } else {
                                Weight::Change
                            };
                            misplacement(key, &places, workload, account).map(|why| (weight, why))
                        }
                        Meaning::Mistake(weight, why) => Some((weight, why)),
                        Meaning::Foreign => None,
                    };
                    if let Some((weight, why)) = fault {
                        findings.push(about_key(
                            weight,
                            format!("the {kind} {key} on the {owner} {why}"),
                        ));
                    }
                }
            }
        }
        findings
    }

    fn meaning(&self, key: &str) -> Meaning {
        if let Some(meaning) = self.meanings.borrow().get(key) {
            return meaning.clone();
        }
        let matching = self
            .known
            .iter()
            .filter(|(pattern, _)| text::matches(pattern, key));
        let places: Vec<_> = matching.map(|(_, place)| *place).collect();
        let meaning = match places.is_empty() {
            true => self.misspelling(key).unwrap_or(Meaning::Foreign),
            false => Meaning::WorksIn(places),
        };
        self.meanings
            .borrow_mut()
            .insert(key.into(), meaning.clone());
        meaning
    }

    fn misspelling(&self, key: &str) -> Option<Meaning> {
        // Any other ending of Bookend's own domain counts as right.
        let domain_and_name = key
            .strip_prefix("bookend.")
            .and_then(|rest| rest.split_once('/'));
        let corrected = domain_and_name.map(|(_, name)| format!("bookend.dev/{name}"));
        let key = corrected.as_deref().unwrap_or(key);
        let candidates: Vec<_> = self
            .known
            .iter()
            .flat_map(|(pattern, _)| spellings(pattern, key))
            .collect();
        if let Some(near) = text::nearest(key, candidates.iter().map(String::as_str)) {
            return Some(Meaning::Mistake(
                Weight::Change,
                format!("is unknown; did you mean {near}?"),
            ));
        }
        let is_ours = self
            .own_prefixes
            .iter()
            .any(|prefix| key.starts_with(prefix));
        // A webhook ignores a key that it does not know. One of Bookend's own keeps it from stopping anything.
        let weight = if key.starts_with("bookend.dev/") {
            Weight::Change
        } else {
            Weight::Unknown
        };
        is_ours.then(|| Meaning::Mistake(weight, "is unknown".into()))
    }
}

fn about_key(weight: Weight, detail: String) -> Finding {
    const CAUSE: &str = "a label or an annotation that does nothing";
    match weight {
        Weight::Unknown => {
            Finding::unknown(CAUSE, detail, "remove it if the pod can do without it")
        }
        _ => Finding::new(weight, CAUSE, detail),
    }
}

/// A key is in order if it stands in one of its places, even if it also stands elsewhere.
fn misplacement(
    key: &str,
    places: &[Place],
    workload: &Workload,
    account: Option<&ServiceAccount>,
) -> Option<String> {
    let pairs_at = |place: &Place| -> Option<&Pairs> {
        match place {
            Place::PodLabel => Some(&workload.pod.metadata.labels),
            Place::PodAnnotation => Some(&workload.pod.metadata.annotations),
            Place::AccountAnnotation => account.map(|account| &account.metadata.annotations),
        }
    };
    if places
        .iter()
        .filter_map(pairs_at)
        .any(|pairs| pairs.contains_key(key))
    {
        return None;
    }
    let place = places.first()?;
    let is_in_template = *place != Place::AccountAnnotation && !workload.outer.is_empty();
    let template = if is_in_template { "'s template" } else { "" };
    Some(format!(
        "does nothing: it has to be {}{template}",
        place.name()
    ))
}

/// What `key` may have been meant as. A pattern is compared with only as much of the key as it spells out.
fn spellings(pattern: &str, key: &str) -> Vec<String> {
    let Some(stem) = pattern.strip_suffix('*') else {
        return vec![pattern.into()];
    };
    let cuts = stem.len() - 1..=stem.len() + 1;
    let ends = cuts.filter_map(|cut| key.get(cut..));
    ends.filter(|end| !end.starts_with(['-', '.']))
        .map(|end| format!("{stem}{end}"))
        .collect()
}

/// Values that do not do what they seem to.
pub(super) fn in_values(pod: &Pod, plans: &[Planned<'_>]) -> Vec<Finding> {
    let mut found = unreadable_labels(pod, plans);
    if pod.spec.restart_policy == Some(RestartPolicy::Unknown) {
        found.push(
            "Kubernetes rejects this restartPolicy; write Always, OnFailure or Never, in that case"
                .into(),
        );
    }
    let finding = |detail| Finding::new(Weight::Change, "a value that cannot be read", detail);
    found.into_iter().map(finding).collect()
}

/// Labels that ask for a provider only if they are true.
fn unreadable_labels(pod: &Pod, plans: &[Planned<'_>]) -> Vec<String> {
    let labels: BTreeSet<_> = plans
        .iter()
        .flat_map(|planned| planned.provider.trigger().labels)
        .collect();
    let warning = |key: &String| {
        let value = pod
            .label(key)
            .filter(|value| text::boolean(value).is_none())?;
        Some(format!(
            "the label {key} is {}, which counts as false",
            text::quote(value)
        ))
    };
    labels.iter().filter_map(warning).collect()
}

/// Uses of `$(NAME)` for a variable that Bookend injects. Kubelet expands those before Bookend is called.
pub(super) fn early_expansions(
    container: &Container,
    plans: &[Planned<'_>],
    vocabulary: &Vocabulary,
) -> Vec<String> {
    let injections = plans
        .iter()
        .filter_map(|planned| planned.plan.grant()?.containers.get(&container.name));
    let injected = injections
        .flat_map(|injection| &injection.env)
        .map(|(name, _)| name.as_str());
    // The configuration at hand may not be the cluster's.
    let optional = vocabulary
        .optional_variables
        .iter()
        .copied()
        .filter(|name| !container.sets(name));
    let names: BTreeSet<_> = injected.chain(optional).collect();

    let values = container.env.iter().map(|variable| &variable.value);
    let texts: Vec<_> = container
        .command
        .iter()
        .chain(&container.args)
        .chain(values)
        .filter(|text| text.contains("$("))
        .map(|text| text.replace("$$", ""))
        .collect();
    let is_used = |name: &&str| {
        texts
            .iter()
            .any(|text| text.contains(&format!("$({name})")))
    };
    let warning = |name| {
        format!(
            "{} uses $({name}), which kubelet expands before Bookend sets it; have a shell expand ${name}, or set it in env",
            container.name
        )
    };
    names.into_iter().filter(is_used).map(warning).collect()
}
