use std::{
    hash::Hash,
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use governor::{
    Quota, RateLimiter, clock::Clock, middleware::NoOpMiddleware, state::keyed::HashMapStateStore,
};

use super::KeyOf;
use crate::{
    Message, Outcome, Stack,
    accessors::{layer_and_accessors, opaque_debug},
    dispatch::always_ready,
    placement::Kind,
    turns::{DEFAULT_PATIENCE, run_in_turn},
};

/// Starts at most so many messages of one key in a period, in this process.
///
/// One that is over the rate is deferred, at no cost in attempts, which frees its prefetch slot for
/// other keys. Put it inside the retry layer, and outside tower's concurrency limit.
///
/// ```
/// # use std::time::Duration;
/// # use tower_rabbitmq_layers::*;
/// let limit = RateLimitByKeyLayer::new(10, Duration::from_secs(1), |message| message.envelope().routing_key().to_owned());
/// ```
#[derive(Clone)]
pub struct RateLimitByKeyLayer<K> {
    key_of: KeyOf<K>,
    limiter: Limiter<K>,
    patience: Duration,
}

/// Takes a turn for a key, or says how long until there is one.
type Limiter<K> = Arc<dyn Fn(&K) -> Result<(), Duration> + Send + Sync>;

/// tokio's clock, so that the rate follows paused time.
struct TokioClock;

impl Clock for TokioClock {
    type Instant = Instant;

    fn now(&self) -> Instant {
        tokio::time::Instant::now().into_std()
    }
}

impl<K: Hash + Eq + Clone + Send + 'static> RateLimitByKeyLayer<K> {
    /// `count` in each `period`, evenly spaced after a first burst of `count`, for each key that `key_of` gives.
    ///
    /// # Panics
    /// If `count` or `period` is zero.
    #[track_caller]
    pub fn new(
        count: u32,
        period: Duration,
        key_of: impl Fn(&Message) -> K + Send + Sync + 'static,
    ) -> Self {
        let quota = NonZeroU32::new(count)
            .and_then(|burst| Some(Quota::with_period(period / count)?.allow_burst(burst)));
        let quota = quota.expect("a rate limit needs a count and a period above zero");
        let limiter: RateLimiter<K, HashMapStateStore<K>, _, NoOpMiddleware<Instant>> =
            RateLimiter::hashmap_with_clock(quota, TokioClock);
        let sweep_at = AtomicUsize::new(0);
        let check = move |key: &K| {
            // Sweeping when the keys have doubled keeps both the memory and the cost a message bounded.
            if limiter.len() > sweep_at.load(Relaxed) {
                limiter.retain_recent();
                sweep_at.store(2 * limiter.len() + 64, Relaxed);
            }
            limiter.check_key(key).map_err(|not_until| not_until.wait_time_from(TokioClock.now()))
        };
        Self { key_of: Arc::new(key_of), limiter: Arc::new(check), patience: DEFAULT_PATIENCE }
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

/// The service of [`RateLimitByKeyLayer`].
#[derive(Clone)]
pub struct RateLimitByKey<S, K> {
    inner: S,
    layer: RateLimitByKeyLayer<K>,
}

impl<S: Stack + Clone, K: Clone + Send + 'static> RateLimitByKey<S, K> {
    fn respond(&self, message: Message) -> impl Future<Output = Outcome> + use<S, K> {
        let Self { inner, layer: RateLimitByKeyLayer { key_of, limiter, patience } } = self.clone();
        async move {
            let key = key_of(&message);
            let turn = async move {
                while let Err(wait) = limiter(&key) {
                    tokio::time::sleep(wait.max(Duration::from_millis(1))).await;
                }
            };
            run_in_turn(Kind::LimitByKey, turn, patience, inner, message).await
        }
    }
}

always_ready!([S: Stack + Clone, K: Clone + Send + 'static] RateLimitByKey<S, K>);
layer_and_accessors!(RateLimitByKeyLayer<K>, RateLimitByKey);
opaque_debug!(RateLimitByKeyLayer<K>);
opaque_debug!(RateLimitByKey<S, K>);
