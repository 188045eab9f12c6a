//! The commands that run once and end.
//!
//! `explain` reads files. `check`, `why`, `fleet` and `self_test` ask a cluster, from anywhere. `doctor`, `setup` and
//! `rollout` run on a node.

pub(crate) mod check;
#[cfg(node)]
pub(crate) mod doctor;
pub(crate) mod explain;
pub(crate) mod fleet;
pub(crate) mod installation;
#[cfg(node)]
pub(crate) mod rollout;
pub(crate) mod self_test;
#[cfg(node)]
pub(crate) mod setup;
mod survey;
pub(crate) mod views;
pub(crate) mod why;
