//! A granted claim. However it ends unused, it is released, so that no delivery waits for its lease.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{runtime::Handle, sync::OwnedSemaphorePermit, time::timeout};
use tower::BoxError;
use tracing::Instrument;

use super::{Claim, DedupStore, Unpublished};
use crate::{Message, Observation, Source, format::describe};

/// A claim may first have to wait for a connection of a busy pool, for which sqlx allows as long.
const LONGEST_CALL: Duration = Duration::from_secs(30);

pub(super) struct OpenClaim<D: DedupStore> {
    store: Arc<D>,
    token: Option<D::Token>,
    permit: Option<OwnedSemaphorePermit>,
    /// With any extension that the store attached.
    message: Message,
}

impl<D: DedupStore> OpenClaim<D> {
    /// The store may grant a claim after its caller has gone, so it is asked in a task of its own.
    pub(super) async fn take(
        store: Arc<D>,
        key: String,
        lease: Duration,
        mut message: Message,
    ) -> Result<Claim<Self>, BoxError> {
        let permit = match store.permits() {
            Some(permits) => Some(permits.acquire_owned().await?),
            None => None,
        };
        let claiming = async move {
            let source = message.source().clone();
            Ok(match ask(&source, store.claim(&key, lease, &mut message)).await? {
                Claim::Granted(token) => {
                    Claim::Granted(Self { store, token: Some(token), permit, message })
                }
                Claim::Held => Claim::Held,
                Claim::Done => Claim::Done,
                Claim::Answered(answer) => Claim::Answered(answer),
                Claim::Unpublished(kept) => Claim::Unpublished(kept),
            })
        };
        tokio::spawn(claiming.in_current_span()).await?
    }

    pub(super) fn message(&self) -> &Message {
        &self.message
    }

    pub(super) fn remember(&mut self, answer: &Unpublished) {
        if let Some(token) = &mut self.token {
            self.store.remember(token, answer);
        }
    }

    pub(super) fn keep(&mut self, owed: &Unpublished) -> bool {
        self.token.as_mut().is_some_and(|token| self.store.keep(token, owed))
    }

    pub(super) async fn commit(mut self) -> Result<(), BoxError> {
        match self.token.take() {
            Some(token) => ask(self.message.source(), self.store.commit(token)).await,
            None => Ok(()),
        }
    }

    /// The release goes on if the future is dropped. It begins in this task, since a timeout further out
    /// could strike while another was started, and take the place of the handler's outcome.
    pub(super) async fn release(mut self) {
        let Some(mut releasing) = self.releasing() else { return };
        if (&mut releasing).now_or_never().is_none() {
            let _ = tokio::spawn(releasing).await;
        }
    }

    fn releasing(&mut self) -> Option<BoxFuture<'static, ()>> {
        let (token, store, message) =
            (self.token.take()?, self.store.clone(), self.message.clone());
        let permit = self.permit.take();
        Some(Box::pin(async move {
            let _permit = permit;
            if let Err(error) = ask(message.source(), store.release(token)).await {
                warn_of(&error, &message, "a claim was not released, and will lapse");
            }
        }))
    }
}

impl<D: DedupStore> Drop for OpenClaim<D> {
    fn drop(&mut self) {
        if let Some((releasing, runtime)) = self.releasing().zip(Handle::try_current().ok()) {
            runtime.spawn(releasing);
        }
    }
}

/// Awaits a call of the store, within a bound, and shows in health if it is slow or fails.
pub(super) async fn ask<T>(
    source: &Source,
    call: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, BoxError> {
    let answer = source.watch("the deduplication store", timeout(LONGEST_CALL, call)).await;
    let silence =
        |_| Err(format!("the deduplication store gave no answer in {LONGEST_CALL:?}").into());
    let reason = "the deduplication store has failed; the cause is in the log";
    answer.unwrap_or_else(silence).inspect_err(|_| source.report(Observation::Trouble(reason)))
}

/// A store's error may quote the key, which may come from the body.
pub(super) fn warn_of(error: &BoxError, message: &Message, what: &str) {
    let error = message.redacted(describe(&**error));
    tracing::warn!(queue = message.source().queue(), error, "{what}");
}
