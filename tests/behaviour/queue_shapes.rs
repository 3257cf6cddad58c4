//! Queues on brokers with another version or default type, and queues that are there already.

use serde_json::json;
use tower_rabbitmq::{memory::Version, replay::Failures, *};

use crate::support::{logs::with_warnings, *};

on_both!(
    side_queues_survive_a_switch_between_classic_and_replicated,
    a_rung_that_does_not_lead_back_is_refused,
    a_dead_letter_queue_with_arguments_of_its_own_is_used_with_a_warning,
    a_queue_that_drops_at_the_first_look_is_never_read,
    queues_with_the_longest_names_are_used_and_read,
);

mod real {
    use super::*;

    on_rabbitmq!(
        no_limit_means_no_limit_on_every_version,
        the_first_releases_replicated_queues_work_and_are_never_emptied_by_a_look,
        classic_queues_are_classic_whatever_the_default_type,
        what_the_first_release_made_under_a_quorum_default_keeps_working,
        a_classic_queue_is_read_with_the_read_permission_alone,
        names_beyond_latin_1_are_read_and_a_clash_is_an_error,
        a_name_beyond_latin_1_never_makes_a_queue_drop_its_oldest,
        a_dead_letter_strategy_gets_the_overflow_that_it_needs,
    );
}

fn one_rung() -> RetryPolicy {
    RetryPolicy::fixed(2, ms(200)).rung_threshold(ms(100))
}

async fn look(broker: &Broker) -> Result<u64, Error> {
    let failures = Failures::of(broker, "q").risk_delivery_limit(true);
    Ok(failures.for_each(|_| Ok(())).await?.matched)
}

/// A message fails, waits on the rung, fails again and is dead-lettered.
async fn assert_side_queues_work(world: &World) {
    let broker = world.connect(Shutdown::new()).await;
    world.send_numbers("q", 1).await;
    let stack = full_stack(one_rung(), 1, handler(|| async { Err::<(), _>("no") }));
    let consumer = start(&broker, Consumer::new(&broker, "q").rungs(&one_rung()), stack);
    broker.subscribed().await.unwrap();
    assert_eq!(world.take_one("q.dlq").await.envelope().attempt(), 2);
    consumer.stop().await;
}

async fn side_queues_survive_a_switch_between_classic_and_replicated(world: &World) {
    let broker = world
        .with(Topology::new().replicated_work_queue("q", &one_rung()).work_queue("p", &one_rung()))
        .await;

    let now_classic = broker.declare(Topology::new().work_queue("q", &one_rung()));
    let (result, warnings) = with_warnings(now_classic).await;
    result.unwrap();
    assert_eq!(warnings, "");
    assert_side_queues_work(world).await;

    let now_replicated = broker.declare(Topology::new().replicated_work_queue("p", &one_rung()));
    let (result, warnings) = with_warnings(now_replicated).await;
    result.unwrap();
    for queue in ["p.dlq", "p.parked"] {
        assert!(warnings.lines().any(|it| it.contains(queue) && it.contains("classic")), "{queue}");
    }
}

async fn a_rung_that_does_not_lead_back_is_refused(world: &World) {
    let rung = |source: &str, key: &str| {
        Queue::quorum(format!("{source}.retry.200ms"))
            .argument("x-dead-letter-exchange", "acemq.retry")
            .argument("x-dead-letter-routing-key", key)
    };
    for (source, rung, culprit) in [
        ("a", rung("a", "a"), "x-message-ttl"),
        ("b", rung("b", "other").argument("x-message-ttl", 200), "x-dead-letter-routing-key"),
    ] {
        let broker = world.with(Topology::new().queue(rung)).await;
        let error =
            broker.declare(Topology::new().work_queue(source, &one_rung())).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Conflict);
        let text = error.to_string();
        assert!(text.split_once("inequivalent").unwrap().1.contains(culprit), "{error}");
    }
}

async fn a_dead_letter_queue_with_arguments_of_its_own_is_used_with_a_warning(world: &World) {
    let broker = world.with(Topology::new().queue(capped("q.dlq", 5))).await;
    let declaring = broker.declare(Topology::new().work_queue("q", &one_rung()));
    let (result, warnings) = with_warnings(declaring).await;
    result.unwrap();
    assert!(warnings.contains("q.dlq") && warnings.contains("x-max-length"), "{warnings}");
    assert_side_queues_work(world).await;
}

async fn no_limit_means_no_limit_on_every_version(world: &World) {
    let source = Queue::quorum("q").argument("x-delivery-limit", -1);
    let broker = world.with(Topology::new().replicated_work_queue(source, &once())).await;
    world.send_numbers("q.dlq", 3).await;
    for _ in 0..22 {
        assert_eq!(look(&broker).await.unwrap(), 3);
    }
    let expected = if world.is_before_4().await { json!(null) } else { json!(-1) };
    for queue in ["q", "q.dlq", "q.parked"] {
        assert_eq!(world.describe_queue(queue).await["arguments"]["x-delivery-limit"], expected);
    }
}

async fn the_first_releases_replicated_queues_work_and_are_never_emptied_by_a_look(world: &World) {
    for queue in ["q.dlq", "q.parked", "own"] {
        world.make_queue(queue, json!({"x-queue-type": "quorum", "x-delivery-limit": -1})).await;
    }
    let broker = world.connect(Shutdown::new()).await;
    let topology = Topology::new()
        .replicated_work_queue("q", &one_rung())
        .queue(Queue::quorum("own").argument("x-delivery-limit", -1));
    let (result, warnings) = with_warnings(broker.declare(topology)).await;
    result.unwrap();
    assert_side_queues_work(world).await;

    world.send_numbers("q.dlq", 3).await;
    if world.is_before_4().await {
        assert_eq!(look(&broker).await.unwrap_err().kind(), ErrorKind::DeliveryLimit);
        assert_eq!(warnings.matches("first time that it is put back").count(), 3, "{warnings}");
        // A login that may not declare cannot tell this queue from a safe one.
        world.permit_configuring("^$").await;
        let narrow = world.connect(Shutdown::new()).await;
        assert_eq!(look(&narrow).await.unwrap_err().kind(), ErrorKind::DeliveryLimit);
    } else {
        assert_eq!(look(&broker).await.unwrap(), 3);
        assert_eq!(warnings, "");
    }
    assert_eq!(world.depth("q.dlq").await, 3);
}

async fn classic_queues_are_classic_whatever_the_default_type(world: &World) {
    world.set_default_queue_type("quorum").await;
    let topology = Topology::new().work_queue(Queue::classic("q"), &one_rung());
    let broker = world.with(topology.clone()).await;
    world.send_numbers("q.dlq", 1).await;
    for _ in 0..22 {
        assert_eq!(look(&broker).await.unwrap(), 1);
    }
    for queue in ["q", "q.dlq", "q.parked", "q.retry.200ms"] {
        assert_eq!(world.describe_queue(queue).await["type"], "classic", "{queue}");
    }
    world.set_default_queue_type("classic").await;
    broker.declare(topology).await.unwrap();
}

async fn what_the_first_release_made_under_a_quorum_default_keeps_working(world: &World) {
    world.set_default_queue_type("quorum").await;
    let rung = json!({
        "x-message-ttl": 200,
        "x-dead-letter-exchange": "acemq.retry",
        "x-dead-letter-routing-key": "q",
    });
    world.make_queue("q.retry.200ms", rung).await;
    for queue in ["q.dlq", "q.parked", "own"] {
        world.make_queue(queue, json!({})).await;
    }
    assert_eq!(world.describe_queue("own").await["type"], "quorum");
    let broker = world.connect(Shutdown::new()).await;

    let own = broker.declare(Topology::new().queue(Queue::classic("own")));
    let (result, warnings) = with_warnings(own).await;
    result.unwrap();
    assert!(warnings.contains("own") && warnings.contains("default type"), "{warnings}");
    let clash = broker.declare(Topology::new().queue(capped("own", 5))).await.unwrap_err();
    assert_eq!(clash.kind(), ErrorKind::Conflict);

    for default_type in ["quorum", "classic"] {
        world.set_default_queue_type(default_type).await;
        let declaring = broker.declare(Topology::new().work_queue("q", &one_rung()));
        let (result, warnings) = with_warnings(declaring).await;
        result.unwrap();
        let unsafe_queues = if world.is_before_4().await { 0 } else { 2 };
        assert_eq!(warnings.matches("20 times").count(), unsafe_queues, "{warnings}");
        assert_side_queues_work(world).await;
    }
}

async fn a_queue_that_drops_at_the_first_look_is_never_read(world: &World) {
    let dead_letters = Queue::quorum("q.dlq").argument("x-delivery-limit", 0);
    let broker = world.with(Topology::new().queue(dead_letters)).await;
    world.send_numbers("q.dlq", 3).await;
    assert_eq!(look(&broker).await.unwrap_err().kind(), ErrorKind::DeliveryLimit);
    assert_eq!(world.depth("q.dlq").await, 3);
}

/// The broker cuts its refusals at 255 bytes, before they say what the queue has.
async fn queues_with_the_longest_names_are_used_and_read(world: &World) {
    let classic = "c".repeat(238);
    let replicated = "r".repeat(238);
    let topology = |classic: &str, replicated: &str| {
        Topology::new()
            .work_queue(classic, &one_rung())
            .replicated_work_queue(replicated, &one_rung())
    };
    let broker = world.with(topology(&classic, &replicated)).await;
    broker.declare(topology(&replicated, &classic)).await.unwrap();
    for (queue, needs_risk) in [(classic, false), (replicated, world.is_before_4().await)] {
        world.send_numbers(&format!("{queue}.dlq"), 1).await;
        let failures = Failures::of(&broker, queue);
        assert_eq!(failures.for_each(|_| Ok(())).await.is_err(), needs_risk);
        let looked = failures.risk_delivery_limit(true).for_each(|_| Ok(())).await;
        assert_eq!(looked.unwrap().matched, 1);
    }
}

async fn a_classic_queue_is_read_with_the_read_permission_alone(world: &World) {
    world.with_queue(&once()).await;
    world.send_numbers("q.dlq", 1).await;
    world.permit("^$", "^$", r"^q\.(dlq|parked)$").await;
    let broker = world.connect(Shutdown::new()).await;
    assert_eq!(Failures::of(&broker, "q").for_each(|_| Ok(())).await.unwrap().matched, 1);
}

async fn names_beyond_latin_1_are_read_and_a_clash_is_an_error(world: &World) {
    let broker = world.with(Topology::new().work_queue("заказы", &once())).await;
    world.send_numbers("заказы.dlq", 1).await;
    assert_eq!(Failures::of(&broker, "заказы").for_each(|_| Ok(())).await.unwrap().matched, 1);
    let clash = broker.declare(Topology::new().queue(Queue::classic("заказы"))).await;
    assert_eq!(clash.unwrap_err().kind(), ErrorKind::Conflict);
}

async fn a_name_beyond_latin_1_never_makes_a_queue_drop_its_oldest(world: &World) {
    let broker = world.connect(Shutdown::new()).await;
    let mut queue = Queue::classic("заказы").argument("x-max-length", 5);
    if world.is_before_4().await {
        let refusal = broker.declare(Topology::new().queue(queue.clone())).await.unwrap_err();
        assert!(refusal.to_string().contains("`reject-publish`"), "{refusal}");
        queue = queue.argument("x-overflow", "reject-publish");
    }
    broker.declare(Topology::new().queue(queue)).await.unwrap();
    assert_eq!(world.describe_queue("заказы").await["arguments"]["x-overflow"], "reject-publish");
}

/// Without that overflow, RabbitMQ ignores `at-least-once`.
async fn a_dead_letter_strategy_gets_the_overflow_that_it_needs(world: &World) {
    let with = |strategy, name| Queue::quorum(name).argument("x-dead-letter-strategy", strategy);
    let safe = |name| with("at-least-once", name);
    let topology = Topology::new()
        .queue(safe("plain"))
        .queue(safe("own-exchange").argument("x-dead-letter-exchange", "amq.fanout"))
        .work_queue(safe("shared"), &once())
        .replicated_work_queue(safe("replicated"), &once())
        .queue(with("at-most-once", "limited").argument("x-max-length", 5))
        .queue(safe("old"));
    world.with_foreign(safe("old")).await;
    world.with(topology).await;
    for queue in ["plain", "own-exchange", "shared", "replicated", "limited", "old"] {
        let expected = if queue == "old" { json!(null) } else { json!("reject-publish") };
        assert_eq!(
            world.describe_queue(queue).await["arguments"]["x-overflow"],
            expected,
            "{queue}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn queues_that_were_declared_before_an_upgrade_to_4_are_used_with_a_warning() {
    let world = World::memory();
    let memory = world.memory.clone().unwrap();
    let source = Queue::quorum("q").argument("x-delivery-limit", -1);
    let topology = Topology::new().replicated_work_queue(source, &one_rung());
    memory.behave_as(Version::V3_13);
    let broker = world.with(topology.clone()).await;
    world.send_numbers("q.parked", 1).await;
    for _ in 0..22 {
        assert_eq!(look(&broker).await.unwrap(), 1);
    }

    memory.behave_as(Version::V4_2);
    let (result, warnings) = with_warnings(broker.declare(topology)).await;
    result.unwrap();
    assert_eq!(warnings.matches("20 times").count(), 3, "{warnings}");
    assert_side_queues_work(&world).await;
}
