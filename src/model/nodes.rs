//! Kinds of node: those that Bookend does not run on, by their labels, and the versions of their runtimes.

use super::pod::Pairs;

/// Labels of the nodes that cannot run Bookend, and what those are called.
const UNSERVABLE: [(&str, &str, &str); 4] = [
    ("kubernetes.io/os", "windows", "Windows"),
    ("beta.kubernetes.io/os", "windows", "Windows"),
    ("eks.amazonaws.com/compute-type", "fargate", "Fargate"),
    ("type", "virtual-kubelet", "a virtual node"),
];
/// The chart's `excludeNodes` has these by default.
const EXCLUDED: [(&str, &str, &str); 2] = [
    ("eks.amazonaws.com/compute-type", "auto", "EKS Auto Mode"),
    (
        "kubernetes.azure.com/os-sku",
        "AzureContainerLinux",
        "Azure Container Linux",
    ),
];

pub(crate) fn unservable_kind(labels: &Pairs) -> Option<&'static str> {
    kind_among(&UNSERVABLE, labels)
}

pub(crate) fn excluded_kind(labels: &Pairs) -> Option<&'static str> {
    kind_among(&EXCLUDED, labels)
}

fn kind_among(kinds: &[(&str, &str, &'static str)], labels: &Pairs) -> Option<&'static str> {
    let found = kinds
        .iter()
        .find(|(key, value, _)| labels.get(*key).is_some_and(|found| found == value));
    found.map(|(.., kind)| *kind)
}

/// The major, minor and patch numbers of a runtime's version, as far as they can be read.
pub fn version_numbers(version: &str) -> Vec<u32> {
    version
        .trim_start_matches('v')
        .split(|c: char| !c.is_ascii_digit())
        .take(3)
        .map_while(|n| n.parse().ok())
        .collect()
}
