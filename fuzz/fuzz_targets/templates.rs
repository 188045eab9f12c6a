#![no_main]

#[allow(dead_code, reason = "each target uses one of the properties")]
#[path = "../../tests/parsers/properties.rs"]
mod properties;

libfuzzer_sys::fuzz_target!(|input: &[u8]| properties::templates(input));
