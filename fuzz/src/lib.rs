//! What has to hold for any input to the parsers that we wrote. The fuzz targets and the seeded tests both call these.

mod pods;

use std::time::Duration;

use bookend::metadata::route::{Route, route};
use bookend::nri::mux::Decoder;
use bookend::vault::template::{self, Job, Rendered, Template};
use nix::time::ClockId;

pub use self::pods::{KEYS, annotations, checks};

/// What one input may take, in a build that is unoptimised or instrumented.
pub const MOST_TIME: Duration = Duration::from_millis(500);
const MOST_BYTES: u64 = 16 << 20;

/// This thread's. It hardly depends on the machine's load.
pub fn processor_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap().into()
}

/// Fails if the work takes too much memory or too long.
pub fn bounded<T>(work: impl FnOnce() -> T) -> T {
    let began = processor_time();
    let mut result = None;
    let bytes = allocation_counter::measure(|| result = Some(work())).bytes_max;
    let time = processor_time() - began;
    assert!(bytes <= MOST_BYTES, "it took {bytes} bytes");
    assert!(time <= MOST_TIME, "it took {time:?} on the processor");
    result.unwrap()
}

pub fn hcl(input: &[u8]) {
    bounded(|| bookend::fuzzing::hcl(input));
}

pub fn references(value: &str) {
    bounded(|| bookend::fuzzing::references(value));
}

/// How the bytes are cut makes no difference.
pub fn frames(input: &[u8]) {
    let mut decoder = Decoder::default();
    let piecemeal: Result<Vec<_>, _> = input.chunks(3).map(|part| decoder.feed(part)).collect();
    assert_eq!(
        bounded(|| Decoder::default().feed(input)),
        piecemeal.map(|packets| packets.concat())
    );
}

/// What is passed on to the real service has nothing in its path to interpret.
pub fn metadata(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let (path, query) = text.split_once('?').unwrap_or((&text, ""));
    if bounded(|| route(path, query, "client")) == Route::Pass {
        let plain = path
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"/-_.".contains(&byte));
        assert!(
            plain && !path.to_ascii_lowercase().contains("identity") && !path.contains("./"),
            "{path}"
        );
    }
}

/// `explain` refuses no template that renders, and passes none that does not parse. Loops are left out, since only the
/// renderer's process limits their time. Delimiters may follow the text, each after a byte 0xff.
pub fn templates(input: &[u8]) {
    let mut parts = input
        .split(|byte| *byte == 0xff)
        .map(|part| String::from_utf8_lossy(part).into_owned());
    let mut next = || parts.next().filter(|part| !part.is_empty());
    let template = Template {
        text: next().unwrap_or_default(),
        left: next(),
        right: next(),
        ..Template::default()
    };
    let checked = bounded(|| template::check(&template));
    if ["range", "template", "block"]
        .iter()
        .any(|word| template.text.contains(word))
    {
        return;
    }
    // The engine catches a function's panic. An error can also quote the word from the template.
    let quotable = template.text.contains("panicked");
    let Some(output) = template::render(&Job {
        templates: vec![template],
        ..Job::default()
    }) else {
        return;
    };
    match (&output.results[0], checked) {
        (Rendered::Failed(why), checked) => {
            assert!(quotable || !why.contains("panicked"), "{why}");
            assert!(
                checked.is_err() || !why.starts_with("it does not parse"),
                "{why}"
            );
        }
        (_, checked) => assert_eq!(checked, Ok(())),
    }
}
