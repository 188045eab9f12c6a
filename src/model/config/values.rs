//! Configuration values that check themselves as they are read.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use url::Url;

use crate::model::{quantity, text};

/// A duration, written as `1m30s` or as a number of seconds.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
#[serde(try_from = "serde_json::Value")]
pub struct Span(pub Duration);

impl Span {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{}ns", self.0.as_nanos()))
    }
}

impl TryFrom<serde_json::Value> for Span {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        text::duration(
            &value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned),
        )
        .map(Self)
    }
}

/// The base address of an HTTP service. It compares and prints without a trailing slash.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "String")]
pub struct Address(Url);

impl Address {
    pub(super) fn known(address: &'static str) -> Self {
        address.parse().expect("every test reads the defaults")
    }

    pub fn url(&self) -> &Url {
        &self.0
    }

    /// This address with more path segments, each escaped.
    pub fn join<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.0.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = |url: &Url| {
            matches!(url.scheme(), "http" | "https")
                && url.username().is_empty()
                && url.password().or(url.query()).or(url.fragment()).is_none()
        };
        let url = Url::parse(text.trim().trim_end_matches('/'))
            .ok()
            .filter(plain);
        url.map(Self).ok_or_else(|| {
            format!(
                "{} is not an address such as https://host:8200",
                text::quote(text)
            )
        })
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.as_str().trim_end_matches('/'))
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
#[serde(try_from = "String")]
pub enum Cloud {
    Public,
    UsGovernment,
    China,
    German,
    Stack,
}

impl Cloud {
    /// Each Azure Stack has an authority of its own, which `azure.authorityHost` has to name.
    pub fn authority(self) -> Option<&'static str> {
        match self {
            Self::Public => Some("https://login.microsoftonline.com/"),
            Self::UsGovernment => Some("https://login.microsoftonline.us/"),
            Self::China => Some("https://login.chinacloudapi.cn/"),
            Self::German => Some("https://login.microsoftonline.de/"),
            Self::Stack => None,
        }
    }

    pub(super) fn key_vault_suffix(self) -> Option<&'static str> {
        match self {
            Self::Public => Some("vault.azure.net"),
            Self::UsGovernment => Some("vault.usgovcloudapi.net"),
            Self::China => Some("vault.azure.cn"),
            Self::German => Some("vault.microsoftazure.de"),
            Self::Stack => None,
        }
    }
}

impl TryFrom<String> for Cloud {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.trim().to_ascii_lowercase().as_str() {
            "" | "azurepubliccloud" | "azurecloud" => Ok(Self::Public),
            "azureusgovernmentcloud" | "azureusgovernment" => Ok(Self::UsGovernment),
            "azurechinacloud" => Ok(Self::China),
            "azuregermancloud" => Ok(Self::German),
            "azurestackcloud" => Ok(Self::Stack),
            _ => Err(format!(
                "unknown cloud {name:?}; use AzurePublicCloud, AzureUSGovernmentCloud, AzureChinaCloud, \
                 AzureGermanCloud or AzureStackCloud"
            )),
        }
    }
}

/// An empty string stands for no value.
pub(super) fn optional<'de, D: Deserializer<'de>, T: FromStr<Err: fmt::Display>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    let text = String::deserialize(from)?;
    (!text.is_empty())
        .then(|| text.parse().map_err(D::Error::custom))
        .transpose()
}

pub(super) fn https<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Address>, D::Error> {
    match optional::<D, Address>(from)? {
        Some(address) if address.0.scheme() != "https" => {
            Err(D::Error::custom("must start with https://"))
        }
        address => Ok(address),
    }
}

/// A name in the DNS, or an empty string. A dot may come before it.
pub(super) fn domain<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let written = String::deserialize(from)?;
    let name = written.trim().trim_matches('.').to_ascii_lowercase();
    let is_label = |label: &str| text::is_made_of(label, 1..=63, "-");
    match name.is_empty() || name.split('.').all(is_label) {
        true => Ok(name),
        false => Err(D::Error::custom(
            "must be a name in the DNS, with no https:// and no path",
        )),
    }
}

pub(super) fn absolute<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let path = String::deserialize(from)?.trim_end_matches('/').to_owned();
    if path.starts_with('/') {
        Ok(path)
    } else {
        Err(D::Error::custom("must be an absolute path below /"))
    }
}

/// A container's size, as a Kubernetes quantity. 0 and an empty string stand for no limit.
pub(super) fn size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<usize>, D::Error> {
    /// A container that has nothing of its own comes close to this, so a lower limit would refuse all.
    const LEAST: f64 = (32 << 10) as f64;
    let value = serde_json::Value::deserialize(from)?;
    match quantity::parse(&value) {
        _ if value == "" => Ok(None),
        Some(0.0) => Ok(None),
        Some(bytes) if bytes >= LEAST => Ok(Some(bytes as usize)),
        _ => Err(D::Error::custom(format!(
            "{value} is not a size of at least 32Ki, such as 440Ki"
        ))),
    }
}
