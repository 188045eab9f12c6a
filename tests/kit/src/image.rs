//! Writes OCI image archives, with no container engine.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::{command, run};

/// Busybox, with tini and the test sidecar.
pub const BUSYBOX: &str = "bookend.test/busybox:1";
/// The test sidecar and no shell.
pub const SIDECAR: &str = "bookend.test/sidecar:1";
/// The same, with `STOPSIGNAL SIGINT`.
pub const SIDECAR_SIGINT: &str = "bookend.test/sidecar:sigint";
pub const BOOKEND: &str = "bookend.test/bookend:dev";

pub enum Entry {
    Program(Vec<u8>),
    Link(&'static str),
    Folder(u32),
}

/// A copy of the program at `path`, which the image has at `at`.
pub fn program(at: &str, path: impl AsRef<Path>) -> Result<(String, Entry)> {
    Ok((at.to_owned(), Entry::Program(fs::read(path)?)))
}

fn append(archive: &mut tar::Builder<Vec<u8>>, path: &str, entry: &Entry) -> Result<()> {
    let (kind, mode, content) = match entry {
        Entry::Program(content) => (tar::EntryType::Regular, 0o755, content.as_slice()),
        Entry::Link(_) => (tar::EntryType::Symlink, 0o777, &[][..]),
        Entry::Folder(mode) => (tar::EntryType::Directory, *mode, &[][..]),
    };
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(content.len() as u64);
    header.set_uid(0);
    header.set_gid(0);
    if let Entry::Link(target) = entry {
        header.set_link_name(target)?;
    }
    Ok(archive.append_data(&mut header, path, content)?)
}

fn sha256(bytes: &[u8]) -> String {
    aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes)
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

/// Only test images are large, and for them time matters more than size.
fn compression(bytes: usize) -> flate2::Compression {
    if bytes > 32 << 20 {
        flate2::Compression::none()
    } else {
        flate2::Compression::default()
    }
}

/// Writes an image of one layer for this machine's architecture. The same input gives the same bytes.
pub fn write(path: &Path, name: &str, entries: &[(String, Entry)], config: &Value) -> Result<()> {
    let mut layer = tar::Builder::new(Vec::new());
    entries
        .iter()
        .try_for_each(|(path, entry)| append(&mut layer, path, entry))?;
    let layer = layer.into_inner()?;
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), compression(layer.len()));
    packed.write_all(&layer)?;

    let mut archive = tar::Builder::new(Vec::new());
    let mut blob = |kind: &str, content: Vec<u8>| {
        let digest = sha256(&content);
        let size = content.len();
        append(
            &mut archive,
            &format!("blobs/sha256/{digest}"),
            &Entry::Program(content),
        )?;
        anyhow::Ok(
            json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{digest}"), "size": size}),
        )
    };
    let architecture = if cfg!(target_arch = "aarch64") {
        "arm64"
    } else {
        "amd64"
    };
    let root = json!({"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]});
    let config =
        json!({"architecture": architecture, "os": "linux", "config": config, "rootfs": root});
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": blob("config.v1+json", config.to_string().into())?,
        "layers": [blob("layer.v1.tar+gzip", packed.finish()?)?],
    });
    let mut manifest = blob("manifest.v1+json", manifest.to_string().into())?;
    manifest["annotations"] = json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name.rsplit(':').next()});
    for (file, content) in [
        (
            "index.json",
            json!({"schemaVersion": 2, "manifests": [manifest]}),
        ),
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
    ] {
        append(
            &mut archive,
            file,
            &Entry::Program(content.to_string().into()),
        )?;
    }
    Ok(fs::write(path, archive.into_inner()?)?)
}

/// Bookend's own image: the program, the helper that is beside it, and nothing else. Keep it in step with
/// `daemonset/Dockerfile`.
pub fn write_bookend(path: &Path, name: &str, bookend: &Path) -> Result<()> {
    let config = json!({"Entrypoint": ["/bookend"], "Env": ["PATH=/"]});
    let mut entries = Vec::new();
    for name in ["bookend", "bookend-helper"] {
        entries.push(program(name, bookend.with_file_name(name))?);
    }
    write(path, name, &entries, &config)
}

/// Writes every image that a test node loads into `folder`.
pub fn write_all(folder: &Path, bookend: &Path, sidecar: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    write_bookend(&folder.join("bookend.tar"), BOOKEND, bookend)?;
    let mut entries = vec![program("sidecar", sidecar)?];
    write(
        &folder.join("sidecar.tar"),
        SIDECAR,
        &entries,
        &json!({"Entrypoint": ["/sidecar"]}),
    )?;
    write(
        &folder.join("sigint.tar"),
        SIDECAR_SIGINT,
        &entries,
        &json!({"Entrypoint": ["/sidecar"], "StopSignal": "SIGINT"}),
    )?;
    entries.extend(busybox()?);
    write(
        &folder.join("busybox.tar"),
        BUSYBOX,
        &entries,
        &json!({"Cmd": ["sleep", "2147483647"], "Env": ["PATH=/bin"]}),
    )
}

/// A shell, the usual commands and tini.
pub fn busybox() -> Result<Vec<(String, Entry)>> {
    let mut entries = Vec::new();
    entries.extend(
        [("bin", 0o755), ("etc", 0o755), ("tmp", 0o1777)]
            .map(|(name, mode)| (name.into(), Entry::Folder(mode))),
    );
    entries.push(program("bin/busybox", "/bin/busybox")?);
    entries.push(program("bin/tini", "/usr/bin/tini-static")?);
    let applets = run(&mut command("/bin/busybox --list", &[]))?;
    entries.extend(
        applets
            .lines()
            .filter(|name| *name != "busybox")
            .map(|name| (format!("bin/{name}"), Entry::Link("busybox"))),
    );
    Ok(entries)
}
