use std::{hash::Hash, sync::Arc, time::Duration};

use super::KeyOf;
use crate::{
    Message, Outcome, Stack,
    accessors::{layer_and_accessors, opaque_debug},
    dispatch::always_ready,
    placement::Kind,
    turns::{DEFAULT_PATIENCE, Queues, run_in_turn},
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
    max: usize,
    patience: Duration,
}

impl<K: Hash + Eq + Clone + Send + 'static> ConcurrencyLimitByKeyLayer<K> {
    /// At most `max`, and at least one, for each key that `key_of` gives.
    pub fn new(max: usize, key_of: impl Fn(&Message) -> K + Send + Sync + 'static) -> Self {
        Self { key_of: Arc::new(key_of), queues: Queues::new(), max, patience: DEFAULT_PATIENCE }
    }

    /// How long a message first waits for its turn; 100 ms by default. That doubles each time it is
    /// deferred, up to 2 s. Longer means fewer trips through the queue, and a longer wait for other
    /// keys behind this one's backlog.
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
        let turn = self.layer.queues.join((self.layer.key_of)(&message), self.layer.max);
        let patience = self.layer.patience;
        let inner = self.inner.clone();
        run_in_turn(Kind::LimitByKey, turn, patience, inner, message)
    }
}

always_ready!([S: Stack + Clone, K: Hash + Eq + Clone + Send + 'static] ConcurrencyLimitByKey<S, K>);
layer_and_accessors!(ConcurrencyLimitByKeyLayer<K>, ConcurrencyLimitByKey);
opaque_debug!(ConcurrencyLimitByKeyLayer<K>);
opaque_debug!(ConcurrencyLimitByKey<S, K>);
