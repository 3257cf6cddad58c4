//! Answers requests: with the handler's value, or with the reason for a final failure.
//!
//! It usually stands outermost, and gives the same answers further in.
//!
//! ```
//! # use tower_rabbitmq_layers::{reply::ReplyLayer, *};
//! async fn double(Json(number): Json<u32>) -> Json<u64> {
//!     Json(u64::from(number) * 2)
//! }
//!
//! fn stack() -> impl Stack {
//!     tower::ServiceBuilder::new().layer(ReplyLayer::new()).service(handler(double))
//! }
//! ```

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use pin_project::pin_project;
use tower::{BoxError, Service};

pub use crate::caller::{BadAddress, address_of};
use crate::{
    Message, Outcome, Outgoing, Verdict,
    accessors::{layer_and_accessors, opaque_debug},
    caller::Caller,
    decide::{Decide, Deciding},
    format::names,
    hooks,
    placement::{self, Kind},
};

/// Sends a handler's value to the request's [reply address](address_of). The request is acked once
/// the broker has confirmed the reply.
///
/// - A request that is dead-lettered or parked is answered with its [public reason](Outcome::public_reason).
///   One that will run again is not answered yet.
/// - An ack with no value sends no reply. Return `Json(())` to say only that the work is done.
/// - A message with no reply address is handled, and its value is dropped. The first is warned of.
/// - One whose address cannot be a queue's name is parked unrun, with a [`BadAddress`].
#[derive(Clone, Debug, Default)]
pub struct ReplyLayer {
    has_warned_of_no_address: Arc<AtomicBool>,
}

impl ReplyLayer {
    /// Answers every request that has a reply address.
    pub fn new() -> Self {
        Self::default()
    }

    fn warn_of_no_address(&self, message: &Message) {
        if !self.has_warned_of_no_address.swap(true, Relaxed) {
            tracing::warn!(
                queue = message.source().queue(),
                "a message has no reply address, so its handler's value is dropped; to get a \
                 reply, send it with a Requester, or set `reply_to`"
            );
        }
    }
}

impl Decide for ReplyLayer {
    fn before(&self, message: &mut Message) -> Option<Outcome> {
        let is_nested = placement::has_passed(message, Kind::Reply);
        if let Err(refusal) = placement::enter(message, Kind::Reply) {
            return Some(refusal);
        }
        match Caller::of(message) {
            Ok(caller) => {
                // Of nested reply layers, the outermost answers failures.
                let caller = caller.filter(|_| !is_nested)?;
                // Only the consumer knows whether a failure is final, and what its reason comes to.
                hooks::on_set_aside(message, move |failure, request| {
                    let reply = caller.reply_to_failure(failure.public_reason(request), request);
                    failure.and_publish(reply)
                });
                None
            }
            Err(bad_address) => {
                let reason = bad_address.to_string();
                Some(Outcome::park(bad_address).with_reason(reason))
            }
        }
    }

    fn after(&self, mut outcome: Outcome, message: &Message) -> Outcome {
        let is_for_the_next_step = placement::has_passed(message, Kind::Hop);
        if is_for_the_next_step || outcome.publishes().iter().all(Outgoing::is_addressed) {
            return outcome;
        }
        let values: Vec<_> =
            outcome.publishes_mut().extract_if(.., |it| !it.is_addressed()).collect();
        if outcome.verdict() != Verdict::Ack {
            return outcome;
        }
        let Ok(Some(caller)) = Caller::of(message) else {
            self.warn_of_no_address(message);
            return outcome;
        };
        // Last, so that the caller hears of no success that another publish then undoes.
        let replies = values.into_iter().map(|value| caller.reply_with(with_cause(value, message)));
        outcome.publishes_mut().extend(replies);
        outcome
    }
}

/// A batch's values have no cause. The plan would give them one, with a correlation id of its choice.
fn with_cause(value: Outgoing, request: &Message) -> Outgoing {
    let has_cause = value.properties().headers.contains_key(names::CAUSATION);
    if has_cause { value } else { value.caused_by(request) }
}

/// The service of [`ReplyLayer`].
#[derive(Clone, Debug)]
pub struct Reply<S> {
    inner: S,
    layer: ReplyLayer,
}

layer_and_accessors!(ReplyLayer, Reply);

impl<S> Service<Message> for Reply<S>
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

/// The future of [`Reply`].
#[pin_project]
pub struct ResponseFuture<F>(#[pin] Deciding<F, ReplyLayer>);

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
