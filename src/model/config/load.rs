//! Reads a configuration file and reports all of its mistakes at once.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Cloud, Config, defined, ineffective, tolerated};
use crate::model::{text, yaml};

/// A configuration that a daemon can run with, though its file may have tolerated mistakes.
#[derive(Debug, Default)]
pub(crate) struct Tolerated {
    pub config: Config,
    /// Those mistakes, a line each.
    pub mistakes: Option<String>,
    /// One of them leaves open what the file means.
    pub is_ambiguous: bool,
}

/// Reads the file, or gives the defaults when there is none to read.
pub fn load(path: Option<&Path>) -> Result<Config> {
    load_with(path, parse)
}

pub(crate) fn load_tolerantly(path: Option<&Path>) -> Result<Tolerated> {
    load_with(path, parse_tolerantly)
}

fn load_with<T: Default>(path: Option<&Path>, parse: fn(&[u8]) -> Result<T>) -> Result<T> {
    let Some(path) = path else {
        return Ok(T::default());
    };
    let bytes = std::fs::read(path).with_context(|| {
        format!(
            "cannot read the configuration file {} (check --config, or leave it out)",
            path.display()
        )
    })?;
    parse(&bytes)
        .with_context(|| format!("the configuration file {} needs correcting", path.display()))
}

pub fn parse(bytes: &[u8]) -> Result<Config> {
    let tolerated = parse_tolerantly(bytes)?;
    match tolerated.mistakes {
        Some(mistakes) => bail!("{mistakes}"),
        None => Ok(tolerated.config),
    }
}

/// Fails only for mistakes that are not tolerated.
pub(crate) fn parse_tolerantly(bytes: &[u8]) -> Result<Tolerated> {
    let documents = yaml::read_with(bytes, yaml::Booleans::TrueAndFalse)?;
    let document = match documents.as_slice() {
        [] => return Ok(Tolerated::default()),
        [document] => document,
        [_, second, ..] => bail!(
            "line {}: a second document; the configuration is one",
            second.line("")
        ),
    };
    let (value, found) = tolerated::find(document);
    let mut mistakes = Vec::new();
    let sound = check(&value, "", &|value| value, &mut mistakes).unwrap_or_else(|| json!({}));
    let config = Config::deserialize(&sound)?;
    mistakes.extend(clashes(&config).map(|(key, why)| (key.to_owned(), why.to_owned())));
    // An entry that has lost a key to one of those mistakes would seem to have more.
    if !mistakes.iter().any(|(key, _)| key.starts_with("providers")) {
        mistakes.extend(defined::mistakes(&config));
    }

    let is_unusable = !mistakes.is_empty() || !document.repeated.is_empty();
    let is_ambiguous = found.iter().any(|one| one.is_ambiguous);
    mistakes.extend(found.into_iter().map(|one| (one.key, one.why)));
    mistakes.extend(ineffective::find(&config));
    let located = mistakes
        .into_iter()
        .map(|(key, why)| (document.line(&key), key, why));
    let repeated = document
        .repeated
        .iter()
        .map(|(key, line)| (*line, key.clone(), "this key stands twice".into()));
    let mut all: Vec<_> = located.chain(repeated).collect();
    all.sort();
    let report: String = all
        .iter()
        .map(|(line, key, why)| format!("\n  line {line}: {key}: {why}"))
        .collect();
    if is_unusable {
        bail!("{report}");
    }
    Ok(Tolerated {
        config,
        mistakes: (!all.is_empty()).then_some(report),
        is_ambiguous,
    })
}

/// Returns what is sound of `value` and notes the rest.
///
/// Serde stops at its first error. But every key is optional, so a file that holds one key alone is valid exactly when
/// that key is: `alone` builds that file, and the types stay the only schema.
fn check(
    value: &Value,
    path: &str,
    alone: &dyn Fn(Value) -> Value,
    mistakes: &mut Vec<(String, String)>,
) -> Option<Value> {
    let error = |value: Value| {
        Config::deserialize(&alone(value))
            .err()
            .map(|error| error.to_string())
    };
    let Some(why) = error(value.clone()) else {
        return Some(value.clone());
    };
    let fits = |empty: Value| error(empty).is_none();
    let before = mistakes.len();
    let sound: Option<Value> = match value {
        Value::Object(map) if fits(json!({})) => {
            let keys = map.iter().filter_map(|(key, value)| {
                let path = yaml::child(path, key);
                Some((
                    key.clone(),
                    check(value, &path, &|v| alone(json!({ key: v })), mistakes)?,
                ))
            });
            Some(keys.collect())
        }
        Value::Array(items) if fits(json!([])) => {
            let items = items.iter().enumerate();
            Some(
                items
                    .filter_map(|(i, v)| {
                        check(v, &format!("{path}[{i}]"), &|v| alone(json!([v])), mistakes)
                    })
                    .collect(),
            )
        }
        _ => None,
    };
    if mistakes.len() == before {
        mistakes.push((
            if path.is_empty() { "the file" } else { path }.to_owned(),
            reword(&why),
        ));
    }
    sound.filter(|sound| error(sound.clone()).is_none())
}

fn reword(why: &str) -> String {
    if why.starts_with("unknown field") {
        let mut words = why.split('`').skip(1).step_by(2);
        let unknown = words.next().unwrap_or_default();
        let known = words.collect::<Vec<_>>();
        return match text::nearest(unknown, known.iter().copied()) {
            Some(near) => format!("unknown key; did you mean {near}?"),
            None => format!("unknown key; the keys here are {}", known.join(", ")),
        };
    }
    let why = why
        .replace("unknown variant", "unknown value")
        .replace("a sequence", "a list");
    if (why.contains("integer") || why.contains("floating point"))
        && why.ends_with("expected a string")
    {
        format!("{why}; put it in quotes")
    } else {
        why
    }
}

/// Mistakes that no single key shows.
fn clashes(config: &Config) -> impl Iterator<Item = (&'static str, &'static str)> {
    let azure = &config.azure;
    let aws = &config.aws;
    let vault = &config.vault;
    let stack = azure.cloud == Cloud::Stack && azure.authority_host.is_none();
    let cert = vault.client_cert_file.is_some();
    let key = vault.client_key_file.is_some();
    let is_fraction = vault.lease_renewal_threshold > 0.0 && vault.lease_renewal_threshold <= 1.0;
    let unnamed = config
        .sidecars
        .catalogue
        .iter()
        .any(|entry| entry.name.is_empty());
    [
        (
            stack,
            "azure.cloud",
            "AzureStackCloud needs azure.authorityHost: the stack's activeDirectoryEndpoint",
        ),
        (
            azure.audience.is_empty(),
            "azure.audience",
            "must not be empty: that is the API server's own audience",
        ),
        (
            aws.audience.is_empty(),
            "aws.audience",
            "must not be empty: that is the API server's own audience",
        ),
        (
            config.gcp.audience.is_empty(),
            "gcp.audience",
            "must not be empty: that is the API server's own audience",
        ),
        (
            azure.identity_binding.audience.is_empty(),
            "azure.identityBinding.audience",
            "must not be empty: that is the API server's own audience",
        ),
        (
            azure.secrets.enabled && azure.key_vault_suffix().is_none(),
            "azure.secrets.enabled",
            "on AzureStackCloud, it needs azure.secrets.dnsSuffix",
        ),
        (
            vault.env.enabled && vault.address.is_none(),
            "vault.env.enabled",
            "needs vault.address",
        ),
        (
            !aws.account_id.is_empty() && aws.region.is_empty(),
            "aws.accountId",
            "needs aws.region, for the partition",
        ),
        (
            cert && !key,
            "vault.clientCertFile",
            "needs vault.clientKeyFile",
        ),
        (
            key && !cert,
            "vault.clientKeyFile",
            "needs vault.clientCertFile",
        ),
        (
            vault.trust_only_ca_file && vault.ca_file.is_none(),
            "vault.trustOnlyCaFile",
            "needs vault.caFile",
        ),
        (
            !is_fraction,
            "vault.leaseRenewalThreshold",
            "must be over 0 and at most 1",
        ),
        (
            config.tokens.max_age.0.as_millis() < 100,
            "tokens.maxAge",
            "must be at least 100ms",
        ),
        (unnamed, "sidecars.catalogue", "every entry needs a name"),
    ]
    .into_iter()
    .filter_map(|(wrong, key, why)| wrong.then_some((key, why)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::config::Mode;

    #[test]
    fn an_empty_file_gives_the_defaults() {
        for text in [
            "",
            "# nothing\n",
            "azure:\n",
            "vault: {address: \"\", caFile: \"\"}",
        ] {
            assert_eq!(
                parse(text.as_bytes()).unwrap(),
                Config::default(),
                "{text:?}"
            );
        }
    }

    #[test]
    fn values_are_read() {
        let config =
            parse(b"mode: observe\nfailClosed: {include: [team-*, kube-*]}\nnri: {quietWait: 90}")
                .unwrap();
        assert_eq!(
            (config.mode, config.nri.quiet_wait.0.as_secs()),
            (Mode::Observe, 90)
        );
        let closed = config.fail_closed.namespaces();
        assert_eq!(
            ["team-a", "other", "kube-system"].map(|name| closed.has(name)),
            [true, false, false]
        );
    }

    #[test]
    fn a_containers_size_is_a_quantity_that_leaves_room_for_a_container() {
        for (text, want) in [
            ("440Ki", Some(Some(450_560))),
            ("1M", Some(Some(1_000_000))),
            ("450000", Some(Some(450_000))),
            ("0", Some(None)),
            ("''", Some(None)),
            ("440", None),
            ("440KB", None),
            ("1m", None),
        ] {
            let config = parse(format!("nri: {{maxContainerSize: {text}}}").as_bytes());
            let size = config.ok().map(|config| config.nri.max_container_size);
            assert_eq!(size, want, "{text}");
        }
    }

    #[test]
    fn every_mistake_is_reported_with_key_and_line() {
        let text = "\
mode: enforcing
azure:
  tenantID: x
  cloud: Mars
  authorityHost: http://plain
aws:
  regionalSts: maybe
  accountId: 123456789012
vault:
  allowedAddresses:
    - https://good
    - bad
  clientKeyFile: /k
sidecars:
  catalogue:
    - name: x
      delay: soon
      colour: red
  enabled: true
  enabled: false
nri: 5
";
        let message = parse(text.as_bytes()).unwrap_err().to_string();
        let want = [
            "line 1: mode: unknown value `enforcing`",
            "line 3: azure.tenantID: unknown key; did you mean tenantId?",
            "line 4: azure.cloud: unknown cloud",
            "line 5: azure.authorityHost: must start with https://",
            "line 7: aws.regionalSts: invalid type",
            "line 8: aws.accountId: invalid type: integer `123456789012`, expected a string; put it in quotes",
            "line 12: vault.allowedAddresses[1]: \"bad\" is not an address",
            "line 13: vault.clientKeyFile: needs vault.clientCertFile",
            "line 17: sidecars.catalogue[0].delay: \"soon\" is not a duration",
            "line 18: sidecars.catalogue[0].colour: unknown key; the keys here are name,",
            "line 20: sidecars.enabled: this key stands twice",
            "line 21: nri: invalid type: integer `5`, expected a section of keys",
        ];
        let got: Vec<_> = message.trim().lines().map(str::trim).collect();
        assert_eq!(got.len(), want.len(), "{message}");
        for (got, want) in got.iter().zip(want) {
            assert!(got.starts_with(want), "{got}");
        }
    }

    #[test]
    fn an_empty_include_is_a_mistake_and_means_no_namespace() {
        for (text, want) in [
            (
                "aws:\n  namespaces:\n    include:\n    # - team-b\n",
                "line 3: aws.namespaces.include: has no items",
            ),
            (
                r#"{"aws": {"namespaces": {"include": null}}}"#,
                "line 1: aws.namespaces.include: has no items",
            ),
            (
                "aws:\n  namespaces: []",
                "line 2: aws.namespaces: is an empty list",
            ),
        ] {
            assert!(
                parse(text.as_bytes())
                    .unwrap_err()
                    .to_string()
                    .contains(want),
                "{text}"
            );
            let tolerated = parse_tolerantly(text.as_bytes()).unwrap();
            assert!(
                !tolerated.config.aws.namespaces.has("team-a") && !tolerated.is_ambiguous,
                "{text}"
            );
            assert!(tolerated.mistakes.unwrap().contains(want), "{text}");
        }
        assert!(
            !parse(b"aws: {namespaces: {include: [], exclude: }}")
                .unwrap()
                .aws
                .namespaces
                .has("team-a")
        );
    }

    #[test]
    fn a_key_with_no_value_that_would_widen_what_is_served_is_ambiguous() {
        for text in [
            "mode:",
            "sidecars: {namespaces: }",
            "failClosed:",
            "failClosed: {exclude: }",
        ] {
            assert!(
                parse(text.as_bytes())
                    .unwrap_err()
                    .to_string()
                    .contains("has no value"),
                "{text}"
            );
            let tolerated = parse_tolerantly(text.as_bytes()).unwrap();
            assert!(
                tolerated.is_ambiguous && tolerated.config == Config::default(),
                "{text}"
            );
        }
    }

    #[test]
    fn a_pattern_that_can_match_no_namespace_is_a_mistake() {
        let with =
            |pattern: &str| format!("failClosed: {{exclude: [ok, '{pattern}']}}").into_bytes();
        for pattern in [
            "team-?",
            "team-[ab]",
            "team-.*",
            "a,b",
            "Team-A",
            "team-",
            "a b",
            "",
            &"a".repeat(64),
        ] {
            let error = parse(&with(pattern)).unwrap_err().to_string();
            assert!(
                error.contains("failClosed.exclude[1]: ")
                    && error.contains("can match no namespace"),
                "{error}"
            );
            assert!(parse_tolerantly(&with(pattern)).is_ok(), "{pattern}");
        }
        for pattern in ["*", "team-*", "*-prod", "a1-b"] {
            assert!(parse(&with(pattern)).is_ok(), "{pattern}");
        }
    }
}
