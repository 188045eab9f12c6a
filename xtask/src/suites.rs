//! Runs the suites of `tests/node`, each on a fresh node.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use testkit::node::{self, Node};
use testkit::{image, in_parallel, peers, tools, vault};

use crate::build;
use crate::phases::timed;

/// What a suite runs.
#[derive(Clone, Copy)]
enum Work {
    /// A program in `tests/node/tests`, with its arguments.
    Tests(&'static str, &'static str),
    Soak,
}

/// When a suite runs.
#[derive(Eq, PartialEq)]
enum Occasion {
    Always,
    OutsideCi,
    /// It measures time, so it runs outside CI, with no other suite beside it.
    OnIdleMachine,
}

struct Suite {
    name: &'static str,
    work: Work,
    starts_with_nri: bool,
    /// Otherwise it runs only on the first containerd.
    on_every_containerd: bool,
    occasion: Occasion,
    /// CI repeats only these tests on the other containerds, since they depend most on its version. Empty means all.
    repeated_in_ci: &'static [&'static str],
}

impl Suite {
    const fn new(name: &'static str, work: Work) -> Self {
        Self {
            name,
            work,
            starts_with_nri: true,
            on_every_containerd: false,
            occasion: Occasion::Always,
            repeated_in_ci: &[],
        }
    }
}

/// The long ones come first, mixed so that some wait while others compute. On the first containerd,
/// `shared-by-chart` stands for `shared`.
const SUITES: [Suite; 9] = [
    Suite::new("services", Work::Tests("services", "--test-threads=1")),
    Suite {
        starts_with_nri: false,
        ..Suite::new("shared-by-chart", Work::Tests("shared", "--test-threads=4"))
    },
    Suite {
        on_every_containerd: true,
        repeated_in_ci: &["gate::", "large::", "both_plugins_come_back"],
        ..Suite::new("alone", Work::Tests("alone", "--test-threads=1"))
    },
    Suite {
        occasion: Occasion::OutsideCi,
        ..Suite::new("churn", Work::Tests("churn", "--test-threads=1"))
    },
    Suite {
        on_every_containerd: true,
        repeated_in_ci: &["identity::"],
        ..Suite::new(
            "shared",
            Work::Tests("shared", "--test-threads=6 --skip by_chart"),
        )
    },
    Suite {
        occasion: Occasion::OutsideCi,
        ..Suite::new("soak", Work::Soak)
    },
    Suite {
        starts_with_nri: false,
        on_every_containerd: true,
        ..Suite::new("install", Work::Tests("install", "--test-threads=1"))
    },
    Suite {
        starts_with_nri: false,
        occasion: Occasion::OutsideCi,
        ..Suite::new("manual", Work::Tests("manual", "--nocapture"))
    },
    Suite {
        on_every_containerd: true,
        occasion: Occasion::OnIdleMachine,
        ..Suite::new(
            "gate-gap",
            Work::Tests("alone", "--ignored --test-threads=1"),
        )
    },
];

#[derive(clap::Args)]
pub struct Choice {
    /// Only these of: alone, services, churn, soak, shared, shared-by-chart, install, manual, gate-gap
    #[arg(long, value_delimiter = ',')]
    suite: Vec<String>,
    /// Only these of: 1.7, 2, or a folder [default: $BOOKEND_CONTAINERD, or else 1.7 and 2]
    #[arg(long, value_delimiter = ',')]
    containerd: Vec<String>,
    #[command(flatten)]
    selection: Selection,
    #[arg(skip)]
    is_for_ci: bool,
}

#[derive(Clone, clap::Args)]
pub struct Selection {
    /// Test an unoptimised build, which is quicker to make
    #[arg(long)]
    debug: bool,
    /// Only tests with one of these in their names
    filters: Vec<String>,
}

impl Selection {
    /// A filter that names a module rules out the others, whose programs then need not be built.
    fn may_run(&self, module: &str) -> bool {
        let may_match = |filter: &String| !filter.contains("::") || filter.starts_with(module);
        self.filters.is_empty() || self.filters.iter().any(may_match)
    }

    /// The same, with these filters if it has none.
    pub fn or_filters(&self, filters: &[&str]) -> Self {
        let mut selection = self.clone();
        if selection.filters.is_empty() {
            selection.filters = filters.iter().map(|filter| filter.to_string()).collect();
        }
        selection
    }
}

impl Choice {
    /// What fits in CI's half hour on two cores. The optimised build alone would take a fifth of that.
    pub fn for_ci() -> Self {
        let suites = SUITES
            .iter()
            .filter(|suite| suite.occasion == Occasion::Always);
        Self {
            suite: suites.map(|suite| suite.name.into()).collect(),
            containerd: Vec::new(),
            selection: Selection {
                debug: true,
                filters: Vec::new(),
            },
            is_for_ci: true,
        }
    }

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
        // Nodes start side by side, so what they need is installed before.
        tools::node_programs()?;
        tools::old_runc()?;
        tools::prometheus()?;
        let bookend = build::static_bookend(release)?;
        let images = build::target().join("images");
        // An earlier command may have added its own.
        let _ = fs::remove_dir_all(&images);
        image::write_all(
            &images,
            &bookend,
            &build::static_program("test-sidecar", "test-sidecar", true)?,
        )?;
        if release {
            build::check_image_size(&images.join("bookend.tar"))?;
        }
        Ok(Self { bookend, images })
    }

    fn node(&self, name: &str, containerd: &Path, nri: bool) -> Result<Node> {
        let folder = build::target().join("nodes").join(name);
        Node::start(node::Options {
            folder,
            containerd,
            images: &self.images,
            bookend: &self.bookend,
            nri,
        })
    }
}

fn usual_containerd() -> Result<PathBuf> {
    tools::containerd(&std::env::var(tools::OTHER_CONTAINERD).unwrap_or("2".into()))
}

fn version(containerd: &Path) -> Result<String> {
    let said = testkit::run(Command::new(containerd.join("containerd")).arg("--version"))?;
    let number = said
        .split_whitespace()
        .nth(2)
        .and_then(|version| version.split(['+', '~']).next());
    Ok(number
        .context("containerd tells no version")?
        .trim_start_matches('v')
        .into())
}

/// Starts a node and runs this same command again inside it, where it calls `work`.
pub fn on_node(name: &str, nri: bool, work: impl FnOnce() -> Result<()>) -> Result<()> {
    if Path::new(node::FOLDER).join("ready").exists() {
        return work();
    }
    let parts = Parts::build(true)?;
    let peers = std::env::var_os(peers::VARIABLE).map(|_| peers::folder());
    let peers = peers.transpose()?;
    if peers.is_some() {
        peers::write_images(&parts.images)?;
    }
    let containerd = usual_containerd()?;
    println!(
        "starting a Kubernetes node with containerd {}, in namespaces of its own",
        version(&containerd)?
    );
    let node = parts.node(name, &containerd, nri)?;
    let status = node
        .command(&std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .envs(peers.map(|folder| (peers::VARIABLE, folder)))
        .status()?;
    ensure!(
        status.success(),
        "the {name} failed; the node's logs are in {}",
        node.folder.display()
    );
    node.end()
}

/// All that a suite needs but its node.
pub struct Runner<'a> {
    parts: Parts,
    /// The test programs, by name.
    tests: Vec<(String, PathBuf)>,
    /// What the tests are told, such as where other builds are.
    pub variables: Vec<(&'static str, OsString)>,
    filters: &'a [String],
}

impl<'a> Runner<'a> {
    pub fn build(selection: &'a Selection) -> Result<Self> {
        Ok(Self {
            parts: Parts::build(!selection.debug)?,
            tests: build::programs(&format!("test {} --no-run", build::TEST_PACKAGES), "")?,
            variables: Vec::new(),
            filters: &selection.filters,
        })
    }

    /// The folder of the archives that each node loads.
    pub fn images(&self) -> &Path {
        &self.parts.images
    }

    /// Runs one test program by itself, on a node that has the usual containerd.
    pub fn run_program(&self, name: &'static str, program: &'static str) -> Result<()> {
        let suite = Suite::new(name, Work::Tests(program, "--test-threads=1 --nocapture"));
        self.run(&suite, &usual_containerd()?, &[])
    }

    fn command(&self, suite: &Suite, node: &Node, only: &[&str]) -> Result<Command> {
        let Work::Tests(program, arguments) = suite.work else {
            let mut soak = node.command(&std::env::current_exe()?);
            soak.args(["soak", "--jobs", "48"]);
            return Ok(soak);
        };
        let (_, path) = self
            .tests
            .iter()
            .find(|(name, _)| name == program)
            .context("no such test program")?;
        let mut tests = node.command(path);
        tests.args(arguments.split(' ')).args(self.filters);
        tests.args(only);
        tests
            .env("BOOKEND_SUITE", suite.name)
            .envs(self.variables.iter().cloned());
        Ok(tests)
    }

    fn run(&self, suite: &Suite, containerd: &Path, only: &[&str]) -> Result<()> {
        let name = format!("{}-{}", suite.name, version(containerd)?);
        timed(&name, || {
            self.run_on_new_node(&name, suite, containerd, only)
        })
    }

    fn run_on_new_node(
        &self,
        name: &str,
        suite: &Suite,
        containerd: &Path,
        only: &[&str],
    ) -> Result<()> {
        let began = Instant::now();
        let node = self.parts.node(name, containerd, suite.starts_with_nri)?;
        let log = node.folder.join("tests.log");
        let output = File::create(&log)?;
        let passed = self
            .command(suite, &node, only)?
            .stdout(output.try_clone()?)
            .stderr(output)
            .status()?
            .success();
        let outcome = if passed { "passed" } else { "FAILED" };
        let log = fs::read_to_string(log)?;
        println!("\n{name}: {outcome} after {:.0?}\n{log}", began.elapsed());
        // The other suites' output follows, so the cause is told again at the very end.
        let (_, cause) = log.split_once("\nfailures:\n").unwrap_or(("", &log));
        ensure!(
            passed,
            "{name} failed; its logs are in {}\n{cause}",
            node.folder.display()
        );
        node.end()
    }
}

pub fn run(choice: &Choice) -> Result<()> {
    let is_known = |name: &String| SUITES.iter().any(|suite| suite.name == name);
    ensure!(
        choice.suite.iter().all(is_known),
        "no such suite; see --help"
    );
    let mut runner = timed("the program and the node tests' build", || {
        Runner::build(&choice.selection)
    })?;
    tools::python()?;
    if choice.has("install") {
        let folder = timed("cargo install", build::installs)?;
        runner.variables.push(("BOOKEND_INSTALLED", folder.into()));
    }
    let may_run = |module| choice.selection.may_run(module);
    if choice.has("services") && (may_run("other_builds::") || may_run("worker::")) {
        let folder = timed("the released build and the example's", build::other_builds)?;
        runner
            .variables
            .push(("BOOKEND_OTHER_BUILDS", folder.into()));
    }
    let names = match std::env::var(tools::OTHER_CONTAINERD) {
        _ if !choice.containerd.is_empty() => choice.containerd.clone(),
        Ok(folder) => vec![folder],
        Err(_) => vec!["2".into(), "1.7".into()],
    };
    let containerds = names
        .iter()
        .map(|name| tools::containerd(name))
        .collect::<Result<Vec<_>>>()?;
    let runs = SUITES
        .iter()
        .filter(|suite| choice.has(suite.name))
        .flat_map(|suite| {
            let chosen = match suite.name {
                "shared" if choice.has("shared-by-chart") => &containerds[1..],
                _ if suite.on_every_containerd => &containerds[..],
                _ => &containerds[..1],
            };
            chosen.iter().map(move |containerd| (suite, containerd))
        });
    let (timed, others): (Vec<_>, Vec<_>) =
        runs.partition(|(suite, _)| suite.occasion == Occasion::OnIdleMachine);
    // Nodes are sealed off from each other, and much of a suite's time is spent waiting.
    let mut results = in_parallel(3, others, |(suite, containerd)| {
        let is_repeat = choice.is_for_ci && *containerd != containerds[0];
        runner.run(
            suite,
            containerd,
            if is_repeat { suite.repeated_in_ci } else { &[] },
        )
    });
    results.extend(
        timed
            .into_iter()
            .map(|(suite, containerd)| runner.run(suite, containerd, &[])),
    );
    let failures: Vec<_> = results
        .into_iter()
        .filter_map(Result::err)
        .map(|error| format!("{error:#}"))
        .collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

pub fn run_peers(selection: &Selection) -> Result<()> {
    let folder = peers::folder()?;
    let mut runner = Runner::build(selection)?;
    peers::write_images(runner.images())?;
    runner
        .variables
        .push((peers::VARIABLE, folder.clone().into()));
    let beside_peers = runner.run_program("peers", "peers");

    runner
        .variables
        .push((vault::OTHER_SERVER, folder.join("bao").into()));
    let on_vault = ["vault::", "agent::", "templates::", "variables::"].map(String::from);
    if runner.filters.is_empty() {
        runner.filters = &on_vault;
    }
    let suite = Suite::new(
        "openbao",
        Work::Tests("shared", "--test-threads=6 --skip by_chart"),
    );
    beside_peers.and(runner.run(&suite, &usual_containerd()?, &[]))
}
