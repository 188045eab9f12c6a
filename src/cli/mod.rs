//! The command line: a file for each subcommand.

mod check;
mod cluster;
mod doctor;
mod explain;
#[cfg(node)]
mod helper;
#[cfg(node)]
mod log;
#[cfg(node)]
mod node;
#[cfg(node)]
mod run;
mod self_test;
#[cfg(node)]
mod setup;
mod status;
mod why;
#[cfg(node)]
mod worker;

use std::io::{BufWriter, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};

/// Gives containers their cloud identity and Vault secrets, and stops sidecars when the main containers have finished.
#[derive(Parser)]
#[command(name = "bookend", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Say which of a cluster's workloads can move from the webhooks. Exits 1 if any cannot, as it stands
    Check(check::Arguments),
    /// Say what one pod gets, what it is waiting for, and what to change
    Why(why::Arguments),
    /// Say what would happen to these manifests, and why. Exits 1 if a pod would be refused
    Explain(explain::Arguments),
    /// Show what the daemon on this node is doing, or what needs attention on all nodes
    Status(status::Arguments),
    /// Check that this node, or every node, is fit to run Bookend, and say what to fix. Changes nothing
    Doctor(Box<doctor::Arguments>),
    /// Run a few pods on each kind of node, in the namespace bookend-self-test, and say what worked
    SelfTest(self_test::Arguments),
    /// Print a shell's completions for this program
    Completions { shell: clap_complete::Shell },
    #[cfg(node)]
    #[command(flatten)]
    Node(node::Command),
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

/// Prints a result. A reader that has seen enough, as `head` does, is no error.
fn print(result: &(impl serde::Serialize + std::fmt::Display), format: Format) -> Result<()> {
    let mut output = BufWriter::with_capacity(1 << 16, std::io::stdout().lock());
    let written = match format {
        Format::Text => write!(output, "{result}"),
        Format::Json => serde_json::to_writer_pretty(&mut output, result)
            .map_err(Into::into)
            .and_then(|()| writeln!(output)),
    };
    match written.and_then(|()| output.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(work)
}

/// Under the name `kubectl-bookend`, the help speaks of `kubectl bookend`.
fn parse() -> Cli {
    let program = std::env::args_os()
        .next()
        .map(PathBuf::from)
        .unwrap_or_default();
    let mut command = Cli::command();
    if program
        .file_stem()
        .is_some_and(|name| name == "kubectl-bookend")
    {
        command = command.bin_name("kubectl bookend");
    }
    Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

/// Says whether the answer is yes.
fn run_command() -> Result<bool> {
    #[cfg(node)]
    if crate::gate::is_invoked() {
        return crate::gate::run().map(|()| true);
    }
    match parse().command {
        Command::Check(arguments) => block_on(check::run(&arguments)),
        Command::Why(arguments) => block_on(why::run(&arguments)),
        Command::Explain(arguments) => explain::run(&arguments),
        Command::Status(arguments) => block_on(status::run(arguments)),
        Command::Doctor(arguments) => block_on(doctor::run(&arguments)),
        Command::SelfTest(arguments) => block_on(self_test::run(arguments)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "bookend", &mut script);
            print(&String::from_utf8(script)?, Format::Text).map(|()| true)
        }
        #[cfg(node)]
        Command::Node(command) => command.run(),
    }
}

/// Exits 0 if all is well, 1 if the answer is no, and 2 if there is no answer.
pub fn main() -> ExitCode {
    exit_code(run_command())
}

/// For the program `bookend-helper`. It is no stable interface.
#[doc(hidden)]
pub fn helper_main() -> ExitCode {
    #[cfg(node)]
    let answer = helper::run();
    #[cfg(not(node))]
    let answer = Err(anyhow::anyhow!("the helper is only for a Linux node"));
    exit_code(answer)
}

fn exit_code(answer: Result<bool>) -> ExitCode {
    match answer {
        Ok(yes) => ExitCode::from(u8::from(!yes)),
        Err(error) => {
            eprintln!("bookend: {error:#}");
            ExitCode::from(2)
        }
    }
}
