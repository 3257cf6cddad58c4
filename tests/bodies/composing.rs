//! The three steps together, and among the other layers.

use tower::{Layer, Service, ServiceBuilder, ServiceExt, limit::GlobalConcurrencyLimitLayer};
use tower_rabbitmq::{body::*, *};

use crate::{
    fixtures::*,
    support::{logs::with_warnings, process::*, raw::contains, *},
};

on_both!(
    one_value_serves_a_publisher_an_outbox_and_a_stack,
    a_rerun_in_place_decodes_anew,
    a_parked_message_gives_back_a_shared_permit,
    a_dead_letter_is_read_after_a_replay_until_its_body_is_swept,
    a_batch_gets_decoded_bodies_and_one_that_cannot_be_read_is_left_out,
    a_key_keeps_its_order_while_the_store_is_away,
);

async fn one_value_serves_a_publisher_an_outbox_and_a_stack(world: &World) {
    let broker = with_queue_and_out(world, &once()).await;
    let store = TestStore::default();
    let bodies = all_three(&store);
    let pass_on = handler(|message: Message| async move {
        assert_eq!(text(&message), long_secret());
        Outgoing::raw("", "out", message.properties().clone(), message.body().clone())
    });
    let consumer = consume(&broker, stack_with(&bodies, once(), pass_on));

    let mut publisher = ServiceBuilder::new().layer(bodies.clone()).service(broker.publisher());
    let order = Outgoing::to_queue("q", long_secret());
    publisher.ready().await.unwrap().call(order.clone()).await.unwrap();
    // An outbox stores the parts, and its relay may or may not have the layer.
    let (exchange, key, properties, body) =
        bodies.encode(order).await.unwrap().into_parts().unwrap();
    let row = Outgoing::raw(exchange, key, properties, body);
    broker.publisher().send(row.clone()).await.unwrap();
    publisher.oneshot(row).await.unwrap();

    for published in world.take("out", 3).await {
        assert_eq!(published.properties().content_type.as_deref(), Some(ENCRYPTED_TYPE));
        assert_eq!(published.properties().content_encoding.as_deref(), Some("zstd"));
        assert_eq!(text(&bodies.decode(published).await.unwrap()), long_secret());
    }
    assert_eq!(store.bodies().len(), 2 + 3);
    for stored in store.bodies() {
        assert!(stored.len() < 100 && !contains(&stored, SECRET.as_bytes()));
    }
    consumer.stop().await;
}

async fn a_rerun_in_place_decodes_anew(world: &World) {
    let policy = RetryPolicy::fixed(3, ms(1));
    let broker = world.with_queue(&policy).await;
    let bodies = all_three(&TestStore::default());
    let (service, mut calls) = scripted();
    let stack = OrderByKeyLayer::new(|_| ()).layer(full_stack(policy, 1, bodies.layer(service)));
    let consumer = consume(&broker, stack);
    let sent = encoded(&bodies, long_secret()).await;
    world.send([sent.clone()]).await;
    for attempt in 1..=3 {
        let message = calls.next().await.fail("no");
        assert_eq!((text(&message), message.envelope().attempt()), (&*long_secret(), attempt));
    }
    assert_eq!(world.take_one("q.dlq").await.body(), sent.body());
    consumer.stop().await;
}

async fn a_parked_message_gives_back_a_shared_permit(world: &World) {
    let broker = world.with_queue(&once()).await;
    let limit = GlobalConcurrencyLimitLayer::new(1);
    let consumer = consume(&broker, encrypting().layer(limit.layer(handler(|| async {}))));
    parked_reason(world, Outgoing::to_queue("q", "plain")).await;
    limit.layer(handler(|| async {})).ready_oneshot().await.unwrap();
    consumer.stop().await;
}

async fn a_dead_letter_is_read_after_a_replay_until_its_body_is_swept(world: &World) {
    let broker = world.with_queue(&once()).await;
    let folder = tempfile::tempdir().unwrap();
    let store = FileStore::open(folder.path()).unwrap();
    let bodies = encrypting()
        .compression(CompressionLayer::gzip())
        .claim_check(ClaimCheckLayer::new(store.clone()).threshold(0));
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, stack_with(&bodies, once(), service));
    let replay = async || {
        world.wait_for_depth("q.dlq", 1).await;
        replay::Failures::of(&broker, "q").replay().await.unwrap();
    };

    world.send([encoded(&bodies, long_secret()).await]).await;
    calls.next().await.fail("no");
    replay().await;
    assert_eq!(text(&calls.next().await.fail("no")), long_secret());

    // A file's time may be a tick ahead of the clock's.
    eventually("it is swept", async || store.sweep(secs(0)).await.unwrap().bodies == 1).await;
    replay().await;
    assert_says(world.take_one("q.parked").await.envelope().error().unwrap(), "it was swept");
    consumer.stop().await;
}

async fn a_batch_gets_decoded_bodies_and_one_that_cannot_be_read_is_left_out(world: &World) {
    let broker = with_queue_and_out(world, &once()).await;
    let bodies = all_three(&TestStore::default());
    let count = batch(|texts: Vec<String>| async move {
        let counted = |text| Outgoing::to_queue("out", format!("{text} of {}", texts.len()));
        texts.iter().map(counted).collect::<Vec<_>>()
    });
    let consumer = consume(&broker, bodies.layer(count.max_size(2).max_wait(secs(3600))));

    world.send([encoded(&bodies, "a").await]).await;
    assert_says(&parked_reason(world, Outgoing::to_queue("q", "plain")).await, "not encrypted");
    world.send([encoded(&bodies, "b").await]).await;
    let mut texts = Vec::new();
    for published in world.take("out", 2).await {
        texts.push(text(&bodies.decode(published).await.unwrap()).to_owned());
    }
    texts.sort();
    assert_eq!(texts, ["a of 2", "b of 2"]);
    consumer.stop().await;
}

async fn a_key_keeps_its_order_while_the_store_is_away(world: &World) {
    let broker = world.with_queue(&once()).await;
    let store = TestStore::default();
    let bodies = encrypting().claim_check(ClaimCheckLayer::new(store.clone()).threshold(1000));
    world.send([encoded(&bodies, long_secret()).await, encoded(&bodies, "small").await]).await;
    store.set(Mood::Failing);
    let (service, mut calls) = scripted();
    let stack = OrderByKeyLayer::new(|_| ()).layer(full_stack(once(), 4, bodies.layer(service)));
    let consumer = consume(&broker, stack);

    store.let_down(2).await;
    store.set(Mood::Working);
    assert_eq!(text(&calls.next().await.ack()), long_secret());
    assert_eq!(text(&calls.next().await.ack()), "small");
    consumer.stop().await;
}

#[tokio::test]
async fn encoding_again_changes_nothing_for_any_choice_of_steps() {
    for choice in 0..8 {
        let mut bodies = BodyLayer::new();
        if choice & 1 != 0 {
            bodies = bodies.compression(CompressionLayer::gzip().min_size(0));
        }
        if choice & 2 != 0 {
            bodies = bodies.encryption(encryption());
        }
        if choice & 4 != 0 {
            bodies = bodies.claim_check(ClaimCheckLayer::new(TestStore::default()).threshold(1000));
        }
        for body in [Vec::new(), noise(10), noise(5000), long_secret().into()] {
            let first = encoded(&bodies, body.clone()).await;
            let (second, warnings) = with_warnings(bodies.encode(first.clone())).await;
            let second = second.unwrap();
            assert_eq!((second.body(), second.properties()), (first.body(), first.properties()));
            assert_eq!(warnings, "");
            assert_eq!(read(&bodies, &second).await.body(), &body);
        }
    }
}

fn sink() -> (
    impl Service<Outgoing, Response = (), Error = BoxError, Future: Send> + Clone + Send,
    std::sync::mpsc::Receiver<Outgoing>,
) {
    let (sender, received) = std::sync::mpsc::channel();
    let send = move |outgoing| std::future::ready(sender.send(outgoing).map_err(Into::into));
    (tower::service_fn(send), received)
}

#[tokio::test]
async fn a_wrong_order_on_the_way_out_says_so() {
    let store = TestStore::default();
    let order = Outgoing::to_queue("q", long_secret());
    let (publisher, sent) = sink();

    let stores_first = storing_all(&store).layer(encryption().layer(publisher.clone()));
    let error = stores_first.oneshot(order.clone()).await.unwrap_err();
    assert_eq!(error.downcast_ref::<BodyError>().unwrap().kind(), BodyErrorKind::WrongOrder);
    assert_says(&error.to_string(), "its store may hold plaintext");
    assert!(sent.try_recv().is_err());

    let compresses_last = encryption().layer(CompressionLayer::gzip().layer(publisher));
    for says_so in [true, false] {
        let (result, warnings) =
            with_warnings(compresses_last.clone().oneshot(order.clone())).await;
        result.unwrap();
        assert_eq!(warnings.contains("came to compression too late"), says_so, "{warnings}");
        assert_eq!(text(&read(&encrypting(), &sent.try_recv().unwrap()).await), long_secret());
    }
}

async fn run(stack: impl Stack, sent: &Outgoing) -> (Outcome, String) {
    let message = delivered(sent);
    let (result, warnings) = with_warnings(stack.oneshot(message.clone())).await;
    (Outcome::from_result(result, &message), warnings)
}

#[tokio::test]
async fn a_wrong_order_on_the_way_in_says_so() {
    let store = TestStore::default();
    let stored = encoded(&all_three(&store), Json(long_secret())).await;
    let unstored = encrypting().compression(CompressionLayer::zstd());
    let unstored = encoded(&unstored, Json(long_secret())).await;
    let work = handler(|Json(_): Json<String>| async {});
    let claim = storing_all(&store);
    let gzip = CompressionLayer::gzip();

    for ((outcome, _), cause) in [
        (
            run(encryption().layer(claim.layer(work.clone())), &stored).await,
            "a ClaimCheckLayer must",
        ),
        (run(gzip.layer(claim.layer(work.clone())), &stored).await, "a ClaimCheckLayer must"),
        (
            run(gzip.layer(encryption().layer(work.clone())), &unstored).await,
            "an EncryptionLayer must",
        ),
        (run(work.clone(), &stored).await, "a ClaimCheckLayer must"),
        (run(claim.layer(work.clone()), &stored).await, "an EncryptionLayer must"),
        (
            run(encryption().layer(work.clone()), &unstored).await,
            "\"zstd\", and no layer has undone",
        ),
    ] {
        assert_eq!(outcome.verdict(), Verdict::Park);
        assert_says(&outcome.reason(), cause);
    }

    // A small body would get through, and the first large one be parked long after the deploy.
    let small = encoded(&encrypting(), Json("a")).await;
    let (outcome, _) = run(gzip.layer(encryption().layer(work)), &small).await;
    assert_eq!(outcome.verdict(), Verdict::Requeue);
    assert_says(&outcome.error_text(), "put the steps in one BodyLayer");
}

#[tokio::test]
async fn separate_layers_in_the_right_order_work_as_one() {
    let store = TestStore::default();
    let stack = ServiceBuilder::new()
        .layer(storing_all(&store))
        .layer(encryption())
        .layer(CompressionLayer::gzip())
        .service(handler(|body: String| async { Outgoing::to_queue("out", body) }));
    for body in ["small".to_owned(), long_secret()] {
        let (outcome, warnings) =
            run(stack.clone(), &encoded(&all_three(&store), &*body).await).await;
        assert_eq!(text(&read(&all_three(&store), &outcome.publishes()[0]).await), body);
        assert_eq!(warnings, "");
    }
}

#[tokio::test]
async fn a_layer_may_leave_some_publishes_alone() {
    let bodies = encrypting().encode_if(|outgoing| outgoing.routing_key() != "audit");
    let both = handler(|| async {
        let publish = |queue| Outgoing::to_queue(queue, "hello");
        Outcome::ack().and_publish(publish("audit")).and_publish(publish("out"))
    });
    let (outcome, _) = run(bodies.layer(both), &encoded(&bodies, "in").await).await;
    assert_eq!(outcome.publishes()[0].body(), "hello");
    assert_eq!(read(&bodies, &outcome.publishes()[1]).await.body(), "hello");
}

#[tokio::test]
async fn an_order_layer_inside_is_refused() {
    let sent = encoded(&encrypting(), "in").await;
    let order = OrderByKeyLayer::new(|_| ());
    let (outcome, _) = run(encrypting().layer(order.layer(handler(|| async {}))), &sent).await;
    assert_eq!(outcome.verdict(), Verdict::Requeue);
    assert_says(&outcome.error().unwrap().to_string(), "put OrderByKeyLayer outermost");
    let (outcome, _) = run(order.layer(encrypting().layer(handler(|| async {}))), &sent).await;
    assert_eq!(outcome.verdict(), Verdict::Ack);
}

#[tokio::test]
async fn layers_that_look_at_a_body_see_the_decoded_one_only_inside() {
    let bodies = all_three(&TestStore::default());
    let sent = encoded(&bodies, Json([long_secret()])).await;
    let work = handler(|| async {});
    let park = ParkLayer::new().max_body_size(1000);
    assert_eq!(run(park.layer(bodies.layer(work.clone())), &sent).await.0.verdict(), Verdict::Ack);
    let (outcome, _) = run(bodies.layer(park.layer(work)), &sent).await;
    assert_says(&outcome.reason(), "over the limit of 1000");

    let envelope =
        EnvelopeLayer::new().type_from(|it| it.body().starts_with(b"[").then(|| "list".into()));
    let is_list = handler(|it: Envelope| async move { assert_eq!(it.message_type(), "list") });
    assert_eq!(run(bodies.layer(envelope.layer(is_list)), &sent).await.0.verdict(), Verdict::Ack);
}

#[tokio::test]
async fn the_example_needs_no_set_up() {
    let mut example = Process::spawn(&mut example("documents"));
    assert!(example.exit().await.success(), "{}", example.err.text());
    for part in
        ["note.txt has 3 words", "book.txt has 4000000 words", "is not encrypted", "swept 1 "]
    {
        assert_says(&example.out.text(), part);
    }
}

#[tokio::test]
async fn a_message_that_is_encoded_anew_keeps_its_fingerprint() {
    let store = TestStore::default();
    for bodies in
        [encrypting(), BodyLayer::new().claim_check(storing_all(&store)), all_three(&store)]
    {
        let fingerprint = async |body: String| {
            let sent = bodies.encode(Outgoing::to_queue("q", body).id(7)).await.unwrap();
            read(&bodies, &sent).await.fingerprint()
        };
        assert_eq!(fingerprint(long_secret()).await, fingerprint(long_secret()).await);
        assert_ne!(fingerprint(long_secret()).await, fingerprint(long_secret() + "!").await);
    }
}
