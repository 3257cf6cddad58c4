//! A store or a hook that never answers is given up on, tried again, and named in health.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tower::Layer;
use tower_rabbitmq::{dedup::*, *};

use crate::support::*;

/// Its first call of this name never answers, or fails.
struct Faulty {
    store: MemoryStore,
    call: Mutex<Option<&'static str>>,
    is_silent: bool,
}

impl Faulty {
    async fn strike(&self, call: &str) -> Result<(), BoxError> {
        let is_struck = self.call.lock().unwrap().take_if(|it| *it == call).is_some();
        match (is_struck, self.is_silent) {
            (false, _) => Ok(()),
            (true, true) => std::future::pending().await,
            (true, false) => Err("password authentication failed for s3cr3t".into()),
        }
    }
}

impl DedupStore for Faulty {
    type Token = MemoryClaim;

    async fn claim(
        &self,
        key: &str,
        lease: Duration,
        message: &mut Message,
    ) -> Result<Claim<MemoryClaim>, BoxError> {
        self.strike("claim").await?;
        self.store.claim(key, lease, message).await
    }

    async fn commit(&self, token: MemoryClaim) -> Result<(), BoxError> {
        self.strike("commit").await?;
        self.store.commit(token).await
    }

    async fn release(&self, token: MemoryClaim) -> Result<(), BoxError> {
        self.strike("release").await?;
        self.store.release(token).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_deduplication_store_is_named_in_health_and_asked_again() {
    let faults = ["claim", "commit", "release"].map(|call| [(call, true), (call, false)]);
    for (call, is_silent) in faults.concat() {
        let (world, policy) = (World::memory(), RetryPolicy::fixed(5, secs(1)));
        let broker = world.with_queue(&policy).await;
        let store = Faulty { store: MemoryStore::new(), call: Some(call).into(), is_silent };
        let fails_at_first = handler(async |envelope: Envelope| match envelope.attempt() {
            1 => Outcome::retry("busy"),
            _ => Outcome::ack(),
        });
        let dedup = DedupLayer::new(store).lease(secs(10)).layer(fails_at_first);
        let consumer = consume(&broker, full_stack(policy, 1, dedup));
        world.send_numbers("q", 1).await;

        let health = Health::new(&broker);
        let detail = degraded_with(&health, &["deduplication store"]).await;
        assert!(!detail.contains("s3cr3t"), "{detail}");
        let memory = world.memory.as_ref().unwrap();
        tokio::time::timeout(secs(90), memory.settled()).await.expect(call);
        assert_eq!(memory.messages("q.dlq").len(), 0);
        let is_up = async || health.report().await.status() == HealthStatus::Up;
        within(secs(70), "health is up", is_up).await;
        consumer.stop().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_hangs_shows_in_health_and_its_message_runs_again() {
    let hanging = || std::future::pending();
    let before_the_ack = handler(move || async move { Outcome::ack().before_ack(hanging()) });
    let on_the_ack = handler(async |message: Message| {
        hooks::on_ack(Outcome::ack(), &message, |_| std::future::pending()).await
    });
    for hangs in [Scripted::new(before_the_ack), Scripted::new(on_the_ack)] {
        let (world, policy) = (World::memory(), RetryPolicy::fixed(2, secs(1)));
        let broker = world.with_queue(&policy).await;
        let consumer = consume(&broker, full_stack(policy, 1, hangs));
        world.send_numbers("q", 1).await;
        degraded_with(&Health::new(&broker), &["the work before an ack"]).await;
        world.wait_for_depth_within(secs(130), "q.dlq", 1).await;
        assert_eq!(world.take_one("q.dlq").await.envelope().attempt(), 2);
        consumer.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn work_before_an_ack_that_blocks_its_thread_holds_up_no_other_consumer() {
    let world = World::memory();
    let broker = world.with(Topology::new().queue("q").queue("other")).await;
    let (began, mut has_begun) = tokio::sync::mpsc::unbounded_channel();
    let (release, released) = std::sync::mpsc::channel();
    let released = Arc::new(Mutex::new(released));
    let blocks = handler(move || async move {
        Outcome::ack().before_ack(async move {
            began.send(())?;
            Ok(tokio::task::block_in_place(|| released.lock().unwrap().recv())?)
        })
    });
    let (service, mut calls) = scripted();
    let supervisor = Supervisor::new(&broker)
        .consumer(Consumer::new(&broker, "q"), blocks)
        .consumer(Consumer::new(&broker, "other"), service);
    let running = Running { broker, task: tokio::spawn(supervisor.run()) };
    world.send_numbers("q", 1).await;
    has_begun.recv().await.unwrap();

    world.send_numbers("other", 1).await;
    tokio::time::timeout(secs(60), calls.next()).await.expect("the other is held up").ack();
    release.send(()).unwrap();
    running.stop().await;
}

#[tokio::test(start_paused = true)]
async fn messages_in_a_backoff_are_counted() {
    let (world, policy) = (World::memory(), RetryPolicy::fixed(2, secs(20)));
    let queue = world.unique("q");
    let broker = world.with(Topology::new().queue(&*queue)).await;
    let consumer = Consumer::new(&broker, &queue);
    let handle = consumer.handle();
    let fails = handler(|| async { Outcome::retry("busy") });
    let consumer = start(&broker, consumer, full_stack(policy, 4, fails));
    world.send_numbers(&queue, 15).await;

    let settling = || metric("acemq_consume_unsettled", &[&queue, "settling"]);
    eventually("they are counted", async || settling() == 15.0).await;
    assert_eq!(serde_json::to_value(handle.status()).unwrap()["settling"], 15);
    consumer.stop().await;
    assert_eq!(metric("acemq_consume_unsettled", &[&queue]), 0.0);
}
