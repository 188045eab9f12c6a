//! Which node of the cluster this is, and so what its name and its addresses are.

use std::fs;
use std::path::Path;

use super::ADDRESS;

/// In the folder of each node but the first.
const FILE: &str = "number";

#[derive(Clone, Copy)]
pub(super) struct Place(pub u8);

impl Place {
    pub(super) fn of(folder: &Path) -> Self {
        let text = fs::read_to_string(folder.join(FILE)).unwrap_or_default();
        Self(text.parse().unwrap_or(1))
    }

    pub(super) fn record(self, folder: &Path) -> std::io::Result<()> {
        fs::write(folder.join(FILE), self.0.to_string())
    }

    /// The first has the control plane, and the network that the others join.
    pub(super) fn is_first(self) -> bool {
        self.0 == 1
    }

    pub(super) fn name(self) -> String {
        format!("node{}", self.0)
    }

    pub(super) fn address(self) -> String {
        match self.0 {
            1 => ADDRESS.into(),
            number => format!("192.0.2.{}", 100 + number),
        }
    }

    pub(super) fn pod_network(self) -> String {
        match self.0 {
            1 => "198.51.100.0/24".into(),
            number => format!("198.18.{number}.0/24"),
        }
    }
}
