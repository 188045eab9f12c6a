//! `cargo xtask bench`, from inside the node: Bookend and its rivals, side by side. `docs/performance.md` has the method.

mod authorities;
mod footprint;
mod holds;
mod jobs;
mod keep_alive;
mod laptop;
mod memory;
mod neighbours;
mod processor;
mod rounds;
mod secrets;
mod stack;
mod starts;
mod statistics;
mod variables;

use anyhow::Result;
use clap::ValueEnum;
use serde_json::json;
use testkit::api::Namespace;
use testkit::daemon::{Daemon, Gate};
use testkit::pod::{CLIENT_ID, ROLE};
use testkit::{cloud, must, peers, vault};

#[derive(clap::Args)]
pub struct Arguments {
    /// For each side of each comparison
    #[arg(long, default_value_t = 30)]
    samples: usize,
    /// Only these [default: all, but those beside the real webhooks only with $BOOKEND_PEERS]
    #[arg(long, value_delimiter = ',')]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    StackJobs,
    StackBursts,
    StackMemory,
    SlowVault,
    Jobs,
    KeepAlive,
    Holds,
    Starts,
    Variables,
    CloudSecrets,
    Bursts,
    Neighbours,
    Memory,
    Footprint,
    Authorities,
    Laptop,
}

impl Part {
    fn needs_peers(self) -> bool {
        matches!(
            self,
            Self::StackJobs | Self::StackBursts | Self::StackMemory | Self::SlowVault
        )
    }
}

impl Arguments {
    fn parts(&self) -> Result<Vec<Part>> {
        if self.parts.iter().any(|part| part.needs_peers()) {
            peers::folder_with_webhooks()?;
        }
        if !self.parts.is_empty() {
            return Ok(self.parts.clone());
        }
        let mut all = Part::value_variants().to_vec();
        if let Err(why) = peers::folder_with_webhooks() {
            println!("leaving out the parts beside the real webhooks: {why}");
            all.retain(|part| !part.needs_peers());
        }
        Ok(all)
    }
}

fn now() -> f64 {
    std::time::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs_f64()
}

/// An RFC 3339 time, in the terms of `now`.
fn seconds(stamp: &str) -> Result<f64> {
    Ok(must(&format!("date -d {stamp} +%s.%N")).trim().parse()?)
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let team = Namespace::new("bench");
    team.account("app", &[(CLIENT_ID, "bench"), ROLE]);
    cloud::federate("bench", "bench", "app");
    vault::start();
    let gate = Gate::install();
    print!("{}", must("containerd --version"));
    let samples = arguments.samples;
    for part in arguments.parts()? {
        println!("\n# {part:?}");
        let daemon = Daemon::start(json!({}));
        match part {
            Part::StackJobs => stack::jobs(&team, samples)?,
            Part::StackBursts => stack::bursts(&team, &daemon, samples)?,
            Part::StackMemory => stack::memory(&team, &daemon, &gate)?,
            Part::SlowVault => stack::slow_vault(&team, &daemon, samples)?,
            Part::Jobs => jobs::run(&team, samples)?,
            Part::KeepAlive => keep_alive::run(&team, samples)?,
            Part::Holds => holds::run(&team, samples)?,
            Part::Starts => starts::one_by_one(&team, samples)?,
            Part::Variables => variables::run(&team, &daemon, samples)?,
            Part::CloudSecrets => secrets::run(&team, &daemon, &gate, samples)?,
            Part::Bursts => starts::in_bursts(&team, daemon)?,
            Part::Neighbours => neighbours::run(&team, &daemon, samples)?,
            Part::Memory => memory::run(&team, &daemon, &gate)?,
            Part::Footprint => footprint::run(&team, daemon, &gate)?,
            Part::Authorities => authorities::run(&team, &daemon)?,
            Part::Laptop => laptop::run(&team)?,
        }
        team.clear();
    }
    Ok(())
}
