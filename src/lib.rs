//! Bookend gives containers their cloud identity and secrets as they are created, and stops a pod's sidecars when its
//! main containers have finished. `docs/architecture.md` is the map.
//!
//! The library exists for the `bookend` program, its tests and its fuzz targets. Its interface is not stable.

pub mod bucket;
pub mod cli;
pub mod cluster;
pub mod config;
pub mod cri;
pub mod daemon;
pub mod explain;
pub mod files;
pub mod gate;
pub mod host;
pub mod identity;
pub mod limits;
mod memory;
pub mod metadata;
pub mod net;
pub mod nri;
pub mod pod;
pub mod setup;
pub mod sidecars;
pub mod store;
pub mod text;
pub mod time;
pub mod tls;
pub mod vault;
pub mod yaml;

const USER_AGENT: &str = concat!("bookend/", env!("CARGO_PKG_VERSION"));

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0xb00c);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
