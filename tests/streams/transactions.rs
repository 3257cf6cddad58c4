//! The transaction layer, on a store whose commits fail on request. The PostgreSQL crate tests the real one.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, atomic::Ordering::SeqCst},
};

use tower::{ServiceBuilder, ServiceExt};
use tower_rabbitmq::{stream::*, *};

use crate::{checkpoints::Remote, *};

on_both!(
    only_an_ack_is_committed_and_only_once,
    a_commit_waits_for_the_confirms,
    an_outage_of_the_store_costs_no_attempt,
    a_reader_that_is_set_up_wrongly_says_so,
);

enum Fault {
    Refuse,
    LoseTheAnswer,
    GoAwayAfterwards,
}

#[derive(Clone, Default)]
struct Database {
    remote: Remote,
    faults: Arc<Mutex<VecDeque<Fault>>>,
    /// The offsets whose transactions were committed.
    committed: Arc<Mutex<Vec<u64>>>,
}

impl Database {
    async fn commit(self, lease: Lease, checkpoint: Checkpoint) -> Result<Saved, BoxError> {
        let fault = self.faults.lock().unwrap().pop_front();
        if let Some(Fault::Refuse) = fault {
            return Err("a deferred constraint".into());
        }
        let saved = self.remote.save(&lease, Some(checkpoint)).await?;
        self.committed.lock().unwrap().push(checkpoint.next_offset - 1);
        self.remote.is_away.store(matches!(fault, Some(Fault::GoAwayAfterwards)), SeqCst);
        fault.map_or(Ok(saved), |_| Err("the connection was reset".into()))
    }

    fn committed(&self) -> Vec<u64> {
        self.committed.lock().unwrap().clone()
    }

    fn read(&self, broker: &Broker, attempts: u32) -> (Running, Calls) {
        let (service, calls) = scripted();
        let inner = ServiceBuilder::new().layer(TransactionLayer::new()).service(service);
        let reader = from_first(broker).checkpoint("r", self.clone()).lease(secs(2));
        let stack = full_stack(RetryPolicy::fixed(attempts, ms(10)), 1, inner);
        (read(broker, reader.on_failure(OnFailure::SetAside), stack), calls)
    }
}

impl CheckpointStore for Database {
    async fn claim(&self, lease: &Lease) -> Result<Claim, BoxError> {
        self.remote.claim(lease).await
    }

    async fn save(&self, lease: &Lease, checkpoint: Option<Checkpoint>) -> Result<Saved, BoxError> {
        self.remote.save(lease, checkpoint).await
    }

    async fn release(&self, lease: &Lease) -> Result<(), BoxError> {
        self.remote.release(lease).await
    }

    fn begin(&self, lease: &Lease, checkpoint: Checkpoint, _: &mut Message) -> Option<Commit> {
        Some(Box::pin(self.clone().commit(lease.clone(), checkpoint)))
    }
}

async fn only_an_ack_is_committed_and_only_once(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 5).await;
    let database = Database::default();
    let faults = [Fault::Refuse, Fault::LoseTheAnswer, Fault::GoAwayAfterwards];
    database.faults.lock().unwrap().extend(faults);
    let (running, mut calls) = database.read(&broker, 3);

    expect(&mut calls, 0).await.fail("no");
    expect(&mut calls, 0).await.ack();
    assert_eq!(expect(&mut calls, 0).await.ack().envelope().attempt(), 3);
    expect(&mut calls, 1).await.ack();
    degraded_with(&Health::new(&broker), &["store is away"]).await;
    database.remote.is_away.store(false, SeqCst);
    expect(&mut calls, 2).await.answer(Outcome::reject("no"));
    let after_a_dead_letter = expect(&mut calls, 3).await;
    assert_eq!(database.remote.store.get("s", "r").unwrap().next_offset, 3);
    after_a_dead_letter.ack();
    expect(&mut calls, 4).await.ack();

    running.stop().await;
    assert_eq!(database.committed(), [0, 1, 3, 4]);
    assert_eq!(offset(&world.take_one("s.dlq").await), 2);
}

async fn a_commit_waits_for_the_confirms(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 2).await;
    let database = Database::default();
    let (running, mut calls) = database.read(&broker, 2);

    expect(&mut calls, 0)
        .await
        .answer(Outcome::ack().and_publish(Outgoing::to_queue("out", "event")));
    degraded_with(&Health::new(&broker), &["out"]).await;
    assert!(database.committed().is_empty());
    broker.declare(Topology::new().queue("out")).await.unwrap();
    let next = expect(&mut calls, 1).await;
    assert_eq!(database.committed(), [0]);
    next.ack();
    running.stop().await;
    world.take_one("out").await;
}

async fn an_outage_of_the_store_costs_no_attempt(world: &World) {
    let broker = with_stream(world).await;
    append(world, "a").await;
    let database = Database::default();
    let (running, mut calls) = database.read(&broker, 1);

    for answer in [Outcome::retry("no connection"), Outcome::ack()] {
        let call = expect(&mut calls, 0).await;
        database.remote.is_away.store(true, SeqCst);
        let message = call.answer(answer.clone());
        if answer.verdict() == Verdict::Ack {
            message.settlement().await;
        }
        degraded_with(&Health::new(&broker), &["store is away"]).await;
        database.remote.is_away.store(false, SeqCst);
    }
    assert_eq!(expect(&mut calls, 0).await.ack().envelope().attempt(), 1);
    running.stop().await;
    assert_eq!((database.committed(), world.depth("s.dlq").await), (vec![0], 0));
}

async fn a_reader_that_is_set_up_wrongly_says_so(world: &World) {
    with_stream(world).await;
    append(world, "a").await;
    let stack =
        || ServiceBuilder::new().layer(TransactionLayer::new()).service(handler(async || {}));
    let reader = async || from_first(&world.connect(Shutdown::new()).await);
    let database = Database::default();

    let too_wide = reader().await.checkpoint("r", database.clone()).window(2).run(stack()).await;
    let no_store = reader().await.run(stack()).await;
    for (result, words) in [(too_wide, "window of 1"), (no_store, "has transactions")] {
        let error = result.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    assert!(database.committed().is_empty());
    assert_eq!(database.remote.store.get("s", "r").unwrap().next_offset, 0);

    let replaces_the_outcome = stack().map_response(|_| Outcome::ack());
    let broker = world.connect(Shutdown::new()).await;
    let running =
        read(&broker, from_first(&broker).checkpoint("r", database.clone()), replaces_the_outcome);
    eventually("it is committed all the same", async || database.committed() == [0]).await;
    running.stop().await;
}
