//! Keeps an authenticated client for the API server as certificates rotate and tokens expire.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::config::ExecConfig;
use parking_lot::Mutex;

use super::exec::{self, ExecCredential};
use super::kubeconfig::{Location, Snapshot};
use super::transport;
use crate::model::time::Moment;

/// How often the files are looked at again.
pub(super) const RECHECK: Duration = Duration::from_secs(10);
/// A plugin's credential is replaced this long before it expires.
const PLUGIN_MARGIN: Duration = Duration::from_secs(120);

/// A client and what to send with it.
#[derive(Clone)]
pub(super) struct Access {
    pub(super) client: kube::Client,
    /// Trusts the same server and shows no certificate, for calls made with another token.
    anonymous: kube::Client,
    pub(super) server: String,
    pub(super) token: Option<String>,
}

impl Access {
    fn connect(snapshot: &Snapshot) -> Result<Self> {
        let config = snapshot.config()?;
        Ok(Self {
            server: config.cluster_url.to_string().trim_end_matches('/').into(),
            client: transport::client(config)?,
            anonymous: transport::client(snapshot.anonymous().config()?)?,
            token: None,
        })
    }

    /// The same server, as the owner of another token.
    pub(super) fn with_only(self, token: &str) -> Self {
        Self {
            client: self.anonymous.clone(),
            token: Some(token.into()),
            ..self
        }
    }
}

#[derive(Default)]
struct Cache {
    /// The clients, and what they were built from. When any of that changes, so do the connections.
    current: Option<(Snapshot, Access)>,
    checked: Moment,
    /// The plugin's last answer.
    issued: Option<ExecCredential>,
}

impl Cache {
    fn access(&self) -> Option<Access> {
        self.current.as_ref().map(|(_, access)| access.clone())
    }

    fn is_fresh(&self) -> bool {
        self.current.is_some()
            && (self.checked..self.checked.plus(RECHECK)).contains(&Moment::now())
    }

    /// Whether a call can go ahead with the plugin's last answer, while the plugin is asked for the next.
    fn has_valid_answer(&self) -> bool {
        self.current.is_some()
            && self
                .issued
                .as_ref()
                .is_some_and(|issued| !issued.expires_within(Duration::ZERO))
    }
}

pub(super) struct Credentials {
    kubeconfig: Location,
    cache: Mutex<Cache>,
    /// Held through a renewal, so that there is one at a time. Calls that have valid credentials never wait for it.
    renewing: Arc<tokio::sync::Mutex<()>>,
}

impl Credentials {
    pub(super) fn new(kubeconfig: Location) -> Arc<Self> {
        Arc::new(Self {
            kubeconfig,
            cache: Mutex::default(),
            renewing: Arc::default(),
        })
    }

    pub(super) async fn access(self: &Arc<Self>) -> Result<Access> {
        if self.cache.lock().has_valid_answer() {
            self.renew_in_background();
        } else if !self.cache.lock().is_fresh() {
            let _turn = self.renewing.lock().await;
            self.renew_if_due().await?;
        }
        self.cache.lock().access().context("no credentials")
    }

    /// The PEM certificates of the cluster's authority, as of the last `access`.
    pub(super) fn authority(&self) -> Result<String> {
        let cache = self.cache.lock();
        let found = cache
            .current
            .as_ref()
            .and_then(|(snapshot, _)| snapshot.authority());
        found.with_context(|| format!("{} has no certificate authority", self.kubeconfig))
    }

    fn renew_in_background(self: &Arc<Self>) {
        if self.cache.lock().is_fresh() {
            return;
        }
        let Ok(turn) = self.renewing.clone().try_lock_owned() else {
            return;
        };
        let this = self.clone();
        tokio::spawn(async move {
            let _turn = turn;
            this.renew_if_due().await
        });
    }

    /// Fails only if there are no earlier credentials to keep.
    async fn renew_if_due(&self) -> Result<()> {
        if self.cache.lock().is_fresh() {
            return Ok(());
        }
        let renewed = self.renew().await;
        let mut cache = self.cache.lock();
        cache.checked = Moment::now();
        match renewed {
            // The files may be halfway through being replaced.
            Err(error) if cache.current.is_some() => {
                tracing::warn!(
                    reason = format!("{error:#}"),
                    "keeping the last credentials"
                );
                Ok(())
            }
            other => other,
        }
    }

    /// Checks the files. An exec plugin is left for later: it can be slow, and can fail for a while.
    pub(super) async fn check(self: &Arc<Self>) -> Result<()> {
        if self.kubeconfig.load()?.has_exec_plugin() {
            return Ok(());
        }
        self.access().await.map(drop)
    }

    /// The API server did not accept the credentials, so look for newer ones.
    pub(super) fn rejected(&self) {
        let mut cache = self.cache.lock();
        if Moment::now().since(cache.checked) > Duration::from_secs(1) {
            cache.checked = Moment(0);
            cache.issued = None;
        }
    }

    /// The plugin's last answer, or a new one if that is near its end.
    async fn ask_plugin(&self, plugin: &ExecConfig) -> Result<ExecCredential> {
        let last = self.cache.lock().issued.clone();
        match last.filter(|issued| !issued.expires_within(PLUGIN_MARGIN)) {
            Some(issued) => Ok(issued),
            None => exec::run(plugin).await,
        }
    }

    async fn renew(&self) -> Result<()> {
        let cannot_use = || format!("cannot use {}", self.kubeconfig);
        let mut snapshot = self.kubeconfig.load()?;
        let issued = match snapshot.config().with_context(cannot_use)?.auth_info.exec {
            Some(plugin) => Some(self.ask_plugin(&plugin).await?),
            None => None,
        };
        let mut token = snapshot.take_token();
        if let Some(issued) = issued.clone() {
            token = issued.token.or(token);
            if let Some((certificate, key)) =
                issued.client_certificate_data.zip(issued.client_key_data)
            {
                snapshot.use_certificate(&certificate, &key);
            }
        }
        let mut cache = self.cache.lock();
        let access = match &cache.current {
            Some((old, access)) if *old == snapshot => access.clone(),
            _ => Access::connect(&snapshot).with_context(cannot_use)?,
        };
        cache.current = Some((snapshot, Access { token, ..access }));
        cache.issued = issued;
        Ok(())
    }
}
