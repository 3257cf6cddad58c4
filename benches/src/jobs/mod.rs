//! The contestants.

mod amqprs;
mod apalis;
mod by_hand;
mod lapin;
mod ours;

use nix::sys::resource::{Resource, setrlimit};
use tokio::runtime::Builder;
use tower_rabbitmq::BoxError;

use crate::{
    cores,
    job::{Against, Client, Job, Work},
    meter::Meter,
};

const MOST_MEMORY: u64 = 4 << 30;

/// Runs `job` as `#[tokio::main]` would, and ends the process when its input is closed.
pub fn run(job: Job, url: &'static str) -> Result<(), BoxError> {
    setrlimit(Resource::RLIMIT_DATA, MOST_MEMORY, MOST_MEMORY)?;
    if job.broker == Against::StandIn {
        cores::pin(cores::Role::Client)?;
    }
    std::thread::spawn(|| {
        let _ = std::io::read_to_string(std::io::stdin());
        std::process::exit(0);
    });
    let meter = Box::leak(Box::new(Meter::new(job)));
    let mut runtime = match job.client {
        Client::AmqprsOnOneThread => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    runtime.enable_all().build()?.block_on(async {
        tokio::try_join!(load(job, url), contest(meter, url))?;
        std::future::pending().await
    })
}

async fn load(job: Job, url: &'static str) -> Result<(), BoxError> {
    let Work::Latency { per_second } = job.work else { return Ok(()) };
    tokio::spawn(lapin::publish_steadily(job, per_second, url)).await?
}

async fn contest(meter: &'static Meter, url: &str) -> Result<(), BoxError> {
    match meter.job.client {
        Client::Ours => ours::run(meter, url).await,
        Client::Lapin => by_hand::run::<lapin::Lapin>(meter, url).await,
        Client::PlainLapin => lapin::consume_plainly(meter, url).await,
        Client::Amqprs | Client::AmqprsOnOneThread => {
            by_hand::run::<amqprs::Amqprs>(meter, url).await
        }
        Client::Apalis => apalis::consume(meter, url).await,
    }
}
