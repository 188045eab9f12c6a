//! Vault secrets from the injector's annotations, with no agent.
//!
//! `plan` reads the annotations, and `lease` says when things are due; both are pure. `keeper` runs one pod's session:
//! `client` talks to Vault, `renderer` runs `template` in a confined child, and `volume` writes the files.

pub mod annotations;
pub mod client;
pub mod keeper;
pub mod lease;
pub mod plan;
pub mod renderer;
mod resolve;
pub mod session;
pub mod template;
pub mod volume;
