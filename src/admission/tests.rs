use super::*;
use crate::model::pod::tests::from_yaml;
use crate::providers::keep::Progress;
use crate::providers::plan::{Grant, Plan};

/// For the containers `app` and `init`, of which the second needs only the mounts.
fn grant() -> Plan {
    let injection = |early| Injection {
        early,
        ..Injection::default()
    };
    let containers = [
        ("app".into(), injection(false)),
        ("init".into(), injection(true)),
    ];
    let grant = Grant {
        containers: containers.into(),
        ..Grant::default()
    };
    Plan::Grant(grant.into())
}

fn granted(progress: impl IntoIterator<Item = Progress>) -> Preparation {
    stored(false, progress)
}

fn stored(needs_endpoint: bool, progress: impl IntoIterator<Item = Progress>) -> Preparation {
    let mut preparation = Preparation::default();
    preparation.make_final(grant().into(), needs_endpoint);
    progress
        .into_iter()
        .for_each(|progress| preparation.advance(progress));
    preparation
}

fn planned(plan: Plan) -> Preparation {
    Preparation::provisional(plan.into(), Mode::Enforce)
}

fn request(container: &str) -> Request<'_> {
    Request {
        container,
        sandbox: "new",
        now: Moment(100),
        ..Request::default()
    }
}

/// The verdict for one provider, in a word.
fn outcome(request: &Request<'_>, need: Need, preparation: &Preparation) -> &'static str {
    match admit(
        request,
        &[ProviderState {
            name: "p",
            need,
            preparation,
        }],
    ) {
        Verdict::Refuse(refusals) => refusals[0].cause.label(),
        Verdict::Start(start) if !start.injections.is_empty() => "inject",
        Verdict::Start(start) if !start.would_inject.is_empty() => "would_inject",
        Verdict::Start(start) if !start.would_refuse.is_empty() => "would_refuse",
        Verdict::Start(start) if !start.unchecked.is_empty() => "unchecked",
        Verdict::Start(_) => "nothing",
    }
}

#[test]
fn a_container_starts_only_with_what_it_needs() {
    let trouble = || Progress::Trouble("down".into());
    let good_until = |end| Progress::Ready(Some(Moment(end)));
    let partly = Progress::Partly(Some(Moment(200)), "one is gone".into());
    let with_endpoint = |sandbox: &str, result| {
        stored(
            true,
            [good_until(200), Progress::Endpoint(sandbox.into(), result)],
        )
    };
    for (preparation, want_for_init_app_and_skipped) in [
        (Preparation::default(), "not_ready not_ready not_ready"),
        (
            planned(Plan::Refuse("no".into())),
            "invalid invalid invalid",
        ),
        (
            planned(Plan::Nothing("no".into())),
            "nothing nothing nothing",
        ),
        (granted([]), "not_ready not_ready nothing"),
        (
            granted([Progress::Mounted, trouble()]),
            "inject failing nothing",
        ),
        (
            granted([good_until(200), trouble()]),
            "inject inject nothing",
        ),
        (granted([good_until(50), partly]), "inject inject nothing"),
        (
            granted([good_until(50), trouble()]),
            "inject failing nothing",
        ),
        (
            with_endpoint("old", Ok(())),
            "not_ready not_ready not_ready",
        ),
        (
            with_endpoint("new", Err("no".into())),
            "failing failing failing",
        ),
        (with_endpoint("new", Ok(())), "inject inject nothing"),
    ] {
        let outcomes = ["init", "app", "skipped"]
            .map(|name| outcome(&request(name), Need::Asked, &preparation));
        assert_eq!(outcomes.join(" "), want_for_init_app_and_skipped);
    }
}

#[test]
fn observe_changes_nothing_except_for_a_pod_that_is_served_already() {
    let unstored = || planned(grant());
    for (mode, preparation, want) in [
        (Mode::Observe, unstored(), "would_inject"),
        (Mode::Enforce, unstored(), "not_ready"),
        (
            Mode::Observe,
            planned(Plan::Refuse("no".into())),
            "would_refuse",
        ),
        (Mode::Observe, granted([Progress::Ready(None)]), "inject"),
        (Mode::Observe, granted([]), "not_ready"),
    ] {
        assert_eq!(
            outcome(
                &Request {
                    mode,
                    ..request("app")
                },
                Need::Asked,
                &preparation
            ),
            want,
            "{mode:?}"
        );
    }
}

#[test]
fn an_unread_account_holds_a_container_until_the_read_fails_or_the_time_is_up() {
    let reading = Preparation::default();
    let failed = Preparation::abandoned("403");
    for (need, preparation, waited, outage, want) in [
        (Need::Maybe, &reading, ACCOUNT_WAIT / 2, None, "not_ready"),
        (Need::Maybe, &reading, ACCOUNT_WAIT, None, "unchecked"),
        (
            Need::Maybe,
            &reading,
            Duration::ZERO,
            Some("no API server"),
            "unchecked",
        ),
        (Need::Maybe, &failed, Duration::ZERO, None, "unchecked"),
        (Need::FailClosed, &failed, ACCOUNT_WAIT, None, "failing"),
        (Need::No, &failed, Duration::ZERO, None, "nothing"),
    ] {
        let request = Request {
            waited,
            outage,
            ..request("app")
        };
        assert_eq!(
            outcome(&request, need, preparation),
            want,
            "{need:?} {waited:?}"
        );
    }
}

#[test]
fn only_work_in_flight_is_worth_waiting_for() {
    let in_flight = Preparation::default();
    let failing = Preparation::abandoned("down");
    let state = |preparation| ProviderState {
        name: "p",
        need: Need::Asked,
        preparation,
    };
    assert!(admit(&request("app"), &[state(&in_flight)]).is_worth_waiting());
    assert!(!admit(&request("app"), &[state(&in_flight), state(&failing)]).is_worth_waiting());
    assert!(!admit(&request("app"), &[]).is_worth_waiting());
}

#[test]
fn containers_keep_their_order() {
    let pod: Pod = from_yaml("spec: {containers: [{name: a}, {name: b}, {name: c}]}");
    let refused = ["b".to_owned(), "c".to_owned()];
    let behind = |pod, name| first_in_line(&refused, pod, name);
    assert_eq!(
        ["a", "b", "c"].map(|name| behind(Some(&pod), name)),
        [None, None, Some("b")]
    );
    assert_eq!(["b", "c"].map(|name| behind(None, name)), [None, Some("b")]);

    let ready = granted([Progress::Ready(None)]);
    assert_eq!(
        outcome(
            &Request {
                behind: Some("b"),
                ..request("app")
            },
            Need::Asked,
            &ready
        ),
        "order"
    );
}

#[test]
fn a_refusal_that_was_only_observed_owes_nothing() {
    let refused = |mode| Preparation::provisional(Plan::Refuse("no".into()).into(), mode);
    assert!(refused(Mode::Enforce).owes("app"));
    assert!(!refused(Mode::Observe).owes("app"));
}
