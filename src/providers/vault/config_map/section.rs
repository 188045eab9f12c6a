//! One block of the agent's configuration, which names each key that nobody asks it for.

use crate::model::text;
use crate::providers::mistake::Mistake;
use crate::providers::plan::checked;
use crate::providers::vault::hcl::{Item, Value};
use crate::providers::vault::paths::mode;

pub(super) struct Section<'a> {
    pub line: usize,
    /// The items that have not been taken.
    items: Vec<&'a Item>,
    /// The word in `method "jwt" {}`.
    label: Option<&'a str>,
}

/// A value with its place, so that a mistake in it can be named.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    item: &'a Item,
    pub text: &'a str,
}

impl<'a> Setting<'a> {
    pub(super) fn mistake(self, why: &str) -> String {
        format!("line {}: {}: {why}", self.item.line, self.item.key)
    }

    /// `expected` completes "must be …".
    pub(super) fn parsed<T>(
        self,
        expected: &str,
        parse: impl Fn(&'a str) -> Option<T>,
    ) -> Result<T, String> {
        parse(self.text).ok_or_else(|| self.mistake(&format!("must be {expected}")))
    }
}

impl<'a> Section<'a> {
    pub(super) fn new(line: usize, items: &'a [Item]) -> Self {
        Self {
            line,
            items: items.iter().collect(),
            label: None,
        }
    }

    fn take(&mut self, key: &str) -> Vec<&'a Item> {
        self.items.extract_if(.., |item| item.key == key).collect()
    }

    pub(super) fn ignore(&mut self, keys: &str) {
        keys.split(' ').for_each(|key| drop(self.take(key)));
    }

    /// Text of any length. An empty one counts as absent.
    pub(super) fn long_text(&mut self, key: &str) -> Result<Option<Setting<'a>>, String> {
        let Some(item) = self.take(key).pop() else {
            return Ok(None);
        };
        let (Value::Text(text) | Value::Number(text)) = &item.value else {
            return Err(format!("line {}: {key}: must be text", item.line));
        };
        Ok((!text.is_empty()).then_some(Setting { item, text }))
    }

    pub(super) fn setting(&mut self, key: &str) -> Result<Option<Setting<'a>>, String> {
        let check = |setting: Setting<'a>| {
            checked("it", setting.text)
                .map(|_| setting)
                .map_err(|why| setting.mistake(&why))
        };
        self.long_text(key)?.map(check).transpose()
    }

    pub(super) fn text(&mut self, key: &str) -> Result<Option<String>, String> {
        Ok(self.setting(key)?.map(|setting| setting.text.into()))
    }

    pub(super) fn parsed<T>(
        &mut self,
        key: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        self.setting(key)?
            .map(|setting| setting.parsed(expected, parse))
            .transpose()
    }

    pub(super) fn flag(&mut self, key: &str) -> Result<Option<bool>, String> {
        self.parsed(key, "true or false", text::boolean)
    }

    /// As in the agent, text is octal, and a number is octal only if it starts with 0.
    pub(super) fn mode(&mut self, key: &str) -> Result<Option<u32>, String> {
        let Some(setting) = self.setting(key)? else {
            return Ok(None);
        };
        let is_decimal =
            matches!(setting.item.value, Value::Number(_)) && !setting.text.starts_with('0');
        let read = |text: &str| match is_decimal {
            true => mode(&format!("{:o}", text.parse::<u32>().ok()?)),
            false => mode(text),
        };
        setting.parsed("a mode such as 0640", read).map(Some)
    }

    /// One text, or a list of them.
    pub(super) fn words(&mut self, key: &str) -> Result<Vec<&'a str>, String> {
        let Some(item) = self.take(key).pop() else {
            return Ok(Vec::new());
        };
        let word = |value: &'a Value| match value {
            Value::Text(text) | Value::Number(text) => Ok(text.as_str()),
            _ => Err(format!(
                "line {}: {key}: must be text, or a list of texts",
                item.line
            )),
        };
        let words: Result<Vec<_>, _> = each(&item.value).iter().map(word).collect();
        Ok(words?.into_iter().filter(|word| !word.is_empty()).collect())
    }

    /// The blocks of this name, whether it is repeated or holds a list.
    pub(super) fn blocks(&mut self, key: &str) -> Result<Vec<Self>, String> {
        let mut blocks = Vec::new();
        for item in self.take(key) {
            for value in each(&item.value) {
                let Value::Block(items) = value else {
                    return Err(format!("line {}: {key}: must be a block", item.line));
                };
                blocks.push(Self::new(item.line, items));
            }
        }
        Ok(blocks)
    }

    /// As `blocks`, for those that have their type as a label or as a key.
    pub(super) fn typed_blocks(&mut self, key: &str) -> Result<Vec<(String, Self)>, String> {
        let mut typed = Vec::new();
        for mut block in self.blocks(key)? {
            if let [only] = block.items[..]
                && !matches!(only.value, Value::Text(_) | Value::Number(_))
            {
                block = block.block(&only.key)?;
                block.label = Some(&only.key);
            }
            let kind = block.text("type")?.or(block.label.map(String::from));
            typed.push((
                kind.ok_or_else(|| format!("line {}: {key}: has no type", block.line))?,
                block,
            ));
        }
        Ok(typed)
    }

    /// All the blocks of this name as one, which is empty if there is none.
    pub(super) fn block(&mut self, key: &str) -> Result<Self, String> {
        let blocks = self.blocks(key)?;
        Ok(Self {
            line: blocks.first().map_or(self.line, |first| first.line),
            items: blocks.into_iter().flat_map(|block| block.items).collect(),
            label: None,
        })
    }

    pub(super) fn finish(self) -> Result<(), Mistake> {
        match self.items.first() {
            Some(item) => Err(Mistake::needs_injector(format!(
                "line {}: the key {} is not supported; if the pod needs it,",
                item.line,
                text::quote(&item.key)
            ))),
            None => Ok(()),
        }
    }
}

fn each(value: &Value) -> &[Value] {
    match value {
        Value::List(values) => values,
        one => std::slice::from_ref(one),
    }
}
