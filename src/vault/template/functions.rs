//! The functions that templates may call. A piped value is the last argument. No error here quotes an argument.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::Engine;
use base64::engine::GeneralPurpose;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
use gotmpl::{TemplateError, Value};
use parking_lot::Mutex;
use regex_lite::Regex;

use super::bytes::{Bytes, to_text};
use super::values::string;
use super::{Call, Context, ExtraFile, Verb, tree, yaml};
use crate::vault::plan;

type Outcome = Result<Value, String>;
type Function = fn(&mut Context, &[Value]) -> Outcome;

const FUNCTIONS: &[(&str, Function)] = &[
    ("secret", secret),
    ("secrets", secrets),
    ("pkiCert", pki_cert),
    ("writeToFile", write_to_file),
    ("env", |c, a| texts(a).and_then(|[name]| variable(c, name, ""))),
    ("envOrDefault", |c, a| texts(a).and_then(|[name, default]| variable(c, name, default))),
    ("toJSON", |c, a| one(a).map(|v| string(&c.types.json(v, true, None)))),
    ("toJSONPretty", |c, a| one(a).map(|v| string(&c.types.json(v, true, Some(0))))),
    ("toUnescapedJSON", |c, a| one(a).map(|v| string(&c.types.json(v, false, None)))),
    ("toUnescapedJSONPretty", |c, a| one(a).map(|v| string(&c.types.json(v, false, Some(0))))),
    ("toYAML", |c, a| one(a).map(|v| string(&yaml::write(&c.types, v)))),
    ("parseJSON", parse_json),
    ("base64Encode", |_, a| encode(&BASE64_STANDARD, a)),
    ("base64Decode", |_, a| decode(&BASE64_STANDARD, a)),
    ("base64URLEncode", |_, a| encode(&BASE64_URL_SAFE, a)),
    ("base64URLDecode", |_, a| decode(&BASE64_URL_SAFE, a)),
    ("replaceAll", |_, a| texts(a).map(|[from, to, text]| string(&text.replace(from, to)))),
    ("regexReplaceAll", |_, a| texts(a).and_then(|[re, to, text]| Ok(string(&regex(re)?.replace_all(text, to))))),
    ("regexMatch", |_, a| texts(a).and_then(|[re, text]| Ok(Value::Bool(regex(re)?.is_match(text))))),
    // Go maps one character to one, so ß stays as it is.
    ("toUpper", |_, a| texts(a).map(|[text]| recase(text, |c| c.to_uppercase().collect()))),
    ("toLower", |_, a| texts(a).map(|[text]| recase(text, |c| c.to_lowercase().take(1).collect()))),
    ("trim", |_, a| texts(a).map(|[text]| string(text.trim()))),
    ("trimSpace", |_, a| texts(a).map(|[text]| string(text.trim()))),
    ("trimPrefix", |_, a| texts(a).map(|[prefix, text]| string(text.strip_prefix(prefix).unwrap_or(text)))),
    ("trimSuffix", |_, a| texts(a).map(|[suffix, text]| string(text.strip_suffix(suffix).unwrap_or(text)))),
    ("split", split),
    ("join", join),
    ("indent", indent),
    ("contains", |_, a| two(a).map(|(needle, haystack)| holds(haystack, needle))),
    ("in", |_, a| two(a).map(|(haystack, needle)| holds(haystack, needle))),
    (tree::FIELDS, fields),
];

pub fn exists(name: &str) -> bool {
    FUNCTIONS.iter().any(|(known, _)| *known == name)
}

pub fn install(engine: gotmpl::Template, context: &Arc<Mutex<Context>>) -> gotmpl::Template {
    FUNCTIONS.iter().fold(engine, |engine, &(name, function)| {
        let context = context.clone();
        engine.func(name, move |args| {
            let named = |why| if name == tree::FIELDS { why } else { format!("{name}: {why}") };
            function(&mut context.lock(), args).map_err(|why| TemplateError::Exec(named(why)))
        })
    })
}

fn miscount(wanted: usize, args: &[Value]) -> String {
    format!("takes {wanted} arguments, and got {}", args.len())
}

fn one(args: &[Value]) -> Result<&Value, String> {
    if let [value] = args { Ok(value) } else { Err(miscount(1, args)) }
}

fn two(args: &[Value]) -> Result<(&Value, &Value), String> {
    if let [first, second] = args { Ok((first, second)) } else { Err(miscount(2, args)) }
}

fn text(value: &Value) -> Result<&str, String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Nil => Err("needs a string, and got a key that is missing or null".into()),
        other => Err(format!("needs a string, and got a {}", other.type_name())),
    }
}

fn all_texts(args: &[Value]) -> Result<Vec<&str>, String> {
    args.iter().map(text).collect()
}

fn texts<const N: usize>(args: &[Value]) -> Result<[&str; N], String> {
    all_texts(args)?.try_into().map_err(|_| miscount(N, args))
}

/// The engine's form of a string, as text for Vault or for a file's name.
fn real(text: &str) -> String {
    String::from_utf8_lossy(&Bytes::from_text(text).0).into_owned()
}

fn fields(context: &mut Context, args: &[Value]) -> Outcome {
    let (base, names) = args.split_first().ok_or("no value")?;
    let (mut value, mut parent) = (base, None);
    for name in all_texts(names)? {
        value = match (value, parent) {
            (Value::Map(map), _) => match map.get(name) {
                Some(found) => found,
                None if context.types.is_struct(map) => return Err(format!("a secret has no field {name}")),
                None if context.strict => return Err(format!("the secret has no key {name:?}")),
                None => &Value::Nil,
            },
            (Value::Nil, None) if !context.strict => return Ok(Value::Nil),
            (Value::Nil, _) => {
                return Err(format!("cannot read .{name}: {:?} is missing or null", parent.unwrap_or(".")));
            }
            (other, _) => return Err(format!("cannot read .{name} of a {}", other.type_name())),
        };
        parent = Some(name);
    }
    Ok(value.clone())
}

/// The answer to a call. Without one the template ends here, and says what it needs.
fn ask(context: &mut Context, verb: Verb, path: &str, pairs: &[&str]) -> Outcome {
    let mut data = BTreeMap::new();
    for pair in pairs.iter().filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').ok_or("an argument after the path is not KEY=VALUE")?;
        data.insert(real(key.trim()), real(value.trim()));
    }
    let path = real(path.trim().trim_matches('/'));
    // As in a URL, so `a%20b` and `a b` are one secret.
    let call = Call { verb, path: percent_encoding::percent_decode_str(&path).decode_utf8_lossy().into(), data };
    let Some(index) = context.answers.iter().position(|(known, _)| *known == call) else {
        context.needs = Some(call);
        return Err("not fetched yet".into());
    };
    context.used.insert(index);
    context.types.read(&context.answers[index].1, false).ok_or_else(|| "Vault's answer is not JSON".into())
}

fn member(value: &Value, name: &str, otherwise: Value) -> Value {
    value.field(name).filter(|found| **found != Value::Nil).cloned().unwrap_or(otherwise)
}

fn secret(context: &mut Context, args: &[Value]) -> Outcome {
    let args = all_texts(args)?;
    let Some((path, pairs)) = args.split_first() else { return Ok(Value::Nil) };
    let answer = ask(context, if pairs.is_empty() { Verb::Read } else { Verb::Write }, path, pairs)?;
    let word = |of: &Value, name| member(of, name, string(""));
    let count = |of: &Value, name| Value::Int(word(of, name).as_str().and_then(|n| n.parse().ok()).unwrap_or(0));
    let list = |of: &Value, name| member(of, name, Value::List([].into()));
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

fn secrets(context: &mut Context, args: &[Value]) -> Outcome {
    let [path] = texts(args)?;
    let data = member(&ask(context, Verb::List, path, &[])?, "data", Value::Nil);
    let mut keys = items(data.field("keys"));
    keys.sort_unstable();
    Ok(Value::List(keys.into_iter().map(string).collect()))
}

fn pki_cert(context: &mut Context, args: &[Value]) -> Outcome {
    let args = all_texts(args)?;
    let Some((path, pairs)) = args.split_first() else { return Ok(Value::Nil) };
    let data = member(&ask(context, Verb::Issue, path, pairs)?, "data", Value::Nil);
    let pem = |text: &str| string(&format!("{}\n", text.trim()));
    let part = |name| data.field(name).and_then(Value::as_str).map_or(string(""), pem);
    let mut chain: Vec<_> = items(data.field("ca_chain")).into_iter().map(pem).collect();
    if chain.is_empty() {
        chain.push(part("issuing_ca"));
    }
    let mut parts = vec![
        ("Cert", part("certificate")),
        ("Key", part("private_key")),
        ("CA", part("issuing_ca")),
        ("CAChain", Value::List(chain.into())),
    ];
    parts.push(("Data", context.types.new_struct(parts.clone())));
    Ok(context.types.new_struct(parts))
}

/// The file is only handed back here. The daemon decides whether it may be written.
fn write_to_file(context: &mut Context, args: &[Value]) -> Outcome {
    let (path, user, group, mode, flags, content) = match all_texts(args)?[..] {
        [path, user, group, mode, content] => (path, user, group, mode, "", content),
        [path, user, group, mode, flags, content] => (path, user, group, mode, flags, content),
        _ => return Err(miscount(5, args)),
    };
    let id = |name: &str| match name {
        "" | "vault" => Ok(None),
        "root" => Ok(Some(0)),
        number => number
            .parse::<i32>()
            .ok()
            .and_then(|id| id.try_into().ok())
            .map(Some)
            .ok_or("give the user and the group as numbers"),
    };
    let mode = plan::mode(mode).ok_or("the mode is not octal")?;
    let mut file =
        ExtraFile { path: real(path), mode, user: id(user)?, group: id(group)?, content: Bytes::from_text(content) };
    if flags.contains("newline") {
        file.content.0.push(b'\n');
    }
    if let Some(index) = context.extra.iter().position(|earlier| earlier.path == file.path) {
        let earlier = context.extra.remove(index);
        if flags.contains("append") {
            file.content.0.splice(..0, earlier.content.0);
        }
    }
    if context.written + context.extra.len() >= crate::limits::VAULT_FILES {
        return Err(format!("more than {} files, the limit", crate::limits::VAULT_FILES));
    }
    context.extra.push(file);
    Ok(string(""))
}

/// The environment is made up: it has the three variables that the injector gives the agent.
fn variable(context: &mut Context, name: &str, default: &str) -> Outcome {
    match name {
        "NAMESPACE" => Ok(string(&context.namespace)),
        "POD_IP" | "HOST_IP" => Ok(member(&ask(context, Verb::Address, name, &[])?, "address", string(""))),
        _ => Ok(string(default)),
    }
}

fn parse_json(context: &mut Context, args: &[Value]) -> Outcome {
    let [json] = texts(args)?;
    context
        .types
        .read(&real(if json.is_empty() { "{}" } else { json }), true)
        .ok_or_else(|| "the text is not JSON".into())
}

fn encode(alphabet: &GeneralPurpose, args: &[Value]) -> Outcome {
    texts(args).map(|[text]| string(&alphabet.encode(Bytes::from_text(text).0)))
}

fn decode(alphabet: &GeneralPurpose, args: &[Value]) -> Outcome {
    let [text] = texts(args)?;
    let bytes = alphabet.decode(text.replace(['\r', '\n'], "")).map_err(|_| "the text is not base64")?;
    Ok(string(&to_text(&bytes)))
}

fn regex(pattern: &str) -> Result<Regex, String> {
    Regex::new(pattern).map_err(|error| error.to_string())
}

fn recase(text: &str, change: fn(char) -> Vec<char>) -> Value {
    string(&text.chars().map(|c| if let [one] = change(c)[..] { one } else { c }).collect::<String>())
}

fn split(_: &mut Context, args: &[Value]) -> Outcome {
    let [separator, text] = texts(args)?;
    let parts = text
        .trim()
        .split(separator)
        .filter(|part| !(part.is_empty() && (separator.is_empty() || text.trim().is_empty())));
    Ok(Value::List(parts.map(string).collect()))
}

fn join(_: &mut Context, args: &[Value]) -> Outcome {
    let (separator, Value::List(items)) = two(args)? else { return Err("needs a list".into()) };
    Ok(string(&all_texts(items)?.join(text(separator)?)))
}

fn indent(_: &mut Context, args: &[Value]) -> Outcome {
    let (width, lines) = two(args)?;
    let margin =
        " ".repeat(width.as_int().and_then(|n| u16::try_from(n).ok()).ok_or("needs a number of spaces")?.into());
    let indented = text(lines)?
        .split_inclusive('\n')
        .map(|line| if line == "\n" { line.into() } else { format!("{margin}{line}") });
    Ok(string(&indented.collect::<String>()))
}

fn holds(haystack: &Value, needle: &Value) -> Value {
    Value::Bool(match (haystack, needle) {
        (Value::List(items), _) => items.contains(needle),
        (Value::String(text), Value::String(part)) => text.contains(&**part),
        _ => false,
    })
}
