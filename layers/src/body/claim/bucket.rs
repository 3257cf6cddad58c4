//! Bodies in S3 and its kin.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::{Error, ObjectStore, ObjectStoreExt, path::Path};
use tower::BoxError;

use super::{ClaimKey, ClaimStore, Stored, Swept, store::Sweep};

/// Keeps each body in `{prefix}/{key}` of an [`object_store`]: S3, Google Cloud Storage or Azure.
///
/// Depend on `object_store` 0.14 yourself, with the feature for your cloud. On S3 the login must be
/// allowed to list the bucket, or a missing body looks like a refusal, and its message waits for ever.
/// For a folder use [`FileStore`](super::FileStore), which syncs and follows no links.
///
/// ```
/// # use tower_rabbitmq_layers::body::{BucketStore, ClaimCheckLayer};
/// let bucket = object_store::memory::InMemory::new();
/// let claim_check = ClaimCheckLayer::new(BucketStore::new(bucket, "bodies"));
/// ```
#[derive(Clone)]
pub struct BucketStore {
    bucket: Arc<dyn ObjectStore>,
    prefix: Path,
}

impl BucketStore {
    /// A store in `bucket`, under `prefix`, which may be empty.
    pub fn new(bucket: impl ObjectStore, prefix: impl Into<Path>) -> Self {
        Self { bucket: Arc::new(bucket), prefix: prefix.into() }
    }

    /// As [`FileStore::sweep`](super::FileStore::sweep), and with the same risk to **dead letters and
    /// delayed messages**. It deletes only objects right under the prefix that are named by a UUID.
    ///
    /// If the future is dropped, the sweep stops where it is.
    ///
    /// # Errors
    /// The bucket's first, at which the sweep stops.
    pub async fn sweep(&self, older_than: Duration) -> Result<Swept, Error> {
        let mut sweep = Sweep::begin(older_than);
        let mut objects = self.bucket.list(Some(&self.prefix));
        while let Some(object) = objects.try_next().await? {
            let location = &object.location;
            let is_ours = |name| Sweep::is_a_key(name) && self.path_of(name) == *location;
            if location.filename().is_some_and(is_ours) && sweep.is_old(object.last_modified.into())
            {
                match self.bucket.delete(location).await {
                    Ok(()) => sweep.count(object.size),
                    // Another replica is sweeping too.
                    Err(Error::NotFound { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(sweep.end())
    }

    fn path_of(&self, key: &str) -> Path {
        self.prefix.clone().join(key)
    }
}

impl ClaimStore for BucketStore {
    async fn put(&self, key: &ClaimKey, body: Bytes) -> Result<(), BoxError> {
        self.bucket.put(&self.path_of(key.as_str()), body.into()).await?;
        Ok(())
    }

    async fn get(&self, key: &ClaimKey, max_size: usize) -> Result<Stored, BoxError> {
        // The answer's size comes ahead of its bytes.
        match self.bucket.get(&self.path_of(key.as_str())).await {
            Ok(object) if object.meta.size > max_size as u64 => Ok(Stored::TooLarge),
            Ok(object) => Ok(Stored::Found(object.bytes().await?)),
            Err(Error::NotFound { .. }) => Ok(Stored::Missing),
            Err(error) => Err(error.into()),
        }
    }
}

/// The bucket is left out, since it may hold credentials.
impl fmt::Debug for BucketStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BucketStore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
