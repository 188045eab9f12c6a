//! Short, seeded runs of what the fuzz targets check, on input that is close to valid.

mod properties;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn pieces(known: &'static [&'static str]) -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![6 => prop::sample::select(known).prop_map(Vec::from), 1 => prop::collection::vec(any::<u8>(), 0..3)];
    prop::collection::vec(piece, 0..8).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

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

    #[test]
    fn annotations(items in prop::collection::vec((0..255u8, pieces(&["a", "b", ",", "true", "/", "..", "7", "4777", "1e99", "s", "-", "https://", "vault", "é"])), 0..4)) {
        properties::annotations(&items.iter().flat_map(|(key, value)| [&[*key], value.as_slice(), &[0xff]].concat()).collect::<Vec<_>>());
    }
}
