//! A handler over many messages at once.

mod outer_timeout;
mod output;
mod run;

use std::{marker::PhantomData, pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

pub use self::output::BatchOutput;
use self::{
    outer_timeout::{OuterTimeout, most_in_a_batch_with},
    run::{Member, Run},
};
use crate::{
    FromMessage, Message, Outcome, State, accessors::opaque_debug, dispatch::always_ready,
};

/// Makes a service of an async function that takes a `Vec` of [extractors](crate::extract).
///
/// A batch runs when it is full, when its first message has waited long enough, or when the drain
/// begins. Its messages are settled only after the function returns: with one result for all, or a
/// `Vec` of results in the same order. What one outcome for all [publishes](Outcome::and_publish) is
/// published once, and none of the messages is acked before that is confirmed.
///
/// One bad message fails alone. If it does not decode, it is left out. If the function fails or
/// panics for the whole batch, each half is run again, down to single messages; so a call that fails
/// should have no effect, as with one `INSERT`. Tell it what an [outage](Batch::outage_if) looks
/// like, and give it a [timeout](Batch::timeout) of its own.
///
/// ```
/// # use std::time::Duration;
/// # use tower_rabbitmq_layers::*;
/// async fn insert(clicks: Vec<Json<u64>>) -> Result<(), BoxError> {
///     Ok(())
/// }
///
/// let service = batch(insert).max_size(500).max_wait(Duration::from_millis(200));
/// ```
///
/// Batches fill from the prefetch, so as many run at once as fit into that. In a `Worker` it is the
/// concurrency, 400 by default. A stack of your own needs no concurrency limit, which would cap the size.
pub fn batch<F, Fut, T>(function: F) -> Batch<F, T, ()>
where
    F: Fn(Vec<T>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output: BatchOutput> + Send + 'static,
    T: FromMessage,
{
    Batch::new(function, ())
}

/// As [`batch`](batch()), for a function that takes `state` before its messages.
///
/// ```
/// # use tower_rabbitmq_layers::{BoxError, Json, State, batch::batch_with_state};
/// async fn insert(State(table): State<&'static str>, clicks: Vec<Json<u64>>) -> Result<(), BoxError> {
///     Ok(())
/// }
///
/// let service = batch_with_state("clicks", insert).max_size(500);
/// ```
pub fn batch_with_state<F, Fut, T, S>(
    state: S,
    function: F,
) -> Batch<impl Fn(Vec<T>) -> Fut + Send + Sync + 'static, T, S>
where
    F: Fn(State<S>, Vec<T>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output: BatchOutput> + Send + 'static,
    T: FromMessage<S> + 'static,
    S: Clone + Send + Sync + 'static,
{
    let given = state.clone();
    Batch::new(move |values| function(State(given.clone()), values), state)
}

/// The service of [`batch`](batch()). Clones fill the same batch.
#[must_use]
pub struct Batch<F, T, S> {
    function: Arc<F>,
    state: Arc<S>,
    options: Options,
    filling: Arc<Mutex<Filling>>,
    outer_timeout: Arc<OuterTimeout>,
    _types: PhantomData<fn(T)>,
}

type OutageTest = dyn Fn(&Outcome) -> bool + Send + Sync;

#[derive(Clone)]
struct Options {
    max_size: usize,
    max_wait: Duration,
    timeout: Option<Duration>,
    is_outage: Option<Arc<OutageTest>>,
}

#[derive(Default)]
struct Filling {
    /// Dropped when the batch is full, which is what tells it to run.
    open: Option<mpsc::UnboundedSender<Member>>,
    size: usize,
    has_warned: bool,
}

impl<F, T, S> Batch<F, T, S> {
    fn new(function: F, state: S) -> Self {
        Self {
            function: Arc::new(function),
            state: Arc::new(state),
            options: Options {
                max_size: 100,
                max_wait: Duration::from_millis(50),
                timeout: None,
                is_outage: None,
            },
            filling: Arc::default(),
            outer_timeout: Arc::default(),
            _types: PhantomData,
        }
    }

    /// The most messages in a batch; 100 by default. A size over the prefetch, or over a whole
    /// group's, could never be reached: that is logged once, and the prefetch is used.
    pub fn max_size(mut self, size: usize) -> Self {
        self.options.max_size = size.max(1);
        self
    }

    /// How long a message waits for its batch to fill; 50 ms by default.
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.options.max_wait = wait;
        self
    }

    /// How long one call of the function may take. A call that takes longer is dropped and fails as
    /// a whole, so its halves are run again, and only a message that is too slow alone pays an attempt.
    ///
    /// Prefer this to tower's timeout further out, which also counts the wait and cannot run
    /// anything again. When that one strikes, the call is dropped and all its messages are
    /// deferred. They come back in batches of at most 16, then 4, then alone, which is when a timeout
    /// costs an attempt; and later batches wait less, to leave time for the call.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Takes a failure of the whole batch that passes `is_outage` to be no one message's fault, so
    /// its halves are not run again. Every message fails with that error. Give a
    /// [breaker](crate::CircuitBreakerLayer) further out the same test, and that costs no attempts.
    pub fn outage_if(
        mut self,
        is_outage: impl Fn(&Outcome) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.options.is_outage = Some(Arc::new(is_outage));
        self
    }
}

impl<F, Fut, T, S> Batch<F, T, S>
where
    F: Fn(Vec<T>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output: BatchOutput> + Send + 'static,
    T: FromMessage<S> + Send + 'static,
    S: Send + Sync + 'static,
{
    fn respond(&self, message: Message) -> impl Future<Output = Outcome> + use<F, Fut, T, S> {
        let this = self.clone();
        async move {
            if !message.may_start() {
                return Outcome::requeue();
            }
            let watch = this.outer_timeout.watch(message.clone());
            let most = most_in_a_batch_with(&message).min(this.max_size_for(&message));
            let mut answer = pin!(async {
                let (reply, outcome) = oneshot::channel();
                this.add(Member { message: message.clone(), reply, since: Instant::now(), most });
                outcome.await.unwrap_or_else(|_| Outcome::requeue())
            });
            let outcome = match message.wait(&mut answer).await {
                Some(outcome) => outcome,
                // The drain runs the batch that is being gathered.
                None => answer.await,
            };
            watch.answered();
            outcome
        }
    }

    fn max_size_for(&self, message: &Message) -> usize {
        let wanted = self.options.max_size;
        let prefetch = message.source().group_prefetch().max(1);
        if prefetch < wanted && !std::mem::replace(&mut self.filling.lock().has_warned, true) {
            tracing::warn!(
                queue = message.source().queue(),
                "a prefetch of {prefetch} can never fill a batch of {wanted}; raise it, a worker's concurrency or a stream reader's window"
            );
        }
        wanted.min(prefetch)
    }

    fn add(&self, member: Member) {
        if member.most == 1 {
            tokio::spawn(self.new_run().run(vec![member]));
            return;
        }
        let max_size = self.max_size_for(&member.message);
        let mut filling = self.filling.lock();
        let refused = match &filling.open {
            Some(open) => open.send(member).err().map(|closed| closed.0),
            None => Some(member),
        };
        if let Some(first) = refused {
            let (open, others) = mpsc::unbounded_channel();
            tokio::spawn(self.new_run().gather_and_run(first, others));
            filling.open = Some(open);
            filling.size = 0;
        }
        filling.size += 1;
        if filling.size >= max_size {
            filling.open = None;
        }
    }

    fn new_run(&self) -> Run<F, T> {
        let state = self.state.clone();
        Run {
            function: self.function.clone(),
            extract: Box::new(move |message| T::from_message(message, &*state)),
            options: self.options.clone(),
            outer_timeout: self.outer_timeout.clone(),
        }
    }
}

always_ready!([
    F: Fn(Vec<T>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output: BatchOutput> + Send + 'static,
    T: FromMessage<S> + Send + 'static,
    S: Send + Sync + 'static
] Batch<F, T, S>);

impl<F, T, S> Clone for Batch<F, T, S> {
    fn clone(&self) -> Self {
        Self {
            function: self.function.clone(),
            state: self.state.clone(),
            options: self.options.clone(),
            filling: self.filling.clone(),
            outer_timeout: self.outer_timeout.clone(),
            _types: PhantomData,
        }
    }
}

opaque_debug!(Batch<F, T, S>);
