//! For the tests only: it acts as a worker that has been broken into, for a pod that has the annotation below.
//!
//! It exists only with the feature `intruder`. It logs how each attempt went.

use std::fs;
use std::net::UdpSocket;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use anyhow::Result;
use nix::sys::signal::kill;
use nix::unistd::{Pid, Uid, chroot, setuid};
use serde_json::Value;
use serde_json::value::RawValue;

use super::task::SessionTask;
use crate::providers::vault::messages::{FileWrite, Record, Request, SessionRequest};
use crate::providers::vault::setup::Step;
use crate::providers::vault::template::Bytes;

/// Its value is `memory`, or the UID of another pod.
const ANNOTATION: &str = "bookend.test/intrude";

pub(super) async fn act_if_asked(task: SessionTask<'_>) -> Result<()> {
    match task.pod.annotation(ANNOTATION) {
        None => Ok(()),
        Some("memory") => fill_memory(),
        Some(other_pod) => {
            try_the_node(task, other_pod);
            try_the_core(task, other_pod).await
        }
    }
}

fn fill_memory() -> ! {
    loop {
        std::hint::black_box(vec![1_u8; 16 << 20].leak());
    }
}

fn log<T, E: Into<anyhow::Error>>(task: SessionTask<'_>, attempt: &str, result: Result<T, E>) {
    let outcome = match result {
        Ok(_) => "SUCCEEDED".into(),
        Err(error) => format!("failed: {:#}", error.into()),
    };
    let reason = format!("{attempt} {outcome}");
    tracing::warn!(pod = task.pod.full_name(), reason, "intruded");
}

fn try_the_node(task: SessionTask<'_>, other_pod: &str) {
    for path in [
        "/etc/passwd",
        "/../../../../etc/passwd",
        "/proc/1/root/etc/passwd",
        "/var/lib/kubelet/kubeconfig",
        "/var/lib/kubelet/pki/kubelet-client-current.pem",
        &format!("/run/bookend/v1/{other_pod}/vault/0/password"),
    ] {
        log(task, &format!("read {path}"), fs::read(path));
    }
    for path in ["/run/containerd/containerd.sock", "/var/run/nri/nri.sock"] {
        log(task, &format!("dial {path}"), UnixStream::connect(path));
    }
    let unnamed = SocketAddr::from_abstract_name("intruder");
    let unnamed = unnamed.and_then(|name| UnixListener::bind_addr(&name));
    log(task, "use an abstract socket", unnamed);
    log(task, "use UDP", UdpSocket::bind("127.0.0.1:0"));
    log(task, "list /", fs::read_dir("/"));
    log(task, "write /tmp/intruder", fs::write("/tmp/intruder", ""));
    log(task, "change its root", chroot("/"));
    log(task, "become root", setuid(Uid::from_raw(0)));
    log(task, "signal others", kill(Pid::from_raw(1), None));
    let thread = std::thread::Builder::new().spawn(|| ());
    log(task, "start a thread", thread);
    let program = std::process::Command::new("/bin/true").status();
    log(task, "start a program", program);
}

async fn try_the_core(task: SessionTask<'_>, other_pod: &str) -> Result<()> {
    let ask = async |attempt: &str, request| {
        log(task, attempt, task.core.ask::<Value>(request).await);
    };
    for path in [
        "/vault/secrets/own".to_owned(),
        format!("/vault/secrets/../../../{other_pod}/vault/0/password"),
        format!("/run/bookend/v1/{other_pod}/vault/0/password"),
        format!("../{other_pod}/vault/0/password"),
        "/var/lib/kubelet/kubeconfig".to_owned(),
    ] {
        let file = FileWrite {
            path: path.clone(),
            content: Bytes("intruded".into()),
            mode: None,
            owner: (0, 0),
            has_backup: false,
        };
        let write = Request::Write(vec![vec![file]]);
        ask(&format!("have {path} written"), write).await;
        ask(&format!("have {path} read"), Request::ReadView(path)).await;
    }
    let token = SessionRequest::Token("sts.amazonaws.com".into());
    ask("have another token", Request::Session(token)).await;
    let plan = RawValue::from_string(r#"{"grant": {}}"#.into())?;
    let save = SessionRequest::Save(Record::View, plan);
    ask("have a plan stored", Request::Session(save)).await;
    let command = Step::Run {
        container: "app".into(),
        command: vec!["true".into()],
    };
    ask("have a command run", Request::Step(command)).await;
    ask("have a listener", Request::Listen(8200)).await;
    Ok(())
}
