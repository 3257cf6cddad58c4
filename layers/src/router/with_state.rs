use super::Router;
use crate::{
    FromMessage, Message, Outcome,
    accessors::opaque_debug,
    dispatch::always_ready,
    handler::{Handler, HandlerService},
};

impl Router {
    /// Gives `state` to every handler that is added from here on. A route with layers of its own
    /// is a finished stack, so add that before this, with its own `with_state`.
    ///
    /// ```
    /// # use tower_rabbitmq_layers::{Json, Router, State, handler};
    /// async fn placed(State(region): State<&'static str>, Json(order): Json<u64>) {}
    /// async fn cancelled(State(region): State<&'static str>) {}
    ///
    /// let router = Router::new()
    ///     .with_state("north")
    ///     .by_type("order.placed", handler(placed))
    ///     .by_type("order.cancelled", handler(cancelled));
    /// ```
    pub fn with_state<S>(self, state: S) -> RouterWithState<S> {
        RouterWithState { router: self, state }
    }
}

/// A [`Router`] that gives its handlers their state. See [`Router::with_state`].
#[derive(Clone)]
#[must_use]
pub struct RouterWithState<S> {
    router: Router,
    state: S,
}

impl<S: Clone + Send + 'static> RouterWithState<S> {
    /// As [`Router::by_type`].
    pub fn by_type<F: Handler<Args>, Args: FromMessage<S> + 'static>(
        mut self,
        message_type: &str,
        handler: HandlerService<F, Args, S, ()>,
    ) -> Self {
        self.router = self.router.by_type(message_type, handler.with_state(self.state.clone()));
        self
    }

    /// As [`Router::by_routing_key`].
    pub fn by_routing_key<F: Handler<Args>, Args: FromMessage<S> + 'static>(
        mut self,
        pattern: &str,
        handler: HandlerService<F, Args, S, ()>,
    ) -> Self {
        self.router = self.router.by_routing_key(pattern, handler.with_state(self.state.clone()));
        self
    }

    /// As [`Router::by_fn`].
    pub fn by_fn<F: Handler<Args>, Args: FromMessage<S> + 'static>(
        mut self,
        matches: impl Fn(&Message) -> bool + Send + Sync + 'static,
        handler: HandlerService<F, Args, S, ()>,
    ) -> Self {
        self.router = self.router.by_fn(matches, handler.with_state(self.state.clone()));
        self
    }

    /// As [`Router::fallback`].
    pub fn fallback<F: Handler<Args>, Args: FromMessage<S> + 'static>(
        mut self,
        handler: HandlerService<F, Args, S, ()>,
    ) -> Self {
        self.router = self.router.fallback(handler.with_state(self.state.clone()));
        self
    }
}

impl<S> RouterWithState<S> {
    /// The plain router with all the routes so far, to add routes of other kinds.
    pub fn into_router(self) -> Router {
        self.router
    }

    fn respond(&self, message: Message) -> impl Future<Output = Outcome> + use<S> {
        self.router.respond(message)
    }
}

always_ready!([S: 'static] RouterWithState<S>);
opaque_debug!(RouterWithState<S>);
