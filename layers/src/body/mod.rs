//! Compressed, encrypted and very large bodies.
//!
//! A [`BodyLayer`] holds any of the three steps, and takes them in the right order in each direction.
//! In a stack, put it inside the park, retry and order layers, and outside the concurrency limit and
//! the timeout.
//!
//! ```no_run
//! # use tower_rabbitmq_layers::{body::*, *};
//! # async fn example() -> Result<(), BoxError> {
//! let bodies = BodyLayer::new().claim_check(ClaimCheckLayer::new(FileStore::open("/mnt/bodies")?));
//!
//! let scan = bodies.encode(Outgoing::to_queue("scans", vec![0; 50_000_000])).await?;
//! let stack = tower::ServiceBuilder::new().layer(bodies).service(handler(|scan: Bytes| async {}));
//! # fn runs(_: impl Stack) {} runs(stack);
//! # Ok(()) }
//! ```

mod blocking;
mod claim;
#[cfg(feature = "compression")]
mod compression;
#[cfg(feature = "encryption")]
mod encryption;
mod error;
mod form;
mod publishes;
mod service;
mod steps;

use std::{
    fmt,
    sync::{Arc, Once},
};

#[cfg(feature = "object-store")]
pub use self::claim::BucketStore;
#[cfg(feature = "compression")]
pub use self::compression::CompressionLayer;
#[cfg(feature = "encryption")]
pub use self::encryption::{EncryptionLayer, Key, KeyError, Keyring};
use self::steps::{Step, Steps};
pub use self::{
    claim::{ClaimCheckLayer, ClaimKey, ClaimStore, FileStore, Stored, Swept},
    error::{BodyError, BodyErrorKind},
    service::{Body, Response},
};
use crate::{Message, Outgoing};

/// The default limit on a decompressed or stored body: 64 MiB.
pub const DEFAULT_MAX_SIZE: usize = 64 << 20;

type Test = dyn Fn(&Outgoing) -> bool + Send + Sync;

/// Compresses, encrypts and then stores what goes out, and undoes that for what comes in.
///
/// | Where | What it does |
/// |---|---|
/// | in a stack | It decodes the delivery, and encodes what the outcome [publishes](crate::Outcome::and_publish) |
/// | around a publisher or a requester | It encodes the message, and decodes the reply |
/// | by [`encode`](Self::encode) | It encodes one message, say for an outbox |
///
/// A message that is encoded already stays as it is. A retried, dead-lettered or parked copy has the
/// body that arrived. The inner service must be `Clone`, since the readied one moves into the future.
#[derive(Clone)]
#[must_use]
pub struct BodyLayer {
    steps: Steps,
    encodes: Option<Arc<Test>>,
    order_warning: Arc<Once>,
}

impl BodyLayer {
    /// A layer with no steps yet. They may be added in any order.
    pub fn new() -> Self {
        Self { steps: Steps::default(), encodes: None, order_warning: Arc::new(Once::new()) }
    }

    /// Sets the step that compresses.
    #[cfg(feature = "compression")]
    pub fn compression(mut self, compression: CompressionLayer) -> Self {
        self.steps.set(Step::Compression, compression);
        self
    }

    /// Sets the step that encrypts.
    #[cfg(feature = "encryption")]
    pub fn encryption(mut self, encryption: EncryptionLayer) -> Self {
        self.steps.set(Step::Encryption, encryption);
        self
    }

    /// Sets the step that puts large bodies in a store.
    pub fn claim_check(mut self, claim_check: ClaimCheckLayer<impl ClaimStore>) -> Self {
        self.steps.set(Step::ClaimCheck, claim_check);
        self
    }

    /// Encodes only the messages that pass `test`, and sends the others as they are, **unencrypted**.
    /// With `|_| false` the layer only decodes, as it should until every reader has it.
    ///
    /// In a stack, a handler's value may have [no address](Outgoing::is_addressed) yet.
    pub fn encode_if(mut self, test: impl Fn(&Outgoing) -> bool + Send + Sync + 'static) -> Self {
        self.encodes = Some(Arc::new(test));
        self
    }

    /// `outgoing` with its body encoded. A large body is in the store by the time this returns.
    ///
    /// If the future is dropped, the store may be left with a body that no message names.
    ///
    /// # Errors
    /// If the body is past a limit, or the store is away.
    pub async fn encode(&self, mut outgoing: Outgoing) -> Result<Outgoing, BodyError> {
        if self.applies_to(&outgoing) {
            self.steps.encode(&mut outgoing, &self.order_warning).await?;
        } else if self.steps.encrypts() {
            outgoing = outgoing.plaintext();
        }
        Ok(outgoing)
    }

    /// `message` as a handler behind this layer would see it. Dropping the future has no effect.
    ///
    /// # Errors
    /// If the body cannot be read, or the store is away.
    pub async fn decode(&self, mut message: Message) -> Result<Message, BodyError> {
        self.steps.decode(&mut message).await?;
        Ok(message)
    }

    fn applies_to(&self, outgoing: &Outgoing) -> bool {
        self.encodes.as_ref().is_none_or(|test| test(outgoing))
    }
}

impl Default for BodyLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for BodyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyLayer").field("steps", &self.steps).finish_non_exhaustive()
    }
}
