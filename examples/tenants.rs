//! A worker for each tenant, with HTTP routes that add, pause, resize and remove them.
//!
//! ```text
//! ACEMQ_URL=memory:// cargo run --example tenants -- 127.0.0.1:8080
//! curl -X PUT 127.0.0.1:8080/tenants/acme
//! curl 127.0.0.1:8080/tenants/acme/jobs --json 7
//! curl -X POST 127.0.0.1:8080/tenants/acme/pause
//! curl -X PUT 127.0.0.1:8080/tenants/acme/prefetch --json 5
//! curl -X POST 127.0.0.1:8080/tenants/acme/resume
//! curl 127.0.0.1:8080/tenants
//! curl -X DELETE 127.0.0.1:8080/tenants/acme
//! ```
//!
//! The routes are not authenticated. A real service would keep them off the public network, and add
//! its tenants again from a database when it starts.

use std::{collections::BTreeMap, time::Duration};

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post, put},
};
use tower_rabbitmq::{
    BoxError, Error, ErrorKind, Settings, SharedLimitLayer,
    control::{ConsumerHandle, Status, SupervisorHandle},
    prelude::*,
};

#[derive(Clone)]
struct Tenants {
    broker: Broker,
    supervisor: SupervisorHandle,
    /// All tenants share it, and each worker's own concurrency is the most of it that this one can have.
    limit: SharedLimitLayer,
}

type Answer<T> = Result<T, (StatusCode, String)>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let settings = Settings::from_env()?;
    let shutdown = settings.shutdown().on_signal()?;
    let broker = settings.broker().name("tenants").connect(&shutdown).await?;

    let supervisor = Supervisor::new(&broker);
    let tenants = Tenants {
        broker: broker.clone(),
        supervisor: supervisor.handle(),
        limit: SharedLimitLayer::new(32),
    };
    let api = axum::Router::new()
        .route("/tenants", get(list))
        .route("/tenants/{name}", put(add).delete(remove))
        .route("/tenants/{name}/pause", post(pause))
        .route("/tenants/{name}/resume", post(resume))
        .route("/tenants/{name}/prefetch", put(resize))
        .route("/tenants/{name}/jobs", post(accept_job))
        .with_state(tenants)
        .fallback_service(settings.health(&broker));
    let address = std::env::args().nth(1);
    let listener =
        tokio::net::TcpListener::bind(address.as_deref().unwrap_or("127.0.0.1:8080")).await?;
    println!("listening on {}", listener.local_addr()?);

    let http = axum::serve(listener, api).with_graceful_shutdown(shutdown.draining());
    println!("{}", supervisor.task("http", http).run().await?);
    Ok(())
}

async fn do_job(message: Message, tower_rabbitmq::Json(job): tower_rabbitmq::Json<u64>) {
    tokio::time::sleep(Duration::from_millis(20)).await;
    println!("done {} {job}", message.source().queue());
}

async fn add(State(tenants): State<Tenants>, Path(name): Path<String>) -> Answer<Json<Status>> {
    let worker = Worker::new(queue_of(&name)?, handler(do_job))
        .layer(tenants.limit)
        // One tenant's failure shows in health, and does not stop the others.
        .consumer(|it| it.shutdown_on_failure(false));
    let consumer = tenants.supervisor.add_worker(worker).await.map_err(refusal)?;
    Ok(Json(consumer.status()))
}

/// The tenant's queue stays, with whatever is in it.
async fn remove(State(tenants): State<Tenants>, Path(name): Path<String>) -> Answer<String> {
    let report = tenants.supervisor.remove(&queue_of(&name)?).await.map_err(refusal)?;
    Ok(report.to_string())
}

async fn pause(State(tenants): State<Tenants>, Path(name): Path<String>) -> Answer<()> {
    tenants.consumer(&name)?.pause();
    Ok(())
}

async fn resume(State(tenants): State<Tenants>, Path(name): Path<String>) -> Answer<()> {
    tenants.consumer(&name)?.resume();
    Ok(())
}

async fn resize(
    State(tenants): State<Tenants>,
    Path(name): Path<String>,
    Json(prefetch): Json<u16>,
) -> Answer<()> {
    tenants.consumer(&name)?.set_prefetch(prefetch).map_err(refusal)
}

async fn list(State(tenants): State<Tenants>) -> Json<BTreeMap<String, Status>> {
    let consumers = tenants.supervisor.consumers();
    Json(consumers.iter().map(|it| (it.queue().to_owned(), it.status())).collect())
}

async fn accept_job(
    State(tenants): State<Tenants>,
    Path(name): Path<String>,
    Json(job): Json<u64>,
) -> Answer<StatusCode> {
    let job = Outgoing::to_queue(queue_of(&name)?, tower_rabbitmq::Json(job));
    match tenants.broker.publisher().send(job).await {
        Ok(()) => Ok(StatusCode::ACCEPTED),
        Err(error) => Err((StatusCode::SERVICE_UNAVAILABLE, error.to_string())),
    }
}

impl Tenants {
    fn consumer(&self, name: &str) -> Answer<ConsumerHandle> {
        let missing = || (StatusCode::NOT_FOUND, format!("there is no tenant {name:?}"));
        self.supervisor.consumer(&queue_of(name)?).ok_or_else(missing)
    }
}

/// With a dot, a tenant `a.dlq` would consume the dead letters of the tenant `a`.
fn queue_of(name: &str) -> Answer<String> {
    if name.chars().all(|character| character.is_ascii_alphanumeric() || character == '-') {
        Ok(format!("jobs.{name}"))
    } else {
        Err((
            StatusCode::BAD_REQUEST,
            "a tenant's name has only letters, digits and `-`".to_owned(),
        ))
    }
}

fn refusal(error: Error) -> (StatusCode, String) {
    let status = match error.kind() {
        ErrorKind::InvalidInput => StatusCode::BAD_REQUEST,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Conflict => StatusCode::CONFLICT,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, error.to_string())
}
