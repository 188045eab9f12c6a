use super::*;
use crate::model::pod::Syntax;
use crate::model::pod::tests::from_yaml;
use crate::model::time::Moment;
use crate::providers::vault::secrets::Target;
use crate::providers::vault::template::{Job, render};

fn answer(call: &Call) -> Result<String, Unanswered> {
    let large = "x".repeat(limits::VARIABLE_BYTES - 3);
    let data = match call.path.as_str() {
        "kv2" => {
            r#"{"data": {"p": "a \"b\"\n", "n": 1.10, "t": true, "z": null, "OWN": "1"}, "metadata": {}}"#
        }
        "kv1" => r#"{"data": "d", "list": [1], "nul": "a\u0000"}"#,
        "large" => &format!(r#"{{"k": "{large}"}}"#),
        "marks" => r#"{"k": "\u003cnil\u003e"}"#,
        "dash" => r#"{"-PATH": ""}"#,
        path => {
            return Err(Unanswered {
                why: format!("cannot get {path}"),
                is_missing: path == "gone",
            });
        }
    };
    Ok(format!(r#"{{"data": {data}}}"#))
}

fn outcome(name: &str, value: &str, from_path: &str, ignores_missing: bool) -> String {
    let settings = Settings {
        ignores_missing,
        from_paths: Vec::from_iter(reference::read(from_path, None)),
        ..Settings::default()
    };
    let question = Question::about(
        Syntax::Vault,
        "app",
        0,
        &[(name.into(), value.into())].into(),
    );
    let wanted = Wanted::new(&question, &settings).unwrap();
    let reply = Reply {
        answers: wanted
            .calls()
            .into_iter()
            .map(|call| (call.clone(), answer(&call)))
            .collect(),
        token: "s.token".into(),
        target: Target {
            address: "https://v".parse().unwrap(),
            namespace: String::new(),
            skip_verify: false,
        },
        until: Moment(0),
    };
    let values = wanted.with(&reply);
    let job = Job {
        templates: values.templates().unwrap(),
        ..Job::default()
    };
    let results = render(&job).unwrap().results;
    let rendered: Vec<_> = job.templates.into_iter().zip(results).collect();
    let variables = values.variables(&from_yaml("env: [{name: OWN}]"), &rendered);
    let show = |(name, value): (String, String)| format!("{name}={value};");
    variables.map_or_else(
        |why| why,
        |variables| variables.into_iter().map(show).collect(),
    )
}

#[test]
fn a_variable_gets_its_secret_or_is_named_in_the_failure() {
    for (value, want) in [
        ("vault:kv2#p", "A=a \"b\"\n;"),
        (
            "${vault:kv2#n} ${vault:kv2#t} ${vault:kv2#z}.",
            "A=1.10 true .;",
        ),
        ("vault:kv1#data", "A=d;"),
        (
            "vault:kv2#${.p | trim | urlquery}:${.t}",
            "A=a+%22b%22:true;",
        ),
        ("vault:kv1#${.list | toJson}", "A=[1];"),
        ("vault:kv2#${.nope}", "A: its template fails*"),
        (
            "vault:kv2#${fail .p}",
            "A: its template fails; check its keys against the secret's, and run bookend explain",
        ),
        ("vault:kv2#${env \"HOME\"}", "A: its template fails*"),
        ("vault:kv2#nope", "A: kv2 has no key \"nope\""),
        (
            "vault:kv1#list",
            "A: the key \"list\" holds a map or a list*",
        ),
        ("vault:kv1#nul", "A: its value holds a NUL*"),
        ("vault:large#k", "A=xxx*"),
        (
            "y${vault:large#k}",
            "A: its value is over the 131072 bytes*",
        ),
        ("vault:gone#k", "A: cannot get gone"),
    ] {
        let got = outcome("A", value, "", false);
        assert!(
            text::matches(want, &got),
            "{value}: {}",
            text::clip(&got, 200)
        );
    }
}

#[test]
fn a_template_can_see_to_a_missing_key_and_never_passes_on_gos_mark_for_one() {
    for (template, want) in [
        (r#"kv2#${.port | default "5432"}"#, "A=5432;"),
        (r#"kv2#${default "5432" .port}"#, "A=5432;"),
        (r#"kv2#${.n | default "5432"}"#, "A=1.10;"),
        ("kv2#${coalesce .port .t}", "A=true;"),
        ("kv2#${or .port .t}", "A=true;"),
        ("kv2#h${if .port}:${.port}${end}", "A=h;"),
        ("kv2#h${with .port}:${.}${end}", "A=h;"),
        ("kv2#${.nope | quote}", "A: its template fails*"),
        ("kv2#${.z}", "A: its template fails*"),
        ("kv2#${or .a .t}${.nope}", "A: its template fails*"),
        (
            "kv2#${or .a .t}${.nope | urlquery}",
            "A: its template fails*",
        ),
        ("kv2#${or .a .t}${print .nope}", "A: its template fails*"),
        ("marks#${.k}", "A=<nil>;"),
    ] {
        let got = outcome("A", &format!("vault:{template}"), "", false);
        assert!(text::matches(want, &got), "{template}: {got}");
    }
}

#[test]
fn a_missing_secret_that_is_allowed_leaves_no_reference_behind() {
    assert_eq!(outcome("A", "x${vault:gone#k}", "gone", true), "A=;");
    assert_eq!(
        outcome("A", "vault:denied#k", "", true),
        "A: cannot get denied"
    );
}

#[test]
fn a_path_gives_each_key_that_the_container_does_not_set() {
    assert_eq!(
        outcome("p", "vault:kv1#data", "kv2", false),
        "n=1.10;p=d;t=true;z=;"
    );
    assert!(outcome("p", "vault:kv1#data", "dash", false).contains("cannot be a variable's name"));
}

#[test]
fn the_token_comes_with_its_server() {
    assert_eq!(
        outcome("VAULT_TOKEN", "vault:login", "", false),
        "VAULT_ADDR=https://v;VAULT_TOKEN=s.token;"
    );
}
