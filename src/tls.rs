//! TLS and HTTP client settings, shared by the clients of the API server, Entra and Vault.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

/// Which servers a client believes.
pub enum Trust<'a> {
    /// Only those that these PEM certificates vouch for.
    Only(&'a [u8]),
    /// The public authorities, and those in a PEM file.
    Public(Option<&'a Path>),
    Anyone,
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// `identity` is PEM text that holds a client certificate and its key.
pub fn config(trust: &Trust<'_>, identity: Option<&[u8]>) -> Result<ClientConfig> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is small and builds anywhere")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let mut roots = RootCertStore::empty();
    let builder = match trust {
        Trust::Only(pem) => {
            roots.add_parsable_certificates(certificates(pem).context("in the certificate authority")?);
            builder.with_root_certificates(roots)
        }
        Trust::Public(extra) => {
            roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
            if let Some(path) = extra {
                let found = certificates(&read(path)?).with_context(|| format!("in {}", path.display()))?;
                roots.add_parsable_certificates(found);
            }
            builder.with_root_certificates(roots)
        }
        Trust::Anyone => builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyServer(algorithms))),
    };
    let Some(pem) = identity else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_slice(pem).context("no private key for the client certificate")?;
    let chain = certificates(pem).context("in the client certificate")?;
    builder.with_client_auth_cert(chain, key).context("the client certificate and its key are not a usable pair")
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    ensure!(!found.is_empty(), "no PEM certificate");
    Ok(found)
}

/// A client that follows no redirect, so that it talks only to the address that it was given.
pub fn client(config: ClientConfig) -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .tls_backend_preconfigured(config)
        .user_agent(crate::USER_AGENT)
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(5))
        .pool_max_idle_per_host(4)
}

/// A client that is built anew when the files that it was built from change.
#[derive(Default)]
pub struct Reloading(Mutex<Option<(Vec<Vec<u8>>, reqwest::Client)>>);

impl Reloading {
    pub fn get(
        &self,
        files: &[&Option<PathBuf>],
        build: impl FnOnce() -> Result<reqwest::ClientBuilder>,
    ) -> Result<reqwest::Client> {
        let contents = files.iter().map(|file| file.as_deref().map_or(Ok(Vec::new()), read)).collect::<Result<_>>()?;
        let mut current = self.0.lock();
        match &*current {
            Some((old, client)) if *old == contents => Ok(client.clone()),
            _ => Ok(current.insert((contents, build()?.build()?)).1.clone()),
        }
    }
}

/// Reads a response's body, up to `most` bytes.
pub async fn body(mut response: reqwest::Response, most: usize) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(cause)? {
        if body.len() + chunk.len() > most {
            bail!("the answer is over the limit of {most} bytes");
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// The innermost cause of a failed request, which is the one that means something to a reader.
pub fn cause(error: reqwest::Error) -> anyhow::Error {
    if error.is_timeout() {
        return anyhow::anyhow!("no answer in time");
    }
    anyhow::anyhow!("{}", anyhow::Error::new(error.without_url()).root_cause())
}

#[derive(Debug)]
struct AnyServer(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
