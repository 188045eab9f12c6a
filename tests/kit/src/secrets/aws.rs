//! STS, Secrets Manager and Parameter Store. It leaves the check of signatures to `moto`.

use serde_json::{Value, json};

use super::{Refusal, Store, Version, admit, moto, read};
use crate::api::text;
use crate::cloud;
use crate::server::{Request, Response};

pub(super) fn answer(request: &Request) -> Response {
    if let Some(response) = moto::answer(request) {
        return response;
    }
    let output = match request.header("x-amz-target") {
        "" => return cloud::sts(request),
        "secretsmanager.GetSecretValue" => get_secret_value(request),
        "AmazonSSM.GetParameters" => get_parameters(request),
        // Existing roles allow no other call.
        _ => Err(Refusal::NoRight),
    };
    output.map_or_else(refuse, |output| Response::new(200, output))
}

/// Gives the caller, and the call's input.
fn open(request: &Request, store: Store, service: &str) -> Result<(String, Value), Refusal> {
    let scope = format!("/eu-west-1/{service}/aws4_request");
    if !request.header("authorization").contains(&scope) {
        return Err(Refusal::BadToken);
    }
    let owner = admit(
        store,
        request.header("host"),
        request.header("x-amz-security-token"),
        "",
    )?;
    Ok((owner, serde_json::from_slice(&request.body).unwrap()))
}

fn get_secret_value(request: &Request) -> Result<Value, Refusal> {
    let (owner, input) = open(request, Store::SecretsManager, "secretsmanager")?;
    let version = match (input["VersionId"].as_str(), input["VersionStage"].as_str()) {
        (Some(id), _) => Version::named(id),
        (None, None | Some("AWSCURRENT")) => Version::Latest,
        (None, Some("AWSPREVIOUS")) => Version::Previous,
        (None, Some(_)) => return Err(Refusal::NotFound),
    };
    let (_, value) = read(&owner, text(&input["SecretId"]), version)?;
    Ok(match str::from_utf8(&value) {
        Ok(text) => json!({"SecretString": text}),
        Err(_) => json!({"SecretBinary": crate::base64(&value)}),
    })
}

fn get_parameters(request: &Request) -> Result<Value, Refusal> {
    let (owner, input) = open(request, Store::ParameterStore, "ssm")?;
    let names = input["Names"].as_array().unwrap();
    assert!(
        names.len() <= 10 && input["WithDecryption"] == true,
        "{input}"
    );
    let mut found = Vec::new();
    let mut invalid = Vec::new();
    for asked in names.iter().map(text) {
        let (name, version) = match asked.split_once(':') {
            Some((name, selector)) => (name, Version::named(selector)),
            None => (asked, Version::Latest),
        };
        match read(&owner, name, version) {
            Ok((_, value)) => {
                found.push(json!({"Name": name, "Value": String::from_utf8(value).unwrap()}))
            }
            Err(Refusal::NotFound) => invalid.push(asked),
            Err(refusal) => return Err(refusal),
        }
    }
    Ok(json!({"Parameters": found, "InvalidParameters": invalid}))
}

fn refuse(refusal: Refusal) -> Response {
    let (status, code, message) = match refusal {
        Refusal::BadToken => (400, "UnrecognizedClientException", "the token is invalid"),
        Refusal::NoRight => (400, "AccessDeniedException", "no policy allows the action"),
        Refusal::NotFound => (400, "ResourceNotFoundException", "there is no such secret"),
        Refusal::Disabled => (400, "InvalidRequestException", "it is marked for deletion"),
        Refusal::Firewall => (
            400,
            "AccessDeniedException",
            "the endpoint's policy denies it",
        ),
        Refusal::Throttled => (400, "ThrottlingException", "the rate is exceeded"),
        Refusal::Down => (500, "InternalServiceError", "down for now"),
    };
    Response::new(status, json!({"__type": code, "message": message}))
}
