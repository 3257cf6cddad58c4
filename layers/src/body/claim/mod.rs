//! The claim check, in AceMQ's format.

#[cfg(feature = "object-store")]
mod bucket;
mod file;
mod store;

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use tower::{BoxError, Layer};

#[cfg(feature = "object-store")]
pub use self::bucket::BucketStore;
pub use self::{
    file::FileStore,
    store::{ClaimKey, ClaimStore, Stored, Swept},
};
use super::{
    Body, BodyError, BodyErrorKind, BodyLayer, DEFAULT_MAX_SIZE,
    blocking::by_size,
    form::{FRAMED_HEADER, INLINE, STORED, starts_as_claim_check},
    steps::{Codec, Coding},
};
use crate::{Message, Outgoing, format::hash_of};

/// Puts a large body in a store, and sends its key in its place.
///
/// A small body gets a frame of three bytes, so every reader needs this layer before any publisher
/// has it. A delivery with no frame passes as it is. Reading deletes nothing: see [`FileStore::sweep`].
///
/// To use it with compression or encryption, put them in one [`BodyLayer`].
#[must_use]
pub struct ClaimCheckLayer<D> {
    store: Arc<D>,
    threshold: usize,
    max_size: usize,
    timeout: Duration,
}

/// On a message, so that a second layer further in does not take the payload's own start for a frame.
#[derive(Clone)]
struct Unframed;

impl<D: ClaimStore> ClaimCheckLayer<D> {
    /// Keeps large bodies in `store`.
    pub fn new(store: D) -> Self {
        Self {
            store: Arc::new(store),
            threshold: 64 << 10,
            max_size: DEFAULT_MAX_SIZE,
            timeout: Duration::from_secs(60),
        }
    }

    /// Stores a body of this many bytes or more; 65,536 by default. With 0 it stores all.
    pub fn threshold(mut self, bytes: usize) -> Self {
        self.threshold = bytes;
        self
    }

    /// The largest body that is stored or fetched; 64 MiB by default. A larger one is refused unread.
    pub fn max_size(mut self, bytes: usize) -> Self {
        self.max_size = bytes;
        self
    }

    /// How long the store may take over one body before it counts as away; 60 s by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    async fn check_in(&self, outgoing: &mut Outgoing) -> Result<(), BodyError> {
        let body = outgoing.body().clone();
        let framed = if body.len() < self.threshold {
            [INLINE, &body].concat()
        } else if body.len() > self.max_size {
            return Err(self.too_large(&format!("the body, at {} bytes,", body.len())));
        } else {
            let key = ClaimKey::random();
            self.ask("take", &key, self.store.put(&key, body)).await?;
            [STORED, key.as_str().as_bytes()].concat()
        };
        outgoing.set_body(framed);
        outgoing.properties_mut().headers.insert(FRAMED_HEADER, true);
        Ok(())
    }

    async fn check_out(&self, message: &mut Message) -> Result<(), BodyError> {
        let body = message.body();
        if message.extension::<Unframed>().is_some() || !starts_as_claim_check(body) {
            return Ok(());
        }
        let payload = match body.strip_prefix(STORED) {
            Some(key) => {
                let stored = self.fetch(&ClaimKey::from_bytes(key)?).await?;
                let hashed = stored.clone();
                message.adopt_content_hash(
                    by_size(stored.len(), move || hash_of(0, &[&hashed])).await,
                );
                stored
            }
            None => body.slice(INLINE.len()..),
        };
        message.set_body(payload);
        message.properties_mut().headers.remove(FRAMED_HEADER);
        message.insert_extension(Unframed);
        Ok(())
    }

    async fn fetch(&self, key: &ClaimKey) -> Result<Bytes, BodyError> {
        let missing = |detail: String| BodyError::new(BodyErrorKind::Missing, detail);
        match self.ask("give", key, self.store.get(key, self.max_size)).await? {
            Stored::Found(body) if body.len() <= self.max_size => Ok(body),
            Stored::Found(_) | Stored::TooLarge => {
                Err(self.too_large(&format!("the stored body {key}")))
            }
            Stored::Missing => Err(missing(format!(
                "the store has no body {key}; it was swept, or its publisher uses another store"
            ))),
            Stored::Unusable(cause) => {
                Err(missing(format!("what the store has as {key} is no body")).caused_by(cause))
            }
        }
    }

    async fn ask<T>(
        &self,
        verb: &str,
        key: &ClaimKey,
        answer: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, BodyError> {
        let silence = |_| Err(format!("no answer came in {:?}", self.timeout).into());
        tokio::time::timeout(self.timeout, answer).await.unwrap_or_else(silence).map_err(|cause| {
            let detail = format!("the claim check's store did not {verb} the body {key}");
            BodyError::new(BodyErrorKind::StoreUnavailable, detail).caused_by(cause)
        })
    }

    fn too_large(&self, what: &str) -> BodyError {
        BodyError::too_large(what, self.max_size, "ClaimCheckLayer")
    }
}

impl<D: ClaimStore> Codec for ClaimCheckLayer<D> {
    fn encode<'a>(&'a self, outgoing: &'a mut Outgoing) -> Coding<'a> {
        self.check_in(outgoing).boxed()
    }

    fn decode<'a>(&'a self, message: &'a mut Message) -> Coding<'a> {
        self.check_out(message).boxed()
    }
}

impl<S, D: ClaimStore> Layer<S> for ClaimCheckLayer<D> {
    type Service = Body<S>;

    fn layer(&self, inner: S) -> Body<S> {
        BodyLayer::new().claim_check(self.clone()).layer(inner)
    }
}

impl<D> Clone for ClaimCheckLayer<D> {
    fn clone(&self) -> Self {
        Self { store: self.store.clone(), ..*self }
    }
}

/// The store is left out, since it may hold credentials.
impl<D> fmt::Debug for ClaimCheckLayer<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClaimCheckLayer")
            .field("threshold", &self.threshold)
            .field("max_size", &self.max_size)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
