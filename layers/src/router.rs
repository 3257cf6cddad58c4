//! One queue, several kinds of message.

use std::{error::Error, fmt, sync::Arc};

use tower::{BoxError, ServiceExt, util::BoxCloneService};

use crate::{
    Contract, Message, Outcome, Stack,
    dispatch::always_ready,
    format::topic_matches,
    handler::{Typed, box_error},
    placement::Kind,
    turns::{DEFAULT_PATIENCE, Queues, run_in_turn},
};

/// Sends each message to the first route that matches it, and parks one that none does, as [`NoRoute`].
///
/// A route is any stack, so it can have layers of its own. The router is always ready. A route
/// takes at most half the prefetch, or half of a whole group's; past that its messages are deferred,
/// so it delays the others by 2 s at most.
///
/// ```
/// # use tower::ServiceBuilder;
/// # use tower_rabbitmq_layers::*;
/// async fn placed(Json(order): Json<u64>) {}
/// async fn audit(envelope: Envelope) {}
///
/// let router = Router::new()
///     .by_type("order.placed", ServiceBuilder::new().concurrency_limit(4).service(handler(placed)))
///     .by_routing_key("audit.#", handler(audit))
///     .by_fn(|message| message.header("audited").is_some(), handler(audit));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Router {
    routes: Vec<(Matcher, Route)>,
    fallback: Option<Route>,
    cap: Option<u16>,
}

#[derive(Clone)]
enum Matcher {
    Type(Arc<str>),
    Key(Arc<str>),
    Function(Arc<dyn Fn(&Message) -> bool + Send + Sync>),
}

impl Matcher {
    fn matches(&self, message: &Message) -> bool {
        match self {
            Self::Type(wanted) => **wanted == *message.envelope().message_type(),
            Self::Key(pattern) => topic_matches(pattern, message.envelope().routing_key()),
            Self::Function(matches) => matches(message),
        }
    }
}

impl fmt::Debug for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Type(wanted) => f.debug_tuple("Type").field(wanted).finish(),
            Self::Key(pattern) => f.debug_tuple("Key").field(pattern).finish(),
            Self::Function(_) => f.debug_tuple("Function").finish_non_exhaustive(),
        }
    }
}

#[derive(Clone)]
struct Route {
    service: BoxCloneService<Message, Outcome, BoxError>,
    /// By queue, since each has a prefetch of its own; or under `None` for a cap that all share.
    slots: Arc<Queues<Option<String>>>,
}

impl Route {
    fn new(stack: impl Stack + Clone) -> Self {
        let service = BoxCloneService::new(stack.map_response(Into::into).map_err(box_error));
        Self { service, slots: Queues::new() }
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route").finish_non_exhaustive()
    }
}

/// No route matched a message. [`Outcome::find_error`] finds it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NoRoute {
    /// The message's [type](crate::Envelope::message_type).
    pub message_type: String,
    /// Its [first routing key](crate::Envelope::routing_key).
    pub routing_key: String,
}

impl fmt::Display for NoRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "no route for type {:?} or key {:?}", self.message_type, self.routing_key)
    }
}

impl Error for NoRoute {}

fn unrouted(message: &Message) -> Outcome {
    let error = NoRoute {
        message_type: message.envelope().message_type().to_owned(),
        routing_key: message.envelope().routing_key().to_owned(),
    };
    let has_default_type = [&*error.routing_key, "message"].contains(&&*error.message_type);
    let reason = if has_default_type {
        format!("{error}; if its producer keeps the type elsewhere, read it with an EnvelopeLayer")
    } else {
        error.to_string()
    };
    Outcome::park(error).with_reason(reason)
}

impl Router {
    /// A router with no routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a route for the [`Contract`] that `handler` takes as its last argument.
    pub fn on<H: Typed + Stack + Clone>(self, handler: H) -> Self {
        self.by_type(H::Contract::TYPE, handler)
    }

    /// Adds a route for one [message type](crate::Envelope::message_type).
    pub fn by_type(mut self, message_type: &str, stack: impl Stack + Clone) -> Self {
        self.routes.push((Matcher::Type(message_type.into()), Route::new(stack)));
        self
    }

    /// Adds a route for [first routing keys](crate::Envelope::routing_key) that match a topic
    /// pattern, where `*` is one word and `#` is any number.
    pub fn by_routing_key(mut self, pattern: &str, stack: impl Stack + Clone) -> Self {
        self.routes.push((Matcher::Key(pattern.into()), Route::new(stack)));
        self
    }

    /// Adds a route for the messages of which `matches` is true.
    pub fn by_fn(
        mut self,
        matches: impl Fn(&Message) -> bool + Send + Sync + 'static,
        stack: impl Stack + Clone,
    ) -> Self {
        self.routes.push((Matcher::Function(Arc::new(matches)), Route::new(stack)));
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

    /// The message types that have a route of their own.
    pub fn types(&self) -> impl Iterator<Item = &str> {
        self.routes.iter().filter_map(|(matcher, _)| match matcher {
            Matcher::Type(name) => Some(&**name),
            _ => None,
        })
    }

    fn respond(&self, message: Message) -> impl Future<Output = Outcome> + use<> {
        let matching = self.routes.iter().find(|(matcher, _)| matcher.matches(&message));
        let route = matching.map(|(_, route)| route).or(self.fallback.as_ref()).cloned();
        let cap = self.cap;

        async move {
            let Some(Route { service, slots }) = route else { return unrouted(&message) };
            let source = message.source();
            let turn = match cap {
                Some(cap) => slots.join(None, cap.into()),
                None => slots.join(Some(source.queue().to_owned()), source.group_prefetch() / 2),
            };
            run_in_turn(Kind::Router, turn, DEFAULT_PATIENCE, service, message).await
        }
    }
}

always_ready!([] Router);
