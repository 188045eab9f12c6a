//! What EKS's webhook would give a pod. Pure.

use super::partition::Partition;
use crate::model::pod::{Container, OPT_IN, Pairs, Pod, ServiceAccount, is_on};
use crate::model::{config, limits, text};
use crate::providers::plan::{Grant, Injection, Plan, all_are_served, checked, token_mount};
use crate::providers::token::TokenFile;

pub const SKIP_LABEL: &str = "eks.amazonaws.com/skip-pod-identity-webhook";
pub const POD_IDENTITY_LABEL: &str = "eks.amazonaws.com/pod-identity";
/// The annotation by which a ServiceAccount asks for EKS Pod Identity. Only AWS knows of its association.
pub(crate) const POD_IDENTITY: &str = "bookend.dev/eks-pod-identity";
pub(crate) const AGENT_AUDIENCE: &str = "pods.eks.amazonaws.com";
const AGENT_VARIABLE: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
pub(super) const AGENT_TOKEN_VARIABLE: &str = "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE";
const POD_IDENTITY_VOLUME: &str = "eks-pod-identity-token";
/// Annotations, after the configured prefix.
pub const ROLE: &str = "role-arn";
pub const AUDIENCE: &str = "audience";
pub const REGIONAL: &str = "sts-regional-endpoints";
pub const EXPIRATION: &str = "token-expiration";
pub const SKIP: &str = "skip-containers";

pub const ROLE_VARIABLE: &str = "AWS_ROLE_ARN";
pub const TOKEN_VARIABLE: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";
const REGIONAL_VARIABLE: &str = "AWS_STS_REGIONAL_ENDPOINTS";
pub(super) const REGION_VARIABLES: [&str; 2] = ["AWS_DEFAULT_REGION", "AWS_REGION"];
pub(crate) const VOLUME: &str = "aws-iam-token";
const MIN_SECONDS: u64 = *limits::TOKEN_SECONDS.start();
const MAX_SECONDS: u64 = *limits::TOKEN_SECONDS.end();

/// Whether the pod's labels turn IRSA off.
pub fn is_skipped(labels: &Pairs) -> bool {
    labels.contains_key(SKIP_LABEL) && !is_on(labels, OPT_IN)
}

/// Whether the container has the webhook's volume and credentials, from the webhook or written by hand.
fn has_own_identity(container: &Container) -> bool {
    container.mounts_volume(|name| name == VOLUME)
        && (container.sets(ROLE_VARIABLE) || container.sets(TOKEN_VARIABLE))
}

fn has_pod_identity(pod: &Pod) -> bool {
    pod.label(POD_IDENTITY_LABEL).is_some() || has_agents_token(pod)
}

/// Whether the webhook has given the pod EKS Pod Identity.
pub(crate) fn has_agents_token(pod: &Pod) -> bool {
    pod.volume(POD_IDENTITY_VOLUME).is_some()
}

/// In a pod that the webhook skips, such a volume is its author's own.
pub(super) fn set_aside_webhook(pod: &mut Pod) -> bool {
    let [default_region, region] = REGION_VARIABLES;
    let variables = [
        ROLE_VARIABLE,
        TOKEN_VARIABLE,
        AGENT_VARIABLE,
        AGENT_TOKEN_VARIABLE,
        REGIONAL_VARIABLE,
        default_region,
        region,
    ];
    if pod.label(SKIP_LABEL).is_some() {
        return false;
    }
    // The label stays, or is added, so that IRSA is not taken for a like replacement.
    if has_agents_token(pod) {
        pod.metadata
            .labels
            .insert(POD_IDENTITY_LABEL.into(), "enabled".into());
    }
    pod.remove_volumes(
        |name| [VOLUME, POD_IDENTITY_VOLUME].contains(&name),
        &variables,
    )
}

/// Why the pod gets nothing, whatever its ServiceAccount says.
pub(super) fn passes_over(pod: &Pod, config: &config::Aws) -> Option<String> {
    let labels = &pod.metadata.labels;
    let has_region =
        |container: &Container| REGION_VARIABLES.iter().any(|name| container.sets(name));
    let served = |container: &Container| {
        has_own_identity(container) && (config.region.is_empty() || has_region(container))
    };
    if has_agents_token(pod) {
        Some("the webhook has given this pod EKS Pod Identity".into())
    } else if all_are_served(pod, &format!("{}/{SKIP}", config.annotation_prefix), served) {
        Some("the webhook has served this pod".into())
    } else if is_skipped(labels) {
        Some(format!(
            "the pod has the label {SKIP_LABEL}, and not {OPT_IN}: \"true\""
        ))
    } else {
        None
    }
}

/// The audience of the token that the webhook gives this account's pods.
pub(crate) fn audience<'a>(
    account: &'a ServiceAccount,
    config: &'a config::Aws,
) -> Result<&'a str, String> {
    let key = format!("{}/{AUDIENCE}", config.annotation_prefix);
    checked(&key, account.annotation(&key).unwrap_or(&config.audience))
}

/// Which of AWS's two identities a pod has.
pub(crate) enum Kind {
    /// IRSA, with the role's ARN.
    Role(String),
    PodIdentity,
}

/// The identity that the ServiceAccount asks for, or why it asks for none.
pub(crate) fn kind(
    pod: &Pod,
    account: &ServiceAccount,
    config: &config::Aws,
) -> Result<Result<Kind, String>, String> {
    let name = pod.account_name();
    let opt_in = account
        .annotation(POD_IDENTITY)
        .filter(|value| !value.trim().is_empty());
    match opt_in.map(|value| (value, text::boolean(value))) {
        Some((_, Some(true))) => return Ok(Ok(Kind::PodIdentity)),
        Some((value, None)) => {
            let value = text::quote(value);
            return Err(format!(
                "{POD_IDENTITY} is {value}, and must be true or false"
            ));
        }
        _ => {}
    }
    // SDKs try web identity first, so adding IRSA would change such a pod's role.
    if has_pod_identity(pod) {
        return Ok(Err(format!(
            "the pod has EKS Pod Identity, and the ServiceAccount {name} lacks the annotation {POD_IDENTITY}: \"true\""
        )));
    }
    let key = format!("{}/{ROLE}", config.annotation_prefix);
    Ok(
        match checked(&key, account.annotation(&key).unwrap_or_default())? {
            "" => Err(format!("the ServiceAccount {name} has no {key}")),
            role => Ok(Kind::Role(compose(role, config))),
        },
    )
}

/// Where an identity's token is, and how an SDK finds it.
struct Layout<'a> {
    audience: &'a str,
    mount_path: &'a str,
    file_name: &'a str,
    token_variable: &'a str,
    /// The variable that says what the token is exchanged for, and its value.
    source: (&'a str, String),
}

impl<'a> Layout<'a> {
    fn of(
        kind: Kind,
        account: &'a ServiceAccount,
        config: &'a config::Aws,
    ) -> Result<Self, String> {
        Ok(match kind {
            Kind::Role(role) => Self {
                audience: audience(account, config)?,
                mount_path: &config.mount_path,
                file_name: "token",
                token_variable: TOKEN_VARIABLE,
                source: (ROLE_VARIABLE, role),
            },
            Kind::PodIdentity => Self {
                audience: AGENT_AUDIENCE,
                mount_path: "/var/run/secrets/pods.eks.amazonaws.com/serviceaccount",
                file_name: POD_IDENTITY_VOLUME,
                token_variable: AGENT_TOKEN_VARIABLE,
                source: (AGENT_VARIABLE, config.pod_identity.agent_url.to_string()),
            },
        })
    }
}

pub(super) fn plan(
    pod: &Pod,
    account: &ServiceAccount,
    config: &config::Aws,
) -> Result<Plan, String> {
    let key = |name: &str| format!("{}/{name}", config.annotation_prefix);
    let mut grant = Grant::default();
    let kind = match kind(pod, account, config)? {
        Ok(kind) => kind,
        Err(why) => return Ok(Plan::Nothing(why)),
    };
    let asked_by = match &kind {
        Kind::Role(_) => key(ROLE),
        Kind::PodIdentity => POD_IDENTITY.into(),
    };
    grant.reason = format!("the ServiceAccount {} has {asked_by}", pod.account_name());
    if matches!(&kind, Kind::Role(role) if !(role.starts_with("arn:") && role.contains(":role/"))) {
        grant.notes.push(format!(
            "{asked_by} does not look like a role's ARN, and is passed on as it is"
        ));
    }

    let on_account = [account.annotation(&key(REGIONAL))];
    let regional = first_readable(&key(REGIONAL), on_account, text::boolean, &mut grant.notes);

    let expiration_key = key(EXPIRATION);
    let on_pod_or_account = [
        pod.annotation(&expiration_key),
        account.annotation(&expiration_key),
    ];
    let read_seconds = |value: &str| {
        value
            .trim()
            .parse::<i64>()
            .ok()
            .map(|n| n.try_into().unwrap_or(0))
    };
    let seconds = first_readable(
        &expiration_key,
        on_pod_or_account,
        read_seconds,
        &mut grant.notes,
    );
    let seconds = seconds
        .unwrap_or(config.token_expiration.0.as_secs())
        .max(MIN_SECONDS);
    if seconds > MAX_SECONDS {
        return Err(format!(
            "{expiration_key} is {seconds}, and Kubernetes allows at most {MAX_SECONDS}"
        ));
    }
    let layout = Layout::of(kind, account, config)?;
    let file = format!("aws/{}", layout.file_name);
    grant.token = Some(TokenFile::new(pod, layout.audience, seconds, &file));

    let (source_variable, source) = &layout.source;
    let token_file = format!("{}/{}", layout.mount_path, layout.file_name);
    let groups = [
        Group {
            is_wanted: regional.unwrap_or(config.regional_sts),
            variables: &[(REGIONAL_VARIABLE, "regional")],
        },
        Group {
            is_wanted: !config.region.is_empty(),
            variables: &REGION_VARIABLES.map(|name| (name, config.region.as_str())),
        },
        Group {
            is_wanted: true,
            variables: &[
                (source_variable, source),
                (layout.token_variable, &token_file),
            ],
        },
    ];
    grant.serve(pod, &key(SKIP), |container| {
        injection(container, &groups, layout.mount_path)
    });
    Ok(Plan::Grant(grant.into()))
}

/// The first of an annotation's values that can be read. As with the webhook, the others are ignored.
fn first_readable<'a, T>(
    key: &str,
    values: impl IntoIterator<Item = Option<&'a str>>,
    read: impl Fn(&str) -> Option<T>,
    notes: &mut Vec<String>,
) -> Option<T> {
    for value in values.into_iter().flatten() {
        match read(value) {
            Some(read) => return Some(read),
            None => notes.push(format!(
                "{key} is {}, which cannot be read and is ignored",
                text::quote(value)
            )),
        }
    }
    None
}

/// Variables, by name and value, that are added together, and only if the container sets none of them.
struct Group<'a> {
    is_wanted: bool,
    variables: &'a [(&'a str, &'a str)],
}

fn injection(container: &Container, groups: &[Group<'_>], mount_path: &str) -> Injection {
    let is_free =
        |group: &&Group<'_>| !group.variables.iter().any(|(name, _)| container.sets(name));
    let free: Vec<_> = groups.iter().filter(is_free).collect();
    if free.is_empty() {
        return Injection::default();
    }
    let added = free
        .iter()
        .filter(|group| group.is_wanted)
        .flat_map(|group| group.variables);
    let extras_only = has_own_identity(container);
    let mount = token_mount(container, mount_path, "aws").filter(|_| !extras_only);
    Injection {
        env: added
            .map(|(name, value)| ((*name).into(), (*value).into()))
            .collect(),
        mounts: mount.into_iter().collect(),
        extras_only,
        ..Injection::default()
    }
}

pub(crate) fn token_file(config: &config::Aws) -> String {
    format!("{}/token", config.mount_path)
}

/// Makes an ARN of a bare role name, where the account is configured.
fn compose(role: &str, config: &config::Aws) -> String {
    if role.contains("arn:") || config.account_id.is_empty() {
        return role.into();
    }
    let partition = Partition::of(&config.region).name;
    format!("arn:{partition}:iam::{}:role/{role}", config.account_id)
}
