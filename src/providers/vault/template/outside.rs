//! The functions that reach outside the template: to Vault, to the environment and to files. They only note what they need.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use gotmpl::Value;
use regex_lite::Regex;

use super::arguments::{Outcome, all_texts, miscount, texts};
use super::bytes::{Bytes, real, to_text};
use super::values::string;
use super::{Call, Context, ExtraFile, Template, Verb};
use crate::model::text;
use crate::providers::vault::paths;

/// The answer to a call. Without one the template ends here, and says what it needs.
fn ask(context: &mut Context, verb: Verb, path: &str, pairs: &[&str]) -> Outcome {
    let mut data = BTreeMap::new();
    for pair in pairs.iter().filter(|pair| !pair.is_empty()) {
        let (key, value) = pair
            .split_once('=')
            .ok_or("an argument after the path is not KEY=VALUE")?;
        data.insert(real(key.trim()), real(value.trim()));
    }
    let path = real(path.trim().trim_matches('/'));
    // As in a URL, so `a%20b` and `a b` are one secret.
    let call = Call {
        verb,
        path: percent_encoding::percent_decode_str(&path)
            .decode_utf8_lossy()
            .into(),
        data,
    };
    answer_to(context, call)
}

fn answer_to(context: &mut Context, call: Call) -> Outcome {
    let Some(index) = context.answers.iter().position(|(known, _)| *known == call) else {
        context.needs = Some(call);
        return Err("not fetched yet".into());
    };
    context.used.insert(index);
    if let Some(answer) = context.parsed.get(&index) {
        return Ok(answer.clone());
    }
    let answer = context
        .types
        .read(&context.answers[index].1, false)
        .ok_or("Vault's answer is not JSON")?;
    context.parsed.insert(index, answer.clone());
    Ok(answer)
}

fn member(value: &Value, name: &str, otherwise: Value) -> Value {
    value
        .field(name)
        .filter(|found| **found != Value::Nil)
        .cloned()
        .unwrap_or(otherwise)
}

pub(super) fn secret(context: &mut Context, args: &[Value]) -> Outcome {
    let args = all_texts(args)?;
    let Some((path, pairs)) = args.split_first() else {
        return Ok(Value::Nil);
    };
    let answer = ask(
        context,
        if pairs.is_empty() {
            Verb::Read
        } else {
            Verb::Write
        },
        path,
        pairs,
    )?;
    let word = |of: &Value, name| member(of, name, string(""));
    let count = |of: &Value, name| {
        Value::Int(
            word(of, name)
                .as_str()
                .and_then(|n| n.parse().ok())
                .unwrap_or(0),
        )
    };
    let none = context.types.nil_list();
    let list = |of: &Value, name| member(of, name, none.clone());
    let map = |of: &Value, name| member(of, name, Value::Map(Arc::default()));
    let renewable = |of: &Value| member(of, "renewable", Value::Bool(false));
    let types = &mut context.types;
    let present = |name| answer.field(name).filter(|found| found.is_truthy());
    let auth = present("auth").map(|auth| {
        types.new_struct(vec![
            ("ClientToken", word(auth, "client_token")),
            ("Accessor", word(auth, "accessor")),
            ("Policies", list(auth, "policies")),
            ("Metadata", map(auth, "metadata")),
            ("LeaseDuration", count(auth, "lease_duration")),
            ("Renewable", renewable(auth)),
        ])
    });
    let wrap = present("wrap_info").map(|wrap| {
        types.new_struct(vec![
            ("Token", word(wrap, "token")),
            ("TTL", count(wrap, "ttl")),
            ("CreationTime", word(wrap, "creation_time")),
            ("WrappedAccessor", word(wrap, "wrapped_accessor")),
        ])
    });
    Ok(types.new_struct(vec![
        ("RequestID", word(&answer, "request_id")),
        ("LeaseID", word(&answer, "lease_id")),
        ("LeaseDuration", count(&answer, "lease_duration")),
        ("Renewable", renewable(&answer)),
        ("Data", map(&answer, "data")),
        ("Warnings", list(&answer, "warnings")),
        ("Auth", auth.unwrap_or(Value::Nil)),
        ("WrapInfo", wrap.unwrap_or(Value::Nil)),
    ]))
}

fn items(value: Option<&Value>) -> Vec<&str> {
    match value {
        Some(Value::List(items)) => items.iter().filter_map(Value::as_str).collect(),
        _ => Vec::new(),
    }
}

pub(super) fn secrets(context: &mut Context, args: &[Value]) -> Outcome {
    let [path] = texts(args)?;
    let data = if path.is_empty() {
        Value::Nil
    } else {
        member(&ask(context, Verb::List, path, &[])?, "data", Value::Nil)
    };
    let mut keys = items(data.field("keys"));
    keys.sort_unstable();
    Ok(if keys.is_empty() {
        context.types.nil_list()
    } else {
        Value::List(keys.into_iter().map(string).collect())
    })
}

/// The first block of this kind. With `format=pem_bundle`, Vault puts the private key in with the certificate.
fn pem_block(text: &str, kind: &str) -> Option<Value> {
    let ending = format!("{kind}-----");
    let mut lines = text
        .lines()
        .skip_while(|line| !(line.starts_with("-----BEGIN") && line.ends_with(&ending)));
    let mut block = String::new();
    loop {
        let line = lines.next()?;
        block.extend([line, "\n"]);
        if line.starts_with("-----END") {
            return Some(string(&block));
        }
    }
}

pub(super) fn pki_cert(context: &mut Context, args: &[Value]) -> Outcome {
    let args = all_texts(args)?;
    let Some((path, pairs)) = args.split_first() else {
        return Ok(Value::Nil);
    };
    let data = member(&ask(context, Verb::Issue, path, pairs)?, "data", Value::Nil);
    let part = |name, kind| {
        data.field(name)
            .and_then(Value::as_str)
            .and_then(|text| pem_block(text, kind))
    };
    let authority = part("issuing_ca", "CERTIFICATE");
    let chain = items(data.field("ca_chain"));
    let mut chain: Vec<_> = chain
        .into_iter()
        .filter_map(|text| pem_block(text, "CERTIFICATE"))
        .collect();
    if chain.is_empty() {
        chain.extend(authority.clone());
    }
    let mut parts = vec![
        (
            "Cert",
            part("certificate", "CERTIFICATE")
                .ok_or("Vault's answer holds no certificate in PEM")?,
        ),
        (
            "Key",
            part("private_key", "PRIVATE KEY").unwrap_or_else(|| string("")),
        ),
        ("CA", authority.unwrap_or_else(|| string(""))),
        ("CAChain", Value::List(chain.into())),
    ];
    parts.push(("Data", context.types.new_struct(parts.clone())));
    Ok(context.types.new_struct(parts))
}

/// `None` for the agent's own user or group.
pub(super) fn owner_id(name: &str) -> Result<Option<u32>, String> {
    match name {
        "" | "vault" => Ok(None),
        "root" => Ok(Some(0)),
        number => {
            let id = number.parse::<i32>().ok().and_then(|id| id.try_into().ok());
            id.map(Some)
                .ok_or_else(|| "give the user and the group as numbers".into())
        }
    }
}

/// The file is only handed back here. The daemon decides whether it may be written.
pub(super) fn write_to_file(context: &mut Context, args: &[Value]) -> Outcome {
    let (path, user, group, mode, flags, content) = match all_texts(args)?[..] {
        [path, user, group, mode, content] => (path, user, group, mode, "", content),
        [path, user, group, mode, flags, content] => (path, user, group, mode, flags, content),
        _ => return Err(miscount(5, args)),
    };
    let mode = paths::mode(mode).ok_or("the mode is not octal")?;
    let mut file = ExtraFile {
        path: real(path),
        mode,
        user: owner_id(user)?,
        group: owner_id(group)?,
        content: Bytes::from_text(content),
    };
    if flags.contains("newline") {
        file.content.0.push(b'\n');
    }
    if let Some(index) = context
        .extra
        .iter()
        .position(|earlier| earlier.path == file.path)
    {
        let earlier = context.extra.remove(index);
        if flags.contains("append") {
            file.content.0.splice(..0, earlier.content.0);
        }
    }
    if context.written + context.extra.len() >= crate::model::limits::VAULT_FILES {
        return Err(format!(
            "more than {} files, the limit",
            crate::model::limits::VAULT_FILES
        ));
    }
    context.extra.push(file);
    Ok(string(""))
}

/// The daemon finds the path in the agent's view, and never on the host.
pub(super) fn file(context: &mut Context, args: &[Value]) -> Outcome {
    let [path] = texts(args)?;
    if path.is_empty() {
        return Ok(string(""));
    }
    let call = Call {
        verb: Verb::Address,
        path: format!("/{}", real(path.trim().trim_start_matches('/'))),
        data: BTreeMap::new(),
    };
    let encoded = member(&answer_to(context, call)?, "data", Value::Nil);
    let content = Bytes::try_from(encoded.as_str().unwrap_or_default().to_owned());
    Ok(string(&to_text(
        &content.map_err(|_| "the file's content is damaged")?.0,
    )))
}

pub(super) fn must_variable(context: &mut Context, args: &[Value]) -> Outcome {
    let [name] = texts(args)?;
    let value = Some(variable(context, name, "")?).filter(Value::is_truthy);
    value.ok_or_else(|| {
        format!(
            "the variable is empty; templates see only {}",
            VARIABLES.join(", ")
        )
    })
}

const VARIABLES: [&str; 4] = ["NAMESPACE", "HOSTNAME", "POD_IP", "HOST_IP"];

/// A warning for each variable that the template reads and that is always empty.
///
/// This searches the text, because the daemon parses no template outside the renderer.
pub(crate) fn unset_variables(template: &Template) -> Vec<String> {
    static CALL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"\benv\s+["`](\w+)["`]|["`](\w+)["`]\s*\|\s*env\b"#)
            .expect("the pattern is covered by a test")
    });
    let names = CALL
        .captures_iter(&template.text)
        .filter_map(|call| Some(call.get(1).or(call.get(2))?.as_str()));
    let unset: BTreeSet<_> = names.filter(|name| !VARIABLES.contains(name)).collect();
    let warning = |name| {
        format!(
            "{}: env {} is empty; templates see only {}",
            template.name,
            text::quote(name),
            VARIABLES.join(", ")
        )
    };
    unset.into_iter().map(warning).collect()
}

/// The environment is made up: it has only `VARIABLES`, as the agent would have them.
pub(super) fn variable(context: &mut Context, name: &str, default: &str) -> Outcome {
    match name {
        "NAMESPACE" => Ok(string(&context.namespace)),
        "HOSTNAME" => Ok(string(&context.hostname)),
        "POD_IP" | "HOST_IP" => Ok(member(
            &ask(context, Verb::Address, name, &[])?,
            "address",
            string(""),
        )),
        _ => Ok(string(default)),
    }
}
