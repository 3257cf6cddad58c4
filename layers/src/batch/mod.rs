//! A handler over many messages at once.

mod run;

use std::{marker::PhantomData, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tower::BoxError;

use self::run::{Item, Run};
use crate::{
    FromMessage, Message, Outcome, accessors::opaque_debug, dispatch::always_ready,
    handler::HandlerOutput,
};

/// Makes a service of an async function that takes a `Vec` of [extractors](crate::extract).
///
/// A batch runs when it is full, when its first message has waited long enough, or when the drain
/// begins. Its messages are settled only after the function returns: with one result for all, or a
/// `Vec` of results in the same order.
///
/// One bad message fails alone. If it does not decode, it is left out. If the function fails or
/// panics for the whole batch, each half is run again, down to single messages; so a call that fails
/// should have no effect, as with one `INSERT`.
///
/// ```
/// # use std::time::Duration;
/// # use tower_rabbitmq_layers::*;
/// async fn insert(clicks: Vec<(State<&'static str>, Json<u64>)>) -> Result<(), BoxError> {
///     Ok(())
/// }
///
/// let service = batch(insert).max_size(500).max_wait(Duration::from_millis(200)).with_state("clicks");
/// ```
///
/// Batches fill from the prefetch window, so put no concurrency limit outside it, and make the
/// prefetch a multiple of the size: that many batches run at once.
pub fn batch<F, Fut, T, S>(function: F) -> Batch<F, T, S, ()>
where
    F: Fn(Vec<T>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output: BatchOutput> + Send + 'static,
    T: FromMessage<S>,
{
    Batch {
        function: Arc::new(function),
        state: Arc::new(()),
        max_size: 100,
        max_wait: Duration::from_millis(50),
        filling: Arc::default(),
        _types: PhantomData,
    }
}

/// What a batch function may return: whatever a handler may, or a `Vec` of that, or a `Result` of such a `Vec`.
#[diagnostic::on_unimplemented(
    message = "a batch function cannot return `{Self}`",
    note = "return `()`, `Outcome`, a `Vec` with a result for each message, or a `Result` of any of these"
)]
pub trait BatchOutput {
    /// The result of each of `count` messages.
    ///
    /// # Errors
    /// If the batch failed as a whole.
    fn into_results(self, count: usize) -> Result<Vec<Result<Outcome, BoxError>>, BoxError>;
}

impl BatchOutput for () {
    fn into_results(self, count: usize) -> Result<Vec<Result<Outcome, BoxError>>, BoxError> {
        Outcome::ack().into_results(count)
    }
}

impl BatchOutput for Outcome {
    fn into_results(self, count: usize) -> Result<Vec<Result<Outcome, BoxError>>, BoxError> {
        Ok(std::iter::repeat_n(self, count).map(Ok).collect())
    }
}

impl<R: HandlerOutput> BatchOutput for Vec<R> {
    fn into_results(self, count: usize) -> Result<Vec<Result<Outcome, BoxError>>, BoxError> {
        if self.len() != count {
            return Err(format!(
                "the batch function gave {} results for {count} messages",
                self.len()
            )
            .into());
        }
        Ok(self.into_iter().map(HandlerOutput::into_result).collect())
    }
}

impl<T: BatchOutput, E: Into<BoxError>> BatchOutput for Result<T, E> {
    fn into_results(self, count: usize) -> Result<Vec<Result<Outcome, BoxError>>, BoxError> {
        self.map_err(Into::into)?.into_results(count)
    }
}

/// The service of [`batch`](batch()). Clones fill the same batch.
#[must_use]
pub struct Batch<F, T, NeedsState, HasState> {
    function: Arc<F>,
    state: Arc<HasState>,
    max_size: usize,
    max_wait: Duration,
    filling: Arc<Mutex<Filling>>,
    _types: PhantomData<fn(T, NeedsState)>,
}

#[derive(Default)]
struct Filling {
    /// Dropped when the batch is full, which is what tells it to run.
    open: Option<mpsc::UnboundedSender<Item>>,
    size: usize,
    warned: bool,
    /// Set once a timeout further out has proved shorter than `max_wait`.
    shortened_wait: Option<Duration>,
}

impl<F, T, S> Batch<F, T, S, ()> {
    /// Provides the value for the [`State`](crate::State) extractor.
    pub fn with_state(self, state: S) -> Batch<F, T, S, S> {
        let Self { function, max_size, max_wait, .. } = self;
        Batch {
            function,
            state: Arc::new(state),
            max_size,
            max_wait,
            filling: Arc::default(),
            _types: PhantomData,
        }
    }
}

impl<F, T, N, S> Batch<F, T, N, S> {
    /// The most messages in a batch; 100 by default. A size over the prefetch could never be
    /// reached: that is logged once, and the prefetch is used.
    pub fn max_size(mut self, size: usize) -> Self {
        self.max_size = size.max(1);
        self
    }

    /// How long a message waits for its batch to fill; 50 ms by default. Keep it under any timeout
    /// further out: messages that time out waiting are deferred, and the wait is halved.
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.max_wait = wait;
        self
    }
}

impl<F, Fut, T, S> Batch<F, T, S, S>
where
    F: Fn(Vec<T>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output: BatchOutput> + Send + 'static,
    T: FromMessage<S> + Send + 'static,
    S: Send + Sync + 'static,
{
    fn respond(&self, mut message: Message) -> impl Future<Output = Outcome> + use<F, Fut, T, S> {
        let this = self.clone();
        async move {
            if !message.try_start() {
                return Outcome::requeue();
            }
            // Waiting for the batch to fill is queueing, so a timeout there costs no attempt.
            message.rerun_as(message.envelope().attempt());
            let (reply, outcome) = oneshot::channel();
            this.add(Item { message, reply });
            outcome.await.unwrap_or_else(|_| Outcome::requeue())
        }
    }

    fn add(&self, item: Item) {
        let (source, mut filling) = (item.message.source().clone(), self.filling.lock());
        let max_size = self.max_size.min(source.prefetch().into());
        if max_size < self.max_size && !std::mem::replace(&mut filling.warned, true) {
            tracing::warn!(
                queue = source.queue(),
                "a prefetch of {max_size} can never fill a batch of {}; raise it",
                self.max_size
            );
        }

        let refused = match &filling.open {
            Some(open) => open.send(item).err().map(|closed| closed.0),
            None => Some(item),
        };
        if let Some(first) = refused {
            let (open, items) = mpsc::unbounded_channel();
            let run = Run {
                function: self.function.clone(),
                state: self.state.clone(),
                filling: Arc::downgrade(&self.filling),
            };
            tokio::spawn(run.gather_and_run(
                first,
                items,
                filling.shortened_wait.unwrap_or(self.max_wait),
            ));
            (filling.open, filling.size) = (Some(open), 0);
        }
        filling.size += 1;
        if filling.size >= max_size {
            filling.open = None;
        }
    }
}

always_ready!([
    F: Fn(Vec<T>) -> Fut + Send + Sync + 'static,
    Fut: Future<Output: BatchOutput> + Send + 'static,
    T: FromMessage<S> + Send + 'static,
    S: Send + Sync + 'static
] Batch<F, T, S, S>);

impl<F, T, N, S> Clone for Batch<F, T, N, S> {
    fn clone(&self) -> Self {
        Self {
            function: self.function.clone(),
            state: self.state.clone(),
            filling: self.filling.clone(),
            ..*self
        }
    }
}

opaque_debug!(Batch<F, T, N, S>);
