//! The contestants.

mod lapin_by_hand;
mod others;
mod ours;

use nix::sys::resource::{Resource, setrlimit};
use tower_rabbitmq::BoxError;

use crate::job::{Job, Meter, Peer, Work};

const MOST_MEMORY: u64 = 4 << 30;

/// Ends the process when the job is done.
pub async fn run(job: Job, url: &'static str) -> Result<(), BoxError> {
    setrlimit(Resource::RLIMIT_DATA, MOST_MEMORY, MOST_MEMORY)?;
    let meter = Box::leak(Box::new(Meter::new(job)));
    if let Work::Latency { per_second } = job.work {
        tokio::spawn(async move {
            lapin_by_hand::publish_steadily(job, per_second, url).await.unwrap()
        });
    }
    match job.peer {
        Peer::Ours => ours::run(meter, url).await,
        Peer::Amqprs => others::amqprs(meter, url).await,
        Peer::Apalis => others::apalis(meter, url).await,
        _ => lapin_by_hand::run(meter, url).await,
    }?;
    Err("it ended before the last message")?
}
