//! A scenario's layers and handler as a service.

use std::{io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tower::{ServiceBuilder, ServiceExt, util::BoxCloneService};
use tower_rabbitmq::{dedup::MemoryStore, *};

use crate::{
    SCRIPTED_PANIC,
    audit::{Record, Start},
    scenario::{Layer, Scenario, Step, Then},
};

type Boxed = BoxCloneService<Message, Outcome, BoxError>;

pub(crate) fn number(message: &Message) -> usize {
    message.envelope().id().parse().unwrap()
}

pub(crate) fn key(number: usize) -> usize {
    number % 3
}

#[derive(Clone)]
pub(crate) struct Script {
    pub(crate) scenario: Arc<Scenario>,
    pub(crate) record: Arc<Mutex<Record>>,
    pub(crate) store: MemoryStore,
}

impl Script {
    async fn play(self, message: Message) -> Result<Outcome, BoxError> {
        let (number, attempt) = (number(&message), message.envelope().attempt());
        let Step { takes, then } = {
            let mut record = self.record.lock();
            let runs = record.starts.iter().filter(|start| start.number == number).count();
            record.starts.push(Start {
                number,
                attempt,
                in_drain: message.source().shutdown().is_draining(),
            });
            record.tell(format!("start {number} at attempt {attempt}"));
            self.scenario.scripts[number]
                .get(runs)
                .copied()
                .unwrap_or(Step { takes: Duration::ZERO, then: Then::Ack })
        };
        if !takes.is_zero() {
            tokio::time::sleep(takes).await;
        }
        self.record.lock().tell(format!("end {number}: {then:?}"));
        match then {
            Then::Ack => {
                self.record.lock().successes.push(number);
                Ok(Outcome::ack())
            }
            Then::Fail => Err("failed")?,
            Then::Outage => Err(io::Error::other("away"))?,
            Then::Fatal => Err(fatal("never"))?,
            Then::Park => Ok(Outcome::park("unreadable")),
            Then::Panic => std::panic::panic_any(SCRIPTED_PANIC),
            Then::Defer => Ok(Outcome::defer()),
            Then::Requeue => Ok(Outcome::requeue()),
            Then::RetryAfter => Err(retry_after("busy", takes))?,
        }
    }

    pub(crate) fn stack(&self) -> Boxed {
        let script = self.clone();
        let innermost = match self.scenario.batch_size {
            None => handler(move |message| script.play(message)).boxed_clone(),
            Some(size) => {
                let play_all = move |all: Vec<Message>| {
                    futures_util::future::join_all(
                        all.into_iter().map(|it| script.clone().play(it)),
                    )
                };
                batch(play_all).max_size(size).boxed_clone()
            }
        };
        self.scenario.layers.iter().rev().fold(innermost, |inner, &layer| self.wrap(layer, inner))
    }

    fn wrap(&self, layer: Layer, inner: Boxed) -> Boxed {
        let (builder, key_of) = (ServiceBuilder::new(), |message: &Message| key(number(message)));
        let is_outage = |outcome: &Outcome| outcome.find_error::<io::Error>().is_some();
        match layer {
            Layer::DeadLetter => builder.layer(DeadLetterLayer::new()).service(inner).boxed_clone(),
            Layer::Park => builder.layer(ParkLayer::new()).service(inner).boxed_clone(),
            Layer::Retry => builder
                .layer(RetryRungLayer::new(self.scenario.policy.clone()))
                .service(inner)
                .boxed_clone(),
            Layer::DrainGuard => builder.layer(DrainGuardLayer::new()).service(inner).boxed_clone(),
            Layer::InterruptingDrainGuard => {
                builder.layer(DrainGuardLayer::new().interrupt(true)).service(inner).boxed_clone()
            }
            Layer::Limit(most) => builder.concurrency_limit(most).service(inner).boxed_clone(),
            Layer::Timeout(limit) => builder.timeout(limit).service(inner).boxed_clone(),
            Layer::Buffer(room) => builder.buffer(room).service(inner).boxed_clone(),
            Layer::LoadShed => builder.load_shed().service(inner).boxed_clone(),
            Layer::RateLimit => {
                builder.buffer(1).rate_limit(3, Duration::from_secs(7)).service(inner).boxed_clone()
            }
            Layer::Router => {
                Router::new().by_type("1", inner.clone()).fallback(inner).boxed_clone()
            }
            Layer::Order => {
                builder.layer(OrderByKeyLayer::new(key_of)).service(inner).boxed_clone()
            }
            Layer::Breaker => builder
                .layer(CircuitBreakerLayer::new(is_outage).threshold(1))
                .service(inner)
                .boxed_clone(),
            Layer::LimitByKey(most) => builder
                .layer(ConcurrencyLimitByKeyLayer::new(most, key_of))
                .service(inner)
                .boxed_clone(),
            Layer::RateByKey => builder
                .layer(RateLimitByKeyLayer::new(2, Duration::from_secs(1), key_of))
                .service(inner)
                .boxed_clone(),
            Layer::Dedup => {
                builder.layer(DedupLayer::new(self.store.clone())).service(inner).boxed_clone()
            }
        }
    }
}
