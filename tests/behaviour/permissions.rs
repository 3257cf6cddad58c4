//! Holds `docs/permissions.md` to RabbitMQ: each feature works with the permissions in its row, and
//! fails without any one of them.

use tower_rabbitmq::{
    replay::Failures,
    stream::{OnFailure, Reader, Start},
    *,
};

use crate::support::*;

const MANUAL: &str = include_str!("../../docs/permissions.md");

/// The names for `configure`, `write` and `read`.
type Permissions = [Vec<String>; 3];

fn rows() -> Vec<(&'static str, Permissions)> {
    let names = |cell: &str| {
        let quoted = cell.split('`').skip(1).step_by(2);
        quoted
            .map(|name| {
                name.replace("retry.*", "retry.100ms")
                    .replace("cache.*", "cache.[0-9a-f]+")
                    .replace("reply-*", "reply-[0-9a-f]+")
            })
            .collect()
    };
    let rows = MANUAL.lines().filter(|line| line.starts_with("| ")).skip(1);
    rows.map(|row| {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        (cells[1], [names(cells[2]), names(cells[3]), names(cells[4])])
    })
    .collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn each_feature_needs_exactly_what_the_manual_lists() {
    let rows = rows();
    assert_eq!(rows.len(), 19);
    for (feature, permissions) in rows {
        attempt(feature, &permissions).await.unwrap_or_else(|why| panic!("{feature}: {why}"));
        for (kind, names) in permissions.iter().enumerate() {
            for name in names {
                let mut fewer = permissions.clone();
                fewer[kind].retain(|other| other != name);
                let result = attempt(feature, &fewer).await;
                let is_refused = result.is_err_and(|it| it.to_string().contains("ACCESS_REFUSED"));
                assert!(is_refused, "{feature} is not refused with {fewer:?}");
            }
        }
    }
}

fn policy() -> RetryPolicy {
    RetryPolicy::fixed(2, ms(100)).rung_threshold(ms(100))
}

fn work_queue() -> Topology {
    Topology::new().replicated_work_queue("orders", &policy())
}

/// Uses the feature in a new virtual host.
async fn attempt(feature: &str, permissions: &Permissions) -> Result<(), BoxError> {
    let mut result = Ok(());
    let world = World::rabbitmq().await;
    let test = async |world: &World| {
        world.with(set_up_for(feature)).await;
        if feature.starts_with("Look") || feature.starts_with("Replay") {
            world.send_numbers("orders.dlq", 1).await;
            world.send_numbers("orders.parked", 1).await;
        } else if feature.starts_with("Consume") || feature.starts_with("Read a stream") {
            world.send_numbers("orders", 1).await;
        }
        let [configure, write, read] = permissions
            .each_ref()
            .map(|names| format!("^({})$", names.join("|").replace('.', r"\.")));
        world.permit(&configure, &write, &read).await;
        result = exercise(world, feature).await;
    };
    world.run(test).await;
    result
}

/// What an operator has made beforehand.
fn set_up_for(feature: &str) -> Topology {
    let shop = Topology::new().exchange(Exchange::topic("shop"));
    match feature {
        "Declare a work queue" => Topology::new(),
        "Declare an exchange, and bind to it" | "Consume, and declare the side queues" => {
            Topology::new().queue(Queue::classic("orders"))
        }
        _ if feature.starts_with("Read a stream") => Topology::new().queue(Queue::stream("orders")),
        _ => shop.work_queue(Queue::classic("orders"), &policy()).bind("orders", "shop", "#"),
    }
}

async fn exercise(world: &World, feature: &str) -> Result<(), BoxError> {
    let broker = world.connect(Shutdown::new()).await;
    let publisher = broker.publisher();
    let failures = Failures::of(&broker, "orders");
    match feature {
        "Publish to an exchange" => {
            publisher.send(Outgoing::to_exchange("shop", "key", "body")).await?
        }
        "Publish to a queue by name" => {
            publisher.send(Outgoing::to_queue("orders", "body")).await?
        }
        "Consume, with `declare(false)`" => retry_and_dead_letter(world, &broker, false).await?,
        "Consume, and declare the side queues" => {
            retry_and_dead_letter(world, &broker, true).await?
        }
        "Consume, with `declare(false)` and `reject_failures`, and retry nothing" => {
            let job = Consumer::new(&broker, "orders")
                .declare(false)
                .reject_failures(true)
                .check_at_start(false)
                .stop_when_empty();
            job.run(handler(|| async { Outcome::reject("no") })).await?;
            world.wait_for_depth("orders.dlq", 1).await;
        }
        "Read a stream" => {
            let reader = Reader::new(&broker, "orders", Start::First);
            let shutdown = broker.shutdown().clone();
            reader.run(handler(move || async move { shutdown.trigger() })).await?;
        }
        "Read a stream, and set failures aside" => set_aside_from_a_stream(world, &broker).await?,
        "Unbind a queue" => {
            broker.unbind(topology::Binding::queue("orders", "shop").key("#")).await?
        }
        "Purge a queue" => drop(broker.purge_queue("orders").await?),
        "Delete a queue and an exchange" => {
            broker.delete_queue("orders").await?;
            broker.delete_exchange("shop").await?;
        }
        "Listen on a temporary queue" => {
            let queue = Queue::temporary("cache");
            broker
                .declare(Topology::new().bind(queue.name(), "shop", "#").queue(queue.clone()))
                .await?;
            Consumer::new(&broker, queue.name())
                .stop_when_empty()
                .run(handler(|| async {}))
                .await?;
        }
        "Make requests to a queue, and answer them" => ask_and_answer(&broker).await?,
        "Declare a work queue" => broker.declare(work_queue()).await?,
        "Declare an exchange, and bind to it" => {
            broker
                .declare(
                    Topology::new().exchange(Exchange::topic("shop")).bind("orders", "shop", "#"),
                )
                .await?;
        }
        "Health, `verify` and `status`" => {
            broker.verify(work_queue()).await?;
            assert!(failures.status(&policy()).await?.iter().all(|(_, status)| status.is_some()));
            assert_eq!(Health::new(&broker).report().await.status(), HealthStatus::Up);
        }
        "Look: `failures`, `peek` and `export`" => {
            assert_eq!(failures.export(Vec::new()).await?.matched, 2)
        }
        "Look and `discard`" => assert_eq!(failures.discard().await?.matched, 2),
        "Replay" => assert_eq!(failures.replay().await?.matched, 2),
        "Import" => {
            let line = r#"{"format": 1, "state": "dead", "body": "good"}"#;
            assert_eq!(failures.import(std::io::Cursor::new(line)).await?.matched, 1);
        }
        other => panic!("no test for {other:?}"),
    }
    Ok(())
}

async fn ask_and_answer(broker: &Broker) -> Result<(), BoxError> {
    let requester = reply::Requester::start(broker).await?;
    let stack = tower::Layer::layer(&reply::ReplyLayer::new(), handler(|| async { Json(7) }));
    let responder = start(broker, Consumer::new(broker, "orders").declare(false), stack);
    broker.subscribed().await?;
    requester.ask::<Json<u8>>(Outgoing::to_queue("orders", "body")).await?;
    Ok(responder.end().await.map(drop)?)
}

async fn retry_and_dead_letter(world: &World, broker: &Broker, declare: bool) -> Result<(), Error> {
    let consumer = Consumer::new(broker, "orders").declare(declare).rungs(&policy());
    consumer.check().await?;
    let stack = full_stack(policy(), 1, handler(|| async { Err::<(), _>("no") }));
    let consumer = start(broker, consumer, stack);
    broker.subscribed().await?;
    world.wait_for_depth("orders.dlq", 1).await;
    consumer.end().await.map(drop)
}

async fn set_aside_from_a_stream(world: &World, broker: &Broker) -> Result<(), Error> {
    Consumer::new(broker, "orders").check().await?;
    let reader = Reader::new(broker, "orders", Start::First).on_failure(OnFailure::SetAside);
    let reading = tokio::spawn(reader.run(handler(|| async { Outcome::reject("no") })));
    broker.subscribed().await?;
    world.wait_for_depth("orders.dlq", 1).await;
    broker.shutdown().trigger();
    reading.await.unwrap().map(drop)
}
