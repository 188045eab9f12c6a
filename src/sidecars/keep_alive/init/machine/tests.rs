use super::*;
use crate::sidecars::keep_alive::orders::{Hold, Orders, StopOrder};

const GRACE_PERIOD: Duration = Duration::from_secs(30);

fn running(restarts_crashes: bool) -> Machine {
    let mut machine = Machine::new(restarts_crashes, GRACE_PERIOD);
    let first = machine.step(Event::Timer, &Word::default(), Moment(0));
    assert_eq!(first, [Action::Start]);
    machine
}

fn from_runtime(number: i32) -> Event {
    Event::Signal {
        number,
        is_from_outside: true,
    }
}

fn orders(orders: Orders) -> Word {
    Word { orders, stop: None }
}

fn hold(until_second: u64, grace_seconds: u64) -> Word {
    orders(Orders {
        hold: Some(Hold {
            until: Moment(until_second * 1000),
            grace_period: Duration::from_secs(grace_seconds),
        }),
        ..Orders::default()
    })
}

fn stop(exits_zero: bool) -> Word {
    Word {
        orders: Orders::default(),
        stop: Some(StopOrder {
            run: String::new(),
            signal: SIGTERM,
            timeout: Duration::from_secs(5),
            exits_zero,
        }),
    }
}

/// When the program gets a SIGTERM that came at 0, in milliseconds.
fn passed_at(word: &Word) -> u64 {
    let mut machine = running(false);
    let mut now = Moment(0);
    let mut actions = machine.step(from_runtime(SIGTERM), word, now);
    while !actions.contains(&Action::Signal(SIGTERM)) {
        now = machine.next_timer(now).unwrap();
        actions = machine.step(Event::Timer, word, now);
    }
    now.0
}

#[test]
fn a_stop_signal_is_held_only_with_the_daemons_leave_and_never_to_the_end() {
    let released = orders(Orders {
        releases: true,
        ..hold(100, 30).orders
    });
    let other_signal = orders(Orders {
        stop_signal: Some(SIGQUIT),
        ..hold(100, 30).orders
    });
    for (word, want) in [
        (Word::default(), 2000),
        (hold(10, 30), 10_000),
        (hold(100, 30), 28_000),
        (hold(100, 60), 58_000),
        (hold(100, 3), 1000),
        (hold(100, 0), 0),
        (released, 0),
        (other_signal, 0),
        (stop(true), 0),
    ] {
        assert_eq!(passed_at(&word), want, "{word:?}");
    }
}

#[test]
fn any_other_signal_is_passed_on_at_once_and_no_timer_runs() {
    let from_inside = Event::Signal {
        number: SIGTERM,
        is_from_outside: false,
    };
    let mut machine = running(true);
    for (event, want) in [(from_inside, SIGTERM), (from_runtime(1), 1)] {
        let actions = machine.step(event, &hold(100, 30), Moment(0));
        assert_eq!(actions, [Action::Signal(want)]);
        assert_eq!(machine.next_timer(Moment(0)), None);
    }
}

#[test]
fn a_crash_is_restarted_after_pauses_that_double_until_a_run_has_lasted() {
    let mut machine = running(true);
    let word = Word::default();
    let mut now = Moment(0);
    let mut pause_after_run_of = |milliseconds| {
        let crash = Moment(now.0 + milliseconds);
        machine.step(Event::Ended(End::Code(1)), &word, crash);
        now = machine.next_timer(crash).unwrap();
        let restarted = Action::Report(Report::Restarted(End::Code(1)));
        let actions = machine.step(Event::Timer, &word, now);
        assert_eq!(actions, [Action::Start, restarted]);
        now.0 - crash.0
    };
    let pauses = [0; 10].map(&mut pause_after_run_of);
    assert_eq!(pauses[..3], [250, 500, 1000]);
    assert_eq!(pauses[8..], [60_000, 60_000]);
    assert_eq!(pause_after_run_of(60_000), 250);
}

#[test]
fn the_code_is_the_programs_own_unless_bookend_has_stopped_it() {
    let stands_down = orders(Orders {
        stands_down: true,
        ..Orders::default()
    });
    let released = |exits_zero| {
        orders(Orders {
            releases: true,
            exits_zero,
            ..Orders::default()
        })
    };
    for (restarts, word, is_signalled, end, want) in [
        (false, Word::default(), false, End::Code(3), 3),
        (false, Word::default(), false, End::Signal(9), 137),
        (true, Word::default(), false, End::Code(0), 0),
        (true, stands_down, false, End::Code(3), 3),
        (true, released(false), true, End::Code(143), 143),
        (true, released(true), true, End::Code(143), 0),
        (false, released(true), false, End::Code(3), 3),
        (true, stop(true), true, End::Code(2), 0),
        // As when its preStop hook ends it.
        (true, stop(true), false, End::Code(2), 0),
        (true, stop(false), true, End::Code(2), 2),
    ] {
        let mut machine = running(restarts);
        if is_signalled {
            machine.step(from_runtime(SIGTERM), &word, Moment(0));
        }
        let actions = machine.step(Event::Ended(end), &word, Moment(1));
        assert_eq!(actions.last(), Some(&Action::Exit(want)), "{word:?} {end}");
    }
}

#[test]
fn a_stop_sends_one_signal_and_ends_at_its_timeout() {
    for (exits_zero, want) in [(true, 0), (false, 137)] {
        let mut machine = running(true);
        let word = stop(exits_zero);
        let first = machine.step(from_runtime(SIGTERM), &word, Moment(0));
        assert_eq!(first, [Action::Signal(SIGTERM)]);
        assert_eq!(machine.step(from_runtime(SIGTERM), &word, Moment(1)), []);
        assert_eq!(machine.next_timer(Moment(1)), Some(Moment(5000)));
        let last = machine.step(Event::Timer, &word, Moment(5000));
        assert_eq!(last.last(), Some(&Action::Exit(want)));
    }
}

#[test]
fn a_stop_between_two_runs_ends_the_container_at_once() {
    let mut machine = running(true);
    machine.step(Event::Ended(End::Code(1)), &Word::default(), Moment(0));
    let actions = machine.step(from_runtime(SIGTERM), &stop(true), Moment(1));
    assert_eq!(actions.last(), Some(&Action::Exit(0)));
}

#[test]
fn only_the_first_start_fails_the_container() {
    let word = Word::default();
    let cannot_start = || Event::CannotStart("no".into());
    let actions = running(true).step(cannot_start(), &word, Moment(0));
    assert_eq!(actions.last(), Some(&Action::Exit(128)));

    let mut machine = running(true);
    machine.step(Event::Ended(End::Code(1)), &word, Moment(0));
    machine.step(Event::Timer, &word, Moment(250));
    machine.step(cannot_start(), &word, Moment(250));
    assert_eq!(machine.next_timer(Moment(250)), Some(Moment(750)));
}
