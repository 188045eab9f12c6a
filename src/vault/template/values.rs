//! Between JSON and the engine's values, keeping the distinctions that Go's types make.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gotmpl::Value;
use serde_json::value::RawValue;

use super::bytes::{Bytes, to_text};

type Map = Arc<BTreeMap<Arc<str>, Value>>;

/// Remembers which strings are numbers and which maps are structs, by their addresses, which copies of a value share.
/// It keeps each value alive, so no address is ever used again.
#[derive(Default)]
pub struct Types {
    /// To Go a number from Vault is a string that prints as Vault wrote it, and only JSON and YAML leave its quotes off.
    numbers: HashMap<usize, (Arc<str>, String)>,
    /// A struct has its fields in an order, and no others.
    structs: HashMap<usize, (Map, Vec<&'static str>)>,
}

fn address<T: ?Sized>(value: &Arc<T>) -> usize {
    Arc::as_ptr(value).addr()
}

pub fn string(text: &str) -> Value {
    Value::String(text.into())
}

impl Types {
    /// The JSON text of a string that is a number.
    pub fn number(&self, text: &Arc<str>) -> Option<&str> {
        self.numbers.get(&address(text)).map(|(_, json)| json.as_str())
    }

    pub fn is_struct(&self, map: &Map) -> bool {
        self.structs.contains_key(&address(map))
    }

    pub fn new_struct(&mut self, fields: Vec<(&'static str, Value)>) -> Value {
        let order = fields.iter().map(|(name, _)| *name).collect();
        let map: Map = Arc::new(fields.into_iter().map(|(name, value)| (name.into(), value)).collect());
        self.structs.insert(address(&map), (map.clone(), order));
        Value::Map(map)
    }

    fn new_number(&mut self, printed: &str, json: String) -> Value {
        let text: Arc<str> = printed.into();
        self.numbers.insert(address(&text), (text.clone(), json));
        Value::String(text)
    }

    /// With `floats`, numbers are `float64`, as they are from `parseJSON`.
    pub fn read(&mut self, json: &str, floats: bool) -> Option<Value> {
        // This first pass bounds the depth.
        serde_json::from_str::<serde_json::Value>(json).ok()?;
        self.convert(json.trim(), floats)
    }

    fn convert(&mut self, json: &str, floats: bool) -> Option<Value> {
        Some(match json.as_bytes().first()? {
            b'{' => {
                let members = serde_json::from_str::<BTreeMap<String, &RawValue>>(json).ok()?;
                let members = members
                    .iter()
                    .map(|(key, raw)| Some((to_text(key.as_bytes()).into(), self.convert(raw.get(), floats)?)));
                Value::Map(Arc::new(members.collect::<Option<_>>()?))
            }
            b'[' => {
                let items = serde_json::from_str::<Vec<&RawValue>>(json).ok()?;
                Value::List(items.iter().map(|raw| self.convert(raw.get(), floats)).collect::<Option<_>>()?)
            }
            b'"' => string(&to_text(serde_json::from_str::<String>(json).ok()?.as_bytes())),
            b'n' => Value::Nil,
            b't' | b'f' => Value::Bool(json == "true"),
            _ if floats => {
                let number: f64 = json.parse().ok()?;
                match go_float(number) {
                    printed if printed.contains('e') => self.new_number(&printed, number.to_string()),
                    _ => Value::Float(number),
                }
            }
            _ => self.new_number(json, json.into()),
        })
    }

    /// A map's entries in the order in which Go writes them.
    pub fn entries<'a>(&self, map: &'a Map) -> Vec<(&'a str, &'a Value)> {
        match self.structs.get(&address(map)) {
            Some((_, order)) => order.iter().filter_map(|name| Some((*name, map.get(*name)?))).collect(),
            None => map.iter().map(|(key, value)| (&**key, value)).collect(),
        }
    }

    /// `depth` is `None` for compact JSON. With `html`, the characters `<`, `>` and `&` are escaped.
    pub fn json(&self, value: &Value, html: bool, depth: Option<usize>) -> String {
        let inner = |value| self.json(value, html, depth.map(|depth| depth + 1));
        let line = |extra: usize| depth.map(|depth| format!("\n{}", "  ".repeat(depth + extra))).unwrap_or_default();
        let wrap = |open, items: Vec<String>, close| match items.is_empty() {
            true => format!("{open}{close}"),
            false => format!("{open}{}{}{}{close}", line(1), items.join(&format!(",{}", line(1))), line(0)),
        };
        match value {
            Value::String(text) => self.number(text).map_or_else(|| json_string(text, html), str::to_owned),
            Value::List(items) => wrap('[', items.iter().map(inner).collect(), ']'),
            Value::Map(map) => {
                let colon = if depth.is_some() { ": " } else { ":" };
                wrap(
                    '{',
                    self.entries(map)
                        .iter()
                        .map(|(k, v)| format!("{}{colon}{}", json_string(k, html), inner(v)))
                        .collect(),
                    '}',
                )
            }
            Value::Nil | Value::Function(_) => "null".into(),
            other => other.to_string(),
        }
    }
}

fn json_string(text: &str, html: bool) -> String {
    let mut json = serde_json::Value::from(String::from_utf8_lossy(&Bytes::from_text(text).0)).to_string();
    for special in ['\u{2028}', '\u{2029}'].iter().chain(if html { &['<', '>', '&'][..] } else { &[] }) {
        json = json.replace(*special, &format!("\\u{:04x}", u32::from(*special)));
    }
    to_text(json.as_bytes())
}

/// A float as Go's `%v` prints it.
pub fn go_float(number: f64) -> String {
    let scientific = format!("{number:e}");
    match scientific.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) if !(-4..6).contains(&power) => format!("{digits}e{power:+03}"),
        _ => number.to_string(),
    }
}
