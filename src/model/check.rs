//! A readiness check as people write it, in the annotation `bookend.dev/ready.NAME` or in the catalogue.

use std::str::FromStr;

use serde::Deserialize;
use serde_json::Value;

use super::pod::{Grpc, HttpGet, Probe, TcpSocket};
use super::yaml::annotation;
use super::{limits, text};

const FORMS: &str =
    "tcp:5432, http:8080/ready, grpc:9000, listening or {exec: {command: [/ready]}}";

/// An address such as `tcp:5432` or `http://localhost:8080/ready`, the word `listening`, or a probe as Kubernetes writes one.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "Value")]
pub struct Check(pub(crate) Form);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Form {
    Probe(Box<Probe>),
    /// The sidecar listens, on any port or socket.
    Listening,
}

impl Check {
    fn of(probe: Probe) -> Self {
        Self(Form::Probe(probe.into()))
    }
}

impl FromStr for Check {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        if written.len() > limits::VALUE_BYTES {
            let limit = limits::VALUE_BYTES;
            return Err(format!("it is longer than {limit} bytes, the limit"));
        }
        let not_a_check = || format!("{} is not a check such as {FORMS}", text::quote(written));
        if written.trim().eq_ignore_ascii_case("listening") {
            return Ok(Self(Form::Listening));
        }
        if let Some(probe) = from_address(written.trim()) {
            return Ok(Self::of(probe));
        }
        match annotation::read(written) {
            Ok(object) if object.is_object() => from_object(&object),
            Ok(_) | Err(annotation::Error::Malformed) => Err(not_a_check()),
            Err(over_limit) => Err(over_limit.to_string()),
        }
    }
}

impl TryFrom<Value> for Check {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value {
            Value::String(written) => written.parse(),
            other => other.to_string().parse(),
        }
    }
}

fn from_object(object: &Value) -> Result<Check, String> {
    let probe: Probe = serde_path_to_error::deserialize(object).map_err(|why| why.to_string())?;
    let handlers = [
        probe.exec.is_some(),
        probe.http_get.is_some(),
        probe.tcp_socket.is_some(),
        probe.grpc.is_some(),
    ];
    match handlers.into_iter().filter(|is_set| *is_set).count() {
        1 => Ok(Check::of(probe)),
        _ => Err("a probe needs exactly one of exec, httpGet, tcpSocket and grpc".into()),
    }
}

/// Reads `SCHEME:PORT/PATH`, `SCHEME://HOST:PORT/PATH`, or a port's number alone.
///
/// The host is the pod's loopback unless one is given, since that is where a main container calls its sidecar.
fn from_address(address: &str) -> Option<Probe> {
    let (scheme, rest) = match address.parse::<u16>() {
        Ok(_) => ("tcp", address),
        Err(_) => address.split_once(':')?,
    };
    let scheme = scheme.to_ascii_lowercase();
    let rest = rest.trim_start().trim_start_matches('/');
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let (host, port) = authority.rsplit_once(':').unwrap_or(("", authority));
    if port.is_empty() || rest.contains(char::is_whitespace) {
        return None;
    }
    let host = match host.trim_matches(['[', ']']) {
        "" => "localhost".to_owned(),
        host => host.to_owned(),
    };
    let mut probe = Probe::default();
    match scheme.as_str() {
        "tcp" if path.is_empty() => {
            let port = port.into();
            probe.tcp_socket = Some(TcpSocket { host, port });
        }
        "http" | "https" => {
            probe.http_get = Some(HttpGet {
                host,
                port: port.into(),
                path: path.into(),
                scheme,
                http_headers: Vec::new(),
            });
        }
        // Kubernetes's probe has no host, and always goes to the pod's address.
        "grpc" if !authority.contains(':') => {
            probe.grpc = Some(Grpc {
                port: port.parse().ok()?,
                service: path.into(),
            });
        }
        _ => return None,
    }
    Some(probe)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pod::tests::from_yaml;

    #[test]
    fn a_check_is_read_in_every_spelling() {
        let tcp = "tcpSocket: {host: localhost, port: '5432'}";
        let http = "httpGet: {host: localhost, port: admin, path: 'a/b?c', scheme: http}";
        let exec = "exec: {command: [/ready]}";
        for (written, want) in [
            ("5432", tcp),
            (" TCP:5432\n", tcp),
            ("tcp: 5432", tcp),
            ("tcp://:5432", tcp),
            ("tcp://localhost:5432/", tcp),
            ("tcp://[::1]:80", "tcpSocket: {host: '::1', port: '80'}"),
            ("http:admin/a/b?c", http),
            ("http://localhost:admin/a/b?c", http),
            ("grpc:9000/db", "grpc: {port: 9000, service: db}"),
            ("grpc: {port: 9000}", "grpc: {port: 9000}"),
            (r#"{"exec": {"command": ["/ready"]}}"#, exec),
            ("exec:\r\n  command:\r\n    - /ready\r\n", exec),
        ] {
            assert_eq!(written.parse(), Ok(Check::of(from_yaml(want))), "{written}");
        }
        assert_eq!(" Listening".parse(), Ok(Check(Form::Listening)));
    }

    #[test]
    fn a_bad_check_names_its_cause() {
        for (written, want) in [
            ("ready", "is not a check such as tcp:5432"),
            ("udp:53", "is not a check"),
            ("tcp:", "exactly one of"),
            ("70000", "is not a check"),
            ("grpc://example.com:9000", "is not a check"),
            ("{tcpsocket: {port: 80}}", "exactly one of"),
            ("{exec: {command: /ready}}", "exec.command"),
            (
                "{a: &a [x], exec: {command: *a}}",
                "aliases are not allowed",
            ),
            (&"a".repeat(3000), "2048 bytes"),
        ] {
            let error = written.parse::<Check>().unwrap_err();
            assert!(error.contains(want), "{written}: {error}");
        }
    }
}
