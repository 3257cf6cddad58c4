use std::collections::BTreeSet;

use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    a_refused_or_returned_forward_is_never_acked,
    a_message_outlives_a_dead_letter_queue_that_keeps_refusing,
    deleted_side_queues_are_made_again,
    a_huge_error_text_is_cut,
    headers_that_nearly_fill_a_frame_end_well,
    what_would_expire_or_multiply_a_copy_moves_into_headers,
    a_retry_does_not_reach_the_exchanges_other_queues,
    thirty_restarts_use_up_no_delivery_limit,
);

async fn a_refused_or_returned_forward_is_never_acked(world: &World) {
    let queue = world.unique("q");
    let broker =
        world.with(Topology::new().queue(&queue).queue("good").queue(capped("full", 0))).await;
    // Bodies alike and no ids, so that nothing but the route tells a return from its neighbours.
    let numbered = |number: i32| {
        let mut properties = Properties::default();
        properties.headers.insert("number", number);
        Outgoing::raw("", &queue, properties, "same")
    };
    world.send((0..900).map(numbered)).await;
    let number = |message: &Message| message.header("number").unwrap().as_i64().unwrap();
    let route = handler(move |message: Message| async move {
        let target = ["good", "full", "missing"][number(&message) as usize % 3];
        Outcome::park("no").with_destination(Destination::Queue(target.into()))
    });
    let consumer = start(&broker, Consumer::new(&broker, &queue).prefetch(900), route);

    let good = world.take("good", 300).await;
    eventually("all have failed", async || {
        metric("acemq_messages_set_aside_failed", &[&queue]) >= 600.0
    })
    .await;
    consumer.stop().await;

    let kept: BTreeSet<_> = world.take(&queue, 600).await.iter().map(number).collect();
    assert_eq!(kept, (0..900).filter(|number| number % 3 != 0).collect());
    assert!(good.iter().all(|message| number(message) % 3 == 0));
}

async fn a_message_outlives_a_dead_letter_queue_that_keeps_refusing(world: &World) {
    let (queue, (service, mut calls)) = (world.unique("q"), scripted());
    let dead_letter = format!("{queue}.dlq");
    let broker = world.with(Topology::new().queue(&queue).queue(capped(&dead_letter, 1))).await;
    world
        .send([
            Outgoing::to_queue(&dead_letter, "in the way"),
            Outgoing::to_queue(&queue, "precious"),
        ])
        .await;
    let consumer = start(&broker, unchecked(&broker, &queue), service);
    for returns in 0..2 {
        assert_eq!(calls.next().await.answer(Outcome::reject("no")).delivery_count(), returns);
    }

    // Past the queue's limit of 20, were each failure a requeue.
    let failures = if world.is_paused() { 25 } else { size(5, 25) };
    within(secs(300), "it keeps trying", async || {
        metric("acemq_messages_set_aside_failed", &[&dead_letter]) >= failures as f64
    })
    .await;
    world.take_only_the_first(&dead_letter).await;
    world.wait_for_depth_within(secs(15), &dead_letter, 1).await;

    assert_eq!(text(&world.take_one(&dead_letter).await), "precious");
    consumer.stop().await;
    calls.assert_none();
}

async fn deleted_side_queues_are_made_again(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(200)).rung_threshold(ms(100));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, full_stack(policy, 1, service));

    let first = calls.next().await;
    world.delete_queue("q.retry.200ms").await;
    world.delete_queue("q.dlq").await;
    first.fail("no");
    assert!(calls.next().await.fail("no").header("x-death").is_some());
    assert_eq!(world.take_one("q.dlq").await.envelope().attempt(), 2);
    consumer.stop().await;
}

async fn a_huge_error_text_is_cut(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, handler(|| async { Err::<(), _>("é".repeat(100_000)) }));
    let dead = world.take_one("q.dlq").await;
    let reason = dead.envelope().error().unwrap();
    assert!(
        reason.starts_with("exhausted 1 attempt: éé")
            && reason.ends_with("é…")
            && reason.len() <= 4096
    );
    consumer.stop().await;
}

async fn headers_that_nearly_fill_a_frame_end_well(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(100)).rung_threshold(ms(100));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    let consumer = consume(&broker, full_stack(policy, 1, service));

    // No room for a rung's headers; none for an attempt; and a frame that is full to the byte.
    for (padding, attempts) in [(129_000, 2), (130_900, 1), (131_072 - 35, 1)] {
        let mut properties = Properties::default();
        properties.headers.insert("big", "x".repeat(padding));
        world.send([Outgoing::raw("", "q", properties, "body")]).await;
        // The count that a requeue adds takes the fullest past the frame size.
        calls.next().await.answer(Outcome::requeue());
        for attempt in 1..=attempts {
            assert_eq!(calls.next().await.fail("y".repeat(3000)).envelope().attempt(), attempt);
        }
        let dead = world.take_one("q.dlq").await;
        assert_eq!(
            (text(&dead), dead.header("big").unwrap().as_str().unwrap().len()),
            ("body", padding)
        );
    }
    consumer.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
}

async fn what_would_expire_or_multiply_a_copy_moves_into_headers(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(1));
    let (broker, (service, mut calls)) =
        (world.with(Topology::new().queue("q").queue("copy")).await, scripted());
    let mut properties = Properties::default();
    properties.user_id = Some("guest".into());
    properties.expiration = Some("600000".into());
    properties.headers.insert("CC", vec!["copy".into()]);
    // Published under another login than the consumer's.
    let guest = Broker::builder(&world.url)
        .username("guest")
        .password("guest")
        .connect(&Shutdown::new())
        .await
        .unwrap();
    guest.publisher().send(Outgoing::raw("", "q", properties, "body")).await.unwrap();

    let consumer = consume(&broker, full_stack(policy, 1, service));
    calls.next().await.fail("no");
    calls.next().await.fail("no");
    let dead = world.take_one("q.dlq").await;
    consumer.stop().await;

    let Properties { user_id, expiration, headers, .. } = dead.properties();
    assert_eq!((user_id, expiration, headers.get("CC")), (&None, &None, None));
    assert_eq!(headers.get("tower-rabbitmq-user-id"), Some(&"guest".into()));
    assert_eq!(headers.get("tower-rabbitmq-expiration"), Some(&"600000".into()));
    assert_eq!(headers.get("tower-rabbitmq-cc"), Some(&vec!["copy".into()].into()));
    assert_eq!(world.depth("copy").await, 1);
}

async fn a_retry_does_not_reach_the_exchanges_other_queues(world: &World) {
    let policy = RetryPolicy::exponential(3, ms(50)).rung_threshold(ms(100));
    let topology =
        Topology::new().exchange(Exchange::topic("shop")).work_queue("q", &policy).queue("audit");
    let (broker, (service, mut calls)) = (
        world.with(topology.bind("q", "shop", "order.*").bind("audit", "shop", "#")).await,
        scripted(),
    );
    world.send([Outgoing::to_exchange("shop", "order.placed", "body")]).await;
    let consumer = consume(&broker, full_stack(policy, 1, service));
    for _ in 0..3 {
        let seen = calls.next().await.fail("no");
        assert_eq!(
            (seen.envelope().exchange(), seen.envelope().routing_key()),
            ("shop", "order.placed")
        );
    }
    world.take_one("q.dlq").await;
    consumer.stop().await;
    assert_eq!(world.depth("audit").await, 1);
}

async fn thirty_restarts_use_up_no_delivery_limit(world: &World) {
    world.with(Topology::new().queue("q")).await;
    world.send_numbers("q", 10).await;
    for _ in 0..30 {
        let broker = world.connect(Shutdown::new()).await;
        let never_ready = tower::limit::ConcurrencyLimit::new(handler(|| async {}), 0);
        let consumer = consume(&broker, never_ready);
        world.wait_for_depth("q", 0).await;
        assert_eq!(consumer.stop().await.requeued(), 10);
        world.wait_for_depth("q", 10).await;
    }
    let bodies: BTreeSet<_> = world
        .take("q", 10)
        .await
        .iter()
        .map(|it| (text(it).to_owned(), it.envelope().attempt()))
        .collect();
    assert_eq!(bodies, (0..10).map(|number| (number.to_string(), 1)).collect());
}
