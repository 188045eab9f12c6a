//! The project's commands. Each installs what it needs.

mod arm64;
mod bench;
mod build;
mod checks;
mod demo;
mod neighbours;
mod phases;
mod release;
mod simulate;
mod soak;
mod suites;
mod vm;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Run every check, and the tests on an unoptimised build
    Test,
    /// Run only the tests on the node
    NodeTest(suites::Choice),
    /// Test the chart in a QEMU guest with systemd and a security module, and the tracer on arm64
    VmTest(vm::Arguments),
    /// Test beside the real webhooks and Argo, from the folder in $BOOKEND_PEERS
    PeerTest(suites::Selection),
    /// Show Bookend at work on a real node
    Demo,
    /// Run the daemon against a model of kubelet and containerd, among faults
    Simulate(simulate::Arguments),
    /// Drive Jobs through a node while things crash
    Soak(soak::Arguments),
    /// Measure Bookend against its rivals
    Bench(bench::Arguments),
    /// Write Bookend's image as an OCI archive
    Image {
        #[arg(long, default_value = concat!("bookend:", env!("CARGO_PKG_VERSION")))]
        name: String,
        #[arg(long, default_value = "target/bookend-image.tar")]
        output: PathBuf,
    },
    /// Build all that a release has, into target/dist
    Release(release::Arguments),
    /// Render daemonset/manifests from the chart
    Manifests,
    #[command(hide = true)]
    NodeWarden { folder: PathBuf },
    #[command(hide = true)]
    NodeInit { folder: PathBuf },
}

fn main() -> std::process::ExitCode {
    let result = run(Task::parse());
    result
        .as_ref()
        .inspect_err(|error| eprintln!("xtask: {error:#}"))
        .map_or(1, |()| 0)
        .into()
}

fn test() -> Result<()> {
    let result = phases::timed("all", || {
        let tests = checks::all()?;
        suites::run_for_ci(tests)
    });
    phases::print();
    result
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Test => test(),
        Task::NodeTest(choice) => suites::run(&choice),
        Task::VmTest(arguments) => vm::run(&arguments),
        Task::PeerTest(selection) => suites::run_peers(&selection),
        Task::Demo => suites::on_node("demo", false, demo::run),
        Task::Simulate(arguments) => simulate::run(&arguments),
        Task::Soak(arguments) => suites::on_node("soak", true, || soak::run(&arguments)),
        Task::Bench(arguments) => suites::on_node("bench", true, || bench::run(&arguments)),
        Task::Image { name, output } => build::image(&name, &output),
        Task::Release(arguments) => release::run(&arguments),
        Task::Manifests => checks::manifests(true),
        Task::NodeWarden { folder } => testkit::node::warden(&folder),
        Task::NodeInit { folder } => testkit::node::init::run(&folder),
    }
}
