//! The response: what should become of a delivery.

mod classify;
mod effects;
mod fate;

use std::{
    error::Error,
    fmt,
    sync::{Arc, LazyLock},
    time::Duration,
};

use http::Extensions;
use tower::BoxError;

pub(crate) use self::effects::bounded;
pub use self::fate::Destination;
use self::{
    effects::Effects,
    fate::{Cause, Fate, Wait},
};
use crate::{
    HeaderValue, Message, Outgoing, Verdict,
    error::{NO_REASON, WITHHELD, boxed, chain, describe, public_text},
    message::Redactions,
};

/// A verdict, with its error and what the layers decided to do about it.
///
/// Layers only build outcomes. The consumer carries them out. An outcome keeps nothing that contradicts
/// its verdict: a dead letter has no delay, and no destination that leads back.
///
/// ```
/// # use std::time::Duration;
/// # use tower_rabbitmq_layers::{Outcome, Verdict};
/// let outcome = Outcome::defer().with_delay(Duration::from_secs(2)).with_header("throttled", true);
/// assert_eq!(outcome.verdict(), Verdict::Defer);
/// ```
#[derive(Clone)]
#[must_use]
pub struct Outcome {
    /// `None` is a plain ack, which so allocates nothing.
    detail: Option<Box<Detail>>,
}

#[derive(Clone)]
struct Detail {
    fate: Fate,
    effects: Effects,
    header_edits: Vec<(String, Option<HeaderValue>)>,
    extensions: Extensions,
    error: Option<Arc<dyn Error + Send + Sync>>,
    /// Stands in for the error's own text, where that is [withheld](Message::withhold_error_text).
    harmless_text: Option<String>,
    reason: Option<String>,
    preface: Option<String>,
    /// These apply whatever the verdict.
    own_redactions: Redactions,
    /// Those of the message, which are for dead letters.
    redactions: Redactions,
}

/// An [extension](Outcome::extensions) of the ack for a message that was not run, since it had
/// been handled already. An ack that brings back the first run's value does not have it, since that
/// value has yet to be addressed and sent.
#[derive(Clone, Copy, Debug)]
pub struct Duplicate;

/// Making one.
impl Outcome {
    /// The message is done.
    pub fn ack() -> Self {
        Self { detail: None }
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
    /// | marked [`fatal`](crate::fatal) | `Reject` |
    /// | marked [`unreadable`](crate::unreadable) | `Park` |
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

    /// Takes on the redactions of `message`, and withholds its error's text if the message says so.
    pub(crate) fn screened(mut self, message: &Message) -> Self {
        let is_ack = self.verdict() == Verdict::Ack;
        if let Some(detail) = &mut self.detail {
            if let (Some(error), None) = (&detail.error, &detail.harmless_text) {
                detail.harmless_text = message.harmless_text(&**error, detail.reason.as_deref());
            }
            if !is_ack {
                detail.redactions = message.redactions();
            }
        }
        self
    }

    fn detail_mut(&mut self) -> &mut Detail {
        self.detail.get_or_insert_with(|| {
            Box::new(Detail {
                fate: Fate::DONE,
                effects: Effects::default(),
                header_edits: Vec::new(),
                extensions: Extensions::new(),
                error: None,
                harmless_text: None,
                reason: None,
                preface: None,
                own_redactions: Redactions::default(),
                redactions: Redactions::default(),
            })
        })
    }
}

/// What becomes of the message.
impl Outcome {
    /// The verdict.
    pub fn verdict(&self) -> Verdict {
        self.fate().verdict()
    }

    /// Where the message goes, if not where the verdict sends it.
    pub fn destination(&self) -> Option<&Destination> {
        self.fate().destination()
    }

    /// How long the consumer holds the delivery before it forwards it.
    pub fn delay(&self) -> Option<Duration> {
        self.fate().wait().delay
    }

    /// Whether the message failed and will not come back: rejected, or retried with no way back.
    pub fn is_dead_letter(&self) -> bool {
        self.is_undecided() || (self.is_final() && self.verdict() != Verdict::Park)
    }

    /// Whether the message failed, and no layer has yet given it another attempt or given up on it.
    pub fn is_undecided(&self) -> bool {
        matches!(self.fate(), Fate::Failed { .. })
    }

    /// Whether the message failed, and no retry layer further out should give it another attempt:
    /// it was rejected or parked, or a layer has [given up](Self::into_final) on it.
    pub fn is_final(&self) -> bool {
        matches!(self.fate(), Fate::SetAside { .. })
    }

    /// What the handler had asked for, before the message was given up.
    pub(crate) fn wait_of_one_set_aside(&self) -> Option<Duration> {
        self.fate().wait_of_one_set_aside()
    }

    /// Changes the verdict. What was decided for the old one goes: its destination, and any wait but one
    /// that the handler asked for. To or from an ack, its [publishes](Self::and_publish) and its
    /// [work](Self::before_ack) go too.
    pub fn with_verdict(self, verdict: Verdict) -> Self {
        self.change_fate(|fate| fate.with_verdict(verdict))
    }

    /// Rejects the message as if its error were marked [`fatal`](crate::fatal).
    pub fn into_fatal(self) -> Self {
        self.change_fate(|fate| fate.set_aside(Cause::Fatal))
    }

    /// Gives up on a message whose verdict is `Retry`, so that it is dead-lettered.
    pub fn into_final(self) -> Self {
        match self.verdict() {
            Verdict::Retry => self.change_fate(|fate| fate.set_aside(Cause::GivenUp)),
            _ => self,
        }
    }

    /// Sets where the message is forwarded. It is acked once the broker has confirmed the copy. A
    /// [final](Self::is_final) failure takes no destination that [leads back](Destination::leads_back).
    pub fn with_destination(self, destination: Destination) -> Self {
        self.change_fate(|fate| fate.with_destination(Some(destination)))
    }

    /// Clears the [destination](Self::destination), so that the verdict decides again.
    pub fn without_destination(self) -> Self {
        self.change_fate(|fate| fate.with_destination(None))
    }

    /// Sets the wait before the forward. On a retry it replaces the policy's wait.
    pub fn with_delay(self, delay: Duration) -> Self {
        self.with_wait(Wait { delay: Some(delay), least: None })
    }

    /// Clears the [delay](Self::delay), and with it any [least wait](Self::with_least_wait).
    pub fn without_delay(self) -> Self {
        self.with_wait(Wait::NONE)
    }

    /// Keeps a message that goes to a rung, or back to its queue, from running again before `wait`
    /// has passed. If it arrives early, the consumer sends it round again at no cost in attempts.
    pub fn with_least_wait(self, wait: Duration) -> Self {
        let delay = self.delay();
        self.with_wait(Wait { delay, least: Some(wait) })
    }

    pub(crate) fn least_wait(&self) -> Option<Duration> {
        self.fate().wait().least
    }

    pub(crate) fn is_fatal(&self) -> bool {
        matches!(self.fate(), Fate::SetAside { cause: Cause::Fatal, .. })
    }

    fn fate(&self) -> &Fate {
        self.detail.as_ref().map_or(const { &Fate::DONE }, |detail| &detail.fate)
    }

    fn with_wait(mut self, wait: Wait) -> Self {
        self.detail_mut().fate.set_wait(wait);
        self
    }

    fn change_fate(mut self, change: impl FnOnce(Fate) -> Fate) -> Self {
        let (was, was_final) = (self.verdict(), self.is_final());
        let fate = change(self.fate().clone());
        // The message's redactions do not apply to a parked one, so a dead letter takes them along.
        if was_final && was != Verdict::Park && fate.verdict() == Verdict::Park {
            let detail = self.detail_mut();
            detail.own_redactions.add_further_out(&detail.redactions);
        }
        let detail = self.detail_mut();
        if (was == Verdict::Ack) != (fate.verdict() == Verdict::Ack) {
            detail.effects = Effects::default();
        }
        detail.fate = fate;
        self
    }
}

/// Why.
impl Outcome {
    /// The error behind the verdict.
    pub fn error(&self) -> Option<&(dyn Error + Send + Sync + 'static)> {
        self.detail.as_ref()?.error.as_deref()
    }

    /// The first error of type `E` among the error and its sources.
    ///
    /// A wrapper hides the type of the error inside it, unless its `source()` gives that error. An
    /// `anyhow::Error` that a handler, a batch or a `from_fn` returns is unwrapped for you. These still
    /// hide one: `eyre`, thiserror's `#[error(transparent)]`, and an `anyhow::Error` that your code
    /// has boxed, with `?` or by passing it to [`fatal`](crate::fatal) or [`Outcome::retry`]. Pass that through
    /// [`box_error`](crate::handler::box_error) first.
    pub fn find_error<E: Error + 'static>(&self) -> Option<&E> {
        chain(self.error()?).find_map(|link| link.downcast_ref())
    }

    /// The error's text, followed by that of each source that adds something, unless it is
    /// [withheld](Message::withhold_error_text).
    pub fn error_text(&self) -> String {
        if let Some(text) = self.detail.as_ref().and_then(|detail| detail.harmless_text.clone()) {
            return text;
        }
        self.error().map_or_else(|| NO_REASON.to_owned(), |error| describe(error))
    }

    /// The text that a dead-lettered or parked copy carries in `x-acemq-error`. That of a dead letter is
    /// [redacted](Message::add_redaction).
    pub fn reason(&self) -> String {
        match self.detail.as_deref() {
            Some(Detail { reason: Some(given), preface: None, .. }) => self.redacted(given.clone()),
            _ => self.redacted(self.opening() + &self.error_text()),
        }
    }

    /// The [reason](Self::reason) as it may be told to a request's caller, or shown in health.
    ///
    /// It has what was set [with_reason](Self::with_reason), a `&str` that was given as the
    /// error, and the library's own words. In place of any other error it names the id of `message`,
    /// under which the log has the whole reason.
    pub fn public_reason(&self, message: &Message) -> String {
        let Some(detail) = self.detail.as_deref() else { return self.reason() };
        let cause = match (&detail.reason, self.error()) {
            (Some(given), _) if detail.preface.is_none() => return self.redacted(given.clone()),
            (Some(given), _) => Some(given.clone()),
            (None, Some(error)) => public_text(error, detail.harmless_text.is_some()),
            (None, None) => Some(self.error_text()),
        };
        match cause {
            Some(cause) => self.redacted(self.opening() + &cause),
            None => {
                let id = message.envelope().id();
                format!(
                    "{}the cause is in the log, under the id {id:.200}",
                    self.redacted(self.opening())
                )
            }
        }
    }

    fn opening(&self) -> String {
        if let Some(preface) = self.detail.as_ref().and_then(|detail| detail.preface.as_ref()) {
            return format!("{preface}: ");
        }
        let opening = match self.verdict() {
            Verdict::Retry => "exhausted 1 attempt: ",
            Verdict::Reject if self.is_fatal() => "the handler reported an unprocessable message: ",
            Verdict::Reject => "the handler rejected it: ",
            Verdict::Park => "the handler parked it: ",
            _ => "",
        };
        opening.to_owned()
    }

    fn redacted(&self, text: String) -> String {
        let Some(detail) = &self.detail else { return text };
        let text = detail.own_redactions.apply(text);
        if self.verdict() == Verdict::Park { text } else { detail.redactions.apply(text) }
    }

    /// Sets the error.
    pub fn with_error(mut self, error: impl Into<BoxError>) -> Self {
        let detail = self.detail_mut();
        detail.error = Some(boxed(error).into());
        // The message is still the same, so this error may quote its body too.
        if let Some(text) = &mut detail.harmless_text {
            WITHHELD.clone_into(text);
        }
        self
    }

    /// Sets the [`reason`](Self::reason), which a request's caller is [told](Self::public_reason) too. At
    /// most 4,096 bytes of it are stored.
    pub fn with_reason(mut self, reason: impl Into<String>) -> Self {
        let detail = self.detail_mut();
        (detail.reason, detail.preface) = (Some(reason.into()), None);
        self
    }

    /// Makes the [`reason`](Self::reason) `preface`, a colon and the error's text. Unlike a reason that
    /// quotes the error, this does not make that text [public](Self::public_reason).
    pub fn with_preface(mut self, preface: impl Into<String>) -> Self {
        self.detail_mut().preface = Some(preface.into());
        self
    }

    /// Passes the [`reason`](Self::reason) through `redact`. If that panics, none of the text is kept.
    pub fn with_redaction(mut self, redact: Arc<dyn Fn(&str) -> String + Send + Sync>) -> Self {
        self.detail_mut().own_redactions.add_further_out(&Redactions::of(redact));
        self
    }
}

/// What is done before the ack.
impl Outcome {
    /// Publishes `message` before the delivery is acked, which happens only once the broker has
    /// confirmed it. Several go in order, and before any dead-lettered or parked copy.
    ///
    /// ```
    /// # use tower_rabbitmq_layers::{Json, Outcome, Outgoing};
    /// async fn place_order(Json(id): Json<u64>) -> Outcome {
    ///     Outcome::ack().and_publish(Outgoing::to_exchange("shop", "order.placed", Json(id)))
    /// }
    /// ```
    ///
    /// - Unless you set its [id](Outgoing::id), that is derived from the delivery's. If the delivery
    ///   came with an id, a second run after a crash makes a duplicate that deduplication recognises.
    /// - If it fails, it is sent again, and the handler is not run again. If it is still unroutable
    ///   after a minute, or is invalid or too large, an ack turns into a dead letter.
    /// - An outcome that retries, defers or requeues the message publishes nothing, since the
    ///   message will run again.
    pub fn and_publish(mut self, message: Outgoing) -> Self {
        self.publishes_mut().push(message);
        self
    }

    /// What [`and_publish`](Self::and_publish) has added.
    pub fn publishes(&self) -> &[Outgoing] {
        self.detail.as_ref().map_or(&[], |detail| &detail.effects.publishes)
    }

    /// The [publishes](Self::publishes), for a layer that changes or drops them.
    pub fn publishes_mut(&mut self) -> &mut Vec<Outgoing> {
        &mut self.detail_mut().effects.publishes
    }

    /// Has the consumer await `work` after an ack's publishes and copy are confirmed, and before it
    /// acks. If that fails or takes over a minute, the message is retried. If it never comes to that,
    /// `work` is dropped.
    pub fn before_ack(
        mut self,
        work: impl Future<Output = Result<(), BoxError>> + Send + 'static,
    ) -> Self {
        self.detail_mut().effects.add_work(work);
        self
    }

    /// Whether a layer further in, or the handler, has added [work before the ack](Self::before_ack).
    pub fn has_work_before_ack(&self) -> bool {
        self.detail.as_ref().is_some_and(|detail| detail.effects.has_work())
    }

    pub(crate) async fn work_before_ack(&self) -> Result<(), BoxError> {
        match &self.detail {
            Some(detail) if self.verdict() == Verdict::Ack => detail.effects.do_work().await,
            _ => Ok(()),
        }
    }

    pub(crate) fn with_derived_ids(mut self, message: &Message) -> Self {
        if !self.publishes().is_empty() {
            // A dead letter may be replayed and succeed, and what it publishes then is another message.
            let end = match self.verdict() {
                Verdict::Ack => "done".to_owned(),
                _ => format!("failed after {} replays", message.envelope().replay_count()),
            };
            self.detail_mut().effects.derive_ids(&end, message);
        }
        self
    }
}

/// Headers of the copy, and notes for other layers.
impl Outcome {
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

    /// The headers to set (`Some`) or remove (`None`) on a forwarded copy, in order.
    pub fn header_edits(&self) -> impl Iterator<Item = (&str, Option<&HeaderValue>)> {
        let edits = self.detail.iter().flat_map(|detail| &detail.header_edits);
        edits.map(|(name, value)| (name.as_str(), value.as_ref()))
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
}

impl From<()> for Outcome {
    fn from((): ()) -> Self {
        Self::ack()
    }
}

impl fmt::Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outcome")
            .field("fate", self.fate())
            .field("error", &self.error().map(|_| self.error_text()))
            .field("publishes", &self.publishes().len())
            .finish_non_exhaustive()
    }
}
