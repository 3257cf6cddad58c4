//! The response: what should become of a delivery.

pub(crate) mod classify;
mod follow_up;
mod mark;
pub(crate) mod withheld;

use std::{
    error::Error,
    sync::{Arc, LazyLock},
    time::Duration,
};

use http::Extensions;
use serde::{Deserialize, Serialize};
use tower::BoxError;

use self::follow_up::FollowUps;
pub use self::mark::{MarkedError, fatal, retry_after, unreadable};
use crate::{
    HeaderValue, Message,
    format::{NO_REASON, names},
};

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
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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

impl Destination {
    /// Whether a message that is sent there returns to the queue that it came from.
    pub fn leads_back(&self) -> bool {
        matches!(self, Self::Source | Self::Rung(_))
    }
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
struct Detail {
    error: Option<Arc<dyn Error + Send + Sync>>,
    /// Stands in for the error's own text, where that is [withheld](Message::withhold_error_text).
    harmless_text: Option<String>,
    reason: Option<String>,
    delay: Option<Duration>,
    destination: Option<Destination>,
    header_edits: Vec<(String, Option<HeaderValue>)>,
    least_wait: Option<Duration>,
    is_fatal: bool,
    is_final: bool,
    extensions: Extensions,
    follow_ups: FollowUps,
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

    /// Not now. Unless it is [set](Self::with_delay), the pause is 100 ms, and doubles each time in
    /// a row that the message is deferred, up to 2 s.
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
    /// | tower's `Overloaded` or `Elapsed`, before the work [started](Message::try_start) | `Defer` |
    /// | a failed or closed `Buffer`; any other once shutdown has cancelled the handler | `Requeue` |
    /// | any other | `Retry` |
    pub fn from_result<T, E>(result: Result<T, E>, message: &Message) -> Self
    where
        T: Into<Outcome>,
        E: Into<BoxError>,
    {
        match result {
            Ok(outcome) => outcome.into().screened(message),
            Err(error) => classify::classify(error.into(), message),
        }
    }

    /// Withholds the error's text, if `message` [asks for that](Message::withhold_error_text).
    pub(crate) fn screened(mut self, message: &Message) -> Self {
        if let Some(detail) = &mut self.detail
            && let (Some(error), None) = (&detail.error, &detail.harmless_text)
        {
            detail.harmless_text = message.harmless_text(&**error, detail.reason.as_deref());
        }
        self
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
    ///
    /// A wrapper hides the type of the error inside it, unless its `source()` gives that error. An
    /// `anyhow::Error` that a handler, a batch or a `from_fn` returns is unwrapped for you. These still
    /// hide one: `eyre`, thiserror's `#[error(transparent)]`, and an `anyhow::Error` that your code
    /// has boxed, with `?` or by passing it to [`fatal`] or [`Outcome::retry`]. Pass that through
    /// [`box_error`](crate::handler::box_error) first.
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

    /// Whether the message failed and will not come back: rejected, or retried with no way back.
    pub fn is_dead_letter(&self) -> bool {
        match self.verdict {
            Verdict::Reject => true,
            Verdict::Retry => !self.destination().is_some_and(Destination::leads_back),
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

    /// The error's text, followed by that of each source that adds something, unless it is
    /// [withheld](Message::withhold_error_text).
    pub fn error_text(&self) -> String {
        if let Some(text) = self.detail.as_ref().and_then(|detail| detail.harmless_text.clone()) {
            return text;
        }
        self.error().map_or_else(|| NO_REASON.to_owned(), |error| classify::describe(error))
    }

    /// Whether it was rejected for an error that no retry will cure, as one marked [`fatal`] is.
    pub fn is_fatal(&self) -> bool {
        self.verdict == Verdict::Reject && self.detail.as_ref().is_some_and(|it| it.is_fatal)
    }

    /// Whether the message failed, and no retry layer further out should give it another attempt:
    /// it was rejected or parked, or a retry layer has [given up](Self::into_final) on it.
    pub fn is_final(&self) -> bool {
        match self.verdict {
            Verdict::Reject | Verdict::Park => true,
            Verdict::Retry => {
                self.is_dead_letter() && self.detail.as_ref().is_some_and(|it| it.is_final)
            }
            _ => false,
        }
    }

    /// The time before which the message must not run again, counted from now.
    pub fn least_wait(&self) -> Option<Duration> {
        self.detail.as_ref()?.least_wait
    }

    /// The notes, one of each type, that layers further in have left for those further out.
    pub fn extensions(&self) -> &Extensions {
        static NONE: LazyLock<Extensions> = LazyLock::new(Extensions::new);
        self.detail.as_ref().map_or_else(|| &*NONE, |detail| &detail.extensions)
    }

    /// The [notes](Self::extensions), to change. They have no bearing on what the consumer does.
    pub fn extensions_mut(&mut self) -> &mut Extensions {
        &mut self.detail_mut().extensions
    }

    /// Changes the verdict, and keeps the rest. Only what depended on a success is dropped when an
    /// ack becomes anything else: its [publishes](Self::and_publish) and its [work before the ack](Self::before_ack).
    pub fn with_verdict(mut self, verdict: Verdict) -> Self {
        if self.verdict == Verdict::Ack
            && verdict != Verdict::Ack
            && let Some(detail) = &mut self.detail
        {
            detail.follow_ups = FollowUps::default();
        }
        self.verdict = verdict;
        self
    }

    /// Sets the error.
    pub fn with_error(mut self, error: impl Into<BoxError>) -> Self {
        let detail = self.detail_mut();
        detail.error = Some(error.into().into());
        // The message is still the same, so this error may quote its body too.
        if let Some(text) = &mut detail.harmless_text {
            withheld::WITHHELD.clone_into(text);
        }
        self
    }

    /// Sets the [`reason`](Self::reason). At most 4,096 bytes of it are stored.
    pub fn with_reason(mut self, reason: impl Into<String>) -> Self {
        self.detail_mut().reason = Some(reason.into());
        self
    }

    /// Sets the wait before the forward. On a retry it replaces the policy's wait.
    pub fn with_delay(mut self, delay: Duration) -> Self {
        let detail = self.detail_mut();
        detail.delay = Some(delay);
        detail.least_wait = None;
        self
    }

    /// Clears the [delay](Self::delay), and with it any [least wait](Self::least_wait).
    pub fn without_delay(mut self) -> Self {
        if let Some(detail) = &mut self.detail {
            detail.delay = None;
            detail.least_wait = None;
        }
        self
    }

    /// Keeps a message that goes to a rung, or back to its queue, from running again before `wait`
    /// has passed. If it arrives early, the consumer sends it round again at no cost in attempts.
    pub fn with_least_wait(mut self, wait: Duration) -> Self {
        self.detail_mut().least_wait = Some(wait);
        self
    }

    /// Sets where the message is forwarded. It is acked once the broker has confirmed the copy.
    pub fn with_destination(mut self, destination: Destination) -> Self {
        self.detail_mut().destination = Some(destination);
        self
    }

    /// Clears the [destination](Self::destination), so that the verdict decides again.
    pub fn without_destination(mut self) -> Self {
        if let Some(detail) = &mut self.detail {
            detail.destination = None;
        }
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

    /// Rejects the message as if its error were marked [`fatal`].
    pub fn into_fatal(mut self) -> Self {
        self.detail_mut().is_fatal = true;
        self.with_verdict(Verdict::Reject)
    }

    /// Gives up on a failed message, so that no retry layer further out tries it again.
    pub fn into_final(mut self) -> Self {
        self.detail_mut().is_final = true;
        self
    }

    fn detail_mut(&mut self) -> &mut Detail {
        self.detail.get_or_insert_default()
    }
}

impl From<()> for Outcome {
    fn from((): ()) -> Self {
        Self::ack()
    }
}
