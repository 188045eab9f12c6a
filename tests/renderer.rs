//! The confined renderer, at the limits that the manual states.

use std::io::Write;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

/// Renders a template with the secret `kv/a`, whose one key is `v`.
fn render(template: &str, secret: &str) -> Vec<u8> {
    let answer = json!({"data": {"v": secret}}).to_string();
    let job = json!({
        "templates": [{"text": template}],
        "namespace": "team",
        "answers": [[{"verb": "read", "path": "kv/a", "data": {}}, answer]],
        "check_only": false,
    });
    let mut command = Command::new(env!("CARGO_BIN_EXE_bookend"));
    let mut child = command
        .arg("render-templates")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(job.to_string().as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", output.status);
    let output: Value = serde_json::from_slice(&output.stdout).unwrap();
    let content = output["results"][0]["Done"]["content"]
        .as_str()
        .unwrap_or_else(|| panic!("{}", output["results"]));
    BASE64_STANDARD.decode(content).unwrap()
}

#[test]
fn a_large_secret_that_is_read_many_times_is_parsed_once() {
    let template = r#"{{ range 500 }}{{ if (secret "kv/a").Data.v }}x{{ end }}{{ end }}"#;
    assert_eq!(render(template, &"s".repeat(700_000)).len(), 500);
}

#[test]
fn the_largest_binary_secret_comes_out_whole() {
    let binary = vec![0xff; 3_000_000];
    let template = r#"{{ base64Decode (secret "kv/a").Data.v }}"#;
    assert!(render(template, &BASE64_STANDARD.encode(&binary)) == binary);
}

#[test]
fn a_renderer_has_no_more_priority_than_the_worker() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bookend"));
    let mut child = command
        .arg("render-templates")
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let read = |file| std::fs::read_to_string(format!("/proc/{}/{file}", child.id())).unwrap();
    let is_confined =
        |status: String| status.contains("NoNewPrivs:\t1") && status.contains("Seccomp:\t2");
    // It sleeps only when it waits for its input.
    while !(is_confined(read("status")) && read("status").contains("State:\tS")) {
        assert!(!read("status").contains("State:\tZ"));
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let stat = read("stat");
    let niceness: i32 = stat.split(' ').nth(18).unwrap().parse().unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(niceness >= 10, "{stat}");
}
