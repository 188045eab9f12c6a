//! AWS Parameter Store. A whole account has 40 calls a second, and existing roles may allow only `GetParameters`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::aws::{self, Operation};
use super::caller::{Failure, Service};
use super::reader::{Read, Reader};
use super::value::Value;
use crate::providers::secrets::reference::{Parameter, Secret};

const SERVICE: Service = Service {
    name: "Parameter Store",
    read_refusal: aws::read_refusal,
};
const BATCH: usize = 10;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Output {
    parameters: Vec<Found>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Found {
    name: String,
    #[serde(default, rename = "ARN")]
    arn: String,
    value: String,
}

/// The parameters of each call. Those in one call are in one account and region, and have one selector, so no name is there twice.
pub(super) fn batches(parameters: Vec<&Parameter>) -> Vec<Vec<&Parameter>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for parameter in parameters {
        let place = (&parameter.region, &parameter.account, &parameter.selector);
        groups.entry(place).or_default().push(parameter);
    }
    let batches = groups.values().flat_map(|group| group.chunks(BATCH));
    batches.map(<[_]>::to_vec).collect()
}

pub(super) async fn read(reader: &Reader, batch: Vec<&Parameter>) -> Read {
    let together = call(reader, &batch).await;
    // One parameter that the role may not read fails its whole call.
    let must_part = batch.len() > 1 && together.as_ref().is_err_and(Failure::is_final);
    let mut read = Vec::new();
    for parameter in batch {
        let value = match must_part {
            true => value_in(&call(reader, &[parameter]).await, parameter),
            false => value_in(&together, parameter),
        };
        read.push((Secret::ParameterStore(parameter.clone()), value));
    }
    read
}

async fn call(reader: &Reader, batch: &[&Parameter]) -> Result<Output, Failure> {
    let region = batch.first().map_or("", |parameter| &parameter.region);
    let operation = Operation {
        service: &SERVICE,
        signing_name: "ssm",
        target: "AmazonSSM.GetParameters",
        region,
    };
    let credentials = aws::credentials(reader, region).await?;
    let names = batch
        .iter()
        .map(|parameter| name_to_send(parameter, &credentials.account_id));
    let input = json!({"Names": Vec::from_iter(names), "WithDecryption": true});
    aws::call(reader, &credentials, &operation, &input).await
}

/// As in ECS, the caller's own go by their names. For another account's, that would read a namesake.
fn name_to_send(parameter: &Parameter, own_account: &str) -> String {
    let name = match parameter.account == own_account {
        true => &parameter.name,
        false => &parameter.arn,
    };
    match &parameter.selector {
        Some(selector) => format!("{name}:{selector}"),
        None => name.clone(),
    }
}

fn value_in(output: &Result<Output, Failure>, parameter: &Parameter) -> Result<Value, Failure> {
    let is_it = |found: &&Found| {
        found.arn == parameter.arn
            || found.name.trim_start_matches('/') == parameter.name.trim_start_matches('/')
    };
    let found = output
        .as_ref()
        .map_err(Failure::clone)?
        .parameters
        .iter()
        .find(is_it);
    let found =
        found.ok_or("Parameter Store has no such parameter, version or label".to_owned())?;
    Ok(Value::Text(found.value.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::providers::secrets::reference::parse;

    fn parameter(end: &str) -> Parameter {
        match parse(&format!("arn:aws:ssm:{end}")).unwrap().secret {
            Secret::ParameterStore(parameter) => parameter,
            other => panic!("{other}"),
        }
    }

    #[test]
    fn ten_go_in_one_call_unless_their_answers_could_be_confused() {
        let plain = (0..11).map(|n| format!("eu-west-1:111111111111:parameter/p{n}"));
        let others = [
            "eu-west-1:111111111111:parameter/p0:3",
            "eu-west-1:222222222222:parameter/p0",
            "eu-west-2:111111111111:parameter/p0",
        ];
        let all: Vec<_> = plain
            .chain(others.map(String::from))
            .map(|end| parameter(&end))
            .collect();
        let batches = batches(all.iter().collect());
        assert_eq!(
            Vec::from_iter(batches.iter().map(Vec::len)),
            [10, 1, 1, 1, 1]
        );
    }

    #[test]
    fn only_another_accounts_parameter_goes_by_its_arn() {
        let ours = parameter("eu-west-1:111111111111:parameter/a/b:live");
        assert_eq!(name_to_send(&ours, "111111111111"), "/a/b:live");
        let want = "arn:aws:ssm:eu-west-1:111111111111:parameter/a/b:live";
        assert_eq!(name_to_send(&ours, "222222222222"), want);
    }
}
