//! Puts Vault's answers in the place of a container's references. Pure. No message here quotes a secret.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::value::RawValue;

use super::plan::Settings;
use super::reference::{self, Part};
use crate::model::pod::{Container, Pairs};
use crate::model::{limits, text};
use crate::providers::vault::requests::{Reply, Unanswered};
use crate::providers::vault::template::{Bytes, Call, Rendered, Template};

/// Each value stays as Vault wrote it, so that a number keeps its digits.
type Members<'a> = BTreeMap<String, &'a RawValue>;

/// One container's references, read.
pub(super) struct Wanted<'a> {
    variables: BTreeMap<&'a str, Vec<Part>>,
    settings: &'a Settings,
}

impl<'a> Wanted<'a> {
    pub(super) fn new(
        references: &'a [(String, String)],
        settings: &'a Settings,
    ) -> Result<Self, String> {
        let mut variables = BTreeMap::new();
        for (name, value) in references {
            variables.insert(name.as_str(), reference::parse(name, value)?);
        }
        let wanted = Self {
            variables,
            settings,
        };
        if wanted
            .parts()
            .filter(|part| !matches!(part, Part::Text(_)))
            .count()
            > limits::REFERENCES
        {
            return Err(format!(
                "its variables have more than {} references, the limit",
                limits::REFERENCES
            ));
        }
        Ok(wanted)
    }

    fn parts(&self) -> impl Iterator<Item = &Part> {
        self.variables.values().flatten()
    }

    pub(super) fn calls(&self) -> BTreeSet<Call> {
        let of_references = self.parts().filter_map(|part| match part {
            Part::Secret { call, .. } => Some(call),
            Part::Text(_) | Part::Token => None,
        });
        of_references
            .chain(&self.settings.from_paths)
            .cloned()
            .collect()
    }

    /// The keys that are templates, each over its secret. One whose secret has not come is left out.
    pub(super) fn templates(&self, reply: &Reply) -> Result<Vec<Template>, String> {
        let mut templates = Vec::new();
        let mut room = limits::VAULT_BYTES;
        for part in self.parts() {
            let Part::Secret { call, .. } = part else {
                continue;
            };
            let Ok(Some(data)) = self.data(call, reply) else {
                continue;
            };
            let Some(template) = part.template(data) else {
                continue;
            };
            room = room
                .checked_sub(data.len())
                .ok_or("the secrets of its templates are over the limit on their size")?;
            templates.push(template);
        }
        Ok(templates)
    }

    /// The variables to set.
    pub(super) fn variables(
        &self,
        container: &Container,
        reply: &Reply,
        rendered: &[(Template, Rendered)],
    ) -> Result<Vec<(String, String)>, String> {
        let mut variables = self.of_paths(reply)?;
        variables
            .retain(|name, _| !container.sets(name) && !self.variables.contains_key(name.as_str()));
        let mut size = variables
            .iter()
            .map(|(name, value)| name.len() + value.len())
            .sum();
        for (name, parts) in &self.variables {
            let value = self
                .value(parts, reply, rendered)
                .map_err(|why| format!("{name}: {why}"))?;
            // containerd ignores a plugin's removal of a variable, so one whose secret is missing is made empty.
            let value = value.unwrap_or_default();
            size = add_size(size, name.len() + value.len())?;
            variables.insert((*name).into(), value);
        }
        add_size(size, 0)?;
        if self.parts().any(|part| *part == Part::Token) {
            let server = [
                ("VAULT_ADDR", reply.target.address.to_string()),
                ("VAULT_NAMESPACE", reply.target.namespace.clone()),
            ];
            let unset = server
                .into_iter()
                .filter(|(name, value)| !value.is_empty() && !container.sets(name));
            variables.extend(unset.map(|(name, value)| (name.into(), value)));
        }
        for (name, value) in &variables {
            check_passable(name, value).map_err(|why| format!("{name}: {why}"))?;
        }
        Ok(variables.into_iter().collect())
    }

    /// Of two secrets with one key, the later counts.
    fn of_paths(&self, reply: &Reply) -> Result<Pairs, String> {
        let mut variables = Pairs::new();
        for call in &self.settings.from_paths {
            let fault = |why: String| format!("vault-env-from-path: {why}");
            let data = self.data(call, reply).map_err(fault)?;
            for (name, value) in members(data.unwrap_or("{}")) {
                let quoted = text::quote(&name);
                if name.is_empty() || name.starts_with('-') || name.contains(['=', '\0']) {
                    return Err(fault(format!(
                        "the key {quoted} of {} cannot be a variable's name",
                        call.path
                    )));
                }
                variables.insert(
                    name,
                    scalar(value).map_err(|why| fault(format!("the key {quoted} {why}")))?,
                );
            }
        }
        Ok(variables)
    }

    /// `None` if a secret is missing, and the pod allows that.
    fn value(
        &self,
        parts: &[Part],
        reply: &Reply,
        rendered: &[(Template, Rendered)],
    ) -> Result<Option<String>, String> {
        let mut value = String::new();
        for part in parts {
            match part {
                Part::Text(text) => value += text,
                Part::Token => value += &reply.token,
                Part::Secret { call, key } => {
                    let Some(data) = self.data(call, reply)? else {
                        return Ok(None);
                    };
                    value += &match part.template(data) {
                        Some(template) => output_of(&template, rendered)?,
                        None => member(data, key, call)?,
                    };
                }
            }
            check_passable("", &value)?;
        }
        Ok(Some(value))
    }

    /// The JSON of a secret's keys and values.
    fn data<'r>(&self, call: &Call, reply: &'r Reply) -> Result<Option<&'r str>, String> {
        let answer = match reply
            .answers
            .get(call)
            .ok_or("Vault was not asked for it")?
        {
            Ok(answer) => answer,
            Err(Unanswered {
                is_missing: true, ..
            }) if self.settings.ignores_missing => return Ok(None),
            Err(unanswered) => return Err(unanswered.why.clone()),
        };
        let object = |json: &'r str, name: &str| {
            members(json)
                .get(name)
                .map(|raw| raw.get())
                .filter(|json| json.starts_with('{'))
        };
        let data = object(answer, "data").unwrap_or("{}");
        let of_kv2 = object(data, "data").filter(|_| object(data, "metadata").is_some());
        Ok(Some(of_kv2.unwrap_or(data)))
    }
}

fn add_size(size: usize, more: usize) -> Result<usize, String> {
    let limit = limits::ENVIRONMENT_BYTES;
    Some(size + more)
        .filter(|size| *size <= limit)
        .ok_or_else(|| format!("its secrets are over the limit of {limit} bytes in all"))
}

fn members(json: &str) -> Members<'_> {
    serde_json::from_str(json).unwrap_or_default()
}

fn member(data: &str, key: &str, call: &Call) -> Result<String, String> {
    let quoted = text::quote(key);
    let members = members(data);
    let value = members
        .get(key)
        .ok_or_else(|| format!("{} has no key {quoted}", call.path))?;
    scalar(value).map_err(|why| format!("the key {quoted} {why}"))
}

fn scalar(value: &RawValue) -> Result<String, &'static str> {
    match value.get() {
        "null" => Ok(String::new()),
        json if json.starts_with(['{', '[']) => {
            Err("holds a map or a list; a template such as ${.KEY | toJson} gives its JSON")
        }
        json if json.starts_with('"') => serde_json::from_str(json).map_err(|_| "is not text"),
        number_or_boolean => Ok(number_or_boolean.into()),
    }
}

/// The engine's own message could quote the secret.
fn output_of(template: &Template, rendered: &[(Template, Rendered)]) -> Result<String, String> {
    match rendered.iter().find(|(known, _)| known == template) {
        Some((
            _,
            Rendered::Done {
                content: Bytes(content),
                ..
            },
        )) => String::from_utf8(content.clone())
            .map_err(|_| "its template gives bytes that are not UTF-8".into()),
        _ => Err(
            "its template fails; check its keys against the secret's, and run bookend explain"
                .into(),
        ),
    }
}

fn check_passable(name: &str, value: &str) -> Result<(), String> {
    if value.contains('\0') {
        return Err("its value holds a NUL, which no variable can".into());
    }
    if name.len() + value.len() + 2 > limits::VARIABLE_BYTES {
        return Err(format!(
            "its value is over the {} bytes that Linux passes for a variable",
            limits::VARIABLE_BYTES
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;
    use crate::model::time::Moment;
    use crate::providers::vault::plan::Target;
    use crate::providers::vault::template::{Job, render};

    fn answer(call: &Call) -> Result<String, Unanswered> {
        let large = "x".repeat(limits::VARIABLE_BYTES - 3);
        let data = match call.path.as_str() {
            "kv2" => {
                r#"{"data": {"p": "a \"b\"\n", "n": 1.10, "t": true, "z": null, "OWN": "1"}, "metadata": {}}"#
            }
            "kv1" => r#"{"data": "d", "list": [1], "nul": "a\u0000"}"#,
            "large" => &format!(r#"{{"k": "{large}"}}"#),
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
            own_login: None,
            ignores_missing,
            from_paths: Vec::from_iter(reference::read(from_path, None)),
        };
        let references = [(name.into(), value.into())];
        let wanted = Wanted::new(&references, &settings).unwrap();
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
        let job = Job {
            templates: wanted.templates(&reply).unwrap(),
            ..Job::default()
        };
        let results = render(&job).unwrap().results;
        let rendered: Vec<_> = job.templates.into_iter().zip(results).collect();
        let variables = wanted.variables(&from_yaml("env: [{name: OWN}]"), &reply, &rendered);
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
        assert!(
            outcome("p", "vault:kv1#data", "dash", false).contains("cannot be a variable's name")
        );
    }

    #[test]
    fn the_token_comes_with_its_server() {
        assert_eq!(
            outcome("VAULT_TOKEN", "vault:login", "", false),
            "VAULT_ADDR=https://v;VAULT_TOKEN=s.token;"
        );
    }
}
