use std::{
    pin::Pin,
    task::{Context, Poll},
};

use pin_project::pin_project;
use tower::{BoxError, Service};

use super::{
    EndsEarly, NoOutput, Pipeline, UnreadableSlip, hop::Hop, itinerary::Travels,
    route::PipelineSlip,
};
use crate::{
    Duplicate, HeaderValue, Message, Observation, Outcome, Outgoing, Verdict,
    accessors::{layer_and_accessors, opaque_debug},
    decide::{Decide, Deciding},
    format::names,
    placement::{self, Kind},
};

/// Sends a handler's value to the next step of the message's routing slip.
///
/// The message is acked once the broker has confirmed that hop. Put the layer inside the
/// dead-letter and retry layers. The value that ends a run is dropped,
/// unless a [`ReplyLayer`](crate::reply::ReplyLayer) has a caller for it.
///
/// A message whose slip cannot be followed is dead-lettered unrun, with an [`UnreadableSlip`]. So,
/// after its run, is one for which a step before the last gave [`NoOutput`].
#[derive(Clone, Debug, Default)]
pub struct SlipLayer {
    pipeline: Option<Pipeline>,
    allows_itineraries: bool,
}

impl SlipLayer {
    /// For a stop of [itineraries](super::Itinerary).
    pub fn new() -> Self {
        Self::default()
    }

    /// For any step of `pipeline`; the consumer's queue says which. A message that arrives with no
    /// slip starts a run at that step.
    pub fn for_pipeline(pipeline: &Pipeline) -> Self {
        Self { pipeline: Some(pipeline.clone()), allows_itineraries: false }
    }

    /// Whether a step of a pipeline follows an itinerary that leads out of that pipeline. By default it
    /// dead-letters such a message, since its sender could have the step publish anywhere.
    #[must_use]
    pub fn allow_itineraries(mut self, is_allowed: bool) -> Self {
        self.allows_itineraries = is_allowed;
        self
    }

    /// `None` if this is the last step.
    fn next_hop(&self, message: &Message) -> Result<Option<Hop>, String> {
        if let Some(json) = text_header(message, names::ROUTING_SLIP)? {
            let hop = Travels::read(json)?.into_hop();
            let leaves = hop
                .as_ref()
                .zip(self.pipeline.as_ref())
                .is_some_and(|(hop, own)| !hop.stays_in(own));
            if leaves && !self.allows_itineraries {
                return Err("its itinerary leads out of the pipeline, which takes `SlipLayer::allow_itineraries`".into());
            }
            return Ok(hop);
        }
        match (text_header(message, names::ROUTE)?, &self.pipeline) {
            (Some(list), Some(pipeline)) => {
                Ok(PipelineSlip::read(list, message, pipeline)?.into_hop(pipeline))
            }
            (None, Some(pipeline)) => {
                Ok(PipelineSlip::starting_with(message, pipeline)?.into_hop(pipeline))
            }
            (Some(_), None) => {
                Err("it names the steps of a pipeline, which takes `SlipLayer::for_pipeline`"
                    .into())
            }
            (None, None) => Err(format!("the message has no {} header", names::ROUTING_SLIP)),
        }
    }

    fn note_end(&self, message: &Message, is_early: bool) {
        let queue = message.source().queue();
        let pipeline = self.pipeline.as_ref();
        let step = pipeline.and_then(|it| it.step_of(queue)).map_or(queue, |(_, step)| step);
        let pipeline = pipeline.map(Pipeline::name);
        message.source().report(Observation::RunEnded { message, pipeline, step, is_early });
    }
}

/// An empty or null header counts as none.
fn text_header<'a>(message: &'a Message, name: &str) -> Result<Option<&'a str>, String> {
    let text = match message.properties().headers.get(name) {
        None | Some(HeaderValue::Void) => return Ok(None),
        Some(value) => value.as_str().ok_or_else(|| format!("{name} is not UTF-8 text"))?,
    };
    Ok(Some(text).filter(|text| !text.is_empty()))
}

/// Whether a reply layer further out has a caller for the value that ends the run.
fn is_awaited(message: &Message) -> bool {
    let properties = message.properties();
    placement::has_passed(message, Kind::Reply)
        && (properties.reply_to.is_some() || properties.headers.contains_key(names::REPLY_TO))
}

fn dead_letter(error: impl Into<BoxError>) -> Outcome {
    let outcome = Outcome::reject(error).into_fatal();
    let reason = outcome.error_text();
    outcome.with_reason(reason)
}

impl Decide for SlipLayer {
    fn before(&self, message: &mut Message) -> Option<Outcome> {
        match self.next_hop(message) {
            Ok(Some(_)) => placement::enter(message, Kind::Hop).err(),
            Ok(None) => None,
            Err(why) => Some(dead_letter(UnreadableSlip(why))),
        }
    }

    fn after(&self, mut outcome: Outcome, message: &Message) -> Outcome {
        // A duplicate's first run has made the hop.
        if outcome.verdict() != Verdict::Ack || outcome.extensions().get::<Duplicate>().is_some() {
            return outcome;
        }
        let hop = match self.next_hop(message) {
            Ok(hop) => hop,
            Err(why) => return dead_letter(UnreadableSlip(why)),
        };
        let ends_early = hop.is_some() && outcome.extensions().get::<EndsEarly>().is_some();
        let Some(hop) = hop.filter(|_| !ends_early) else {
            if !is_awaited(message) {
                outcome.publishes_mut().retain(Outgoing::is_addressed);
            }
            self.note_end(message, ends_early);
            return outcome;
        };
        if outcome.publishes().iter().all(Outgoing::is_addressed) {
            return dead_letter(NoOutput);
        }
        let address = |it: Outgoing| if it.is_addressed() { it } else { hop.address(it, message) };
        let publishes = std::mem::take(outcome.publishes_mut());
        *outcome.publishes_mut() = publishes.into_iter().map(address).collect();
        outcome
    }
}

/// The service of [`SlipLayer`].
#[derive(Clone, Debug)]
pub struct Slip<S> {
    inner: S,
    layer: SlipLayer,
}

layer_and_accessors!(SlipLayer, Slip);

impl<S> Service<Message> for Slip<S>
where
    S: Service<Message, Response: Into<Outcome>, Error: Into<BoxError>>,
{
    type Response = Outcome;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, message: Message) -> Self::Future {
        ResponseFuture(Deciding::call(&mut self.inner, &self.layer, message))
    }
}

/// The future of [`Slip`].
#[pin_project]
pub struct ResponseFuture<F>(#[pin] Deciding<F, SlipLayer>);

opaque_debug!(ResponseFuture<F>);

impl<F, T: Into<Outcome>, E: Into<BoxError>> Future for ResponseFuture<F>
where
    F: Future<Output = Result<T, E>>,
{
    type Output = Result<Outcome, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().0.poll(cx)
    }
}
