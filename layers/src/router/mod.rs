//! One queue, several kinds of message.

use std::{sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tower::{BoxError, ServiceExt, util::BoxCloneService};

use crate::{
    Message, Outcome, Stack,
    dispatch::{always_ready, dispatch},
    format::topic_matches,
};

/// How long a message waits for its busy route before it goes to the back of the queue.
const PATIENCE: Duration = Duration::from_millis(100);

/// Sends each message to the first route that matches it, and parks one that none does.
///
/// A route is any stack, so it can have layers of its own. The router is always ready. A route
/// takes at most half the prefetch; past that its messages are deferred, so it stalls no other.
///
/// ```
/// # use tower::ServiceBuilder;
/// # use tower_rabbitmq_layers::*;
/// async fn placed(Json(order): Json<u64>) {}
/// async fn audit(envelope: Envelope) {}
///
/// let router = Router::new()
///     .by_type("order.placed", ServiceBuilder::new().concurrency_limit(4).service(handler(placed)))
///     .by_key("audit.#", handler(audit));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Router {
    routes: Vec<(Matcher, Route)>,
    fallback: Option<Route>,
    cap: Option<u16>,
}

#[derive(Clone, Debug)]
enum Matcher {
    Type(Arc<str>),
    Key(Arc<str>),
}

#[derive(Clone, Debug)]
struct Route {
    service: BoxCloneService<Message, Outcome, BoxError>,
    /// Sized by the first message, which is when the prefetch is known.
    slots: Arc<std::sync::OnceLock<Semaphore>>,
}

impl Route {
    fn new(stack: impl Stack + Clone) -> Self {
        let service = BoxCloneService::new(stack.map_response(Into::into).map_err(Into::into));
        Self { service, slots: Arc::default() }
    }
}

impl Router {
    /// A router with no routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a route for one [message type](crate::Envelope::message_type).
    pub fn by_type(mut self, message_type: &str, stack: impl Stack + Clone) -> Self {
        self.routes.push((Matcher::Type(message_type.into()), Route::new(stack)));
        self
    }

    /// Adds a route for [first routing keys](crate::Envelope::routing_key) that match a topic
    /// pattern, where `*` is one word and `#` is any number.
    pub fn by_key(mut self, pattern: &str, stack: impl Stack + Clone) -> Self {
        self.routes.push((Matcher::Key(pattern.into()), Route::new(stack)));
        self
    }

    /// Handles what no route matches, in place of parking it.
    pub fn fallback(mut self, stack: impl Stack + Clone) -> Self {
        self.fallback = Some(Route::new(stack));
        self
    }

    /// How many messages each route may have, waiting or running. Clones of the router share it.
    pub fn route_cap(mut self, cap: u16) -> Self {
        self.cap = Some(cap);
        self
    }

    fn respond(&self, message: Message) -> impl Future<Output = Outcome> + use<> {
        let envelope = message.envelope();
        let matching = self.routes.iter().find(|(matcher, _)| match matcher {
            Matcher::Type(wanted) => **wanted == *envelope.message_type(),
            Matcher::Key(pattern) => topic_matches(pattern, envelope.routing_key()),
        });
        let route = matching.map(|(_, route)| route).or(self.fallback.as_ref()).cloned();
        let cap = self.cap.unwrap_or(message.source().prefetch() / 2).max(1);

        async move {
            let Some(Route { service, slots }) = route else {
                let envelope = message.envelope();
                let reason = format!(
                    "no route for type {:?} or key {:?}",
                    envelope.message_type(),
                    envelope.routing_key()
                );
                return Outcome::park(reason.clone()).with_reason(reason);
            };
            let slots = slots.get_or_init(|| Semaphore::new(cap.into()));
            match tokio::time::timeout(PATIENCE, slots.acquire()).await {
                Ok(_slot) => dispatch(service, &message).await,
                Err(_) => Outcome::defer().with_delay(Duration::ZERO),
            }
        }
    }
}

always_ready!([] Router);
