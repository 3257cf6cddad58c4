//! Two different messages are never taken for one, and a true duplicate is never done twice.

use std::collections::BTreeSet;

use tower::{Layer, ServiceBuilder};
use tower_rabbitmq::{
    dedup::MemoryStore,
    replay::Failures,
    reply::{ReplyLayer, Requester},
    slip::{Pipeline, SlipLayer},
    stream::{MemoryCheckpoints, Reader, Start},
    *,
};

use crate::support::*;

on_both!(
    virtual_hosts_that_share_a_store_each_run_their_own,
    an_id_is_a_duplicate_only_with_the_same_type,
    a_message_with_no_id_is_parked_by_deduplication,
    different_messages_with_one_id_publish_different_ids,
    the_forks_of_a_step_have_ids_of_their_own_under_an_id_header,
    a_request_that_is_sent_again_gets_its_first_answer,
    our_headers_count_only_on_the_queue_that_wrote_them,
);

fn deduplicated(store: &MemoryStore, inner: Scripted) -> impl Stack + use<> {
    ServiceBuilder::new().concurrency_limit(1).layer(DedupLayer::new(store.clone())).service(inner)
}

async fn virtual_hosts_that_share_a_store_each_run_their_own(first: &World) {
    let second = if first.is_paused() { World::memory() } else { World::rabbitmq().await };
    let (store, checkpoints) = (MemoryStore::new(), MemoryCheckpoints::new());
    let run_in = async |world: &World| {
        let builder = Broker::builder(&world.url).virtual_host(&world.name);
        let broker = builder.connect(&Shutdown::new()).await.unwrap();
        broker.declare(Topology::new().queue("q").queue(Queue::stream("s"))).await.unwrap();
        let (service, mut calls) = scripted();
        world
            .send(
                ["7", "last"]
                    .map(|id| Outgoing::to_queue("q", id).id(id.replace("last", &world.name))),
            )
            .await;
        let consumer = consume(&broker, deduplicated(&store, service.clone()));
        assert_eq!(
            [text(&calls.next().await.ack()), text(&calls.next().await.ack())],
            ["7", "last"]
        );

        world.send([Outgoing::to_queue("s", &*world.name)]).await;
        let reader = Reader::new(&broker, "s", Start::First).checkpoint("r", checkpoints.clone());
        let reading = tokio::spawn(reader.run(service));
        assert_eq!(text(&calls.next().await.ack()), world.name);
        consumer.stop().await;
        reading.await.unwrap().unwrap();
    };
    run_in(first).await;
    second.run(run_in).await;
}

async fn an_id_is_a_duplicate_only_with_the_same_type(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    let ours = |kind: &str| Outgoing::to_queue("q", kind).id(7).message_type(kind);
    let foreign = |kind: &str| {
        let mut properties = Properties::default();
        (properties.message_id, properties.kind) = (Some("7".into()), Some(kind.into()));
        Outgoing::raw("", "q", properties, kind.to_owned())
    };
    let last = Outgoing::to_queue("q", "last");
    world
        .send([
            ours("charge"),
            ours("refund"),
            ours("charge"),
            foreign("a"),
            foreign("b"),
            foreign("a"),
            last,
        ])
        .await;
    let consumer = consume(&broker, deduplicated(&MemoryStore::new(), service));
    for expected in ["charge", "refund", "a", "b", "last"] {
        assert_eq!(text(&calls.next().await.ack()), expected);
    }
    consumer.stop().await;
}

async fn a_message_with_no_id_is_parked_by_deduplication(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world
        .send([
            Outgoing::raw("", "q", Properties::default(), "no id"),
            Outgoing::to_queue("q", "last"),
        ])
        .await;
    let consumer = consume(&broker, deduplicated(&MemoryStore::new(), service));
    assert_eq!(text(&calls.next().await.ack()), "last");
    assert!(
        world.take_one("q.parked").await.envelope().error().unwrap().contains("allow_missing_id")
    );
    consumer.stop().await;
}

async fn different_messages_with_one_id_publish_different_ids(world: &World) {
    let broker = world.with(Topology::new().queue("q").queue("next")).await;
    world
        .send(
            ["placed", "paid", "shipped", "paid"]
                .map(|body| Outgoing::to_queue("q", body).id("order-7")),
        )
        .await;
    let passes_on = handler(|body: String| async {
        Outcome::ack().and_publish(Outgoing::to_queue("next", body))
    });
    let consumer = consume(&broker, passes_on);
    let published = world.take("next", 4).await;
    let ids: BTreeSet<_> = published.iter().map(|it| it.envelope().id()).collect();
    let pairs: BTreeSet<_> = published.iter().map(|it| (it.envelope().id(), text(it))).collect();
    assert_eq!((ids.len(), pairs.len()), (3, 3));
    consumer.stop().await;
}

#[tokio::test]
async fn a_derived_id_stands_for_its_message_until_a_handler_reuses_it() {
    let publishes = handler(async || Outcome::ack().and_publish(Outgoing::to_queue("next", "")));
    let plan = plan_for(publishes, Message::builder().id("7")).await;
    let derived = plan.publishes()[0].properties();
    let fingerprint = |properties: &Properties, body: &'static str| {
        Message::builder().properties(properties.clone()).body(body).build().fingerprint()
    };
    assert_eq!(fingerprint(derived, "at 10:00"), fingerprint(derived, "at 10:01"));

    let id = derived.message_id.as_deref().unwrap();
    let reused = Outgoing::to_queue("next", "").id(id).causation_id(id);
    assert_ne!(
        fingerprint(reused.properties(), "paid"),
        fingerprint(reused.properties(), "shipped")
    );
}

async fn the_forks_of_a_step_have_ids_of_their_own_under_an_id_header(world: &World) {
    let pipeline = Pipeline::new("p", ["a", "b"]).unwrap();
    let broker = world.with(Topology::new().pipeline(&pipeline, &once())).await;
    let step = |queue, work: Scripted| {
        let stack = ServiceBuilder::new()
            .layer(EnvelopeLayer::new().id_header("id"))
            .concurrency_limit(1)
            .layer(DedupLayer::new(MemoryStore::new()))
            .layer(SlipLayer::for_pipeline(&pipeline));
        start(&broker, Consumer::new(&broker, queue), stack.service(work))
    };
    let ((first, mut forks), (second, mut calls)) = (scripted(), scripted());
    let steps = [step("p.a", first), step("p.b", second)];
    world.send([pipeline.start("in").header("id", "7")]).await;
    forks.next().await.answer(
        ["x", "y", "z"]
            .map(Outgoing::unaddressed)
            .into_iter()
            .fold(Outcome::ack(), Outcome::and_publish),
    );

    assert_eq!(text(&calls.next().await.ack()), "x");
    for expected in ["y", "z"] {
        let hop = tokio::time::timeout(secs(60), calls.next())
            .await
            .expect("it was taken for a duplicate")
            .ack();
        assert_eq!((text(&hop), hop.header("id")), (expected, Some(&"7".into())));
    }
    for step in steps {
        step.stop().await;
    }
}

async fn a_request_that_is_sent_again_gets_its_first_answer(world: &World) {
    let orders: [fn(Scripted) -> Scripted; 2] = [
        |inner| {
            Scripted::new(ReplyLayer::new().layer(DedupLayer::new(MemoryStore::new()).layer(inner)))
        },
        |inner| {
            Scripted::new(DedupLayer::new(MemoryStore::new()).layer(ReplyLayer::new().layer(inner)))
        },
    ];
    for order in orders {
        let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
        let responder = consume(&broker, order(service));
        let request = Outgoing::to_queue("q", "reserve");
        let impatient = Requester::start(&broker).await.unwrap().timeout(ms(200));
        let (timed_out, run) = tokio::join!(impatient.ask::<String>(request.clone()), calls.next());
        timed_out.unwrap_err();
        run.answer(Outcome::ack().and_publish(Outgoing::unaddressed("reservation 1")))
            .settlement()
            .await;

        let another = Requester::start(&broker).await.unwrap();
        assert_eq!(another.ask::<String>(request).await.unwrap(), "reservation 1");
        responder.stop().await;
        calls.assert_none();
    }
}

async fn our_headers_count_only_on_the_queue_that_wrote_them(world: &World) {
    let broker =
        world.with(Topology::new().work_queue("a", &once()).work_queue("b", &once())).await;
    let (service, mut calls) = scripted();
    let steps =
        ["a", "b"].map(|queue| start(&broker, Consumer::new(&broker, queue), service.clone()));
    world.send([Outgoing::to_queue("a", "body")]).await;
    calls.next().await.answer(Outcome::reject("at a"));

    // Another library replays it, and its step carries every header on.
    let mut properties = world.take_one("a.dlq").await.properties().clone();
    properties.headers.remove("x-acemq-error");
    properties.headers.insert("acemq-replay-count", 1);
    world.send([Outgoing::raw("", "b", properties.clone(), "body")]).await;
    assert_eq!(calls.next().await.ack().envelope().routing_key(), "b");

    properties.headers.insert("x-acemq-error", "at b");
    world.send([Outgoing::raw("", "b.dlq", properties, "body")]).await;
    assert_eq!(Failures::of(&broker, "b").replay().await.unwrap().matched, 1);
    assert_eq!(calls.next().await.ack().envelope().routing_key(), "b");
    for step in steps {
        step.stop().await;
    }
}
