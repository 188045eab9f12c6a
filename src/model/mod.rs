//! Plain data, and the pure helpers that every other layer uses. Nothing here does any I/O but to read a file.

pub(crate) mod access;
pub(crate) mod bucket;
pub(crate) mod check;
pub(crate) mod checkup;
pub(crate) mod config;
pub(crate) mod limits;
pub(crate) mod nodes;
pub(crate) mod object;
pub(crate) mod off_switch;
pub(crate) mod pod;
pub(crate) mod pod_log;
pub(crate) mod quantity;
pub(crate) mod rehearsal;
pub(crate) mod runs;
pub(crate) mod sandbox;
pub(crate) mod status;
pub(crate) mod text;
pub(crate) mod time;
pub(crate) mod yaml;
