//! The script that `node-setup --print` gives.

use crate::host::gate_folder;

/// A script for a node's user data, which takes this program and its helper out of the image, and runs it before kubelet starts pods.
pub fn user_data(image: Option<&str>, arguments: &[String]) -> String {
    let quote = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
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
"$programs/bookend" node-setup {arguments}
"#,
        folder = gate_folder::FOLDER
    )
}
