//! Azure Key Vault.
//!
//! Its SDKs learn the tenant and the scope from a first refusal. Both are known here, which saves that call.

use serde::Deserialize;

use super::caller::{Failure, Service, read_json, text_at};
use super::entra;
use super::reader::Reader;
use super::value::Value;
use crate::providers::secrets::access::address;
use crate::providers::secrets::reference::VaultSecret;

const API_VERSION: &str = "7.5";
const SERVICE: Service = Service {
    name: "Key Vault",
    read_refusal,
};

#[derive(Deserialize)]
struct Bundle {
    value: String,
}

/// The inner code tells a missing right from a disabled secret and from a firewall.
fn read_refusal(body: &[u8]) -> (String, String) {
    let json = serde_json::from_slice(body).unwrap_or_default();
    let inner = Some(text_at(&json, "/error/innererror/code")).filter(|code| !code.is_empty());
    (
        inner.unwrap_or_else(|| text_at(&json, "/error/code")),
        text_at(&json, "/error/message"),
    )
}

pub(super) async fn read(reader: &Reader, secret: &VaultSecret) -> Result<Value, Failure> {
    let session = &reader.session;
    let azure = session.access.azure()?;
    let host = azure.host(secret)?;
    let path = ["secrets", &secret.name]
        .into_iter()
        .chain(secret.version.as_deref());
    let mut url = address(azure.endpoint.as_ref(), &host)?.join(path);
    url.query_pairs_mut()
        .append_pair("api-version", API_VERSION);
    let token = session.azure.get(entra::log_in(reader, azure)).await?;
    let client = reader.clients.azure()?;
    // The header tells the operator's endpoint which key vault is meant.
    let request = || {
        Ok(client
            .get(url.clone())
            .header("host", &host)
            .bearer_auth(&token))
    };
    let answer = session.caller.call(&SERVICE, &host, request).await;
    if answer
        .as_ref()
        .is_err_and(|failure| matches!(failure.refusal, Some((401, _))))
    {
        session.azure.forget(&token).await;
    }
    let bundle: Bundle = read_json(&SERVICE, &answer?)?;
    Ok(Value::Text(bundle.value))
}
