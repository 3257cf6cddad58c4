//! Work runs as often as its outcome says.

use std::{
    future::ready,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::time::{Instant, sleep};
use tower::{ServiceBuilder, ServiceExt};
use tower_rabbitmq::{credentials::Credentials, dedup::MemoryStore, *};

use crate::support::*;

on_both!(
    a_failure_that_is_made_fatal_further_out_runs_once,
    a_dead_letter_never_goes_back_to_its_own_queue,
    a_publish_with_no_binding_is_tried_again_and_its_handler_is_not,
    one_outcome_for_a_batch_publishes_once,
    no_member_of_a_batch_is_acked_before_its_shared_publish,
    handlers_that_have_lost_their_channel_count_against_the_prefetch,
    a_message_never_runs_beside_itself_and_holds_up_no_other,
    an_ack_that_is_overturned_further_out_is_not_recorded,
    an_ack_that_is_replaced_by_another_is_recorded,
    a_handler_that_outlives_its_channel_is_recorded,
    a_message_whose_time_to_live_ends_in_the_prefetch_does_not_start,
    a_timeout_outside_the_retry_layer_follows_its_policy,
);

#[derive(Clone, Default)]
struct Count(Arc<AtomicUsize>);

impl Count {
    fn add(&self) -> usize {
        self.0.fetch_add(1, SeqCst) + 1
    }

    fn get(&self) -> usize {
        self.0.load(SeqCst)
    }
}

fn counting(runs: &Count, outcome: Outcome) -> impl Stack<Response = Outcome> + Clone + use<> {
    let runs = runs.clone();
    handler(move || async move {
        assert!(runs.add() < 20, "it runs without end");
        outcome
    })
}

async fn a_failure_that_is_made_fatal_further_out_runs_once(world: &World) {
    let in_process = RetryPolicy::fixed(5, ms(1));
    let on_a_rung = RetryPolicy::fixed(5, secs(1)).rung_threshold(secs(1));
    type Change = fn(Outcome) -> Outcome;
    let changes: [(Change, _); 3] = [
        (Outcome::into_fatal, "q.dlq"),
        (|it| it.with_verdict(Verdict::Reject), "q.dlq"),
        (|it| it.with_verdict(Verdict::Park), "q.parked"),
    ];
    for policy in [in_process, on_a_rung] {
        for (change, place) in changes {
            let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
            let stack = ServiceBuilder::new()
                .layer(from_fn(move |message, next: Next| async move {
                    change(next.run(message).await)
                }))
                .layer(RetryRungLayer::new(policy.clone()));
            let consumer = consume(&broker, stack.service(service));
            world.send_numbers("q", 1).await;
            calls.next().await.fail("no");
            assert_eq!(world.take_one(place).await.envelope().attempt(), 1);
            consumer.stop().await;
            calls.assert_none();
        }
    }
}

#[test]
fn an_outcome_keeps_nothing_that_its_verdict_contradicts() {
    let retried = || Outcome::retry("no").with_destination(Destination::Rung(secs(60)));
    let archived = || Outcome::ack().with_destination(Destination::Queue("archive".into()));
    for outcome in [
        retried().into_fatal(),
        retried().with_verdict(Verdict::Ack),
        retried().into_final(),
        archived().with_verdict(Verdict::Retry),
        Outcome::reject("no").with_destination(Destination::Source),
        Outcome::park("no").with_destination(Destination::Rung(secs(60))),
    ] {
        assert_eq!(outcome.destination(), None, "{outcome:?}");
    }
    assert_eq!(Outcome::reject("no").with_delay(secs(5)).delay(), None);
}

async fn a_dead_letter_never_goes_back_to_its_own_queue(world: &World) {
    for destination in [
        Destination::Source,
        Destination::Rung(secs(1)),
        Destination::Queue("q".into()),
        Destination::Exchange { name: "amq.direct".into(), routing_key: Some("back".into()) },
    ] {
        let topology = Topology::new().work_queue("q", &once()).bind("q", "amq.direct", "back");
        let (broker, runs) = (world.with(topology).await, Count::default());
        let stack = ServiceBuilder::new().layer(DeadLetterLayer::new().destination(destination));
        let consumer = consume(&broker, stack.service(counting(&runs, Outcome::retry("no"))));
        world.send_numbers("q", 1).await;
        world.take_one("q.dlq").await;
        consumer.stop().await;
        assert_eq!(runs.get(), 1);
    }
}

async fn a_publish_with_no_binding_is_tried_again_and_its_handler_is_not(world: &World) {
    let (policy, queue, runs) = (RetryPolicy::fixed(6, ms(1)), world.unique("q"), Count::default());
    let broker = world.with(Topology::new().work_queue(&*queue, &policy).queue("events")).await;
    let placed = Outcome::ack().and_publish(Outgoing::to_exchange("amq.direct", "placed", "7"));
    let stack = full_stack(policy, 1, counting(&runs, placed));
    let consumer = start(&broker, Consumer::new(&broker, &queue), stack);
    world.send_numbers(&queue, 1).await;

    let failures = || metric("acemq_messages_set_aside_failed", &[&queue]);
    eventually("it is tried again", async || failures() >= 3.0).await;
    broker.declare(Topology::new().bind("events", "amq.direct", "placed")).await.unwrap();
    world.wait_for_depth("events", 1).await;
    consumer.stop().await;
    assert_eq!((runs.get(), world.depth(&format!("{queue}.dlq")).await), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_publish_that_stays_unroutable_ends_in_a_dead_letter_after_one_run() {
    let (world, policy, runs) = (World::memory(), RetryPolicy::fixed(6, ms(1)), Count::default());
    let broker = world.with_queue(&policy).await;
    let placed = Outcome::ack().and_publish(Outgoing::to_exchange("amq.direct", "placed", "7"));
    let _consumer = consume(&broker, full_stack(policy, 1, counting(&runs, placed)));
    world.send_numbers("q", 1).await;

    world.wait_for_depth_within(secs(90), "q.dlq", 1).await;
    assert_eq!(runs.get(), 1);
    let dead = world.take_one("q.dlq").await;
    let reason = dead.envelope().error().unwrap();
    assert!(
        reason.starts_with("it was handled, but its publish failed: the message is unroutable")
    );
}

async fn one_outcome_for_a_batch_publishes_once(world: &World) {
    let broker = world.with(Topology::new().queue("q").queue("totals")).await;
    world.send_numbers("q", 20).await;
    let (sender, mut batches) = tokio::sync::mpsc::unbounded_channel();
    let total = batch(move |all: Vec<Message>| {
        let total = Outgoing::to_queue("totals", Json(all.len()));
        sender.send(all).unwrap();
        ready(Outcome::ack().and_publish(total))
    });
    let consumer = consume(&broker, total.max_size(20).max_wait(secs(60)));
    for member in batches.recv().await.unwrap() {
        assert_eq!(member.settlement().await, settle::Settlement::Acked);
    }
    consumer.stop().await;
    assert_eq!(world.depth("totals").await, 1);
}

async fn no_member_of_a_batch_is_acked_before_its_shared_publish(world: &World) {
    let queue = world.unique("q");
    let broker = world.with(Topology::new().queue(&queue).queue(capped("totals", 1))).await;
    world.send([Outgoing::to_queue("totals", "in the way")]).await;
    world.send_numbers(&queue, 3).await;
    let total =
        batch(|_: Vec<Bytes>| ready(Outcome::ack().and_publish(Outgoing::to_queue("totals", "3"))));
    let consumer =
        start(&broker, Consumer::new(&broker, &queue), total.max_size(3).max_wait(secs(60)));

    let refusals = || metric("acemq_messages_set_aside_failed", &[&queue]);
    eventually("the publish is refused", async || refusals() >= 2.0).await;
    consumer.stop().await;
    world.wait_for_depth(&queue, 3).await;
}

async fn handlers_that_have_lost_their_channel_count_against_the_prefetch(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 10).await;
    let consumer = Consumer::new(&broker, "q").prefetch(2);
    let handle = consumer.handle();
    let consumer = start(&broker, consumer, service);

    let running = calls.take(2).await;
    world.cut_connections().await;
    running[0].settlement().await;
    eventually("they are delivered again", async || handle.status().waiting == 2).await;
    degraded_with(&Health::new(&broker), &["2 handlers still run"]).await;
    calls.assert_none();

    running.into_iter().for_each(|call| drop(call.ack()));
    calls.take(2).await.into_iter().for_each(|call| drop(call.ack()));
    consumer.task.abort();
}

async fn a_message_never_runs_beside_itself_and_holds_up_no_other(world: &World) {
    let with_an_id = Outgoing::to_queue("q", "slow");
    let with_none = Outgoing::raw("", "q", Properties::default(), "slow");
    for slow in [with_an_id, with_none] {
        let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
        let consumer = consume(&broker, service);
        world.send([slow]).await;
        let first = calls.next().await;
        world.cut_connections().await;
        first.settlement().await;

        let publisher = world.connect(Shutdown::new()).await.publisher();
        publisher.send(Outgoing::to_queue("q", "quick")).await.unwrap();
        assert_eq!(text(&calls.next().await.ack()), "quick");
        first.ack();
        assert_eq!(text(&calls.next().await.ack()), "slow");
        consumer.stop().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_outlasts_the_consumer_timeout_is_not_started_again() {
    let (world, (service, mut calls)) = (World::memory(), scripted());
    world.memory.as_ref().unwrap().set_consumer_timeout(secs(60));
    let broker = world.with_queue(&once()).await;
    let _consumer = start(&broker, Consumer::new(&broker, "q").consumer_timeout(secs(60)), service);
    world.send_numbers("q", 1).await;

    let first = calls.next().await;
    sleep(secs(70)).await;
    calls.assert_none();
    first.ack();

    let mut hanging = calls.next().await;
    tokio::select! {
        biased;
        () = hanging.aborted() => {}
        _ = calls.next() => panic!("it runs beside itself"),
    }
    calls.next().await.ack();
}

async fn an_ack_that_is_overturned_further_out_is_not_recorded(world: &World) {
    let (broker, runs) = (world.with_queue(&once()).await, Count::default());
    let checks = Count::default();
    let stack = ServiceBuilder::new()
        .layer(from_fn(move |message, next: Next| {
            let is_first = checks.add() == 1;
            async move {
                let outcome = next.run(message).await;
                if is_first { Outcome::reject("the audit failed") } else { outcome }
            }
        }))
        .layer(DedupLayer::new(MemoryStore::new()).defer_for(ms(50)));
    let consumer = consume(&broker, stack.service(counting(&runs, Outcome::ack())));
    world.send_numbers("q", 1).await;
    world.wait_for_depth("q.dlq", 1).await;

    replay::Failures::of(&broker, "q").replay().await.unwrap();
    eventually("the replay runs", async || runs.get() == 2).await;
    consumer.stop().await;
}

async fn an_ack_that_is_replaced_by_another_is_recorded(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    let stack = ServiceBuilder::new().layer(DedupLayer::new(MemoryStore::new())).service(service);
    let consumer =
        start(&broker, Consumer::new(&broker, "q").prefetch(1), stack.map_response(drop));
    world.send(["one", "one", "two"].map(|id| Outgoing::to_queue("q", id).id(id))).await;

    calls.next().await.answer(Outcome::ack().and_publish(Outgoing::to_queue("q", "dropped")));
    assert_eq!(text(&calls.next().await.ack()), "two");
    consumer.stop().await;
}

async fn a_handler_that_outlives_its_channel_is_recorded(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    let dedup = DedupLayer::new(MemoryStore::new()).defer_for(ms(50));
    let stack = ServiceBuilder::new().layer(dedup).service(service);
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(1), stack);
    world.send_numbers("q", 2).await;

    let first = calls.next().await;
    world.cut_connections().await;
    first.settlement().await;
    first.ack();
    assert_eq!(text(&calls.next().await.ack()), "1");
    world.wait_for_depth("q", 0).await;
    consumer.stop().await;
    calls.assert_none();
}

#[tokio::test(start_paused = true)]
async fn a_confirm_that_comes_after_its_timeout_counts() {
    let rejects = Outcome::reject("no");
    let publishes = Outcome::ack().and_publish(Outgoing::to_queue("q.dlq", "event"));
    for outcome in [rejects, publishes] {
        let (world, runs) = (World::memory(), Count::default());
        let memory = world.memory.as_ref().unwrap();
        let broker = Broker::builder(&world.url).confirm_timeout(secs(5));
        let broker = broker.connect(&Shutdown::new()).await.unwrap();
        broker.declare(Topology::new().work_queue("q", &once())).await.unwrap();
        world.send_numbers("q", 1).await;
        memory.delay_confirms(secs(8));

        let _consumer = consume(&broker, counting(&runs, outcome));
        sleep(secs(53)).await;
        assert_eq!((memory.messages("q.dlq").len(), memory.unacked("q"), runs.get()), (1, 0, 1));
    }
}

async fn a_message_whose_time_to_live_ends_in_the_prefetch_does_not_start(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    let consumer = Consumer::new(&broker, "q");
    let handle = consumer.handle();
    let consumer = start(&broker, consumer, full_stack(once(), 1, service));
    broker.subscribed().await.unwrap();
    let lives = |body, time| Outgoing::to_queue("q", body).time_to_live(time);
    world.send([lives("first", secs(600)), lives("late", secs(2)), lives("last", secs(600))]).await;

    let first = calls.next().await;
    eventually("the others are prefetched", async || handle.status().waiting == 2).await;
    let since = Instant::now();
    eventually("the time is up", async || since.elapsed() > secs(2)).await;
    first.ack();
    assert_eq!(text(&calls.next().await.ack()), "last");
    let dead = world.take_one("q.dlq").await;
    assert_eq!(dead.envelope().error(), Some("its time to live ended before it could start"));
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn no_request_starts_after_its_time_whatever_the_prefetch() {
    for prefetch in [1, 3, 100] {
        let (world, starts) = (World::memory(), Arc::new(Mutex::new(Vec::new())));
        let broker = world.with_queue(&once()).await;
        let (noted, since) = (starts.clone(), Instant::now());
        let slow = handler(move || async move {
            noted.lock().unwrap().push(since.elapsed().as_millis());
            sleep(ms(900)).await;
        });
        world.send((0..10).map(|_| Outgoing::to_queue("q", "ask").time_to_live(secs(2)))).await;
        let consumer = Consumer::new(&broker, "q").prefetch(prefetch);
        let _consumer = start(&broker, consumer, full_stack(once(), 1, slow));

        world.wait_for_depth("q.dlq", 7).await;
        assert_eq!(*starts.lock().unwrap(), [0, 900, 1800]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reconnect_for_a_new_username_lets_running_work_finish_first() {
    let (world, runs, since) = (World::memory(), Count::default(), Instant::now());
    let rotating = Broker::builder(&world.url).credentials(move || {
        let user = format!("user-{}", since.elapsed().as_secs() / 3);
        ready(Ok::<_, BoxError>(Credentials::new("secret").username(user).expires_in(secs(6))))
    });
    let broker = rotating.connect(&Shutdown::new()).await.unwrap();
    broker.declare(Topology::new().work_queue("q", &once()).queue("next")).await.unwrap();
    world.send_numbers("q", 60).await;
    world.memory.as_ref().unwrap().delay_confirms(ms(300));
    let counted = runs.clone();
    let slow = handler(move || async move {
        counted.add();
        sleep(ms(1100)).await;
        Outgoing::to_queue("next", "done")
    });
    let _consumer = start(&broker, Consumer::new(&broker, "q").prefetch(2), slow);

    tokio::time::timeout(secs(600), world.memory.as_ref().unwrap().idle()).await.unwrap();
    assert_eq!((runs.get(), world.depth("next").await), (60, 60));
}

async fn a_timeout_outside_the_retry_layer_follows_its_policy(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(1));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    let stack = ServiceBuilder::new().timeout(ms(500)).layer(RetryRungLayer::new(policy));
    let consumer = consume(&broker, stack.service(service));
    world.send_numbers("q", 1).await;

    let dead = world.take_one("q.dlq").await;
    assert_eq!(dead.envelope().error(), Some("exhausted 2 attempts: request timed out"));
    assert_eq!(calls.take(2).await.iter().map(Call::attempt).collect::<Vec<_>>(), [1, 2]);
    consumer.stop().await;
}
