//! Passes the worker's log on to the daemon's, within limits.

use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use crate::model::bucket::Bucket;
use crate::model::{limits, text};

#[derive(Deserialize)]
struct Line {
    level: String,
    message: String,
    pod: Option<String>,
    container: Option<String>,
    reason: Option<String>,
    span: Option<Span>,
}

#[derive(Deserialize)]
struct Span {
    pod: Option<String>,
}

/// Reads until the worker has ended. Gives its last words: what it wrote that is no line of a log.
pub(super) async fn relay(output: impl AsyncRead + Unpin) -> String {
    let mut output = BufReader::new(output);
    let mut allowance = Bucket::with_rate(limits::WORKER_LOG_RATE);
    let mut last_words = String::new();
    loop {
        let mut bytes = Vec::new();
        let mut within_limit = (&mut output).take(limits::WORKER_LOG_LINE_BYTES);
        if !matches!(within_limit.read_until(b'\n', &mut bytes).await, Ok(1..)) {
            return last_words;
        }
        match serde_json::from_slice(&bytes) {
            Ok(line) if allowance.take() => log(line),
            Ok(_) => {}
            // What follows the cause is advice on backtraces.
            Err(_) if bytes.starts_with(b"note: ") => {}
            Err(_) => last_words = text::clip(&one_line(&String::from_utf8_lossy(&bytes)), 400),
        }
    }
}

fn one_line(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}

fn log(line: Line) {
    let pod = line.pod.or(line.span.and_then(|span| span.pod));
    let container = line.container;
    let reason = line.reason;
    let message = one_line(&line.message);
    let from = "worker";
    match line.level.as_str() {
        "ERROR" => tracing::error!(from, pod, container, reason, "{message}"),
        "WARN" => tracing::warn!(from, pod, container, reason, "{message}"),
        _ => tracing::info!(from, pod, container, reason, "{message}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_last_words_are_the_last_that_are_no_line_of_the_log() {
        let output = concat!(
            "earlier\n",
            "memory allocation of 9 bytes failed\x1b\n",
            "note: run with `RUST_BACKTRACE=1`\n",
            r#"{"level": "INFO", "message": "later"}"#,
        );
        assert_eq!(
            relay(output.as_bytes()).await,
            "memory allocation of 9 bytes failed "
        );
    }
}
