//! The lines that the daemon writes in a container's own log, and that `bookend why` reads there. Pure.

use std::time::Duration;

use serde::Deserialize;

use super::status::PodStatus;

/// A line that still holds is written again this often. So an older one shows that no daemon looks after the pod.
pub(crate) const REPEAT_AFTER: Duration = Duration::from_secs(60);

const HELD: &str = "bookend: this container's program is held, because ";
#[cfg(node)]
pub(crate) const RELEASED: &str = "bookend: the wait for the sidecars is over";
const STATUS_OPENING: &str = r#"{"bookend":"#;

#[cfg(node)]
pub(crate) fn held_line(reason: &str) -> String {
    format!("{HELD}{reason}")
}

#[cfg(node)]
pub(crate) fn status_line(status: &PodStatus) -> serde_json::Result<String> {
    Ok(format!(
        "{STATUS_OPENING}{}}}",
        serde_json::to_string(status)?
    ))
}

pub(crate) fn last_status(log: &str) -> Option<PodStatus> {
    #[derive(Deserialize)]
    struct Line {
        bookend: PodStatus,
    }
    // A line that the app has left unfinished can come before it.
    let (_, last) = log.rsplit_once(STATUS_OPENING)?;
    let line = format!("{STATUS_OPENING}{}", last.lines().next()?);
    serde_json::from_str(&line)
        .ok()
        .map(|line: Line| line.bookend)
}

/// Why the container's program is held, if that is the last word on it.
pub(crate) fn last_hold(log: &str) -> Option<&str> {
    let mut lines = log.lines().filter(|line| !line.starts_with(STATUS_OPENING));
    lines.next_back()?.strip_prefix(HELD)
}

#[cfg(all(test, node))]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_word_counts() {
        let status = |uid: &str| {
            let status = PodStatus {
                uid: uid.into(),
                ..PodStatus::default()
            };
            status_line(&status).unwrap()
        };
        let held = held_line("db is not ready");
        let log = format!("{}\n{held}\n{}\n", status("old"), status("new"));
        assert_eq!(last_status(&log).unwrap().uid, "new");
        assert_eq!(last_hold(&log), Some("db is not ready"));
        for next in [RELEASED, "the app's first line"] {
            assert_eq!(last_hold(&format!("{log}{next}\n")), None);
        }
        assert!(last_status(&format!("{log}{STATUS_OPENING} cut off\n")).is_none());
        assert_eq!(
            last_status(&format!("unfinished{}", status("a")))
                .unwrap()
                .uid,
            "a"
        );
    }
}
