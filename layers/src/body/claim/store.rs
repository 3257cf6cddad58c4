//! What a claim check asks of its store.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use tower::BoxError;
use uuid::fmt::Hyphenated;

use crate::body::{BodyError, BodyErrorKind};

const LONGEST_KEY: usize = 128;

/// Where a [`ClaimCheckLayer`](super::ClaimCheckLayer) keeps bodies.
///
/// An error means that the store is away, and the call is made again later. Either future may be
/// dropped at any point.
pub trait ClaimStore: Send + Sync + 'static {
    /// Stores `body` under `key`, which is new. Its message is published next, so by the time this
    /// returns the body must be readable everywhere, and outlive a crash.
    fn put(&self, key: &ClaimKey, body: Bytes)
    -> impl Future<Output = Result<(), BoxError>> + Send;

    /// The body under `key`. One of more than `max_size` bytes should not be read.
    fn get(
        &self,
        key: &ClaimKey,
        max_size: usize,
    ) -> impl Future<Output = Result<Stored, BoxError>> + Send;
}

/// What a [`ClaimStore`] has under a key. All but the first park the message.
#[derive(Debug)]
#[non_exhaustive]
pub enum Stored {
    /// The whole body.
    Found(Bytes),
    /// Nothing, for certain.
    Missing,
    /// A body that is over the limit.
    TooLarge,
    /// Something that will never be readable, for this reason.
    Unusable(BoxError),
}

/// The name of a stored body: up to 128 ASCII letters, digits, `.`, `_` and `-`, of which the first is
/// a letter or a digit. So it cannot lead out of a folder, whoever sent it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ClaimKey(String);

impl ClaimKey {
    pub(super) fn random() -> Self {
        Self(crate::format::new_id().to_string())
    }

    pub(super) fn from_bytes(key: &[u8]) -> Result<Self, BodyError> {
        let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-".contains(byte);
        if key.len() <= LONGEST_KEY
            && key.first().is_some_and(u8::is_ascii_alphanumeric)
            && key.iter().all(is_allowed)
        {
            return Ok(Self(String::from_utf8_lossy(key).into_owned()));
        }
        // It is not quoted, since it may be a payload that only begins as a frame does.
        let detail = format!(
            "the claim check's key is not valid: it must be up to {LONGEST_KEY} letters, digits, \
             `.`, `_` and `-`, and begin with a letter or a digit"
        );
        Err(BodyError::new(BodyErrorKind::Malformed, detail))
    }

    /// The key as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for ClaimKey {
    type Err = BodyError;

    fn from_str(key: &str) -> Result<Self, BodyError> {
        Self::from_bytes(key.as_bytes())
    }
}

impl fmt::Display for ClaimKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a [sweep](super::FileStore::sweep) removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Swept {
    /// How many bodies.
    pub bodies: u64,
    /// Their size in all.
    pub bytes: u64,
}

/// One sweep, in whichever store. It warns when it ends, so that one that fails halfway does too.
pub(super) struct Sweep {
    older_than: Duration,
    began: SystemTime,
    swept: Swept,
}

impl Sweep {
    pub(super) fn begin(older_than: Duration) -> Self {
        Self { older_than, began: SystemTime::now(), swept: Swept::default() }
    }

    /// Whether publishers name a body so. The place may hold other things, which a sweep must leave.
    pub(super) fn is_a_key(name: &str) -> bool {
        Hyphenated::from_str(name).is_ok()
    }

    pub(super) fn is_old(&self, written: SystemTime) -> bool {
        self.began.duration_since(written).is_ok_and(|age| age > self.older_than)
    }

    pub(super) fn count(&mut self, bytes: u64) {
        self.swept.bodies += 1;
        self.swept.bytes += bytes;
    }

    pub(super) fn end(self) -> Swept {
        self.swept
    }
}

impl Drop for Sweep {
    fn drop(&mut self) {
        let Swept { bodies, bytes } = self.swept;
        if bodies > 0 {
            tracing::warn!(
                bodies,
                bytes,
                older_than = ?self.older_than,
                "stored bodies were swept; a dead letter, a parked message or a delayed one that \
                 still needs one of them can no longer be read"
            );
        }
    }
}
