//! The library's paths as version 0.1.0 released them: re-exports and thin wrappers, with no logic.
//!
//! Nothing else in the crate uses them. Add nothing here but to keep a released name working.

mod explain;
mod identity;
mod keepers;
mod methods;
pub(crate) mod paths;
#[cfg(test)]
mod records;
mod status;

/// These three still have their names, and each hands on what has moved out of it.
pub(crate) mod daemon {
    pub use crate::clients::cri::check_socket as check_cri_socket;
    pub use crate::clients::nri::NRI_REMEDY;
    pub use crate::compat::keepers::run;
    pub use crate::model::status::STATUS_SOCKET;

    pub mod status {
        pub use crate::compat::status::{Identity, PodStatus, Status};
        pub use crate::model::status::Link;
    }
}

pub(crate) mod gate {
    pub use crate::host::gate_folder::{FILE_NAME, FOLDER, GateFolder as Files};
    pub use crate::model::status::GateState as State;

    pub mod policy {
        pub use crate::admission::given::SEEN;
        pub use crate::admission::policy::{Need, Policy, is_exempt};
    }
}

pub(crate) mod sidecars {
    pub(crate) mod process {
        pub use crate::host::pidfd::end_of;
    }
}

/// Between a released type and today's, which are stored alike.
fn convert<T: serde::de::DeserializeOwned>(value: &impl serde::Serialize) -> serde_json::Result<T> {
    serde_json::from_value(serde_json::to_value(value)?)
}
