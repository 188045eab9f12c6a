//! Logs a pod in to AWS, and signs its calls.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::RequestBuilder;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::caller::{Failure, Service, read_json, text_at};
use super::reader::Reader;
use crate::model::config::Address;
use crate::providers::secrets::access::{Aws, AwsIdentity, address};
use crate::providers::secrets::messages::LoginRequest;

const STS: Service = Service {
    name: "STS",
    read_refusal,
};
const AGENT: Service = Service {
    name: "the Pod Identity agent",
    read_refusal: |body| (String::new(), String::from_utf8_lossy(body).into()),
};
/// With one of these, a service says that the credentials are of no more use.
const DEAD_CREDENTIALS: [&str; 3] = [
    "ExpiredTokenException",
    "InvalidClientTokenId",
    "UnrecognizedClientException",
];

/// As the agent gives them. They have no `Debug`, so that they cannot be logged by accident.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Credentials {
    access_key_id: String,
    secret_access_key: String,
    token: String,
    expiration: String,
    #[serde(default)]
    pub account_id: String,
}

/// A call to a service that speaks AWS's JSON protocol.
pub(super) struct Operation<'a> {
    pub service: &'a Service,
    /// The service's name in its host and in a signature.
    pub signing_name: &'a str,
    pub target: &'a str,
    pub region: &'a str,
}

/// The code and the message in a refusal. That is XML from STS, and from what stands in front of the other services.
pub(super) fn read_refusal(body: &[u8]) -> (String, String) {
    let (code, message) = match serde_json::from_slice::<Value>(body) {
        Ok(json) => (
            text_at(&json, "/__type"),
            text_at(&json, "/message") + &text_at(&json, "/Message"),
        ),
        Err(_) => (xml_text(body, "Code"), xml_text(body, "Message")),
    };
    // After a bad signature, further lines repeat the request with its token.
    let first_line = message.lines().next().unwrap_or_default();
    (
        code.rsplit('#').next().unwrap_or_default().into(),
        first_line.into(),
    )
}

fn xml_text(body: &[u8], element: &str) -> String {
    let find = || {
        let document = roxmltree::Document::parse(str::from_utf8(body).ok()?).ok()?;
        let found = document
            .descendants()
            .find(|node| node.tag_name().name() == element)?;
        Some(found.text()?.trim().to_owned())
    };
    find().unwrap_or_default()
}

/// STS is asked in the operator's region, or else in this one.
pub(super) async fn credentials(
    reader: &Reader,
    region: &str,
) -> Result<Arc<Credentials>, Failure> {
    reader.session.aws.get(log_in(reader, region)).await
}

async fn log_in(reader: &Reader, region: &str) -> Result<(Credentials, Duration), Failure> {
    let aws = reader.session.access.aws()?;
    let token: String = reader.ask_core(LoginRequest::AwsToken).await?;
    let credentials = match &aws.identity {
        AwsIdentity::PodIdentity { agent } => ask_agent(reader, agent, &token).await?,
        AwsIdentity::Role { arn, session } => {
            let region = if aws.region.is_empty() {
                region
            } else {
                &aws.region
            };
            assume_role(reader, aws, region, [arn, session, &token]).await?
        }
    };
    let expires = credentials.expiration.parse::<jiff::Timestamp>();
    let expires = SystemTime::from(
        expires
            .ok()
            .context("the answer to the pod's login has no credentials")?,
    );
    let life = expires
        .duration_since(SystemTime::now())
        .unwrap_or_default();
    Ok((credentials, life))
}

async fn ask_agent(reader: &Reader, agent: &Address, token: &str) -> Result<Credentials, Failure> {
    let client = reader.clients.agent()?;
    let request = || {
        Ok(client
            .get(agent.url().clone())
            .header("authorization", token))
    };
    let body = reader
        .session
        .caller
        .call(&AGENT, &agent.to_string(), request)
        .await?;
    read_json(&AGENT, &body)
}

async fn assume_role(
    reader: &Reader,
    aws: &Aws,
    region: &str,
    [role, session, token]: [&str; 3],
) -> Result<Credentials, Failure> {
    let address = address(aws.endpoint.as_ref(), &aws.host("sts", region)?)?;
    let form = [
        ("Action", "AssumeRoleWithWebIdentity"),
        ("Version", "2011-06-15"),
        ("RoleArn", role),
        ("RoleSessionName", session),
        ("WebIdentityToken", token),
    ];
    let client = reader.clients.aws()?;
    let request = || Ok(client.post(address.url().clone()).form(&form));
    let body = reader
        .session
        .caller
        .call(&STS, &address.to_string(), request)
        .await;
    let body = body.map_err(|failure| format!("cannot assume {role}: {}", failure.why))?;
    Ok(Credentials {
        access_key_id: xml_text(&body, "AccessKeyId"),
        secret_access_key: xml_text(&body, "SecretAccessKey"),
        token: xml_text(&body, "SessionToken"),
        expiration: xml_text(&body, "Expiration"),
        account_id: role.split(':').nth(4).unwrap_or_default().into(),
    })
}

pub(super) async fn call<T: DeserializeOwned>(
    reader: &Reader,
    credentials: &Arc<Credentials>,
    operation: &Operation<'_>,
    input: &Value,
) -> Result<T, Failure> {
    let aws = reader.session.access.aws()?;
    let host = aws.host(operation.signing_name, operation.region)?;
    let address = address(aws.endpoint.as_ref(), &host)?;
    let client = reader.clients.aws()?;
    let input = input.to_string();
    let request = || {
        signed(
            client.post(address.url().clone()),
            &address,
            credentials,
            operation,
            &input,
        )
    };
    let answer = reader
        .session
        .caller
        .call(operation.service, &address.to_string(), request)
        .await;
    if answer
        .as_ref()
        .is_err_and(|failure| failure.has_code(&DEAD_CREDENTIALS))
    {
        reader.session.aws.forget(credentials).await;
    }
    read_json(operation.service, &answer?)
}

fn signed(
    mut request: RequestBuilder,
    address: &Address,
    credentials: &Credentials,
    operation: &Operation<'_>,
    body: &str,
) -> Result<RequestBuilder> {
    let headers = [
        ("content-type", "application/x-amz-json-1.1"),
        ("x-amz-target", operation.target),
    ];
    let identity = aws_credential_types::Credentials::new(
        &credentials.access_key_id,
        &credentials.secret_access_key,
        Some(credentials.token.clone()),
        None,
        "bookend",
    )
    .into();
    let parameters = SigningParams::builder()
        .identity(&identity)
        .region(operation.region)
        .name(operation.signing_name)
        .time(SystemTime::now())
        .settings(SigningSettings::default())
        .build()?;
    let content = SignableBody::Bytes(body.as_bytes());
    let signable =
        SignableRequest::new("POST", address.url().as_str(), headers.into_iter(), content)?;
    let (signature, _) = sign(signable, &parameters.into())?.into_parts();
    for (name, value) in headers.into_iter().chain(signature.headers()) {
        request = request.header(name, value);
    }
    Ok(request.body(body.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_gives_its_code_and_never_the_request_that_it_repeats() {
        let body = br#"{"__type": "com.amazon.coral.service#InvalidSignatureException",
            "message": "It does not match.\n\nThe Canonical String should have been\n'x-amz-security-token:hunter2'"}"#;
        let want = (
            "InvalidSignatureException".into(),
            "It does not match.".into(),
        );
        assert_eq!(read_refusal(body), want);
    }

    #[test]
    fn sts_is_read_with_its_namespace_and_its_escapes() {
        let body = br#"<ErrorResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/">
            <Error><Code>AccessDenied</Code><Message>a &amp; b</Message></Error></ErrorResponse>"#;
        assert_eq!(read_refusal(body), ("AccessDenied".into(), "a & b".into()));
        assert_eq!(xml_text(b"<html>", "Code"), "");
    }
}
