//! Short, seeded runs of what the fuzz targets check, on input that is close to valid.

use std::process::Command;

use bookend_fuzz as properties;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const VALUES: &[&str] = &[
    "a", "b", ",", "true", "/", "..", "7", "4777", "1e99", "s", "-", "https://", "vault", "é",
    "\0", "tcp:", "{", "#",
];

/// One key and its value, as the fuzzer `annotations` reads them.
fn item(key: usize, value: &[u8]) -> Vec<u8> {
    [&[(key / 0xff) as u8, (key % 0xff) as u8], value, &[0xff]].concat()
}

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}

fn pieces(known: &'static [&'static str]) -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![6 => prop::sample::select(known).prop_map(Vec::from), 1 => prop::collection::vec(any::<u8>(), 0..3)];
    prop::collection::vec(piece, 0..8).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn frames(frames in prop::collection::vec((0..4u32, prop::collection::vec(prop_oneof![4 => Just(0u8), 1 => 0..6u8], 0..30)), 0..8)) {
        let framed = |(id, bytes): &(u32, Vec<u8>)| [&id.to_be_bytes()[..], &(bytes.len() as u32).to_be_bytes(), bytes].concat();
        properties::frames(&frames.iter().flat_map(framed).collect::<Vec<_>>());
    }

    #[test]
    fn metadata(input in pieces(&["/", "/metadata", "/instance", "Iden", "tity", "/oauth2/token", "..", "%2f", "%", "?", "resource=", "\\"])) {
        properties::metadata(&input);
    }

    #[test]
    fn templates(input in pieces(&["{{", "}}", "{{ if 1 }}", "{{ end }}", "{{ else", "{{ define ", "{{ block ", "{{ template ", "{{ printf ", "{{ regexMatch ", "\"", "`", "%", "[", "\\", "x", " $a", " :=", " | ", "(", "-", "é"])) {
        properties::templates(&input);
    }
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn annotations(items in prop::collection::vec((0..1000usize, pieces(VALUES)), 0..4)) {
        properties::annotations(&items.iter().flat_map(|(key, value)| item(*key, value)).collect::<Vec<_>>());
    }

    #[test]
    fn checks(input in pieces(&["tcp:", "http://", "grpc:", "80", "/", "{", "}", "[", "]", "exec: ", "command: ", "httpGet: ", "port: ", "&a ", "*a", "<<: ", "\n", "- ", "!!", ","])) {
        properties::checks(&input);
    }
}

#[test]
fn every_key_takes_a_value_of_the_largest_size_within_the_bounds() {
    for piece in ["a,", "[{{ if 1 }}"] {
        // Kubernetes allows a pod 256 KiB of annotations.
        let value = piece.repeat(250_000 / piece.len());
        for key in 0..=properties::KEYS.patterns().len() {
            properties::annotations(&item(key, value.as_bytes()));
        }
    }
}

#[test]
fn the_fuzzed_pod_reaches_every_provider_and_the_wait() {
    let explained = properties::annotations(b"");
    assert_eq!(explained["refused"], serde_json::json!([]));
    assert_eq!(
        explained["start"]["readyWhen"].as_object().unwrap().len(),
        8
    );
    let identities = explained["containers"][1]["identity"].as_array().unwrap();
    let served = identities.iter().filter(|each| each["injected"] == true);
    assert_eq!(served.count(), 6, "{identities:#?}");
}

#[test]
fn aliases_that_would_swell_are_refused_within_the_bounds() {
    let mut check = String::from("a0: &a0 [x,x,x,x,x,x,x,x,x]\n");
    for level in 1..6 {
        let aliases = vec![format!("*a{}", level - 1); 9].join(",");
        check += &format!("a{level}: &a{level} [{aliases}]\n");
    }
    let explained = properties::checks(check.as_bytes());
    assert_eq!(explained["refused"].as_array().unwrap().len(), 8);
}

#[test]
#[should_panic(expected = "bytes")]
fn an_input_that_takes_too_much_memory_fails() {
    properties::bounded(|| std::hint::black_box(vec![1u8; 17 << 20]).len());
}

#[test]
#[should_panic(expected = "processor")]
fn an_input_that_takes_too_long_fails() {
    let began = properties::processor_time();
    properties::bounded(|| {
        while properties::processor_time() <= began + properties::MOST_TIME * 11 / 10 {}
    });
}

#[test]
fn each_fuzzer_links_and_takes_an_input() {
    for fuzzer in [
        env!("CARGO_BIN_EXE_annotations"),
        env!("CARGO_BIN_EXE_checks"),
        env!("CARGO_BIN_EXE_frames"),
        env!("CARGO_BIN_EXE_hcl"),
        env!("CARGO_BIN_EXE_metadata"),
        env!("CARGO_BIN_EXE_references"),
        env!("CARGO_BIN_EXE_templates"),
    ] {
        let output = Command::new(fuzzer).arg("Cargo.toml").output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && log.contains("Executed"), "{log}");
    }
}
