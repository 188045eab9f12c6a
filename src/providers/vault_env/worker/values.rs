//! Puts Vault's answers in the place of a container's references. Pure. No message here quotes a secret.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::value::RawValue;

use crate::model::pod::{Container, Pairs};
use crate::model::{limits, text};
use crate::providers::questions::Question;
use crate::providers::references::worker::sizes::{add_size, check_passable};
use crate::providers::vault::template::{Call, Rendered, Template};
use crate::providers::vault::worker::requests::{Reply, Unanswered};
use crate::providers::vault_env::plan::Settings;
use crate::providers::vault_env::reference::{self, Part};

/// Each value stays as Vault wrote it, so that a number keeps its digits.
type Members<'a> = BTreeMap<String, &'a RawValue>;

/// One container's references, read.
pub(super) struct Wanted<'a> {
    variables: BTreeMap<&'a str, Vec<Part>>,
    /// Each key of these secrets becomes a variable.
    paths: Vec<Call>,
    settings: &'a Settings,
}

struct Secret<'a> {
    /// The JSON of its keys and values.
    json: &'a str,
    members: Members<'a>,
}

/// Those references, with Vault's answers.
pub(super) struct Values<'a> {
    wanted: &'a Wanted<'a>,
    reply: &'a Reply,
    /// Each answer is parsed once, however many references it has.
    secrets: BTreeMap<&'a Call, Result<Secret<'a>, &'a Unanswered>>,
}

/// What Go writes for a key that is missing or null: by itself, after `urlquery`, and in `print` or `printf`.
const NO_VALUE: [&str; 3] = ["<no value>", "%3Cno+value%3E", "<nil>"];

impl<'a> Wanted<'a> {
    pub(super) fn new(question: &'a Question, settings: &'a Settings) -> Result<Self, String> {
        settings.check_namespace(question)?;
        let mut variables = BTreeMap::new();
        for (name, value) in &question.references {
            let parts = reference::parse(name, value).map_err(|mistake| mistake.why)?;
            variables.insert(name.as_str(), parts);
        }
        let wanted = Self {
            variables,
            paths: settings.paths_for(question)?,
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
        of_references.chain(&self.paths).cloned().collect()
    }

    /// The variable that gets the pod's token, if one does.
    pub(super) fn token_variable(&self) -> Option<&str> {
        let mut variables = self.variables.iter();
        let found = variables.find(|(_, parts)| parts.contains(&Part::Token));
        found.map(|(name, _)| *name)
    }

    pub(super) fn with(&'a self, reply: &'a Reply) -> Values<'a> {
        let answers = reply.answers.iter();
        let parsed = answers.map(|(call, answer)| (call, answer.as_deref().map(Secret::of)));
        Values {
            wanted: self,
            reply,
            secrets: parsed.collect(),
        }
    }
}

impl<'a> Secret<'a> {
    fn of(answer: &'a str) -> Self {
        let object = |members: &Members<'a>, name: &str| {
            let json = members.get(name).map(|raw| raw.get());
            json.filter(|json| json.starts_with('{'))
        };
        let with_json = |json| Self {
            json,
            members: members(json),
        };
        let data = with_json(object(&members(answer), "data").unwrap_or("{}"));
        let has_metadata = object(&data.members, "metadata").is_some();
        let of_kv2 = object(&data.members, "data").filter(|_| has_metadata);
        of_kv2.map_or(data, with_json)
    }

    fn member(&self, key: &str, call: &Call) -> Result<String, String> {
        let quoted = text::quote(key);
        let value = self.members.get(key);
        let value = value.ok_or_else(|| format!("{} has no key {quoted}", call.path))?;
        scalar(value).map_err(|why| format!("the key {quoted} {why}"))
    }
}

impl Values<'_> {
    /// The keys that are templates, each over its secret. One whose secret has not come is left out.
    pub(super) fn templates(&self) -> Result<Vec<Template>, String> {
        let mut templates = Vec::new();
        let mut room = limits::VAULT_BYTES;
        for part in self.wanted.parts() {
            let Part::Secret { call, .. } = part else {
                continue;
            };
            let Ok(Some(secret)) = self.secret(call) else {
                continue;
            };
            let Some(template) = part.template(secret.json) else {
                continue;
            };
            room = room
                .checked_sub(secret.json.len())
                .ok_or("the secrets of its templates are over the limit on their size")?;
            templates.push(template);
        }
        Ok(templates)
    }

    /// The variables to set.
    pub(super) fn variables(
        &self,
        container: &Container,
        rendered: &[(Template, Rendered)],
    ) -> Result<Vec<(String, String)>, String> {
        let wanted = self.wanted;
        let mut variables = self.of_paths()?;
        let launcher = &wanted.settings.launcher;
        variables.extend(launcher.variables(
            container,
            &self.reply.target,
            wanted.token_variable(),
        ));
        variables.retain(|name, _| {
            !container.sets(name) && !wanted.variables.contains_key(name.as_str())
        });
        let mut size = variables
            .iter()
            .map(|(name, value)| name.len() + value.len())
            .sum();
        for (name, parts) in &wanted.variables {
            let value = self
                .value(parts, rendered)
                .map_err(|why| format!("{name}: {why}"))?;
            // containerd ignores a plugin's removal of a variable, so one whose secret is missing is made empty.
            let value = value.unwrap_or_default();
            size = add_size(size, name.len() + value.len())?;
            variables.insert((*name).into(), value);
        }
        add_size(size, 0)?;
        for (name, value) in &variables {
            check_passable(name, value).map_err(|why| format!("{name}: {why}"))?;
        }
        Ok(variables.into_iter().collect())
    }

    /// Of two secrets with one key, the later counts.
    fn of_paths(&self) -> Result<Pairs, String> {
        let fault = |why: String| format!("vault-env-from-path: {why}");
        let mut variables = Pairs::new();
        let mut seen = BTreeSet::new();
        let latest_first = self.wanted.paths.iter().rev();
        for call in latest_first.filter(|call| seen.insert(*call)) {
            let secret = self.secret(call).map_err(fault)?;
            for (name, value) in secret.iter().flat_map(|secret| &secret.members) {
                let quoted = text::quote(name);
                if name.is_empty() || name.starts_with('-') || name.contains(['=', '\0']) {
                    return Err(fault(format!(
                        "the key {quoted} of {} cannot be a variable's name",
                        call.path
                    )));
                }
                let value =
                    scalar(value).map_err(|why| fault(format!("the key {quoted} {why}")))?;
                variables.entry(name.clone()).or_insert(value);
            }
        }
        Ok(variables)
    }

    /// `None` if a secret is missing, and the pod allows that.
    fn value(
        &self,
        parts: &[Part],
        rendered: &[(Template, Rendered)],
    ) -> Result<Option<String>, String> {
        let mut value = String::new();
        for part in parts {
            match part {
                Part::Text(text) => value += text,
                Part::Token => value += &self.reply.token,
                Part::Secret { call, key } => {
                    let Some(secret) = self.secret(call)? else {
                        return Ok(None);
                    };
                    value += &match part.template(secret.json) {
                        Some(template) => output_of(&template, rendered)?,
                        None => secret.member(key, call)?,
                    };
                }
            }
            check_passable("", &value)?;
        }
        Ok(Some(value))
    }

    fn secret(&self, call: &Call) -> Result<Option<&Secret<'_>>, String> {
        let ignores_missing = self.wanted.settings.ignores_missing;
        match self.secrets.get(call).ok_or("Vault was not asked for it")? {
            Ok(secret) => Ok(Some(secret)),
            Err(unanswered) if unanswered.is_missing && ignores_missing => Ok(None),
            Err(unanswered) => Err(unanswered.why.clone()),
        }
    }
}

fn members(json: &str) -> Members<'_> {
    serde_json::from_str(json).unwrap_or_default()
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
    const FAILS: &str =
        "its template fails; check its keys against the secret's, and run bookend explain";
    let Some((_, Rendered::Done { content, .. })) =
        rendered.iter().find(|(known, _)| known == template)
    else {
        return Err(FAILS.into());
    };
    let output = String::from_utf8(content.0.clone())
        .map_err(|_| "its template gives bytes that are not UTF-8")?;
    let is_of_input = |mark: &str| {
        let mut inputs = template.dot.iter().chain([&template.text]);
        inputs.any(|input| input.contains(mark) || input.contains(&escaped(mark)))
    };
    let lacks_value = |mark: &&str| output.contains(mark) && !is_of_input(mark);
    match NO_VALUE.iter().any(lacks_value) {
        true => Err(FAILS.into()),
        false => Ok(output),
    }
}

/// As Vault writes it in JSON.
fn escaped(text: &str) -> String {
    text.replace('<', r"\u003c").replace('>', r"\u003e")
}

#[cfg(test)]
mod tests;
