//! One link, with both of its ends in this process.

use std::io::Write;
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::root::Reply;
use super::root::link::{self, News};
use super::worker;
use crate::model::limits;
use crate::providers::budget::Pool;

/// Serves a link whose requests are texts. Gives those that it has carried out, and how the link ended.
async fn serve(socket: UnixStream) -> (Vec<String>, Result<()>) {
    let done = Mutex::new(Vec::new());
    let carry_out = async |request: String| {
        match request.as_str() {
            "refused" => bail!("no"),
            "socket" => return Ok(Reply::done()?.with_socket(UnixStream::pair()?.0)),
            _ => done.lock().push(request.chars().take(9).collect()),
        }
        Reply::of(&request)
    };
    let (_news, queue) = mpsc::channel::<News<()>>(1);
    let room = Pool::alone(limits::WORKER_MESSAGE_BYTES);
    let ended = link::serve(socket.into(), queue, &room, || (), &carry_out)
        .await
        .map(drop);
    (done.into_inner(), ended)
}

fn frame(json: &str) -> Vec<u8> {
    let length = u32::try_from(json.len()).unwrap();
    [&length.to_be_bytes(), json.as_bytes()].concat()
}

#[tokio::test]
async fn requests_arrive_in_order_and_replies_bring_long_texts_failures_and_sockets() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let (core, link) = worker::link::open(theirs.into()).unwrap();
    let ask = async {
        core.tell_latest("key", &"stale");
        core.tell(&"second");
        core.tell_latest("key", &"first");
        let long = "x".repeat(1 << 20);
        assert!(core.ask::<String>(&long).await.unwrap() == long);
        assert_eq!(
            core.ask::<()>("refused").await.unwrap_err().to_string(),
            "no"
        );
        let ((), socket) = core.ask_with_socket("socket").await.unwrap();
        assert!(socket.is_some());
    };
    let work = async {
        tokio::select! {
            ended = link.run(|(), _| ()) => panic!("{ended:?}"),
            () = ask => {}
        }
    };
    let ((done, ended), ()) = tokio::join!(serve(ours), work);
    ended.unwrap();
    assert_eq!(done, ["first", "second", "xxxxxxxxx"]);
    assert!(core.ask::<()>("late").await.is_err());
}

#[tokio::test]
async fn what_a_worker_sent_before_it_died_is_carried_out() {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let sent = [r#"{"Ask": [0, "a"]}"#, r#"{"Tell": "b"}"#].map(frame);
    theirs.write_all(&sent.concat()).unwrap();
    theirs.write_all(&frame(r#"{"Tell": "cut"}"#)[..9]).unwrap();
    drop(theirs);
    let (done, ended) = serve(ours).await;
    ended.unwrap();
    assert_eq!(done, ["a", "b"]);
}

#[tokio::test]
async fn what_is_too_long_or_no_request_ends_the_link_and_is_not_quoted() {
    for (bytes, want) in [
        (u32::MAX.to_be_bytes().to_vec(), "over the limit"),
        (frame(r#"{"hunter2": 1}"#), "no request"),
        (frame(r#"{"Tell": "refused"}"#), "no"),
    ] {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(&bytes).unwrap();
        let why = serve(ours).await.1.unwrap_err().to_string();
        assert!(why.contains(want) && !why.contains("hunter2"), "{why}");
    }
}
