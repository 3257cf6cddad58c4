//! What a `Requester` gives its callers.

use futures_util::future::join_all;
use tower::{ServiceBuilder, ServiceExt};

use crate::*;

on_both!(
    many_calls_each_get_their_own_reply,
    a_request_that_cannot_be_sent_fails_at_once,
    a_failure_is_told_with_its_control_characters_escaped,
    a_call_times_out_and_its_request_stays,
    a_request_expires_if_its_caller_asks,
    late_duplicate_and_stray_replies_are_dropped,
    an_undecodable_reply_does_not_park_the_message_of_the_handler_that_asked,
    a_dropped_call_frees_its_slot,
    the_reply_queue_goes_with_the_last_clone,
    a_prefix_names_the_queue,
);

async fn many_calls_each_get_their_own_reply(world: &World) {
    let broker = world.with_queue(&once()).await;
    let running = consume(&broker, doubler());
    let requester = requester(&broker).await;
    // More than the reply queue's prefetch, and all with one correlation id, which is replaced.
    let answers = (0..1500).map(|n| number(ask(&requester, request(n).correlation_id("same"))));
    assert_eq!(join_all(answers).await, Vec::from_iter((0..1500).map(|n| n * 2)));
    running.stop().await;
}

async fn a_request_that_cannot_be_sent_fails_at_once(world: &World) {
    let broker = world.with(Topology::new().queue(capped("full", 1))).await;
    world.fill("full").await;
    let requester = requester(&broker).await;
    for (request, kind) in [
        (Outgoing::to_queue("nowhere", "body"), RequestErrorKind::Unroutable),
        (Outgoing::to_exchange("missing", "key", "body"), RequestErrorKind::Unroutable),
        (Outgoing::to_queue("full", "body"), RequestErrorKind::Nacked),
        (Outgoing::to_queue("full", "body").id(""), RequestErrorKind::NotSent),
    ] {
        let error = error(ask(&requester, request)).await;
        assert_eq!((error.kind(), error.reason()), (kind, None), "{error}");
        assert!(Outcome::retry(error).find_error::<PublishError>().is_some());
    }

    broker.close().await.unwrap();
    let error = error(ask(&requester, request(1))).await;
    assert_eq!(error.kind(), RequestErrorKind::NotSent);
    assert!(error.to_string().contains("the broker has been closed"), "{error}");
    assert_eq!(Requester::start(&broker).await.unwrap_err().kind(), ErrorKind::Shutdown);
}

async fn a_failure_is_told_with_its_control_characters_escaped(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (running, mut calls) = respond(&broker, once());
    let answer = ask(&requester(&broker).await, request(1));
    calls.next().await.answer(Outcome::reject("no\n\u{1b}[2J\"tea\""));

    let error = error(answer).await;
    assert_eq!(error.kind(), RequestErrorKind::Failed);
    assert_eq!(error.reason(), Some("the handler rejected it: no\n\u{1b}[2J\"tea\""));
    assert_eq!(
        error.to_string(),
        r#"the responder failed: the handler rejected it: no\n\u{1b}[2J"tea""#
    );
    running.stop().await;
}

async fn a_call_times_out_and_its_request_stays(world: &World) {
    let broker = world.with_queue(&once()).await;
    let requester = requester(&broker).await;
    // The first publish opens a channel, which may take longer than the timeout below.
    broker.publisher().send(request(0)).await.unwrap();

    let error = error(ask(&requester.timeout(ms(500)), request(1))).await;
    assert_eq!(error.kind(), RequestErrorKind::TimedOut);
    assert_eq!(world.take("q", 2).await[1].properties().expiration, None);
}

async fn a_request_expires_if_its_caller_asks(world: &World) {
    let broker = world.with_queue(&once()).await;
    let answer = ask(&requester(&broker).await, request(1).time_to_live(ms(50)));
    world.wait_for_depth("q.dlq", 1).await;
    assert_eq!(world.depth("q").await, 0);
    answer.abort();
}

async fn late_duplicate_and_stray_replies_are_dropped(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (running, mut calls) = respond(&broker, once());
    let requester = requester(&broker).await;
    let given_up = ask(&requester, request(1));
    let late = calls.next().await;
    given_up.abort();
    assert!(given_up.await.unwrap_err().is_cancelled());

    let answer = ask(&requester, request(2));
    let current = calls.next().await;
    let reply = |to: &Message, number| {
        Outgoing::to_queue(address(to), Json(number)).correlation_id(to.envelope().correlation_id())
    };
    let stray = Outgoing::raw("", address(&current), Properties::default(), "3");
    world.send([reply(&late, 1), stray, reply(&current, 2), reply(&current, 4)]).await;
    assert_eq!(number(answer).await, 2);

    let answer = ask(&requester, request(5));
    calls.next().await.answer(value(5));
    assert_eq!(number(answer).await, 5);
    for call in [late, current] {
        call.ack();
    }
    running.stop().await;
}

async fn an_undecodable_reply_does_not_park_the_message_of_the_handler_that_asked(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (running, mut calls) = respond(&broker, once());
    let answer = ask(&requester(&broker).await, request(1));
    calls.next().await.answer(Outcome::ack().and_publish(Outgoing::unaddressed(Json("secret"))));

    let error = error(answer).await;
    assert_eq!(error.kind(), RequestErrorKind::Undecodable);
    assert!(!format!("{error} {error:?}").contains("secret"), "{error:?}");
    let outcome = Outcome::from_result(Err::<(), _>(error), &Message::builder().build());
    assert_eq!(outcome.verdict(), Verdict::Retry);
    running.stop().await;
}

async fn a_dropped_call_frees_its_slot(world: &World) {
    let queue = world.unique("q");
    let broker = world.with(Topology::new().queue(&queue)).await;
    let (service, mut calls) = scripted();
    let running = start(&broker, Consumer::new(&broker, &queue), ReplyLayer::new().layer(service));
    let limited = ServiceBuilder::new().concurrency_limit(1).service(requester(&broker).await);
    let call =
        |number| tokio::spawn(limited.clone().oneshot(Outgoing::to_queue(&queue, Json(number))));

    let first = call(1);
    let unanswered = calls.next().await;
    let second = call(2);
    assert_eq!(metric("acemq_request_in_flight", &[&queue]), 1.0);
    first.abort();
    calls.next().await.answer(value(4));

    assert_eq!(decode::<Json<u64>>(&second.await.unwrap().unwrap()).unwrap().0, 4);
    assert!(first.await.unwrap_err().is_cancelled());
    assert_eq!(metric("acemq_request_in_flight", &[&queue]), 0.0);
    assert_eq!(metric("acemq_request_total", &[&queue, "cancelled"]), 1.0);
    unanswered.ack();
    running.stop().await;
}

async fn the_reply_queue_goes_with_the_last_clone(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (running, mut calls) = respond(&broker, once());
    let answer = ask(&requester(&broker).await, request(1));
    let request = calls.next().await;
    let queue = address(&request);
    assert!(queue.starts_with("acemq-reply-"), "{queue}");
    assert!(broker.queue_status(&queue).await.unwrap().is_some());

    request.answer(value(2));
    assert_eq!(number(answer).await, 2);
    eventually("the queue goes", async || broker.queue_status(&queue).await.unwrap().is_none())
        .await;
    running.stop().await;
}

async fn a_prefix_names_the_queue(world: &World) {
    let broker = world.with_queue(&once()).await;
    let longest = "x".repeat(222);
    let answer = ask(&Requester::start_with_prefix(&broker, &longest).await.unwrap(), request(1));
    assert!(address(&world.take_one("q").await).starts_with(&format!("{longest}-")));
    answer.abort();

    let too_long = Requester::start_with_prefix(&broker, &"x".repeat(223)).await.unwrap_err();
    assert_eq!(too_long.kind(), ErrorKind::InvalidInput);
}

#[tokio::test(start_paused = true)]
async fn the_metrics_count_each_end_and_are_those_of_the_manual() {
    let world = World::memory();
    let queue = world.unique("q");
    let broker = world.with(Topology::new().work_queue(&queue, &once())).await;
    let (service, mut calls) = scripted();
    let running = start(&broker, Consumer::new(&broker, &queue), ReplyLayer::new().layer(service));
    let requester = Requester::start(&broker).await.unwrap();
    let request = || Outgoing::to_queue(&queue, "body");

    let answered = ask(&requester, request());
    let reply_queue = address(&calls.next().await.answer(value(1)));
    number(answered).await;
    let failed = ask(&requester, request());
    calls.next().await.fail("no");
    error(failed).await;
    let start = tokio::time::Instant::now();
    assert_eq!(error(ask(&requester, request())).await.kind(), RequestErrorKind::TimedOut);
    assert_eq!(start.elapsed(), secs(30));
    let impatient = ServiceBuilder::new().timeout(secs(1)).service(requester.clone());
    let elapsed = impatient.oneshot(request()).await.unwrap_err();
    assert!(elapsed.is::<tower::timeout::error::Elapsed>());

    let dropped = || metric("acemq_request_replies_dropped_total", &["unawaited"]);
    let before = dropped();
    for late in calls.take(2).await {
        late.answer(value(1));
    }
    broker.memory().unwrap().idle().await;
    assert!(dropped() >= before + 2.0);
    for outcome in ["answered", "failed", "timed_out", "cancelled"] {
        assert_eq!(metric("acemq_request_total", &[&queue, outcome]), 1.0, "{outcome}");
    }
    assert_eq!(metric("acemq_request_duration_sum", &[&queue, "timed_out"]), 30.0);
    assert!(metric("acemq_publish_total", &["(reply)", "confirmed"]) >= 4.0);

    // With no buckets set, the exporter makes a summary of each histogram.
    let page = prometheus().render().replace(" summary\n", " histogram\n");
    assert!(!page.contains(&reply_queue));
    metric_names::Page(&page).assert_matches_the_manual(|name| name.starts_with("acemq_request"));
    running.stop().await;
}
