//! Stand-ins for Secrets Manager, Parameter Store and Key Vault, at one address with STS and Entra.
//!
//! They take only the tokens that `cloud` has issued, and give a secret only to its owner. An owner is a name that stands for
//! a client id, and for the role of that name.

mod aws;
mod key_vault;
pub mod moto;

use std::collections::HashMap;
use std::io::Write;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::cloud::{self, Holder};
use crate::node::ADDRESS;
use crate::server::serve;

pub const ENDPOINT: &str = "https://192.0.2.1";
pub const VAULT_HOST: &str = "shop.vault.azure.net";
const PLACE: &str = "eu-west-1:123456789012";

pub fn role(owner: &str) -> String {
    format!("arn:aws:iam::123456789012:role/{owner}")
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Store {
    SecretsManager,
    ParameterStore,
    KeyVault,
}

impl Store {
    pub const ALL: [Self; 3] = [Self::SecretsManager, Self::ParameterStore, Self::KeyVault];

    /// What the store itself calls the secret.
    fn id(self, owner: &str, name: &str) -> String {
        match self {
            Self::SecretsManager => format!("arn:aws:secretsmanager:{PLACE}:secret:{owner}/{name}"),
            Self::ParameterStore => format!("/{owner}/{name}"),
            Self::KeyVault => format!("{VAULT_HOST}/secrets/{owner}-{name}"),
        }
    }

    /// How a pod names the secret.
    pub fn reference(self, owner: &str, name: &str) -> String {
        let id = self.id(owner, name);
        match self {
            Self::SecretsManager => id,
            Self::ParameterStore => format!("arn:aws:ssm:{PLACE}:parameter{id}"),
            Self::KeyVault => format!("@Microsoft.KeyVault(SecretUri=https://{id})"),
        }
    }

    /// Adds a version, and gives the reference to the latest. Versions count from 1. What is not UTF-8 is a binary secret.
    pub fn put(self, owner: &str, name: &str, value: impl AsRef<[u8]>) -> String {
        let mut stores = stores();
        let secret = stores.secrets.entry(self.id(owner, name)).or_default();
        secret.owner = owner.into();
        secret.versions.push(value.as_ref().into());
        self.reference(owner, name)
    }

    /// The secret keeps its name.
    pub fn give(self, owner: &str, name: &str, new_owner: &str) {
        stores()
            .secrets
            .get_mut(&self.id(owner, name))
            .unwrap()
            .owner = new_owner.into();
    }

    /// Has the store refuse the secret, or with `None` serve it again.
    pub fn refuse(self, owner: &str, name: &str, refusal: Option<Refusal>) {
        stores()
            .secrets
            .get_mut(&self.id(owner, name))
            .unwrap()
            .refusal = refusal;
    }
}

/// Each store puts it in its own words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    BadToken,
    NoRight,
    NotFound,
    Disabled,
    Firewall,
    Throttled,
    Down,
}

#[derive(Default)]
struct Secret {
    owner: String,
    versions: Vec<Vec<u8>>,
    refusal: Option<Refusal>,
}

/// One call that had a good token.
#[derive(Clone, Debug)]
pub struct Call {
    pub store: Store,
    pub host: String,
    pub holder: Holder,
    pub at: std::time::Instant,
}

#[derive(Default)]
pub struct Stores {
    secrets: HashMap<String, Secret>,
    /// By the owner.
    calls: HashMap<String, Vec<Call>>,
    /// Owners, once for each coming call of theirs that is to be throttled.
    pub throttles: Vec<String>,
    /// The answer to every call.
    pub outage: Option<Refusal>,
    /// With a number above 0, every call of that many is throttled or fails, by turns.
    pub fails_one_in: usize,
    count: usize,
}

static STORES: LazyLock<Mutex<Stores>> = LazyLock::new(|| {
    serve(&format!("{ADDRESS}:443"), true, |request| {
        match request.path.split('/').nth(1) {
            Some("secrets") => key_vault::answer(request),
            Some(cloud::TENANT) => cloud::entra(request),
            _ => aws::answer(request),
        }
    });
    Mutex::default()
});

/// Starts the stand-ins on first use.
pub fn stores() -> MutexGuard<'static, Stores> {
    STORES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn calls_by(owner: &str) -> Vec<Call> {
    stores().calls.get(owner).cloned().unwrap_or_default()
}

/// Has the node take these names for the stand-ins' address.
pub fn resolve(hosts: &[&str]) {
    let mut file = std::fs::File::options()
        .append(true)
        .open("/etc/hosts")
        .unwrap();
    writeln!(file, "\n{ADDRESS} {}", hosts.join(" ")).unwrap();
}

impl Stores {
    fn fault(&mut self, owner: &str) -> Option<Refusal> {
        self.count += 1;
        if let Some(index) = self.throttles.iter().position(|name| name == owner) {
            self.throttles.remove(index);
            return Some(Refusal::Throttled);
        }
        let by_turns = || [Refusal::Throttled, Refusal::Down][self.count / self.fails_one_in % 2];
        self.outage
            .or(self.count.is_multiple_of(self.fails_one_in).then(by_turns))
    }
}

/// Notes a call, and gives the owner whose it is.
fn admit(store: Store, host: &str, token: &str, scope: &str) -> Result<String, Refusal> {
    cloud::delay_answer();
    let holder = cloud::holder(token).filter(|holder| holder.scope == scope);
    let holder = holder.ok_or(Refusal::BadToken)?;
    let owner = holder.identity.rsplit('/').next().unwrap().to_owned();
    let call = Call {
        store,
        host: host.into(),
        holder,
        at: std::time::Instant::now(),
    };
    let mut stores = stores();
    stores.calls.entry(owner.clone()).or_default().push(call);
    stores.fault(&owner).map_or(Ok(owner), Err)
}

#[derive(Clone, Copy)]
enum Version {
    Latest,
    Previous,
    Number(usize),
}

impl Version {
    fn named(id: &str) -> Self {
        Self::Number(id.parse().unwrap_or(0))
    }
}

/// Gives the version's number and its value.
fn read(owner: &str, id: &str, version: Version) -> Result<(usize, Vec<u8>), Refusal> {
    let stores = stores();
    let secret = stores.secrets.get(id).ok_or(Refusal::NotFound)?;
    if secret.owner != owner {
        return Err(Refusal::NoRight);
    }
    if let Some(refusal) = secret.refusal {
        return Err(refusal);
    }
    let number = match version {
        Version::Latest => secret.versions.len(),
        Version::Previous => secret.versions.len() - 1,
        Version::Number(number) => number,
    };
    let value = number
        .checked_sub(1)
        .and_then(|index| secret.versions.get(index));
    Ok((number, value.ok_or(Refusal::NotFound)?.clone()))
}
