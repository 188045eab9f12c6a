//! Paths and modes, as pods write them. Pure.

/// A path without its empty and `.` parts, unless that leaves nothing, it climbs, or no file could be named so. A URL
/// would drop a tab or a line end, and so turn a path that has been checked into another.
pub fn clean(path: &str) -> Option<String> {
    let parts: Vec<_> = path
        .split('/')
        .filter(|part| !matches!(*part, "" | "."))
        .collect();
    let sound =
        |part: &&str| *part != ".." && part.len() <= 255 && !part.contains(char::is_control);
    ((1..=32).contains(&parts.len()) && parts.iter().all(sound)).then(|| parts.join("/"))
}

/// Reads an octal mode, without the setuid, setgid and sticky bits.
pub fn mode(text: &str) -> Option<u32> {
    u32::from_str_radix(text.trim_start_matches("0o"), 8)
        .ok()
        .filter(|mode| *mode <= 0o7777)
        .map(|mode| mode & 0o777)
}
