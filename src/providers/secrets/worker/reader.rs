//! Reads a set of secrets as one pod.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;

use super::caller::{Caller, Failure};
use super::clients::Clients;
use super::login::Login;
use super::value::Value;
use super::{aws, key_vault, parameter_store, secrets_manager};
use crate::model::limits;
use crate::providers::budget::{Hold, PodBudget};
use crate::providers::secrets::access::Access;
use crate::providers::secrets::messages::{LoginRequest, Request};
use crate::providers::secrets::reference::Secret;
use crate::providers::wall::worker::{Core, WorkerTask};

/// What a pod's variables and its files share. No other pod has a part in it.
pub(super) struct Session {
    pub access: Access,
    pub caller: Caller,
    pub aws: Login<aws::Credentials>,
    pub azure: Login<String>,
}

/// By the pods' UIDs, for as long as one of a pod's providers holds its session.
#[derive(Default)]
struct Sessions(Mutex<HashMap<String, Weak<Session>>>);

impl Sessions {
    fn of(&self, task: WorkerTask<'_>, access: &Access) -> Arc<Session> {
        let uid = &task.pod.metadata.uid;
        let mut sessions = self.0.lock();
        sessions.retain(|_, session| session.strong_count() > 0);
        let known = sessions.get(uid).and_then(Weak::upgrade);
        // The two plans differ if the ServiceAccount was changed between them.
        if let Some(session) = known.filter(|session| session.access == *access) {
            return session;
        }
        let session = Arc::new(Session {
            access: access.clone(),
            caller: Caller::new(PodBudget::of(task.pod)),
            aws: Login::default(),
            azure: Login::default(),
        });
        sessions.insert(uid.clone(), Arc::downgrade(&session));
        session
    }
}

/// A value that counts against its pod's budget.
pub(super) struct Held {
    pub value: Value,
    _room: Hold,
}

/// What one call has given for each of its secrets.
pub(super) type Read = Vec<(Secret, Result<Value, Failure>)>;

pub(super) struct Reader {
    pub session: Arc<Session>,
    pub clients: Arc<Clients>,
    core: Arc<Core>,
}

impl Reader {
    pub(super) fn new(task: WorkerTask<'_>, access: &Access) -> Self {
        Self {
            session: task.services.shared.get(Sessions::default).of(task, access),
            clients: Clients::of(task.services),
            core: task.core.clone(),
        }
    }

    pub(super) async fn ask_core<T: serde::de::DeserializeOwned>(
        &self,
        request: LoginRequest,
    ) -> Result<T, Failure> {
        Ok(self.core.ask(Request::Login(request)).await?)
    }

    /// Gives each secret's value, or why there is none.
    pub(super) async fn read(
        &self,
        secrets: BTreeSet<&Secret>,
    ) -> BTreeMap<Secret, Result<Held, String>> {
        let mut found = BTreeMap::new();
        let mut calls: Vec<BoxFuture<'_, Read>> = Vec::new();
        let mut parameters = Vec::new();
        for secret in secrets {
            let host = self.session.access.host(secret);
            if let Err(why) = host.and_then(|host| self.session.caller.admit_host(host)) {
                found.insert(secret.clone(), Err(why));
                continue;
            }
            let alone = |value| vec![(secret.clone(), value)];
            match secret {
                Secret::SecretsManager(managed) => {
                    calls.push(secrets_manager::read(self, managed).map(alone).boxed())
                }
                Secret::KeyVault(in_vault) => {
                    calls.push(key_vault::read(self, in_vault).map(alone).boxed())
                }
                Secret::ParameterStore(parameter) => parameters.push(parameter),
            }
        }
        for batch in parameter_store::batches(parameters) {
            calls.push(parameter_store::read(self, batch).boxed());
        }
        let mut reads = stream::iter(calls).buffer_unordered(limits::CLOUD_CALLS_AT_ONCE);
        while let Some(read) = reads.next().await {
            for (secret, result) in read {
                let held = result.and_then(|value| self.hold(value));
                let held = held.map_err(|failure| format!("{secret}: {}", failure.why));
                found.insert(secret, held);
            }
        }
        found
    }

    fn hold(&self, value: Value) -> Result<Held, Failure> {
        let mut room = self.session.caller.budget.secrets.hold();
        room.resize(value.bytes().len())
            .map_err(|why| why.to_string())?;
        Ok(Held { value, _room: room })
    }
}
