//! A message that cannot move does not stop those behind it, and a process that cannot work says so.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use reqwest::Method;
use serde_json::json;
use tokio::{sync::mpsc, time::Instant};
use tower::ServiceBuilder;
use tower_rabbitmq::{memory::Access, *};

use crate::support::*;

on_both!(
    a_retry_that_a_full_queue_refuses_runs_again_in_place,
    messages_that_cannot_be_copied_cost_the_others_no_slot,
    a_message_that_cannot_be_copied_is_rejected_if_the_user_has_chosen_so,
    a_dead_letter_queue_that_is_full_stops_no_healthy_message,
    past_a_hundred_held_messages_a_stall_shows_in_health,
    the_check_names_all_that_is_missing,
    a_route_that_fails_shows_in_health,
    connections_that_the_process_saw_fail_leave_its_batches_full,
    a_key_that_retries_in_place_through_restarts_holds_up_no_other,
    suspects_that_are_large_narrow_the_prefetch,
    a_message_that_is_always_requeued_lets_the_next_one_run,
    a_message_that_runs_in_place_for_good_is_stuck_and_takes_no_slot,
    a_login_that_may_not_publish_can_still_requeue,
    a_long_wait_for_a_missing_rung_takes_no_slot,
    a_stuck_message_neither_stalls_nor_deletes_an_auto_delete_queue,
    large_suspects_at_their_delivery_limit_are_not_sent_back,
);

async fn a_retry_that_a_full_queue_refuses_runs_again_in_place(world: &World) {
    for (name, kind) in [("replicated", "quorum"), ("plain", "classic")] {
        let queue = capped(name, 4).argument("x-queue-type", kind);
        let broker = world.with(Topology::new().queue(queue)).await;
        world.send_numbers(name, 3).await;
        let (service, mut calls) = scripted();
        let stack = full_stack(RetryPolicy::fixed(3, ms(10)), 3, service);
        let consumer = start(&broker, Consumer::new(&broker, name).prefetch(3), stack);
        let first = calls.take(3).await;
        let total = 3 + world.fill(name).await;
        first.into_iter().for_each(|call| drop(call.fail("not yet")));

        let mut done = BTreeSet::new();
        while done.len() < total {
            let call = calls.next().await;
            match call.attempt() {
                1 | 2 => drop(call.fail("not yet")),
                _ => assert!(done.insert(call.ack().envelope().id().to_owned())),
            }
        }
        consumer.stop().await;
        assert_eq!(world.resting_depth(name).await + world.depth(&format!("{name}.dlq")).await, 0);
    }
}

const LARGE: usize = 140_000;

/// On RabbitMQ its headers are larger than a frame, and in memory its body is over a limit that fell.
async fn send_uncopyable(world: &World, queue: &str, id: &str) {
    let large = "x".repeat(LARGE);
    if let Some(memory) = &world.memory {
        memory.set_max_message_size(LARGE);
        world.send([Outgoing::to_queue(queue, large).id(id)]).await;
        return memory.set_max_message_size(LARGE - 1);
    }
    let properties = json!({"message_id": id, "headers": {"large": large}});
    let message = json!({"routing_key": queue, "properties": properties, "payload": "", "payload_encoding": "string"});
    world.manage(Method::POST, "exchanges/$/amq.default/publish", message).await;
}

fn size_of(message: &Message) -> usize {
    message.header("large").and_then(HeaderValue::as_str).map_or(message.body().len(), str::len)
}

/// Rejects what is large, and tells of each other message that it acks.
fn reject_the_large() -> (impl Stack + Clone, mpsc::UnboundedReceiver<()>) {
    let (acked, acks) = mpsc::unbounded_channel();
    let service = handler(move |message: Message| async move {
        if size_of(&message) == LARGE {
            return Outcome::reject("too much");
        }
        acked.send(()).unwrap();
        Outcome::ack()
    });
    (service, acks)
}

async fn messages_that_cannot_be_copied_cost_the_others_no_slot(world: &World) {
    let queue = world.unique("q");
    let broker = world.with(Topology::new().queue(&queue)).await;
    for number in 0..5 {
        send_uncopyable(world, &queue, &format!("large-{number}")).await;
    }
    world.send_numbers(&queue, 10).await;
    let (service, mut acks) = reject_the_large();
    let consumer = start(&broker, Consumer::new(&broker, &queue).prefetch(2), service);

    for _ in 0..10 {
        acks.recv().await.unwrap();
    }
    let health = Health::new(&broker);
    degraded_with(&health, &["5 messages", ".dlq", "large-0", "too large"]).await;
    assert!(health.is_ready().await);
    assert_eq!(metric("acemq_consume_held", &[&queue]), 5.0);

    consumer.stop().await;
    assert_eq!(metric("acemq_consume_held", &[&queue]), 0.0);
    assert!(world.take(&queue, 5).await.iter().all(|message| size_of(message) == LARGE));
}

async fn a_message_that_cannot_be_copied_is_rejected_if_the_user_has_chosen_so(world: &World) {
    let broker = world.with_queue(&once()).await;
    send_uncopyable(world, "q", "large").await;
    let consumer = Consumer::new(&broker, "q").reject_uncopyable(true);
    let consumer = start(&broker, consumer, reject_the_large().0);
    assert_eq!(size_of(&world.take_one("q.dlq").await), LARGE);
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
}

async fn past_a_hundred_held_messages_a_stall_shows_in_health(world: &World) {
    let broker = world.with_foreign(Queue::quorum("q")).await;
    world.send_numbers("q", 300).await;
    let consumer = unchecked(&broker, "q").prefetch(60);
    let consumer = start(&broker, consumer, handler(|| async { Outcome::reject("no") }));

    let health = Health::new(&broker);
    let is_stalled = async || health.report().await.detail().contains("no slot is left");
    within(secs(60), "every slot is taken", is_stalled).await;
    degraded_with(&health, &["messages are held", r#""q.dlq""#, "no slot is left"]).await;
    assert!(health.is_ready().await);
    let strict = health.down_when_stalled();
    assert!(!strict.is_ready().await);
    assert!((80..=200).contains(&world.depth("q").await));

    broker.declare(Topology::new().queue("q.dlq")).await.unwrap();
    world.wait_for_depth_within(secs(15), "q.dlq", 300).await;
    eventually("it is ready", async || strict.is_ready().await).await;
    consumer.stop().await;
}

async fn a_dead_letter_queue_that_is_full_stops_no_healthy_message(world: &World) {
    let broker = world.with(Topology::new().queue("q").queue(capped("q.dlq", 2))).await;
    world.fill("q.dlq").await;
    world
        .send([Outgoing::to_queue("q", "x".repeat(LARGE)), Outgoing::to_queue("q", "healthy")])
        .await;
    let (service, mut acks) = reject_the_large();
    let consumer = start(&broker, unchecked(&broker, "q").prefetch(1), service);

    acks.recv().await.unwrap();
    let health = Health::new(&broker);
    degraded_with(&health, &["1 message is held", r#""q.dlq""#, "full"]).await;

    world.take_only_the_first("q.dlq").await;
    within(secs(15), "nothing is held", async || !health.report().await.detail().contains("held"))
        .await;
    consumer.stop().await;
    assert_eq!((world.resting_depth("q").await, world.depth("q.dlq").await), (0, 2));
}

async fn the_check_names_all_that_is_missing(world: &World) {
    let broker = world.with_foreign(Queue::quorum("q")).await;
    let policy = RetryPolicy::fixed(2, secs(60));
    let fault =
        Consumer::new(&broker, "q").declare(false).rungs(&policy).check().await.unwrap_err();
    assert_eq!(fault.kind(), ErrorKind::NotFound);
    for name in ["q.dlq", "q.parked", "q.retry.1m", "acemq.retry"] {
        assert!(fault.to_string().contains(&format!("{name:?} is missing")), "{fault}");
    }
    Consumer::new(&broker, "q").check().await.unwrap();
}

async fn a_route_that_fails_shows_in_health(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, Router::new().fallback(POOL_CLOSED));
    degraded_with(&Health::new(&broker), &[r#""q""#, "a service failed"]).await;
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 1);
}

async fn connections_that_the_process_saw_fail_leave_its_batches_full(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 10).await;
    let (began, mut batches) = mpsc::unbounded_channel();
    let hangs = Arc::new(AtomicBool::new(true));
    let write = {
        let hangs = hangs.clone();
        move |members: Vec<Message>| {
            let hangs = hangs.load(SeqCst);
            began.send(members.len()).unwrap();
            async move {
                if hangs {
                    members[0].settlement().await;
                }
            }
        }
    };
    let consumer = consume(&broker, batch(write).max_size(10).max_wait(secs(20)));

    for cut in 1..=4 {
        assert_eq!(batches.recv().await, Some(10));
        hangs.store(cut < 4, SeqCst);
        let mut events = broker.events();
        let is_cut =
            next_event(&mut events, |event| matches!(event, Event::SubscriptionLost { .. }));
        // The management API knows of a connection only a moment after it opens.
        let cutting = async {
            loop {
                world.cut_connections().await;
                tokio::time::sleep(secs(1)).await;
            }
        };
        tokio::select! { biased; _ = is_cut => {}, () = cutting => {} }
    }
    assert_eq!(batches.recv().await, Some(10));
    consumer.stop().await;
}

async fn a_key_that_retries_in_place_through_restarts_holds_up_no_other(world: &World) {
    let policy = RetryPolicy::fixed(3, secs(600));
    world.with_queue(&policy).await;
    world.send(["a0", "a1", "a2"].map(|body| Outgoing::to_queue("q", body))).await;

    for life in 0..8 {
        let broker = world.connect(Shutdown::new()).await;
        let (service, mut calls) = scripted();
        let stack = ServiceBuilder::new()
            .layer(OrderByKeyLayer::new(|message| message.body()[0]))
            .service(full_stack(policy.clone(), 2, service));
        let consumer = consume(&broker, stack);
        let first = calls.next().await.fail("not yet");
        // The fifth hand-back moves all three to the back, in no set order.
        assert!(text(&first).starts_with(if life < 5 { "a0" } else { "a" }));

        let sent = Instant::now();
        world.send([Outgoing::to_queue("q", "b")]).await;
        let other = calls.next().await.ack();
        assert_eq!(text(&other), "b");
        assert!(
            !world.is_paused() || sent.elapsed() < secs(1),
            "life {life}: {:?}",
            sent.elapsed()
        );
        other.settlement().await;
        consumer.stop().await;
        world.wait_for_depth("q", 3).await;
    }
}

async fn suspects_that_are_large_narrow_the_prefetch(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send((0..24).map(|_| Outgoing::to_queue("q", vec![0_u8; 2 << 20]))).await;
    world.crash_with("q", 24, 3).await;

    let (service, mut calls) = scripted();
    let consumer = consume(&broker, full_stack(once(), 8, service));
    // The first may have started before the consumer saw how large the rest are.
    let first = calls.next().await;
    // Over a socket they come one by one, and the close leaves a duplicate of each that was being copied.
    let most = if world.is_paused() { 20 } else { 20 + 16 };
    eventually("it holds only 8 MiB", async || (20..=most).contains(&world.depth("q").await)).await;
    let mut done = BTreeSet::new();
    let mut call = first;
    loop {
        if !call.is_withdrawn() {
            done.insert(call.envelope().id().to_owned());
        }
        call.ack();
        if done.len() == 24 {
            break;
        }
        call = calls.next().await;
    }
    consumer.stop().await;
    assert!(world.resting_depth("q").await <= most - 20);
    assert_eq!(world.depth("q.parked").await, 0);
}

async fn a_message_that_is_always_requeued_lets_the_next_one_run(world: &World) {
    for (queue, is_counted) in [(Queue::quorum("q"), true), (Queue::classic("q"), false)] {
        let broker = world.with(Topology::new().queue(queue)).await;
        always_requeue_the_first(world, &broker, is_counted).await;
        world.delete_queue("q").await;
    }
}

pub(crate) async fn always_requeue_the_first(world: &World, broker: &Broker, is_counted: bool) {
    world.send_numbers("q", 2).await;
    let (service, mut calls) = scripted();
    let consumer = start(broker, Consumer::new(broker, "q").prefetch(1), service);
    // Before 4.0, a quorum queue with no delivery limit itself sends a requeued message to the back.
    let goes_back_at_once = !is_counted || world.is_before_4().await;
    for _ in 0..if goes_back_at_once { 1 } else { 2 } {
        assert_eq!(text(&calls.next().await.answer(Outcome::requeue())), "0");
    }
    assert_eq!(text(&calls.next().await.ack()), "1");
    assert_eq!(calls.next().await.ack().envelope().attempt(), 1);
    consumer.stop().await;
}

async fn a_message_that_runs_in_place_for_good_is_stuck_and_takes_no_slot(world: &World) {
    for (queue, answer) in [("requeues", Outcome::requeue()), ("defers", Outcome::defer())] {
        let broker = world.with(Topology::new().queue(capped(queue, 2))).await;
        world.send([Outgoing::to_queue(queue, "loops")]).await;
        world.crash_with(queue, 1, 1).await;
        let (service, mut calls) = scripted();
        let consumer = start(&broker, Consumer::new(&broker, queue).prefetch(1), service);
        let mut call = calls.next().await;
        world.fill(queue).await;
        while text(&call) == "loops" {
            call.answer(answer.clone());
            call = calls.next().await;
        }
        degraded_with(&Health::new(&broker), &["1 message is held", "full"]).await;
        consumer.task.abort();
    }
}

async fn a_login_that_may_not_publish_can_still_requeue(world: &World) {
    let queues = Topology::new().queue("counted").queue(Queue::classic("plain"));
    world.with(queues).await;
    world.send(["counted", "plain"].map(|queue| Outgoing::to_queue(queue, "body"))).await;
    world.refuse_access(Access::Write, "amq.default").await;
    for queue in ["counted", "plain"] {
        let broker = world.connect(Shutdown::new()).await;
        let (service, mut calls) = scripted();
        let consumer = start(&broker, unchecked(&broker, queue), service);
        for _ in 0..3 {
            calls.next().await.answer(Outcome::requeue());
        }
        calls.next().await.ack();
        consumer.stop().await;
        assert_eq!(world.resting_depth(queue).await, 0);
    }
}

async fn a_long_wait_for_a_missing_rung_takes_no_slot(world: &World) {
    let policy = RetryPolicy::fixed(2, secs(800));
    let broker = world.with(Topology::new().replicated_work_queue("q", &policy)).await;
    world.delete_queue("q.retry.800s").await;
    world.send_numbers("q", 2).await;
    let consumer = unchecked(&broker, "q").prefetch(1).rungs(&policy);
    assert!(consumer.check().await.unwrap_err().to_string().contains("q.retry.800s"));
    let (service, mut calls) = scripted();
    let consumer = start(&broker, consumer, full_stack(policy, 1, service));

    let failed = Instant::now();
    calls.next().await.fail("no");
    assert_eq!(text(&calls.next().await.ack()), "1");
    assert!(!world.is_paused() || failed.elapsed() < secs(1));
    degraded_with(&Health::new(&broker), &[r#"held for the queue "q.retry.800s""#]).await;
    consumer.stop().await;
}

async fn a_stuck_message_neither_stalls_nor_deletes_an_auto_delete_queue(world: &World) {
    world.with(Topology::new().queue(Queue::classic("q").auto_delete())).await;
    world.send_numbers("q", 3).await;
    let broker = world.connect(Shutdown::new()).await;
    let (service, mut calls) = scripted();
    let consumer = start(&broker, unchecked(&broker, "q").prefetch(1), service);
    // The first refused copy leads to a requeue.
    for _ in 0..2 {
        calls.next().await.answer(Outcome::reject("no"));
    }
    for number in ["1", "2"] {
        assert_eq!(text(&calls.next().await.ack()), number);
    }
    assert_eq!(world.status("q").await.unwrap().consumers, 1);
    consumer.stop().await;
}

async fn large_suspects_at_their_delivery_limit_are_not_sent_back(world: &World) {
    let broker = world.with_foreign(Queue::quorum("q").argument("x-delivery-limit", 3)).await;
    world.send((0..24).map(|_| Outgoing::to_queue("q", vec![0_u8; 2 << 20]))).await;
    world.crash_with("q", 24, 3).await;
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, service);
    let mut done = BTreeSet::new();
    while done.len() < 24 {
        done.insert(calls.next().await.ack().envelope().id().to_owned());
    }
    consumer.stop().await;
}
