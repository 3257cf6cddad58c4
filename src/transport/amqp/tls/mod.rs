mod pem;

use std::{path::PathBuf, sync::Arc};

use tokio::net::TcpStream;
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
        client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        crypto::{self, WebPkiSupportedAlgorithms},
        pki_types::{CertificateDer, ServerName, UnixTime},
    },
};

use self::pem::Pem;
use super::errors::from_io;
use crate::{
    secret::Secret,
    wire::{Error, Result},
};

/// How an `amqps://` connection checks the broker, and proves itself. By default it trusts the
/// system's roots. The PEM files are read at each connect, so renewed ones need no restart. In
/// the place of a path, each method also takes the PEM text itself.
///
/// The cryptography is the process's default rustls provider if one is installed, else ring.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Tls {
    certificate_authority: Option<Pem>,
    identity: Option<(Pem, Pem)>,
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
        self.certificate_authority = Some(Pem::new("the certificate authority", path));
        self
    }

    /// Presents this certificate chain, for mutual TLS.
    pub fn client_certificate(
        mut self,
        chain: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.identity =
            Some((Pem::new("the client certificate", chain), Pem::new("the client key", key)));
        self
    }

    /// The password of a client key in encrypted PKCS #8. Such a key needs the feature `encrypted-keys`.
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

    pub(super) fn skips_verification(&self) -> bool {
        self.skip_verification
    }

    /// Takes from `other` what this does not say.
    pub(super) fn or(self, other: Self) -> Self {
        Self {
            skip_verification: self.skip_verification,
            certificate_authority: self.certificate_authority.or(other.certificate_authority),
            identity: self.identity.or(other.identity),
            key_password: self.key_password.or(other.key_password),
            server_name: self.server_name.or(other.server_name),
        }
    }

    pub(super) async fn handshake(
        self,
        host: &str,
        tcp: TcpStream,
    ) -> Result<TlsStream<TcpStream>> {
        let name = self.server_name.as_deref().unwrap_or(host);
        let name = ServerName::try_from(name.to_owned()).map_err(|_| {
            Error::invalid("the TLS server name is not a host name or an IP address")
        })?;
        // Reading files and deriving a key must not hold up the heartbeats of other connections.
        let config = tokio::task::spawn_blocking(move || self.config())
            .await
            .map_err(Error::connection)??;
        TlsConnector::from(Arc::new(config))
            .connect(name, tcp)
            .await
            .map_err(|error| from_io(&error))
    }

    #[cfg(feature = "inspect")]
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
            builder.with_root_certificates(self.roots()?)
        };
        let Some((chain, key)) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        builder
            .with_client_auth_cert(chain.certificates()?, key.key(self.key_password.as_ref())?)
            .map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => {
                    key.unusable(format_args!("it does not belong to {chain:?}"))
                }
                rustls::Error::InvalidCertificate(_) => chain.unusable(explain(&error)),
                _ => key.unusable(error),
            })
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        let Some(authority) = &self.certificate_authority else {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            return Ok(roots);
        };
        match roots.add_parsable_certificates(authority.certificates()?) {
            (0, _) => Err(authority.unusable("none of its certificates is valid")),
            _ => Ok(roots),
        }
    }
}

/// rustls's words, with the remedy for those that people meet. It gives some only as text.
pub(super) fn explain(error: &rustls::Error) -> String {
    let words = error.to_string();
    let remedies = [
        (
            "UnknownIssuer",
            "no trusted authority signed it; name the broker's as the certificate authority",
        ),
        (
            "CaUsedAsEndEntity",
            "the broker presents an authority's certificate, as `openssl req -x509` makes; give it one with `basicConstraints=CA:FALSE`",
        ),
        (
            "UnsupportedCertVersion",
            "the certificate is of X.509 version 1; sign it again with an extension, as by `openssl x509 -extfile`, to get version 3",
        ),
    ];
    match remedies.iter().find(|(name, _)| words.contains(name)) {
        Some((_, remedy)) => format!("{words}: {remedy}"),
        None => words,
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
