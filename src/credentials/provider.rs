use std::{
    fmt,
    panic::AssertUnwindSafe,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use tokio_util::task::AbortOnDropHandle;
use tower::BoxError;

use super::Credentials;
use crate::wire::{Error, ErrorKind, Result};

type Function = dyn Fn() -> BoxFuture<'static, Result<Credentials, BoxError>> + Send + Sync;

/// Where the credentials for each connect come from.
pub(crate) enum Provider {
    PasswordFile(PathBuf),
    /// It only ever runs in a task of its own, so the builder that holds it stays unwind safe.
    Function(AssertUnwindSafe<Box<Function>>),
}

impl Provider {
    pub(crate) fn from_fn<F, E>(provide: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        Self::Function(AssertUnwindSafe(Box::new(move || provide().err_into().boxed())))
    }

    /// Asks in a task of its own, so that a panic or a hang is only an error.
    pub(crate) async fn ask(self: &Arc<Self>, timeout: Duration) -> Result<Credentials> {
        let asking = AbortOnDropHandle::new(tokio::spawn(self.clone().provide()));
        let credentials = tokio::time::timeout(timeout, asking)
            .await
            .map_err(|_| failure(format_args!("gave no answer within {timeout:?}")))?
            // A panic's message may quote what the provider was reading.
            .map_err(|_| failure("panicked"))??;
        // The broker would close an open connection that was given such a secret.
        if credentials.lifetime == Some(Duration::ZERO) {
            return Err(failure("gave a secret that has expired"));
        }
        Ok(credentials)
    }

    /// What a file may have added to the password in `refused`, for the error that says so.
    pub(crate) fn likely_flaw(&self, refused: &Credentials) -> Option<&'static str> {
        match (self, refused.secret.expose()) {
            (Self::Function(_), _) => None,
            (_, password) if password.contains('\n') => Some("the password file has several lines"),
            (_, password) => (password.trim() != password)
                .then_some("the password in the file begins or ends with a space"),
        }
    }

    async fn provide(self: Arc<Self>) -> Result<Credentials> {
        match &*self {
            Self::PasswordFile(path) => {
                let path = path.clone();
                let reading = tokio::task::spawn_blocking(move || read_password_file(&path));
                reading.await.map_err(failure)?
            }
            Self::Function(provide) => provide.0().await.map_err(|cause| {
                Error::of_the_application(
                    ErrorKind::Credentials,
                    "the credentials provider failed",
                    cause,
                )
            }),
        }
    }
}

fn failure(what: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Credentials, format_args!("the credentials provider {what}"))
}

/// No error quotes the path, since the password itself is easily given in its place.
pub(crate) fn read_password_file(path: &Path) -> Result<Credentials> {
    let bytes = std::fs::read(path).map_err(|cause| {
        Error::caused_by(ErrorKind::Credentials, "cannot read the password file", cause)
    })?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    match text.trim_end_matches(['\r', '\n']) {
        _ if is_malformed => {
            Err(Error::new(ErrorKind::Credentials, "the password file is not in UTF-8"))
        }
        "" => Err(Error::new(ErrorKind::Credentials, "the password file is empty")),
        password => Ok(Credentials::new(password)),
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PasswordFile(_) => "PasswordFile",
            Self::Function(_) => "Function",
        })
    }
}
