//! The providers' half in the worker.
//!
//! `variables` and `files` say what to read and when. `reader` reads it, by the module of each store. Those log in by
//! `aws` or `entra`, and all calls go through `caller`.

mod aws;
mod caller;
mod clients;
mod entra;
pub(super) mod files;
mod key_vault;
mod login;
mod parameter_store;
mod reader;
pub(super) mod rehearsal;
mod secrets_manager;
mod value;
pub(super) mod variables;
