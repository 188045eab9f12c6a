//! `bookend explain`.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::Format;
use crate::model::config;
use crate::tools::explain::explain;
use crate::tools::explain::manifests::{Manifests, STRAY_FILE, ensure_within_limit};
use crate::tools::explain::verdict::Verdict;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Manifests in YAML or JSON: files, folders of them, or - for standard input
    #[arg(short, long = "filename", value_name = "FILE", required = true, num_args = 1..)]
    files: Vec<PathBuf>,
    /// Also read the folders inside a folder
    #[arg(short = 'R', long)]
    recursive: bool,
    /// Do not fail over objects of these kinds, though their pods cannot be checked
    #[arg(long, value_name = "KIND,...", value_delimiter = ',')]
    skip_kind: Vec<String>,
    /// Also exit with 1 if a workload does not work, and with 2 if that cannot be known
    #[arg(long)]
    strict: bool,
    /// The daemon's configuration file. Without one, the defaults hold and every provider is taken to be on
    #[arg(long, env = "BOOKEND_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The namespace of objects that name none
    #[arg(short, long, default_value = "default")]
    namespace: String,
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

pub(super) fn run(arguments: &Arguments) -> Result<bool> {
    let config = arguments
        .config
        .as_deref()
        .map(|path| config::load(Some(path)))
        .transpose()?;
    let mut inputs = Inputs::default();
    for path in &arguments.files {
        inputs.add(path, arguments.recursive)?;
    }
    let mut manifests = Manifests::default();
    for path in &inputs.files {
        let (name, bytes) = read(path)?;
        match arguments.files.contains(path) {
            true => manifests.read(&name, &bytes, &arguments.namespace)?,
            false => manifests.read_or_note(&name, &bytes, &arguments.namespace),
        }
        ensure_within_limit(
            manifests
                .workloads
                .iter()
                .filter(|workload| workload.kind == "Pod")
                .count(),
        )?;
    }
    let skipped = manifests
        .unchecked
        .extract_if(.., |object| arguments.skip_kind.contains(&object.kind));
    manifests.others.extend(skipped.map(|object| object.kind));
    // In CI, an empty input is a step before this one that failed.
    let objects = manifests.workloads.len()
        + manifests.accounts.len()
        + manifests.others.len()
        + manifests.unchecked.len();
    ensure!(
        objects > 0,
        "the input holds no Kubernetes objects{}",
        inputs
            .notes
            .iter()
            .map(|note| format!("; {note}"))
            .collect::<String>()
    );

    let mut report = explain(&manifests, config.as_ref());
    report.notes.extend(inputs.notes);
    super::print(&report, arguments.output)?;
    if let Some(file) = report
        .unchecked
        .iter()
        .find(|object| object.kind == STRAY_FILE)
    {
        bail!("cannot read {}: {}", file.source, file.why);
    }
    let is_broken = arguments.strict && report.count(Verdict::Broken) > 0;
    if report.refuses() || report.has_to_keep_a_webhook() || is_broken {
        return Ok(false);
    }
    let unchecked = report.count_unchecked();
    ensure!(
        unchecked == 0,
        "{unchecked} of the objects could not be checked; add what is missing, or see --skip-kind"
    );
    let unknown = report.count(Verdict::Unknown);
    ensure!(
        !arguments.strict || unknown == 0,
        "{unknown} of the verdicts cannot be known from here"
    );
    Ok(true)
}

/// The file's name for messages, and its content.
fn read(path: &Path) -> Result<(String, Vec<u8>)> {
    if path == Path::new("-") {
        let mut bytes = Vec::new();
        std::io::stdin()
            .read_to_end(&mut bytes)
            .context("cannot read standard input")?;
        return Ok(("standard input".into(), bytes));
    }
    let name = path.display().to_string();
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {name}"))?;
    Ok((name, bytes))
}

#[derive(Default)]
struct Inputs {
    files: Vec<PathBuf>,
    /// What was left out, and why.
    notes: Vec<String>,
}

impl Inputs {
    /// Like kubectl, this looks one level into a folder, unless it `is_recursive`.
    fn add(&mut self, path: &Path, is_recursive: bool) -> Result<()> {
        if !path.is_dir() {
            self.files.push(path.to_owned());
            return Ok(());
        }
        let entries = path
            .read_dir()
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut entries: Vec<PathBuf> =
            entries.with_context(|| format!("cannot read {}", path.display()))?;
        entries.sort();
        for entry in entries {
            let name = entry.display();
            match entry.is_dir() {
                true if entry.is_symlink() => self.notes.push(format!("{name} is a link to a folder, and was not read")),
                true if is_recursive => self.add(&entry, true)?,
                true => self.notes.push(format!("the folder {name} was not read; -R reads it")),
                false if entry.file_stem().is_some_and(|stem| stem == "kustomization") => self.notes.push(format!(
                    "{name} was not applied; to check its result, use `kubectl kustomize` and -f -"
                )),
                false if is_manifest(&entry) => self.files.push(entry),
                false => {}
            }
        }
        Ok(())
    }
}

fn is_manifest(file: &Path) -> bool {
    let ending = file.extension().unwrap_or_default();
    ["yaml", "yml", "json"]
        .iter()
        .any(|known| ending.eq_ignore_ascii_case(known))
}
