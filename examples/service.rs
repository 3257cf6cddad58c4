//! An HTTP API that publishes, two workers, probes and Prometheus, stopped by one signal.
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
use tower_rabbitmq::{BoxError, Json, Settings, prelude::*};

/// It fits within the drain, so a deploy never cuts a handler off.
const TIMEOUT: Duration = Duration::from_secs(10);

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
        .worker(Worker::new("orders", handler(place_order)).timeout(TIMEOUT))
        .worker(Worker::new("invoices", handler(send_invoice)).timeout(TIMEOUT))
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

async fn place_order(Json(order): Json<Order>) -> Outcome {
    Outcome::ack().and_publish(Outgoing::to_queue("invoices", Json(order)))
}

async fn send_invoice(Json(order): Json<Order>) {
    println!("invoiced {}", order.id);
}
