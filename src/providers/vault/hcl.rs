//! Reads HCL 1, and JSON, which is nearly a part of it. The libraries for HCL read only version 2, which has no quoted
//! and no repeated keys.

use crate::model::limits;

/// A key, with its value. `method "jwt" {}` is read as `method { jwt {} }`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Item {
    pub key: String,
    pub line: usize,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    /// A string or a boolean. The agent takes each for the other.
    Text(String),
    /// As it is written. The agent takes it for text too, but as a file's mode it is not the same as that text.
    Number(String),
    List(Vec<Value>),
    Block(Vec<Item>),
}

/// An error starts with its line.
pub(crate) fn parse(bytes: &[u8]) -> Result<Vec<Item>, String> {
    if bytes.len() > limits::AGENT_CONFIG_BYTES {
        return Err(format!(
            "line 1: the file is over the limit of {} bytes",
            limits::AGENT_CONFIG_BYTES
        ));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err("line 1: the file is not UTF-8".into());
    }
    let text = text.replace("\r\n", "\n");
    let mut reader = Reader {
        rest: &text,
        line: 1,
    };
    reader
        .file()
        .map_err(|why| format!("line {}: {why}", reader.line))
}

struct Reader<'a> {
    rest: &'a str,
    line: usize,
}

impl<'a> Reader<'a> {
    fn file(&mut self) -> Result<Vec<Item>, String> {
        let items = match self.eat("{")? {
            true => self.block(1)?,
            false => self.items(0)?,
        };
        match self.peek()? {
            None => Ok(items),
            Some(character) => Err(format!("{character:?} is not expected here")),
        }
    }

    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.line += taken.matches('\n').count();
        self.rest = rest;
        taken
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        self.take(
            self.rest
                .find(|character| !belongs(character))
                .unwrap_or(self.rest.len()),
        )
    }

    /// The next character that is no white space and in no comment.
    fn peek(&mut self) -> Result<Option<char>, String> {
        loop {
            self.take_while(char::is_whitespace);
            if self.rest.starts_with('#') || self.rest.starts_with("//") {
                self.take_while(|character| character != '\n');
            } else if let Some(inside) = self.rest.strip_prefix("/*") {
                self.take(inside.find("*/").ok_or("this comment has no end")? + "/**/".len());
            } else {
                return Ok(self.rest.chars().next());
            }
        }
    }

    fn eat(&mut self, token: &str) -> Result<bool, String> {
        self.peek()?;
        let is_next = self.rest.starts_with(token);
        if is_next {
            self.take(token.len());
        }
        Ok(is_next)
    }

    fn items(&mut self, depth: usize) -> Result<Vec<Item>, String> {
        let mut items = Vec::new();
        while !matches!(self.peek()?, None | Some('}')) {
            items.push(self.item(depth)?);
            self.eat(",")?;
        }
        Ok(items)
    }

    /// From after its opening brace.
    fn block(&mut self, depth: usize) -> Result<Vec<Item>, String> {
        let items = self.items(depth)?;
        if self.eat("}")? {
            Ok(items)
        } else {
            Err("a block has no closing brace".into())
        }
    }

    fn item(&mut self, depth: usize) -> Result<Item, String> {
        check_depth(depth)?;
        let line = self.line;
        let key = match self.eat("\"")? {
            true => self.string()?,
            false => self.word().ok_or("a key is expected here")?.into(),
        };
        let value = if self.eat("=")? || self.eat(":")? || self.peek()? == Some('{') {
            self.value(depth + 1)?
        } else {
            Value::Block(vec![self.item(depth + 1)?])
        };
        Ok(Item { key, line, value })
    }

    fn value(&mut self, depth: usize) -> Result<Value, String> {
        check_depth(depth)?;
        if self.eat("{")? {
            self.block(depth).map(Value::Block)
        } else if self.eat("[")? {
            self.list(depth)
        } else if self.eat("\"")? {
            self.string().map(Value::Text)
        } else if self.eat("<<")? {
            self.heredoc().map(Value::Text)
        } else {
            match self.word() {
                Some("null") => Ok(Value::Text(String::new())),
                Some(word @ ("true" | "false")) => Ok(Value::Text(word.into())),
                Some(word) if word.parse::<f64>().is_ok() => Ok(Value::Number(word.into())),
                _ => Err("a value is expected here; text needs quotes".into()),
            }
        }
    }

    fn list(&mut self, depth: usize) -> Result<Value, String> {
        let mut values = Vec::new();
        while !self.eat("]")? {
            values.push(self.value(depth + 1)?);
            if !self.eat(",")? && self.peek()? != Some(']') {
                return Err("a comma or the list's end is expected here".into());
            }
        }
        Ok(Value::List(values))
    }

    fn word(&mut self) -> Option<&'a str> {
        Some(self.take_while(|c| c.is_alphanumeric() || "_-.+".contains(c)))
            .filter(|word| !word.is_empty())
    }

    /// From after its opening quote. All that is inside `${…}` stays as it is, quotes too.
    fn string(&mut self) -> Result<String, String> {
        let mut text = String::new();
        loop {
            text += self.take_while(|character| !"\"\\\n$".contains(character));
            match self.rest.as_bytes() {
                [b'"', ..] => {
                    self.take(1);
                    return Ok(text);
                }
                [b'\\', ..] => text += &self.escape()?,
                [b'$', b'{', ..] => {
                    text += self
                        .take(interpolation_length(self.rest).ok_or("a ${ has no closing brace")?)
                }
                [b'$', ..] => text += self.take(1),
                _ => return Err("this text has no closing quote".into()),
            }
        }
    }

    /// HCL's usual escapes are JSON's, where one character may take two of them.
    fn escape(&mut self) -> Result<String, String> {
        let mut lengths = [2, 6, 12].into_iter();
        let found = lengths.find_map(|length| {
            let escape = self.rest.get(..length)?;
            Some((length, serde_json::from_str(&format!("\"{escape}\"")).ok()?))
        });
        let (length, text) = found.ok_or("this escape is unknown; write a backslash as two")?;
        self.take(length);
        Ok(text)
    }

    /// From after its `<<`. With `<<-`, the lines lose the indentation of the end, if they all have it.
    fn heredoc(&mut self) -> Result<String, String> {
        let opening = self.take_while(|character| character != '\n').trim_end();
        let marker = opening.trim_start_matches('-');
        if marker.is_empty() || !marker.chars().all(|c| c.is_alphanumeric() || c == '_') {
            return Err("a word such as EOT has to follow <<".into());
        }
        let body = self.rest.strip_prefix('\n').unwrap_or_default();
        let mut lines: Vec<_> = Vec::new();
        for line in body.split_inclusive('\n') {
            if line.trim() != marker {
                lines.push(line);
                continue;
            }
            self.take(1 + lines.iter().map(|line| line.len()).sum::<usize>() + line.len());
            let indentation = &line[..line.len() - line.trim_start().len()];
            let unindented: Option<String> = lines
                .iter()
                .map(|line| line.strip_prefix(indentation))
                .collect();
            return Ok(unindented
                .filter(|_| opening.starts_with('-'))
                .unwrap_or_else(|| lines.concat()));
        }
        Err(format!("no line {marker} ends this text"))
    }
}

fn check_depth(depth: usize) -> Result<(), String> {
    match depth > limits::AGENT_CONFIG_DEPTH {
        true => Err(format!(
            "blocks and lists are nested more than {} deep, the limit",
            limits::AGENT_CONFIG_DEPTH
        )),
        false => Ok(()),
    }
}

/// Of the `${…}` that the text starts with.
fn interpolation_length(text: &str) -> Option<usize> {
    let mut open = 0;
    for (at, brace) in text.match_indices(['{', '}']) {
        open += if brace == "{" { 1 } else { -1 };
        if open == 0 {
            return Some(at + 1);
        }
    }
    None
}

/// What holds for any input: there is no panic, line ends make no difference, and an error has its line.
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) fn check_properties(input: &[u8]) {
    let result = parse(input);
    if let Err(why) = &result {
        assert!(why.starts_with("line "), "{why}");
    }
    let is_plain =
        |text: &&str| !text.contains('\r') && text.len() < limits::AGENT_CONFIG_BYTES / 2;
    if let Some(text) = str::from_utf8(input).ok().filter(is_plain) {
        assert_eq!(parse(text.replace('\n', "\r\n").as_bytes()), result);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn shown(value: &Value) -> String {
        match value {
            Value::Text(text) | Value::Number(text) => format!("{text:?}"),
            Value::List(values) => {
                format!("[{}]", Vec::from_iter(values.iter().map(shown)).join(" "))
            }
            Value::Block(items) => {
                let items = items
                    .iter()
                    .map(|item| format!("{}@{}={}", item.key, item.line, shown(&item.value)));
                format!("{{{}}}", Vec::from_iter(items).join(" "))
            }
        }
    }

    fn read(text: &str) -> String {
        parse(text.as_bytes()).map_or_else(|why| why, |items| shown(&Value::Block(items)))
    }

    #[test]
    fn each_way_of_writing_is_read() {
        for (text, want) in [
            (
                "\"a\" = { \"b\" = true, c = 1.5 }",
                r#"{a@1={b@1="true" c@1="1.5"}}"#,
            ),
            (
                "\u{feff}# x\r\n// y\n/* z\n*/ m \"k\" { }\nm { }",
                "{m@4={k@4={}} m@5={}}",
            ),
            (
                r#"{"a": [{"b": "\u00e9\ud83d\ude00\n"}], "n": null}"#,
                r#"{a@1=[{b@1="é😀\n"}] n@1=""}"#,
            ),
            (
                r#"a = "${ "x" }$\"" b = [1, "2",]"#,
                r#"{a@1="${ \"x\" }$\"" b@1=["1" "2"]}"#,
            ),
            (
                "a = <<EOT\n  x\n  EOT\nb = <<-E\n   y\n  z\n  E",
                r#"{a@1="  x\n" b@4=" y\nz\n"}"#,
            ),
            (
                "a {\n b = word\n}",
                "line 2: a value is expected here; text needs quotes",
            ),
            ("a {", "line 1: a block has no closing brace"),
            ("\na = \"x\n\"", "line 2: this text has no closing quote"),
            ("a = <<E\nx", "line 1: no line E ends this text"),
            ("a = 1 }", "line 1: '}' is not expected here"),
        ] {
            assert_eq!(read(text), want, "{text}");
        }
    }

    #[test]
    fn size_and_depth_have_limits() {
        for text in [
            "a {".repeat(50_000),
            "a ".repeat(50_000),
            format!("a = {}", "[".repeat(50_000)),
        ] {
            assert!(read(&text).contains("nested more than 16 deep"));
        }
        assert!(read(&"#".repeat(300_000)).contains("limit of 262144 bytes"));
    }

    const PIECES: [&str; 20] = [
        "a", " ", "\n", "=", "{", "}", "[", "]", ",", "\"", "\\", "\\u", "${", "<<", "<<-E\n", "E",
        "/*", "*/", "#", "é",
    ];

    proptest! {
        #![proptest_config(crate::seeded(3000))]

        #[test]
        fn any_input_keeps_the_properties(pieces in prop::collection::vec(prop::sample::select(&PIECES[..]), 0..12)) {
            check_properties(format!("a={}", pieces.concat()).as_bytes());
            check_properties(pieces.concat().as_bytes());
        }

        #[test]
        fn a_string_in_json_comes_back(key in "[^$]*", text in "[^$]*") {
            let json = serde_json::json!({&key: &text}).to_string();
            assert_eq!(parse(json.as_bytes()), Ok(vec![Item { key, line: 1, value: Value::Text(text) }]));
        }
    }
}
