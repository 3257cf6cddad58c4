use tokio::time::Instant;
use tower::ServiceBuilder;
use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    a_failing_message_runs_max_attempts_times_and_is_dead_lettered_whole,
    a_bare_handler_is_safe,
    the_age_limit_gives_up,
    a_handlers_own_wait_is_rounded_up_to_a_rung,
    a_deferred_message_keeps_its_attempt,
    a_rung_is_declared_on_first_use,
    a_missing_rung_that_may_not_be_declared_is_waited_out_and_counted,
    layers_cannot_leak_a_changed_body_and_can_redirect,
);

async fn a_failing_message_runs_max_attempts_times_and_is_dead_lettered_whole(world: &World) {
    // 100 and 200 ms in the consumer, 400 and 800 ms on rungs.
    let policy = RetryPolicy::exponential(5, ms(100)).rung_threshold(ms(400));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    let outgoing = Outgoing::to_queue("q", Bytes::new());
    let (_, _, mut sent, _) = outgoing
        .message_type("order.placed")
        .header("tenant", "north")
        .priority(3)
        .into_parts()
        .unwrap();
    sent.content_encoding = Some("identity".into());
    sent.correlation_id = Some("c".into());
    sent.reply_to = Some("replies".into());
    sent.timestamp = Some(1_700_000_000);
    sent.kind = Some("kind".into());
    sent.app_id = Some("shop".into());
    sent.headers.insert("x-acemq-unknown", "kept");
    world.send([Outgoing::raw("", "q", sent.clone(), &b"\xff\x00 binary"[..])]).await;
    let consumer = consume(&broker, full_stack(policy, 1, service));

    for attempt in 1..=5 {
        let call = calls.next().await;
        assert_eq!((call.attempt(), call.envelope().routing_key()), (attempt, "q"));
        assert_eq!(call.headers().filter(|(name, _)| name.starts_with("x-acemq")).count(), 0);
        assert_eq!(
            call.header("x-death").is_some(),
            attempt > 3,
            "only the long waits are on rungs"
        );
        call.fail(format!("failure {attempt}"));
    }
    let dead = world.take_one("q.dlq").await;
    consumer.stop().await;
    calls.assert_none();

    assert_eq!(dead.body(), &b"\xff\x00 binary"[..]);
    let mut stored = dead.properties().clone();
    assert_eq!(
        stored.headers.remove("x-acemq-error"),
        Some("exhausted 5 attempts: failure 5".into())
    );
    assert!(
        stored.headers.remove("x-acemq-origin").unwrap().as_str().unwrap().starts_with("acemq@")
    );
    stored.headers.retain(|name, _| !name.starts_with("tower-rabbitmq-"));
    sent.headers.insert("x-acemq-attempt", 5);
    assert_eq!(stored, sent);
    assert_eq!(world.resting_depth("q").await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_five_minute_ladder_runs_under_paused_time() {
    let (world, policy) = (World::memory(), RetryPolicy::exponential(6, secs(10)).jitter(0.0));
    let broker = world.with(Topology::new().replicated_work_queue("q", &policy)).await;
    world.send_numbers("q", 1).await;
    let start = Instant::now();
    consume(&broker, full_stack(policy, 1, handler(|| async { Err::<(), _>("no") })));

    let memory = broker.memory().unwrap();
    memory.settled().await;
    assert_eq!(start.elapsed(), secs(10 + 20 + 40 + 80 + 160));
    assert_eq!(memory.messages("q.dlq")[0].envelope().attempt(), 6);
    assert_eq!(
        memory.queues(),
        ["q", "q.dlq", "q.parked", "q.retry.160s", "q.retry.40s", "q.retry.80s"]
    );
}

#[tokio::test]
async fn rungs_can_be_expired_on_a_running_clock() {
    let (world, policy) = (World::memory(), RetryPolicy::exponential(4, secs(3600)));
    let broker = world.with_queue(&policy).await;
    world.send_numbers("q", 2).await;
    consume(&broker, full_stack(policy, 1, handler(|| async { Err::<(), _>("no") })));

    let memory = broker.memory().unwrap();
    for waiting in [2, 2, 2, 0] {
        memory.idle().await;
        assert_eq!(memory.expire_rungs(), waiting);
    }
    assert_eq!(memory.messages("q.dlq").len(), 2);
}

async fn a_bare_handler_is_safe(world: &World) {
    let broker = world.with(Topology::new().queue("q")).await;
    world.send_numbers("q", 3).await;
    let decide = handler(|Json(number): Json<u8>| async move {
        match number {
            0 => Err(anyhow::anyhow!("disk full").context("cannot save")),
            1 => Err(anyhow::Error::from(fatal("no such customer")).context("cannot bill")),
            _ => Ok(Outcome::park("what is this")),
        }
    });
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(1), decide);

    let dead = world.take("q.dlq", 2).await;
    assert_eq!(dead[0].envelope().error(), Some("exhausted 1 attempt: cannot save: disk full"));
    assert_eq!(
        dead[1].envelope().error(),
        Some("the handler reported an unprocessable message: cannot bill: no such customer")
    );
    assert_eq!(
        world.take_one("q.parked").await.envelope().error(),
        Some("the handler parked it: what is this")
    );
    consumer.stop().await;
}

async fn the_age_limit_gives_up(world: &World) {
    let policy = RetryPolicy::fixed(1000, ms(200)).max_age(ms(500));
    let broker = world.with_queue(&policy).await;
    world.send_numbers("q", 1).await;
    let consumer =
        consume(&broker, full_stack(policy, 1, handler(|| async { Err::<(), _>("no") })));
    let dead = world.take_one("q.dlq").await;
    assert_eq!(dead.envelope().error(), Some("exceeded the maximum message age of 500ms: no"));
    assert!(!world.is_paused() || dead.envelope().attempt() == 4);
    consumer.stop().await;
}

async fn a_handlers_own_wait_is_rounded_up_to_a_rung(world: &World) {
    let policy = RetryPolicy::exponential(4, secs(3600));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, full_stack(policy, 1, service));
    calls.next().await.fail(retry_after("busy", ms(10)));
    calls.next().await.fail(retry_after("busier", secs(3601)));
    assert_eq!(world.take_one("q.retry.2h.safe").await.envelope().attempt(), 3);
    assert_eq!(world.status("q.retry.3601s").await, None);
    consumer.stop().await;
}

async fn a_deferred_message_keeps_its_attempt(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, full_stack(once(), 1, service));
    calls.next().await.answer(Outcome::defer().with_header("note", "busy"));
    let again = calls.next().await.ack();
    assert_eq!((again.envelope().attempt(), again.header("note")), (1, Some(&"busy".into())));
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
}

async fn a_rung_is_declared_on_first_use(world: &World) {
    let (broker, (service, mut calls)) = (world.with(Topology::new().queue("q")).await, scripted());
    world.send_numbers("q", 1).await;
    let consumer = consume(
        &broker,
        full_stack(RetryPolicy::fixed(2, ms(300)).rung_threshold(ms(100)), 1, service),
    );
    calls.next().await.fail("no");
    let again = calls.next().await.ack();
    assert_eq!((again.envelope().attempt(), again.header("x-death").is_some()), (2, true));
    assert_eq!(world.depth("q.retry.300ms").await, 0);
    consumer.stop().await;
}

async fn a_missing_rung_that_may_not_be_declared_is_waited_out_and_counted(world: &World) {
    let (queue, (service, mut calls)) = (world.unique("q"), scripted());
    let broker = world.with_foreign(Queue::quorum(&queue)).await;
    if world.memory.is_none() {
        world.permit_configuring("^$").await;
    }
    world.send_numbers(&queue, 1).await;
    let stack = full_stack(RetryPolicy::fixed(2, ms(300)).rung_threshold(ms(100)), 1, service);
    let consumer = start(&broker, unchecked(&broker, &queue), stack);

    calls.next().await.fail("no");
    let start = Instant::now();
    assert_eq!(calls.next().await.ack().envelope().attempt(), 2);
    assert!(!world.is_paused() || start.elapsed() == ms(300));
    consumer.stop().await;
    assert_eq!(metric("acemq_retry_rung_missing", &[&format!("{queue}.retry.300ms")]), 1.0);
    assert_eq!(world.status(&format!("{queue}.dlq")).await, None);
}

async fn layers_cannot_leak_a_changed_body_and_can_redirect(world: &World) {
    let broker = world
        .with(Topology::new().queue("q").queue("graveyard").exchange(Exchange::topic("dead")).bind(
            "graveyard",
            "dead",
            "q",
        ))
        .await;
    world.send([Outgoing::to_queue("q", "ciphertext")]).await;
    let decrypt = from_fn(|mut message: Message, next: Next| {
        message.set_body("card 4242");
        message.insert_extension(7_u8);
        next.run(message)
    });
    let dead_letter = DeadLetterLayer::new()
        .destination(Destination::Exchange { name: "dead".into(), routing_key: None })
        .redact(|reason| reason.replace("4242", "****"));
    // Inside the retry layer, which is the wrong way round and must do no harm.
    let stack = ServiceBuilder::new()
        .layer(RetryRungLayer::new(RetryPolicy::fixed(2, ms(1))))
        .layer(dead_letter)
        .layer(decrypt)
        .service(handler(|body: String, Extension(key): Extension<u8>| async move {
            Err::<(), _>(format!("{body}, key {key}"))
        }));
    let consumer = consume(&broker, stack);

    let dead = world.take_one("graveyard").await;
    assert_eq!(
        (text(&dead), dead.envelope().error()),
        ("ciphertext", Some("exhausted 2 attempts: card ****, key 7"))
    );
    consumer.stop().await;
}
