//! How to tell that a container needs a provider, from its pod's labels and annotations alone.
//!
//! This is data, and not code, because the gate has no configuration. It reads these from its policy.

use serde::{Deserialize, Serialize};

use crate::model::pod::{Pairs, is_on};
use crate::model::text;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Trigger {
    /// A pod asks for the provider if one of these labels is true.
    pub labels: Vec<String>,
    /// It also asks with the first of these annotations that it has, unless that is blank or false.
    pub annotations: Vec<String>,
    /// With none of those, it asks with any annotation that starts so, unless it has one of `prefix_opt_outs`.
    pub annotation_prefix: Option<String>,
    /// These count as that one does. An older gate knows only that one.
    pub other_prefixes: Vec<String>,
    /// Labels or annotations, with their values.
    pub prefix_opt_outs: Pairs,
    /// Its ServiceAccount can ask too, with no sign of that on the pod.
    pub by_account: bool,
    /// A pod with this label gets nothing, unless it also has one of `labels`.
    pub opt_out_label: Option<String>,
    /// This annotation lists containers that get nothing.
    pub skip_annotation: Option<String>,
    /// A webhook has served the container if one of these variables names a file in one of its mounts.
    pub served_variables: Vec<String>,
    /// Or if it has this variable, which only the webhook sets.
    pub served_marker: Option<String>,
    pub other_markers: Vec<String>,
    /// A webhook has served the pod if it has this label, or one of these annotations with its value.
    pub served_label: Option<String>,
    pub served_annotations: Pairs,
}

impl Trigger {
    pub(crate) fn is_asked_by(&self, labels: &Pairs, annotations: &Pairs) -> bool {
        if self.labels.iter().any(|label| is_on(labels, label)) {
            return true;
        }
        let value = self.annotations.iter().find_map(|key| annotations.get(key));
        match value {
            // A value that cannot be read asks too, since the daemon would refuse the pod.
            Some(value) => !value.trim().is_empty() && text::boolean(value) != Some(false),
            None => self.is_asked_by_prefix(labels, annotations),
        }
    }

    fn is_asked_by_prefix(&self, labels: &Pairs, annotations: &Pairs) -> bool {
        let has_prefix = |key: &String| {
            let mut prefixes = self.annotation_prefix.iter().chain(&self.other_prefixes);
            prefixes.any(|prefix| key.starts_with(prefix))
        };
        let mut opt_outs = self.prefix_opt_outs.iter();
        let opts_out =
            opt_outs.any(|(key, value)| labels.get(key).or(annotations.get(key)) == Some(value));
        !opts_out && annotations.keys().any(has_prefix)
    }
}
