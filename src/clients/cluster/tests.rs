use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::time::Instant;

use super::*;

/// A server on loopback that gives these answers in turn, and a client for it. The thread returns the requests.
fn serve(
    folder: &std::path::Path,
    answers: &'static [&str],
) -> (Cluster, std::thread::JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = json!({
        "clusters": [{"cluster": {"server": format!("http://{}/prefix", listener.local_addr().unwrap())}}],
        "users": [{"user": {"token": "secret"}}],
        "contexts": [{"context": {}}],
    });
    std::fs::write(folder.join("kubeconfig"), kubeconfig.to_string()).unwrap();
    let answer = move |answer: &&str| {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        stream.write_all(answer.as_bytes()).unwrap();
        request.join("\n")
    };
    let server = std::thread::spawn(move || answers.iter().map(answer).collect());
    (
        Cluster::new(folder.join("kubeconfig"), "node".into(), None),
        server,
    )
}

#[tokio::test]
async fn a_call_is_made_again_when_retry_after_says() {
    let folder = tempfile::tempdir().unwrap();
    let answers = &[
        "HTTP/1.0 429 Too Many Requests\r\nRetry-After: 1\r\n\r\n",
        "HTTP/1.0 200 OK\r\n\r\n{\"a\": 1}",
    ];
    let (cluster, server) = serve(folder.path(), answers);
    let began = Instant::now();
    let answer: Value = cluster.get(&["api", "a/../b?c"]).await.unwrap();
    assert_eq!(answer, json!({"a": 1}));
    assert!(began.elapsed() >= Duration::from_secs(1));
    for request in server.join().unwrap() {
        assert!(
            request.starts_with("GET /prefix/api/a%2F..%2Fb%3Fc "),
            "{request}"
        );
        assert!(
            request.contains("authorization: Bearer secret"),
            "{request}"
        );
        assert!(request.contains("user-agent: bookend/"), "{request}");
    }
}

#[tokio::test]
async fn a_refusal_keeps_its_code_and_message() {
    let folder = tempfile::tempdir().unwrap();
    let answers = &["HTTP/1.0 403 Forbidden\r\n\r\n{\"code\": 403, \"message\": \"not yours\"}"];
    let (cluster, _server) = serve(folder.path(), answers);
    let error = cluster.get::<Value>(&["api"]).await.unwrap_err();
    assert!(is_forbidden(&error));
    assert_eq!(error.to_string(), "the API server said 403: not yours");
}

#[tokio::test]
async fn no_list_is_older_than_what_the_watch_has_shown() {
    let folder = tempfile::tempdir().unwrap();
    let answers = &[
        "HTTP/1.0 200 OK\r\n\r\n{\"metadata\": {\"resourceVersion\": \"5\"}}",
        "HTTP/1.0 200 OK\r\n\r\n{\"type\": \"ADDED\", \"object\": {\"metadata\": {\"resourceVersion\": \"9\"}}}\n\
         {\"type\": \"ERROR\", \"object\": {\"status\": \"Failure\", \"code\": 410}}\n",
        "HTTP/1.0 410 Gone\r\n\r\n{\"code\": 410}",
        "HTTP/1.0 200 OK\r\n\r\n{\"metadata\": {\"resourceVersion\": \"3\"}}",
    ];
    let (cluster, server) = serve(folder.path(), answers);
    let requests = tokio::select! {
        () = cluster.watch(drop) => panic!("the watch has ended"),
        requests = tokio::task::spawn_blocking(|| server.join().unwrap()) => requests.unwrap(),
    };
    assert!(requests[0].contains("resourceVersion=0"), "{requests:?}");
    assert!(
        requests[2].contains("resourceVersion=9&resourceVersionMatch=NotOlderThan"),
        "{requests:?}"
    );
    assert!(!requests[3].contains("resourceVersion"), "{requests:?}");
}
