use super::*;
use crate::model::pod::Syntax;
use crate::model::pod::tests::from_yaml;
use crate::providers::budget::PodBudget;
use crate::providers::budget::tests::{budget, budgets};

fn at(seconds: u64) -> Moment {
    Moment((1000 + seconds) * 1000)
}

fn pod() -> Pod {
    from_yaml("spec: {initContainers: [{name: init}], containers: [{name: a}, {name: b}]}")
}

fn question(container: &str, restart_count: u32) -> Question {
    let variables = [("A".into(), "vault:a#k".into())];
    Question::about(Syntax::Vault, container, restart_count, &variables.into())
}

fn values(bytes: usize) -> Result<(Injection, Moment), String> {
    let injection = Injection {
        env: vec![("A".into(), "x".repeat(bytes))],
        ..Injection::default()
    };
    Ok((injection, Moment::NEVER))
}

/// Asks, and answers with a value of this size.
fn serve(waiting: &mut Waiting<'_>, container: &str, bytes: usize) -> Result<(), String> {
    let question = question(container, 0);
    assert!(waiting.ask(question.clone(), at(0)).is_none());
    let answer = waiting.settle(&question, values(bytes), at(0)).unwrap();
    answer.result.map(drop)
}

/// Settles the start that is due, and gives its occasion.
fn answer_next(waiting: &mut Waiting<'_>, now: Moment) -> Occasion {
    let Next::Answer(question, occasion) = waiting.next(now) else {
        panic!("no start is due");
    };
    waiting.settle(&question, values(1), now).unwrap();
    occasion
}

#[test]
fn an_answer_stands_and_is_kept_current_until_it_is_taken() {
    let pod = pod();
    let mut waiting = Waiting::new(&pod, budget().variables.hold(), at(0));
    let restart = question("a", 1);
    waiting.ask(restart.clone(), at(0));
    assert!(
        waiting
            .note_delay(&restart, "Vault")
            .unwrap()
            .result
            .is_err()
    );
    let answer = waiting.settle(&restart, values(1), at(4)).unwrap();
    assert_eq!((answer.until, waiting.trouble()), (Moment::NEVER, None));

    assert!(matches!(waiting.next(at(5)), Next::WaitUntil(due) if due == at(14)));
    assert!(waiting.note_delay(&restart, "Vault").is_none());
    let again = answer_next(&mut waiting, at(14));
    assert_eq!((again.asked, again.current_since), (at(0), at(9)));

    waiting.note_creation("a");
    assert!(waiting.settle(&restart, values(1), at(15)).is_none());
    assert!(matches!(
        waiting.next(at(99)),
        Next::WaitUntil(Moment::NEVER)
    ));
}

#[test]
fn a_short_life_is_renewed_in_time_and_an_answer_that_nobody_takes_is_withdrawn() {
    let pod = pod();
    let mut waiting = Waiting::new(&pod, budget().variables.hold(), at(0));
    let first = question("init", 0);
    waiting.expect(first.clone(), at(0));
    waiting.settle(&first, Ok((Injection::default(), at(6))), at(0));
    assert!(matches!(waiting.next(at(0)), Next::WaitUntil(due) if due == at(3)));
    answer_next(&mut waiting, at(310));
    assert!(matches!(waiting.next(at(400)), Next::Withdraw(name) if name == "init"));
}

#[test]
fn only_containers_that_start_together_share_what_vault_has_said() {
    let pod = pod();
    let mut waiting = Waiting::new(&pod, budget().variables.hold(), at(0));
    for (container, restart_count, now, want_current_since) in [
        ("init", 0, 1, 0),
        ("a", 0, 2, 2),
        ("b", 0, 3, 2),
        ("a", 1, 4, 4),
        ("b", 0, 60, 55),
    ] {
        waiting.ask(question(container, restart_count), at(now));
        let occasion = answer_next(&mut waiting, at(now));
        assert_eq!(occasion.current_since, at(want_current_since), "{now}");
        waiting.note_creation(container);
    }
}

#[test]
fn a_pods_containers_have_one_budget_in_which_a_restart_takes_no_more() {
    let pod = pod();
    let mut waiting = Waiting::new(&pod, budget().variables.hold(), at(0));
    for container in ["a", "b", "c", "d", "a"] {
        serve(&mut waiting, container, 1_000_000).unwrap();
        waiting.note_creation(container);
    }
    let why = serve(&mut waiting, "e", 1_000_000).unwrap_err();
    assert!(why.contains("over the limit of 4 MiB"), "{why}");
    serve(&mut waiting, "f", 100).unwrap();

    let reference = ("A".into(), format!("vault:a#{}", "k".repeat(1_000_000)));
    let large = Question::about(Syntax::Vault, "g", 0, &[reference].into());
    assert!(waiting.ask(large, at(0)).unwrap().result.is_err());
    assert!(!waiting.starts.contains_key("g"));
}

#[test]
fn pods_that_use_up_the_nodes_budget_hold_up_no_ordinary_pod() {
    let pod = pod();
    let new = |budget: Arc<PodBudget>| Waiting::new(&pod, budget.variables.hold(), at(0));
    let mut greedy: Vec<_> = budgets(41).into_iter().map(new).collect();
    let mut ordinary = greedy.pop().unwrap();
    let served = greedy
        .iter_mut()
        .filter_map(|waiting| serve(waiting, "a", 1 << 20).ok());
    assert_eq!(served.count(), 31);
    assert!(greedy[39].trouble().unwrap().contains("waits for room"));
    serve(&mut ordinary, "a", 60_000).unwrap();

    greedy[0].note_creation("a");
    serve(&mut greedy[39], "a", 1 << 20).unwrap();
}

#[test]
fn only_the_try_after_a_failure_is_a_retry() {
    let pod = pod();
    let mut waiting = Waiting::new(&pod, budget().variables.hold(), at(0));
    let restart = question("a", 1);
    waiting.ask(restart.clone(), at(0));
    assert!(!answer_next(&mut waiting, at(0)).is_retry);
    waiting.settle(&restart, Err("no such key".into()), at(10));
    assert!(answer_next(&mut waiting, at(20)).is_retry);
    assert!(!answer_next(&mut waiting, at(30)).is_retry);
}
