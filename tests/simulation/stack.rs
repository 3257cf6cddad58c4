//! A list of layers as a service, and as what the manual promises of such a stack.

use std::{io, sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tower::{
    ServiceBuilder, ServiceExt, limit::GlobalConcurrencyLimitLayer, util::BoxCloneService,
};
use tower_rabbitmq::{
    simulation::custom::{Promises, Timeout},
    *,
};

use crate::{
    actor::Actor,
    scenario::{Layer, duration},
    store::Store,
};

type Boxed = BoxCloneService<Message, Outcome, BoxError>;

/// The key of the keyed layers.
fn key_of(message: &Message) -> String {
    message.envelope().message_type().to_owned()
}

/// Makes one queue's stack, anew for each process.
pub(crate) struct Blueprint {
    /// Outermost first.
    pub(crate) layers: Vec<Layer>,
    pub(crate) batch_size: Option<usize>,
    pub(crate) actor: Actor,
    /// It outlives the processes, as a database would.
    pub(crate) store: Store,
}

impl Blueprint {
    pub(crate) fn promises(&self) -> Promises {
        // A failure belongs to the nearest retry layer outside the place where it arises. With none there,
        // it belongs to the innermost that the message has passed.
        let nearest = |outer: &[Layer]| {
            outer.iter().rev().find_map(|layer| match layer {
                Layer::Retry(policy) => Some(policy.max_attempts),
                _ => None,
            })
        };
        let timeout = self.layers.iter().enumerate().find_map(|(index, layer)| {
            let &Layer::Timeout(after) = layer else { return None };
            let having_passed = |count: usize| {
                nearest(&self.layers[..index]).or(nearest(&self.layers[..count])).unwrap_or(1)
            };
            Some(Timeout {
                after: duration(after),
                max_attempts: having_passed(self.layers.len()),
                max_attempts_on_the_way: (index..=self.layers.len()).map(having_passed).collect(),
            })
        });
        let mut promises = Promises::default();
        promises.max_attempts = nearest(&self.layers).unwrap_or(1);
        promises.timeout = timeout;
        promises.order_by = self.layers.contains(&Layer::Order).then_some(key_of);
        promises.batches = self.batch_size.is_some();
        promises.deduplicates = self.layers.contains(&Layer::Dedup);
        promises.outages_are_free = self.layers.contains(&Layer::Breaker);
        promises.interrupts = self.layers.contains(&Layer::InterruptingDrainGuard);
        promises
    }

    pub(crate) fn build(&self, shared_limit: &Arc<Semaphore>) -> Boxed {
        let actor = self.actor.clone();
        let innermost = match self.batch_size {
            None => handler(move |message| actor.handle(message)).boxed_clone(),
            Some(size) => {
                batch(move |all| actor.clone().handle_batch(all)).max_size(size).boxed_clone()
            }
        };
        self.layers
            .iter()
            .rev()
            .fold(innermost, |inner, &layer| self.wrap(layer, inner, shared_limit))
    }

    fn wrap(&self, layer: Layer, inner: Boxed, shared_limit: &Arc<Semaphore>) -> Boxed {
        let builder = ServiceBuilder::new();
        match layer {
            Layer::DeadLetter => apply(DeadLetterLayer::new(), inner),
            Layer::Park => apply(ParkLayer::new(), inner),
            Layer::Retry(policy) => apply(RetryRungLayer::new(policy.build()), inner),
            Layer::DrainGuard => apply(DrainGuardLayer::new(), inner),
            Layer::InterruptingDrainGuard => apply(DrainGuardLayer::new().interrupt(true), inner),
            Layer::Limit(most) => apply(builder.concurrency_limit(most), inner),
            Layer::SharedLimit(_) => {
                apply(GlobalConcurrencyLimitLayer::with_semaphore(shared_limit.clone()), inner)
            }
            Layer::Timeout(limit) => apply(builder.timeout(duration(limit)), inner),
            Layer::Buffer(room) => apply(builder.buffer(room), inner),
            Layer::LoadShed => apply(builder.load_shed(), inner),
            Layer::RateLimit => {
                apply(builder.buffer(1).rate_limit(3, Duration::from_secs(7)), inner)
            }
            Layer::Router => {
                Router::new().by_type("1", inner.clone()).fallback(inner).boxed_clone()
            }
            Layer::Order => apply(OrderByKeyLayer::new(key_of), inner),
            Layer::Breaker => {
                let is_outage = |outcome: &Outcome| outcome.find_error::<io::Error>().is_some();
                apply(CircuitBreakerLayer::new(is_outage).threshold(1), inner)
            }
            Layer::LimitByKey(most) => apply(ConcurrencyLimitByKeyLayer::new(most, key_of), inner),
            Layer::RateByKey => {
                apply(RateLimitByKeyLayer::new(2, Duration::from_secs(1), key_of), inner)
            }
            Layer::Dedup => apply(DedupLayer::new(self.store.clone()), inner),
            Layer::FromFn => {
                let actor = self.actor.clone();
                apply(from_fn(move |message, next| actor.clone().pass_on(message, next)), inner)
            }
        }
    }
}

fn apply<L>(layer: L, inner: Boxed) -> Boxed
where
    L: tower::Layer<Boxed, Service: Stack<Response = Outcome, Error = BoxError> + Clone>,
{
    BoxCloneService::new(layer.layer(inner))
}
