use futures_util::{FutureExt, future::join_all};
use tokio::time::Instant;
use tower::{Service, ServiceBuilder, ServiceExt};
use tower_rabbitmq::{PublishErrorKind::*, *};

use crate::support::*;

on_both!(
    a_fresh_message_has_the_envelope,
    each_of_a_thousand_mixed_publishes_gets_its_own_result,
    five_hundred_publishes_in_flight_at_shutdown_are_confirmed,
    a_handler_publishes_during_the_drain_and_carries_on_the_conversation,
    layers_compose_on_the_way_out,
);

fn kind(result: Result<(), PublishError>) -> Option<PublishErrorKind> {
    result.err().map(|error| error.kind())
}

async fn a_fresh_message_has_the_envelope(world: &World) {
    world.with(Topology::new().queue("q")).await;
    let broker = Broker::builder(&world.url).name("shop").connect(&Shutdown::new()).await.unwrap();
    broker.publisher().send(Outgoing::to_queue("q", Json([1, 2])).id("order-7")).await.unwrap();

    let message = world.take_one("q").await;
    let Properties { mut headers, message_id, content_type, delivery_mode, .. } =
        message.properties().clone();
    assert_eq!(
        (text(&message), message_id.as_deref(), content_type.as_deref(), delivery_mode),
        ("[1,2]", Some("order-7"), Some("application/json"), Some(2))
    );
    assert!(matches!(
        headers.remove("x-acemq-first-seen"),
        Some(HeaderValue::I64(1_700_000_000_000..))
    ));
    assert!(headers.remove("x-acemq-origin").unwrap().as_str().unwrap().starts_with("shop@"));
    let rest = [
        ("attempt", 1.into()),
        ("correlation", "order-7".into()),
        ("id", "order-7".into()),
        ("type", "q".into()),
        ("version", HeaderValue::I32(1)),
    ];
    assert_eq!(
        headers,
        rest.into_iter().map(|(name, value)| (format!("x-acemq-{name}"), value)).collect()
    );
}

async fn each_of_a_thousand_mixed_publishes_gets_its_own_result(world: &World) {
    let topology = Topology::new()
        .queue("q")
        .queue(Queue::classic("c"))
        .queue(capped("full", 0))
        .exchange(Exchange::topic("unbound"));
    let publisher = world.with(topology).await.publisher();
    let huge = Bytes::from(vec![0; (16 << 20) + 1]);
    let case = |index: usize| match index % 10 {
        0 => (Outgoing::to_queue("missing", "same"), Some(Unroutable)),
        1 => (Outgoing::to_queue("full", "same"), Some(Nacked)),
        2 => (Outgoing::to_queue("q", huge.clone()), Some(TooLarge)),
        3 => (Outgoing::to_queue("q", "same").header("big", "x".repeat(140_000)), Some(TooLarge)),
        4 => (Outgoing::to_exchange("unbound", "q", "same"), Some(Unroutable)),
        5 => (Outgoing::to_exchange("no-such-exchange", "q", "same"), Some(Unroutable)),
        6 => (Outgoing::to_queue("c", "same"), None),
        7 => {
            let good = Outgoing::to_queue("q", "same");
            let bad = [
                good.clone().header("x-acemq-id", 1),
                good.clone().header("nan", f64::NAN),
                good.id("i".repeat(256)),
            ];
            (bad[index % 3].clone(), Some(Invalid))
        }
        _ => (Outgoing::to_queue("q", "same"), None),
    };
    let (messages, expected): (Vec<_>, Vec<_>) = (0..1000).map(case).unzip();

    let one_by_one = join_all(messages.iter().map(|message| publisher.send(message.clone()))).await;
    assert_eq!(one_by_one.into_iter().map(kind).collect::<Vec<_>>(), expected);
    assert_eq!(
        publisher.send_all(messages).await.into_iter().map(kind).collect::<Vec<_>>(),
        expected
    );
    assert_eq!((world.depth("q").await, world.depth("c").await), (400, 200));
}

async fn five_hundred_publishes_in_flight_at_shutdown_are_confirmed(world: &World) {
    let broker = world.with(Topology::new().queue("q")).await;
    world.memory.iter().for_each(|memory| memory.delay_confirms(secs(3)));
    let publisher = broker.publisher();
    for number in 0..500 {
        // Started, and then nobody waits for it.
        tokio::task::coop::unconstrained(publisher.send(Outgoing::to_queue("q", Json(number))))
            .now_or_never();
    }
    broker.close().await.unwrap();
    assert_eq!(world.depth("q").await, 500);
}

async fn a_handler_publishes_during_the_drain_and_carries_on_the_conversation(world: &World) {
    let broker = world.with(Topology::new().queue("q").queue("next")).await;
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    world
        .send([Outgoing::to_queue("q", "first")
            .id("cause")
            .correlation_id("talk")
            .header("traceparent", trace)])
        .await;
    let relay = handler(|State(broker): State<Broker>| async move {
        broker.shutdown().trigger();
        tokio::task::yield_now().await;
        broker.publisher().send(Outgoing::to_queue("next", "second").id("effect")).await
    });
    Supervisor::new(&broker)
        .consumer(Consumer::new(&broker, "q"), relay.with_state(broker.clone()))
        .run()
        .await
        .unwrap();

    let next = world.take_one("next").await;
    assert_eq!(
        (next.envelope().correlation_id(), next.envelope().causation_id()),
        ("talk", Some("cause"))
    );
    assert_eq!(next.header("traceparent"), Some(&trace.into()));
}

async fn layers_compose_on_the_way_out(world: &World) {
    let publisher = world.with(Topology::new().queue("q")).await.publisher();
    let stack = ServiceBuilder::new()
        .timeout(secs(60))
        .map_request(|it: Outgoing| it.header("tenant", "north"))
        .service(publisher);
    stack.oneshot(Outgoing::to_queue("q", "body")).await.unwrap();
    assert_eq!(world.take_one("q").await.header("tenant"), Some(&"north".into()));
}

async fn slow_broker(confirm_delay: std::time::Duration) -> (MemoryBroker, Broker) {
    let memory = MemoryBroker::new();
    let broker = Broker::builder(memory.url())
        .max_outstanding_publishes(10)
        .connect(&Shutdown::new())
        .await
        .unwrap();
    broker.declare(Topology::new().queue("q")).await.unwrap();
    memory.delay_confirms(confirm_delay);
    (memory, broker)
}

fn numbers(count: usize) -> impl Iterator<Item = Outgoing> {
    (0..count).map(|number| Outgoing::to_queue("q", Json(number)))
}

#[tokio::test(start_paused = true)]
async fn the_limit_on_outstanding_confirms_is_backpressure() {
    let ((memory, broker), start) = (slow_broker(secs(1)).await, Instant::now());
    assert!(broker.publisher().send_all(numbers(500)).await.iter().all(Result::is_ok));
    assert_eq!(start.elapsed(), secs(50));
    assert!(memory.messages("q").iter().map(text).eq((0..500).map(|number| number.to_string())));

    let (mut service, mut sending) = (broker.publisher(), Vec::new());
    for message in numbers(10) {
        sending.push(service.ready().await.unwrap().call(message));
    }
    assert!(service.ready().now_or_never().is_none());
    sending.pop();
    assert!(service.ready().now_or_never().is_some());
}

#[tokio::test(start_paused = true)]
async fn the_wait_for_room_and_the_wait_for_the_confirm_share_one_timeout() {
    let ((_memory, broker), start) = (slow_broker(secs(20)).await, Instant::now());
    let publisher = broker.publisher();
    let sending = numbers(11).map(|message| publisher.send(message));
    let kinds: Vec<_> =
        futures_util::future::join_all(sending).await.into_iter().map(kind).collect();
    assert_eq!((start.elapsed(), &kinds[9..]), (secs(30), &[None, Some(Unknown)][..]));
}

#[tokio::test(start_paused = true)]
async fn a_batch_goes_on_until_the_bound_and_the_rest_is_not_sent() {
    let (memory, broker) = slow_broker(ms(2900)).await;
    let publisher = broker.publisher();
    let (results, closed) = tokio::join!(biased; publisher.send_all(numbers(1000)), broker.close());

    let confirmed = results.iter().take_while(|result| result.is_ok()).count();
    assert_eq!(confirmed, 70);
    assert!(results.into_iter().skip(confirmed).all(|result| kind(result) == Some(NotSent)));
    assert_eq!((memory.messages("q").len(), closed.is_ok()), (70, true));
}

#[tokio::test(start_paused = true)]
async fn a_blocked_broker_gives_one_bounded_wait_and_then_quick_refusals() {
    let (memory, broker) = slow_broker(secs(0)).await;
    let (publisher, mut events, start) = (broker.publisher(), broker.events(), Instant::now());
    memory.block("low on memory");
    assert_eq!(broker.blocked(), Blocked::No);

    assert_eq!(kind(publisher.send(Outgoing::to_queue("q", "first")).await), Some(Unknown));
    assert!(
        publisher
            .send_all(numbers(100))
            .await
            .into_iter()
            .all(|result| kind(result) == Some(NotSent))
    );
    assert_eq!(
        (start.elapsed(), broker.blocked()),
        (secs(30), Blocked::Yes("low on memory".into()))
    );

    memory.unblock();
    next_event(&mut events, |event| matches!(event, Event::Unblocked)).await;
    assert_eq!(memory.messages("q").len(), 1, "unknown means that it may still arrive");
}

#[tokio::test(start_paused = true)]
async fn an_outage_makes_sent_messages_unknown_and_later_ones_not_sent() {
    let (memory, broker) = slow_broker(secs(5)).await;
    let outage = async {
        memory.set_reachable(false);
        memory.cut_connections();
    };
    let (publisher, start) = (broker.publisher(), Instant::now());
    let (results, ()) = tokio::join!(biased; publisher.send_all(numbers(1000)), outage);
    let kinds: Vec<_> = results.into_iter().filter_map(kind).collect();
    assert_eq!(kinds, [vec![Unknown; 10], vec![NotSent; 990]].concat());
    assert_eq!((start.elapsed(), broker.blocked()), (secs(30), Blocked::Unknown));
}

#[tokio::test(start_paused = true)]
async fn protobuf_goes_both_ways() {
    #[derive(prost::Message)]
    struct Order {
        #[prost(uint32, tag = "1")]
        quantity: u32,
    }
    let world = World::memory();
    let broker = world.with_queue(&once()).await;
    world
        .send([
            Outgoing::to_queue("q", Protobuf(Order { quantity: 7 })),
            Outgoing::to_queue("q", vec![0xff]),
        ])
        .await;
    consume(
        &broker,
        handler(|Protobuf(order): Protobuf<Order>| async move {
            Outcome::reject(order.quantity.to_string())
        }),
    );

    let dead = world.take_one("q.dlq").await;
    assert_eq!(dead.envelope().error(), Some("the handler rejected it: 7"));
    assert_eq!(dead.properties().content_type.as_deref(), Some("application/x-protobuf"));
    world.take_one("q.parked").await;
}
