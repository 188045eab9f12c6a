//! Logs a pod in to Key Vault, at Entra or through its identity binding.

use std::time::Duration;

use reqwest::Client;
use serde::Deserialize;

use super::caller::{Failure, Service, read_json, text_at};
use super::reader::Reader;
use crate::model::config::Address;
use crate::providers::azure::messages::BindingProxy;
use crate::providers::azure::worker::entra::exchange_form;
use crate::providers::secrets::access::Azure;
use crate::providers::secrets::messages::LoginRequest;

const ENTRA: Service = Service {
    name: "Entra",
    read_refusal: |body| {
        let json = serde_json::from_slice(body).unwrap_or_default();
        (
            text_at(&json, "/error"),
            text_at(&json, "/error_description"),
        )
    },
};

#[derive(Deserialize)]
struct Issued {
    access_token: String,
    expires_in: u64,
}

pub(super) async fn log_in(reader: &Reader, azure: &Azure) -> Result<(String, Duration), Failure> {
    let assertion: String = reader.ask_core(LoginRequest::AzureToken).await?;
    let (client, address) = route(reader, azure).await?;
    let url = address.join([azure.tenant.as_str(), "oauth2", "v2.0", "token"]);
    let resource = format!("https://{}", azure.dns_suffix);
    let form = exchange_form(&azure.client, &resource, &assertion);
    let request = || Ok(client.post(url.clone()).form(&form));
    let body = reader
        .session
        .caller
        .call(&ENTRA, &address.to_string(), request)
        .await?;
    let issued: Issued = read_json(&ENTRA, &body)?;
    Ok((issued.access_token, Duration::from_secs(issued.expires_in)))
}

async fn route(reader: &Reader, azure: &Azure) -> Result<(Client, Address), Failure> {
    let Some(binding) = &azure.binding else {
        return Ok((reader.clients.azure()?, azure.authority.clone()));
    };
    let proxy: BindingProxy = reader.ask_core(LoginRequest::BindingProxy).await?;
    let url = proxy.address.url();
    let port = url.port().unwrap_or(443);
    let address = format!("https://{}:{port}{}", binding.sni_name, url.path()).parse()?;
    Ok((reader.clients.binding(&proxy, &binding.sni_name)?, address))
}
