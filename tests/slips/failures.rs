use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_rabbitmq::{
    dedup::MemoryStore,
    replay::Failures,
    slip::{Itinerary, SlipLayer, Stop, UnreadableSlip},
    *,
};

use crate::{support::*, *};

on_both!(
    a_failed_step_follows_its_policy_and_a_replay_resumes_the_run,
    a_run_that_forks_in_a_lost_connection_is_joined_by_deduplication,
    a_duplicate_makes_no_second_hop_wherever_deduplication_stands,
    a_step_that_finishes_in_the_drain_makes_its_hop,
    a_slip_that_cannot_be_followed_is_dead_lettered_unrun_with_the_cause,
    a_step_that_gives_no_output_does_not_end_the_run_silently,
    a_value_with_no_layer_to_address_it_says_so,
    a_step_that_gave_no_output_runs_when_it_is_replayed_wherever_deduplication_stands,
);

async fn a_failed_step_follows_its_policy_and_a_replay_resumes_the_run(world: &World) {
    let policy = RetryPolicy::fixed(2, secs(1)).rung_threshold(secs(1));
    let broker = world.with(Topology::new().pipeline(&abc(), &policy)).await;
    let (service, mut calls) = scripted();
    let steps = ["p.a", "p.b"].map(|it| serve(&broker, it, step(policy.clone(), service.clone())));
    world.send([abc().start("0")]).await;

    let first = calls.next().await.answer(output("1"));
    for attempt in [1, 2] {
        assert_eq!(calls.next().await.fail("busy").envelope().attempt(), attempt);
    }
    world.wait_for_depth("p.b.dlq", 1).await;
    Failures::of(&broker, "p.b").replay().await.unwrap();
    calls.next().await.fail("busy");
    assert_eq!(text(&calls.next().await.answer(output("2"))), "1");

    let hop = world.take_one("p.c").await;
    assert_eq!(header(&hop, "x-acemq-route-id"), header(&first, "x-acemq-route-id"));
    assert_eq!((hop.envelope().attempt(), hop.envelope().replay_count()), (1, 0));
    assert_eq!(hop.envelope().routing_key(), "c");
    let names: Vec<_> =
        hop.properties().headers.keys().filter(|it| *it != "tower-rabbitmq-hop").collect();
    assert!(!names.iter().any(|it| it.contains("death") || it.contains("tower")), "{names:?}");
    for step in steps {
        step.stop().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_hop_that_stays_unroutable_is_dead_lettered_wherever_the_layer_stands() {
    let world = World::memory();
    let policy = RetryPolicy::fixed(3, ms(1));
    let nowhere = [Stop::queue("missing"), Stop::exchange("missing", "k")];
    for (stop, is_outside) in nowhere.into_iter().flat_map(|it| [(it.clone(), true), (it, false)]) {
        let broker = world.with_queue(&policy).await;
        let retry = RetryRungLayer::new(policy.clone());
        let work = handler(|| async { Json("out") });
        let running = if is_outside {
            consume(&broker, SlipLayer::new().layer(retry.layer(work)))
        } else {
            consume(&broker, retry.layer(SlipLayer::new().layer(work)))
        };
        world.send([Itinerary::starting_at(Stop::queue("q")).then(stop).start("in")]).await;

        world.wait_for_depth_within(secs(90), "q.dlq", 1).await;
        let dead = world.take_one("q.dlq").await;
        let reason = dead.envelope().error().unwrap();
        assert!(
            reason.starts_with("it was handled, but") && reason.contains("missing"),
            "{reason}"
        );
        assert_eq!(text(&dead), "in");
        running.stop().await;
    }
}

async fn a_run_that_forks_in_a_lost_connection_is_joined_by_deduplication(world: &World) {
    let broker = world.with(Topology::new().pipeline(&abc(), &once())).await;
    let (service, mut calls) = scripted();
    let first = serve(&broker, "p.a", step(once(), service));
    world.send([abc().start("0")]).await;

    // The hop is confirmed, and the ack is never sent.
    calls.next().await.answer(output("1").before_ack(std::future::pending()));
    world.wait_for_depth("p.b", 1).await;
    world.cut_connections().await;
    calls.next().await.answer(output("1"));
    world.wait_for_depth("p.b", 2).await;

    let (service, mut calls) = scripted();
    let stack = ServiceBuilder::new()
        .layer(DedupLayer::new(MemoryStore::new()))
        .layer(SlipLayer::for_pipeline(&abc()));
    let broker = world.connect(Shutdown::new()).await;
    let second = start(&broker, Consumer::new(&broker, "p.b").prefetch(1), stack.service(service));
    calls.next().await.answer(output("2"));
    world.wait_for_depth("p.c", 1).await;
    world.send([Outgoing::to_queue("p.b", "after")]).await;
    assert_eq!(text(&calls.next().await.answer(slip::end_early())), "after");
    second.stop().await;
    calls.assert_none();
    assert_eq!(world.depth("p.c").await, 1);
    first.task.abort();
}

async fn a_duplicate_makes_no_second_hop_wherever_deduplication_stands(world: &World) {
    for is_outside in [true, false] {
        let broker = world.with(Topology::new().pipeline(&abc(), &once())).await;
        let dedup = DedupLayer::new(MemoryStore::new());
        let slip = SlipLayer::for_pipeline(&abc());
        let work = handler(|message: Message| async move { output(text(&message)) });
        let consumer = Consumer::new(&broker, "p.a").prefetch(1);
        let running = if is_outside {
            start(&broker, consumer, dedup.layer(slip.layer(work)))
        } else {
            start(&broker, consumer, slip.layer(dedup.layer(work)))
        };
        let twice = abc().start("twice");
        world.send([twice.clone(), twice]).await;
        world.send([abc().start("after")]).await;

        let hops = world.take("p.b", 2).await;
        assert_eq!(hops.iter().map(text).collect::<Vec<_>>(), ["twice", "after"]);
        running.stop().await;
        assert_eq!(world.depth("p.a.dlq").await, 0);
    }
}

async fn a_step_that_finishes_in_the_drain_makes_its_hop(world: &World) {
    let shutdown = Shutdown::new();
    let broker = world.connect(shutdown.clone()).await;
    broker.declare(Topology::new().pipeline(&abc(), &once())).await.unwrap();
    let (service, mut calls) = scripted();
    let running = serve(&broker, "p.a", step(once(), service));
    world.send([abc().start("0")]).await;

    let call = calls.next().await;
    shutdown.trigger();
    call.answer(output("1"));
    running.stop().await;
    assert_eq!(world.resting_depth("p.a").await, 0);
    assert_eq!(text(&world.take_one("p.b").await), "1");
}

async fn a_slip_that_cannot_be_followed_is_dead_lettered_unrun_with_the_cause(world: &World) {
    let policy = RetryPolicy::fixed(5, secs(3600));
    let broker = world.with(Topology::new().pipeline(&abc(), &policy)).await;
    let (service, mut calls) = scripted();
    let running = serve(&broker, "p.b", step(policy, service));

    let itinerary = "acemq-routing-slip";
    let far = format!(r#"{{"steps":[{{"routingKey":"{}"}}]}}"#, "k".repeat(256));
    let deep = format!(r#"{{"steps":[{{"routingKey":"k","completedAt":{}"#, "[".repeat(5000));
    let cases: [(&str, HeaderValue, &str); 10] = [
        (itinerary, r#"{"steps":[{"exch"#.into(), "EOF while parsing"),
        (itinerary, "{}".into(), "missing field `steps`"),
        (itinerary, r#"{"steps":[{"exchange":"x"}]}"#.into(), "missing field `routingKey`"),
        (itinerary, r#"{"steps":["mail"]}"#.into(), "expected a stop"),
        (itinerary, far.into(), "has 256 bytes"),
        (itinerary, deep.into(), "recursion limit"),
        (itinerary, Bytes::from_static(b"\xff").into(), "not UTF-8 text"),
        ("x-acemq-route", 7.into(), "x-acemq-route is not UTF-8 text"),
        ("x-acemq-route", " , ".into(), "names no step"),
        ("x-acemq-route", "a,b,c".into(), r#"it is at the step "a", and this is "b""#),
    ];
    for (name, value, cause) in cases {
        world.send([with_headers(Outgoing::to_queue("p.b", "in"), [(name, value.clone())])]).await;
        let dead = world.take_one("p.b.dlq").await;
        let reason = dead.envelope().error().unwrap();
        assert!(reason.starts_with("the routing slip") && reason.contains(cause), "{reason}");
        assert_eq!(header(&dead, name), &value);
    }
    calls.assert_none();
    running.stop().await;
}

#[tokio::test]
async fn a_step_outside_a_pipeline_needs_an_itinerary() {
    let route = Message::builder().header("x-acemq-route", "a,b").build();
    let cases = [
        (SlipLayer::new(), Message::builder().build(), "has no acemq-routing-slip header"),
        (SlipLayer::new(), route, "SlipLayer::for_pipeline"),
        (SlipLayer::for_pipeline(&abc()), Message::builder().build(), r#"not a step of "p""#),
    ];
    for (layer, message, cause) in cases {
        let outcome = layer.layer(handler(|| async {})).oneshot(message).await.unwrap();
        assert!(outcome.is_dead_letter());
        let error = outcome.find_error::<UnreadableSlip>().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

async fn a_step_that_gives_no_output_does_not_end_the_run_silently(world: &World) {
    let broker = world.with(Topology::new().pipeline(&abc(), &once())).await;
    let running = serve(&broker, "p.a", step(once(), handler(|| async {})));
    world.send([abc().start("0")]).await;

    let dead = world.take_one("p.a.dlq").await;
    assert!(dead.envelope().error().unwrap().contains("slip::end_early()"));
    running.stop().await;
}

async fn a_value_with_no_layer_to_address_it_says_so(world: &World) {
    let broker = world.with_queue(&once()).await;
    let running = consume(&broker, handler(|| async { Json(1) }));
    world.send_numbers("q", 1).await;

    let dead = world.take_one("q.dlq").await;
    assert!(dead.envelope().error().unwrap().contains("needs a ReplyLayer or a SlipLayer"));
    running.stop().await;
}

async fn a_step_that_gave_no_output_runs_when_it_is_replayed_wherever_deduplication_stands(
    world: &World,
) {
    let broker = world.with(Topology::new().pipeline(&abc(), &once())).await;
    let (service, mut calls) = scripted();
    let stack = ServiceBuilder::new()
        .layer(SlipLayer::for_pipeline(&abc()))
        .layer(DedupLayer::new(MemoryStore::new()).defer_for(ms(50)));
    let first = serve(&broker, "p.a", stack.service(service));
    world.send([abc().start("0")]).await;
    calls.next().await.ack();
    world.wait_for_depth("p.a.dlq", 1).await;

    Failures::of(&broker, "p.a").replay().await.unwrap();
    calls.next().await.answer(output("1"));
    assert_eq!(text(&world.take_one("p.b").await), "1");
    first.stop().await;
}
