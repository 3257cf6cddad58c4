use tower_rabbitmq::{body::*, replay::Failures};

use super::*;

/// Runs each test on the memory broker and store, under paused time, and on RabbitMQ and PostgreSQL.
macro_rules! on_each_store {
    ($($test:ident),* $(,)?) => {
        mod memory {$(
            #[tokio::test(start_paused = true)]
            async fn $test() {
                super::World::memory().run(async |world| super::$test(world, super::MemorySagas::new()).await).await;
            }
        )*}
        mod postgres {$(
            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs RabbitMQ and PostgreSQL: run scripts/test"]
            async fn $test() {
                let test = async |world: &super::World| super::$test(world, super::PgSagas::new(super::database(world).await)).await;
                super::World::rabbitmq().await.run(test).await;
            }
        )*}
    };
}

on_each_store!(
    starters_at_once_make_one_instance_and_the_next_starts_it_if_the_first_fails,
    nothing_of_a_step_is_published_before_its_commit_or_after_its_failure,
    a_message_before_its_starter_or_during_its_commit_is_held_and_woken,
    a_message_whose_starter_never_comes_is_a_dead_letter_that_says_so_and_can_be_replayed,
    not_yet_holds_a_message_until_the_state_changes,
    held_messages_are_woken_in_the_order_in_which_they_came,
    in_partitions_timers_and_held_messages_keep_their_key_through_a_change_of_number,
    a_step_can_answer_a_request,
    deduplication_around_a_saga_is_refused,
    duplicates_run_once_at_once_while_held_and_after_the_end,
    a_timer_fires_once_and_not_if_it_was_cancelled_or_replaced_while_on_its_way,
    a_reply_and_a_timer_together_have_one_winner_and_a_late_reply_is_answered,
    a_timer_of_an_earlier_instance_does_not_reach_the_next,
    a_timer_that_always_fails_is_a_dead_letter_and_delays_no_other,
    an_old_release_leaves_newer_state_and_unknown_timers_to_the_new_one,
    a_state_that_cannot_be_read_parks_the_message_and_stays,
    an_instances_messages_leave_in_order_with_several_relays,
    an_instance_holds_only_so_many_messages,
    a_key_may_be_huge_or_hold_a_nul,
    an_encrypted_message_is_held_and_its_step_published_encrypted,
    a_handlers_mistakes_and_what_it_cannot_place_are_set_aside_with_their_reasons,
);

async fn starters_at_once_make_one_instance_and_the_next_starts_it_if_the_first_fails(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let replicas = [
        replica(world, saga(&store, &service)).await,
        replica(world, saga(&store, &service)).await,
    ];
    world.send([(); 6].map(|()| begin("a"))).await;
    calls.next().await.answer(Outcome::reject("no"));
    let starter = calls.next().await;
    assert_eq!((starter.count(), starter.attempt()), (None, 1));
    starter.step(Step::to(Count(1))).await;
    world.wait_for_depth("q", 0).await;

    let next = call_of(world, &mut calls, add("a")).await;
    assert_eq!(next.count(), Some(1));
    next.ack();
    for replica in replicas {
        replica.stop().await;
    }
    calls.assert_none();
    assert_eq!(world.depth("q.dlq").await, 1);
}

async fn nothing_of_a_step_is_published_before_its_commit_or_after_its_failure(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let running = replica(world, saga(&store, &service)).await;
    let failing = Step::to(Count(7)).publish(out("failed")).timer("unknown", ms(1));
    call_of(world, &mut calls, begin("a")).await.step(failing).await;
    call_of(world, &mut calls, begin("a")).await.step(Step::to(Count(1)).publish(reply("a"))).await;
    let answer = calls.next().await;
    assert_eq!(answer.count(), Some(1));
    answer.answer(Outcome::ack().and_publish(out("plain")));
    assert_eq!(text(&world.take_one("out").await), "plain");
    running.stop().await;
}

async fn a_message_before_its_starter_or_during_its_commit_is_held_and_woken(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let first =
        run(world, saga(&store, &service).subscribe("shop").worker("q").concurrency(1)).await;
    world.send([Outgoing::event("shop", Add("a".into()))]).await;
    let starter = call_of(world, &mut calls, begin("a")).await;
    let second = replica(world, saga(&store, &service)).await;
    world.send([reply("a"), reply("a")]).await;
    starter.step(Step::to(Count(1))).await;

    let mut keys = Vec::new();
    for count in 1..=3 {
        let call = calls.next().await;
        assert_eq!((call.count(), call.attempt()), (Some(count), 1));
        keys.push(call.envelope().routing_key().to_owned());
        call.step(Step::to(Count(count + 1))).await;
    }
    keys.sort();
    assert_eq!(keys, ["Add", "q", "q"]);
    first.stop().await;
    second.stop().await;
    assert_none_set_aside(world).await;
}

async fn a_message_whose_starter_never_comes_is_a_dead_letter_that_says_so_and_can_be_replayed(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let impatient = replica(world, saga(&store, &service).hold_for(ms(300))).await;
    world.send([add("a")]).await;
    world.wait_for_depth("q.dlq", 1).await;
    impatient.stop().await;

    let running = run(world, saga(&store, &service).worker("q").concurrency(1)).await;
    let failures = Failures::of(world.observer().await, "q").risk_delivery_limit(true);
    let filter =
        tower_rabbitmq::replay::Filter::new().reason(r#"its instance of "count" to start"#);
    assert_eq!(failures.filter(filter).replay().await.unwrap().matched, 1);
    call_of(world, &mut calls, begin("a")).await.step(Step::to(Count(1))).await;
    assert!(calls.next().await.ack().envelope().replay_count() == 1);
    running.stop().await;
}

async fn not_yet_holds_a_message_until_the_state_changes(world: &World, store: impl SagaStore) {
    let (service, mut calls) = scripted();
    let running = replica(world, saga(&store, &service)).await;
    call_of(world, &mut calls, begin("a")).await.step(Step::to(Count(1))).await;
    call_of(world, &mut calls, reply("a"))
        .await
        .step(Step::<Count>::not_yet().publish(out("early")))
        .await;
    call_of(world, &mut calls, add("a")).await.step(Step::to(Count(1))).await;
    call_of(world, &mut calls, add("a")).await.step(Step::to(Count(2))).await;
    let again = calls.next().await;
    assert!(again.is::<Reply>() && (again.count(), again.attempt()) == (Some(2), 1));
    again.step(Step::<Count>::stay().publish(out("in time"))).await;
    assert_eq!(text(&world.take_one("out").await), "in time");
    running.stop().await;
}

async fn held_messages_are_woken_in_the_order_in_which_they_came(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let running =
        run(world, saga(&store, &service).worker("q").consumer(|it| it.prefetch(1))).await;
    world.send((0..10).map(|number| add("a").id(number))).await;
    call_of(world, &mut calls, begin("a")).await.step(Step::to(Count(1))).await;
    for number in 0..10 {
        assert_eq!(calls.next().await.ack().envelope().id(), number.to_string());
    }
    running.stop().await;
}

async fn in_partitions_timers_and_held_messages_keep_their_key_through_a_change_of_number(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let with = |count| saga(&store, &service).worker("q").partitions(count);
    let keyed = |mut message: Outgoing| {
        message.set_address("q", "key");
        message.ordered_by("123456789")
    };
    let before = run(world, with(8)).await;
    call_of(world, &mut calls, keyed(begin("a")))
        .await
        .step(Step::to(Count(1)).timer("t", secs(2)))
        .await;
    call_of(world, &mut calls, keyed(add("a"))).await.step(Step::<Count>::not_yet()).await;
    before.stop().await;
    let operator = world.observer().await;
    for exchange in ["q", "q.partitions-8"] {
        operator.delete_exchange(exchange).await.unwrap();
    }
    operator.delete_queue("q.partition-6").await.unwrap();
    world.with(Topology::new().partitioned_queue("q", 3)).await;

    let after = run(world, with(3)).await;
    for is_the_timer in [true, false] {
        let call = calls.next().await;
        assert_eq!((call.is_a_timer(), call.source().queue()), (is_the_timer, "q.partition-2"));
        call.step(Step::to(Count(2))).await;
    }
    after.stop().await;
}

async fn a_step_can_answer_a_request(world: &World, store: impl SagaStore) {
    let (service, mut calls) = scripted();
    let running = run(world, saga(&store, &service).worker("q").replies()).await;
    let mut request = begin("a");
    request.properties_mut().reply_to = Some("out".to_owned());
    call_of(world, &mut calls, request)
        .await
        .step(Step::to(Count(1)).publish(Outgoing::unaddressed("begun")))
        .await;
    assert_eq!(text(&world.take_one("out").await), "begun");
    running.stop().await;
}

async fn deduplication_around_a_saga_is_refused(world: &World, store: impl SagaStore) {
    let (service, _calls) = scripted();
    let running = run(
        world,
        saga(&store, &service).worker("q").layer(DedupLayer::new(dedup::MemoryStore::new())),
    )
    .await;
    world.send([add("a")]).await;
    let refusal = running.task.await.unwrap().unwrap_err().to_string();
    assert!(refusal.contains("deduplication"), "{refusal}");
}

async fn duplicates_run_once_at_once_while_held_and_after_the_end(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let running = run(world, saga(&store, &service).worker("q").concurrency(1)).await;
    let (starter, early, last) = (begin("a"), add("a"), reply("a"));
    world.send([early.clone(), early.clone(), starter.clone(), starter.clone()]).await;
    calls.next().await.step(Step::to(Count(1))).await;
    let woken = calls.next().await;
    assert!(woken.is::<Add>());
    woken.step(Step::to(Count(2))).await;
    call_of(world, &mut calls, last.clone()).await.step(Step::end(Count(3))).await;

    world.send([starter, early, last, begin("a"), add("a")]).await;
    let after_the_end = call_of(world, &mut calls, reply("a")).await;
    assert_eq!(after_the_end.count(), Some(3));
    after_the_end.step(Step::to(Count(4))).await;
    world.send([add("a")]).await;
    call_of(world, &mut calls, begin("b")).await.ack();
    running.stop().await;
    assert_none_set_aside(world).await;
    metric_names::Page(&prometheus().render())
        .assert_matches_the_manual(|name| name.starts_with("acemq_saga"));
}

/// Gives a running call on `key`, and by then the timer's message is with the consumer, behind that call.
async fn with_a_timer_on_its_way(
    world: &World,
    calls: &mut Calls,
    handle: &control::ConsumerHandle,
    key: &str,
) -> Call {
    let starter = call_of(world, calls, begin(key)).await;
    world.send([reply(key)]).await;
    eventually("the reply waits", async || handle.status().running == 2).await;
    starter.step(Step::to(Count(1)).timer("t", ms(1))).await;
    let reply = calls.next().await;
    eventually("the timer waits", async || handle.status().running == 2).await;
    reply
}

async fn with_handle(
    world: &World,
    saga: Saga<Count, impl SagaStore>,
) -> (Running, control::ConsumerHandle) {
    let broker = world.with(Topology::new().queue("out")).await;
    let supervisor = Supervisor::new(&broker).worker(saga.worker("q"));
    let handle = supervisor.handle().consumer("q").unwrap();
    let task = tokio::spawn(supervisor.run());
    broker.subscribed().await.unwrap();
    (Running { broker, task }, handle)
}

async fn a_timer_fires_once_and_not_if_it_was_cancelled_or_replaced_while_on_its_way(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let (running, handle) = with_handle(world, saga(&store, &service)).await;
    for (key, step) in
        [("a", Step::<Count>::stay().cancel("t")), ("b", Step::stay().timer("t", secs(3600)))]
    {
        with_a_timer_on_its_way(world, &mut calls, &handle, key).await.step(step).await;
        call_of(world, &mut calls, add(key)).await.step(Step::<Count>::stay()).await;
    }

    let asked = format::now();
    call_of(world, &mut calls, add("b")).await.step(Step::to(Count(5)).timer("t", ms(400))).await;
    let timer = calls.next().await;
    assert!(timer.is_a_timer() && timer.count() == Some(5) && format::now() >= asked + ms(390));
    let duplicate = Outgoing::raw("", "q", timer.properties().clone(), timer.body().clone());
    timer.step(Step::<Count>::stay()).await;
    world.send([duplicate]).await;
    call_of(world, &mut calls, add("b")).await.ack();
    running.stop().await;
    calls.assert_none();
}

async fn a_reply_and_a_timer_together_have_one_winner_and_a_late_reply_is_answered(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let (running, handle) = with_handle(world, saga(&store, &service)).await;
    with_a_timer_on_its_way(world, &mut calls, &handle, "a").await.step(Step::end(Count(2))).await;

    call_of(world, &mut calls, begin("b")).await.step(Step::to(Count(1)).timer("t", ms(1))).await;
    let timer = calls.next().await;
    world.send([reply("b")]).await;
    assert!(timer.is_a_timer() && timer.count() == Some(1));
    timer.step(Step::end(Count(9))).await;
    let late = calls.next().await;
    assert_eq!(late.count(), Some(9));
    late.answer(Outcome::ack().and_publish(out("refund")));
    assert_eq!(text(&world.take_one("out").await), "refund");
    running.stop().await;
    calls.assert_none();
}

async fn a_timer_of_an_earlier_instance_does_not_reach_the_next(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let running =
        run(world, saga(&store, &service).keep_ended(ms(1)).worker("q").concurrency(1)).await;
    call_of(world, &mut calls, begin("a")).await.step(Step::to(Count(1)).timer("t", ms(1))).await;
    let timer = calls.next().await;
    let stale = Outgoing::raw("", "q", timer.properties().clone(), timer.body().clone());
    timer.step(Step::end(Count(2))).await;
    let ended = format::now();
    eventually("its time is over", async || format::now() > ended + ms(50)).await;

    let starter = call_of(world, &mut calls, begin("a")).await;
    assert_eq!(starter.count(), None);
    starter.step(Step::to(Count(10)).timer("t", secs(3600))).await;
    world.send([stale]).await;
    assert_eq!(call_of(world, &mut calls, add("a")).await.ack().envelope().attempt(), 1);
    running.stop().await;
}

async fn a_timer_that_always_fails_is_a_dead_letter_and_delays_no_other(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let running = replica(world, saga(&store, &service)).await;
    call_of(world, &mut calls, begin("a")).await.step(Step::to(Count(1)).timer("t", ms(1))).await;
    let failing = calls.next().await;
    call_of(world, &mut calls, begin("b")).await.step(Step::to(Count(2)).timer("t", ms(1))).await;
    let other = calls.next().await;
    assert_eq!(other.count(), Some(2));
    other.step(Step::end(Count(2))).await;
    failing.fail("no");
    calls.next().await.fail("no");
    world.wait_for_depth("q.dlq", 1).await;

    Failures::of(world.observer().await, "q").risk_delivery_limit(true).replay().await.unwrap();
    let replayed = calls.next().await;
    assert!(replayed.is_a_timer() && replayed.count() == Some(1));
    replayed.ack();
    running.stop().await;
}

#[derive(Deserialize, Serialize)]
struct NextCount {
    count: u32,
}

impl SagaState for NextCount {
    const NAME: &str = "count";
    const VERSION: u16 = 2;

    fn upgrade(from_version: u16, state: serde_json::Value) -> Result<Self, BoxError> {
        assert_eq!(from_version, 1);
        Ok(Self { count: serde_json::from_value(state)? })
    }
}

async fn an_old_release_leaves_newer_state_and_unknown_timers_to_the_new_one(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let newer =
        || saga_of::<NextCount, _>(store.clone(), &service).on_timer("new", service.clone());
    let count_of = |call: &Call| Current::<NextCount>::from_message(call, &()).unwrap().0.count;
    let old = replica(world, saga(&store, &service)).await;
    for key in ["a", "b"] {
        call_of(world, &mut calls, begin(key)).await.step(Step::to(Count(1))).await;
    }
    old.stop().await;

    let new = replica(world, newer()).await;
    let upgraded = call_of(world, &mut calls, add("a")).await;
    assert_eq!(count_of(&upgraded), 1);
    upgraded.step(Step::to(NextCount { count: 2 })).await;
    let arming = call_of(world, &mut calls, add("b")).await;
    new.broker.shutdown().trigger();
    arming.step(Step::<NextCount>::stay().timer("new", ms(1))).await;
    new.stop().await;

    let rolled_back = replica(world, saga(&store, &service)).await;
    world.send([add("a")]).await;
    degraded_with(&Health::new(&rolled_back.broker), &["a newer release", "does not know"]).await;
    assert_eq!(call_of(world, &mut calls, add("b")).await.ack().envelope().attempt(), 1);
    rolled_back.stop().await;

    let new = replica(world, newer()).await;
    let mut waited = Vec::new();
    for _ in 0..2 {
        let call = calls.next().await;
        waited.push((call.is_a_timer(), count_of(&call), call.attempt()));
        call.ack();
    }
    waited.sort();
    assert_eq!(waited, [(false, 2, 1), (true, 1, 1)]);
    new.stop().await;
}

async fn a_state_that_cannot_be_read_parks_the_message_and_stays(
    world: &World,
    store: impl SagaStore,
) {
    #[derive(Deserialize, Serialize)]
    struct Text(String);
    impl SagaState for Text {
        const NAME: &str = "count";
    }
    let (service, mut calls) = scripted();
    let as_text = || saga_of::<Text, _>(store.clone(), &service);
    let writer = replica(world, as_text()).await;
    call_of(world, &mut calls, begin("a")).await.step(Step::to(Text("s3cr3t\0".into()))).await;
    writer.stop().await;

    let reader = replica(world, saga(&store, &service)).await;
    world.send([add("a")]).await;
    let parked = world.take_one("q.parked").await;
    let reason = parked.envelope().error().unwrap();
    assert!(reason.contains("cannot be read") && !reason.contains("s3cr3t"), "{reason}");
    reader.stop().await;

    let writer = replica(world, as_text()).await;
    let call = call_of(world, &mut calls, add("a")).await;
    assert_eq!(Current::<Text>::from_message(&call.ack(), &()).unwrap().0.0, "s3cr3t\0");
    writer.stop().await;
}

async fn an_instances_messages_leave_in_order_with_several_relays(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let replicas = [
        replica(world, saga(&store, &service)).await,
        replica(world, saga(&store, &service)).await,
    ];
    let charge = Outgoing::to_queue("missing", "charge");
    call_of(world, &mut calls, begin("a")).await.step(Step::to(Count(1)).publish(charge)).await;
    for number in 0..10 {
        call_of(world, &mut calls, add("a"))
            .await
            .step(Step::<Count>::stay().publish(out(&number.to_string())))
            .await;
    }
    call_of(world, &mut calls, begin("b"))
        .await
        .step(Step::to(Count(1)).publish(out("another's")))
        .await;
    assert_eq!(text(&world.take_one("out").await), "another's");

    world.with(Topology::new().queue("missing")).await;
    world.wait_for_depth_within(secs(70), "missing", 1).await;
    assert!(
        world.take("out", 10).await.iter().map(text).eq((0..10).map(|number| number.to_string()))
    );
    for replica in replicas {
        replica.stop().await;
    }
}

async fn an_instance_holds_only_so_many_messages(world: &World, store: impl SagaStore) {
    let (service, mut calls) = scripted();
    let running = replica(world, saga(&store, &service)).await;
    world.send((0..103).map(|_| add("a"))).await;
    for dead_letter in world.take("q.dlq", 3).await {
        assert!(dead_letter.envelope().error().unwrap().contains("holds 100 messages"));
    }
    call_of(world, &mut calls, begin("a")).await.step(Step::to(Count(0))).await;
    for count in 0..100 {
        let call = calls.next().await;
        assert_eq!(call.count(), Some(count));
        call.step(Step::to(Count(count + 1))).await;
    }
    running.stop().await;
}

async fn a_key_may_be_huge_or_hold_a_nul(world: &World, store: impl SagaStore) {
    let (service, mut calls) = scripted();
    let running = replica(world, saga(&store, &service)).await;
    let long: String = (0..20_000).map(|number| number.to_string()).collect();
    for (count, key) in (0..).zip(["", "\0", "\u{fffd}", &format!("{long}a"), &format!("{long}b")])
    {
        world.send([add(key)]).await;
        call_of(world, &mut calls, begin(key))
            .await
            .step(Step::to(Count(count)).timer("t", ms(1)))
            .await;
        for _ in ["the held message", "the timer"] {
            let call = calls.next().await;
            assert_eq!(call.count(), Some(count));
            call.step(Step::<Count>::stay()).await;
        }
    }
    running.stop().await;
    assert_none_set_aside(world).await;
}

pub(super) fn encryption() -> BodyLayer {
    BodyLayer::new()
        .encryption(EncryptionLayer::new(Keyring::new(Key::from_bytes("k", [7; 32]).unwrap())))
}

async fn an_encrypted_message_is_held_and_its_step_published_encrypted(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let running =
        run(world, saga(&store, &service).worker("q").bodies(encryption()).concurrency(1)).await;
    for message in [add("s3cr3t"), begin("s3cr3t")] {
        world.send([encryption().encode(message).await.unwrap()]).await;
    }
    calls.next().await.step(Step::to(Count(1))).await;
    let woken = calls.next().await;
    assert_eq!(text(&woken), r#""s3cr3t""#);
    woken.step(Step::<Count>::stay().publish(out("s3cr3t")).timer("t", ms(1))).await;
    calls.next().await.ack();
    assert!(!raw::contains(world.take_one("out").await.body(), b"s3cr3t"));
    running.stop().await;
    assert_none_set_aside(world).await;
}

async fn a_handlers_mistakes_and_what_it_cannot_place_are_set_aside_with_their_reasons(
    world: &World,
    store: impl SagaStore,
) {
    let (service, mut calls) = scripted();
    let running = replica(world, saga(&store, &service)).await;
    let reason_in =
        async |queue| world.take_one(queue).await.envelope().error().unwrap().to_owned();
    for (step, words) in [
        (Step::to(Count(1)).timer("misspelt", ms(1)), "has no `on_timer`"),
        (Step::to(Count(1)).cancel("misspelt"), "has no `on_timer`"),
        (
            Step::to(Count(1)).publish(Outgoing::to_queue("out", vec![0; 17 << 20])),
            "a body of over",
        ),
        (Step::end(Count(1)).timer("t", ms(1)), "not running"),
        (Step::to(Count(1)).publish(out("x").id("")), "is empty"),
    ] {
        call_of(world, &mut calls, begin("a")).await.step(step).await;
        let reason = reason_in("q.dlq").await;
        assert!(reason.contains(words), "{reason}");
    }

    world.send([Outgoing::to_queue("q", "body")]).await;
    assert!(
        reason_in("q.dlq")
            .await
            .contains("2 attempts: the saga \"count\" has no handler for the type")
    );

    let mut no_id = Properties::default();
    no_id.kind = Some(Begin::TYPE.to_owned());
    for (message, words) in [
        (Outgoing::to_queue("q", Json(7)).message_type(Begin::TYPE), "expected a string"),
        (Outgoing::raw("", "q", no_id, r#""a""#), "no id"),
    ] {
        world.send([message]).await;
        let reason = reason_in("q.parked").await;
        assert!(reason.contains(words), "{reason}");
    }
    running.stop().await;
}
