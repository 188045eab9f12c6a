//! The files that a pod's annotations ask for, each with its template.

use std::collections::BTreeSet;

use super::folder;
use crate::model::config::{self, DefaultTemplate};
use crate::model::{limits, text};
use crate::providers::mistake::Mistake;
use crate::providers::vault::annotations::{Annotations, FILE_SOURCES};
use crate::providers::vault::command;
use crate::providers::vault::paths::{clean, mode};
use crate::providers::vault::secrets::{Place, SecretFile, Secrets};
use crate::providers::vault::setup::Setup;
use crate::providers::vault::template::Template;

/// The names of the files, each once.
fn names(annotations: Annotations<'_>) -> Result<BTreeSet<&str>, String> {
    let keys = annotations.all().map(|(key, _)| key);
    let names: BTreeSet<_> = keys
        .filter_map(|key| {
            FILE_SOURCES
                .iter()
                .find_map(|source| key.strip_prefix(source))
        })
        .collect();
    if names.len() > limits::VAULT_FILES {
        return Err(format!(
            "the pod's Vault annotations define more than {} files, the limit",
            limits::VAULT_FILES
        ));
    }
    Ok(names)
}

/// Gives the folder of the file with this name, and adds it if it is new.
fn add_folder(
    annotations: Annotations<'_>,
    name: &str,
    spec: &mut Secrets,
) -> Result<String, String> {
    let key = format!("secret-volume-path-{name}");
    let at = folder(annotations, &key)?.unwrap_or_else(|| spec.folders[0].clone());
    if !spec.folders.contains(&at) {
        spec.folders.push(at.clone());
    }
    if spec.folders.len() > limits::VAULT_FOLDERS {
        return Err(format!(
            "{}: more than {} folders, the limit",
            annotations.key(&key),
            limits::VAULT_FOLDERS
        ));
    }
    Ok(at)
}

/// Beside `agent-configmap`, the annotations of files still make their folders.
pub(super) fn add_folders(annotations: Annotations<'_>, spec: &mut Secrets) -> Result<(), String> {
    names(annotations)?
        .into_iter()
        .try_for_each(|name| add_folder(annotations, name, spec).map(drop))
}

pub(super) fn add_files(
    annotations: Annotations<'_>,
    config: &config::Vault,
    setup: &mut Setup,
) -> Result<(), Mistake> {
    let style =
        annotations.parsed(
            "agent-inject-default-template",
            "map or json",
            |value| match value.to_ascii_lowercase().as_str() {
                "map" => Some(DefaultTemplate::Map),
                "json" => Some(DefaultTemplate::Json),
                _ => None,
            },
        )?;
    let names = names(annotations)?;
    for name in &names {
        let key = |what: &str| format!("{what}-{name}");
        let spec = &mut setup.secrets;
        let at = add_folder(annotations, name, spec)?;
        let keep_case = annotations
            .flag(&key("preserve-secret-case"))?
            .or(annotations.flag("preserve-secret-case")?)
            == Some(true);
        let file = annotations.parsed(
            &key("agent-inject-file"),
            "a name inside the secrets folder, with no ..",
            clean,
        )?;
        let file = file.unwrap_or_else(|| {
            if keep_case {
                (*name).into()
            } else {
                name.to_lowercase()
            }
        });
        let place = spec
            .place(&format!("{at}/{file}"))
            .ok_or_else(|| format!("{} cannot be a file's name", text::quote(&file)))?;
        let template = template(annotations, name, style.unwrap_or(config.default_template))?;
        if let Some(other) = spec.files.iter().find(|other| other.place == place) {
            return Err(format!(
                "{} and {} both write {at}/{file}; rename one",
                other.template.name, template.name
            )
            .into());
        }
        if let Some(other) = spec
            .files
            .iter()
            .find(|other| is_nested(&other.place, &place))
        {
            return Err(format!(
                "one of {} and {} writes a file where the other needs a folder; rename one",
                other.template.name, template.name
            )
            .into());
        }
        let mode = annotations.parsed(
            &key("agent-inject-perms"),
            "an octal mode such as 0640",
            mode,
        )?;
        spec.files.push(SecretFile {
            place,
            mode,
            template,
        });
        let is_inline = annotations.raw(&key("agent-inject-template")).is_some();
        if let Some(path) = annotations
            .text(&key("agent-inject-template-file"))?
            .filter(|_| !is_inline)
        {
            setup
                .agent
                .sources
                .insert(spec.files.len() - 1, path.into());
        }
    }
    // A `chmod` may name a file that comes later.
    for (index, name) in names.iter().enumerate() {
        let key = format!("agent-inject-command-{name}");
        if let Some(line) = annotations.raw(&key) {
            command::add(setup, index, &[line], annotations.0, config)
                .map_err(|why| why.within(annotations.key(&key)))?;
        }
    }
    Ok(())
}

fn is_nested(one: &Place, other: &Place) -> bool {
    let is_inside =
        |inner: &Place, outer: &Place| inner.path.starts_with(&format!("{}/", outer.path));
    one.folder == other.folder && (is_inside(one, other) || is_inside(other, one))
}

fn template(
    annotations: Annotations<'_>,
    name: &str,
    style: DefaultTemplate,
) -> Result<Template, String> {
    let key = |what: &str| format!("{what}-{name}");
    let strict = annotations.is_on(&key("error-on-missing-key"))?;
    let inline = annotations
        .raw(&key("agent-inject-template"))
        .map(|text| ("agent-inject-template", text));
    // The text of a file is filled in when it has been read.
    let from_file = annotations
        .raw(&key("agent-inject-template-file"))
        .map(|_| ("agent-inject-template-file", ""));
    let Some((source, text)) = inline.or(from_file) else {
        let path = serde_json::Value::from(annotations.text(&key("agent-inject-secret"))?);
        let body = match style {
            DefaultTemplate::Map => {
                "{{ range $key, $value := .Data }}{{ $key }}: {{ $value }}\n{{ end }}"
            }
            DefaultTemplate::Json => "{{ toJSON .Data }}\n",
        };
        let text = format!("{{{{ with secret {path} }}}}{body}{{{{ end }}}}");
        return Ok(Template {
            name: annotations.key(&key("agent-inject-secret")),
            text,
            strict,
            ..Template::default()
        });
    };
    let name = annotations.key(&key(source));
    if text.len() > limits::TEMPLATE_BYTES {
        return Err(format!(
            "{name} is over the limit of {} bytes",
            limits::TEMPLATE_BYTES
        ));
    }
    let delimiter = |side: &str| {
        Ok::<_, String>(
            annotations
                .text(&key(&format!("agent-template-{side}-delim")))?
                .map(String::from),
        )
    };
    Ok(Template {
        name,
        text: text.into(),
        strict,
        left: delimiter("left")?,
        right: delimiter("right")?,
        dot: None,
    })
}
