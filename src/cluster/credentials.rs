//! Keeps an authenticated client for the API server as certificates rotate and tokens expire.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Mutex;

use super::kubeconfig::{ExecPlugin, Kubeconfig, Material};
use crate::config::Address;
use crate::time::Moment;
use crate::tls::{self, Trust};
use crate::{host, text};

/// How often the files are looked at again.
const RECHECK: Duration = Duration::from_secs(10);
const PLUGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// A plugin's credential is replaced this long before it expires.
const PLUGIN_MARGIN: Duration = Duration::from_secs(60);

/// A client and what to send with it.
#[derive(Clone)]
pub struct Access {
    pub client: reqwest::Client,
    pub server: Address,
    pub token: Option<String>,
}

/// All that a client is built from. When any of it changes, so do the connections.
#[derive(PartialEq)]
struct Connection {
    authority: Option<Vec<u8>>,
    identity: Option<Vec<u8>>,
    insecure: bool,
    proxy: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Issued {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

#[derive(Default)]
struct Cache {
    current: Option<(Connection, Access)>,
    checked: Moment,
    /// The plugin's last answer, and when to ask for another.
    issued: Option<(Issued, Moment)>,
}

pub struct Credentials {
    kubeconfig: PathBuf,
    cache: Mutex<Cache>,
}

impl Credentials {
    pub fn new(kubeconfig: PathBuf) -> Self {
        Self { kubeconfig, cache: Mutex::default() }
    }

    pub async fn access(&self) -> Result<Access> {
        let mut cache = self.cache.lock().await;
        let fresh = (cache.checked..cache.checked.plus(RECHECK)).contains(&Moment::now());
        if !fresh || cache.current.is_none() {
            let renewed = self.renew(&mut cache).await;
            cache.checked = Moment::now();
            match renewed {
                // The files may be halfway through being replaced.
                Err(error) if cache.current.is_some() => {
                    tracing::warn!(reason = format!("{error:#}"), "keeping the last credentials");
                }
                other => other?,
            }
        }
        cache.current.as_ref().map(|(_, access)| access.clone()).context("no credentials")
    }

    /// Checks the files. An exec plugin is left for later: it can be slow, and can fail for a while.
    pub async fn check(&self) -> Result<()> {
        match Kubeconfig::load(&self.kubeconfig)?.exec {
            Some(_) => Ok(()),
            None => self.access().await.map(drop),
        }
    }

    /// The API server did not accept the credentials, so look for newer ones.
    pub async fn rejected(&self) {
        let mut cache = self.cache.lock().await;
        if Moment::now().since(cache.checked) > Duration::from_secs(1) {
            (cache.checked, cache.issued) = (Moment(0), None);
        }
    }

    async fn renew(&self, cache: &mut Cache) -> Result<()> {
        let config = Kubeconfig::load(&self.kubeconfig)?;
        let read = |material: &Option<Material>| {
            let bytes = material.as_ref().map(Material::read).transpose();
            bytes.with_context(|| {
                format!("{} names a file that has to be there, at the same path", self.kubeconfig.display())
            })
        };
        let mut token = read(&config.token)?.map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
        let mut pair = read(&config.certificate)?.zip(read(&config.key)?);
        if let Some(plugin) = &config.exec {
            let issued = match &cache.issued {
                Some((issued, due)) if Moment::now() < *due => issued.clone(),
                _ => {
                    let issued =
                        run(plugin).await.with_context(|| format!("the exec plugin {} failed", plugin.command))?;
                    let expires = issued.expiration_timestamp.as_deref().and_then(Moment::parse);
                    let due =
                        expires.map_or(Moment(u64::MAX), |at| Moment(0).plus(at.since(Moment(0).plus(PLUGIN_MARGIN))));
                    cache.issued.insert((issued, due)).0.clone()
                }
            };
            token = issued.token.or(token);
            pair =
                issued.client_certificate_data.zip(issued.client_key_data).map(|(c, k)| (c.into(), k.into())).or(pair);
        }
        let connection = Connection {
            authority: read(&config.authority)?,
            identity: pair.map(|(certificate, key)| [certificate, key].join(&b'\n')),
            insecure: config.insecure,
            proxy: config.proxy,
        };
        let client = match &cache.current {
            Some((old, access)) if *old == connection => access.client.clone(),
            _ => connect(&connection).with_context(|| format!("cannot use {}", self.kubeconfig.display()))?,
        };
        cache.current = Some((connection, Access { client, server: config.server, token }));
        Ok(())
    }

    /// A client that trusts the same server and shows no certificate, for calls made with another token.
    pub fn anonymous(&self) -> Result<reqwest::Client> {
        let config = Kubeconfig::load(&self.kubeconfig)?;
        let authority = config.authority.as_ref().map(Material::read).transpose()?;
        connect(&Connection { authority, identity: None, insecure: config.insecure, proxy: config.proxy })
    }
}

fn connect(connection: &Connection) -> Result<reqwest::Client> {
    let trust = match &connection.authority {
        _ if connection.insecure => Trust::Anyone,
        Some(pem) => Trust::Only(pem),
        None => Trust::Public(None),
    };
    let mut tls = tls::config(&trust, connection.identity.as_deref())?;
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    // Pings find a connection that a load balancer has dropped, which a quiet watch never would.
    let mut builder = tls::client(tls)
        .http2_keep_alive_interval(Duration::from_secs(30))
        .http2_keep_alive_timeout(Duration::from_secs(15));
    if let Some(proxy) = &connection.proxy {
        builder = builder.proxy(reqwest::Proxy::all(proxy)?);
    }
    Ok(builder.build()?)
}

/// Runs the plugin among the host's files, where kubelet runs it: the program and its libraries are there.
async fn run(plugin: &ExecPlugin) -> Result<Issued> {
    let request = json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": false}});
    let mut command = tokio::process::Command::new(&plugin.command);
    command
        .args(&plugin.args)
        .env_clear()
        .env("PATH", host::HOST_PATH)
        .envs(std::env::vars_os().filter(|(name, _)| name.to_string_lossy().to_lowercase().ends_with("_proxy")))
        .envs(plugin.env.iter().map(|variable| (&variable.name, &variable.value)))
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let runtime = tokio::runtime::Handle::current();
    let child = host::blocking(move || {
        host::in_host_mounts(|| {
            let _entered = runtime.enter();
            command.spawn()
        })
    });
    let output = tokio::time::timeout(PLUGIN_TIMEOUT, child.await?.wait_with_output()).await.context("it hung")??;
    let said = text::quote(String::from_utf8_lossy(&output.stderr).trim());
    ensure!(output.status.success(), "{}: {said}", output.status);
    let printed = serde_json::from_slice::<serde_json::Value>(&output.stdout).ok();
    printed.and_then(|json| Issued::deserialize(json.get("status")?).ok()).context("it printed no ExecCredential")
}
