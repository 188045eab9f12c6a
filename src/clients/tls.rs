//! TLS and HTTP client settings, shared by the clients of the API server, Entra and Vault.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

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
    config_with(trust, identity, &read)
}

/// Gives a file's content. The worker has no files of its own.
pub(crate) type Read<'a> = &'a dyn Fn(&Path) -> Result<Vec<u8>>;

pub(crate) fn config_with(
    trust: &Trust<'_>,
    identity: Option<&[u8]>,
    read: Read<'_>,
) -> Result<ClientConfig> {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = builder
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier(trust, read)?));
    let Some(pem) = identity else {
        return Ok(builder.with_no_client_auth());
    };
    let key =
        PrivateKeyDer::from_pem_slice(pem).context("no private key for the client certificate")?;
    let chain = certificates(pem).context("in the client certificate")?;
    builder
        .with_client_auth_cert(chain, key)
        .context("the client certificate and its key are not a usable pair")
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn verifier(trust: &Trust<'_>, read: Read<'_>) -> Result<Verifier> {
    Verifier::new(authorities(trust, read)?)
}

/// Believes only the servers that these certificates vouch for. They are in DER form.
pub(crate) fn verifier_of(certificates: &[Vec<u8>]) -> Result<Arc<dyn ServerCertVerifier>> {
    let listed: Vec<CertificateDer<'static>> =
        certificates.iter().cloned().map(Into::into).collect();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(listed.iter().cloned());
    Ok(Arc::new(Verifier::new(Some(Authorities {
        roots,
        listed,
    }))?))
}

struct Authorities {
    roots: RootCertStore,
    /// Those that the operator gave.
    listed: Vec<CertificateDer<'static>>,
}

/// `None` where any server is believed.
fn authorities(trust: &Trust<'_>, read: Read<'_>) -> Result<Option<Authorities>> {
    let listed = match trust {
        Trust::Anyone => return Ok(None),
        Trust::Only(pem) => certificates(pem).context("in the certificate authority")?,
        Trust::Public(Some(path)) => {
            certificates(&read(path)?).with_context(|| format!("in {}", path.display()))?
        }
        Trust::Public(None) => Vec::new(),
    };
    let mut roots = RootCertStore::empty();
    if matches!(trust, Trust::Public(_)) {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    roots.add_parsable_certificates(listed.iter().cloned());
    Ok(Some(Authorities { roots, listed }))
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    ensure!(!found.is_empty(), "no PEM certificate");
    Ok(found)
}

/// The operator's file may also hold a private key, which no pod may see.
pub(crate) fn only_certificates(pem: &str) -> String {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let blocks = pem.split(BEGIN).skip(1);
    let bodies = blocks.filter_map(|block| Some(block.split_once(END)?.0));
    let whole = bodies.filter(|body| !body.contains('-'));
    whole.map(|body| format!("{BEGIN}{body}{END}\n")).collect()
}

/// A client that follows no redirect, so that it talks only to the address that it was given.
pub fn client(config: ClientConfig) -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .tls_backend_preconfigured(config)
        .user_agent(crate::clients::USER_AGENT)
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
        self.get_with(files, &read, build)
    }

    pub(crate) fn get_with(
        &self,
        files: &[&Option<PathBuf>],
        read: Read<'_>,
        build: impl FnOnce() -> Result<reqwest::ClientBuilder>,
    ) -> Result<reqwest::Client> {
        let contents = files
            .iter()
            .map(|file| file.as_deref().map_or(Ok(Vec::new()), read))
            .collect::<Result<_>>()?;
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
    root_cause(&error.without_url().into())
}

/// The innermost cause of any error, with advice where it is about a certificate.
pub(crate) fn root_cause(error: &anyhow::Error) -> anyhow::Error {
    let cause = error.root_cause().to_string();
    match ADVICE.iter().find(|(word, _)| cause.contains(word)) {
        Some((_, advice)) => anyhow::anyhow!("{cause} ({advice})"),
        None => anyhow::anyhow!("{cause}"),
    }
}

/// What to do about certificates that Go's clients accept and this one does not, by a word in the library's error.
const ADVICE: [(&str, &str); 4] = [
    (
        "CaUsedAsEndEntity",
        "the server's certificate is self-signed; put that very certificate in the CA file",
    ),
    (
        "UnsupportedCertVersion",
        "the server's certificate is of X.509 version 1; issue it again, with a subjectAltName",
    ),
    (
        "UnsupportedSignatureAlgorithm",
        "keys have to be RSA, P-256, P-384, P-521 or Ed25519",
    ),
    (
        "HandshakeFailure",
        "the server may want a client certificate",
    ),
];

#[derive(Debug)]
struct Verifier {
    algorithms: WebPkiSupportedAlgorithms,
    /// The standard checks, and the certificates that the operator gave. Without them, any server is believed.
    verifier: Option<(Arc<WebPkiServerVerifier>, Vec<CertificateDer<'static>>)>,
}

impl Verifier {
    fn new(authorities: Option<Authorities>) -> Result<Self> {
        let algorithms = provider().signature_verification_algorithms;
        let Some(Authorities { roots, listed }) = authorities else {
            return Ok(Self {
                algorithms,
                verifier: None,
            });
        };
        let standard =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
        let standard = standard.context("no usable certificate authority")?;
        Ok(Self {
            algorithms,
            verifier: Some((standard, listed)),
        })
    }
}

/// Whether the certificate's only fault is in who vouches for it. Its dates are checked before that.
fn is_unvouched(error: &rustls::Error) -> bool {
    match error {
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => true,
        rustls::Error::InvalidCertificate(CertificateError::Other(other)) => {
            matches!(
                other.0.downcast_ref(),
                Some(webpki::Error::CaUsedAsEndEntity)
            )
        }
        _ => false,
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some((standard, listed)) = &self.verifier else {
            return Ok(ServerCertVerified::assertion());
        };
        match standard.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // As in Go, a certificate that is itself in the CA file needs nobody to vouch for it.
            Err(error)
                if is_unvouched(&error) && listed.iter().any(|known| known == certificate) =>
            {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Self-signed, an authority, for `vault.test`, and good from 2026-12-26 for a day.
    const SELF_SIGNED: &[u8] = include_bytes!("../../tests/samples/self-signed.pem");
    const NOON_THAT_DAY: u64 = 1_798_286_400;

    #[test]
    fn a_ca_file_alone_brings_no_public_authority() {
        let count = |trust| authorities(&trust, &read).unwrap().unwrap().roots.len();
        assert_eq!(count(Trust::Only(SELF_SIGNED)), 1);
        assert!(count(Trust::Public(None)) > 100);
    }

    #[test]
    fn a_certificate_that_is_in_the_ca_file_is_good_for_its_own_name_and_dates() {
        let verify = |trust, name: &str, at| {
            let certificate = certificates(SELF_SIGNED).unwrap().remove(0);
            let now = UnixTime::since_unix_epoch(Duration::from_secs(at));
            verifier(&trust, &read)
                .unwrap()
                .verify_server_cert(&certificate, &[], &name.try_into().unwrap(), &[], now)
                .is_ok()
        };
        assert!(verify(
            Trust::Only(SELF_SIGNED),
            "vault.test",
            NOON_THAT_DAY
        ));
        assert!(!verify(
            Trust::Only(SELF_SIGNED),
            "other.test",
            NOON_THAT_DAY
        ));
        assert!(!verify(
            Trust::Only(SELF_SIGNED),
            "vault.test",
            NOON_THAT_DAY + 86_400
        ));
        assert!(!verify(Trust::Public(None), "vault.test", NOON_THAT_DAY));
    }

    #[test]
    fn a_key_in_the_authoritys_file_stays_behind() {
        let block = |kind| format!("-----BEGIN {kind}-----\nQUJD\n-----END {kind}-----\n");
        let pem = ["CERTIFICATE", "PRIVATE KEY", "CERTIFICATE"].map(block);
        assert_eq!(only_certificates(&pem.concat()), pem[0].repeat(2));
    }
}
