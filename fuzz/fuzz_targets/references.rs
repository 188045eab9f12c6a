#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| bookend_fuzz::references(input));
