//! AWS Secrets Manager. Its call for a batch needs an IAM action that existing roles lack, so each secret is one call.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::json;

use super::aws::{self, Operation};
use super::caller::{Failure, Service};
use super::reader::Reader;
use super::value::Value;
use crate::providers::secrets::reference::ManagedSecret;

const SERVICE: Service = Service {
    name: "Secrets Manager",
    read_refusal: aws::read_refusal,
};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Output {
    secret_string: Option<String>,
    secret_binary: Option<String>,
}

pub(super) async fn read(reader: &Reader, secret: &ManagedSecret) -> Result<Value, Failure> {
    let operation = Operation {
        service: &SERVICE,
        signing_name: "secretsmanager",
        target: "secretsmanager.GetSecretValue",
        region: &secret.region,
    };
    let mut input = json!({"SecretId": secret.arn});
    if let Some(stage) = &secret.stage {
        input["VersionStage"] = json!(stage);
    }
    if let Some(version) = &secret.version {
        input["VersionId"] = json!(version);
    }
    let credentials = aws::credentials(reader, &secret.region).await?;
    let output: Output = aws::call(reader, &credentials, &operation, &input).await?;
    let binary = output
        .secret_binary
        .and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
    let value = output
        .secret_string
        .map(Value::Text)
        .or(binary.map(Value::Binary));
    Ok(value.ok_or("Secrets Manager's answer has no value".to_owned())?)
}
