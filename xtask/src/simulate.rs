//! `cargo xtask simulate`: the simulation of `src/daemon/simulation`, optimised and repeatable.

use anyhow::Result;

use crate::build::{cargo, shown};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, default_value_t = 100_000)]
    pods: u64,
    /// The seed of the first node. Each node has 200 pods
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut test =
        cargo("test --locked --lib --profile simulation daemon::simulation -- --nocapture");
    // Only with this flag does tokio take a seed for the order of its tasks.
    test.env("RUSTFLAGS", "--cfg tokio_unstable");
    // Each of the many errors that the faults cause would take one.
    test.env("RUST_LIB_BACKTRACE", "0");
    test.env("BOOKEND_SIMULATION_PODS", arguments.pods.to_string());
    test.env("BOOKEND_SIMULATION_SEED", arguments.seed.to_string());
    shown(&mut test)
}
