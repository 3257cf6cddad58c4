//! Lost connections, retention, and streams that are made again.

use tower_rabbitmq::{stream::*, *};

use crate::{
    support::proxy::{Link, Proxy},
    *,
};

on_both!(
    a_lost_connection_repeats_and_skips_nothing,
    a_reader_of_the_next_message_misses_none_in_an_outage,
    what_retention_removed_in_an_outage_is_reported,
    the_offset_that_a_new_segment_uses_up_is_no_loss,
    a_place_past_the_end_shows_in_health_until_the_stream_is_there,
    a_start_that_retention_has_passed_is_reported,
    a_stream_that_was_made_again_and_is_longer_stops_the_reader,
    a_stream_that_was_made_again_and_is_shorter_shows_in_health,
);

/// A connection that the test can take away for a while.
struct Flaky<'a> {
    world: &'a World,
    proxy: Option<Proxy>,
    broker: Broker,
}

impl<'a> Flaky<'a> {
    async fn connect(world: &'a World) -> Self {
        let proxy = match world.memory {
            Some(_) => None,
            None => Some(Proxy::to(world.address()).await),
        };
        let url = proxy.as_ref().map_or(world.url.clone(), |proxy| world.url_at(&proxy.address));
        Self { world, proxy, broker: Broker::connect(&url, &Shutdown::new()).await.unwrap() }
    }

    /// The memory broker has one door for all, so there the reader is only kept from subscribing.
    async fn away_during(&self, work: impl Future<Output = ()>) {
        let mut events = self.broker.events();
        self.proxy.iter().for_each(|proxy| proxy.set(Link::Down));
        if let Some(memory) = &self.world.memory {
            self.world.observer().await;
            memory.cancel_consumers("s");
        }
        next_event(&mut events, |event| matches!(event, Event::SubscriptionLost { .. })).await;
        work.await;
        self.proxy.iter().for_each(|proxy| proxy.set(Link::Up));
    }
}

async fn a_lost_connection_repeats_and_skips_nothing(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 60).await;
    let mut events = broker.events();
    let (service, mut calls) = scripted();
    let running = read(&broker, from_first(&broker).prefetch(8), service);
    for offset in 0..60 {
        let call = expect(&mut calls, offset).await;
        if offset % 20 == 0 {
            world.cut_connections().await;
            next_event(&mut events, |event| matches!(event, Event::Resubscribed { .. })).await;
        }
        call.ack();
    }
    assert!(!running.stop().await.in_doubt());
}

async fn a_reader_of_the_next_message_misses_none_in_an_outage(world: &World) {
    with_stream(world).await;
    // First on an empty stream, and then on one that has messages.
    for written in [0, 1] {
        let flaky = Flaky::connect(world).await;
        let (service, mut calls) = scripted();
        let running = read(&flaky.broker, Reader::new(&flaky.broker, "s", Start::Next), service);
        flaky.broker.subscribed().await.unwrap();
        flaky.away_during(append(world, "in the outage")).await;
        expect(&mut calls, written).await.ack();
        running.stop().await;
    }
}

async fn with_short_stream(world: &World) {
    let stream = Queue::stream("s").max_bytes(4000).segment_bytes(1000);
    world.with(Topology::new().queue(stream)).await;
}

async fn overflow(world: &World) {
    for _ in 0..20 {
        append(world, &"x".repeat(1000)).await;
    }
}

async fn retention_has_run(world: &World) {
    let oldest = async || offset(&first_from(world, Start::First).await);
    eventually("retention has run", async || oldest().await > 10).await;
}

async fn missed(events: &mut Events) -> std::ops::Range<u64> {
    match next_event(events, |event| matches!(event, Event::OffsetsMissed { .. })).await {
        Event::OffsetsMissed { offsets, .. } => offsets,
        _ => unreachable!(),
    }
}

async fn what_retention_removed_in_an_outage_is_reported(world: &World) {
    with_short_stream(world).await;
    append(world, "read in time").await;
    let flaky = Flaky::connect(world).await;
    let mut events = flaky.broker.events();
    let name = world.unique("r");
    let (service, mut calls) = scripted();
    let reader = from_first(&flaky.broker).checkpoint(&name, MemoryCheckpoints::new());
    let running = read(&flaky.broker, reader, service);
    expect(&mut calls, 0).await.ack();

    let filling = async {
        overflow(world).await;
        retention_has_run(world).await;
    };
    flaky.away_during(filling).await;
    let oldest = offset(&calls.next().await.ack());
    assert_eq!(missed(&mut events).await, 1..oldest);
    assert_eq!(metric("acemq_stream_missed_total", &[&name]), (oldest - 1) as f64);
    degraded_with(&Health::new(&flaky.broker), &["retention removed offsets 1 to"]).await;
    append(world, "the end").await;
    while text(&calls.next().await.ack()) != "the end" {}
    running.stop().await;
}

async fn the_offset_that_a_new_segment_uses_up_is_no_loss(world: &World) {
    with_short_stream(world).await;
    let broker = world.connect(Shutdown::new()).await;
    let (service, mut calls) = scripted();
    let running = read(&broker, from_first(&broker), service);
    // Retention soon removes what lies before each gap, as it would if the gap were its doing.
    for expected in (0..40).step_by(2) {
        append(world, &"x".repeat(1000)).await;
        expect(&mut calls, expected).await.ack();
    }
    assert_quiet(world, &mut calls).await;
    let report = Health::new(&broker).report().await;
    assert_eq!(report.status(), HealthStatus::Up, "{report:?}");
    running.stop().await;
}

async fn a_place_past_the_end_shows_in_health_until_the_stream_is_there(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 2).await;
    let (service, mut calls) = scripted();
    let running = read(&broker, Reader::new(&broker, "s", Start::Offset(5)), service);
    degraded_with(&Health::new(&broker), &["does not have offset 4"]).await;
    if world.is_paused() {
        tokio::time::sleep(secs(3600)).await;
    }
    world.send_numbers("s", 4).await;
    expect(&mut calls, 5).await.ack();
    assert_eq!(Health::new(&broker).report().await.status(), HealthStatus::Up);
    running.stop().await;
}

async fn a_start_that_retention_has_passed_is_reported(world: &World) {
    with_short_stream(world).await;
    overflow(world).await;
    retention_has_run(world).await;
    let broker = world.connect(Shutdown::new()).await;
    let mut events = broker.events();
    let running = read(&broker, Reader::new(&broker, "s", Start::Offset(3)), handler(async || {}));
    assert_eq!(missed(&mut events).await.start, 3);
    running.stop().await;
}

/// Reads five messages, makes the stream again with `length` others, and starts the reader again.
async fn made_again(world: &World, length: usize) -> (Running, Calls) {
    let store = MemoryCheckpoints::new();
    let begin = async |length| {
        let broker = with_stream(world).await;
        world.send_numbers("s", length).await;
        let (service, calls) = scripted();
        (read(&broker, from_first(&broker).checkpoint("r", store.clone()), service), calls)
    };
    let (running, mut calls) = begin(5).await;
    ack_all(&mut calls, 0..5).await;
    running.stop().await;
    world.delete_queue("s").await;
    begin(length).await
}

async fn a_stream_that_was_made_again_and_is_longer_stops_the_reader(world: &World) {
    let (running, mut calls) = made_again(world, 10).await;
    let error = running.task.await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Conflict);
    assert!(error.to_string().contains("offset 4, and the stream holds another"), "{error}");
    calls.assert_none();
}

async fn a_stream_that_was_made_again_and_is_shorter_shows_in_health(world: &World) {
    let (running, mut calls) = made_again(world, 2).await;
    degraded_with(&Health::new(&running.broker), &["does not have offset 4"]).await;
    // Left alone, it gives up only after a minute.
    if !world.is_paused() {
        world.send_numbers("s", 10).await;
    }
    let error = running.task.await.unwrap().unwrap_err();
    assert!(error.to_string().contains("deleted and made again"), "{error}");
    calls.assert_none();
}

#[tokio::test(start_paused = true)]
async fn a_gap_that_may_hide_a_compressed_batch_stops_the_reader_before_it() {
    let world = World::memory();
    let broker = with_stream(&world).await;
    let store = MemoryCheckpoints::new();
    for gap in [1, 50] {
        append(&world, "a").await;
        world.memory.as_ref().unwrap().skip_offsets("s", gap);
    }
    append(&world, "a").await;
    for before_the_gap in [&[0, 2][..], &[]] {
        let (service, mut calls) = scripted();
        let running = read(&broker, from_first(&broker).checkpoint("r", store.clone()), service);
        ack_all(&mut calls, before_the_gap.iter().copied()).await;
        let ended = tokio::time::timeout(secs(10), running.task).await.expect("it reads on");
        let error = ended.unwrap().unwrap_err().to_string();
        assert!(error.contains("offsets 3 to 52") && error.contains("allow_gaps"), "{error}");
        down_with(&Health::new(&broker), "offsets 3 to 52").await;
        calls.assert_none();
    }
}

#[tokio::test(start_paused = true)]
async fn offsets_that_never_held_a_message_are_no_loss_where_gaps_are_allowed() {
    let world = World::memory();
    let broker = with_stream(&world).await;
    let (service, mut calls) = scripted();
    let running = read(&broker, from_first(&broker).allow_gaps(true), service);
    for offset in [0, 4, 8] {
        append(&world, "a").await;
        world.memory.as_ref().unwrap().skip_offsets("s", 3);
        expect(&mut calls, offset).await.ack();
        world.cut_connections().await;
    }
    assert_quiet(&world, &mut calls).await;
    assert_eq!(Health::new(&broker).report().await.status(), HealthStatus::Up);
    running.stop().await;
}

#[tokio::test(start_paused = true)]
async fn retention_that_overtakes_a_slow_reader_is_reported() {
    let world = World::memory();
    let stream = Queue::stream("s").max_age(secs(60)).segment_bytes(1);
    let broker = world.with(Topology::new().queue(stream)).await;
    world.send_numbers("s", 10).await;
    let mut events = broker.events();
    let (service, mut calls) = scripted();
    let running = read(&broker, from_first(&broker).prefetch(1), service);

    let slow = expect(&mut calls, 0).await;
    tokio::time::sleep(secs(61)).await;
    append(&world, "the only one left").await;
    slow.ack();
    ack_all(&mut calls, [2, 4, 20]).await;
    assert_eq!(missed(&mut events).await, 5..20);
    running.stop().await;
}
