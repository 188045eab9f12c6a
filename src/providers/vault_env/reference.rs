//! Reads a variable's value that stands for a secret. Pure. No message here quotes the value.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex_lite::Regex;

use crate::providers::mistake::Mistake;
use crate::providers::vault::paths::clean;
use crate::providers::vault::template::{Call, Template, Verb};

/// As in bank-vaults, it ends at the first `}`, and takes one more if that comes next.
static INLINE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\$\{((?:>>)?(?:vault|bao):.*?\}?)\}").expect("the pattern is covered by a test")
});

/// A template with one of these words sees to a key that is missing.
static FALLBACK: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"[\s|({](default|coalesce|empty|ternary|all|any|if|with|range|or|and)[\s(}]")
        .expect("the pattern is covered by a test")
});

#[derive(Debug, PartialEq)]
pub(super) enum Part {
    Text(String),
    /// `key` is one of the secret's keys, or a template over all of them.
    Secret {
        call: Call,
        key: String,
    },
    /// The pod's own Vault token.
    Token,
}

impl Part {
    /// The key's template over this data, if the key is one.
    pub(super) fn template(&self, data: &str) -> Option<Template> {
        match self {
            Self::Secret { key, .. } if key.contains("${") => Some(Template {
                text: key.clone(),
                left: Some("${".into()),
                right: Some("}".into()),
                strict: !FALLBACK.is_match(key),
                dot: Some(data.into()),
                ..Template::default()
            }),
            _ => None,
        }
    }
}

/// The parts that the variable's real value is put together from.
pub(super) fn parse(name: &str, value: &str) -> Result<Vec<Part>, Mistake> {
    let parts = if INLINE.is_match(value) {
        inline(name, value)
    } else {
        whole(name, value).map(|part| vec![part])
    };
    parts.map_err(|why| why.within(name))
}

fn inline(name: &str, value: &str) -> Result<Vec<Part>, Mistake> {
    let mut parts = Vec::new();
    let mut found = INLINE.captures_iter(value);
    for text in INLINE.split(value) {
        if OPENINGS.iter().any(|opening| text.contains(opening)) {
            return Err(UNCLOSED.into());
        }
        parts.extend((!text.is_empty()).then(|| Part::Text(text.into())));
        if let Some(reference) = found.next() {
            parts.push(whole(name, &reference[1])?);
        }
    }
    Ok(parts)
}

const OPENINGS: [&str; 4] = ["${vault:", "${>>vault:", "${bao:", "${>>bao:"];
const UNCLOSED: &str = "a ${vault:…} has no } on its line";

/// Whether the variable stands for the pod's own token.
pub(super) fn is_token(name: &str, reference: &str) -> bool {
    matches!(
        (name, reference),
        ("VAULT_TOKEN", "vault:login") | ("BAO_TOKEN", "bao:login")
    )
}

fn whole(name: &str, reference: &str) -> Result<Part, Mistake> {
    if is_token(name, reference) {
        return Ok(Part::Token);
    }
    let of_write = reference.strip_prefix(">>");
    let is_write = of_write.is_some();
    let (scheme, rest) = of_write
        .unwrap_or(reference)
        .split_once(':')
        .filter(|(scheme, _)| matches!(*scheme, "vault" | "bao"))
        .ok_or(UNCLOSED)?;
    let version = rest.strip_prefix('v').and_then(|rest| rest.split_once(':'));
    if version.is_some_and(|(number, _)| number.parse::<u32>().is_ok()) {
        return Err(Mistake::needs_webhook(
            "Bookend does not decrypt transit ciphertext;",
        ));
    }
    let mut pieces = rest.splitn(3, '#');
    let path = pieces.next().unwrap_or_default();
    let key = pieces.next().filter(|key| !key.is_empty());
    let key = key.ok_or_else(|| {
        format!("it starts with {scheme}: but has no #KEY; to pass it as it is, write it another way, such as http://{scheme}:8200")
    })?;
    let call = match is_write {
        true => write(path, pieces.next())?,
        false => read(path, pieces.next())?,
    };
    Ok(Part::Secret {
        call,
        key: key.into(),
    })
}

fn checked_path(path: &str) -> Result<String, String> {
    let path = clean(path).filter(|path| !path.contains('?'));
    path.ok_or_else(|| "that is not a Vault path".into())
}

/// A read of the latest version equals a template's call for the same path.
pub(super) fn read(path: &str, version: Option<&str>) -> Result<Call, String> {
    let path = checked_path(path)?;
    let version = version.map_or(Ok(0), str::parse::<i64>);
    let version = version.map_err(|_| "what follows the key's # is not a version's number")?;
    Ok(Call {
        verb: Verb::Read,
        path: if version > 0 {
            format!("{path}?version={version}")
        } else {
            path
        },
        data: BTreeMap::new(),
    })
}

fn write(path: &str, body: Option<&str>) -> Result<Call, String> {
    let body = serde_json::from_str(body.unwrap_or("{}"));
    let body = body.map_err(|_| "what follows the key's # is not a JSON object")?;
    Ok(Call::write(checked_path(path)?, body))
}

/// What holds for any value: there is no panic, no reference is left as text, and no path climbs.
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) fn check_properties(value: &str) {
    let parts = match parse("NAME", value) {
        Ok(parts) => parts,
        Err(Mistake { why, .. }) => return assert!(why.starts_with("NAME: "), "{why}"),
    };
    assert!(crate::model::pod::is_reference(value));
    assert!(parts.iter().any(|part| matches!(part, Part::Secret { .. })));
    for part in parts {
        match part {
            Part::Text(text) => assert!(value.contains(&text) && !text.contains("${vault:")),
            Part::Secret { call, .. } => assert!(call.path.split('/').all(|part| part != "..")),
            Part::Token => panic!("only a token's variable gets the token"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::text;

    fn shown(name: &str, value: &str) -> String {
        let show = |part: Part| match part {
            Part::Text(text) => text,
            Part::Token => "<token>".into(),
            Part::Secret { call, key } if call.verb == Verb::Read => {
                format!("<{} {key}>", call.path)
            }
            Part::Secret { call, key } => format!("<{} {} {key}>", call.path, call.body()),
        };
        parse(name, value).map_or_else(
            |mistake| mistake.why,
            |parts| parts.into_iter().map(show).collect(),
        )
    }

    #[test]
    fn each_form_of_reference_is_read() {
        assert_eq!(shown("VAULT_TOKEN", "vault:login"), "<token>");
        assert_eq!(shown("BAO_TOKEN", "bao:login"), "<token>");
        for (value, want) in [
            ("bao:kv/data/a#k", "<kv/data/a k>"),
            ("x${>>bao:a#k}", "x<a {} k>"),
            ("bao:login", "A: it starts with bao: but has no #KEY*"),
            ("vault:kv/data/a#k", "<kv/data/a k>"),
            ("vault:/kv/data/a#k#3", "<kv/data/a?version=3 k>"),
            ("vault:kv/data/a#k#-1", "<kv/data/a k>"),
            (
                "vault:a#${.u}:${.p | urlquery}",
                "<a ${.u}:${.p | urlquery}>",
            ),
            (">>vault:a#k", "<a {} k>"),
            (
                r##">>vault:a#k#{"n":1,"t":"#"}"##,
                r##"<a {"n":1,"t":"#"} k>"##,
            ),
            ("pg://${vault:a#u}:${vault:a#p}@h", "pg://<a u>:<a p>@h"),
            ("x${vault:a#${.p | upper}}y", "x<a ${.p | upper}>y"),
            (r#"${>>vault:a#k#{"t":"x"}}!"#, r#"<a {"t":"x"} k>!"#),
            ("vault:8200", "A: it starts with vault: but has no #KEY*"),
            ("vault:login", "A: it starts with vault: but has no #KEY*"),
            ("vault:v1:abc=", "A: Bookend does not decrypt*"),
            ("vault:a/../b#k", "A: that is not a Vault path"),
            ("vault:a?list=true#k", "A: that is not a Vault path"),
            ("vault:a#k#two", "A: * not a version's number"),
            (">>vault:a#k#[1]", "A: * not a JSON object"),
            ("x${vault:a#k\n}", "A: * has no } on its line"),
            ("${vault:a#k} ${vault:b#k", "A: * has no } on its line"),
        ] {
            let got = shown("A", value);
            assert!(text::matches(want, &got), "{value}: {got}");
        }
    }

    const PIECES: [&str; 15] = [
        "bao:", "vault:", "${vault:", ">>", "${", "}", "#", "a", "a#k}", "/", "..", "{", "\n", "1",
        "é",
    ];

    proptest! {
        #![proptest_config(crate::seeded(3000))]

        #[test]
        fn any_value_keeps_the_properties(pieces in prop::collection::vec(prop::sample::select(&PIECES[..]), 0..10)) {
            check_properties(&pieces.concat());
        }

        #[test]
        fn the_text_around_a_reference_stays(before in "[^$]*", after in "([^$}][^$]*)?") {
            assert_eq!(shown("A", &format!("{before}${{vault:a#k}}{after}")), format!("{before}<a k>{after}"));
        }
    }
}
