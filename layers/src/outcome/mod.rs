//! The response: what should become of a delivery.

pub(crate) mod classify;
mod mark;

use std::{error::Error, sync::Arc, time::Duration};

use tower::BoxError;

pub use self::mark::{MarkedError, fatal, retry_after, unreadable};
use crate::{HeaderValue, Message, dead_letter::DeadLetterLayer, format::names};

const NO_REASON: &str = "no reason given";

/// What happened to a message, in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// Done, or dropped on purpose. It is acked.
    Ack,
    /// It ran and failed. Sent to the source or a rung it comes back at the next attempt; with no
    /// destination it goes to the dead-letter queue.
    Retry,
    /// Not now. After a pause it goes to the back of its queue, at the same attempt.
    Defer,
    /// It is handed back untouched.
    Requeue,
    /// It will never succeed, and goes to the dead-letter queue.
    Reject,
    /// It cannot be read, and goes to the parked queue.
    Park,
}

/// Where a message is forwarded. The consumer resolves it, so one stack can serve several queues.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Destination {
    /// The back of the queue that it came from.
    Source,
    /// `{queue}.retry.{delay}`, which sends it back after the delay.
    Rung(Duration),
    /// `{queue}.dlq`.
    DeadLetter,
    /// `{queue}.parked`.
    Parked,
    /// A queue that you declare.
    Queue(String),
    /// An exchange that you declare.
    Exchange {
        /// The exchange's name.
        name: String,
        /// The routing key; with `None`, the one that the message was first published with.
        routing_key: Option<String>,
    },
}

/// A verdict, with its error and what the layers decided to do about it.
///
/// Layers only build outcomes. The consumer carries them out.
///
/// ```
/// # use std::time::Duration;
/// # use tower_rabbitmq_layers::{Outcome, Verdict};
/// let outcome = Outcome::defer().with_delay(Duration::from_secs(2)).with_header("throttled", true);
/// assert_eq!(outcome.verdict(), Verdict::Defer);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Outcome {
    verdict: Verdict,
    /// Boxed, so that an ack is two words and allocates nothing.
    detail: Option<Box<Detail>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Detail {
    error: Option<Arc<dyn Error + Send + Sync>>,
    reason: Option<String>,
    delay: Option<Duration>,
    destination: Option<Destination>,
    header_edits: Vec<(String, Option<HeaderValue>)>,
    pub(crate) fatal: bool,
    /// A dead-letter layer inside a retry layer, which runs if that one gives up.
    pub(crate) pending_dead_letter: Option<DeadLetterLayer>,
}

impl Outcome {
    /// The message is done.
    pub fn ack() -> Self {
        Self { verdict: Verdict::Ack, detail: None }
    }

    /// The handler ran and failed; the same as returning `error`.
    pub fn retry(error: impl Into<BoxError>) -> Self {
        Self::ack().with_verdict(Verdict::Retry).with_error(error)
    }

    /// Not now. The pause is 100 ms unless [set](Self::with_delay).
    pub fn defer() -> Self {
        Self::ack().with_verdict(Verdict::Defer)
    }

    /// Hand the message back untouched.
    pub fn requeue() -> Self {
        Self::ack().with_verdict(Verdict::Requeue)
    }

    /// The message will never succeed.
    pub fn reject(error: impl Into<BoxError>) -> Self {
        Self::ack().with_verdict(Verdict::Reject).with_error(error)
    }

    /// The message cannot be read.
    pub fn park(error: impl Into<BoxError>) -> Self {
        Self::ack().with_verdict(Verdict::Park).with_error(error)
    }

    /// Reads a service's result as every layer and the consumer do.
    ///
    /// | Error | Verdict |
    /// |---|---|
    /// | marked [`fatal`] | `Reject` |
    /// | marked [`unreadable`] | `Park` |
    /// | tower's `Overloaded` or `Elapsed`, before the handler started | `Defer` |
    /// | a failed or closed `Buffer`; any other once shutdown has cancelled the handler | `Requeue` |
    /// | any other | `Retry` |
    pub fn from_result<T, E>(result: Result<T, E>, message: &Message) -> Self
    where
        T: Into<Outcome>,
        E: Into<BoxError>,
    {
        result.map_or_else(|error| classify::classify(error.into(), message), Into::into)
    }

    /// The verdict.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// The error behind the verdict.
    pub fn error(&self) -> Option<&(dyn Error + Send + Sync + 'static)> {
        self.detail.as_ref()?.error.as_deref()
    }

    /// The first error of type `E` among the error and its sources.
    pub fn find_error<E: Error + 'static>(&self) -> Option<&E> {
        classify::chain(self.error()?).find_map(|link| link.downcast_ref())
    }

    /// How long the consumer holds the delivery before it forwards it.
    pub fn delay(&self) -> Option<Duration> {
        self.detail.as_ref()?.delay
    }

    /// Where the message goes, if not where the verdict sends it.
    pub fn destination(&self) -> Option<&Destination> {
        self.detail.as_ref()?.destination.as_ref()
    }

    /// The headers to set (`Some`) or remove (`None`) on a forwarded copy, in order.
    pub fn header_edits(&self) -> impl Iterator<Item = (&str, Option<&HeaderValue>)> {
        let edits = self.detail.iter().flat_map(|detail| &detail.header_edits);
        edits.map(|(name, value)| (name.as_str(), value.as_ref()))
    }

    /// Whether the message failed and will not come back: rejected, or retried with no way home.
    pub fn is_dead_letter(&self) -> bool {
        match self.verdict {
            Verdict::Reject => true,
            Verdict::Retry => {
                !matches!(self.destination(), Some(Destination::Source | Destination::Rung(_)))
            }
            _ => false,
        }
    }

    /// The text that a dead-lettered or parked copy carries in `x-acemq-error`.
    pub fn reason(&self) -> String {
        if let Some(reason) = self.detail.as_ref().and_then(|detail| detail.reason.clone()) {
            return reason;
        }
        let error = self.error_text();
        match self.verdict {
            Verdict::Retry => format!("exhausted 1 attempt: {error}"),
            Verdict::Reject if self.is_fatal() => {
                format!("the handler reported an unprocessable message: {error}")
            }
            Verdict::Reject => format!("the handler rejected it: {error}"),
            Verdict::Park => format!("the handler parked it: {error}"),
            _ => error,
        }
    }

    /// Changes the verdict, and keeps the rest.
    pub fn with_verdict(mut self, verdict: Verdict) -> Self {
        self.verdict = verdict;
        self
    }

    /// Sets the error.
    pub fn with_error(mut self, error: impl Into<BoxError>) -> Self {
        self.detail_mut().error = Some(error.into().into());
        self
    }

    /// Sets the [`reason`](Self::reason). At most 4,096 bytes of it are stored.
    pub fn with_reason(mut self, reason: impl Into<String>) -> Self {
        self.detail_mut().reason = Some(reason.into());
        self
    }

    /// Sets the wait before the forward. On a retry it replaces the policy's wait.
    pub fn with_delay(mut self, delay: Duration) -> Self {
        self.detail_mut().delay = Some(delay);
        self
    }

    /// Sets where the message is forwarded. It is acked once the broker has confirmed the copy.
    pub fn with_destination(mut self, destination: Destination) -> Self {
        self.detail_mut().destination = Some(destination);
        self
    }

    /// Sets a header on the forwarded copy.
    pub fn with_header(mut self, name: impl Into<String>, value: impl Into<HeaderValue>) -> Self {
        self.detail_mut().header_edits.push((name.into(), Some(value.into())));
        self
    }

    /// Removes a header from the forwarded copy.
    pub fn without_header(mut self, name: impl Into<String>) -> Self {
        self.detail_mut().header_edits.push((name.into(), None));
        self
    }

    /// Sets the attempt that the forwarded copy records, for a layer that retries in place.
    pub fn with_attempt(self, attempt: u32) -> Self {
        self.with_header(names::ATTEMPT, i32::try_from(attempt).unwrap_or(i32::MAX))
    }

    pub(crate) fn into_fatal(mut self) -> Self {
        self.detail_mut().fatal = true;
        self.with_verdict(Verdict::Reject)
    }

    /// The rung does the waiting, so the consumer does none.
    pub(crate) fn on_rung(mut self, delay: Duration) -> Self {
        self.detail_mut().delay = None;
        self.with_destination(Destination::Rung(delay))
    }

    pub(crate) fn is_fatal(&self) -> bool {
        self.detail.as_ref().is_some_and(|detail| detail.fatal)
    }

    pub(crate) fn error_text(&self) -> String {
        self.error().map_or_else(|| NO_REASON.to_owned(), |error| classify::describe(error))
    }

    pub(crate) fn detail_mut(&mut self) -> &mut Detail {
        self.detail.get_or_insert_default()
    }
}

impl From<()> for Outcome {
    fn from((): ()) -> Self {
        Self::ack()
    }
}
