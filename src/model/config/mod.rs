//! The configuration file. Every key is optional; `docs/configuration.md` describes each.

pub(crate) mod catalogue;
pub(crate) mod defined;
mod ineffective;
mod load;
mod tolerated;
mod values;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use self::catalogue::Entry;
use self::defined::Definition;
pub use self::load::{load, parse};
pub(crate) use self::load::{load_tolerantly, parse_tolerantly};
pub use self::values::{Address, Cloud, Span};
use crate::model::object::ObjectKind;
use crate::model::text;

macro_rules! sections {
    ($($(#[$derive:meta])* $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty = $default:expr),* $(,)? })*) => {$(
        #[derive(Clone, Debug, Deserialize, PartialEq)]
        $(#[$derive])*
        #[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a section of keys")]
        pub struct $name { $($(#[$meta])* pub $field: $type),* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default),* }
            }
        }
    )*};
}

sections! {
    Config {
        mode: Mode = Mode::Enforce,
        enforce_namespaces: Vec<String> = Vec::new(),
        /// Whether `observe` mode tries each pod's tokens and secrets, and delivers nothing.
        rehearse: bool = false,
        fail_closed: FailClosed = FailClosed::default(),
        azure: Azure = Azure::default(),
        aws: Aws = Aws::default(),
        vault: Vault = Vault::default(),
        gcp: Gcp = Gcp::default(),
        providers: Vec<Definition> = Vec::new(),
        sidecars: Sidecars = Sidecars::default(),
        tokens: Tokens = Tokens::default(),
        nri: Nri = Nri::default(),
        metrics: Metrics = Metrics::default(),
    }
    FailClosed {
        include: Vec<String> = vec!["*".into()],
        exclude: Vec<String> = vec!["kube-system".into()],
    }
    Azure {
        enabled: bool = true,
        namespaces: Namespaces = Namespaces::default(),
        tenant_id: String = String::new(),
        cloud: Cloud = Cloud::Public,
        #[serde(deserialize_with = "values::https")]
        authority_host: Option<Address> = None,
        #[serde(deserialize_with = "values::optional")]
        ca_file: Option<PathBuf> = None,
        audience: String = "api://AzureADTokenExchange".into(),
        token_path: AzureTokenPath = AzureTokenPath::Legacy,
        metadata_address: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(169, 254, 169, 254), 80),
        identity_binding: IdentityBinding = IdentityBinding::default(),
        secrets: AzureSecrets = AzureSecrets::default(),
    }
    #[derive(Serialize)]
    IdentityBinding {
        /// Bindings are off while it is empty.
        #[serde(deserialize_with = "values::domain")]
        sni_name: String = String::new(),
        audience: String = "api://AKSIdentityBinding".into(),
        token_proxy: Address = Address::known("https://kubernetes.default.svc.cluster.local"),
        #[serde(deserialize_with = "values::https", skip_serializing_if = "Option::is_none")]
        token_proxy_from_node: Option<Address> = None,
        #[serde(deserialize_with = "values::optional", skip_serializing_if = "Option::is_none")]
        ca_file: Option<PathBuf> = None,
    }
    AzureSecrets {
        enabled: bool = false,
        #[serde(deserialize_with = "values::domain")]
        dns_suffix: String = String::new(),
        #[serde(deserialize_with = "values::https")]
        endpoint_url: Option<Address> = None,
    }
    Aws {
        enabled: bool = true,
        namespaces: Namespaces = Namespaces::default(),
        region: String = String::new(),
        regional_sts: bool = false,
        audience: String = "sts.amazonaws.com".into(),
        token_expiration: Span = Span::seconds(86_400),
        #[serde(deserialize_with = "values::absolute")]
        mount_path: String = "/var/run/secrets/eks.amazonaws.com/serviceaccount".into(),
        annotation_prefix: String = "eks.amazonaws.com".into(),
        account_id: String = String::new(),
        pod_identity: PodIdentity = PodIdentity::default(),
        secrets: AwsSecrets = AwsSecrets::default(),
        #[serde(deserialize_with = "values::optional")]
        endpoint_url: Option<Address> = None,
        #[serde(deserialize_with = "values::domain")]
        dns_suffix: String = String::new(),
        fips: bool = false,
        #[serde(deserialize_with = "values::optional")]
        ca_file: Option<PathBuf> = None,
    }
    PodIdentity {
        agent_url: Address = Address::known("http://169.254.170.23/v1/credentials"),
    }
    AwsSecrets {
        enabled: bool = false,
    }
    #[derive(Serialize)]
    Vault {
        #[serde(deserialize_with = "values::optional", skip_serializing_if = "Option::is_none")]
        address: Option<Address> = None,
        namespaces: Namespaces = Namespaces::default(),
        allowed_addresses: Vec<Address> = Vec::new(),
        #[serde(deserialize_with = "values::optional", skip_serializing_if = "Option::is_none")]
        ca_file: Option<PathBuf> = None,
        trust_only_ca_file: bool = false,
        #[serde(deserialize_with = "values::optional", skip_serializing_if = "Option::is_none")]
        client_cert_file: Option<PathBuf> = None,
        #[serde(deserialize_with = "values::optional", skip_serializing_if = "Option::is_none")]
        client_key_file: Option<PathBuf> = None,
        auth_path: String = "auth/kubernetes".into(),
        allowed_auth_paths: Vec<String> = Vec::new(),
        vault_namespace: String = String::new(),
        default_template: DefaultTemplate = DefaultTemplate::Map,
        revoke_on_shutdown: bool = false,
        render_interval: Span = Span::seconds(300),
        run_as_user: u32 = 100,
        run_as_group: u32 = 1000,
        run_as_same_user: bool = false,
        set_security_context: bool = true,
        auth_type: AuthType = AuthType::Kubernetes,
        lease_renewal_threshold: f64 = 0.9,
        allowed_proxies: Vec<Address> = Vec::new(),
        allow_commands: bool = false,
        own_reads: OwnReads = OwnReads::default(),
        #[serde(deserialize_with = "values::absolute")]
        kubelet_root: String = "/var/lib/kubelet".into(),
        env: VaultEnv = VaultEnv::default(),
    }
    #[derive(Serialize)]
    VaultEnv {
        enabled: bool = false,
        role: String = String::new(),
    }
    Gcp {
        enabled: bool = false,
        namespaces: Namespaces = Namespaces::default(),
        region: String = String::new(),
        audience: String = "sts.googleapis.com".into(),
        token_expiration: Span = Span::seconds(86_400),
        #[serde(deserialize_with = "values::https")]
        sts_url: Option<Address> = None,
        #[serde(deserialize_with = "values::https")]
        iam_credentials_url: Option<Address> = None,
    }
    #[derive(Serialize)]
    OwnReads {
        secrets: Vec<String> = Vec::new(),
        config_maps: Vec<String> = Vec::new(),
    }
    Sidecars {
        enabled: bool = true,
        namespaces: Namespaces = Namespaces::default(),
        exit_code: ExitCode = ExitCode::Neutral,
        catalogue: Vec<Entry> = Vec::new(),
        wait_for_sidecars: bool = false,
        /// Whether sidecars get the init that keeps them alive, unless their pod says otherwise.
        keep_alive: bool = false,
    }
    Tokens {
        max_age: Span = Span::seconds(86_400),
        selinux_context: String = "system_u:object_r:container_file_t:s0".into(),
    }
    Nri {
        quiet_wait: Span = Span::seconds(300),
        wake_kubelet: bool = false,
        #[serde(deserialize_with = "values::size")]
        max_container_size: Option<usize> = None,
    }
    Metrics {
        retention: Span = Span::seconds(1800),
    }
}

/// Tells whether a daemon has this very file in force.
pub(crate) fn digest(file: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(&Sha256::digest(file)[..8])
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// Only log and count what would be done.
    Observe,
    /// Keep serving the pods that Bookend has, and take no new ones.
    Drain,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ExitCode {
    Neutral,
    Keep,
}

/// Which of the two token files `AZURE_FEDERATED_TOKEN_FILE` names.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
pub enum AzureTokenPath {
    #[serde(rename = "v1.5")]
    Legacy,
    #[serde(rename = "v1.6")]
    Current,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DefaultTemplate {
    Map,
    Json,
}

/// Vault's method of login.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AuthType {
    Kubernetes,
    Jwt,
}

/// A set of namespaces, as patterns in which `*` stands for anything. `exclude` wins.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "`include` and `exclude` lists"
)]
pub struct Namespaces {
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

impl Default for Namespaces {
    fn default() -> Self {
        Self {
            include: vec!["*".into()],
            exclude: Vec::new(),
        }
    }
}

impl Namespaces {
    pub fn none() -> Self {
        Self {
            include: Vec::new(),
            exclude: Vec::new(),
        }
    }

    pub fn has(&self, namespace: &str) -> bool {
        let any = |patterns: &[String]| {
            patterns
                .iter()
                .any(|pattern| text::matches(pattern, namespace))
        };
        any(&self.include) && !any(&self.exclude)
    }
}

impl Mode {
    /// The mode in one namespace. `observe` gives way to `enforce` in those that match one of `enforced`.
    pub(crate) fn in_namespace(self, namespace: &str, enforced: &[String]) -> Self {
        let is_enforced = enforced
            .iter()
            .any(|pattern| text::matches(pattern, namespace));
        match self {
            Self::Observe if is_enforced => Self::Enforce,
            mode => mode,
        }
    }
}

impl Config {
    pub(crate) fn has_cloud_secrets(&self) -> bool {
        self.aws.secrets.enabled || self.azure.secrets.enabled
    }

    pub(crate) fn mode_in(&self, namespace: &str) -> Mode {
        self.mode.in_namespace(namespace, &self.enforce_namespaces)
    }
}

impl FailClosed {
    pub fn namespaces(&self) -> Namespaces {
        Namespaces {
            include: self.include.clone(),
            exclude: self.exclude.clone(),
        }
    }
}

impl Azure {
    /// The authority's address, with the trailing slash that the SDKs expect.
    pub fn authority(&self) -> String {
        match &self.authority_host {
            Some(address) => format!("{address}/"),
            None => self.cloud.authority().unwrap_or_default().to_owned(),
        }
    }

    /// What follows a key vault's name in its host's.
    pub(crate) fn key_vault_suffix(&self) -> Option<&str> {
        let own = Some(self.secrets.dns_suffix.as_str());
        own.filter(|suffix| !suffix.is_empty())
            .or(self.cloud.key_vault_suffix())
    }
}

impl OwnReads {
    /// Whether Bookend's own account has been granted such objects in this namespace.
    pub(crate) fn covers(&self, kind: ObjectKind, namespace: &str) -> bool {
        let namespaces = match kind {
            ObjectKind::Secret => &self.secrets,
            ObjectKind::ConfigMap => &self.config_maps,
        };
        namespaces.iter().any(|granted| granted == namespace)
    }
}

impl Vault {
    pub fn allows(&self, address: &Address) -> bool {
        self.address
            .iter()
            .chain(&self.allowed_addresses)
            .any(|allowed| allowed == address)
    }
}
