use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio::net::TcpStream;
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
        client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        crypto::{self, WebPkiSupportedAlgorithms},
        pki_types::{
            CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName, UnixTime, pem::PemObject,
        },
    },
};

use super::errors::from_io;
use crate::{
    secret::Secret,
    wire::{Error, Obstacle, Result},
};

/// How an `amqps://` connection checks the broker, and proves itself. By default it trusts the
/// system's roots. The PEM files are read at each connect, so renewed ones need no restart.
///
/// The cryptography is the process's default rustls provider if one is installed, else ring.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Tls {
    certificate_authority: Option<PathBuf>,
    identity: Option<(PathBuf, PathBuf)>,
    key_password: Option<Secret>,
    server_name: Option<String>,
    skip_verification: bool,
}

impl Tls {
    /// The system's roots, and no client certificate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Trusts the certificates in this file, in place of the system's.
    pub fn certificate_authority(mut self, path: impl Into<PathBuf>) -> Self {
        self.certificate_authority = Some(path.into());
        self
    }

    /// Presents this certificate chain, for mutual TLS.
    pub fn client_certificate(
        mut self,
        chain: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.identity = Some((chain.into(), key.into()));
        self
    }

    /// The password of a client key in encrypted PKCS #8.
    pub fn client_key_password(mut self, password: impl Into<String>) -> Self {
        self.key_password = Some(Secret::new(password));
        self
    }

    /// The name that the broker's certificate must have, if not the URL's host.
    pub fn server_name(mut self, name: impl Into<String>) -> Self {
        self.server_name = Some(name.into());
        self
    }

    /// Accepts any certificate, so that anyone on the path can pose as the broker and read the password.
    pub fn danger_skip_verification(mut self) -> Self {
        self.skip_verification = true;
        self
    }

    pub(super) async fn handshake(
        self,
        host: &str,
        tcp: TcpStream,
    ) -> Result<TlsStream<TcpStream>> {
        let name = self.server_name.as_deref().unwrap_or(host);
        let name = ServerName::try_from(name.to_owned())
            .map_err(|why| Error::invalid(format_args!("{name:?}: {why}")))?;
        // Reading files and deriving a key must not hold up the heartbeats of other connections.
        let config = tokio::task::spawn_blocking(move || self.config())
            .await
            .map_err(Error::connection)??;
        TlsConnector::from(Arc::new(config))
            .connect(name, tcp)
            .await
            .map_err(|error| from_io(&error))
    }

    #[cfg(feature = "cli")]
    pub(crate) fn expected_name(&self) -> Option<&str> {
        self.server_name.as_deref()
    }

    pub(crate) fn config(&self) -> Result<ClientConfig> {
        #[allow(
            deprecated,
            reason = "ring builds anywhere; an application can install another provider"
        )]
        let provider = crypto::CryptoProvider::get_default()
            .cloned()
            .unwrap_or_else(|| crypto::ring::default_provider().into());
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider);
        let builder = builder.with_safe_default_protocol_versions().map_err(Error::invalid)?;
        let builder = if self.skip_verification {
            tracing::warn!("the broker's TLS certificate is not being checked");
            builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(AnyCertificate(algorithms)))
        } else {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(match &self.certificate_authority {
                Some(path) => certificates(path)?,
                None => rustls_native_certs::load_native_certs().certs,
            });
            builder.with_root_certificates(roots)
        };
        match &self.identity {
            Some((chain, key)) => builder
                .with_client_auth_cert(certificates(chain)?, self.key(key)?)
                .map_err(unusable(key)),
            None => Ok(builder.with_no_client_auth()),
        }
    }

    fn key(&self, path: &Path) -> Result<PrivateKeyDer<'static>> {
        let Some(password) = &self.key_password else {
            return PrivateKeyDer::from_pem_file(path).map_err(unusable(path));
        };
        let (_, document) = pkcs8::SecretDocument::read_pem_file(path).map_err(unusable(path))?;
        let encrypted: pkcs8::EncryptedPrivateKeyInfoRef<'_> =
            document.decode_msg().map_err(unusable(path))?;
        let key = encrypted
            .decrypt(password.expose())
            .map_err(|_| unusable(path)("the password does not open it"))?;
        Ok(PrivatePkcs8KeyDer::from(key.as_bytes().to_vec()).into())
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(unusable(path))?;
    if found.is_empty() { Err(unusable(path)("it holds no PEM certificate")) } else { Ok(found) }
}

fn unusable<E: Display>(path: &Path) -> impl Fn(E) -> Error {
    move |why| {
        Error::invalid(format_args!("cannot use {path:?}: {why}")).with_obstacle(Obstacle::TlsFile)
    }
}

#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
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
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
