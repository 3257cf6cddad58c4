//! A consumer keeps every message with no help from its stack, whoever declared the queue.

use std::{collections::BTreeSet, future::pending, sync::Arc};

use tokio::sync::{Semaphore, mpsc};
use tower::limit::ConcurrencyLimit;
use tower_rabbitmq::{
    memory::{Access, BrokerEvent, Version},
    *,
};

use crate::support::*;

on_both!(
    a_bare_consumer_parks_what_crashes_it_on_a_quorum_queue,
    a_bare_consumer_parks_what_crashes_it_on_a_classic_queue,
    a_crash_costs_no_neighbour_under_a_delivery_limit_of_three,
    a_crash_costs_no_neighbour_under_a_delivery_limit_of_one,
    a_crash_costs_no_neighbour_where_the_limit_cannot_be_read,
    an_ordered_consumer_stays_under_a_low_delivery_limit,
    a_quorum_queue_of_ours_has_a_dead_letter_route,
    a_queue_that_drops_at_the_first_return_is_refused,
    a_login_that_may_not_publish_does_not_start,
    a_missing_dead_letter_queue_is_refused_at_the_start,
    a_pause_keeps_an_auto_delete_queue_that_another_declared,
    a_stream_is_refused_unless_an_offset_is_named,
    what_fails_on_a_temporary_queue_is_kept_for_all_replicas,
    a_full_queue_refuses_unless_an_overflow_is_named,
    an_overflow_that_a_quorum_queue_lacks_still_refuses,
    a_dead_letter_that_is_counted_by_a_copy_keeps_its_reason,
);

const HEALTHY: usize = 20;
const MOST_CRASHES: usize = 25;

fn limited(limit: i32) -> Queue {
    Queue::quorum("q").argument("x-delivery-limit", limit)
}

/// Starts a consumer again each time that a message crashes it, until that message is parked and
/// those on both sides of it have run.
async fn outlive_a_crasher<S: Stack>(world: &World, stack: impl Fn(Scripted) -> S) {
    world.send_numbers("q", HEALTHY / 2).await;
    world.send([Outgoing::to_queue("q", "crash")]).await;
    world.send((HEALTHY / 2..HEALTHY).map(|number| Outgoing::to_queue("q", Json(number)))).await;
    let mut done = BTreeSet::new();
    for _ in 0..=MOST_CRASHES {
        let (service, mut calls) = scripted();
        let consumer = consume(&world.connect(Shutdown::new()).await, stack(service));
        let mut is_parked = false;
        let has_crashed = loop {
            tokio::select! {
                biased;
                call = calls.next() => match text(&call).parse::<usize>() {
                    Ok(number) if call.redelivered() || !done.is_empty() => {
                        done.insert(number);
                        call.ack();
                    }
                    // At first they are all still running when the crash comes.
                    Ok(_) => {}
                    Err(_) => break true,
                },
                () = world.wait_for_depth("q.parked", 1), if !is_parked => is_parked = true,
            }
            if is_parked && done.len() == HEALTHY {
                break false;
            }
        };
        if !has_crashed {
            consumer.stop().await;
            let parked = world.take_one("q.parked").await;
            assert!(
                text(&parked) == "crash" && parked.envelope().error().unwrap().contains("crashing")
            );
            // A crash between a copy and its ack leaves a duplicate.
            let left = world.take("q", world.resting_depth("q").await).await;
            assert!(left.iter().all(|it| text(it).parse().is_ok_and(|it| done.contains(&it))));
            return assert_eq!(world.depth("q.dlq").await, 0);
        }
        consumer.task.abort();
        assert!(world.resting_depth("q").await > 0, "the queue has dropped what was left");
    }
    panic!("it still crashes, and {} others have run", done.len());
}

async fn a_bare_consumer_parks_what_crashes_it_on_a_quorum_queue(world: &World) {
    world.with_foreign(Queue::quorum("q")).await;
    outlive_a_crasher(world, |service| service).await;
}

async fn a_bare_consumer_parks_what_crashes_it_on_a_classic_queue(world: &World) {
    world.with_foreign(Queue::classic("q")).await;
    outlive_a_crasher(world, |service| service).await;
}

async fn a_crash_costs_no_neighbour_under_a_delivery_limit_of_three(world: &World) {
    world.with_foreign(limited(3)).await;
    outlive_a_crasher(world, |service| full_stack(once(), 100, service)).await;
}

async fn a_crash_costs_no_neighbour_under_a_delivery_limit_of_one(world: &World) {
    world.with_foreign(limited(1)).await;
    outlive_a_crasher(world, |service| service).await;
}

async fn a_crash_costs_no_neighbour_where_the_limit_cannot_be_read(world: &World) {
    world.with_foreign(limited(1)).await;
    world.refuse_access(Access::Configure, "q").await;
    outlive_a_crasher(world, |service| service).await;
}

async fn an_ordered_consumer_stays_under_a_low_delivery_limit(world: &World) {
    world.with_foreign(limited(1)).await;
    world.send_numbers("q", 1).await;
    for _ in 0..4 {
        let (service, mut calls) = scripted();
        let stack =
            tower::ServiceBuilder::new().layer(OrderByKeyLayer::new(|_| ())).service(service);
        let consumer = consume(&world.connect(Shutdown::new()).await, stack);
        calls.next().await.answer(Outcome::defer().with_delay(secs(600)));
        consumer.stop().await;
        assert_eq!(world.resting_depth("q").await, 1);
    }
}

async fn a_quorum_queue_of_ours_has_a_dead_letter_route(world: &World) {
    let broker = world.with(Topology::new().queue("q")).await;
    world.send_numbers("q", 1).await;
    // Only the broker's own dead-lettering can bring a rejected message there.
    let consumer = Consumer::new(&broker, "q").reject_failures(true);
    let consumer = start(&broker, consumer, handler(|| async { Outcome::reject("no") }));
    world.wait_for_depth("q.dlq", 1).await;
    consumer.stop().await;

    for plan in [Topology::new().queue("q"), Topology::new().replicated_work_queue("q", &once())] {
        let plan = plan.to_string();
        let source = plan.lines().find(|line| line.starts_with(r#"quorum queue "q" "#)).unwrap();
        assert!(source.contains("at-least-once") && source.contains("reject-publish"), "{plan}");
    }
}

async fn refusal_of(consumer: Consumer, broker: &Broker) -> String {
    let running =
        consumer.shutdown_on_failure(false).run(handler(|| async { Outcome::reject("no") }));
    tokio::select! {
        biased;
        ended = running => ended.unwrap_err().to_string(),
        Ok(()) = broker.subscribed() => panic!("it has started"),
    }
}

async fn a_queue_that_drops_at_the_first_return_is_refused(world: &World) {
    let broker = world.with_foreign(limited(0)).await;
    world.send_numbers("q", 1).await;
    let refusal = refusal_of(Consumer::new(&broker, "q"), &broker).await;
    assert!(refusal.contains("delivery limit"), "{refusal}");
    assert_eq!(world.depth("q").await, 1);
}

async fn a_login_that_may_not_publish_does_not_start(world: &World) {
    world.with_foreign(limited(1)).await;
    world.send_numbers("q", 1).await;
    world.refuse_access(Access::Write, "amq.default").await;
    for _ in 0..3 {
        let broker = world.connect(Shutdown::new()).await;
        let refusal = refusal_of(Consumer::new(&broker, "q"), &broker).await;
        assert!(refusal.contains("write permission"), "{refusal}");
    }
    assert_eq!(world.depth("q").await, 1);
}

async fn a_missing_dead_letter_queue_is_refused_at_the_start(world: &World) {
    let broker = world.with_queue(&once()).await;
    let names = topology::SideNames::new().dead_letter_queue("q.dql");
    let consumer = Consumer::new(&broker, "q").declare(false).side_names(names);
    let refusal = refusal_of(consumer, &broker).await;
    assert!(refusal.contains("\"q.dql\" is missing"), "{refusal}");
}

async fn a_pause_keeps_an_auto_delete_queue_that_another_declared(world: &World) {
    for may_look in [true, false] {
        let broker = world.with_foreign(Queue::classic("q").auto_delete()).await;
        if !may_look {
            world.refuse_access(Access::Configure, "q").await;
        }
        world.send_numbers("q", 200).await;
        let permits = Arc::new(Semaphore::new(0));
        let (service, mut calls) = scripted();
        let consumer = Consumer::new(&broker, "q").pause_when_unready(ms(10));
        let consumer =
            start(&broker, consumer, ConcurrencyLimit::with_semaphore(service, permits.clone()));
        degraded_with(&Health::new(&broker), &["paused"]).await;
        assert_eq!(world.status("q").await.map(|it| it.consumers), Some(1));

        permits.add_permits(1);
        for _ in 0..200 {
            calls.next().await.ack();
        }
        consumer.stop().await;
        eventually("the queue goes", async || world.status("q").await.is_none()).await;
    }
}

async fn a_stream_is_refused_unless_an_offset_is_named(world: &World) {
    let broker = world.with_foreign(Queue::stream("q")).await;
    world.send_numbers("q", 3).await;
    let refusal = refusal_of(Consumer::new(&broker, "q"), &broker).await;
    assert!(refusal.contains("Reader"), "{refusal}");

    world.refuse_access(Access::Configure, "q").await;
    let broker = world.connect(Shutdown::new()).await;
    let refusal = refusal_of(Consumer::new(&broker, "q"), &broker).await;
    assert!(refusal.contains("Reader"), "{refusal}");

    let (service, mut calls) = scripted();
    let consumer = Consumer::new(&broker, "q").argument("x-stream-offset", "first");
    let consumer = start(&broker, consumer, service);
    calls.take(3).await.into_iter().for_each(|call| drop(call.ack()));
    consumer.stop().await;
}

async fn what_fails_on_a_temporary_queue_is_kept_for_all_replicas(world: &World) {
    for outcome in [Outcome::retry("no"), Outcome::retry("no"), Outcome::park("what")] {
        let queue = Queue::temporary("cache");
        let name = queue.name().to_owned();
        let broker = world.with(Topology::new().queue(queue)).await;
        world.send_numbers(&name, 1).await;
        let (service, mut calls) = scripted();
        let consumer = start(&broker, Consumer::new(&broker, name), service);
        calls.next().await.answer(outcome).settlement().await;
        consumer.stop().await;
    }
    assert_eq!((world.depth("cache.dlq").await, world.depth("cache.parked").await), (2, 1));
}

async fn a_full_queue_refuses_unless_an_overflow_is_named(world: &World) {
    let full = |queue: Queue| queue.argument("x-max-length", 5);
    let topology = Topology::new()
        .queue(full(Queue::quorum("quorum")))
        .queue(full(Queue::classic("classic")))
        .queue(Queue::classic("bytes").max_bytes(5))
        .work_queue(full(Queue::quorum("shared")), &once())
        .queue(full(Queue::quorum("latest")).argument("x-overflow", "drop-head"));
    let publisher = world.with(topology).await.publisher();
    for queue in ["quorum", "classic", "bytes", "shared", "latest"] {
        let mut confirmed = 0;
        for _ in 0..20 {
            match publisher.send(Outgoing::to_queue(queue, "1")).await {
                Ok(()) => confirmed += 1,
                Err(refusal) => assert_eq!(refusal.kind(), PublishErrorKind::Nacked),
            }
        }
        // A quorum queue may take one too many before it refuses.
        let kept = world.depth(queue).await;
        assert!((5..=6).contains(&kept), "{queue} has {kept}");
        assert_eq!(confirmed, if queue == "latest" { 20 } else { kept }, "{queue}");
    }
}

/// RabbitMQ accepts this one for a quorum queue, and then drops the oldest message.
async fn an_overflow_that_a_quorum_queue_lacks_still_refuses(world: &World) {
    let full = |name: String| {
        Queue::quorum(name).argument("x-max-length", 5).argument("x-overflow", "reject-publish-dlx")
    };
    let ways: [fn(Queue) -> Topology; 4] = [
        |queue| Topology::new().queue(queue),
        |queue| Topology::new().queue(queue.argument("x-message-ttl", 600_000)),
        |queue| Topology::new().work_queue(queue, &once()),
        |queue| Topology::new().replicated_work_queue(queue, &once()),
    ];
    let confirmed_by = async |broker: Broker, queue: &str| {
        let mut confirmed = 0;
        for _ in 0..20 {
            let sent = broker.publisher().send(Outgoing::to_queue(queue, "1")).await;
            confirmed += usize::from(sent.is_ok());
        }
        confirmed
    };
    for (number, declare) in ways.into_iter().enumerate() {
        let queue = format!("new{number}");
        let confirmed = confirmed_by(world.with(declare(full(queue.clone()))).await, &queue).await;
        assert_eq!(confirmed, world.depth(&queue).await, "{queue}");
    }

    world.with_foreign(full("old".to_owned())).await;
    let broker = world.with(Topology::new().queue(full("old".to_owned()))).await;
    assert_eq!((confirmed_by(broker, "old").await, world.depth("old").await), (20, 5));
}

async fn a_dead_letter_that_is_counted_by_a_copy_keeps_its_reason(world: &World) {
    let broker = world.with_foreign(Queue::classic("q.dlq")).await;
    let mut properties = Properties::default();
    properties.headers.insert("x-acemq-error", "no stock");
    // RabbitMQ 3.13 reads this header, and leaves out an entry that is not whole.
    let death = Headers::from_iter([
        ("count", HeaderValue::I64(1)),
        ("exchange", "".into()),
        ("queue", "q".into()),
        ("reason", "rejected".into()),
        ("routing-keys", vec![HeaderValue::from("q")].into()),
        ("time", HeaderValue::Timestamp(1_700_000_000)),
    ]);
    properties.headers.insert("x-death", vec![HeaderValue::from(death)]);
    world.send([Outgoing::raw("", "q.dlq", properties.clone(), "body")]).await;
    world.crash_with("q.dlq", 1, 1).await;

    let (service, mut calls) = scripted();
    let consumer = start(&broker, Consumer::new(&broker, "q.dlq"), service);
    let seen = calls.next().await.ack();
    assert_eq!((seen.redelivered(), seen.delivery_count()), (true, 1));
    assert_eq!(seen.envelope().error(), Some("no stock"));
    assert_eq!(seen.header("x-death"), properties.headers.get("x-death"));
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_crasher_is_parked_on_every_version() {
    for version in [Version::V3_13, Version::V4_3] {
        for queue in [Queue::quorum("q"), limited(2), Queue::classic("q")] {
            let world = World::memory();
            world.memory.as_ref().unwrap().behave_as(version);
            world.with_foreign(queue).await;
            outlive_a_crasher(&world, |service| service).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_cannot_be_set_aside_is_kept_for_as_long_as_it_takes() {
    for queue in [Queue::quorum("q"), limited(1)] {
        let world = World::memory();
        let memory = world.memory.clone().unwrap();
        memory.set_consumer_timeout(secs(60));
        let broker = world.with_foreign(queue).await;
        world.send_numbers("q", 1).await;
        memory.refuse_publishes("q.dlq", Some(PublishFault::Nack));
        memory.start_recording();
        let consumer = Consumer::new(&broker, "q").consumer_timeout(secs(60));
        let _consumer = start(&broker, consumer, handler(|| async { Outcome::reject("no") }));

        tokio::time::timeout(secs(30 * 60), memory.settled()).await.expect_err("it has left");
        let record = memory.take_record();
        assert!(!record.iter().any(|it| matches!(it.event, BrokerEvent::ChannelClosed { .. })));
        memory.refuse_publishes("q.dlq", None);
        memory.settled().await;
        assert_eq!(memory.messages("q.dlq").len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_count_of_returns_is_believed_only_on_the_queue_that_it_was_made_on() {
    let world = World::memory();
    let broker = world.with_queue(&once()).await;
    let mut properties = Properties::default();
    properties.headers.insert("tower-rabbitmq-returns", 99);
    properties.headers.insert("tower-rabbitmq-returned-to", "another");
    world.send([Outgoing::raw("", "q", properties, "body")]).await;
    let (seen, mut counts) = mpsc::unbounded_channel();
    let note = handler(move |message: Message| async move {
        seen.send(message.delivery_count()).unwrap();
        pending::<()>().await
    });
    let _consumer = consume(&broker, note);
    assert_eq!(counts.recv().await, Some(0));
}
