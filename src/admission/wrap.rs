//! Whether one container that is being created gets the init that keeps a sidecar alive.

use std::collections::BTreeMap;

use super::policy::Need;
use crate::sidecars::keep_alive::plan::{InitPlan, check_command};
use crate::sidecars::start::support::Support;

/// One try may fail by chance.
const MOST_TRIES: u32 = 2;

/// How far one pod is with its sidecars' inits.
#[derive(Default)]
pub(crate) enum KeepState {
    /// The pod's task has not looked yet.
    #[default]
    Unplanned,
    Off,
    /// These sidecars would get the init, but for `observe` mode.
    Observed(Vec<String>),
    On {
        sidecars: BTreeMap<String, Result<InitPlan, String>>,
        /// Where the init can run, or why it can nowhere for this pod.
        support: Result<Support, String>,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Wrap {
    #[default]
    No,
    /// It is not known yet. This is what the pod's annotations and the configuration suggest.
    Unknown(Need),
    Observed,
    Yes(InitPlan),
    /// It was to have the init, and starts without it for this reason.
    Barred(String),
}

pub(crate) struct Candidate<'a> {
    pub name: &'a str,
    pub runtime_handler: &'a str,
    pub command: &'a [String],
    pub need: Need,
    /// How often this run has been given the init. Kubelet asks again only if the creation failed after our answer.
    pub tries: u32,
}

impl KeepState {
    pub(crate) fn wrap(&self, candidate: &Candidate<'_>) -> Wrap {
        match self {
            Self::Unplanned if candidate.need != Need::No => Wrap::Unknown(candidate.need),
            Self::Observed(names) if names.iter().any(|name| name == candidate.name) => {
                Wrap::Observed
            }
            Self::On { sidecars, support } => match sidecars.get(candidate.name) {
                Some(plan) => check(plan, support, candidate).map_or_else(Wrap::Barred, Wrap::Yes),
                None => Wrap::No,
            },
            _ => Wrap::No,
        }
    }
}

fn check(
    plan: &Result<InitPlan, String>,
    support: &Result<Support, String>,
    candidate: &Candidate<'_>,
) -> Result<InitPlan, String> {
    if let Some(why) = support
        .as_ref()
        .map_err(String::clone)?
        .bars(candidate.runtime_handler)
    {
        return Err(why.into());
    }
    if candidate.command.is_empty() {
        return Err("the runtime has not told its command".into());
    }
    check_command(candidate.command.iter().map(String::as_str))?;
    if candidate.tries >= MOST_TRIES {
        return Err("containerd did not create it with the init".into());
    }
    plan.clone()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sidecar_gets_the_init_unless_something_bars_it_and_a_main_never() {
        let plan = InitPlan {
            index: 0,
            restarts: false,
            grace_period: Default::default(),
        };
        let handlers = [("".into(), Ok(())), ("kata".into(), Err("untried".into()))];
        let state = KeepState::On {
            sidecars: [("proxy".into(), Ok(plan))].into(),
            support: Ok(Support(handlers.into())),
        };
        for (name, runtime_handler, program, tries, want) in [
            ("proxy", "", "envoy", 1, "Yes"),
            ("main", "", "envoy", 0, "No"),
            ("proxy", "kata", "envoy", 0, "untried"),
            ("proxy", "", "/init", 0, "process 1"),
            ("proxy", "", "envoy", 2, "did not create it"),
        ] {
            let found = state.wrap(&Candidate {
                name,
                runtime_handler,
                command: &[program.into()],
                need: Need::Asked,
                tries,
            });
            assert!(format!("{found:?}").contains(want), "{found:?}");
        }
    }
}
