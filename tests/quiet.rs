//! What normal work logs. It is the only test of its binary, since lapin's lines come from threads
//! of its own and do not say whose they are.

#[path = "support/recording.rs"]
mod recording;
mod support;

use recording::recording;
use support::*;
use tower_rabbitmq::*;

on_rabbitmq!(normal_work_logs_its_start_and_no_warning);

async fn normal_work_logs_its_start_and_no_warning(world: &World) {
    let log = recording();
    let policy = RetryPolicy::exponential(3, ms(50)).rung_threshold(ms(100));
    let broker = world.with(Topology::new().queue("q")).await;
    for role in ["consuming", "publishing"] {
        let parts = ["connected", role, world.address(), &world.name];
        assert_eq!(log.lines(&parts).len(), 1, "{}", log.log());
    }

    // The second retry is the first use of a rung that nobody has declared.
    let (service, mut calls) = scripted();
    let stack = full_stack(policy, 1, service);
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(7), stack);
    world.send_numbers("q", 1).await;
    calls.next().await.fail("not yet");
    calls.next().await.fail("not yet");
    calls.next().await.ack();
    assert!(Health::new(&broker).is_ready().await);
    assert!(broker.queue_status("missing").await.unwrap().is_none());
    consumer.stop().await;
    assert_eq!(log.lines(&["subscribed", r#"queue="q""#, "prefetch=7"]).len(), 1);

    // What lapin says of a connection's end depends on a race, so each end is tried many times.
    for round in 0..size(30, 600) {
        let broker = world.connect(Shutdown::new()).await;
        let consumer = consume(&broker, handler(|| async {}));
        broker.subscribed().await.unwrap();
        broker.publisher().send(Outgoing::to_queue("q", "body")).await.unwrap();
        match round % 3 {
            0 => broker.close().await.unwrap(),
            1 => broker.shutdown().trigger(),
            _ => consumer.task.abort(),
        }
        let _ = consumer.task.await;
        drop((broker, consumer.broker));
        world.resting_depth("q").await;
    }

    assert_eq!([log.lines(&[" WARN "]), log.lines(&[" ERROR "])].concat(), [""; 0]);
    assert_eq!(log.lines(&[PASSWORD]), [""; 0]);
}
