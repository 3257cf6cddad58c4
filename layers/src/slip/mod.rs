//! Routing slips: a message carries the list of its steps, and each step sends its output to the next.
//!
//! A slip has one of two forms. A [`Pipeline`] has named steps on one exchange, and an
//! [`Itinerary`] may lead anywhere. [`SlipLayer`] follows both.
//!
//! ```
//! # use tower_rabbitmq_layers::{slip::{Pipeline, SlipLayer}, *};
//! let fulfil = Pipeline::new("fulfil", ["reserve", "charge", "ship"])?;
//! let first_message = fulfil.start(Json(7));
//!
//! fn reserve(fulfil: &Pipeline) -> impl Stack {
//!     tower::ServiceBuilder::new()
//!         .layer(SlipLayer::for_pipeline(fulfil))
//!         .service(handler(|Json(order): Json<u32>| async move { Json((order, "shelf 4")) }))
//! }
//! # Ok::<(), BoxError>(())
//! ```

mod error;
mod hop;
mod itinerary;
mod layer;
mod pipeline;
mod route;

pub use self::{
    error::{InvalidPipeline, NoOutput, UnreadableSlip},
    itinerary::{Itinerary, Stop},
    layer::{ResponseFuture, Slip, SlipLayer},
    pipeline::Pipeline,
};
use crate::{Message, Outcome, Outgoing};

/// The output of a step that passes on the body that it was given.
///
/// ```
/// # use tower_rabbitmq_layers::{slip, *};
/// async fn audit(message: Message) -> Outgoing {
///     println!("{} bytes", message.body().len());
///     slip::unchanged(&message)
/// }
/// ```
pub fn unchanged(message: &Message) -> Outgoing {
    let version = u16::try_from(message.envelope().version()).unwrap_or(u16::MAX);
    let mut output = Outgoing::unaddressed(message.body().clone()).version(version);
    output.properties_mut().content_type = message.properties().content_type.clone();
    output.properties_mut().content_encoding = message.properties().content_encoding.clone();
    output
}

/// Acks the message and ends its run, though there are steps left.
pub fn end_early() -> Outcome {
    let mut outcome = Outcome::ack();
    outcome.extensions_mut().insert(EndsEarly);
    outcome
}

#[derive(Clone, Copy)]
struct EndsEarly;
