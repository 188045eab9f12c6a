//! The API server, as the person who runs a command. It reads, and runs Bookend's own commands in its pods. Only
//! `self-test` creates and deletes objects.

use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use hyper::StatusCode;
use hyper::header::{HeaderValue, USER_AGENT};
use k8s_openapi::api::core::v1;
use kube::api::{Api, AttachParams, ListParams, LogParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::io::AsyncReadExt;

use super::api::{self, Refusal, is_forbidden, parse, path, refused_with};
use super::tls;

const PAGE_SIZE: u32 = 500;
/// The most that a command in a pod may print.
const MAX_OUTPUT: u64 = 16 << 20;

/// Which cluster, and as whom. Whatever is not set comes from the kubeconfig.
#[derive(Default)]
pub(crate) struct Login {
    pub kubeconfig: Option<PathBuf>,
    pub choice: KubeConfigOptions,
    pub impersonate: Option<String>,
    pub timeout: Duration,
}

pub(crate) struct Operator {
    client: kube::Client,
    server: String,
    timeout: Duration,
}

/// Objects of one kind, in one namespace or in all.
#[derive(Clone, Copy)]
pub(crate) struct Collection<'a> {
    /// Such as `v1` or `apps/v1`.
    pub version: &'a str,
    pub resource: &'a str,
    pub namespace: Option<&'a str>,
}

#[derive(Deserialize)]
pub(crate) struct Page<T> {
    pub items: Vec<T>,
    metadata: PageMeta,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMeta {
    r#continue: String,
    remaining_item_count: usize,
}

/// Reads a list one page at a time, so that the whole of it is never in memory.
pub(crate) struct Pages<'a> {
    operator: &'a Operator,
    collection: Collection<'a>,
    /// `None` after the last page.
    parameters: Option<ListParams>,
}

pub(crate) struct Output {
    pub stdout: String,
    pub stderr: String,
}

impl<'a> Collection<'a> {
    pub(crate) fn core(resource: &'a str, namespace: Option<&'a str>) -> Self {
        Self {
            version: "v1",
            resource,
            namespace,
        }
    }

    fn path(&self) -> String {
        let root = if self.version.contains('/') {
            "apis"
        } else {
            "api"
        };
        let namespace = self.namespace.map(|name| path(&["namespaces", name]));
        format!(
            "/{root}/{}{}/{}",
            self.version,
            namespace.unwrap_or_default(),
            self.resource
        )
    }
}

impl<T> Page<T> {
    /// As far as the API server says.
    pub(crate) fn remaining(&self) -> usize {
        self.metadata.remaining_item_count
    }
}

impl Pages<'_> {
    pub(crate) async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<Page<T>>> {
        let Some(parameters) = self.parameters.take() else {
            return Ok(None);
        };
        let request = kube::core::Request::new(self.collection.path()).list(&parameters)?;
        let page: Result<Page<T>> = self.operator.call(request).await;
        let page = page.with_context(|| format!("cannot list {}", self.collection.resource))?;
        let next = &page.metadata.r#continue;
        self.parameters = (!next.is_empty()).then(|| parameters.continue_token(next));
        Ok(Some(page))
    }

    /// `None` if the user may not list them. A kind that the cluster lacks has no objects.
    pub(crate) async fn all_if_allowed<T: DeserializeOwned>(self) -> Result<Option<Vec<T>>> {
        match self.all().await {
            Err(error) if is_forbidden(&error) => Ok(None),
            Err(error) if refused_with(&error) == Some(StatusCode::NOT_FOUND) => {
                Ok(Some(Vec::new()))
            }
            answer => answer.map(Some),
        }
    }

    /// For a list that is known to be short.
    pub(crate) async fn all<T: DeserializeOwned>(mut self) -> Result<Vec<T>> {
        let mut all = Vec::new();
        while let Some(page) = self.next().await? {
            all.extend(page.items);
        }
        Ok(all)
    }
}

impl Operator {
    pub(crate) async fn connect(login: Login) -> Result<Self> {
        let file = match &login.kubeconfig {
            Some(path) => Kubeconfig::read_from(path),
            None => Kubeconfig::read(),
        };
        let file = file
            .map_err(first_line)
            .context("no cluster: cannot read a kubeconfig (set KUBECONFIG or --kubeconfig)")?;
        let config = kube::Config::from_custom_kubeconfig(file, &login.choice).await;
        let config = config
            .map_err(first_line)
            .context("no cluster: the kubeconfig names none (see --context)")?;
        Self::with(config, login)
    }

    /// As the ServiceAccount of the pod that this runs in.
    #[cfg(node)]
    pub(crate) fn in_pod(timeout: Duration) -> Result<Self> {
        let config = kube::Config::incluster().context("this pod has no ServiceAccount token")?;
        let login = Login {
            timeout,
            ..Login::default()
        };
        Self::with(config, login)
    }

    fn with(mut config: kube::Config, login: Login) -> Result<Self> {
        config
            .headers
            .push((USER_AGENT, HeaderValue::from_static(super::USER_AGENT)));
        if login.impersonate.is_some() {
            config.auth_info.impersonate = login.impersonate;
        }
        Ok(Self {
            server: config.cluster_url.to_string().trim_end_matches('/').into(),
            client: kube::Client::try_from(config)
                .map_err(first_line)
                .context("cannot log in to the cluster")?,
            timeout: login.timeout,
        })
    }

    /// The namespace of the kubeconfig's context.
    pub(crate) fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub(crate) fn list<'a>(
        &'a self,
        collection: Collection<'a>,
        parameters: ListParams,
    ) -> Pages<'a> {
        Pages {
            operator: self,
            collection,
            parameters: Some(parameters.limit(PAGE_SIZE)),
        }
    }

    /// `None` if there is no such object.
    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        collection: Collection<'_>,
        name: &str,
    ) -> Result<Option<T>> {
        let request = hyper::Request::get(collection.path() + &path(&[name])).body(Vec::new())?;
        match self.call(request).await {
            Err(error) if refused_with(&error) == Some(StatusCode::NOT_FOUND) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// As `get`, and `None` too if the user may not read it.
    pub(crate) async fn get_if_allowed<T: DeserializeOwned>(
        &self,
        collection: Collection<'_>,
        name: &str,
    ) -> Result<Option<T>> {
        match self.get(collection, name).await {
            Err(error) if is_forbidden(&error) => Ok(None),
            answer => answer,
        }
    }

    /// Gives the object as the API server has stored it.
    pub(crate) async fn create<T: DeserializeOwned>(
        &self,
        collection: Collection<'_>,
        object: &serde_json::Value,
    ) -> Result<T> {
        let request = kube::core::Request::new(collection.path());
        let body = serde_json::to_vec(object)?;
        self.call(request.create(&Default::default(), body)?).await
    }

    pub(crate) async fn delete(&self, collection: Collection<'_>, name: &str) -> Result<()> {
        let request = kube::core::Request::new(collection.path());
        let request = request.delete(name, &Default::default())?;
        self.call::<IgnoredAny>(request).await.map(drop)
    }

    async fn call<T: DeserializeOwned>(&self, request: hyper::Request<Vec<u8>>) -> Result<T> {
        parse(&self.within(self.client.request_text(request)).await?)
    }

    /// Has the API server ask a port of a pod for this path.
    pub(crate) async fn get_through_proxy<T: DeserializeOwned>(
        &self,
        namespace: &str,
        pod: &str,
        port: u16,
        target: &str,
    ) -> Result<T> {
        let pods = Collection::core("pods", Some(namespace)).path();
        let url = format!("{pods}{}:{port}/proxy{target}", path(&[pod]));
        self.call(hyper::Request::get(url).body(Vec::new())?).await
    }

    /// What a container has logged lately, by its node's clock. `None` if that is too much to read.
    pub(crate) async fn recent_log(
        &self,
        namespace: &str,
        pod: &str,
        container: &str,
        age: Duration,
    ) -> Result<Option<String>> {
        let pods = Collection::core("pods", Some(namespace)).path();
        let parameters = LogParams {
            container: Some(container.into()),
            since_seconds: Some(age.as_secs().try_into()?),
            limit_bytes: Some(MAX_OUTPUT.try_into()?),
            ..LogParams::default()
        };
        let request = kube::core::Request::new(pods).logs(pod, &parameters)?;
        let read = async {
            let mut log = Vec::new();
            let mut stream = pin!(self.within(self.client.request_stream(request)).await?);
            futures_util::AsyncReadExt::read_to_end(&mut stream, &mut log).await?;
            anyhow::Ok(log)
        };
        let log = tokio::time::timeout(self.timeout, read).await;
        let log = log.ok().context("no answer in time")??;
        let is_whole = (log.len() as u64) < MAX_OUTPUT;
        Ok(is_whole.then(|| String::from_utf8_lossy(&log).into_owned()))
    }

    /// Runs a command in a container, as `kubectl exec` does.
    pub(crate) async fn exec(
        &self,
        namespace: &str,
        pod: &str,
        container: &str,
        command: &[&str],
    ) -> Result<Output> {
        let pods = Api::<v1::Pod>::namespaced(self.client.clone(), namespace);
        let parameters = AttachParams::default().container(container);
        let run = async {
            let mut process = self
                .within(pods.exec(pod, command.iter().copied(), &parameters))
                .await?;
            let (stdout, stderr) =
                tokio::try_join!(read(process.stdout()), read(process.stderr()))?;
            Ok(Output { stdout, stderr })
        };
        tokio::time::timeout(self.timeout, run)
            .await
            .ok()
            .context("no answer in time")?
    }

    async fn within<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
        use kube::client::UpgradeConnectionError::ProtocolSwitch;
        let refusal = match tokio::time::timeout(self.timeout, call).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(kube::Error::Api(status))) => api::refusal(&status),
            Ok(Err(kube::Error::UpgradeConnection(ProtocolSwitch(code)))) => refused_exec(code),
            Ok(Err(error)) => return Err(self.unreachable(error.into())),
            Err(_) => bail!("no answer in time from the cluster at {}", self.server),
        };
        if refusal.code == StatusCode::UNAUTHORIZED {
            bail!(
                "the cluster at {} does not accept your login; it may have expired, so log in again",
                self.server
            );
        }
        Err(refusal.into())
    }

    fn unreachable(&self, error: anyhow::Error) -> anyhow::Error {
        let cause = first_line(tls::root_cause(&error));
        if error
            .chain()
            .any(|link| link.is::<kube::client::AuthError>())
        {
            cause.context("cannot log in to the cluster")
        } else {
            cause.context(format!("cannot reach the cluster at {}", self.server))
        }
    }
}

fn refused_exec(code: StatusCode) -> Refusal {
    let message = match code {
        StatusCode::FORBIDDEN => "you may not use pods/exec in Bookend's namespace",
        _ => "it cannot reach the daemon's container",
    };
    Refusal {
        code,
        message: message.into(),
    }
}

async fn read(stream: Option<impl AsyncReadExt + Unpin>) -> Result<String> {
    let mut text = String::new();
    stream
        .context("the command has no output")?
        .take(MAX_OUTPUT)
        .read_to_string(&mut text)
        .await?;
    Ok(text)
}

/// The library's errors may go on to quote the kubeconfig, or all that a login plugin printed.
fn first_line(error: impl std::fmt::Display) -> anyhow::Error {
    let text = error.to_string();
    anyhow!(
        "{}",
        crate::model::text::clip(text.lines().next().unwrap_or_default(), 300)
    )
}
