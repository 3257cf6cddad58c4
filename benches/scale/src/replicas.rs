//! How fast replicas work off a partitioned backlog, with a handler that waits.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Semaphore, watch},
    task::JoinSet,
    time::sleep,
};
use tower_rabbitmq::{BoxError, prelude::*};

const KEYS: u32 = 1000;
const MESSAGES: u32 = 4000;
const WORK: Duration = Duration::from_millis(20);

/// From when all are in their queues until the last has run, so the slowest replica sets the figure.
pub async fn messages_a_second(
    replicas: usize,
    partitions: usize,
    url: &str,
) -> Result<f64, BoxError> {
    let queue = &*format!("scale.ordered-{partitions}");
    let (shutdown, finished, mut running) =
        (Shutdown::new(), Arc::new(Semaphore::new(0)), JoinSet::new());
    let (start, started) = watch::channel(false);
    for _ in 0..replicas {
        let mut started = started.clone();
        let (broker, finished) = (Broker::connect(url, &shutdown).await?, finished.clone());
        let wait = handler(move || async move {
            let _ = started.wait_for(|&it| it).await;
            sleep(WORK).await;
            finished.add_permits(1);
        });
        running.spawn(Worker::new(queue, wait).partitions(partitions).run(&broker));
        broker.subscribed().await?;
    }

    let sender = Broker::connect(url, &Shutdown::new()).await?;
    let message = |number| Outgoing::to_exchange(queue, "work", "body").ordered_by(number % KEYS);
    sender
        .publisher()
        .send_all((0..MESSAGES).map(message))
        .await
        .into_iter()
        .collect::<Result<(), _>>()?;
    let began = Instant::now();
    start.send_replace(true);
    drop(finished.acquire_many(MESSAGES).await?);
    let took = began.elapsed();

    shutdown.trigger();
    running.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    sender.close().await?;
    Ok(f64::from(MESSAGES) / took.as_secs_f64())
}
