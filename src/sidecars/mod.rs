//! Both ends of a sidecar's life.
//!
//! `classify` gives each container its role. `start` holds the main containers until the sidecars are ready.
//! `ending` says whether a container will run again. `decide` says which sidecars are to be stopped,
//! and `stop` carries that out for one container. `keep_alive` has a sidecar last for as long as the main containers.

pub mod catalogue;
pub mod classify;
pub mod decide;
#[cfg(node)]
mod dial;
pub(crate) mod ending;
pub(crate) mod hanging;
#[cfg(node)]
mod hook;
pub(crate) mod keep_alive;
#[cfg(node)]
pub mod process;
#[cfg(node)]
pub(crate) mod reading;
pub(crate) mod start;
#[cfg(node)]
pub mod stop;
mod target;
#[cfg(node)]
pub mod tracer;

#[cfg(test)]
mod simulation;
