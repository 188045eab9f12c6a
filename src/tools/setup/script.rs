//! The script that `node-setup --print` gives.

use anyhow::Result;

use crate::admission::policy::Policy;
use crate::host::gate_folder::{self, GateFolder};
use crate::model::config::Config;

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// A script for a node's user data, which takes this program and its helper out of the image, and runs it before kubelet starts pods.
pub fn user_data(image: Option<&str>, arguments: &[String]) -> String {
    script(image, arguments, "")
}

/// The same, where the gate goes by this configuration until the node's daemon leaves a policy of its own.
pub(crate) fn user_data_with_policy(
    image: Option<&str>,
    arguments: &[String],
    config: &Config,
) -> Result<String> {
    let folder = GateFolder::on_node();
    let policy = quote(&serde_json::to_string(&Policy::of(config))?);
    let file = folder.policy_file();
    let file = file.display();
    let leave_policy = format!("test -e {file} || (umask 077 && printf %s {policy} >{file})\n");
    let script = script(image, arguments, &leave_policy);
    let mark = folder.user_datas_mark();
    Ok(format!("{script}touch {}\n", mark.display()))
}

fn script(image: Option<&str>, arguments: &[String], before_setup: &str) -> String {
    let image = image.map_or(
        "${BOOKEND_IMAGE:?set it to the full name of the Bookend image}".into(),
        quote,
    );
    let arguments = arguments
        .iter()
        .map(|argument| quote(argument))
        .collect::<Vec<_>>()
        .join(" ");
    format!(
        r#"#!/bin/sh
# Sets this node up for Bookend. Run it after containerd's configuration is in place.
set -eu
image={image}
ctr version >/dev/null 2>&1 || systemctl start containerd
ctr -n k8s.io images list -q | grep -qxF "$image" || ctr -n k8s.io images pull "$image"
work=$(mktemp -d /run/bookend-setup.XXXXXX)
mkdir -p "$work/image" {folder}
programs=$(mktemp -d {folder}/setup.XXXXXX)
trap 'rm -r "$programs"' EXIT
ctr -n k8s.io images mount "$image" "$work/image" >/dev/null
cp "$work"/image/bookend* "$programs"
ctr -n k8s.io images unmount --rm "$work/image" >/dev/null
rmdir "$work/image" "$work"
{before_setup}"$programs/bookend" node-setup {arguments}
"#,
        folder = gate_folder::FOLDER
    )
}
