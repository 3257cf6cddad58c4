//! A worker whose messages say what should happen to them, for rehearsing a deploy or an outage.
//! `docs/operations.md` describes the messages and the events.

#[path = "support/prometheus.rs"]
mod prometheus;

use std::{net::SocketAddr, process::exit, time::Duration};

use clap::Parser;
use serde::Deserialize;
use serde_json::{Value, json};
use tower::ServiceBuilder;
use tower_rabbitmq::{BoxError, Error, Json, Report, Settings, State, prelude::*};

/// Consumes each QUEUE, with settings from the ACEMQ_ variables.
#[derive(Parser)]
struct Args {
    /// Make the queues first
    #[arg(long)]
    declare: bool,
    /// Serve the health and metrics routes here
    #[arg(long, value_name = "ADDRESS")]
    probes: Option<SocketAddr>,
    /// Consume this queue with a `Worker` at its defaults
    #[arg(long, value_name = "QUEUE")]
    worker: Vec<String>,
    /// Consume this queue with the handler alone, and no layer
    #[arg(long, value_name = "QUEUE")]
    bare: Vec<String>,
    #[arg(required_unless_present_any = ["worker", "bare"], value_name = "QUEUE")]
    queues: Vec<String>,
}

#[derive(Deserialize)]
struct Drill {
    id: String,
    sleep_ms: Option<u64>,
    block_ms: Option<u64>,
    publish_to: Option<String>,
    then: Option<Then>,
    error: Option<String>,
    ok_from: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Then {
    Ack,
    Retry,
    Reject,
    Park,
    Panic,
    Abort,
}

#[tokio::main]
async fn main() {
    let args = Args::try_parse().unwrap_or_else(|error| {
        let _ = error.print();
        exit(error.use_stderr().into())
    });
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();

    let result = run(args).await;
    let report = match &result {
        Ok(report) => Some(report),
        Err(error) => error.downcast_ref::<Error>().and_then(Error::report),
    };
    if let Some(it) = report {
        emit(
            json!({"event": "report", "finished": it.finished(), "requeued": it.requeued(), "stranded": it.stranded()}),
        );
    }
    if let Err(error) = &result {
        eprintln!("drill: {error}");
    }
    // Returning would wait for a handler that blocks its thread.
    exit(result.is_err().into());
}

async fn run(args: Args) -> Result<Report, BoxError> {
    let prometheus = args.probes.map(|_| prometheus::install()).transpose()?;
    let settings = Settings::from_env()?;
    let shutdown = settings.shutdown().on_signal()?;
    let broker = settings.broker().connect(&shutdown).await?;
    let policy = settings.retry_policy();
    if args.declare {
        broker
            .declare(
                args.queues
                    .iter()
                    .fold(settings.topology(), |all, queue| all.work_queue(queue, &policy)),
            )
            .await?;
    }

    let obeying = || handler(obey).with_state(broker.publisher());
    let mut supervisor = Supervisor::new(&broker);
    for queue in &args.worker {
        supervisor = supervisor.worker(Worker::new(queue, obeying()));
    }
    for queue in &args.bare {
        supervisor = supervisor.consumer(Consumer::new(&broker, queue), obeying());
    }
    for queue in &args.queues {
        let stack = ServiceBuilder::new()
            .layer(DeadLetterLayer::new())
            .layer(ParkLayer::new())
            .layer(RetryRungLayer::new(policy.clone()))
            .concurrency_limit(settings.concurrency())
            .layer(DrainGuardLayer::new())
            .service(obeying());
        supervisor = supervisor.consumer(settings.consumer(&broker, queue), stack);
    }
    if let Some((address, prometheus)) = args.probes.zip(prometheus) {
        let health = settings.health(&broker).metrics(move || prometheus.render());
        serve_probes(address, health).await?;
    }

    let running = supervisor.run();
    tokio::pin!(running);
    tokio::select! {
        biased;
        Ok(()) = broker.subscribed() => emit(json!({"event": "ready"})),
        ended = &mut running => return Ok(ended?),
    }
    Ok(running.await?)
}

/// Not supervised: the probes should answer until the process ends.
async fn serve_probes(address: SocketAddr, health: Health) -> Result<(), BoxError> {
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .map_err(|error| format!("cannot listen on {address}: {error}"))?;
    let routes = axum::Router::new().fallback_service(health);
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}

async fn obey(
    State(publisher): State<Publisher>,
    envelope: Envelope,
    // Through a map, since serde would also read a struct from an array.
    Json(object): Json<serde_json::Map<String, Value>>,
) -> Result<Outcome, BoxError> {
    let drill: Drill = serde_json::from_value(object.into()).map_err(unreadable)?;
    emit(
        json!({"event": "start", "id": drill.id, "attempt": envelope.attempt(), "routing_key": envelope.routing_key()}),
    );

    if let Some(millis) = drill.sleep_ms {
        tokio::time::sleep(Duration::from_millis(millis)).await;
    }
    if let Some(millis) = drill.block_ms {
        std::thread::sleep(Duration::from_millis(millis));
    }
    let published = match &drill.publish_to {
        Some(queue) => {
            publisher.send(Outgoing::to_queue(queue, Json(json!({"id": drill.id})))).await
        }
        None => Ok(()),
    };

    let error = drill.error.unwrap_or_else(|| "the drill asked for it".to_owned());
    let is_cured = drill.ok_from.is_some_and(|attempt| envelope.attempt() >= attempt);
    let result = match (published, drill.then.filter(|_| !is_cured).unwrap_or(Then::Ack)) {
        (Err(failure), _) => Err(failure.into()),
        (_, Then::Ack) => Ok(Outcome::ack()),
        (_, Then::Retry) => Err(error.into()),
        (_, Then::Reject) => Ok(Outcome::reject(error)),
        (_, Then::Park) => Ok(Outcome::park(error)),
        (_, Then::Panic) => panic!("{error}"),
        (_, Then::Abort) => std::process::abort(),
    };
    emit(json!({"event": "end", "id": drill.id}));
    result
}

/// Standard output is flushed at each line's end.
fn emit(event: Value) {
    println!("{event}");
}
