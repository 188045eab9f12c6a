//! What the usual webhook would give a pod in its `direct` mode. Pure.

use std::sync::LazyLock;

use regex_lite::Regex;
use serde_json::json;

use crate::model::config::{self, Address};
use crate::model::pod::{Container, Pod, ServiceAccount};
use crate::model::text;
use crate::providers::plan::{Grant, Injection, Plan, checked, token_mount, token_seconds};
use crate::providers::token::TokenFile;

pub(super) const PROVIDER: &str = "cloud.google.com/workload-identity-provider";
pub(super) const EMAIL: &str = "cloud.google.com/service-account-email";
pub(super) const AUDIENCE: &str = "cloud.google.com/audience";
pub(super) const EXPIRATION: &str = "cloud.google.com/token-expiration";
pub(super) const MODE: &str = "cloud.google.com/injection-mode";
pub(super) const SKIP: &str = "cloud.google.com/skip-containers";

pub(super) const CREDENTIALS_VARIABLE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
const OVERRIDE_VARIABLE: &str = "CLOUDSDK_AUTH_CREDENTIAL_FILE_OVERRIDE";
const FOLDER_VARIABLE: &str = "CLOUDSDK_CONFIG";
const REGION_VARIABLE: &str = "CLOUDSDK_COMPUTE_REGION";
const PROJECT_VARIABLE: &str = "CLOUDSDK_CORE_PROJECT";
/// gsutil reads none of those. It reads its settings from the files that one of these two names.
const BOTO_VARIABLES: [&str; 2] = ["BOTO_PATH", "BOTO_CONFIG"];

pub(super) const VOLUME: &str = "gcp-iam-token";
const TOKEN_FOLDER: &str = "/var/run/secrets/sts.googleapis.com/serviceaccount";
/// gcloud writes here.
const GCLOUD_FOLDER: &str = "/var/run/secrets/gcloud/config";
/// Where the modes `direct` and `gcloud` put the file.
pub(super) const CREDENTIALS_FILES: [&str; 2] = [
    "/var/run/secrets/workload-identity/federation.json",
    "/var/run/secrets/gcloud/config/federation.json",
];
pub(super) const BOTO_FILE: &str = "/var/run/secrets/workload-identity/boto.cfg";
/// These are in the pod's folder.
const BOTO_SOURCE: &str = "gcp/boto.cfg";
const TOKEN_SOURCE: &str = "gcp/token";
const CREDENTIALS_SOURCE: &str = "gcp/federation.json";
const MIN_SECONDS: u64 = 3600;

/// Both values become parts of URLs.
static PROVIDER_FORM: LazyLock<Regex> = LazyLock::new(|| {
    let form =
        r"^projects/[\w.-]+/locations/[\w.-]+/workloadIdentityPools/[\w.-]+/providers/[\w.-]+$";
    Regex::new(form).expect("the pattern is covered by a test")
});
static EMAIL_FORM: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^[\w.+-]+@[\w.-]+$").expect("the pattern is covered by a test"));

pub(super) fn set_aside_webhook(pod: &mut Pod) -> bool {
    let variables = [CREDENTIALS_VARIABLE, OVERRIDE_VARIABLE, FOLDER_VARIABLE];
    let was_served = pod.remove_volumes(|name| name == VOLUME, &variables);
    if was_served {
        pod.remove_volumes(
            |name| ["gcloud-config", "external-credential-config"].contains(&name),
            &[],
        );
        pod.remove_containers(&["gcloud-setup"]);
    }
    was_served
}

pub(super) fn plan(
    pod: &Pod,
    account: &ServiceAccount,
    config: &config::Gcp,
) -> Result<Plan, String> {
    let account_name = pod.account_name();
    let value = |key| account.annotation(key).filter(|value| !value.is_empty());
    if value(PROVIDER).or(value(EMAIL)).is_none() {
        return Ok(Plan::Nothing(format!(
            "the ServiceAccount {account_name} has no {PROVIDER}"
        )));
    }
    let required = |key, form: &Regex, example: &str| {
        let found = value(key)
            .ok_or_else(|| format!("the ServiceAccount {account_name} also needs {key}"))?;
        match form.is_match(checked(key, found)?) {
            true => Ok(found),
            false => Err(format!(
                "{key} is {}, and must look like {example}",
                text::quote(found)
            )),
        }
    };
    let example = "projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/NAME";
    let provider = required(PROVIDER, &PROVIDER_FORM, example)?;
    let email = required(EMAIL, &EMAIL_FORM, "NAME@PROJECT.iam.gserviceaccount.com")?;
    let is_known = |mode: &&str| ["direct", "gcloud"].contains(&mode.to_lowercase().as_str());
    if let Some(mode) = value(MODE).filter(|mode| !is_known(mode)) {
        return Err(format!(
            "{MODE} is {}, and must be direct or gcloud",
            text::quote(mode)
        ));
    }

    let audience = checked(AUDIENCE, value(AUDIENCE).unwrap_or(&config.audience))?;
    let seconds =
        token_seconds(EXPIRATION, pod, account)?.unwrap_or(config.token_expiration.0.as_secs());
    let token_file = format!("{TOKEN_SOURCE}/token");
    let mut grant = Grant {
        reason: format!("the ServiceAccount {account_name} has {PROVIDER}"),
        token: Some(TokenFile::new(
            pod,
            audience,
            seconds.max(MIN_SECONDS),
            &token_file,
        )),
        files: [
            (
                CREDENTIALS_SOURCE.into(),
                credentials(provider, email, config),
            ),
            (BOTO_SOURCE.into(), boto_settings()),
        ]
        .into(),
        ..Grant::default()
    };
    grant.serve(pod, SKIP, |container| injection(container, email, config));
    let served = pod
        .all_containers()
        .filter(|container| grant.containers.contains_key(&container.name));
    let notes = served.filter_map(|container| {
        Some(format!(
            "{} sets {}, so gsutil has the pod's identity only if it reads {BOTO_FILE} by that",
            container.name,
            own_boto_variable(container)?
        ))
    });
    grant.notes.extend(notes);
    Ok(Plan::Grant(grant.into()))
}

/// What the webhook's `gcloud auth login` leaves for gsutil.
fn boto_settings() -> String {
    let [direct_file, _] = CREDENTIALS_FILES;
    format!("[Credentials]\ngs_external_account_file = {direct_file}\n")
}

fn own_boto_variable(container: &Container) -> Option<&'static str> {
    BOTO_VARIABLES.into_iter().find(|name| container.sets(name))
}

/// The file that tells Google's libraries how to exchange the token.
fn credentials(provider: &str, email: &str, config: &config::Gcp) -> String {
    let base =
        |set: &Option<Address>, usual: &str| set.as_ref().map_or(usual.into(), Address::to_string);
    let sts = base(&config.sts_url, "https://sts.googleapis.com");
    let iam = base(
        &config.iam_credentials_url,
        "https://iamcredentials.googleapis.com",
    );
    let credentials = json!({
        "type": "external_account",
        "audience": format!("//iam.googleapis.com/{provider}"),
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": format!("{sts}/v1/token"),
        "service_account_impersonation_url": format!("{iam}/v1/projects/-/serviceAccounts/{email}:generateAccessToken"),
        "credential_source": {"file": format!("{TOKEN_FOLDER}/token"), "format": {"type": "text"}},
    });
    credentials.to_string()
}

/// As with the webhook, the first three variables replace the container's own.
fn injection(container: &Container, email: &str, config: &config::Gcp) -> Injection {
    let [direct_file, gcloud_file] = CREDENTIALS_FILES;
    // The first two are where gsutil looks by default.
    let boto_path = format!("/etc/boto.cfg:~/.boto:{BOTO_FILE}");
    let always = [
        (CREDENTIALS_VARIABLE, direct_file),
        (OVERRIDE_VARIABLE, direct_file),
        (FOLDER_VARIABLE, GCLOUD_FOLDER),
    ];
    let domain = email.split_once('@').map_or("", |(_, domain)| domain);
    let project = domain
        .strip_suffix(".iam.gserviceaccount.com")
        .unwrap_or_default();
    let optional = [
        (REGION_VARIABLE, config.region.as_str()),
        (PROJECT_VARIABLE, project),
    ];
    let optional = optional
        .into_iter()
        .filter(|(name, value)| !value.is_empty() && !container.sets(name));
    let [boto_variable, _] = BOTO_VARIABLES;
    let for_gsutil = match own_boto_variable(container) {
        Some(_) => None,
        None => Some((boto_variable, boto_path.as_str())),
    };
    let variables = always.into_iter().chain(for_gsutil).chain(optional);

    let mut mounts = vec![
        (TOKEN_FOLDER, TOKEN_SOURCE),
        (direct_file, CREDENTIALS_SOURCE),
        (BOTO_FILE, BOTO_SOURCE),
    ];
    let mut scratch = Vec::new();
    if !container.mounts_at(GCLOUD_FOLDER) {
        scratch.push(GCLOUD_FOLDER.into());
        mounts.push((gcloud_file, CREDENTIALS_SOURCE));
    }
    Injection {
        env: variables
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        mounts: mounts
            .into_iter()
            .filter_map(|(at, source)| token_mount(container, at, source))
            .collect(),
        scratch,
        ..Injection::default()
    }
}
