//! A claim check whose store is away.

use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_rabbitmq::{body::*, *};

use crate::{fixtures::*, support::*};

on_both!(
    a_delivery_waits_for_its_body_at_no_cost,
    a_publish_waits_for_the_store_and_the_handler_runs_once,
    the_drain_does_not_wait_for_a_store_that_hangs,
    the_drain_hands_back_what_cannot_be_stored,
    a_handler_that_ends_in_the_drain_gets_its_publish_stored,
);

struct Scene {
    store: TestStore,
    bodies: BodyLayer,
    calls: Calls,
    consumer: Running,
}

impl Scene {
    /// One stored message, and a consumer that allows one attempt and finds the store in `mood`.
    async fn begin(world: &World, mood: Mood) -> Self {
        let broker = with_queue_and_out(world, &once()).await;
        let store = TestStore::default();
        let bodies = all_three(&store);
        world.send([encoded(&bodies, "in").await]).await;
        store.set(mood);
        let (service, calls) = scripted();
        let consumer = consume(&broker, stack_with(&bodies, once(), service));
        Self { store, bodies, calls, consumer }
    }
}

fn publishing() -> Outcome {
    Outcome::ack().and_publish(Outgoing::to_queue("out", long_secret()))
}

async fn a_delivery_waits_for_its_body_at_no_cost(world: &World) {
    let mut scene = Scene::begin(world, Mood::Failing).await;
    scene.store.let_down(2).await;
    degraded_with(&Health::new(&scene.consumer.broker), &["store is away"]).await;
    scene.calls.assert_none();

    scene.store.set(Mood::Working);
    let message = scene.calls.next().await.ack();
    assert_eq!((text(&message), message.envelope().attempt()), ("in", 1));
    scene.consumer.stop().await;
    for queue in ["q", "q.dlq", "q.parked"] {
        assert_eq!(world.resting_depth(queue).await, 0);
    }
}

async fn a_publish_waits_for_the_store_and_the_handler_runs_once(world: &World) {
    let mut scene = Scene::begin(world, Mood::Working).await;
    let call = scene.calls.next().await;
    scene.store.set(Mood::Failing);
    call.answer(publishing());
    scene.store.let_down(3).await;
    degraded_with(&Health::new(&scene.consumer.broker), &["store is away"]).await;
    assert_eq!(world.depth("out").await, 0);

    scene.store.set(Mood::Working);
    let published = world.take_one("out").await;
    assert_eq!(text(&scene.bodies.decode(published).await.unwrap()), long_secret());
    scene.consumer.stop().await;
    scene.calls.assert_none();
    assert_eq!(world.resting_depth("q").await, 0);
}

async fn assert_handed_back(world: &World, consumer: Running) {
    assert_eq!(consumer.stop().await.stranded(), 0);
    assert_eq!(world.take_one("q").await.envelope().attempt(), 1);
    for queue in ["out", "q.dlq", "q.parked"] {
        assert_eq!(world.depth(queue).await, 0);
    }
}

async fn the_drain_does_not_wait_for_a_store_that_hangs(world: &World) {
    let scene = Scene::begin(world, Mood::Hanging).await;
    scene.store.let_down(1).await;
    assert_handed_back(world, scene.consumer).await;
}

async fn the_drain_hands_back_what_cannot_be_stored(world: &World) {
    let mut scene = Scene::begin(world, Mood::Working).await;
    let call = scene.calls.next().await;
    scene.store.set(Mood::Failing);
    call.answer(publishing());
    scene.store.let_down(1).await;
    assert_handed_back(world, scene.consumer).await;
}

async fn a_handler_that_ends_in_the_drain_gets_its_publish_stored(world: &World) {
    let mut scene = Scene::begin(world, Mood::Working).await;
    let call = scene.calls.next().await;
    scene.consumer.broker.shutdown().trigger();
    call.source().shutdown().draining().await;
    call.answer(publishing());
    scene.consumer.stop().await;
    assert_eq!((world.resting_depth("q").await, world.depth("out").await), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_store_that_hangs_counts_as_away() {
    let store = TestStore::default();
    let layer = storing_all(&store).timeout(secs(5));
    let sent = encoded(&BodyLayer::new().claim_check(layer.clone()), "in").await;
    store.set(Mood::Hanging);
    let outcome = layer.layer(handler(|| async {})).oneshot(delivered(&sent)).await.unwrap();
    assert_eq!(outcome.verdict(), Verdict::Defer);
    assert_says(&outcome.error_text(), "no answer came in 5s");
}

#[tokio::test(start_paused = true)]
async fn a_timeout_further_out_costs_an_attempt_only_for_a_slow_handler() {
    let store = TestStore::default();
    let sent = encoded(&all_three(&store), "in").await;
    let run = async |inner: Scripted| {
        let stack = ServiceBuilder::new().timeout(secs(5)).layer(all_three(&store)).service(inner);
        let message = delivered(&sent);
        (Outcome::from_result(stack.oneshot(message.clone()).await, &message), message)
    };
    let (service, mut calls) = scripted();

    store.set(Mood::Hanging);
    let (fetching, message) = run(service.clone()).await;
    assert_eq!((fetching.verdict(), fetching.header_edits().count()), (Verdict::Defer, 0));
    assert_says(&message.source().degradations()[0], "interrupted while its body was read");

    store.set(Mood::Working);
    let answer = async {
        let call = calls.next().await;
        store.set(Mood::Failing);
        call.answer(publishing());
    };
    let ((storing, _), ()) = tokio::join!(run(service.clone()), answer);
    assert_eq!(storing.verdict(), Verdict::Defer);

    store.set(Mood::Working);
    let (handling, message) = run(service).await;
    assert_eq!(handling.verdict(), Verdict::Retry);
    assert!(message.source().degradations().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_publisher_sends_nothing_that_was_not_stored() {
    let world = World::memory();
    let store = TestStore::default();
    let mut publisher = all_three(&store).layer(world.with_queue(&once()).await.publisher());
    store.set(Mood::Failing);
    let error = (&mut publisher).oneshot(Outgoing::to_queue("q", "in")).await.unwrap_err();
    assert_eq!(error.downcast_ref::<BodyError>().unwrap().kind(), BodyErrorKind::StoreUnavailable);
    assert_says(&tower_rabbitmq_layers::format::describe(&*error), "503 from the store");
    assert_eq!(world.depth("q").await, 0);

    store.set(Mood::Working);
    let error = publisher.oneshot(Outgoing::to_queue("nowhere", "in")).await.unwrap_err();
    assert_eq!(error.downcast_ref::<PublishError>().unwrap().kind(), PublishErrorKind::Unroutable);
}
