use super::*;
use crate::model::limits::KEPT_VARIABLE_BYTES;
use crate::model::pod::Syntax;
use crate::model::pod::tests::from_yaml;
use crate::providers::keep::Progress;
use crate::providers::plan::{AtStart, Grant, Plan};
use crate::providers::questions::Answer;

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

/// The questions of a start of `app`, which has this reference.
fn start_with(reference: &str, restart_count: u32) -> Questions {
    Questions::about(
        "app",
        restart_count,
        [("A".into(), reference.into())].into_iter(),
    )
}

fn answer(preparation: &mut Preparation, start: &Questions, result: Result<&str, &str>) {
    let injection = |value: &str| Injection {
        env: vec![("A".into(), value.into())],
        ..Injection::default()
    };
    let answer = Answer {
        question: start.of(Syntax::Vault).id(),
        until: Moment::NEVER,
        result: result.map(injection).map_err(String::from),
    };
    preparation
        .keeping_mut()
        .unwrap()
        .set_answer("app", Some(answer));
}

/// `app` has been created with this value.
fn after_first_run(value: &str) -> Preparation {
    let injection = Injection {
        at_start: Some(AtStart::WithReferences),
        ..Injection::default()
    };
    let grant = Grant {
        containers: [("app".into(), injection)].into(),
        ..Grant::default()
    };
    let mut preparation = Preparation::default();
    preparation.make_final(Plan::Grant(grant.into()).into(), false);
    answer(&mut preparation, &start_with("vault:a#k", 0), Ok(value));
    preparation
        .keeping_mut()
        .unwrap()
        .note_creation("app", true);
    preparation
}

#[test]
fn only_a_last_chance_gets_the_last_runs_values_and_only_while_there_are_no_new_ones() {
    let too_large = "x".repeat(KEPT_VARIABLE_BYTES);
    for (first, reference, new, is_last_chance, want) in [
        ("old", "vault:a#k", None, true, Some("old")),
        ("old", "vault:a#k", Some(Err("sealed")), true, Some("old")),
        ("old", "vault:a#k", Some(Ok("new")), true, Some("new")),
        ("old", "vault:a#k", None, false, None),
        ("old", "vault:other#k", None, true, None),
        (&too_large, "vault:a#k", None, true, None),
    ] {
        let mut preparation = after_first_run(first);
        let restart = start_with(reference, 1);
        if let Some(new) = new {
            answer(&mut preparation, &restart, new);
        }
        let request = Request {
            questions: Some(&restart),
            is_last_chance,
            ..request("app")
        };
        let state = ProviderState {
            name: "p",
            need: Need::Asked,
            preparation: &preparation,
        };
        let found = match admit(&request, &[state]) {
            Verdict::Start(start) => {
                assert_eq!(start.outdated.is_empty(), want == Some("new"));
                Some(start.injections[0].injection.env[0].1.as_str())
            }
            Verdict::Refuse(_) => None,
        };
        assert_eq!(found, want, "{reference} {new:?} {is_last_chance}");
    }
}
