//! The user's propagator. It is global, so these tests have a binary of their own.

#[path = "support/recording.rs"]
mod recording;
mod support;

use opentelemetry::{Context, KeyValue, baggage::BaggageExt, global};
use opentelemetry_sdk::propagation::BaggagePropagator;
use recording::recording;
use support::*;
use tower_rabbitmq::*;
use tracing_opentelemetry::OpenTelemetrySpanExt;

on_both!(
    baggage_travels_through_retries_and_on_to_the_next_message,
    baggage_arrives_without_a_trace,
);

/// It knows nothing of W3C trace context, which must travel all the same.
fn propagate_baggage() {
    recording();
    global::set_text_map_propagator(BaggagePropagator::new());
}

/// Fails its first two attempts. Then it publishes the tenant that it sees.
async fn relay(envelope: Envelope) -> Outcome {
    if envelope.attempt() < 3 {
        return Outcome::retry("not yet");
    }
    let context = tracing::Span::current().context();
    let tenant = context.baggage().get("tenant").map(ToString::to_string).unwrap_or_default();
    Outcome::ack().and_publish(Outgoing::to_queue("next", tenant))
}

async fn relayed(world: &World, queue: &str, message: Outgoing) -> Message {
    let policy = RetryPolicy::exponential(3, ms(50)).rung_threshold(ms(100));
    let broker = world.with(Topology::new().work_queue(queue, &policy).queue("next")).await;
    world.send([message]).await;
    let stack = full_stack(policy, 1, handler(relay));
    let consumer = start(&broker, Consumer::new(&broker, queue), stack);
    let next = world.take_one("next").await;
    consumer.stop().await;
    next
}

fn header<'a>(properties: &'a Properties, name: &str) -> &'a str {
    properties.headers.get(name).and_then(HeaderValue::as_str).unwrap_or_default()
}

async fn baggage_travels_through_retries_and_on_to_the_next_message(world: &World) {
    propagate_baggage();
    let queue = world.unique("q");
    let first = tracing::info_span!("request").in_scope(|| {
        let _attached = Context::current_with_baggage([KeyValue::new("tenant", "north")]).attach();
        Outgoing::to_queue(&queue, "body")
    });
    let next = relayed(world, &queue, first).await;

    assert_eq!(text(&next), "north");
    assert_eq!(header(next.properties(), "baggage"), "tenant=north");
    let trace = recording().span(&format!("{queue} publish")).span_context.trace_id();
    assert!(header(next.properties(), "traceparent").contains(&trace.to_string()));

    let outside_the_handler = Outgoing::to_queue("next", "body").caused_by(&next);
    assert_eq!(header(outside_the_handler.properties(), "baggage"), "tenant=north");
}

async fn baggage_arrives_without_a_trace(world: &World) {
    propagate_baggage();
    let mut properties = Properties::default();
    properties.headers.insert("baggage", "tenant=south");
    properties.headers.insert("x-acemq-attempt", 3);
    // Without an OpenTelemetry layer, the publish has no context to add.
    let broker = world.with(Topology::new().queue("q").queue("next")).await;
    let publisher = broker.publisher();
    let untraced = async { publisher.send(Outgoing::raw("", "q", properties, "body")).await };
    tracing::instrument::WithSubscriber::with_subscriber(untraced, tracing_subscriber::registry())
        .await
        .unwrap();

    let consumer = consume(&broker, handler(relay));
    assert_eq!(text(&world.take_one("next").await), "south");
    consumer.stop().await;
}
