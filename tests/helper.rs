//! What the linker has put in `bookend-helper`.
#![cfg(all(target_os = "linux", debug_assertions))] // an optimised build has no symbols

use memchr::memmem;

/// Symbols have each name after its length.
fn has_code_of(program: &[u8], name: &str) -> bool {
    memmem::find(program, format!("{}{name}", name.len()).as_bytes()).is_some()
}

#[test]
fn the_helper_has_no_tls_yaml_templates_or_kubernetes_client() {
    let whole = std::fs::read(env!("CARGO_BIN_EXE_bookend")).unwrap();
    let helper = std::fs::read(env!("CARGO_BIN_EXE_bookend-helper")).unwrap();
    for name in [
        "rustls",
        "aws_lc_rs",
        "reqwest",
        "kube_client",
        "tonic",
        "serde_saphyr",
        "granit_parser",
        "gotmpl",
    ] {
        assert!(has_code_of(&whole, name), "{name} is out of use");
        assert!(!has_code_of(&helper, name), "the helper has {name}");
    }
}
