//! What a `ReplyLayer` sends, and what becomes of the request.

use futures_util::FutureExt;
use tower::{ServiceBuilder, ServiceExt};
use tower_rabbitmq::{dedup::MemoryStore, replay::Failures};

use crate::*;

on_both!(
    a_value_is_the_reply_and_names_its_request,
    a_retry_on_a_rung_is_not_answered_and_keeps_its_address,
    a_replayed_request_is_answered_again,
    an_ack_with_no_value_sends_nothing,
    a_request_with_no_address_is_handled,
    an_address_that_no_queue_can_have_is_parked_unrun,
    a_caller_that_has_gone_costs_nothing,
    a_made_up_direct_address_closes_no_connection,
    a_request_that_names_its_own_queue_starts_no_loop,
    a_full_reply_queue_holds_up_no_other_caller,
    an_address_with_a_slash_is_a_queue_or_else_an_exchange_and_a_key,
    a_reply_that_is_too_large_is_answered_with_an_error,
    no_success_is_told_that_another_publish_undoes,
    a_long_or_empty_reason_is_still_an_error,
    a_request_with_no_room_to_count_attempts_is_answered,
    a_duplicate_is_answered_again_on_either_side_of_deduplication,
    each_member_of_a_batch_gets_its_own_answer,
    routes_answer_once_under_nested_layers,
);

async fn a_value_is_the_reply_and_names_its_request(world: &World) {
    let broker = with_reply_queue(world, &once()).await;
    world.send([request_to_count(21).id("first").correlation_id("talk")]).await;
    let running = consume(&broker, doubler());

    let reply = world.take_one("replies").await;
    assert_eq!(text(&reply), "42");
    assert_eq!(reply.properties().content_type.as_deref(), Some("application/json"));
    assert_eq!(reply.envelope().causation_id(), Some("first"));
    assert_eq!(reply.envelope().correlation_id(), "talk");
    assert_eq!(reply.properties().correlation_id.as_deref(), Some("talk"));
    assert_eq!((address_of(&reply).unwrap(), error_header(&reply)), (None, None));
    running.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
}

async fn a_retry_on_a_rung_is_not_answered_and_keeps_its_address(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(100)).rung_threshold(ms(100));
    let broker = world.with_queue(&policy).await;
    let (running, mut calls) = respond(&broker, policy);
    let answer = ask(&requester(&broker).await, request(1));

    calls.next().await.fail("not yet");
    calls.next().await.answer(Outcome::defer());
    calls.next().await.answer(Outcome::requeue());
    let last = calls.next().await;
    assert_eq!(last.attempt(), 2);
    last.answer(value(7));
    assert_eq!(number(answer).await, 7);
    running.stop().await;
}

async fn a_replayed_request_is_answered_again(world: &World) {
    let broker = with_reply_queue(world, &once()).await;
    let (running, mut calls) = respond(&broker, once());
    world.send([request_to_count(1).correlation_id("talk")]).await;
    calls.next().await.answer(Outcome::retry("broken"));
    world.wait_for_depth("q.dlq", 1).await;
    Failures::of(&broker, "q").replay().await.unwrap();
    calls.next().await.answer(value(7));

    let replies = world.take("replies", 2).await;
    assert_eq!(error_header(&replies[0]), Some("exhausted 1 attempt: broken"));
    assert_eq!((text(&replies[1]), error_header(&replies[1])), ("7", None));
    assert!(replies.iter().all(|reply| reply.envelope().correlation_id() == "talk"));
    assert_ne!(replies[0].envelope().id(), replies[1].envelope().id());
    running.stop().await;
}

async fn an_ack_with_no_value_sends_nothing(world: &World) {
    let broker = with_reply_queue(world, &once()).await;
    let (running, mut calls) = respond(&broker, once());
    world.send([request_to_count(1)]).await;
    calls.next().await.ack();
    running.stop().await;
    assert_eq!((world.resting_depth("q").await, world.depth("replies").await), (0, 0));
}

async fn a_request_with_no_address_is_handled(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (running, mut calls) = respond(&broker, once());
    world.send([request(1), request(2).header("acemq-reply-to", "")]).await;
    for call in calls.take(2).await {
        call.answer(value(7));
    }
    running.stop().await;
    assert_eq!((world.resting_depth("q").await, world.depth("q.dlq").await), (0, 0));
}

async fn an_address_that_no_queue_can_have_is_parked_unrun(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (running, mut calls) = respond(&broker, once());
    let addresses: [HeaderValue; 4] =
        ["x".repeat(256).into(), "a\0b".into(), 7.into(), Bytes::from_static(b"\xff").into()];
    world.send(addresses.map(|address| request(1).header("acemq-reply-to", address))).await;

    for parked in world.take("q.parked", 4).await {
        let reason = parked.envelope().error().unwrap();
        assert!(reason.starts_with("the reply address cannot be used: "), "{reason}");
    }
    calls.assert_none();
    running.stop().await;
}

async fn a_caller_that_has_gone_costs_nothing(world: &World) {
    let broker = with_reply_queue(world, &once()).await;
    let (running, mut calls) = respond(&broker, once());
    for address in ["gone", "line\nbreak"] {
        world.send([request(1).header("acemq-reply-to", address)]).await;
        calls.next().await.answer(value(7));
    }
    world.send([request(1).header("acemq-reply-to", "gone")]).await;
    calls.next().await.answer(Outcome::retry("broken"));

    world.wait_for_depth("q.dlq", 1).await;
    running.stop().await;
    assert_eq!((world.resting_depth("q").await, world.depth("q.dlq").await), (0, 1));
}

async fn a_made_up_direct_address_closes_no_connection(world: &World) {
    let broker = with_reply_queue(world, &once()).await;
    let mut events = broker.events();
    let (running, mut calls) = respond(&broker, once());
    let is_refused = world.is_before(4, 2).await;
    for rest in ["x", "x.y", "AAAA.y", "g1h2.y"] {
        let address = format!("amq.rabbitmq.reply-to.{rest}");
        world.send([request(1).header("acemq-reply-to", address)]).await;
        calls.next().await.answer(value(7));
        if is_refused {
            let dead = world.take_one("q.dlq").await;
            let reason = dead.envelope().error().unwrap();
            assert!(reason.contains("is no direct reply-to address"), "{reason}");
        }
    }
    running.stop().await;
    assert_eq!((world.resting_depth("q").await, world.depth("q.dlq").await), (0, 0));
    assert!(events.recv().now_or_never().is_none());
}

async fn a_request_that_names_its_own_queue_starts_no_loop(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (running, mut calls) = respond(&broker, once());
    let mut request = request(1).header("acemq-reply-to", "q");
    request.properties_mut().reply_to = Some("q".to_owned());
    world.send([request]).await;

    // An echo that copies every property would otherwise be a request again.
    let call = calls.next().await;
    let mut echo = Outgoing::unaddressed(call.body().clone());
    *echo.properties_mut() = call.properties().clone();
    call.answer(Outcome::ack().and_publish(echo));
    let reply = world.take_one("q.parked").await;
    assert_eq!(address_of(&reply).unwrap(), None);
    running.stop().await;
    assert_eq!(world.resting_depth("q").await, 0);
}

async fn a_full_reply_queue_holds_up_no_other_caller(world: &World) {
    let broker =
        world.with(Topology::new().work_queue("q", &once()).queue(capped("replies", 1))).await;
    world.fill("replies").await;
    let running = start(&broker, Consumer::new(&broker, "q").prefetch(10), doubler());
    world.send((0..120).map(request_to_count)).await;

    let requester = requester(&broker).await.timeout(secs(30));
    assert_eq!(number(ask(&requester, request(2))).await, 4);
    eventually("some are given up", async || world.depth("q.dlq").await > 0).await;
    running.stop().await;
    let dead = world.take("q.dlq", world.depth("q.dlq").await).await;
    let reason = dead[0].envelope().error().unwrap();
    assert!(
        reason.starts_with("it was handled, but its publish failed: the broker refused"),
        "{reason}"
    );
}

async fn a_reply_that_is_too_large_is_answered_with_an_error(world: &World) {
    let builder = Broker::builder(&world.url).max_message_size(1000);
    let broker = builder.connect(&Shutdown::new()).await.unwrap();
    broker.declare(Topology::new().work_queue("q", &once())).await.unwrap();
    let (running, mut calls) = respond(&broker, RetryPolicy::fixed(3, ms(10)));
    let answer = ask(&requester(&broker).await, request(1));

    calls.next().await.answer(Outcome::ack().and_publish(Outgoing::unaddressed(vec![0; 1001])));
    let error = error(answer).await;
    assert!(error.reason().unwrap().contains("the body has 1001 bytes"), "{error}");
    world.wait_for_depth("q.dlq", 1).await;
    running.stop().await;
}

async fn no_success_is_told_that_another_publish_undoes(world: &World) {
    let broker = with_reply_queue(world, &once()).await;
    let (running, mut calls) = respond(&broker, RetryPolicy::fixed(2, ms(10)));
    world.send([request_to_count(1)]).await;
    let invalid = Outgoing::to_queue("events", "event").header("x-acemq-id", 1);
    calls.next().await.answer(value(7).and_publish(invalid));

    world.wait_for_depth("q.dlq", 1).await;
    let reply = world.take_one("replies").await;
    let error = error_header(&reply).unwrap();
    assert!(error.starts_with("it was handled, but its publish failed"), "{error}");
    running.stop().await;
}

async fn a_long_or_empty_reason_is_still_an_error(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (running, mut calls) = respond(&broker, once());
    let requester = requester(&broker).await;
    let mut reason_told = async |reason: String| {
        let answer = ask(&requester, request(1));
        // A failure's value is no reply.
        let failure = Outcome::reject("no").and_publish(Outgoing::unaddressed(Json(7)));
        calls.next().await.answer(failure.with_reason(reason));
        error(answer).await.reason().unwrap().to_owned()
    };

    assert_eq!(reason_told(String::new()).await, "no reason given");
    assert_eq!(reason_told("é".repeat(200_000)).await, "é".repeat(1022) + "…");
    running.stop().await;
}

async fn a_request_with_no_room_to_count_attempts_is_answered(world: &World) {
    let broker = with_reply_queue(world, &once()).await;
    let (running, mut calls) = respond(&broker, RetryPolicy::fixed(2, ms(10)));
    let mut properties = Properties::default();
    properties.reply_to = Some("replies".to_owned());
    properties.headers.insert("padding", "x".repeat(131_072 - 150));
    world.send([Outgoing::raw("", "q", properties, "1")]).await;
    calls.next().await.answer(Outcome::retry("broken"));

    let reply = world.take_one("replies").await;
    assert_eq!(error_header(&reply), Some("its headers leave no room to count attempts"));
    running.stop().await;
}

async fn a_duplicate_is_answered_again_on_either_side_of_deduplication(world: &World) {
    let broker = with_reply_queue(world, &once()).await;
    let dedup = || DedupLayer::new(MemoryStore::new()).defer_for(ms(10));
    let double = handler(|Json(number): Json<u64>| async move { Json(number * 2) });
    let router = Router::new()
        .by_type("inside", dedup().layer(doubler()))
        .by_type("outside", ReplyLayer::new().layer(dedup().layer(double)));
    for side in ["inside", "outside"] {
        let request = request_to_count(4).message_type(side);
        world.send([request.clone(), request]).await;
    }

    Consumer::new(&broker, "q").prefetch(1).stop_when_empty().run(router).await.unwrap();
    let replies = world.take("replies", 4).await;
    assert!(replies.iter().all(|reply| text(reply) == "8"));
    assert_eq!(replies[0].envelope().id(), replies[1].envelope().id());
    assert_eq!((world.resting_depth("q").await, world.depth("q.dlq").await), (0, 0));
}

async fn each_member_of_a_batch_gets_its_own_answer(world: &World) {
    let broker = world.with_queue(&once()).await;
    let halve_all = batch(|numbers: Vec<Json<u64>>| async move {
        let halve =
            |Json(n): Json<u64>| if n % 2 == 0 { Ok(Json(n / 2)) } else { Err(fatal("odd")) };
        numbers.into_iter().map(halve).collect::<Vec<_>>()
    });
    let running = consume(&broker, ReplyLayer::new().layer(halve_all.max_size(3)));
    let requester = requester(&broker).await;

    let [two, three, eight] = [2, 3, 8].map(|number| ask(&requester, request(number)));
    assert_eq!((number(two).await, number(eight).await), (1, 4));
    assert_eq!(
        error(three).await.reason(),
        Some("the handler reported an unprocessable message: odd")
    );
    running.stop().await;
}

async fn routes_answer_once_under_nested_layers(world: &World) {
    let broker = with_reply_queue(world, &once()).await;
    let stack = ServiceBuilder::new()
        .layer(ReplyLayer::new())
        .service(Router::new().by_type("q", doubler()));
    let unreadable = Outgoing::to_queue("q", "{").header("acemq-reply-to", "replies");
    world.send([request_to_count(1), unreadable, request_to_count(1).message_type("new")]).await;

    Consumer::new(&broker, "q").prefetch(1).stop_when_empty().run(stack).await.unwrap();
    let replies = world.take("replies", 3).await;
    assert_eq!(text(&replies[0]), "2");
    assert!(error_header(&replies[1]).unwrap().starts_with("could not be decoded"));
    assert!(
        error_header(&replies[2]).unwrap().contains("no route"),
        "{:?}",
        error_header(&replies[2])
    );
}

#[tokio::test]
async fn the_first_value_with_nowhere_to_go_is_warned_of() {
    let stack = doubler();
    let run_twice = async {
        for _ in 0..2 {
            let message = Message::builder().body("1").build();
            let result = stack.clone().oneshot(message.clone()).await;
            assert!(Outcome::from_result(result, &message).publishes().is_empty());
        }
    };
    let ((), warnings) = logs::with_warnings(run_twice).await;
    assert_eq!(warnings.matches("has no reply address").count(), 1, "{warnings}");
}

#[tokio::test]
async fn a_hook_that_panics_does_not_keep_a_message_from_being_set_aside() {
    let answering = |outcome: Outcome| {
        handler(|mut message: Message| async move {
            hooks::on_set_aside(&mut message, |_, _| panic!("in a layer"));
            hooks::on_set_aside(&mut message, |failure, _| {
                let alert = Outgoing::to_queue("alerts", failure.reason());
                failure.and_publish(alert)
            });
            outcome
        })
    };
    let plan = plan_for(answering(Outcome::reject("no")), Message::builder()).await;
    assert_eq!(plan.publishes().len(), 1);
    assert_eq!(plan.publishes()[0].body(), "the handler rejected it: no");
    assert!(plan_for(answering(Outcome::defer()), Message::builder()).await.publishes().is_empty());
}

/// The second is Spring AMQP's form.
async fn an_address_with_a_slash_is_a_queue_or_else_an_exchange_and_a_key(world: &World) {
    let topology = Topology::new()
        .work_queue("q", &once())
        .queue("team/replies")
        .queue("plain")
        .queue("spring");
    let broker = world.with(topology.bind("spring", "amq.direct", "a/b")).await;
    let addresses = ["team/replies", "amq.direct/a/b", "/plain", "gone/too"];
    let by_property = |address: &str| {
        let mut request = request(1);
        request.properties_mut().reply_to = Some(address.into());
        request
    };
    world.send(addresses.map(by_property)).await;
    world.send([request(1).header("acemq-reply-to", "amq.direct/a/b")]).await;
    Consumer::new(&broker, "q").stop_when_empty().run(doubler()).await.unwrap();
    for (queue, depth) in [("team/replies", 1), ("spring", 1), ("plain", 1), ("q.dlq", 0)] {
        assert_eq!(world.depth(queue).await, depth, "{queue}");
    }
}
