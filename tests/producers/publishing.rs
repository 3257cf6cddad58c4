//! What a consumer that reads only the standard properties gets, and events that nobody takes.

use tower_rabbitmq::*;
use tower_rabbitmq_layers::format::epoch_millis;

use crate::support::*;

on_both!(
    a_publish_has_the_standard_properties_where_they_fit,
    an_outcome_keeps_the_properties_that_its_handler_set,
    an_event_may_have_no_subscriber_but_needs_its_exchange,
);

fn type_and_correlation(message: &Message) -> (Option<&str>, Option<&str>) {
    (message.properties().kind.as_deref(), message.properties().correlation_id.as_deref())
}

async fn a_publish_has_the_standard_properties_where_they_fit(world: &World) {
    world.with(Topology::new().queue("q")).await;
    let fresh = || Outgoing::to_queue("q", "body").id("order-7");
    let long = "é".repeat(128);
    let raw = Outgoing::raw("", "q", Properties::default(), "body").id("7").message_type("placed");

    for (outgoing, expected) in [
        (fresh(), (Some("q"), Some("order-7"))),
        (fresh().message_type("placed").correlation_id("cart"), (Some("placed"), Some("cart"))),
        (fresh().correlation_id("cart").id("order-8"), (Some("q"), Some("cart"))),
        (fresh().message_type(&long).correlation_id("a\0b"), (None, None)),
        (fresh().message_type(&long).message_type("placed"), (Some("placed"), Some("order-7"))),
    ] {
        world.send([outgoing]).await;
        let message = world.take_one("q").await;
        assert_eq!(type_and_correlation(&message), expected);
        let seconds = epoch_millis(message.envelope().first_seen()).unsigned_abs() / 1000;
        assert_eq!(message.properties().timestamp, Some(seconds));
    }

    world.send([raw]).await;
    let raw = world.take_one("q").await;
    assert_eq!((type_and_correlation(&raw), raw.properties().timestamp), ((None, None), None));
}

async fn an_outcome_keeps_the_properties_that_its_handler_set(world: &World) {
    let broker = world.with(Topology::new().queue("q").queue("events").queue("replies")).await;
    let answer = handler(|| async {
        let mut reply = Outgoing::to_queue("replies", "done");
        reply.properties_mut().correlation_id = Some("call-1".into());
        reply.properties_mut().kind = None;
        let reply = reply.message_type("reply").correlation_id("other");
        Outcome::ack().and_publish(Outgoing::to_queue("events", "done")).and_publish(reply)
    });
    let consumer = consume(&broker, answer);
    world.send([Outgoing::to_queue("q", "body").correlation_id("cart")]).await;

    let event = world.take_one("events").await;
    assert_eq!(type_and_correlation(&event), (Some("events"), Some("cart")));
    assert_eq!(type_and_correlation(&world.take_one("replies").await), (None, Some("call-1")));
    consumer.stop().await;
}

async fn an_event_may_have_no_subscriber_but_needs_its_exchange(world: &World) {
    let exchange = world.unique("events");
    let topology = Topology::new()
        .exchange(Exchange::topic(&exchange))
        .queue("q")
        .bind("q", &exchange, "heard");
    let publisher = world.with(topology).await.publisher();
    let event = |exchange: &str, key| Outgoing::to_exchange(exchange, key, key).mandatory(false);

    publisher.send(event(&exchange, "unheard")).await.unwrap();
    publisher.send(event(&exchange, "heard")).await.unwrap();
    assert_eq!(text(&world.take_one("q").await), "heard");
    assert_eq!(metric("acemq_publish_total", &[&exchange, "confirmed"]), 2.0);
    assert_eq!(metric("acemq_publish_total", &[&exchange, "unroutable"]), 0.0);

    let refusal = publisher.send(event("misspelt", "heard")).await.unwrap_err();
    assert_eq!(refusal.kind(), PublishErrorKind::Unroutable);
}
