//! Key Vault's Get Secret. The header `Host` says which vault is meant.

use serde_json::{Value, json};

use super::{Refusal, Store, Version, admit, read};
use crate::cloud::{ENTRA, TENANT};
use crate::server::{Request, Response};

const RESOURCE: &str = "https://vault.azure.net";

pub(super) fn answer(request: &Request) -> Response {
    match request.path.split_once("?api-version=") {
        Some((path, _)) if request.method == "GET" => {
            get_secret(request, path).map_or_else(refuse, |bundle| Response::new(200, bundle))
        }
        _ => Response::new(400, json!({"error": {"code": "BadParameter"}})),
    }
}

fn get_secret(request: &Request, path: &str) -> Result<Value, Refusal> {
    let host = request.header("host");
    let token = request.header("authorization").strip_prefix("Bearer ");
    let scope = format!("{RESOURCE}/.default");
    let owner = admit(
        Store::KeyVault,
        host,
        token.ok_or(Refusal::BadToken)?,
        &scope,
    )?;
    let (name, version) = match Vec::from_iter(path.trim_matches('/').split('/'))[..] {
        [_, name] => (name, Version::Latest),
        [_, name, version] => (name, Version::named(version)),
        _ => return Err(Refusal::NotFound),
    };
    let id = format!("{host}/secrets/{name}");
    let (number, value) = read(&owner, &id, version)?;
    Ok(json!({
        "id": format!("https://{id}/{number:032}"),
        "value": String::from_utf8(value).unwrap(),
        "attributes": {"enabled": true},
    }))
}

fn refuse(refusal: Refusal) -> Response {
    let (status, code, inner_code) = match refusal {
        Refusal::BadToken => (401, "Unauthorized", None),
        Refusal::NoRight => (403, "Forbidden", Some("ForbiddenByRbac")),
        Refusal::NotFound => (404, "SecretNotFound", None),
        Refusal::Disabled => (403, "Forbidden", Some("SecretDisabled")),
        Refusal::Firewall => (403, "Forbidden", Some("ForbiddenByFirewall")),
        Refusal::Throttled => (429, "Throttled", None),
        Refusal::Down => (503, "ServiceUnavailable", None),
    };
    let mut error = json!({"code": code, "message": "the request is refused"});
    if let Some(code) = inner_code {
        error["innererror"] = json!({"code": code});
    }
    let mut response = Response::new(status, json!({"error": error}));
    response.head += &match refusal {
        Refusal::BadToken => {
            format!(
                "www-authenticate: Bearer authorization=\"{ENTRA}/{TENANT}\", resource=\"{RESOURCE}\"\r\n"
            )
        }
        Refusal::Throttled => "retry-after: 1\r\n".into(),
        _ => String::new(),
    };
    response
}
