//! Sagas. `any_store` holds both stores to the same tests, and the other files are about PostgreSQL.

mod any_store;
mod races;
mod shop;

use serde::{Deserialize, Serialize};
use tower_rabbitmq::{
    handler::HandlerOutput,
    saga::{Current, MemorySagas, Saga, SagaState, Step, store::SagaStore},
};
use tower_rabbitmq_postgres::PgSagas;

use crate::*;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
struct Count(u32);

impl SagaState for Count {
    const NAME: &str = "count";
}

macro_rules! keyed {
    ($($name:ident)*) => {$(
        #[derive(Deserialize, Serialize)]
        struct $name(String);

        impl Contract for $name {
            const TYPE: &str = stringify!($name);
        }
    )*};
}

keyed!(Begin Add Reply);

fn begin(key: &str) -> Outgoing {
    Outgoing::to_queue("q", Begin(key.into()))
}

fn add(key: &str) -> Outgoing {
    Outgoing::to_queue("q", Add(key.into()))
}

fn reply(key: &str) -> Outgoing {
    Outgoing::to_queue("q", Reply(key.into()))
}

fn out(body: &str) -> Outgoing {
    Outgoing::to_queue("out", body)
}

/// `Begin` starts it, `Add` and `Reply` go on, and only `Reply` has a handler after the end.
fn saga_of<S: SagaState, Store: SagaStore>(store: Store, service: &Scripted) -> Saga<S, Store> {
    Saga::new(store)
        .start(|it: &Begin| it.0.clone(), service.clone())
        .on(|it: &Add| it.0.clone(), service.clone())
        .on(|it: &Reply| it.0.clone(), service.clone())
        .after_end(|it: &Reply| it.0.clone(), service.clone())
        .on_timer("t", service.clone())
}

fn saga<Store: SagaStore>(store: &Store, service: &Scripted) -> Saga<Count, Store> {
    saga_of(store.clone(), service)
}

async fn replica<S: SagaState>(world: &World, saga: Saga<S, impl SagaStore>) -> Running {
    run(world, saga.worker("q").retry(RetryPolicy::fixed(2, ms(10)))).await
}

async fn run(world: &World, worker: Worker<impl Stack + Clone>) -> Running {
    let broker = world.with(Topology::new().queue("out")).await;
    let task = tokio::spawn(worker.run(&broker));
    broker.subscribed().await.unwrap();
    Running { broker, task }
}

trait SagaCall {
    /// Answers, and waits until the delivery has been settled.
    async fn step<S: SagaState>(self, step: Step<S>);
    fn count(&self) -> Option<u32>;
    fn is<M: Contract>(&self) -> bool;
    fn is_a_timer(&self) -> bool;
}

impl SagaCall for Call {
    async fn step<S: SagaState>(self, step: Step<S>) {
        self.answer(step.into_result().unwrap()).settlement().await;
    }

    fn count(&self) -> Option<u32> {
        Current::<Count>::from_message(self, &()).ok().map(|Current(Count(count))| count)
    }

    fn is<M: Contract>(&self) -> bool {
        self.envelope().message_type() == M::TYPE
    }

    fn is_a_timer(&self) -> bool {
        self.envelope().message_type() == "tower-rabbitmq.timer"
    }
}

/// Sends a message, and gives its call, which must be the next.
async fn call_of(world: &World, calls: &mut Calls, message: Outgoing) -> Call {
    let id = message.properties().message_id.clone();
    world.send([message]).await;
    let call = calls.next().await;
    assert_eq!(call.properties().message_id, id, "{:?}", call.message);
    call
}

async fn assert_none_set_aside(world: &World) {
    assert_eq!((world.depth("q.dlq").await, world.depth("q.parked").await), (0, 0));
}
