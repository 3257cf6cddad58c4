//! The headers and properties that could make a worker publish, declare or fetch.

use tower::{Layer, ServiceBuilder};
use tower_rabbitmq::{
    body::{BodyLayer, ClaimCheckLayer, FileStore},
    reply::ReplyLayer,
    slip::{Itinerary, Pipeline, SlipLayer, Stop},
    *,
};

use crate::support::*;

on_both!(
    a_reply_that_is_sent_to_a_work_queue_is_not_run,
    a_step_of_a_pipeline_follows_no_itinerary_out_of_it,
);

async fn a_reply_that_is_sent_to_a_work_queue_is_not_run(world: &World) {
    let broker = world.with(Topology::new().queue("q").queue("payouts")).await;
    let (service, mut calls) = scripted();
    let payouts = start(&broker, Consumer::new(&broker, "payouts"), service);
    let echo = consume(
        &broker,
        ReplyLayer::new().layer(handler(|Json(cents): Json<u32>| async move { Json(cents) })),
    );
    world.send([Outgoing::to_queue("q", Json(900)).header("acemq-reply-to", "payouts")]).await;

    let parked = tokio::select! {
        parked = world.take_one("payouts.parked") => parked,
        _ = calls.next() => panic!("the reply ran as work"),
    };
    assert!(parked.envelope().error().unwrap().contains("accept_replies"));
    payouts.stop().await;
    echo.stop().await;

    let (broker, (service, mut calls)) = (world.connect(Shutdown::new()).await, scripted());
    world.send([Outgoing::raw("", "payouts", parked.properties().clone(), "expected")]).await;
    let expecting = start(&broker, Consumer::new(&broker, "payouts").accept_replies(true), service);
    assert_eq!(text(&calls.next().await.ack()), "expected");
    expecting.stop().await;
}

async fn a_step_of_a_pipeline_follows_no_itinerary_out_of_it(world: &World) {
    let pipeline = Pipeline::new("p", ["a", "b"]).unwrap();
    let broker = world.with(Topology::new().pipeline(&pipeline, &once()).queue("payouts")).await;
    let work = handler(|| async { Json(900) });
    let step = start(
        &broker,
        Consumer::new(&broker, "p.a"),
        SlipLayer::for_pipeline(&pipeline).layer(work),
    );
    let via = |stop| Itinerary::starting_at(Stop::queue("p.a")).then(stop).start("in");
    world.send([via(Stop::queue("payouts")), via(Stop::exchange("p", "b"))]).await;

    world.wait_for_depth("p.b", 1).await;
    step.stop().await;
    assert_eq!(world.depth("payouts").await, 0);
    assert!(
        world.take_one("p.a.dlq").await.envelope().error().unwrap().contains("allow_itineraries")
    );

    let allowing = SlipLayer::for_pipeline(&pipeline)
        .allow_itineraries(true)
        .layer(handler(|| async { Json(900) }));
    world.send([via(Stop::queue("payouts"))]).await;
    Consumer::new(&world.connect(Shutdown::new()).await, "p.a")
        .stop_when_empty()
        .run(allowing)
        .await
        .unwrap();
    assert_eq!(world.depth("payouts").await, 1);
}

#[tokio::test(start_paused = true)]
async fn no_other_header_makes_a_worker_publish_declare_or_fetch() {
    let (world, folder) = (World::memory(), tempfile::tempdir().unwrap());
    let memory = world.memory.as_ref().unwrap();
    std::fs::write(folder.path().join("outside"), "private").unwrap();
    std::fs::create_dir(folder.path().join("store")).unwrap();
    let policy = RetryPolicy::fixed(2, secs(40));
    let broker =
        world.with(Topology::new().replicated_work_queue("q", &policy).queue("payouts")).await;
    let stack = ServiceBuilder::new()
        .layer(RetryRungLayer::new(policy))
        .layer(BodyLayer::new().claim_check(ClaimCheckLayer::new(
            FileStore::open(folder.path().join("store")).unwrap(),
        )))
        .service(handler(|body: Bytes| async move {
            assert_ne!(body, "private");
            Err::<(), _>("no")
        }));
    let queues = memory.queues();
    let _consumer = consume(&broker, stack);

    let soon =
        format::now().duration_since(std::time::UNIX_EPOCH).unwrap().as_millis() as i64 + 90_000;
    let target = || HeaderValue::from("payouts");
    let cases: [&[(&str, HeaderValue)]; 7] = [
        &[("acemq-reply-to", target())],
        &[(
            "acemq-routing-slip",
            r#"{"steps":[{"routingKey":"q"},{"routingKey":"payouts"}]}"#.into(),
        )],
        &[("tower-rabbitmq-cc", HeaderValue::Array(vec![target()]))],
        &[("tower-rabbitmq-exchange", "".into()), ("tower-rabbitmq-routing-key", target())],
        &[("tower-rabbitmq-failed-on", target()), ("tower-rabbitmq-returned-to", target())],
        &[
            ("tower-rabbitmq-delay-exchange", "".into()),
            ("tower-rabbitmq-delay-routing-key", target()),
        ],
        &[
            ("tower-rabbitmq-not-before", soon.into()),
            ("tower-rabbitmq-due-on", "q".into()),
            ("tower-rabbitmq-rung", 31_337.into()),
        ],
    ];
    for headers in cases {
        let mut message = Outgoing::to_queue("q", "body");
        message.properties_mut().headers.extend(headers.iter().cloned());
        message.properties_mut().reply_to = Some("payouts".into());
        world.send([message]).await;
    }
    world.send([Outgoing::to_queue("q", b"\xAC\x01\x01../outside".to_vec())]).await;
    memory.settled().await;
    world.wait_for_depth_within(secs(600), "q.dlq", cases.len()).await;

    assert_eq!((world.depth("q.parked").await, world.depth("payouts").await), (1, 0));
    assert_eq!(memory.queues(), queues);
}
