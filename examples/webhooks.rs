//! Sends webhooks through a gateway, politely: with limits for each host, the wait that a
//! `Retry-After` asks for, and a breaker for when the gateway itself is down.
//!
//! Send `{"url": "http://example.test/hook", "payload": {}}` to the queue `webhooks`. The
//! rate limit needs the feature `governor`.
//!
//! ```text
//! cargo run --features governor --example webhooks -- http://127.0.0.1:3128
//! ```

use std::time::Duration;

use reqwest::{Client, StatusCode, Url, header::RETRY_AFTER};
use serde::Deserialize;
use tower::ServiceBuilder;
use tower_rabbitmq::{
    BoxError, ConcurrencyLimitByKeyLayer, FromMessage, Json, RateLimitByKeyLayer, Settings, State,
    prelude::*,
};

#[derive(Deserialize)]
struct Webhook {
    url: String,
    payload: serde_json::Value,
}

async fn deliver(
    State(client): State<Client>,
    Json(webhook): Json<Webhook>,
) -> Result<(), BoxError> {
    let response =
        client.post(Url::parse(&webhook.url).map_err(fatal)?).json(&webhook.payload).send().await?;
    let asked_to_wait = response
        .headers()
        .get(RETRY_AFTER)
        .and_then(|value| value.to_str().ok()?.trim().parse().ok());
    match (response.status(), asked_to_wait) {
        (status, _) if status.is_success() => Ok(()),
        (status, Some(seconds)) => {
            Err(retry_after(status.to_string(), Duration::from_secs(seconds)))?
        }
        (status, None) if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS => {
            Err(fatal(status.to_string()))?
        }
        (status, None) => Err(status.to_string())?,
    }
}

/// Bodies that cannot be read share a key, and the handler parks them.
fn host(message: &Message) -> Option<String> {
    let Json(webhook) = Json::<Webhook>::from_message(message, &()).ok()?;
    Some(Url::parse(&webhook.url).ok()?.host_str()?.to_owned())
}

/// Only the gateway is ever connected to, so this is never one customer's fault.
fn gateway_is_down(outcome: &Outcome) -> bool {
    outcome.find_error::<reqwest::Error>().is_some_and(reqwest::Error::is_connect)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let gateway = std::env::args().nth(1).ok_or("usage: webhooks GATEWAY_URL")?;
    let client = Client::builder().proxy(reqwest::Proxy::all(gateway)?).build()?;

    let broker = Settings::from_env()?.broker().connect(&Shutdown::on_signal()?).await?;
    let policy = RetryPolicy::exponential(8, Duration::from_secs(30));
    broker.declare(Topology::new().replicated_work_queue("webhooks", &policy)).await?;

    let stack = ServiceBuilder::new()
        .layer(DeadLetterLayer::new())
        .layer(ParkLayer::new())
        .layer(RetryRungLayer::new(policy))
        .layer(CircuitBreakerLayer::new(gateway_is_down).open_for(Duration::from_secs(2)))
        .layer(ConcurrencyLimitByKeyLayer::new(2, host))
        .layer(RateLimitByKeyLayer::new(20, Duration::from_secs(1), host))
        .timeout(Duration::from_secs(10))
        .service(handler(deliver).with_state(client));

    println!(
        "{}",
        Supervisor::new(&broker)
            .consumer(Consumer::new(&broker, "webhooks").prefetch(20), stack)
            .run()
            .await?
    );
    Ok(())
}
