//! Certificates and keys, from a file or from the text itself. No error here quotes their content.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use tokio_rustls::rustls::pki_types::{
    CertificateDer, PrivateKeyDer,
    pem::{self, PemObject},
};

use crate::{
    secret::Secret,
    wire::{Error, Obstacle, Result},
};

const ENCRYPTED_LABEL: &str = "ENCRYPTED PRIVATE KEY-----";
const CONVERT_THE_KEY: &str =
    "its kind of encryption is not supported; convert it with `openssl pkcs8 -topk8`";

/// A path, or PEM text that was given in the place of one.
#[derive(Clone)]
pub(super) struct Pem {
    given: PathBuf,
    /// Such as "the client key".
    purpose: &'static str,
}

impl Pem {
    pub(super) fn new(purpose: &'static str, given: impl Into<PathBuf>) -> Self {
        Self { given: given.into(), purpose }
    }

    pub(super) fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let found: Vec<_> = CertificateDer::pem_slice_iter(self.text()?.as_bytes())
            .collect::<Result<_, _>>()
            .map_err(|error| self.malformed(&error))?;
        if found.is_empty() { Err(self.unusable("it holds no PEM certificate")) } else { Ok(found) }
    }

    pub(super) fn key(&self, password: Option<&Secret>) -> Result<PrivateKeyDer<'static>> {
        let text = self.text()?;
        let plain = PrivateKeyDer::from_pem_slice(text.as_bytes());
        match (plain, text.contains(ENCRYPTED_LABEL), password) {
            (Ok(key), ..) => Ok(key),
            (Err(pem::Error::NoItemsFound), true, Some(password)) => self.decrypt(&text, password),
            (Err(pem::Error::NoItemsFound), true, None) => {
                Err(self.unusable("it is encrypted, and no password was given"))
            }
            (Err(_), ..) if text.contains("Proc-Type: 4,ENCRYPTED") => {
                Err(self.unusable(CONVERT_THE_KEY))
            }
            (Err(error), ..) => Err(self.malformed(&error)),
        }
    }

    #[cfg(not(feature = "encrypted-keys"))]
    fn decrypt(&self, _: &str, _: &Secret) -> Result<PrivateKeyDer<'static>> {
        Err(self.unusable(
            "it is encrypted, which takes the feature `encrypted-keys` of tower-rabbitmq",
        ))
    }

    #[cfg(feature = "encrypted-keys")]
    fn decrypt(&self, text: &str, password: &Secret) -> Result<PrivateKeyDer<'static>> {
        use pkcs8::EncryptedPrivateKeyInfoRef;
        use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;

        // rustls passes over this label, and pkcs8's reader takes only a file with nothing else in it.
        let relabelled = text.replace(ENCRYPTED_LABEL, "PRIVATE KEY-----");
        let section = PrivatePkcs8KeyDer::from_pem_slice(relabelled.as_bytes())
            .map_err(|error| self.malformed(&error))?;
        let key = EncryptedPrivateKeyInfoRef::try_from(section.secret_pkcs8_der())
            .map_err(|_| self.unusable(CONVERT_THE_KEY))?
            .decrypt(password.expose())
            .map_err(|error| match error {
                pkcs8::Error::EncryptedPrivateKey(pkcs8::pkcs5::Error::NoPbes1CryptSupport) => {
                    self.unusable(CONVERT_THE_KEY)
                }
                _ => self.unusable("the password does not open it"),
            })?;
        Ok(PrivatePkcs8KeyDer::from(key.as_bytes().to_vec()).into())
    }

    /// rustls sees a marker only at the very start of a line, and silently skips any other. Editors,
    /// `cat` and one-line variables all put something in front of one.
    fn text(&self) -> Result<String> {
        let text = match self.inline() {
            Some(text) => text.trim_matches(['"', '\'']).replace("\\r", "").replace("\\n", "\n"),
            None => encoding_rs::UTF_8.decode(&self.read_file()?).0.into_owned(),
        };
        let spread = text
            .replace('\u{feff}', "")
            .replace("----------BEGIN ", "-----\n-----BEGIN ")
            .replace("----- ", "-----\n")
            .replace(" -----END ", "\n-----END ");
        Ok(spread.lines().flat_map(|line| [line.trim(), "\n"]).collect())
    }

    fn inline(&self) -> Option<&str> {
        self.given.to_str().filter(|text| text.contains("-----BEGIN "))
    }

    fn read_file(&self) -> Result<Vec<u8>> {
        std::fs::read(&self.given).map_err(|error| match self.path_to_show() {
            Some(_) => self.unusable(error),
            None => self.unusable("it is neither PEM text nor the path of a file"),
        })
    }

    /// What does not look like a path may be a key without its markers, or a password.
    fn path_to_show(&self) -> Option<&Path> {
        let extensions = ["cer", "cert", "crt", "key", "pem"];
        let has_extension = extensions.iter().any(|it| self.given.extension() == Some(it.as_ref()));
        let folder = self.given.parent().filter(|folder| folder.parent().is_some());
        let is_path = has_extension || self.given.exists() || folder.is_some_and(Path::is_dir);
        is_path.then_some(&*self.given).filter(|_| self.inline().is_none())
    }

    /// rustls's own words may quote a line.
    fn malformed(&self, error: &pem::Error) -> Error {
        self.unusable(match error {
            pem::Error::NoItemsFound => "it holds no PEM private key",
            pem::Error::MissingSectionEnd { .. } => "it is cut short, or has lost its line breaks",
            _ => "its PEM is damaged",
        })
    }

    pub(super) fn unusable(&self, why: impl fmt::Display) -> Error {
        Error::invalid(format_args!("cannot use {self:?}: {why}")).with_obstacle(Obstacle::TlsFile)
    }
}

impl fmt::Debug for Pem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path_to_show() {
            Some(path) => write!(f, "{} {path:?}", self.purpose),
            None => f.write_str(self.purpose),
        }
    }
}
