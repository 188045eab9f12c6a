//! Stops a pod's sidecars when its main containers have finished.
//!
//! `classify` and `decide` are pure. `stop` carries out what they decide, for one container.

pub mod catalogue;
pub mod classify;
pub mod decide;
mod hook;
pub mod process;
pub mod stop;
pub mod tracer;

#[cfg(test)]
mod simulation;
