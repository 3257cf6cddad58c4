//! Drains, outages and refusals, on both sides.

use tokio::time::{Instant, sleep};
use tower_rabbitmq::memory::{Access, Version};

use crate::*;

on_both!(
    a_handler_gets_replies_during_the_drain,
    a_responder_in_a_later_stage_answers_the_drain_of_its_own_process,
    a_call_does_not_keep_the_broker_from_closing,
    a_lost_connection_fails_the_waiting_calls_and_no_later_one,
    a_deleted_reply_queue_is_replaced,
);
on_rabbitmq!(@only_rabbitmq
    a_half_open_connection_does_not_lock_the_requester_out,
    a_login_that_may_not_read_is_refused_at_the_start_and_leaves_no_queue,
);

/// A handler that asks `q` twice, the second time once the drain has begun, and passes the sum on.
fn ask_twice(requester: Requester) -> impl Stack {
    handler(move |shutdown: Shutdown| async move {
        let Json(first): Json<u64> = requester.ask(request(1)).await?;
        shutdown.draining().await;
        let Json(second): Json<u64> = requester.ask(request(2)).await?;
        let sum = Outgoing::to_queue("sums", Json(first + second));
        Ok::<_, RequestError>(Outcome::ack().and_publish(sum))
    })
}

/// Its drain has all the time that a slow machine needs.
async fn asking_process(world: &World) -> Broker {
    let broker = world.connect(Shutdown::builder().bound(secs(200)).build()).await;
    // A quorum queue would count a cancelled consumer for as long as that holds a delivery.
    let jobs = Queue::classic("jobs");
    let topology = Topology::new().work_queue("q", &once()).queue(jobs).queue("sums");
    broker.declare(topology).await.unwrap();
    world.send_numbers("jobs", 1).await;
    broker
}

async fn a_handler_gets_replies_during_the_drain(world: &World) {
    let broker = asking_process(world).await;
    let (responder, mut calls) = respond(&world.connect(Shutdown::new()).await, once());
    let supervisor = Supervisor::new(&broker)
        .consumer(Consumer::new(&broker, "jobs"), ask_twice(requester(&broker).await));
    let process = tokio::spawn(supervisor.run());

    let first = calls.next().await;
    broker.shutdown().trigger();
    eventually("the consumer cancels", async || world.status("jobs").await.unwrap().consumers == 0)
        .await;
    first.answer(value(10));
    calls.next().await.answer(value(20));

    process.await.unwrap().unwrap();
    assert_eq!(text(&world.take_one("sums").await), "30");
    assert_eq!(world.depth("jobs").await, 0);
    responder.stop().await;
}

async fn a_responder_in_a_later_stage_answers_the_drain_of_its_own_process(world: &World) {
    let broker = asking_process(world).await;
    let (service, mut calls) = scripted();
    let supervisor = Supervisor::new(&broker)
        .consumer(Consumer::new(&broker, "jobs"), ask_twice(requester(&broker).await))
        .stage(&broker.shutdown().next_stage())
        .consumer(Consumer::new(&broker, "q"), ReplyLayer::new().layer(service));
    let process = tokio::spawn(supervisor.run());

    calls.next().await.answer(value(10));
    broker.shutdown().trigger();
    calls.next().await.answer(value(20));
    process.await.unwrap().unwrap();
    assert_eq!(text(&world.take_one("sums").await), "30");
}

async fn a_call_does_not_keep_the_broker_from_closing(world: &World) {
    let broker = world.connect(Shutdown::builder().bound(secs(24 * 3600)).build()).await;
    broker.declare(Topology::new().queue("q")).await.unwrap();
    let answer = ask(&requester(&broker).await, request(1));
    world.wait_for_depth("q", 1).await;

    broker.close().await.unwrap();
    assert!(!broker.shutdown().is_cancelled());
    assert_eq!(error(answer).await.kind(), RequestErrorKind::ConnectionLost);
}

async fn a_lost_connection_fails_the_waiting_calls_and_no_later_one(world: &World) {
    let broker = world.with_queue(&once()).await;
    let requester = requester(&broker).await;
    let lost = ask(&requester, request(1));
    world.wait_for_depth("q", 1).await;
    let mut events = broker.events();
    world.cut_connections().await;

    assert_eq!(error(lost).await.kind(), RequestErrorKind::ConnectionLost);
    let is_publishing_lost = |event: &Event| {
        matches!(event, Event::Disconnected { role: ConnectionRole::Publishing, .. })
    };
    next_event(&mut events, is_publishing_lost).await;
    let answer = ask(&requester, request(2));
    let running = consume(&broker, doubler());
    assert_eq!(number(answer).await, 4);
    running.stop().await;
}

async fn a_deleted_reply_queue_is_replaced(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (running, mut calls) = respond(&broker, once());
    let requester = requester(&broker).await;
    let lost = ask(&requester, request(1));
    let first = calls.next().await;
    broker.delete_queue(&address(&first)).await.unwrap();

    assert_eq!(error(lost).await.kind(), RequestErrorKind::ConnectionLost);
    first.answer(value(1));
    let answer = ask(&requester, request(2));
    calls.next().await.answer(value(2));
    assert_eq!(number(answer).await, 2);
    running.stop().await;
}

async fn a_half_open_connection_does_not_lock_the_requester_out(world: &World) {
    let responder = world.with_queue(&once()).await;
    let (running, mut calls) = respond(&responder, once());
    let proxy = proxy::Proxy::to(world.address()).await;
    // The proxy keeps the broker's end open only until its next change, so the way back is direct.
    let urls = format!("{},{}", world.url_at(&proxy.address), world.url);
    let broker = Broker::connect(&urls, &Shutdown::new()).await.unwrap();
    let requester = requester(&broker).await;
    let lost = ask(&requester, request(1));
    let first = calls.next().await;
    let mut events = broker.events();

    proxy.set(proxy::Link::HalfOpen);
    assert_eq!(error(lost).await.kind(), RequestErrorKind::ConnectionLost);
    let is_publishing_back = |event: &Event| {
        matches!(event, Event::Reconnected { role: ConnectionRole::Publishing, .. })
    };
    next_event(&mut events, is_publishing_back).await;
    let answer = ask(&requester, request(2));
    calls.next().await.answer(value(2));
    assert_eq!(number(answer).await, 2);
    let locked = responder.queue_status(&address(&first)).await.unwrap_err();
    assert!(locked.to_string().contains("RESOURCE_LOCKED"), "{locked}");
    first.ack();
    running.stop().await;
}

async fn a_login_that_may_not_read_is_refused_at_the_start_and_leaves_no_queue(world: &World) {
    world.permit(".*", ".*", "^$").await;
    let broker = world.connect(Shutdown::new()).await;
    let refusal = Requester::start(&broker).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::AccessRefused);

    let text = refusal.to_string();
    let queue = text.split('"').nth(1).unwrap();
    assert!(queue.starts_with("acemq-reply-"), "{text}");
    assert_eq!(broker.queue_status(queue).await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_request_is_acked_only_after_its_reply_is_confirmed() {
    let world = World::memory();
    let memory = world.memory.clone().unwrap();
    let broker = with_reply_queue(&world, &once()).await;
    memory.stall_queue("replies", true);
    let (running, mut calls) = respond(&broker, once());
    world.send([request_to_count(1).id("one")]).await;
    calls.next().await.answer(value(7));
    sleep(secs(10)).await;
    assert_eq!(memory.unacked("q"), 1);

    memory.cut_connections();
    memory.stall_queue("replies", false);
    calls.next().await.answer(value(7));
    memory.settled().await;
    let replies = memory.messages("replies");
    assert!(!replies.is_empty());
    assert!(replies.iter().all(|it| it.envelope().id() == replies[0].envelope().id()));
    running.stop().await;
}

/// A broker where a request to the exchange `both` reaches `q`, and is never confirmed.
async fn with_no_confirms(world: &World) -> Broker {
    let topology = Topology::new().work_queue("q", &once()).queue("stalled");
    let topology = topology.exchange(Exchange::fanout("both")).bind("q", "both", "");
    world.memory.as_ref().unwrap().stall_queue("stalled", true);
    world.with(topology.bind("stalled", "both", "")).await
}

#[tokio::test(start_paused = true)]
async fn a_reply_need_not_wait_for_the_confirm_which_is_still_counted() {
    let world = World::memory();
    let broker = with_no_confirms(&world).await;
    let running = consume(&broker, doubler());
    let key = world.unique("key");
    let start = Instant::now();

    let request = Outgoing::to_exchange("both", &key, Json(4));
    assert_eq!(number(ask(&requester(&broker).await, request)).await, 8);
    assert_eq!(start.elapsed(), secs(0));
    broker.memory().unwrap().stall_queue("stalled", false);
    running.stop().await;
    assert_eq!(metric("acemq_publish_total", &[&key, "confirmed"]), 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_call_outlasts_a_confirm_that_never_comes() {
    let world = World::memory();
    let broker = with_no_confirms(&world).await;
    let requester = requester(&broker).await;
    let request = || Outgoing::to_exchange("both", "", Json(4));
    let answered = ask(&requester, request());

    let error = error(ask(&requester.timeout(secs(60)), request())).await;
    assert_eq!(error.kind(), RequestErrorKind::TimedOut);
    assert!(error.to_string().contains("no confirm came in time"), "{error}");
    let _running = consume(&broker, doubler());
    assert_eq!(number(answered).await, 8);
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_through_an_outage_within_its_timeout() {
    for version in [Version::V3_13, Version::V4_2, Version::V4_3] {
        let world = World::memory();
        let memory = world.memory.clone().unwrap();
        memory.behave_as(version);
        let broker = world.with_queue(&once()).await;
        let running = consume(&broker, doubler());
        let requester = requester(&broker).await;
        memory.set_reachable(false);
        memory.cut_connections();
        sleep(secs(1)).await;

        let patient = ask(&requester, request(1));
        let error = error(ask(&requester.clone().timeout(secs(120)), request(2))).await;
        assert_eq!(error.kind(), RequestErrorKind::NotSent, "{error}");
        memory.set_reachable(true);
        assert_eq!(number(patient).await, 2);
        running.stop().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_fails_calls_at_once_until_it_is_mended() {
    let world = World::memory();
    let memory = world.memory.clone().unwrap();
    let broker = world.with_queue(&once()).await;
    let requester = requester(&broker).await;
    memory.refuse_access(Access::Write, "amq.default", true);
    assert_eq!(error(ask(&requester, request(1))).await.kind(), RequestErrorKind::NotSent);
    memory.refuse_access(Access::Write, "amq.default", false);

    memory.refuse_logins(true);
    memory.cut_connections();
    sleep(secs(3600)).await;
    let start = Instant::now();
    let error = error(ask(&requester, request(1))).await;
    assert_eq!((error.kind(), start.elapsed()), (RequestErrorKind::NotSent, secs(0)));
    assert!(error.to_string().contains("ACCESS_REFUSED"), "{error}");

    memory.refuse_logins(false);
    sleep(secs(60)).await;
    let running = consume(&broker, doubler());
    assert_eq!(number(ask(&requester, request(1))).await, 2);
    running.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_requester_reconnects_during_the_drain() {
    let world = World::memory();
    let broker = asking_process(&world).await;
    let _responder = consume(&world.connect(Shutdown::new()).await, doubler());
    let requester = Requester::start(&broker).await.unwrap();

    broker.shutdown().trigger();
    world.cut_connections().await;
    sleep(secs(1)).await;
    assert_eq!(number(ask(&requester, request(2))).await, 4);
}
