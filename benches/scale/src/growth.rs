//! The whole life of a service with many queues: it declares, subscribes, works and drains.

use std::sync::Arc;

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use tokio::sync::Semaphore;
use tower_rabbitmq::{BoxError, Outgoing, Queue, prelude::*};

const MESSAGES_FOR_EACH: usize = 10;

pub async fn cpu_millis_for_each(count: usize, url: &str) -> Result<f64, BoxError> {
    let before = cpu_millis()?;
    let broker = Broker::connect(url, &Shutdown::new()).await?;
    let queues: Vec<_> = (0..count).map(|number| format!("tenant-{number}")).collect();
    let handled = Arc::new(Semaphore::new(0));
    let mut supervisor = Supervisor::new(&broker);
    for queue in &queues {
        broker.declare(Topology::new().queue(Queue::classic(queue))).await?;
        let handled = handled.clone();
        let counting = handler(move || async move { handled.add_permits(1) });
        supervisor = supervisor.consumer(Consumer::new(&broker, queue), counting);
    }
    let running = tokio::spawn(supervisor.run());
    broker.subscribed().await?;

    let messages = queues.iter().cycle().take(count * MESSAGES_FOR_EACH);
    let sent = broker.publisher().send_all(messages.map(|it| Outgoing::to_queue(it, "body"))).await;
    sent.into_iter().collect::<Result<(), _>>()?;
    drop(handled.acquire_many(u32::try_from(count * MESSAGES_FOR_EACH)?).await?);
    broker.shutdown().trigger();
    running.await??;
    Ok((cpu_millis()? - before) / count as f64)
}

fn cpu_millis() -> Result<f64, BoxError> {
    let usage = getrusage(UsageWho::RUSAGE_SELF)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1000.0)
}
