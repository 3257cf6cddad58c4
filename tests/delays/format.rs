//! The headers and the queues, as `docs/delays.md` gives them to other clients and later releases.

use tower_rabbitmq_layers::format::epoch_millis;

use crate::{support::raw::*, *};

on_both!(a_stored_message_is_delivered, one_that_cannot_be_read_is_parked_with_the_cause);
on_rabbitmq!(@raw_client another_client_can_delay_a_message_and_read_one_of_ours);

fn stored() -> Properties {
    serde_json::from_str(include_str!("../fixtures/delays/waiting.json")).unwrap()
}

#[test]
fn the_queues_are_declared_as_they_were_released() {
    let plan = Topology::new().delay_queues().to_string();
    assert_eq!(plan, include_str!("../fixtures/delays/topology.txt"));
}

#[test]
fn a_message_is_written_as_it_was_released() {
    let due = std::time::UNIX_EPOCH + ms(epoch_millis(now() + HOUR) as u64);
    let message = Outgoing::to_exchange("amq.direct", "order.remind", Json(7))
        .id("order-7")
        .header("tenant", "north")
        .header("CC", vec!["copy".into()])
        .header("BCC", vec!["audit".into()])
        .priority(5)
        .time_to_live(secs(600))
        .mandatory(false)
        .deliver_at(due);
    assert!(message.is_mandatory());
    let (exchange, routing_key, properties, _) = message.into_parts().unwrap();

    let mut expected = stored();
    expected.timestamp = properties.timestamp;
    expected.headers.insert("tower-rabbitmq-delay-due", epoch_millis(due));
    expected.headers.insert("x-acemq-first-seen", epoch_millis(due));
    assert_eq!((&*exchange, &*routing_key, properties), ("", "tower-rabbitmq.delay", expected));
}

async fn a_stored_message_is_delivered(world: &World) {
    let audited = topology().queue(Queue::classic("audit")).bind("audit", "amq.direct", "audit");
    let _relay = start_relay(&world.with(audited.bind("q", "amq.direct", "copy")).await);
    world.send([Outgoing::raw("", "tower-rabbitmq.delay", stored(), "7")]).await;
    for queue in ["q", "audit"] {
        let message = world.take_one(queue).await;
        let Properties { expiration, priority, .. } = message.properties();
        assert_eq!((expiration.as_deref(), *priority), (Some("600000"), Some(5)));
        assert_eq!((message.envelope().id(), text(&message)), ("order-7", "7"));
        assert_eq!(message.envelope().routing_key(), "order.remind");
    }
}

async fn one_that_cannot_be_read_is_parked_with_the_cause(world: &World) {
    let _relay = start_relay(&world.with(topology()).await);
    let with = |name: &str, value: HeaderValue| {
        foreign(0, |headers| drop(headers.insert(format!("tower-rabbitmq-delay-{name}"), value)))
    };
    let cases = [
        (Outgoing::to_queue(delay::QUEUE, "no delay"), "delay-due is missing"),
        (with("due", "tomorrow".into()), "delay-due must be milliseconds"),
        (with("due", (-1).into()), "delay-due must be milliseconds"),
        (with("due", i64::MAX.into()), "over a year ahead"),
        (with("due", (epoch_millis(now()) * 1000).into()), "over a year ahead"),
        (with("exchange", 7.into()), "delay-exchange must be text"),
        (with("routing-key", "k".repeat(256).into()), "delay-routing-key must be text"),
        (with("mandatory", "perhaps".into()), "delay-mandatory must be a boolean"),
        (with("priority", 256.into()), "delay-priority must be"),
        (with("expiration", "soon".into()), "delay-expiration must be"),
        (with("cc", "not a list".into()), "must be arrays"),
    ];
    let numbered =
        cases.iter().enumerate().map(|(number, (message, _))| message.clone().id(number));
    world.send(numbered).await;
    // Numbers may be text, as the management UI sends them.
    world.send([foreign(format!(" {} ", epoch_millis(now())), |_| {})]).await;

    for parked in world.take(PARKED, cases.len()).await {
        let (_, words) = cases[parked.envelope().id().parse::<usize>().unwrap()];
        let reason = parked.envelope().error().unwrap();
        assert!(reason.contains(words), "{reason:?} lacks {words:?}");
    }
    world.wait_for_depth("q", 1).await;
}

async fn another_client_can_delay_a_message_and_read_one_of_ours(world: &World) {
    let broker = world.with(topology()).await;
    let mut client = RawClient::connect(world).await;
    let headers = |due: i64| {
        [
            entry("tower-rabbitmq-delay-due", b'l', due.to_be_bytes()),
            entry("tower-rabbitmq-delay-exchange", b'S', long("")),
            entry("tower-rabbitmq-delay-routing-key", b'S', long("q")),
        ]
    };

    let due = epoch_millis(now() + HOUR);
    let ours = Outgoing::to_queue("q", "ours").deliver_at(std::time::UNIX_EPOCH + ms(due as u64));
    world.send([ours]).await;
    let (properties, body) = client.get("tower-rabbitmq.delay").await;
    assert!(headers(due).iter().all(|header| contains(&properties, header)));
    assert_eq!(body, b"ours");

    let _relay = start_relay(&broker);
    let due = epoch_millis(now() + ms(2500));
    let own = entry("tenant", b'S', long("north"));
    let table = long([headers(due).concat(), own.clone()].concat());
    let flags = HEADERS | MESSAGE_ID;
    let sent = [table, short("theirs-1")].concat();
    client.publish("", b"tower-rabbitmq.delay", flags, &sent, b"\xff theirs").await;
    world.wait_for_depth("q", 1).await;
    assert!(epoch_millis(now()) >= due);
    let expected = [flags.to_be_bytes().to_vec(), long(own), short("theirs-1")].concat();
    assert_eq!(client.get("q").await, (expected, b"\xff theirs".to_vec()));
}
