//! A sidecar behind the init. The init's decisions are the real ones, with no process around them.

use std::collections::VecDeque;
use std::path::Path;

use clap::Parser;
use nix::libc::SIGTERM;

use super::promises;
use super::script::ContainerScript;
use super::world::{RunId, World, between};
use crate::clients::nri::Adjustment;
use crate::model::time::Moment;
use crate::sidecars::keep_alive::init::End;
use crate::sidecars::keep_alive::init::machine::{Action, Event, Machine};
use crate::sidecars::keep_alive::orders::{Arguments, Word};
use crate::sidecars::keep_alive::reports;

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    arguments: Arguments,
}

/// As the init gets them, but with the host's path for its folder.
fn arguments(adjustment: &Adjustment) -> Arguments {
    let mut arguments = CommandLine::parse_from(&adjustment.args[1..]).arguments;
    let mut mounts = adjustment.mounts.iter();
    let mount = mounts.find(|mount| Path::new(&mount.destination) == arguments.folder);
    arguments.folder = mount.unwrap().source.clone().into();
    arguments
}

/// Gives the container's exit code.
pub(super) async fn run(
    world: &World,
    id: &RunId,
    script: &ContainerScript,
    adjustment: &Adjustment,
) -> i32 {
    let arguments = arguments(adjustment);
    let stop_signal = world.with_pod(&id.uid, |pod| pod.runs[id.index].stop_signal.clone());
    let mut machine = Machine::new(arguments.restarts, arguments.grace_period);
    let mut events = VecDeque::from([Event::Timer]);
    let mut crashes_left = script.crashes;
    let mut program_end = None;
    let mut signalled = None;
    loop {
        while let Some(event) = events.pop_front() {
            let now = Moment::now();
            for action in machine.step(event, &Word::read(&arguments), now) {
                match action {
                    Action::Start if crashes_left > 0 => {
                        crashes_left -= 1;
                        program_end = Some((now.plus(between(0, 3000)), End::Code(1)));
                    }
                    Action::Signal(_) => {
                        promises::check_turn(world, id, signalled.unwrap());
                        let end = End::Code(script.code_at_stop());
                        program_end = Some((now.plus(script.time_to_stop), end));
                    }
                    Action::KillLeftovers => world.lock().count("crashes behind an init"),
                    Action::Report(report) => {
                        let bytes = report.encode(arguments.index);
                        reports::simulated::write(&arguments.folder, &bytes);
                    }
                    Action::Exit(code) => return code.into(),
                    _ => {}
                }
            }
        }
        let timer = machine.next_timer(Moment::now());
        let ends_at = program_end.map(|(at, _)| at);
        tokio::select! {
            biased;
            () = stop_signal.cancelled(), if signalled.is_none() => {
                signalled = Some(Moment::now());
                events.push_back(Event::Signal { number: SIGTERM, is_from_outside: true });
            }
            () = ends_at.unwrap_or_default().arrive(), if ends_at.is_some() => {
                events.extend(program_end.take().map(|(_, end)| Event::Ended(end)));
            }
            () = timer.unwrap_or_default().arrive(), if timer.is_some() => {
                events.push_back(Event::Timer);
            }
        }
    }
}
