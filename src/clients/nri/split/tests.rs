use proptest::prelude::*;

use super::*;
use crate::model::limits::{INJECTION_ALLOWANCE, SAFE_CONTAINER_BYTES};

const SMALL: usize = 5000;

/// Each group is a count and a size.
fn objects(kind: &str, groups: &[(usize, usize)]) -> Vec<Object> {
    let sizes = groups
        .iter()
        .flat_map(|(count, bytes)| std::iter::repeat_n(*bytes, *count));
    let object = |(number, bytes)| Object {
        id: format!("{kind}-{number}"),
        pod: format!("team/of-{bytes}"),
        bytes,
    };
    sizes.enumerate().map(object).collect()
}

fn state(pods: &[(usize, usize)], containers: &[(usize, usize)]) -> NodeState {
    NodeState {
        pods: objects("pod", pods),
        containers: objects("container", containers),
        ..NodeState::default()
    }
}

#[test]
fn the_forecast_follows_the_sizes_and_the_runtimes_version() {
    for (pods, containers, want) in [
        ((0, SMALL), &[][..], Forecast::Succeeds),
        ((3, SMALL), &[(2, SMALL), (4, 960_000)], Forecast::Succeeds),
        ((3, SMALL), &[(2, SMALL), (5, 960_000)], Forecast::MayCrash),
        ((2, SMALL), &[(5, 960_000)], Forecast::Fails),
        (
            (11, SMALL),
            &[(10, SMALL), (16, 1_400_000)],
            Forecast::Fails,
        ),
        (
            (11, SMALL),
            &[(10, SMALL), (7, 1_400_000)],
            Forecast::MostlyFails,
        ),
        ((250, SMALL), &[(500, 20_000)], Forecast::Succeeds),
        ((110, SMALL), &[(220, 150_000)], Forecast::Succeeds),
        (
            (50, SMALL),
            &[(90, SMALL), (5, 950_000)],
            Forecast::Succeeds,
        ),
        // The runtime scales its part down to no pods, and so never sends them.
        ((4, SMALL), &[(256, 100_000)], Forecast::Fails),
    ] {
        let state = state(&[pods], containers);
        assert_eq!(state.forecast("v2.3.4"), want, "{pods:?} {containers:?}");
        assert_eq!(state.forecast("1.7.24~ds1"), Forecast::Succeeds);
    }
    let huge = state(&[(1, SMALL)], &[(50, 1_400_000)]);
    assert_eq!(huge.forecast("1.7.24~ds1"), Forecast::Fails);
}

#[test]
fn a_stopped_pod_may_not_be_one_of_the_four_that_rule_a_crash_out() {
    let mut state = state(&[(4, SMALL)], &[(2, SMALL), (6, 960_000)]);
    assert!(!state.may_crash_at_once());
    state.stopped_pods = 1;
    assert!(state.may_crash_at_once());
}

#[test]
fn the_gates_caution_is_foreseen_and_never_meets_containers_of_the_safe_size() {
    let close = state(&[(3, SMALL)], &[(2, 1_230_000)]);
    assert_eq!(close.forecast("v2.3.4"), Forecast::Succeeds);
    assert!(close.would_put_gate_aside());
    assert!(!state(&[(3, SMALL)], &[(30, SAFE_CONTAINER_BYTES)]).would_put_gate_aside());
}

#[test]
fn pods_that_may_be_missing_count_as_large_ones() {
    let mut state = state(&[(1, SMALL)], &[(3, 1_300_000)]);
    assert!(!state.may_crash_at_once());
    state.may_lack_pods = true;
    assert!(state.may_crash_at_once());
}

#[test]
fn the_obstacle_is_the_pod_with_the_most_bytes() {
    let said = state(&[(3, SMALL)], &[(1, 2_000_000), (5, 960_000)]).obstacle();
    assert!(said.contains("team/of-960000, with 4687 KiB"), "{said}");
}

#[test]
fn no_number_of_containers_within_the_safe_size_can_crash_the_runtime() {
    let largest = SAFE_CONTAINER_BYTES + INJECTION_ALLOWANCE;
    for pods in 0..6 {
        let few_pods = state(&[(pods, largest)], &[(300, largest)]);
        let few_containers = state(&[(300, largest)], &[(pods, largest)]);
        assert!(!few_pods.may_crash_at_once() && !few_containers.may_crash_at_once());
    }
    assert!(state(&[(3, 480 << 10)], &[(300, 480 << 10)]).may_crash_at_once());
}

fn any_sizes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![1000..20_000usize, 1000..2_000_000usize], 0..30)
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    /// The runtime panics when it takes more objects than it has left.
    #[test]
    fn no_order_gets_past_the_guard_to_a_crash(pods in any_sizes(), containers in any_sizes()) {
        let mut unsent = Unsent { pods: &pods, containers: &containers, may_lack_pods: false };
        let mut last = unsent.all();
        while !unsent.may_crash(last) {
            let Some(part) = unsent.next_part(last).filter(|part| part.count() > 0) else { break };
            prop_assert_eq!(part, part.within(unsent.all()));
            unsent = unsent.after(part);
            last = part;
        }
    }
}
