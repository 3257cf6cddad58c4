use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    a_clash_is_returned_in_the_brokers_words,
    verify_names_what_is_missing_and_makes_nothing,
    long_names_are_refused_before_anything_is_declared,
    a_consumer_follows_replicated_side_queues,
);

#[test]
fn rungs_are_named_as_acemq_names_them() {
    for (delay, suffix) in [
        (30_000, "30s"),
        (60_000, "1m"),
        (90_000, "90s"),
        (5_400_000, "90m"),
        (86_400_000, "24h"),
        (33_750, "33750ms"),
    ] {
        let plan = Topology::new().work_queue("q", &RetryPolicy::fixed(4, ms(delay))).to_string();
        assert!(plan.contains(&format!(r#"classic queue "q.retry.{suffix}""#)), "{plan}");
    }
}

async fn a_clash_is_returned_in_the_brokers_words(world: &World) {
    let broker = world
        .with(
            Topology::new()
                .queue("q")
                .queue(Queue::classic("q.retry.1m"))
                .queue(Queue::classic("q.retry.1m.safe")),
        )
        .await;
    let error = broker.declare(Topology::new().queue(Queue::classic("q"))).await.unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with(r#"cannot declare classic queue "q": PRECONDITION_FAILED - inequivalent"#),
        "{error}"
    );
    let consumer = Consumer::new(&broker, "q").rungs(&RetryPolicy::fixed(2, secs(60)));
    let error = consumer.run(handler(|| async {})).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Conflict && error.to_string().contains("q.retry.1m"),
        "{error}"
    );
}

async fn verify_names_what_is_missing_and_makes_nothing(world: &World) {
    let broker =
        world.with(Topology::new().queue(Queue::quorum("q").as_written()).queue("q.parked")).await;
    let wanted = Topology::new().work_queue("q", &RetryPolicy::fixed(2, secs(60)));
    let error = broker.verify(&wanted).await.unwrap_err();
    assert_eq!(
        error.to_string(),
        r#"these queues do not exist: ["q.dlq", "q.retry.1m", "q.retry.1m.safe"]; these exchanges do not exist: ["acemq.dlx", "acemq.retry"]"#
    );
    assert_eq!(world.status("q.dlq").await, None);
    broker.verify(Topology::new().queue("q")).await.unwrap();
}

async fn long_names_are_refused_before_anything_is_declared(world: &World) {
    let (broker, name) = (world.connect(Shutdown::new()).await, "q".repeat(247));
    let error = broker
        .declare(Topology::new().work_queue(&name, &RetryPolicy::fixed(2, secs(160))))
        .await
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains("258 bytes"),
        "{error}"
    );
    assert_eq!(world.status(&name).await, None);

    let endless = RetryPolicy::exponential(u32::MAX, secs(30)).multiplier(1.000_001);
    let error = broker.declare(Topology::new().work_queue("q", &endless)).await.unwrap_err();
    assert!(error.to_string().contains("more than 64 rung queues"), "{error}");
}

async fn a_consumer_follows_replicated_side_queues(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(200)).rung_threshold(ms(100));
    let broker = world.with(Topology::new().replicated_work_queue("q", &policy)).await;
    world.send_numbers("q", 1).await;
    let stack = full_stack(policy.clone(), 1, handler(|| async { Err::<(), _>("no") }));
    let consumer = start(&broker, Consumer::new(&broker, "q").rungs(&policy), stack);
    assert_eq!(world.take_one("q.dlq").await.envelope().attempt(), 2);
    consumer.stop().await;
}
