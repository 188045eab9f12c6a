//! Reads annotation values as their authors meant them.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Splits a list of names. Commas, semicolons and white space all separate, and quotes are dropped: none of them can
/// be part of a container's name.
pub fn names(list: &str) -> Vec<&str> {
    list.split(|c: char| c.is_whitespace() || ",;\"'[]".contains(c))
        .filter(|name| !name.is_empty())
        .collect()
}

/// Reads a boolean in any of the spellings of Go and YAML.
pub fn boolean(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "t" | "true" | "y" | "yes" | "on" => Some(true),
        "0" | "f" | "false" | "n" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Reads `90s`, `1m30s`, `1.5h` or a bare number of seconds, up to a year.
pub fn duration(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    // Lower case, because to the library a capital M is a month.
    let lower = text.trim().to_ascii_lowercase();
    let parsed = match lower.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&lower).ok(),
    };
    match parsed {
        Some(duration) if duration <= YEAR => Ok(duration),
        Some(_) => Err(format!("{} is over the limit of a year", quote(text))),
        None => Err(format!(
            "{} is not a duration such as 500ms, 5s or 1m30s",
            quote(text)
        )),
    }
}

/// Whether it has so many characters, each an ASCII letter, a digit or one of `others`.
pub(crate) fn is_made_of(text: &str, length: RangeInclusive<usize>, others: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || others.contains(c);
    length.contains(&text.len()) && text.chars().all(is_allowed)
}

/// Matches `text` against a pattern in which `*` stands for any run of characters.
pub fn matches(pattern: &str, text: &str) -> bool {
    let Some((head, pattern)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, tail) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let between = text
        .strip_prefix(head)
        .and_then(|rest| rest.strip_suffix(tail));
    between
        .and_then(|rest| {
            middle
                .split('*')
                .try_fold(rest, |rest, part| Some(rest.split_once(part)?.1))
        })
        .is_some()
}

/// The same text, kept for the rest of the process's life. It is for the few names that a configuration gives.
pub(crate) fn intern(name: &str) -> &'static str {
    static NAMES: parking_lot::Mutex<Vec<&str>> = parking_lot::Mutex::new(Vec::new());
    let mut names = NAMES.lock();
    if let Some(known) = names.iter().find(|known| **known == name) {
        return known;
    }
    let kept = String::from(name).leak();
    names.push(kept);
    kept
}

/// Quotes someone else's text for a message, on one line and cut short.
pub fn quote(text: &str) -> String {
    format!("{:?}", clip(text, 120))
}

/// Cuts `text` to at most `chars` characters and an ellipsis.
pub fn clip(text: &str, chars: usize) -> String {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// The known word that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = clip(word, 200).to_ascii_lowercase();
    let similar_in_length = known
        .into_iter()
        .filter(|k| k.len().abs_diff(word.len()) <= 2);
    let scored = similar_in_length.map(|k| {
        (
            strsim::damerau_levenshtein(&word, &k.to_ascii_lowercase()),
            k,
        )
    });
    scored
        .min()
        .filter(|(distance, _)| *distance <= 2)
        .map(|(_, k)| k)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_meant() {
        for list in [
            "a,b",
            "a, b",
            "a;b",
            " a ; b ;",
            "a,b,",
            "a b",
            "\"a\",\"b\"",
            "[a, b]",
            "a\r\nb\n",
        ] {
            assert_eq!(names(list), ["a", "b"], "{list:?}");
        }
        assert!(names(" , ").is_empty());
    }

    #[test]
    fn booleans() {
        for (text, want) in [
            ("True", Some(true)),
            (" 1", Some(true)),
            ("FALSE", Some(false)),
            ("nope", None),
        ] {
            assert_eq!(boolean(text), want, "{text:?}");
        }
    }

    #[test]
    fn durations() {
        for (text, ms) in [
            ("5s", 5000),
            ("5", 5000),
            (" 1m30s", 90_000),
            ("1.5s", 1500),
            ("2M", 120_000),
            ("0", 0),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_millis(ms)), "{text:?}");
        }
        for text in ["", "soon", "-5s", "-1", "NaN", "1e300", "99999999999h"] {
            assert!(duration(text).is_err(), "{text:?}");
        }
        assert!(duration("400d").unwrap_err().contains("limit of a year"));
    }

    #[test]
    fn patterns() {
        for (pattern, text) in [
            ("*", ""),
            ("a", "a"),
            ("a-*", "a-b"),
            ("*-b", "a-b"),
            ("a*b*c", "a1b2c"),
        ] {
            assert!(matches(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [
            ("a", "ab"),
            ("a-*", "b-a"),
            ("ab*ba", "aba"),
            ("a*x*c", "abc"),
        ] {
            assert!(!matches(pattern, text), "{pattern} {text}");
        }
    }
}
