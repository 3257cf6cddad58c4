//! Fills a fresh queue, and runs one job on it in a child process.

use std::{process::Stdio, time::Duration};

use tower_rabbitmq::*;

use crate::job::{DEAD_LETTERS, Figures, Job, Order, QUEUE, Work};

const LONGEST_RUN: Duration = Duration::from_secs(180);

pub async fn measure(job: Job, url: &str) -> Result<Figures, BoxError> {
    let janitor =
        lapin::Connection::connect(url, Default::default()).await?.create_channel().await?;
    for queue in [QUEUE, DEAD_LETTERS] {
        janitor.queue_delete(queue.into(), Default::default()).await?;
    }
    let broker = Broker::connect(url, &Shutdown::new()).await?;
    let source = if job.quorum { Queue::quorum(QUEUE) } else { Queue::classic(QUEUE) };
    broker.declare(Topology::new().queue(source).queue(Queue::classic(DEAD_LETTERS))).await?;
    if !matches!(job.work, Work::Publish | Work::Latency { .. }) {
        let queue = if job.work == Work::Replay { DEAD_LETTERS } else { QUEUE };
        for first in (0..job.messages).step_by(10_000) {
            let orders = (first..job.messages.min(first + 10_000))
                .map(|id| Outgoing::to_queue(queue, Json(Order::new(id, job.body_size))));
            broker.publisher().send_all(orders).await.into_iter().collect::<Result<(), _>>()?;
        }
    }
    broker.close().await?;

    let mut child = tokio::process::Command::new(std::env::current_exe()?);
    child.args(["--job", &serde_json::to_string(&job)?]).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(LONGEST_RUN, child.output())
        .await
        .map_err(|_| format!("no end within {LONGEST_RUN:?}"))??;
    let last_words = || {
        String::from_utf8_lossy(&output.stderr)
            .lines()
            .rfind(|line| !line.starts_with("note:"))
            .map_or(output.status.to_string(), str::to_owned)
    };
    Ok(serde_json::from_slice(
        output.stdout.split(|&byte| byte == b'\n').next().unwrap_or_default(),
    )
    .map_err(|_| last_words())?)
}
