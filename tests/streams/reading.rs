//! Where a reader starts, in what order it runs, and how it drains.

use std::time::SystemTime;

use tower::ServiceBuilder;
use tower_rabbitmq::{dedup::MemoryStore, stream::*, *};

use crate::{support::metric_names::Page, *};

on_both!(
    it_reads_in_order_and_leaves_the_stream_as_it_is,
    it_starts_at_an_offset_inside_a_chunk,
    it_starts_at_a_time,
    it_starts_with_what_is_written_next,
    it_waits_for_an_offset_that_is_yet_to_come,
    a_slow_message_holds_the_checkpoint_and_bounds_the_window,
    a_drain_finishes_what_runs_and_starts_nothing,
    a_handler_that_outlasts_the_bound_is_not_checkpointed,
    readers_that_share_a_limit_hold_no_permit_while_they_wait,
    a_batch_fills_from_the_window,
    an_offset_is_finished_only_once_its_publishes_are_confirmed,
    a_message_with_no_id_has_the_same_one_at_every_read,
    readers_of_different_names_are_not_each_others_duplicates,
    the_lag_reaches_past_the_prefetch,
    mistakes_are_named_at_the_start,
);

async fn it_reads_in_order_and_leaves_the_stream_as_it_is(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 300).await;
    let (service, mut calls) = scripted();
    let supervisor = Supervisor::new(&broker).reader(from_first(&broker).prefetch(7), service);
    let supervisor = tokio::spawn(supervisor.run());
    for number in 0..300 {
        let call = expect(&mut calls, number).await;
        calls.assert_none();
        assert_eq!(text(&call.ack()), number.to_string());
    }
    assert!(Health::new(&broker).is_ready().await);

    broker.shutdown().trigger();
    let report = supervisor.await.unwrap().unwrap();
    assert_eq!(report.to_string(), r#""s" finished, 0 requeued, 0 stranded"#);
    assert_eq!(text(&first_from(world, Start::First).await), "0");
    assert_eq!(world.status("s.dlq").await, None);
}

async fn it_starts_at_an_offset_inside_a_chunk(world: &World) {
    with_stream(world).await;
    world.send_numbers("s", 200).await;
    for start in [0, 1, 137, 199] {
        assert_eq!(text(&first_from(world, Start::Offset(start)).await), start.to_string());
    }
}

async fn it_starts_at_a_time(world: &World) {
    with_stream(world).await;
    append(world, "before").await;
    // The broker takes whole seconds.
    let later = format::now() + secs(1);
    eventually("a second passes", async || format::now() > later).await;
    append(world, "after").await;

    assert_eq!(text(&first_from(world, Start::Time(later)).await), "after");
    assert_eq!(text(&first_from(world, Start::Time(SystemTime::UNIX_EPOCH)).await), "before");
}

async fn it_starts_with_what_is_written_next(world: &World) {
    with_stream(world).await;
    world.send_numbers("s", 200).await;
    for (start, written) in [(Start::Next, 200), (Start::Time(format::now() + secs(3600)), 201)] {
        let broker = world.connect(Shutdown::new()).await;
        let (service, mut calls) = scripted();
        let running = read(&broker, Reader::new(&broker, "s", start).prefetch(3), service);
        broker.subscribed().await.unwrap();
        append(world, "new").await;
        expect(&mut calls, written).await.ack();
        running.stop().await;
    }
}

async fn it_waits_for_an_offset_that_is_yet_to_come(world: &World) {
    let broker = with_stream(world).await;
    let (service, mut calls) = scripted();
    let running = read(&broker, Reader::new(&broker, "s", Start::Offset(5)), service);
    broker.subscribed().await.unwrap();
    world.send_numbers("s", 7).await;
    ack_all(&mut calls, 5..7).await;
    running.stop().await;
}

async fn a_slow_message_holds_the_checkpoint_and_bounds_the_window(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 100).await;
    let store = MemoryCheckpoints::new();
    let (service, mut calls) = scripted();
    let reader = from_first(&broker).window(4).prefetch(10).checkpoint("r", store.clone());
    let running = read(&broker, reader, service);

    let mut slow = None;
    for _ in 0..6 {
        let call = calls.next().await;
        assert!(offset(&call) < 6);
        if offset(&call) == 2 { slow = Some(call) } else { drop(call.ack()) }
    }
    let saved = || store.get("s", "r").map(|it| it.next_offset);
    eventually("the prefix is saved", async || saved() == Some(2)).await;
    assert_quiet(world, &mut calls).await;
    assert!(world.memory.iter().all(|memory| memory.unacked("s") <= 10));

    broker.shutdown().trigger();
    slow.unwrap().answer(Outcome::requeue());
    let report = running.stop().await;
    assert_eq!((report.requeued(), report.in_doubt(), saved()), (1, true, Some(2)));
}

async fn a_drain_finishes_what_runs_and_starts_nothing(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 10).await;
    let store = MemoryCheckpoints::new();
    let (service, mut calls) = scripted();
    let stack = ServiceBuilder::new().concurrency_limit(2).service(service);
    let running =
        read(&broker, from_first(&broker).window(8).checkpoint("r", store.clone()), stack);

    let begun = calls.take(2).await;
    broker.shutdown().trigger();
    begun.into_iter().for_each(|call| drop(call.ack()));
    let report = running.stop().await;
    calls.assert_none();
    assert_eq!((report.in_doubt(), store.get("s", "r").unwrap().next_offset), (false, 2));
}

async fn a_handler_that_outlasts_the_bound_is_not_checkpointed(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 3).await;
    let store = MemoryCheckpoints::new();
    let (service, mut calls) = scripted();
    let reader = from_first(&broker).checkpoint("r", store.clone()).drain_bound(ms(50));
    let running = read(&broker, reader, service);
    expect(&mut calls, 0).await.ack();
    let mut hung = expect(&mut calls, 1).await;

    let error = running.end().await.unwrap_err();
    hung.aborted().await;
    assert_eq!((error.kind(), error.report().unwrap().stranded()), (ErrorKind::DrainCutShort, 1));
    assert_eq!(store.get("s", "r").unwrap().next_offset, 1);
}

async fn readers_that_share_a_limit_hold_no_permit_while_they_wait(world: &World) {
    let broker = world.with(Topology::new().queue(Queue::stream("s")).queue("q")).await;
    let limit = tower::limit::GlobalConcurrencyLimitLayer::new(1);
    let (service, mut calls) = scripted();
    let stack = ServiceBuilder::new()
        .layer(RetryRungLayer::new(RetryPolicy::fixed(2, secs(3600))))
        .layer(limit)
        .service(service);
    let idle = read(&broker, Reader::new(&broker, "s", Start::Offset(1)), stack.clone());
    let retrying = read(&broker, from_first(&broker), stack.clone());
    let consumer = start(&broker, Consumer::new(&broker, "q"), stack);
    broker.subscribed().await.unwrap();

    append(world, "a").await;
    expect(&mut calls, 0).await.fail("no");
    world.send([Outgoing::to_queue("q", "of the queue")]).await;
    assert_eq!(text(&calls.next().await.ack()), "of the queue");
    append(world, "b").await;
    expect(&mut calls, 1).await.ack();
    for running in [idle, retrying, consumer] {
        running.stop().await;
    }
}

async fn a_batch_fills_from_the_window(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 60).await;
    let (sender, mut sizes) = tokio::sync::mpsc::unbounded_channel();
    let count = move |numbers: Vec<Json<u32>>| std::future::ready(sender.send(numbers.len()));
    let service = batch(count).max_size(20).max_wait(secs(3600));
    let running = read(&broker, from_first(&broker).window(40).prefetch(5), service);
    for _ in 0..3 {
        assert_eq!(sizes.recv().await, Some(20));
    }
    running.stop().await;
}

async fn an_offset_is_finished_only_once_its_publishes_are_confirmed(world: &World) {
    let broker =
        world.with(Topology::new().queue(Queue::stream("s")).queue(capped("out", 1))).await;
    world.fill("out").await;
    world.send_numbers("s", 2).await;
    let store = MemoryCheckpoints::new();
    let (service, mut calls) = scripted();
    let running = read(&broker, from_first(&broker).checkpoint("r", store.clone()), service);

    expect(&mut calls, 0).await.answer(Outcome::ack().and_publish(Outgoing::to_queue("out", "a")));
    degraded_with(&Health::new(&broker), &[r#"held for the queue "out""#]).await;
    calls.assert_none();
    assert_eq!(store.get("s", "r").map_or(0, |it| it.next_offset), 0);

    broker.purge_queue("out").await.unwrap();
    expect(&mut calls, 1).await.ack();
    running.stop().await;
    assert_eq!(text(&world.take_one("out").await), "a");
}

/// The ids of what a reader of this name publishes for the first two messages.
async fn published_ids(world: &World, name: &str, dedup: MemoryStore) -> Vec<String> {
    let broker = world.with(Topology::new().queue("out")).await;
    let publish = async || Outcome::ack().and_publish(Outgoing::to_queue("out", "event"));
    let stack = ServiceBuilder::new().layer(DedupLayer::new(dedup)).service(handler(publish));
    let reader = from_first(&broker).checkpoint(name, MemoryCheckpoints::new());
    let running = read(&broker, reader, stack);
    let published = world.take("out", 2).await;
    running.stop().await;
    let mut ids: Vec<_> = published.iter().map(|it| it.envelope().id().to_owned()).collect();
    ids.sort();
    ids
}

async fn a_message_with_no_id_has_the_same_one_at_every_read(world: &World) {
    with_stream(world).await;
    let bare = || Outgoing::raw("", "s", Properties::default(), Bytes::from("the same"));
    world.send([bare(), bare()]).await;
    let ids = published_ids(world, "r", MemoryStore::new()).await;
    assert_ne!(ids[0], ids[1]);
    assert_eq!(published_ids(world, "r", MemoryStore::new()).await, ids);
}

async fn readers_of_different_names_are_not_each_others_duplicates(world: &World) {
    with_stream(world).await;
    world.send_numbers("s", 2).await;
    let dedup = MemoryStore::new();
    let of_one = published_ids(world, "one", dedup.clone()).await;
    let of_other = published_ids(world, "other", dedup).await;
    assert!(of_one.iter().all(|id| !of_other.contains(id)));
}

async fn the_lag_reaches_past_the_prefetch(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 49).await;
    append(world, "a chunk of its own").await;
    let name = world.unique("r");
    let (service, mut calls) = scripted();
    let reader = from_first(&broker).prefetch(5).checkpoint(&name, MemoryCheckpoints::new());
    let running = read(&broker, reader, service);
    let lag_is = async |lag| {
        within(secs(20), "the lag is right", async || metric("acemq_stream_lag", &[&name]) == lag)
            .await;
    };

    ack_all(&mut calls, 0..10).await;
    lag_is(40.0).await;
    assert_eq!(metric("acemq_stream_active", &[&name]), 1.0);
    ack_all(&mut calls, 10..50).await;
    lag_is(0.0).await;
    running.stop().await;
    assert_eq!(metric("acemq_stream_active", &[&name]), 0.0);
    Page(&prometheus().render()).assert_matches_the_manual(|name| name.starts_with("acemq_stream"));
}

async fn mistakes_are_named_at_the_start(world: &World) {
    world
        .with(
            Topology::new()
                .queue(Queue::stream("s"))
                .queue("quorum")
                .queue(Queue::classic("classic")),
        )
        .await;
    let long = "r".repeat(256);
    for (stream, start, name, kind, words) in [
        ("missing", Start::First, "r", ErrorKind::NotFound, "no such stream"),
        ("quorum", Start::First, "r", ErrorKind::Conflict, "not a stream"),
        ("classic", Start::Next, "r", ErrorKind::Conflict, "not a stream"),
        ("", Start::First, "r", ErrorKind::InvalidInput, "empty"),
        ("s", Start::First, "", ErrorKind::InvalidInput, "the reader's name"),
        ("s", Start::First, "a\0b", ErrorKind::InvalidInput, "the reader's name"),
        ("s", Start::First, &long, ErrorKind::InvalidInput, "the reader's name"),
    ] {
        let broker = world.connect(Shutdown::new()).await;
        let reader = Reader::new(&broker, stream, start).checkpoint(name, MemoryCheckpoints::new());
        let error = reader.run(scripted().0).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
        assert!(broker.shutdown().is_triggered());
    }

    let with_dead_letters = Topology::new().work_queue(Queue::stream("t"), &once());
    let refusal = world.observer().await.declare(with_dead_letters).await.unwrap_err();
    assert!(refusal.to_string().contains("invalid arg 'x-dead-letter-"), "{refusal}");
}

#[tokio::test(start_paused = true)]
async fn the_memory_broker_is_settled_only_when_a_reader_has_finished() {
    let world = World::memory();
    let broker = with_stream(&world).await;
    world.send_numbers("s", 3).await;
    let slow = handler(async || tokio::time::sleep(secs(60)).await);
    let start = tokio::time::Instant::now();
    let running = read(&broker, from_first(&broker), slow);
    world.memory.as_ref().unwrap().settled().await;
    assert_eq!(start.elapsed().as_secs(), 180);
    running.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_in_a_later_stage_outlives_the_earlier_ones() {
    let world = World::memory();
    let broker = with_stream(&world).await;
    let (service, mut calls) = scripted();
    let later = broker.shutdown().next_stage();
    let supervisor = Supervisor::new(&broker).stage(&later).reader(from_first(&broker), service);
    let supervisor = tokio::spawn(supervisor.run());

    let earlier_work = broker.shutdown().hold();
    broker.shutdown().trigger();
    append(&world, "late").await;
    expect(&mut calls, 0).await.ack();
    drop(earlier_work);
    supervisor.await.unwrap().unwrap();
}
