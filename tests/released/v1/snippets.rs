//! The Rust snippets of the first release's README, manual and rustdoc, wrapped as rustdoc wraps them.
//! Each ran as a doctest and is a test here, except for those that were marked `no_run`.

fn readme() {
    use std::time::Duration;
    use tower::ServiceBuilder;
    use tower_rabbitmq::*;

    #[derive(serde::Deserialize)]
    struct Order {
        quantity: i64,
    }

    async fn place_order(Json(order): Json<Order>) -> Result<(), BoxError> {
        let quantity = u32::try_from(order.quantity).map_err(fatal)?; // straight to orders.dlq
        tokio::fs::write("last-order", quantity.to_string()).await?; // retried
        Ok(())
    }

    #[tokio::main]
    async fn main() -> Result<(), BoxError> {
        let broker = Broker::connect("amqp://localhost", &Shutdown::on_signal()?).await?;
        let policy = RetryPolicy::exponential(6, Duration::from_secs(10));
        broker.declare(Topology::new().work_queue("orders", &policy)).await?;

        let stack = ServiceBuilder::new()
            .layer(DeadLetterLayer::new()) // orders.dlq, with the reason
            .layer(ParkLayer::new()) // orders.parked: what cannot be read
            .layer(RetryRungLayer::new(policy)) // short waits here, long ones on queues
            .concurrency_limit(4)
            .timeout(Duration::from_secs(10))
            .layer(DrainGuardLayer::new())
            .service(handler(place_order));

        Supervisor::new(&broker).consumer(Consumer::new(&broker, "orders"), stack).run().await?;
        Ok(())
    }
    main().unwrap();
}

#[test]
fn docs_lifecycle_1() {
    use std::time::Duration;
    use tower_rabbitmq::*;

    async fn run(url: &str, orders: impl Stack + Clone) -> Result<Report, BoxError> {
        let shutdown = Shutdown::builder().lead_time(Duration::from_secs(5)).on_signal()?;
        let broker = Broker::connect(url, &shutdown).await?;

        let api = axum::Router::new().fallback_service(Health::new(&broker));
        let listener = tokio::net::TcpListener::bind("0.0.0.0:8080").await?;

        let supervisor = Supervisor::new(&broker)
            .group(Consumer::new(&broker, "orders").prefetch(20), 4, orders)
            .task("http", axum::serve(listener, api).with_graceful_shutdown(shutdown.draining()));
        Ok(supervisor.run().await?)
    }
}

#[test]
fn docs_lifecycle_2() {
    async fn run_to_the_end(supervisor: tower_rabbitmq::Supervisor) -> ! {
        let result = supervisor.run().await;
        if let Err(error) = &result {
            eprintln!("{error}");
        }
        std::process::exit(result.is_err().into())
    }
}

#[test]
fn docs_publishing_1() {
    use tower_rabbitmq::*;

    async fn announce(publisher: &Publisher, orders: &[u64]) -> Vec<Outgoing> {
        let placed = |id: &u64| Outgoing::to_exchange("shop", "order.placed", Json(id)).id(format!("placed-{id}"));
        let messages: Vec<_> = orders.iter().map(placed).collect();
        let results = publisher.send_all(messages.clone()).await;

        // What is left to send again.
        messages.into_iter().zip(results).filter(|(_, result)| result.is_err()).map(|(message, _)| message).collect()
    }
}

#[test]
fn docs_publishing_2() {
    use tower_rabbitmq::*;

    struct Csv(Vec<String>);

    impl Encode for Csv {
        fn content_type(&self) -> &str {
            "text/csv"
        }

        fn encode(self) -> Result<Bytes, BoxError> {
            Ok(self.0.join(",").into())
        }
    }

    impl<S> FromMessage<S> for Csv {
        fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
            let text = std::str::from_utf8(message.body()).map_err(unreadable)?;
            Ok(Csv(text.split(',').map(str::to_owned).collect()))
        }
    }
}

#[test]
fn docs_retries() {
    use std::time::Duration;
    use tower_rabbitmq::*;

    async fn charge(Json(cents): Json<i64>) -> Result<(), BoxError> {
        let cents = u32::try_from(cents).map_err(fatal)?;
        if cents > 100_000 {
            return Err(retry_after("over today's limit", Duration::from_secs(3600)).into());
        }
        Ok(())
    }
}

#[test]
fn docs_testing_1() {
    use tower::ServiceExt;
    use tower_rabbitmq::*;

    #[tokio::main] // In a test: #[tokio::test]
    async fn main() {
        let stack = handler(|Json(quantity): Json<u32>| async move {
            if quantity == 0 { Outcome::reject("nothing was ordered") } else { Outcome::ack() }
        });
        let message = Message::builder().body("0").build();
        let outcome = Outcome::from_result(stack.oneshot(message.clone()).await, &message);
        assert_eq!(outcome.verdict(), Verdict::Reject);
    }
    main();
}

#[test]
fn docs_testing_2() {
    use std::time::Duration;
    use tower::ServiceBuilder;
    use tower_rabbitmq::*;

    #[tokio::main(flavor = "current_thread", start_paused = true)] // In a test: #[tokio::test(start_paused = true)]
    async fn main() -> Result<(), BoxError> {
        let memory = MemoryBroker::new();
        let broker = Broker::connect(memory.url(), &Shutdown::new()).await?;
        let policy = RetryPolicy::exponential(6, Duration::from_secs(10));
        broker.declare(Topology::new().work_queue("orders", &policy)).await?;
        broker.publisher().send(Outgoing::to_queue("orders", Json(7))).await?;

        let stack = ServiceBuilder::new()
            .layer(RetryRungLayer::new(policy))
            .service(handler(|| async { Err::<(), _>("no stock") }));
        tokio::spawn(Consumer::new(&broker, "orders").run(stack));

        memory.settled().await;
        let dead = memory.messages("orders.dlq");
        assert_eq!(dead[0].envelope().error(), Some("exhausted 6 attempts: no stock"));
        Ok(broker.close().await?)
    }
    main().unwrap();
}

#[test]
fn docs_writing_a_layer_1() {
    use std::time::Duration;
    use tower_rabbitmq::*;

    #[derive(Clone)]
    struct Tenant(String);

    async fn tenancy(mut message: Message, next: Next) -> Outcome {
        let Some(tenant) = message.header("tenant").and_then(HeaderValue::as_str) else {
            return Outcome::park("no tenant header");
        };
        if tenant == "migrating" {
            return Outcome::defer().with_delay(Duration::from_secs(5));
        }
        message.insert_extension(Tenant(tenant.to_owned()));
        next.run(message).await
    }

    async fn bill(Extension(Tenant(tenant)): Extension<Tenant>) {}

    fn stack() -> impl Stack {
        tower::ServiceBuilder::new().layer(from_fn(tenancy)).service(handler(bill))
    }
}

#[test]
fn docs_writing_a_layer_2() {
    use std::{pin::Pin, task::{Context, Poll}};
    use tower_rabbitmq::*;

    /// Moves what was handled to an archive, in place of just acking it.
    struct Archive<S>(S);

    impl<S: Stack> tower::Service<Message> for Archive<S> {
        type Response = Outcome;
        type Error = BoxError;
        type Future = Pin<Box<dyn Future<Output = Result<Outcome, BoxError>> + Send>>;

        fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
            self.0.poll_ready(cx).map_err(Into::into)
        }

        fn call(&mut self, message: Message) -> Self::Future {
            let response = self.0.call(message.clone());
            Box::pin(async move {
                let outcome = Outcome::from_result(response.await, &message);
                Ok(match outcome.verdict() {
                    Verdict::Ack => outcome.with_destination(Destination::Queue("archive".into())),
                    _ => outcome,
                })
            })
        }
    }
}

#[test]
fn layers_src_batch() {
    use std::time::Duration;
    use tower_rabbitmq_layers::*;
    async fn insert(clicks: Vec<(State<&'static str>, Json<u64>)>) -> Result<(), BoxError> {
        Ok(())
    }

    let service = batch(insert).max_size(500).max_wait(Duration::from_millis(200)).with_state("clicks");
}

#[test]
fn layers_src_breaker() {
    use tower_rabbitmq_layers::*;
    let breaker = CircuitBreakerLayer::new(|outcome| outcome.find_error::<std::io::Error>().is_some());
}

#[test]
fn layers_src_dead_letter() {
    use tower_rabbitmq_layers::*;
    let dead_letter = DeadLetterLayer::new()
        .redact(|reason| reason.replace(|c: char| c.is_ascii_digit(), "#"))
        .inspect(|message, outcome| eprintln!("{:?}: {:?}", message.envelope().id(), outcome.reason()));
}

#[test]
fn layers_src_dedup() {
    use tower_rabbitmq_layers::{dedup::MemoryStore, *};
    let dedup = DedupLayer::new(MemoryStore::new());
}

#[test]
fn layers_src_drain_guard() {
    use tower_rabbitmq_layers::*;
    let guard = DrainGuardLayer::new().interrupt(true);
}

#[test]
fn layers_src_from_fn() {
    use tower_rabbitmq_layers::*;
    async fn require_tenant(message: Message, next: Next) -> Outcome {
        if message.header("tenant").is_none() {
            return Outcome::reject("no tenant header");
        }
        next.run(message).await
    }

    let layer = from_fn(require_tenant);
}

#[test]
fn layers_src_handler() {
    use tower_rabbitmq_layers::*;
    use std::sync::{Arc, Mutex};
    async fn record(State(seen): State<Arc<Mutex<Vec<u32>>>>, Json(id): Json<u32>) -> Result<(), BoxError> {
        seen.lock().unwrap().push(id);
        Ok(())
    }

    let service = handler(record).with_state(Arc::new(Mutex::new(Vec::new())));
}

#[test]
fn layers_src_keyed_concurrency() {
    use tower_rabbitmq_layers::*;
    let limit = ConcurrencyLimitByKeyLayer::new(2, |message| message.envelope().routing_key().to_owned());
}

#[test]
fn layers_src_keyed_order() {
    use tower_rabbitmq_layers::*;
    let order = OrderByKeyLayer::new(|message| message.envelope().correlation_id().to_owned());
}

#[test]
fn layers_src_keyed_rate() {
    use std::time::Duration;
    use tower_rabbitmq_layers::*;
    let limit = RateLimitByKeyLayer::new(10, Duration::from_secs(1), |message| message.envelope().routing_key().to_owned());
}

#[test]
fn layers_src_lib() {
    use std::time::Duration;
    use tower::{ServiceBuilder, ServiceExt};
    use tower_rabbitmq_layers::*;

    #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
    let stack = ServiceBuilder::new()
        .layer(RetryRungLayer::new(RetryPolicy::fixed(3, Duration::from_secs(60))))
        .service(handler(|| async { Err::<(), _>("the database is away") }));

    let outcome = stack.oneshot(Message::builder().build()).await?;
    assert_eq!(outcome.destination(), Some(&Destination::Rung(Duration::from_secs(60))));
    Ok(()) }
    main().unwrap();
}

#[test]
fn layers_src_message() {
    use tower_rabbitmq_layers::Message;
    let message = Message::builder().body(r#"{"id":7}"#).attempt(2).build();
    assert_eq!(message.envelope().attempt(), 2);
}

#[test]
fn layers_src_outcome_mark() {
    use tower_rabbitmq_layers::{fatal, BoxError};
    async fn count(text: String) -> Result<(), BoxError> {
        let _count: u32 = text.parse().map_err(fatal)?;
        Ok(())
    }
}

#[test]
fn layers_src_outcome() {
    use std::time::Duration;
    use tower_rabbitmq_layers::{Outcome, Verdict};
    let outcome = Outcome::defer().with_delay(Duration::from_secs(2)).with_header("throttled", true);
    assert_eq!(outcome.verdict(), Verdict::Defer);
}

#[test]
fn layers_src_park() {
    use tower_rabbitmq_layers::*;
    let park = ParkLayer::new().max_body_size(1 << 20).max_version(2);
}

#[test]
fn layers_src_retry() {
    use std::time::Duration;
    use tower_rabbitmq_layers::*;
    let retry = RetryRungLayer::new(RetryPolicy::exponential(6, Duration::from_secs(10)))
        .fatal_if(|outcome| outcome.find_error::<std::num::ParseIntError>().is_some());
}

#[test]
fn layers_src_retry_policy() {
    use std::time::Duration;
    use tower_rabbitmq_layers::RetryPolicy;
    // Waits of 10, 20, 40, 60 and 60 seconds.
    let policy = RetryPolicy::exponential(6, Duration::from_secs(10)).max_delay(Duration::from_secs(60));
    let rungs: Vec<_> = policy.rungs().map(|rung| rung.as_secs()).collect();
    assert_eq!(rungs, [40, 60]);
}

#[test]
fn layers_src_router() {
    use tower::ServiceBuilder;
    use tower_rabbitmq_layers::*;
    async fn placed(Json(order): Json<u64>) {}
    async fn audit(envelope: Envelope) {}

    let router = Router::new()
        .by_type("order.placed", ServiceBuilder::new().concurrency_limit(4).service(handler(placed)))
        .by_key("audit.#", handler(audit));
}

#[test]
fn postgres_src_lib() {
    use tower::ServiceBuilder;
    use tower_rabbitmq::*;
    use tower_rabbitmq_postgres::{PgStore, Transaction, migrate, outbox};

    async fn place_order(transaction: Transaction, Json(id): Json<i64>) -> Result<(), BoxError> {
        let mut db = transaction.connection().await?;
        sqlx::query("INSERT INTO orders VALUES ($1)").bind(id).execute(&mut *db).await?;
        outbox::record(&mut *db, Outgoing::to_exchange("shop", "order.placed", Json(id))).await?;
        Ok(())
    }

    async fn run(broker: Broker, pool: sqlx::PgPool) -> Result<Report, BoxError> {
        migrate(&pool).await?;
        let stack = ServiceBuilder::new()
            .concurrency_limit(8)
            .layer(DedupLayer::new(PgStore::new(pool.clone())))
            .service(handler(place_order));
        let supervisor = Supervisor::new(&broker)
            .consumer(Consumer::new(&broker, "orders"), stack)
            .task("outbox", outbox::Relay::new(pool, &broker).run());
        Ok(supervisor.run().await?)
    }
}

#[test]
fn src_health() {
    use tower_rabbitmq::*;
    async fn probe(broker: Broker) {
    let health = Health::new(&broker).check("disk", || async { std::fs::metadata("/var/spool") });
    println!("{:?}", health.report().await.status());
    }
}

fn src_lib() {
    use std::time::Duration;
    use tower_rabbitmq::*;

    #[tokio::main]
    async fn main() -> Result<(), BoxError> {
        let broker = Broker::connect("amqp://localhost", &Shutdown::on_signal()?).await?;
        let policy = RetryPolicy::exponential(6, Duration::from_secs(10));
        broker.declare(Topology::new().work_queue("greetings", &policy)).await?;

        let stack = tower::ServiceBuilder::new()
            .layer(RetryRungLayer::new(policy))
            .concurrency_limit(4)
            .service(handler(|Json(name): Json<String>| async move { println!("hello, {name}") }));

        Supervisor::new(&broker).consumer(Consumer::new(&broker, "greetings"), stack).run().await?;
        Ok(())
    }
    main().unwrap();
}

#[test]
fn src_publisher() {
    use tower_rabbitmq::*;
    async fn publish(broker: Broker) -> Result<(), PublishError> {
    broker.publisher().send(Outgoing::to_queue("orders", Json(7))).await
    }
}

#[test]
fn src_publisher_outgoing() {
    use tower_rabbitmq::{Json, Outgoing};
    let placed = Outgoing::to_exchange("shop", "order.placed", Json(&[7, 8])).header("tenant", "north");
}

#[test]
fn src_replay() {
    use tower_rabbitmq::{replay::{Failures, Filter}, *};
    async fn replay(broker: Broker) -> Result<(), Error> {
    let failures = Failures::of(&broker, "orders").filter(Filter::new().reason("timed out"));
    println!("replayed {}", failures.replay().await?.matched);
    Ok(()) }
}

#[test]
fn src_settings() {
    (|| {
    use tower_rabbitmq::Settings;
    let settings = Settings::from_vars([("ACEMQ_CONSUMER__CONCURRENCY", "8")])?;
    assert_eq!(settings.concurrency(), 8);
    Ok::<_, tower_rabbitmq::Error>(())
    })().unwrap();
}

#[test]
fn src_supervisor() {
    use tower_rabbitmq::*;
    async fn run(broker: Broker, orders: impl Stack) -> Result<Report, Error> {
    let draining = broker.shutdown().draining();
    Supervisor::new(&broker)
        .consumer(Consumer::new(&broker, "orders"), orders)
        .task("janitor", async move {
            draining.await;
            Ok::<_, BoxError>(())
        })
        .run()
        .await
    }
}

#[test]
fn src_topology() {
    use std::time::Duration;
    use tower_rabbitmq::{Exchange, RetryPolicy, Topology};
    let topology = Topology::new()
        .exchange(Exchange::topic("shop"))
        .work_queue("orders", &RetryPolicy::fixed(3, Duration::from_secs(60)))
        .bind("orders", "shop", "order.*");
    assert!(topology.to_string().contains(r#"classic queue "orders.retry.1m""#));
}

#[test]
fn src_transport_memory() {
    use tower_rabbitmq::*;
    #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    let memory = MemoryBroker::new();
    let broker = Broker::connect(memory.url(), &Shutdown::new()).await?;
    broker.declare(Topology::new().queue("orders")).await?;
    broker.publisher().send(Outgoing::to_queue("orders", "not JSON")).await?;

    tokio::spawn(Consumer::new(&broker, "orders").run(handler(|Json(_): Json<u32>| async {})));
    memory.settled().await;
    assert_eq!(memory.messages("orders.parked").len(), 1);
    Ok(()) }
    main().unwrap();
}
