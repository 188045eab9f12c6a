//! The commands that run once and end.
//!
//! `explain` reads files. `check`, `why` and `fleet` ask a cluster, from anywhere. `doctor` and `setup` run on a node.

pub(crate) mod check;
#[cfg(node)]
pub(crate) mod doctor;
pub(crate) mod explain;
pub(crate) mod fleet;
pub(crate) mod installation;
#[cfg(node)]
pub(crate) mod setup;
mod survey;
pub(crate) mod views;
pub(crate) mod why;
