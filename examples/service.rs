//! An HTTP API that publishes, two consumers, probes and Prometheus, stopped by one signal.
//!
//! ```text
//! ACEMQ_URL=memory:// cargo run --example service -- 127.0.0.1:8080
//! curl -i 127.0.0.1:8080/orders --json '{"id": 1}'
//! curl 127.0.0.1:8080/metrics
//! ```

#[path = "support/prometheus.rs"]
mod prometheus;

use std::time::Duration;

use axum::{http::StatusCode, routing::post};
use serde::{Deserialize, Serialize};
use tower::ServiceBuilder;
use tower_rabbitmq::{BoxError, Json, PublishError, Settings, State, prelude::*};

#[derive(Serialize, Deserialize)]
struct Order {
    id: u64,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let prometheus = prometheus::install()?;
    let settings = Settings::from_env()?;
    let shutdown = settings.shutdown().lead_time(Duration::from_secs(1)).on_signal()?;
    let broker = settings.broker().name("shop").connect(&shutdown).await?;

    let policy = RetryPolicy::exponential(6, Duration::from_secs(10));
    broker
        .declare(
            Topology::new()
                .replicated_work_queue("orders", &policy)
                .replicated_work_queue("invoices", &policy),
        )
        .await?;
    let layers = ServiceBuilder::new()
        .layer(DeadLetterLayer::new())
        .layer(ParkLayer::new())
        .layer(RetryRungLayer::new(policy))
        .concurrency_limit(16)
        .timeout(Duration::from_secs(10))
        .layer(DrainGuardLayer::new());

    let api = axum::Router::new()
        .route("/orders", post(accept_order))
        .with_state(broker.publisher())
        .fallback_service(settings.health(&broker).metrics(move || prometheus.render()));
    let listener = tokio::net::TcpListener::bind(
        std::env::args().nth(1).as_deref().unwrap_or("127.0.0.1:8080"),
    )
    .await?;
    println!("listening on {}", listener.local_addr()?);

    let report = Supervisor::new(&broker)
        .consumer(
            Consumer::new(&broker, "orders"),
            layers.service(handler(place_order).with_state(broker.publisher())),
        )
        .consumer(Consumer::new(&broker, "invoices"), layers.service(handler(send_invoice)))
        .task("http", axum::serve(listener, api).with_graceful_shutdown(shutdown.draining()))
        .run()
        .await?;
    println!("{report}");
    Ok(())
}

/// 202 is a promise, so it waits for the broker's confirm.
async fn accept_order(
    publisher: axum::extract::State<Publisher>,
    order: axum::Json<Order>,
) -> StatusCode {
    match publisher.send(Outgoing::to_queue("orders", Json(&*order))).await {
        Ok(()) => StatusCode::ACCEPTED,
        Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

async fn place_order(
    State(publisher): State<Publisher>,
    Json(order): Json<Order>,
) -> Result<(), PublishError> {
    publisher.send(Outgoing::to_queue("invoices", Json(order))).await
}

async fn send_invoice(Json(order): Json<Order>) {
    println!("invoiced {}", order.id);
}
