#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(bookend_fuzz::annotations(input)));
