//! The node itself: its files, its namespaces, its processes and Bookend's own memory.

pub(crate) mod beneath;
mod blocking;
pub(crate) mod config_file;
pub(crate) mod confinement;
pub(crate) mod container_log;
pub(crate) mod container_processes;
pub(crate) mod files;
pub(crate) mod gate_folder;
pub(crate) mod helper;
pub(crate) mod memory;
mod namespaces;
pub(crate) mod pidfd;
mod program;
mod reserve;
mod selinux;
pub(crate) mod store;

pub(crate) use self::blocking::Ongoing;
pub use self::blocking::blocking;
pub use self::namespaces::{HOST_PATH, in_host_mounts, in_network, is_own_network};
pub(crate) use self::program::run_on_host;
