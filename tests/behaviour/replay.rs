use std::io::Cursor;

use tower_rabbitmq::{
    replay::{Failure, Failures, Filter, State},
    topology::SideNames,
    *,
};

use crate::support::*;

on_both!(
    looking_leaves_everything_in_order,
    a_replay_has_a_fresh_budget_goes_to_one_queue_and_ends,
    what_the_broker_or_acemq_dead_lettered_is_read_and_replayed,
    a_quorum_queue_is_read_by_copies_unless_the_risk_is_accepted,
    a_refused_replay_loses_nothing,
    a_bad_line_is_named_before_anything_is_sent,
    large_messages_behind_small_ones_are_not_taken_all_at_once,
    an_import_starts_where_its_reader_stands,
    predicates_choose_among_the_failures_in_queues_of_declared_names,
    an_export_of_several_queues_keeps_them_apart,
);

async fn bodies(failures: Failures) -> Vec<String> {
    let mut bodies = Vec::new();
    failures
        .for_each(|failure| {
            bodies.push(text(failure.message()).to_owned());
            Ok(())
        })
        .await
        .unwrap();
    bodies
}

fn numbers(numbers: impl IntoIterator<Item = usize>) -> Vec<String> {
    numbers.into_iter().map(|number| number.to_string()).collect()
}

async fn looking_leaves_everything_in_order(world: &World) {
    let broker = world.with_queue(&once()).await;
    let dead = |number: usize| {
        Outgoing::to_queue("q.dlq", Json(number))
            .id(number)
            .message_type(if number.is_multiple_of(2) { "even" } else { "odd" })
    };
    // More than one channel holds.
    world.send((0..4500).map(dead).chain([Outgoing::to_queue("q.parked", Json(4500))])).await;
    let of = |filter| Failures::of(&broker, "q").filter(filter);

    assert_eq!(bodies(of(Filter::new()).limit(3)).await, numbers(0..3));
    assert_eq!(
        bodies(of(Filter::new().id("4400").id("7").newer_than(secs(3600)))).await,
        numbers([7, 4400])
    );
    assert_eq!(
        bodies(of(Filter::new().state(State::Parked).reason("NO REASON"))).await,
        numbers([4500])
    );
    assert_eq!(bodies(of(Filter::new().older_than(secs(3600)))).await, numbers([]));
    assert_eq!(
        of(Filter::new().message_type("odd")).limit(2000).discard().await.unwrap().matched,
        2000
    );
    assert_eq!(world.depth("q.dlq").await, 2500);
    assert_eq!(bodies(of(Filter::new())).await, numbers((0..4000).step_by(2).chain(4000..=4500)));
}

async fn a_replay_has_a_fresh_budget_goes_to_one_queue_and_ends(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(1));
    let broker = world
        .with(
            Topology::new()
                .work_queue("q", &policy)
                .queue("audit")
                .bind("q", "amq.topic", "#")
                .bind("audit", "amq.topic", "#"),
        )
        .await;
    world
        .send(
            (0..30).map(|number| Outgoing::to_exchange("amq.topic", "order.placed", Json(number))),
        )
        .await;
    let fails = handler(|message: Message| async move {
        assert!(
            message.envelope().routing_key() == "order.placed"
                && message.envelope().error().is_none()
        );
        Err::<(), _>(format!(
            "attempt {} of replay {}",
            message.envelope().attempt(),
            message.envelope().replay_count()
        ))
    });
    let consumer = consume(&broker, full_stack(policy, 10, fails));
    world.wait_for_depth("q.dlq", 30).await;

    let start = tokio::time::Instant::now();
    assert_eq!(
        Failures::of(&broker, "q").rate(50.try_into().unwrap()).replay().await.unwrap().matched,
        30
    );
    assert!(!world.is_paused() || start.elapsed() == ms(29 * 20));
    for dead in world.take("q.dlq", 30).await {
        assert_eq!(dead.envelope().error(), Some("exhausted 2 attempts: attempt 2 of replay 1"));
        assert_eq!(dead.header("acemq-replayed-from"), Some(&"q.dlq".into()));
        let at = dead.header("acemq-replayed-at").unwrap().as_str().unwrap();
        assert!(
            at.len() == 24 && at.ends_with('Z') && at.parse::<jiff::Timestamp>().is_ok(),
            "{at}"
        );
    }
    assert_eq!(world.depth("audit").await, 30);
    consumer.stop().await;
}

async fn what_the_broker_or_acemq_dead_lettered_is_read_and_replayed(world: &World) {
    let lodger = Queue::classic("other")
        .argument("x-dead-letter-exchange", "")
        .argument("x-dead-letter-routing-key", "q.dlq");
    let broker = world
        .with(Topology::new().work_queue(Queue::classic("q"), &once()).queue(lodger).bind(
            "q",
            "amq.topic",
            "#",
        ))
        .await;
    let (mut expiring, mut acemq) = (Properties::default(), Properties::default());
    expiring.expiration = Some("1".into());
    acemq.headers = Headers::from_iter([
        ("x-acemq-error", HeaderValue::from("exhausted 3 attempts: boom")),
        ("x-acemq-attempt", 3.into()),
    ]);
    let arrivals =
        [("amq.topic", "order.placed", &expiring), ("", "other", &expiring), ("", "q.dlq", &acemq)];
    for (count, (exchange, key, properties)) in arrivals.into_iter().enumerate() {
        world.send([Outgoing::raw(exchange, key, properties.clone(), key)]).await;
        world.wait_for_depth("q.dlq", count + 1).await;
    }

    let expired = Filter::new()
        .reason("the broker dead-lettered it: expired")
        .message_type("order.placed")
        .newer_than(secs(3600));
    assert_eq!(bodies(Failures::of(&broker, "q").filter(expired)).await, ["order.placed"]);
    Failures::of(&broker, "q").replay().await.unwrap();
    let replayed = world.take("q", 2).await;
    assert_eq!(
        (
            replayed[0].envelope().routing_key(),
            replayed[0].header("x-death"),
            replayed[1].envelope().attempt()
        ),
        ("order.placed", None, 1)
    );
    assert_eq!(text(&world.take_one("q.dlq").await), "other", "it did not fail on q");
}

async fn a_quorum_queue_is_read_by_copies_unless_the_risk_is_accepted(world: &World) {
    let broker = world.with(Topology::new().replicated_work_queue("q", &once())).await;
    world.send_numbers("q.dlq", 30).await;
    let keeps_order = !world.is_before_4().await;
    match Failures::of(&broker, "q").limit(2).for_each(|_| Ok(())).await {
        Ok(progress) => assert!(keeps_order && (progress.matched, progress.moved) == (2, 30)),
        Err(error) => assert!(!keeps_order && error.kind() == ErrorKind::DeliveryLimit),
    }
    // Ours have no limit, so more than twenty looks drop nothing.
    for _ in 0..22 {
        let mut seen = bodies(Failures::of(&broker, "q").risk_delivery_limit(true)).await;
        // Before 4.0, what returns to a queue with no limit does not keep its place.
        if !keeps_order {
            seen.sort_by_key(|body| body.parse::<usize>().unwrap());
        }
        assert_eq!(seen, numbers(0..30));
    }
}

async fn a_refused_replay_loses_nothing(world: &World) {
    let broker = world.with(Topology::new().work_queue(capped("q", 7), &once())).await;
    world.send_numbers("q.dlq", 20).await;
    assert_eq!(Failures::of(&broker, "q").replay().await.unwrap_err().kind(), ErrorKind::Transfer);
    assert_eq!(
        (world.depth("q").await, bodies(Failures::of(&broker, "q")).await),
        (7, numbers(7..20))
    );
    assert_eq!(
        Failures::of(&broker, "typo").replay().await.unwrap_err().kind(),
        ErrorKind::NotFound
    );
}

async fn a_bad_line_is_named_before_anything_is_sent(world: &World) {
    let (broker, good) =
        (world.with_queue(&once()).await, r#"{"format": 1, "state": "dead", "body": "good"}"#);
    let deep = format!(
        r#"{{"format":1,"state":"dead","body":"","properties":{{"headers":{{"a":{}"#,
        r#"{"array":["#.repeat(10_000)
    );
    for (bad, explanation) in [
        (good.replace('}', "").into_bytes(), "EOF"),
        (b"[".to_vec(), "one whole JSON object"),
        (good.replace('1', "2").into_bytes(), "format 2"),
        (good.replace("dead", "gone").into_bytes(), "parked"),
        (good.replace(r#""good""#, r#"{"base64": "?"}"#).into_bytes(), "bad base64"),
        (
            good.replace(
                "\"good\"",
                &format!(r#""", "properties": {{"message_id": "{}"}}"#, "i".repeat(300)),
            )
            .into_bytes(),
            "300 bytes",
        ),
        (deep.into_bytes(), "recursion limit"),
        (b"\xff".to_vec(), "UTF-8"),
    ] {
        let file = [good.as_bytes(), b"", &bad, good.as_bytes()].join(&b'\n');
        let error =
            Failures::of(&broker, "q").import(Cursor::new(file)).await.unwrap_err().to_string();
        assert!(error.starts_with("line 3: ") && error.contains(explanation), "{error}");
    }
    assert_eq!(world.depth("q.dlq").await, 0);
}

async fn large_messages_behind_small_ones_are_not_taken_all_at_once(world: &World) {
    const LARGE: usize = 1 << 20;
    let broker = world.with_queue(&once()).await;
    let large = Outgoing::raw("", "q.dlq", Properties::default(), vec![0; LARGE]);
    for small in [341, 21, 0] {
        world.send_numbers("q.dlq", small).await;
        world.send(vec![large.clone(); 40]).await;
        let stop_at_a_large_one = |failure: &Failure| match failure.message().body().len() {
            LARGE => Err(std::io::Error::other("far enough")),
            _ => Ok(()),
        };
        Failures::of(&broker, "q").for_each(stop_at_a_large_one).await.unwrap_err();

        // The broker has marked each message that it had sent by then.
        let messages = world.take("q.dlq", small + 40).await;
        let sent = messages[small..].iter().filter(|message| message.redelivered());
        let held: usize = sent.map(|message| message.body().len()).sum();
        assert!((LARGE..=(4 << 20) + 16 * LARGE).contains(&held), "{held} bytes after {small}");
    }
}

async fn an_import_starts_where_its_reader_stands(world: &World) {
    let broker = world.with_queue(&once()).await;
    let line = |body: &str| format!(r#"{{"format":1,"state":"dead","body":"{body}"}}"#) + "\n";
    let mut input = Cursor::new(line("done") + &line("next"));
    input.set_position(line("done").len() as u64);
    Failures::of(&broker, "q").import(input).await.unwrap();
    assert_eq!(text(&world.take_one("q.dlq").await), "next");
}

async fn predicates_choose_among_the_failures_in_queues_of_declared_names(world: &World) {
    let names = SideNames::new().dead_letter_queue("q_error").parked_queue("q_error");
    let source = Queue::classic("q").side_names(names);
    let broker = world.with(Topology::new().work_queue(source, &once())).await;
    world.send_numbers("q_error", 20).await;
    let divisible_by = |divisor: usize| {
        move |failure: &Failure| {
            text(failure.message()).parse::<usize>().unwrap().is_multiple_of(divisor)
        }
    };
    let filter = Filter::new().matching(divisible_by(2)).matching(divisible_by(3));
    assert!(filter == filter.clone() && filter != Filter::new());

    let failures = Failures::of(&broker, "q");
    let progress = failures.clone().filter(filter).limit(3).replay().await.unwrap();
    assert_eq!((progress.matched, progress.total), (3, 20));
    let replayed = world.take("q", 3).await;
    assert!(replayed.iter().map(text).eq(["0", "6", "12"]));

    let only_parked = failures.filter(Filter::new().state(State::Parked));
    assert_eq!(only_parked.discard().await.unwrap_err().kind(), ErrorKind::InvalidInput);
}

async fn an_export_of_several_queues_keeps_them_apart(world: &World) {
    let topology = Topology::new().work_queue("q", &once()).queue("b");
    let broker = world.with(topology).await;
    let line = |queue: &str| {
        let headers = serde_json::json!({"tower-rabbitmq-failed-on": {"string": queue}});
        format!(
            r#"{{"format":1,"state":"dead","properties":{{"headers":{headers}}},"body":"{queue}"}}"#
        )
    };
    let file = ["a", "b", "q"].map(line).join("\n");
    Failures::of(&broker, "q").import(Cursor::new(file)).await.unwrap();
    assert_eq!(bodies(Failures::of(&broker, "q")).await, ["q"]);

    let all = Failures::of_any_queue(&broker, SideNames::new().dead_letter_queue("q.dlq"));
    let progress = all.replay().await.unwrap();
    assert_eq!((progress.matched, progress.of_missing_queues), (2, 1));
    for (queue, body) in [("b", "b"), ("q", "q"), ("q.dlq", "a")] {
        assert_eq!(text(&world.take_one(queue).await), body);
    }
}
