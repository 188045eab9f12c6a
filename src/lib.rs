//! Bookend gives containers their cloud identity and secrets as they are created, and stops a pod's
//! sidecars when its main containers have finished. `docs/architecture.md` is the map.
//!
//! The modules below are layers, and each imports only from those under it. The library exists for
//! the `bookend` program. What version 0.1.0 made public keeps working, and nothing new is added.

#![deny(unreachable_pub)]
// On macOS and Windows, only the commands that ask a cluster or read files are built. What those leave unused is in use
// on Linux, where these lints are checked.
#![cfg_attr(not(node), allow(dead_code, unreachable_pub, unused_imports))]

pub mod cli;

#[cfg(node)]
pub mod daemon;
#[cfg(node)]
pub mod gate;
mod tools;

#[cfg(node)]
mod admission;

mod providers;
pub mod sidecars;

mod clients;

#[cfg(node)]
pub mod host;

mod model;

#[cfg(node)]
mod compat;
#[cfg(node)]
pub use compat::paths::*;

/// What the fuzz targets check of the parsers that are not public.
#[cfg(feature = "fuzzing")]
pub mod fuzzing {
    pub use crate::tools::explain::fuzzing::{Keys, explain};

    pub fn hcl(input: &[u8]) {
        crate::providers::vault::hcl::check_properties(input);
    }

    pub fn references(value: &str) {
        crate::providers::vault_env::reference::check_properties(value);
        crate::providers::secrets::reference::check_properties(value);
    }
}

#[cfg(test)]
mod layers;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0xb00c);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
