use std::{hash::Hash, sync::Arc, time::Duration};

use super::{DEFAULT_PATIENCE, KeyOf, queues::Queues};
use crate::{
    Message, Outcome, Stack,
    accessors::{layer_and_accessors, opaque_debug},
    dispatch::{always_ready, dispatch},
};

/// Runs at most so many messages of one key at once.
///
/// One that gets no turn soon is deferred, at no cost in attempts, which frees its prefetch slot for
/// other keys. Put it inside the retry layer, and outside tower's concurrency limit.
///
/// ```
/// # use tower_rabbitmq_layers::*;
/// let limit = ConcurrencyLimitByKeyLayer::new(2, |message| message.envelope().routing_key().to_owned());
/// ```
#[derive(Clone)]
pub struct ConcurrencyLimitByKeyLayer<K> {
    key_of: KeyOf<K>,
    queues: Arc<Queues<K>>,
    patience: Duration,
}

impl<K: Hash + Eq + Clone + Send + 'static> ConcurrencyLimitByKeyLayer<K> {
    /// At most `max`, and at least one, for each key that `key_of` gives.
    pub fn new(max: usize, key_of: impl Fn(&Message) -> K + Send + Sync + 'static) -> Self {
        Self { key_of: Arc::new(key_of), queues: Queues::new(max), patience: DEFAULT_PATIENCE }
    }

    /// How long a message waits for its turn; 100 ms by default. Longer means fewer trips through
    /// the queue, and a longer wait for other keys behind a slow one's backlog.
    #[must_use]
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.patience = wait;
        self
    }
}

/// The service of [`ConcurrencyLimitByKeyLayer`].
#[derive(Clone)]
pub struct ConcurrencyLimitByKey<S, K> {
    inner: S,
    layer: ConcurrencyLimitByKeyLayer<K>,
}

impl<S: Stack + Clone, K: Hash + Eq + Clone + Send + 'static> ConcurrencyLimitByKey<S, K> {
    fn respond(&self, message: Message) -> impl Future<Output = Outcome> + use<S, K> {
        let ConcurrencyLimitByKeyLayer { key_of, queues, patience } = &self.layer;
        let (turn, inner) =
            (tokio::time::timeout(*patience, queues.join(key_of(&message))), self.inner.clone());
        async move {
            let turn = tokio::select! {
                biased;
                turn = turn => turn,
                () = message.withdrawn() => return Outcome::requeue(),
            };
            match turn {
                Ok(_turn) => dispatch(inner, &message).await,
                Err(_) => Outcome::defer().with_delay(Duration::ZERO),
            }
        }
    }
}

always_ready!([S: Stack + Clone, K: Hash + Eq + Clone + Send + 'static] ConcurrencyLimitByKey<S, K>);
layer_and_accessors!(ConcurrencyLimitByKeyLayer<K>, ConcurrencyLimitByKey);
opaque_debug!(ConcurrencyLimitByKeyLayer<K>);
opaque_debug!(ConcurrencyLimitByKey<S, K>);
