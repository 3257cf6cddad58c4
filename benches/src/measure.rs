//! Readies a broker for one job, and runs the job in a child process.

use std::{process::Stdio, sync::OnceLock, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};
use tower_rabbitmq::*;

use crate::{
    job::{Against, DEAD_LETTERS, Job, Order, QUEUE},
    meter::Figures,
    slow_link,
    stand_in::StandIn,
};

const LONGEST_RUN: Duration = Duration::from_secs(180);

/// `wrapper` is a command, such as a profiler, that the job runs under.
pub async fn measure(job: Job, wrapper: &[String]) -> Result<Figures, BoxError> {
    let mut stand_in = None;
    let url = match job.broker {
        Against::StandIn => format!("amqp://{}", stand_in.insert(StandIn::start(job)?).address),
        Against::Quorum | Against::Classic => fresh_queues(job).await?,
        Against::FarQuorum => through_slow_link(&fresh_queues(job).await?)?,
    };
    let mut child = spawn(job, &url, wrapper)?;
    let figures = tokio::time::timeout(LONGEST_RUN, figures_of(&mut child)).await;
    if let Some(stand_in) = stand_in {
        stand_in.verdict().await?;
    }
    let figures = figures.map_err(|_| format!("no end within {LONGEST_RUN:?}"))??;
    // This closes its input, at which it ends.
    child.wait().await?;
    Ok(figures)
}

fn spawn(job: Job, url: &str, wrapper: &[String]) -> Result<Child, BoxError> {
    let this = std::env::current_exe()?.display().to_string();
    let words = [wrapper, &[this, "--job".into(), serde_json::to_string(&job)?]].concat();
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("TEST_AMQP_URL", url).kill_on_drop(true);
    Ok(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?)
}

async fn figures_of(child: &mut Child) -> Result<Figures, BoxError> {
    let mut lines = BufReader::new(child.stdout.take().ok_or("no output")?).lines();
    let line = lines.next_line().await?.ok_or("the job ended before its last message")?;
    Ok(serde_json::from_str(&line)?)
}

pub fn broker_url() -> Result<String, BoxError> {
    Ok(std::env::var("TEST_AMQP_URL").map_err(|_| "start this with benches/run")?)
}

/// Returns the broker's URL.
async fn fresh_queues(job: Job) -> Result<String, BoxError> {
    let url = broker_url()?;
    let broker = Broker::connect(&url, &Shutdown::new()).await?;
    for queue in [QUEUE, DEAD_LETTERS] {
        broker.delete_queue(queue).await?;
    }
    let source =
        if job.broker == Against::Classic { Queue::classic(QUEUE) } else { Queue::quorum(QUEUE) };
    broker
        .declare(Topology::new().queue(source.as_written()).queue(Queue::classic(DEAD_LETTERS)))
        .await?;
    if job.work.needs_a_full_queue() {
        let order = |id| Outgoing::to_queue(QUEUE, Json(Order::new(id, job.body_size)));
        let results = broker.publisher().send_all((0..job.messages).map(order)).await;
        results.into_iter().collect::<Result<(), _>>()?;
    }
    broker.close().await?;
    Ok(url)
}

fn through_slow_link(url: &str) -> Result<String, BoxError> {
    static LINK: OnceLock<std::net::SocketAddr> = OnceLock::new();
    let (login, address) = url.rsplit_once('@').ok_or("the broker's URL has no login")?;
    if LINK.get().is_none() {
        let _ = LINK.set(slow_link::to(address.to_owned(), Duration::from_millis(1))?);
    }
    Ok(format!("{login}@{}", LINK.get().ok_or("no link")?))
}
