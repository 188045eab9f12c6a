//! The clouds' secrets in files.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use node_tests::restricted;
use node_tests::secrets::{FOLDER, add_reader, with_files};
use testkit::api::text;
use testkit::pod::idle;
use testkit::secrets::Refusal;
use testkit::secrets::Store::{KeyVault, ParameterStore, SecretsManager};
use testkit::{daemon, until, until_true};

use crate::team;

#[test]
fn files_follow_a_rotation_and_keep_their_last_good_values() {
    let team = team("cloud-files");
    let owner = add_reader(&team);
    let files = [
        ("key.der", SecretsManager.put(&owner, "key", [0xff, 0])),
        (
            "user",
            SecretsManager.put(&owner, "db", r#"{"user": "first"}"#) + ":user::",
        ),
        ("region", ParameterStore.put(&owner, "region", "west")),
        (
            "password",
            KeyVault.put(&owner, "password", "files-hunter2"),
        ),
    ];
    let files = files
        .each_ref()
        .map(|(name, reference)| (*name, reference.as_str()));
    let template = with_files(restricted(idle("app")), &files).bookend("secret-refresh", "10s");
    let pod = team.pod("app", &template);
    let folder = format!("/proc/{}/root{FOLDER}", pod.pid("app"));
    let path = |name| format!("{folder}/{name}");
    let content = |name| fs::read(path(name)).unwrap();
    let inode = |name| fs::metadata(path(name)).unwrap().ino();

    assert_eq!(content("key.der"), [0xff, 0]);
    let script = format!(
        "cd {FOLDER}; stat -fc %T .; stat -c '%a %u' user; cat user region; touch new 2>&1; true"
    );
    let want = "tmpfs\n600 1000\nfirstwesttouch: new: Read-only file system\n";
    assert_eq!(pod.exec("app", &script), want);

    let unchanged = inode("region");
    let mut opened_before = fs::File::open(path("user")).unwrap();
    KeyVault.refuse(&owner, "password", Some(Refusal::Disabled));
    SecretsManager.put(&owner, "db", r#"{"user": "second"}"#);
    until_true("the rotation", || content("user") == b"second");
    let mut old = String::new();
    opened_before.read_to_string(&mut old).unwrap();
    assert_eq!(old, "first", "the file was written in place");
    assert_eq!(inode("region"), unchanged);

    let problem = until("the report", || {
        let problem = text(&daemon::status_of(&pod)["lastProblem"]).to_owned();
        problem.contains("SecretDisabled").then_some(problem)
    });
    assert!(problem.contains("keep their last values"), "{problem}");
    assert_eq!(content("password"), b"files-hunter2");
    let labels = r#"namespace="cloud-files",provider="secret-files""#;
    assert!(daemon::metric("bookend_failures_total", labels) > 0.0);

    KeyVault.put(&owner, "password", "mended");
    KeyVault.refuse(&owner, "password", None);
    until_true("the next try", || content("password") == b"mended");
    super::assert_told_to_nobody(&pod, "files-hunter2");
}

#[test]
fn a_container_waits_until_every_file_is_there() {
    let team = team("cloud-files-absent");
    let owner = add_reader(&team);
    let present = ParameterStore.put(&owner, "present", "a");
    let absent = KeyVault.reference(&owner, "absent");
    let pod = team.pod(
        "app",
        &with_files(idle("app"), &[("a", &present), ("b", &absent)]),
    );
    pod.event("SecretNotFound");
    pod.reaches("app", "waiting");
}
