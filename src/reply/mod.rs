//! Request and reply. A [`Requester`] asks, and a stack with a [`ReplyLayer`] answers.
//! The [reference](crate::reference::replies) has the details.
//!
//! ```
//! use tower_rabbitmq::{BoxError, Json, prelude::*, reply::{ReplyLayer, Requester}};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
//! let broker = Broker::connect("memory://", &Shutdown::new()).await?;
//! broker.declare(Topology::new().queue("lengths")).await?;
//! let stack = tower::ServiceBuilder::new()
//!     .layer(ReplyLayer::new())
//!     .service(handler(|word: String| async move { Json(word.len()) }));
//! tokio::spawn(Consumer::new(&broker, "lengths").run(stack));
//!
//! let requester = Requester::start(&broker).await?;
//! let Json(length): Json<usize> = requester.ask(Outgoing::to_queue("lengths", "tower")).await?;
//! assert_eq!(length, 5);
//! # Ok(()) }
//! ```

mod error;
mod inbox;
mod listener;
mod requester;

#[doc(inline)]
pub use tower_rabbitmq_layers::reply::*;

pub use self::{
    error::{RequestError, RequestErrorKind},
    requester::{Requester, decode},
};
