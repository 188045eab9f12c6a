//! Runs the suites of `tests/node`, each on a fresh node.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use testkit::node::{self, Node};
use testkit::{image, in_parallel, tools};

use crate::build;

/// The suites, longest first: each one's test program, whether NRI starts out on, and how many tests run at once.
const SUITES: [(&str, &str, bool, usize); 6] = [
    ("alone", "alone", true, 1),
    ("churn", "churn", true, 1),
    ("soak", "", true, 1),
    ("shared", "shared", true, 6),
    ("shared-by-chart", "shared", false, 6),
    ("install", "install", false, 1),
];
/// The suites that run on every containerd, and not only the first. On the first, `shared-by-chart` stands for `shared`.
const ON_EVERY_LINE: [&str; 3] = ["alone", "shared", "install"];

#[derive(clap::Args, Default)]
pub struct Choice {
    /// Only these of: alone, churn, soak, shared, shared-by-chart, install
    #[arg(long, value_delimiter = ',')]
    suite: Vec<String>,
    /// Only these of: 1.7, 2, or a folder [default: $BOOKEND_CONTAINERD, or else 1.7 and 2]
    #[arg(long, value_delimiter = ',')]
    containerd: Vec<String>,
    /// Test an unoptimised build, which is quicker to make
    #[arg(long)]
    debug: bool,
    /// Only tests with one of these in their names
    filters: Vec<String>,
}

impl Choice {
    fn has(&self, suite: &str) -> bool {
        self.suite.is_empty() || self.suite.iter().any(|name| name == suite)
    }
}

/// What every node is made from.
struct Parts {
    bookend: PathBuf,
    images: PathBuf,
}

impl Parts {
    fn build(release: bool) -> Result<Self> {
        tools::node_programs()?;
        let (bookend, images) = (build::static_program("bookend", release)?, build::target().join("images"));
        image::write_all(&images, &bookend, &build::static_program("test-sidecar", true)?)?;
        Ok(Self { bookend, images })
    }

    fn node(&self, name: &str, containerd: &Path, nri: bool) -> Result<Node> {
        let folder = build::target().join("nodes").join(name);
        Node::start(node::Options { folder, containerd, images: &self.images, bookend: &self.bookend, nri })
    }
}

fn version(containerd: &Path) -> Result<String> {
    let said = testkit::run(std::process::Command::new(containerd.join("containerd")).arg("--version"))?;
    let number = said.split_whitespace().nth(2).and_then(|version| version.split(['+', '~']).next());
    Ok(number.context("containerd tells no version")?.trim_start_matches('v').into())
}

/// Starts a node and runs this same command again inside it, where it calls `work`.
pub fn on_node(name: &str, nri: bool, work: impl FnOnce() -> Result<()>) -> Result<()> {
    if Path::new(node::FOLDER).join("ready").exists() {
        return work();
    }
    let parts = Parts::build(true)?;
    let containerd = tools::containerd(&std::env::var(tools::OTHER_CONTAINERD).unwrap_or("2".into()))?;
    println!("starting a Kubernetes node with containerd {}, in namespaces of its own", version(&containerd)?);
    let node = parts.node(name, &containerd, nri)?;
    let status = node.command(&std::env::current_exe()?).args(std::env::args_os().skip(1)).status()?;
    ensure!(status.success(), "the {name} failed; the node's logs are in {}", node.folder.display());
    Ok(())
}

pub fn run(choice: &Choice) -> Result<()> {
    ensure!(choice.suite.iter().all(|name| SUITES.iter().any(|suite| suite.0 == name)), "no such suite; see --help");
    let parts = Parts::build(!choice.debug)?;
    tools::python()?;
    let installed = choice.has("install").then(build::installs).transpose()?;
    let tests = build::programs("test -p node-tests --no-run", "")?;
    let lines = match std::env::var(tools::OTHER_CONTAINERD) {
        _ if !choice.containerd.is_empty() => choice.containerd.clone(),
        Ok(folder) => vec![folder],
        Err(_) => vec!["2".into(), "1.7".into()],
    };
    let lines = lines.iter().map(|line| tools::containerd(line)).collect::<Result<Vec<_>>>()?;
    let runs = SUITES.iter().filter(|suite| choice.has(suite.0)).flat_map(|suite| {
        let on = match suite.0 {
            "shared" if choice.has("shared-by-chart") => 1..lines.len(),
            name if ON_EVERY_LINE.contains(&name) => 0..lines.len(),
            _ => 0..1,
        };
        lines[on].iter().map(move |line| (suite, line))
    });
    // Nodes are sealed off from each other, and much of a suite's time is spent waiting.
    let results = in_parallel(3, runs, |(&(suite, program, nri, threads), containerd)| {
        let (name, began) = (format!("{suite}-{}", version(containerd)?), Instant::now());
        println!("{name}: starting");
        let node = parts.node(&name, containerd, nri)?;
        let mut command = match tests.iter().find(|(name, _)| name == program) {
            Some((_, path)) => {
                let mut tests = node.command(path);
                tests.arg(format!("--test-threads={threads}")).args(&choice.filters).env("BOOKEND_SUITE", suite);
                tests.envs(installed.iter().map(|folder| ("BOOKEND_INSTALLED", folder)));
                tests
            }
            None => {
                let mut soak = node.command(&std::env::current_exe()?);
                soak.args(["soak", "--jobs", "60"]);
                soak
            }
        };
        let log = node.folder.join("tests.log");
        let output = File::create(&log)?;
        let passed = command.stdout(output.try_clone()?).stderr(output).status()?.success();
        println!(
            "\n{name}: {} after {:.0?}\n{}",
            if passed { "passed" } else { "FAILED" },
            began.elapsed(),
            fs::read_to_string(log)?
        );
        ensure!(passed, "{name} failed; its logs are in {}", node.folder.display());
        node.end()
    });
    let failures: Vec<_> = results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
