//! The list `providers`: identities that the operator defines. `docs/providers.md` describes the keys.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};
use serde::Deserialize;
use serde_json::Value;

use super::{Config, Namespaces, Span};
use crate::model::{limits, text};

/// The values that every definition has.
pub(crate) const TOKEN: &str = "token";
pub(crate) const NAMESPACE: &str = "namespace";
pub(crate) const ACCOUNT: &str = "serviceAccount";
/// The annotations that every definition has.
pub(crate) const SKIP: &str = "skip-containers";
pub(crate) const EXPIRATION: &str = "token-expiration";

/// A provider's name is also that of its record in the state folder, and a label in the metrics.
const TAKEN_NAMES: &str =
    "azure aws gcp vault vault-* example none order pod sandbox sidecars start stop-* *-token";
/// What the built-in providers and Kubernetes mount, but for `aws.mountPath`.
const TAKEN_PATHS: [&str; 7] = [
    "/var/run/secrets/kubernetes.io",
    "/var/run/secrets/azure",
    "/var/run/secrets/sts.googleapis.com",
    "/var/run/secrets/gcloud",
    "/var/run/secrets/workload-identity",
    "/vault/secrets",
    "/openbao/secrets",
];
/// These are taken only while the clouds' secrets are on, since earlier releases left them free.
pub(crate) const SECRETS_NAMES: [&str; 2] = ["secret-env", "secret-files"];
pub(crate) const SECRET_FILES_PATH: &str = "/var/run/secrets/bookend";

static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{([^}]*)\}").expect("the pattern is covered by a test"));

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(
    default,
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "a section of keys"
)]
pub struct Definition {
    pub(crate) name: String,
    pub(crate) namespaces: Namespaces,
    pub(crate) prefix: String,
    pub(crate) values: BTreeMap<String, Setting>,
    pub(crate) token: Token,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) files: BTreeMap<String, File>,
    pub(crate) unless_volume: Option<String>,
}

/// One of the ServiceAccount's annotations.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "`pattern` and `default`, or {}"
)]
pub(crate) struct Setting {
    pub pattern: Option<String>,
    pub default: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, expecting = "a section of keys")]
pub(crate) struct Token {
    pub audience: String,
    pub expiration: Option<Span>,
    pub path: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, expecting = "`json` or `text`")]
pub(crate) struct File {
    pub json: Option<Value>,
    pub text: Option<String>,
}

impl Setting {
    /// The pattern has to match all of the value.
    pub(crate) fn accepts(&self, value: &str) -> Result<bool, regex_lite::Error> {
        let Some(pattern) = &self.pattern else {
            return Ok(true);
        };
        Regex::new(pattern)?;
        Ok(Regex::new(&format!("^(?:{pattern})$"))?.is_match(value))
    }
}

impl Token {
    /// The whole folder is mounted, because the token is replaced by a rename.
    pub(crate) fn folder(&self) -> &str {
        self.path.rsplit_once('/').map_or("", |(folder, _)| folder)
    }
}

impl File {
    /// In JSON, a value is put inside a string before that is written out. So no value can add a key.
    pub(crate) fn content(&self, value_of: &mut dyn FnMut(&str) -> String) -> String {
        match &self.json {
            Some(json) => fill_json(json, value_of).to_string(),
            None => fill(self.text.as_deref().unwrap_or_default(), value_of),
        }
    }
}

/// Replaces each `${NAME}`. What is put in is not looked at again.
pub(crate) fn fill(text: &str, value_of: &mut dyn FnMut(&str) -> String) -> String {
    let replace = |found: &Captures<'_>| value_of(&found[1]);
    PLACEHOLDER.replace_all(text, replace).into_owned()
}

fn fill_json(json: &Value, value_of: &mut dyn FnMut(&str) -> String) -> Value {
    match json {
        Value::String(text) => fill(text, value_of).into(),
        Value::Array(items) => items.iter().map(|item| fill_json(item, value_of)).collect(),
        Value::Object(members) => members
            .iter()
            .map(|(key, member)| (key.clone(), fill_json(member, value_of)))
            .collect(),
        other => other.clone(),
    }
}

/// Each key, with what is wrong with it.
pub(super) fn mistakes(config: &Config) -> Vec<(String, String)> {
    let built_in = TAKEN_PATHS
        .into_iter()
        .chain([config.aws.mount_path.as_str()])
        .chain(config.has_cloud_secrets().then_some(SECRET_FILES_PATH));
    let mut checker = Checker {
        claims: built_in
            .map(|path| (plain(path), "Bookend or Kubernetes".into()))
            .collect(),
        ..Checker::default()
    };
    for (index, definition) in config.providers.iter().enumerate() {
        checker.entry = format!("providers[{index}]");
        checker.name(definition, &config.providers[..index]);
        if config.has_cloud_secrets() && SECRETS_NAMES.contains(&definition.name.as_str()) {
            let why = "is taken while the clouds' secrets are on".into();
            checker.found.push((format!("{}.name", checker.entry), why));
        }
        checker.values(definition);
        checker.token(definition);
        checker.variables(definition);
        checker.files(definition);
    }
    checker.found
}

/// In nearly every image /var/run is a link to /run.
fn plain(path: &str) -> PathBuf {
    match Path::new(path).strip_prefix("/var/run") {
        Ok(rest) => Path::new("/run").join(rest),
        Err(_) => path.into(),
    }
}

fn is_whole_path(path: &str) -> bool {
    let Some(rest) = path.strip_prefix('/') else {
        return false;
    };
    rest.split('/')
        .all(|part| !matches!(part, "" | "." | "..") && !part.contains(char::is_control))
}

fn is_made_of(word: &str, others: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && word
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

#[derive(Default)]
struct Checker {
    /// The key of the definition at hand.
    entry: String,
    /// The paths that are mounted so far, each with its owner.
    claims: Vec<(PathBuf, String)>,
    found: Vec<(String, String)>,
}

impl Checker {
    fn note(&mut self, key: &str, why: impl Into<String>) {
        self.found
            .push((format!("{}.{key}", self.entry), why.into()));
    }

    fn name(&mut self, definition: &Definition, earlier: &[Definition]) {
        let name = &definition.name;
        if !is_made_of(name, "-") || name.len() > 40 || *name != name.to_lowercase() {
            self.note(
                "name",
                "must have 1 to 40 lower-case letters, digits and dashes",
            );
        } else if TAKEN_NAMES
            .split(' ')
            .any(|taken| text::matches(taken, name))
        {
            self.note("name", format!("{name} is one of Bookend's own names"));
        } else if earlier.iter().any(|other| other.name == *name) {
            self.note("name", format!("an earlier provider is named {name} too"));
        }
        if !is_made_of(&definition.prefix, "-.") {
            self.note(
                "prefix",
                "must be a name such as acme.example, with no slash",
            );
        }
    }

    fn values(&mut self, definition: &Definition) {
        if definition
            .values
            .values()
            .all(|setting| setting.default.is_some())
        {
            self.note(
                "values",
                "needs a value with no default, which turns the provider on; write NAME: {}",
            );
        }
        for (name, setting) in &definition.values {
            let key = format!("values.{name}");
            if [TOKEN, NAMESPACE, ACCOUNT, SKIP, EXPIRATION].contains(&name.as_str()) {
                self.note(&key, "every provider has this already; choose another name");
            } else if !is_made_of(name, "-_.") {
                self.note(&key, "cannot be the end of an annotation's key");
            }
            match setting.accepts(setting.default.as_deref().unwrap_or_default()) {
                Err(error) => self.note(&format!("{key}.pattern"), error.to_string()),
                Ok(false) if setting.default.is_some() => {
                    self.note(&format!("{key}.default"), "does not match the pattern")
                }
                Ok(_) => {}
            }
        }
    }

    fn token(&mut self, Definition { token, .. }: &Definition) {
        if token.audience.trim().is_empty() || token.audience.contains("kubernetes.default") {
            self.note(
                "token.audience",
                "must be set, and must not be the API server's own",
            );
        }
        if token
            .expiration
            .is_some_and(|life| !limits::TOKEN_SECONDS.contains(&life.0.as_secs()))
        {
            self.note(
                "token.expiration",
                "must be at least 10m, and at most 2^32 seconds",
            );
        }
        let depth = Path::new(token.folder())
            .components()
            .filter(|part| matches!(part, Component::Normal(_)));
        if is_whole_path(&token.path) && depth.count() >= 2 {
            self.claim("token.path", token.folder());
        } else {
            self.note(
                "token.path",
                "must be a file in a folder of its own, such as /var/run/secrets/acme/token",
            );
        }
    }

    fn variables(&mut self, definition: &Definition) {
        for (name, value) in &definition.env {
            let key = format!("env.{name}");
            if !is_made_of(name, "_.-") || value.contains('\0') {
                self.note(&key, "cannot be a variable");
            }
            fill(value, &mut |name| self.placeholder(&key, name, definition));
        }
    }

    fn files(&mut self, definition: &Definition) {
        for (path, file) in &definition.files {
            let key = format!("files.{path}");
            if file.json.is_some() == file.text.is_some() {
                self.note(&key, "needs either json or text");
            }
            if file
                .content(&mut |name| self.placeholder(&key, name, definition))
                .len()
                > limits::SMALL_FILE_BYTES
            {
                self.note(
                    &key,
                    format!("is over the limit of {} bytes", limits::SMALL_FILE_BYTES),
                );
            }
            let is_beside_token = path
                .rsplit_once('/')
                .is_some_and(|(folder, _)| folder == definition.token.folder());
            if !is_whole_path(path) {
                self.note(&key, "must be a whole path, from /");
            } else if !is_beside_token || *path == definition.token.path {
                self.claim(&key, path);
            }
        }
    }

    fn placeholder(&mut self, key: &str, name: &str, definition: &Definition) -> String {
        let own = definition.values.keys().map(String::as_str);
        let known: Vec<_> = own.chain([TOKEN, NAMESPACE, ACCOUNT]).collect();
        if !known.contains(&name) {
            self.note(
                key,
                format!(
                    "${{{}}} is none of {}",
                    text::clip(name, 60),
                    known.join(", ")
                ),
            );
        }
        String::new()
    }

    fn claim(&mut self, key: &str, path: &str) {
        let wanted = plain(path);
        let overlaps = |(taken, _): &&(PathBuf, String)| {
            taken.starts_with(&wanted) || wanted.starts_with(taken)
        };
        match self.claims.iter().find(overlaps) {
            Some((taken, owner)) => {
                let why = format!("{path} overlaps {}, which {owner} mounts", taken.display());
                self.note(key, why);
            }
            None => self.claims.push((wanted, self.entry.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::model::config::parse;

    const SOUND: [&str; 4] = [
        "name: acme",
        "prefix: acme.example",
        "values: {role: {}}",
        "token: {audience: a, path: /run/acme/token}",
    ];

    /// A list with the sound definition, in which `line` replaces the one with its key or comes last.
    fn list_with(line: &str) -> String {
        let key = line.split(':').next().unwrap();
        let others = SOUND.into_iter().filter(|sound| !sound.starts_with(key));
        format!(
            "providers:\n  - {}\n",
            Vec::from_iter(others.chain([line])).join("\n    ")
        )
    }

    #[test]
    fn a_mistake_is_reported_with_its_key_and_line() {
        parse(list_with("env: {A: '${role} ${token}'}").as_bytes()).unwrap();
        for (line, want) in [
            ("name: Acme", "line 5: providers[0].name: must have"),
            ("name: vault-env", "one of Bookend's own names"),
            ("prefix: a/b", "line 5: providers[0].prefix"),
            (
                "values: {role: {default: r}}",
                "needs a value with no default",
            ),
            ("values: {role: }", "write NAME: {}"),
            (
                "values: {token: {}}",
                "values.token: every provider has this",
            ),
            (
                "values: {role: {pattern: 'a)|(b'}}",
                "values.role.pattern: ",
            ),
            (
                "values: {role: {}, b: {pattern: a, default: ab}}",
                "does not match",
            ),
            (
                "token: {path: /run/acme/token}",
                "token.audience: must be set",
            ),
            (
                "token: {audience: 'https://kubernetes.default.svc', path: /a/b/c}",
                "API server's own",
            ),
            (
                "token: {audience: a, path: /etc/token}",
                "a folder of its own",
            ),
            (
                "token: {audience: a, path: /a/b/../token}",
                "a folder of its own",
            ),
            (
                "token: {audience: a, path: /run/secrets/token}",
                "overlaps /run/secrets/kubernetes.io",
            ),
            (
                "token: {audience: a, path: /a/b/c, expiration: 1m}",
                "at least 10m",
            ),
            (
                "token: {audiense: a}",
                "line 5: providers[0].token.audiense: unknown key; did you mean audience?",
            ),
            (
                "env: {A: '${rol}'}",
                "line 6: providers[0].env.A: ${rol} is none of role, token",
            ),
            ("env: {A=B: c}", "cannot be a variable"),
            ("env: {A: 1}", "put it in quotes"),
            (
                "files: {/a/b.json: {json: {k: ['${x}']}}}",
                "line 6: providers[0].files./a/b.json: ${x} is none",
            ),
            ("files: {/a/b: {}}", "either json or text"),
            (
                "files: {/run/acme/token: {text: t}}",
                "which providers[0] mounts",
            ),
            (
                "namespaces: []",
                "providers[0].namespaces: is an empty list",
            ),
        ] {
            let error = parse(list_with(line).as_bytes()).unwrap_err().to_string();
            assert!(error.contains(want), "{line}: {error}");
        }
    }

    #[test]
    fn two_providers_may_not_claim_one_name_or_path() {
        let second = list_with("token: {audience: a, path: /var/run/acme/deeper/token}");
        let both = list_with(SOUND[0]) + second.trim_start_matches("providers:\n");
        let error = parse(both.as_bytes()).unwrap_err().to_string();
        assert!(
            error.contains("line 6: providers[1].name: an earlier provider"),
            "{error}"
        );
        assert!(
            error.contains("overlaps /run/acme, which providers[0] mounts"),
            "{error}"
        );
    }
}
