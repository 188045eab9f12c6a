//! Runs the suites of `tests/node`, each on a fresh node.

mod table;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use testkit::node::{self, Node};
use testkit::{csi, image, in_parallel, peers, tools, vault};

use self::table::{LateBuild, Occasion, SUITES, Suite, Work};
use crate::build::{self, Programs};
use crate::phases::timed;

/// Nodes are sealed off from each other, and much of a suite's time is spent waiting.
const SUITES_AT_ONCE: usize = 4;

#[derive(clap::Args)]
pub struct Choice {
    /// Only these of: advice, alone, faults, services, other-builds, keep-alive, churn, soak, shared, shared-by-chart, install, manual, gate-gap, fleet, joins, alerts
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
    /// What fits in CI's time on two cores. The optimised build alone would take a third of that.
    fn for_ci() -> Self {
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
    let peers = std::env::var_os(peers::VARIABLE).map(|_| peers::folder_with_webhooks());
    let peers = peers.transpose()?;
    if peers.is_some() {
        peers::write_agent_image(&parts.images)?;
    }
    let containerd = usual_containerd()?;
    println!(
        "starting a Kubernetes node with containerd {}, in namespaces of its own",
        version(&containerd)?
    );
    let node = parts.node(name, &containerd, nri)?;
    let csi = std::env::var_os(csi::VARIABLE)
        .map(std::path::absolute)
        .transpose()?;
    let status = node
        .command(&std::env::current_exe()?)
        .envs(csi.map(|folder| (csi::VARIABLE, folder)))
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
    tests: Programs,
    /// Their folders, by their variables. The lock also keeps one build from replacing the program of another.
    late_builds: Mutex<BTreeMap<&'static str, PathBuf>>,
    /// What the tests are told, such as where other builds are.
    pub variables: Vec<(&'static str, OsString)>,
    filters: &'a [String],
}

impl<'a> Runner<'a> {
    pub fn build(selection: &'a Selection) -> Result<Self> {
        let tests = build::programs(&format!("test {} --no-run", build::TEST_PACKAGES), "")?;
        Self::with_tests(selection, tests)
    }

    fn with_tests(selection: &'a Selection, tests: Programs) -> Result<Self> {
        Ok(Self {
            parts: timed("the program's build", || Parts::build(!selection.debug))?,
            tests,
            late_builds: Mutex::default(),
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
            soak.args(["soak", "--jobs", "32", "--no-neighbours"]);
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

    /// Gives the variable that names its folder.
    fn make(&self, build: LateBuild) -> Result<(&'static str, PathBuf)> {
        let mut made = self.late_builds.lock().unwrap();
        if !made.contains_key(build.variable) {
            made.insert(build.variable, timed(build.name, build.make)?);
        }
        Ok((build.variable, made[build.variable].clone()))
    }

    fn run(&self, suite: &Suite, containerd: &Path, only: &[&str]) -> Result<()> {
        let version = version(containerd)?;
        let name = format!("{}-{version}", suite.name);
        let line = version.split('.').take(2).map(str::parse);
        if line.collect::<Result<Vec<u32>, _>>()?[..] < suite.oldest_containerd[..] {
            let [major, minor] = suite.oldest_containerd;
            println!("\n{name}: NOT RUN, since it needs containerd {major}.{minor} or later");
            return Ok(());
        }
        let late_builds = suite.needs.iter().map(|build| self.make(*build));
        let late_builds = late_builds.collect::<Result<_>>()?;
        timed(&name, || {
            self.run_on_new_node(&name, suite, containerd, only, late_builds)
        })
    }

    fn run_on_new_node(
        &self,
        name: &str,
        suite: &Suite,
        containerd: &Path,
        only: &[&str],
        late_builds: Vec<(&str, PathBuf)>,
    ) -> Result<()> {
        let began = Instant::now();
        let node = self.parts.node(name, containerd, suite.starts_with_nri)?;
        let log = node.folder.join("tests.log");
        let output = File::create(&log)?;
        let passed = self
            .command(suite, &node, only)?
            .envs(late_builds)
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
    run_suites(choice, &Runner::build(&choice.selection)?)
}

pub fn run_for_ci(tests: Programs) -> Result<()> {
    let choice = Choice::for_ci();
    run_suites(&choice, &Runner::with_tests(&choice.selection, tests)?)
}

fn run_suites(choice: &Choice, runner: &Runner<'_>) -> Result<()> {
    tools::python()?;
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
    let mut results = in_parallel(SUITES_AT_ONCE, others, |(suite, containerd)| {
        let is_repeat = choice.is_for_ci && *containerd != containerds[0];
        match (is_repeat, suite.repeated_in_ci) {
            (false, _) => runner.run(suite, containerd, &[]),
            (true, Some(only)) => runner.run(suite, containerd, only),
            (true, None) => Ok(()),
        }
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
    let with_controller = runner.run_program("readiness", "readiness");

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
    let on_openbao = runner.run(&suite, &usual_containerd()?, &[]);
    beside_peers.and(with_controller).and(on_openbao)
}
