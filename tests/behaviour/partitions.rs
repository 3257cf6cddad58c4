//! Partitioned queues: one name, order for each key, and work for every replica.

use std::collections::{BTreeMap, BTreeSet};

use tower_rabbitmq::{dedup::MemoryStore, memory::Version, replay::Failures, *};

use crate::support::*;

on_both!(
    a_key_has_the_documented_partition_and_what_has_none_goes_to_the_first,
    the_slot_changes_no_other_route,
    keys_of_one_partition_run_side_by_side_and_each_in_order,
    a_new_replica_takes_over_partitions_without_overtaking,
    a_message_that_crashes_the_process_is_the_only_one_that_is_parked,
    bindings_and_delays_carry_the_key,
    failures_status_and_the_handle_see_one_queue,
    another_number_of_partitions_is_refused_and_makes_nothing,
    what_cannot_be_partitioned_is_refused_with_its_remedy,
    after_a_change_of_number_a_replay_finds_the_new_partition,
    a_worker_that_stops_when_idle_first_empties_every_partition,
);

fn change(key: &str, number: usize) -> Outgoing {
    Outgoing::to_exchange("q", "changed", format!("{key} {number}")).ordered_by(key)
}

fn key_and_number(message: &Message) -> (String, usize) {
    let (key, number) = text(message).split_once(' ').unwrap();
    (key.to_owned(), number.parse().unwrap())
}

fn changes(keys: usize, numbers: std::ops::Range<usize>) -> impl Iterator<Item = Outgoing> {
    numbers.flat_map(move |number| (0..keys).map(move |key| change(&key.to_string(), number)))
}

async fn replica(world: &World, worker: Worker<impl Stack + Clone>) -> Running {
    let broker = world.connect(Shutdown::new()).await;
    let task = tokio::spawn(worker.run(&broker));
    broker.subscribed().await.unwrap();
    Running { broker, task }
}

async fn refusal_of(world: &World, worker: Worker<impl Stack + Clone>) -> String {
    worker.run(&world.connect(Shutdown::new()).await).await.unwrap_err().to_string()
}

fn worker(service: &Scripted) -> Worker<impl Stack + Clone + use<>> {
    Worker::new("q", service.clone())
}

async fn a_key_has_the_documented_partition_and_what_has_none_goes_to_the_first(world: &World) {
    world.with(Topology::new().partitioned_queue("q", 16)).await;
    world.send([change("123456789", 0), Outgoing::to_exchange("q", "changed", "no key")]).await;

    // The check value of CRC-32.
    let keyed = world.take_one(&format!("q.partition-{}", 0xcbf4_3926_u32 % 96 % 16)).await;
    let header = |name| keyed.properties().headers.get(name).and_then(HeaderValue::as_i64);
    assert_eq!(header("tower-rabbitmq-key-hash"), Some(0xcbf4_3926));
    assert_eq!(text(&world.take_one("q.partition-0").await), "no key");

    let slot = vec![HeaderValue::from("tower-rabbitmq.the.slot.of.its.key.is.38")];
    world.send([Outgoing::to_exchange("q", "changed", "foreign").header("BCC", slot)]).await;
    assert_eq!(text(&world.take_one("q.partition-6").await), "foreign");
}

async fn the_slot_changes_no_other_route(world: &World) {
    let mut topology = Topology::new().partitioned_queue("q", 16).queue("copied").queue("others");
    for pattern in ["*", "*.*", "*.*.*.*", "#.paid"] {
        topology = topology.bind("others", "amq.topic", pattern);
    }
    let to_partitions = topology::Binding::exchange("q", "amq.topic").key("order.#");
    world.with(topology.bind("copied", "amq.topic", "audit").binding(to_partitions)).await;
    let placed = || Outgoing::to_exchange("amq.topic", "order.was.placed", "body");
    let audit = || vec![HeaderValue::from("audit")];
    world.send([placed().ordered_by("replaced").ordered_by("123456789")]).await;
    assert_eq!(world.depth("others").await, 0);

    let before = placed().header("BCC", audit()).ordered_by("123456789");
    world.send([before, placed().ordered_by("123456789").header("BCC", audit())]).await;
    world.wait_for_depth("copied", 2).await;
    for number in 0..16 {
        world
            .wait_for_depth(&format!("q.partition-{number}"), if number == 6 { 3 } else { 0 })
            .await;
    }
}

async fn keys_of_one_partition_run_side_by_side_and_each_in_order(world: &World) {
    let (service, mut calls) = scripted();
    let running =
        replica(world, worker(&service).partitions(1).retry(RetryPolicy::fixed(2, ms(20)))).await;
    world.send([change("a", 0), change("a", 1)]).await;
    let first = calls.next().await;
    world.send([change("b", 0)]).await;
    assert_eq!(text(&calls.next().await.ack()), "b 0");
    first.fail("once");
    for expected in ["a 0", "a 1"] {
        assert_eq!(text(&calls.next().await.ack()), expected);
    }
    running.stop().await;
}

/// Acks so many, each of which must be the next of its key. Gives the replicas that ran them.
async fn ack_in_order(
    calls: &mut Calls,
    next: &mut BTreeMap<String, usize>,
    count: usize,
) -> BTreeSet<usize> {
    let mut replicas = BTreeSet::new();
    for _ in 0..count {
        let message = calls.next().await.ack();
        let (key, number) = key_and_number(&message);
        let expected = next.entry(key).or_default();
        assert_eq!(number, *expected, "{}", text(&message));
        *expected += 1;
        replicas.insert(*message.extension::<usize>().unwrap());
    }
    replicas
}

async fn hand_over_twice(world: &World) -> BTreeSet<usize> {
    let ((service, mut calls), mut next) = (scripted(), BTreeMap::new());
    let numbered = |replica: usize| {
        worker(&service).partitions(16).layer(tower::util::MapRequestLayer::new(
            move |mut message: Message| {
                message.insert_extension(replica);
                message
            },
        ))
    };
    let first = replica(world, numbered(0)).await;
    world.send(changes(100, 0..12)).await;
    ack_in_order(&mut calls, &mut next, 100).await;
    let second = replica(world, numbered(1)).await;
    let side_by_side = ack_in_order(&mut calls, &mut next, 800).await;
    first.broker.shutdown().trigger();
    ack_in_order(&mut calls, &mut next, 300).await;
    first.stop().await;
    second.stop().await;
    calls.assert_none();
    side_by_side
}

async fn a_new_replica_takes_over_partitions_without_overtaking(world: &World) {
    let shares = hand_over_twice(world).await;
    assert_eq!(shares.len(), if world.is_before_4().await { 1 } else { 2 });
}

#[tokio::test(start_paused = true)]
async fn on_3_13_the_first_replica_keeps_every_partition_and_the_order_holds() {
    let world = World::memory();
    world.memory.as_ref().unwrap().behave_as(Version::V3_13);
    world.run(async |world| assert_eq!(hand_over_twice(world).await, [0].into())).await;
}

async fn a_message_that_crashes_the_process_is_the_only_one_that_is_parked(world: &World) {
    world.with(Topology::new().partitioned_queue("q", 4)).await;
    world.send(changes(8, 0..2)).await;
    let mut finished = BTreeSet::new();
    for crashes in 0.. {
        assert!(crashes <= 12, "it is never parked");
        let (broker, (service, mut calls)) = (world.connect(Shutdown::new()).await, scripted());
        let task = tokio::spawn(worker(&service).partitions(4).run(&broker));
        // The first crashes come before any other message has finished, which makes them all suspects.
        let mut unfinished = Vec::new();
        while finished.len() < 15 {
            let call = calls.next().await;
            if text(&call) == "3 0" {
                break;
            } else if call.delivery_count() < 3 {
                unfinished.push(call);
            } else {
                tokio::time::sleep(ms(20)).await;
                calls.assert_none();
                finished.insert(text(&call.ack()).to_owned());
            }
        }
        if finished.len() == 15 {
            Running { broker, task }.stop().await;
            break;
        }
        task.abort();
        for number in 0..4 {
            world.resting_depth(&format!("q.partition-{number}")).await;
        }
    }
    assert_eq!(text(&world.take_one("q.parked").await), "3 0");
}

async fn bindings_and_delays_carry_the_key(world: &World) {
    let (service, mut calls) = scripted();
    let broker = world.with(Topology::new().delay_queues()).await;
    let task = tokio::spawn(worker(&service).partitions(16).bind("shop", "order.*").run(&broker));
    broker.subscribed().await.unwrap();
    let placed = || Outgoing::to_exchange("shop", "order.placed", "body").ordered_by("123456789");
    for message in [placed(), placed().delay(secs(1))] {
        world.send([message]).await;
        let message = calls.next().await.ack();
        assert_eq!(message.source().queue(), "q.partition-6");
        assert_eq!(message.envelope().routing_key(), "order.placed");
    }
    Running { broker, task }.stop().await;
}

async fn failures_status_and_the_handle_see_one_queue(world: &World) {
    let (service, mut calls) = scripted();
    let broker = world.connect(Shutdown::new()).await;
    let supervisor = Supervisor::new(&broker).worker(worker(&service).partitions(4).retry(once()));
    let handles = supervisor.handle().consumers();
    let task = tokio::spawn(supervisor.run());
    broker.subscribed().await.unwrap();
    let [handle] = &handles[..] else { panic!("{handles:?}") };
    assert_eq!(handle.queue(), "q");

    world.send(changes(8, 0..1)).await;
    let running = calls.take(8).await;
    eventually("all count as running", async || handle.status().running == 8).await;
    let where_of =
        |message: Message| (text(&message).to_owned(), message.source().queue().to_owned());
    let failed: BTreeMap<_, _> =
        running.into_iter().map(|call| where_of(call.fail("no"))).collect();
    assert!(BTreeSet::from_iter(failed.values()).len() > 1);
    world.wait_for_depth("q.dlq", 8).await;

    handle.pause();
    let health = Health::new(&broker).report().await;
    assert_eq!(health.detail(), r#""q": paused by the application"#);
    handle.resume();

    let failures = Failures::of(world.observer().await, "q").risk_delivery_limit(true);
    let status = failures.status(&once()).await.unwrap();
    let rows: Vec<_> = status
        .iter()
        .map(|(name, it)| (&**name, it.unwrap().messages, it.unwrap().consumers))
        .collect();
    assert_eq!(rows, [("q", 0, 1), ("q.dlq", 8, 0), ("q.parked", 0, 0)]);
    assert_eq!(failures.replay().await.unwrap().matched, 8);
    let again = calls.take(8).await.into_iter().map(Call::ack);
    let again = again.inspect(|it| assert_eq!(it.envelope().routing_key(), "changed"));
    assert_eq!(again.map(where_of).collect::<BTreeMap<_, _>>(), failed);

    let report = Running { broker, task }.stop().await;
    assert_eq!(report.queues().iter().map(|it| &*it.queue).collect::<Vec<_>>(), ["q"]);
}

async fn another_number_of_partitions_is_refused_and_makes_nothing(world: &World) {
    let (service, _calls) = scripted();
    world.with(Topology::new().partitioned_queue("q", 3)).await;
    for (count, declares) in [(2, true), (4, true), (2, false), (4, false)] {
        let worker = worker(&service).partitions(count).consumer(move |it| it.declare(declares));
        let refusal = refusal_of(world, worker).await;
        assert!(refusal.contains(&format!("not with {count} partitions")), "{refusal}");
    }
    let refusal = refusal_of(world, worker(&service)).await;
    assert!(refusal.contains("add `partitions(3)`"), "{refusal}");
    assert_eq!((world.status("q.partition-3").await, world.status("q").await), (None, None));
    replica(world, worker(&service).partitions(3).consumer(|it| it.declare(false)))
        .await
        .stop()
        .await;
}

async fn what_cannot_be_partitioned_is_refused_with_its_remedy(world: &World) {
    let (service, _calls) = scripted();
    world.with(Topology::new().queue("whole")).await;
    let of = |queue: Queue| Worker::new(queue, service.clone());
    for (worker, words) in [
        (of("q".into()).partitions(0), "from 1 to 96"),
        (of("q".into()).partitions(97), "from 1 to 96"),
        (of(Queue::classic("q")).partitions(2), "quorum queues"),
        (of("q".into()).partitions(2).order_by(|it| text(it).to_owned()), "leave out `order_by`"),
        (of("q".into()).partitions(2).bind("q", "#"), "give the worker another"),
        (of("whole".into()).partitions(2), "exists as one queue"),
    ] {
        let refusal = refusal_of(world, worker).await;
        assert!(refusal.contains(words), "{refusal}");
    }
    assert_eq!(world.status("q.partition-0").await, None);
}

async fn after_a_change_of_number_a_replay_finds_the_new_partition(world: &World) {
    let ((service, mut calls), store) = (scripted(), MemoryStore::new());
    let with = |count| {
        worker(&service).partitions(count).retry(once()).layer(DedupLayer::new(store.clone()))
    };
    let (done, failing) = (change("123456789", 0), change("123456789", 1));
    let before = replica(world, with(16)).await;
    world.send([done.clone(), failing]).await;
    calls.next().await.ack();
    assert_eq!(calls.next().await.fail("no").source().queue(), "q.partition-6");
    world.wait_for_depth("q.dlq", 1).await;
    before.stop().await;

    let operator = world.observer().await;
    for exchange in ["q", "q.partitions-16"] {
        operator.delete_exchange(exchange).await.unwrap();
    }
    let after = replica(world, with(3)).await;
    world.send([done]).await;
    Failures::of(operator, "q").risk_delivery_limit(true).replay().await.unwrap();
    let replayed = calls.next().await.ack();
    assert_eq!((text(&replayed), replayed.source().queue()), ("123456789 1", "q.partition-2"));
    after.stop().await;
}

async fn a_worker_that_stops_when_idle_first_empties_every_partition(world: &World) {
    let (service, mut calls) = scripted();
    let broker = world.with(Topology::new().partitioned_queue("q", 4)).await;
    world.send(changes(20, 0..5)).await;
    let task = tokio::spawn(
        worker(&service).partitions(4).consumer(Consumer::stop_when_empty).run(&broker),
    );
    for _ in 0..100 {
        calls.next().await.ack();
    }
    assert_eq!(task.await.unwrap().unwrap().requeued(), 0);
}
