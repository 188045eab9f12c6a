//! Each suite: what it runs, what it needs, and when it runs.

use std::path::PathBuf;

use anyhow::Result;
use testkit::tools;

use crate::build;

/// What a suite runs.
#[derive(Clone, Copy)]
pub(super) enum Work {
    /// A program in `tests/node/tests`, with its arguments.
    Tests(&'static str, &'static str),
    Soak,
}

/// A build or a download that only one suite needs. It is made when that suite's turn comes, while others wait for their nodes.
#[derive(Clone, Copy)]
pub(super) struct LateBuild {
    pub name: &'static str,
    /// Tells the tests its folder.
    pub variable: &'static str,
    pub make: fn() -> Result<PathBuf>,
}

/// When a suite runs.
#[derive(Eq, PartialEq)]
pub(super) enum Occasion {
    Always,
    OutsideCi,
    /// It measures time or has several nodes, so it runs outside CI, with no other suite beside it.
    OnIdleMachine,
}

pub(super) struct Suite {
    pub name: &'static str,
    pub work: Work,
    pub needs: &'static [LateBuild],
    /// It is left out on a containerd whose version is lower.
    pub oldest_containerd: [u32; 2],
    pub starts_with_nri: bool,
    /// Otherwise it runs only on the first containerd.
    pub on_every_containerd: bool,
    pub occasion: Occasion,
    /// CI repeats only these tests on the other containerds, since they depend most on its version. An empty list means all.
    pub repeated_in_ci: Option<&'static [&'static str]>,
}

impl Suite {
    pub(super) const fn new(name: &'static str, work: Work) -> Self {
        Self {
            name,
            work,
            needs: &[],
            oldest_containerd: [0, 0],
            starts_with_nri: true,
            on_every_containerd: false,
            occasion: Occasion::Always,
            repeated_in_ci: Some(&[]),
        }
    }

    /// Its tests start the other nodes, and install the chart.
    const fn of_several_nodes(program: &'static str) -> Self {
        Self {
            starts_with_nri: false,
            occasion: Occasion::OnIdleMachine,
            ..Self::new(
                program,
                Work::Tests(program, "--test-threads=1 --nocapture"),
            )
        }
    }
}

const LAST_RELEASE: LateBuild = LateBuild {
    name: "the last release's build",
    variable: "BOOKEND_LAST_RELEASE",
    make: build::last_release,
};

/// The long ones come first, mixed so that some wait while others compute. On the first containerd,
/// `shared-by-chart` stands for `shared`.
pub(super) const SUITES: [Suite; 16] = [
    Suite::new("services", Work::Tests("services", "--test-threads=1")),
    Suite {
        starts_with_nri: false,
        ..Suite::new("shared-by-chart", Work::Tests("shared", "--test-threads=4"))
    },
    Suite {
        on_every_containerd: true,
        repeated_in_ci: None,
        ..Suite::new("alone", Work::Tests("alone", "--test-threads=1"))
    },
    Suite {
        on_every_containerd: true,
        repeated_in_ci: Some(&["gate::", "large::", "both_plugins_come_back"]),
        ..Suite::new("faults", Work::Tests("faults", "--test-threads=1"))
    },
    Suite {
        needs: &[LateBuild {
            name: "the released build, and the example's with clippy",
            variable: "BOOKEND_OTHER_BUILDS",
            make: build::other_builds,
        }],
        ..Suite::new(
            "other-builds",
            Work::Tests("other_builds", "--test-threads=1"),
        )
    },
    Suite::new(
        "advice",
        Work::Tests("advice", "--test-threads=1 --show-output"),
    ),
    Suite::new("soak", Work::Soak),
    Suite {
        needs: &[LateBuild {
            name: "cargo install",
            variable: "BOOKEND_INSTALLED",
            make: build::installs,
        }],
        starts_with_nri: false,
        on_every_containerd: true,
        ..Suite::new("install", Work::Tests("install", "--test-threads=1"))
    },
    Suite {
        needs: &[
            LAST_RELEASE,
            LateBuild {
                name: "a real proxy and a real shipper",
                variable: "BOOKEND_PROXY_AND_SHIPPER",
                make: tools::proxy_and_shipper,
            },
        ],
        oldest_containerd: [2, 2],
        on_every_containerd: true,
        ..Suite::new("keep-alive", Work::Tests("keep_alive", "--test-threads=4"))
    },
    Suite {
        occasion: Occasion::OutsideCi,
        ..Suite::new("churn", Work::Tests("churn", "--test-threads=1"))
    },
    Suite {
        on_every_containerd: true,
        repeated_in_ci: Some(&["identity::"]),
        ..Suite::new(
            "shared",
            Work::Tests("shared", "--test-threads=6 --skip by_chart"),
        )
    },
    Suite {
        starts_with_nri: false,
        occasion: Occasion::OutsideCi,
        ..Suite::new("manual", Work::Tests("manual", "--nocapture"))
    },
    Suite {
        on_every_containerd: true,
        occasion: Occasion::OnIdleMachine,
        ..Suite::new(
            "gate-gap",
            Work::Tests("faults", "--ignored --test-threads=1"),
        )
    },
    Suite {
        needs: &[LAST_RELEASE],
        ..Suite::of_several_nodes("fleet")
    },
    Suite::of_several_nodes("joins"),
    Suite::of_several_nodes("alerts"),
];
