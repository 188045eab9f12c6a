//! A secret's value, and the part of it that a reference asks for. Pure. No message here quotes a value.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use crate::model::text;

/// It has no `Debug`, so that it cannot be logged by accident.
#[derive(Clone)]
pub(super) enum Value {
    Text(String),
    Binary(Vec<u8>),
}

impl Value {
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Binary(bytes) => bytes,
        }
    }

    /// With no key, it is the whole value.
    pub(super) fn part(&self, key: Option<&str>) -> Result<Self, String> {
        let Some(key) = key else {
            return Ok(self.clone());
        };
        let quoted = text::quote(key);
        let json = self.bytes();
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        // Each value stays as it was written, so that a number keeps its digits.
        let members: BTreeMap<String, &RawValue> = serde_json::from_slice(json)
            .map_err(|_| format!("it is not a JSON object, so it has no key {quoted}"))?;
        let member = members
            .get(key)
            .ok_or(format!("it has no key {quoted}"))?
            .get();
        match member.starts_with('"') {
            true => serde_json::from_str(member)
                .map(Self::Text)
                .map_err(|_| format!("its key {quoted} is not text")),
            false => Ok(Self::Text(member.into())),
        }
    }

    pub(super) fn into_text(self) -> Result<String, String> {
        match self {
            Self::Text(text) => Ok(text),
            Self::Binary(_) => Err("it is binary, which no variable can hold; ask for it as a file, with bookend.dev/secret-file.NAME".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_gives_its_text_or_its_json() {
        let object = r#"{"text": "a\"b", "big": 1234567, "long": 12345678901234567890123, "on": true, "map": {"a": [1]}, "none": null}"#;
        for (secret, key, want) in [
            (object, None, Ok(object)),
            (object, Some("text"), Ok("a\"b")),
            (object, Some("big"), Ok("1234567")),
            (object, Some("long"), Ok("12345678901234567890123")),
            (object, Some("on"), Ok("true")),
            (object, Some("map"), Ok(r#"{"a": [1]}"#)),
            (object, Some("none"), Ok("null")),
            (object, Some("Text"), Err("it has no key \"Text\"")),
            ("\u{feff}{\"a\": \"b\"}\r\n", Some("a"), Ok("b")),
            (
                "hunter2",
                Some("a"),
                Err("it is not a JSON object, so it has no key \"a\""),
            ),
        ] {
            let found = Value::Text(secret.into())
                .part(key)
                .and_then(Value::into_text);
            assert_eq!(found.as_deref().map_err(String::as_str), want);
        }
    }

    #[test]
    fn a_binary_secret_points_to_files() {
        let why = Value::Binary(vec![1]).into_text().unwrap_err();
        assert!(why.contains("secret-file.NAME"), "{why}");
    }
}
