use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use metrics_exporter_prometheus::PrometheusBuilder;
use tower::{Layer, ServiceBuilder};
use tower_rabbitmq::{delay::Relay, reply::Requester, *};

use crate::{
    job::{HANDLERS_WAIT, Job, OUTSTANDING, Order, QUEUE, WAITING_AT_ONCE, Work},
    meter::{Figures, Meter, report},
};

const ONE_SECOND: Duration = Duration::from_secs(1);
const A_MONTH: Duration = Duration::from_secs(30 * 24 * 3600);
const LONGEST_RUNG: &str = "tower-rabbitmq.delay.wait.168h";

pub async fn run(meter: &'static Meter, url: &str) -> Result<(), BoxError> {
    record_metrics()?;
    let job = meter.job;
    let broker = Broker::connect(url, &Shutdown::new()).await?;
    let concurrency = job.prefetch.into();
    let place_order = handler(move |Json(order)| async move { meter.handle(order) });
    match job.work {
        // A queue has one worker in a process.
        Work::Consume if job.consumers > 1 => {
            consume(&broker, job, stack(concurrency, place_order)).await
        }
        Work::Consume | Work::Latency { .. } => {
            work(&broker, Worker::new(QUEUE, place_order)).await
        }
        Work::ConsumeAndWait => {
            let wait = handler(move |Json(order)| async move {
                tokio::time::sleep(HANDLERS_WAIT).await;
                meter.handle(order);
            });
            work(&broker, Worker::new(QUEUE, wait).concurrency(WAITING_AT_ONCE.into())).await
        }
        Work::ConsumeInOrder { keys } => {
            let order = OrderByKeyLayer::new(move |message| {
                Json::<Order>::from_message(message, &()).map_or(0, |order| order.id % keys)
            });
            consume(&broker, job, order.layer(stack(concurrency, place_order))).await
        }
        Work::DeadLetter => {
            let reject = handler(move |Json(order)| async move {
                meter.handle(order);
                Outcome::reject("no stock")
            });
            work(&broker, Worker::new(QUEUE, reject)).await
        }
        Work::Publish => publish(&broker, meter).await,
        Work::RequestReply => {
            let echo = handler(|order: Json<Order>| async move { order });
            let responder = work(&broker, Worker::new(QUEUE, echo).replies());
            tokio::try_join!(responder, request(&broker, meter))?;
            Ok(())
        }
        Work::Delay { pending } => {
            start_relay(&broker, job, pending).await?;
            let consuming = consume(&broker, job, stack(concurrency, place_order));
            meter.begin();
            tokio::try_join!(consuming, send_delayed(&broker, job, job.messages, ONE_SECOND / 2))?;
            Ok(())
        }
        Work::Drain => drain(&broker, job).await,
    }
}

fn record_metrics() -> Result<(), BoxError> {
    let prometheus = PrometheusBuilder::new()
        .set_buckets(&[0.005, 0.025, 0.1, 0.5, 1.0, 2.5, 10.0, 60.0])?
        .install_recorder()?;
    // The exporter calibrates its clock at its first use, for up to 200 ms, which is no cost of a message.
    metrics::histogram!("warm.up").record(0);
    prometheus.run_upkeep();
    // Often, so that a short run pays its share of this.
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(ONE_SECOND / 20).await;
            prometheus.run_upkeep();
        }
    });
    Ok(())
}

async fn work(broker: &Broker, worker: Worker<impl Stack + Clone>) -> Result<(), BoxError> {
    worker.run(broker).await?;
    Ok(())
}

/// The layers of a `Worker`.
fn stack(concurrency: usize, inner: impl Stack + Clone) -> impl Stack + Clone {
    ServiceBuilder::new()
        .layer(DeadLetterLayer::new())
        .layer(ParkLayer::new())
        .layer(RetryRungLayer::new(RetryPolicy::fixed(2, Duration::ZERO)))
        .concurrency_limit(concurrency)
        .timeout(Duration::from_secs(600))
        .layer(DrainGuardLayer::new())
        .service(inner)
}

fn consumer(broker: &Broker, job: Job) -> Consumer {
    Consumer::new(broker, QUEUE).prefetch(job.prefetch)
}

async fn consume(broker: &Broker, job: Job, stack: impl Stack + Clone) -> Result<(), BoxError> {
    let add = |all: Supervisor, _| all.consumer(consumer(broker, job), stack.clone());
    (0..job.consumers).fold(Supervisor::new(broker), add).run().await?;
    Ok(())
}

fn order(id: usize, job: Job) -> Outgoing {
    Outgoing::to_queue(QUEUE, Json(Order::new(id, job.body_size)))
}

async fn publish(broker: &Broker, meter: &Meter) -> Result<(), BoxError> {
    let publisher = broker.publisher();
    meter.begin();
    let sends = stream::iter(0..meter.job.messages).map(|id| publisher.send(order(id, meter.job)));
    Ok(sends.buffered(OUTSTANDING).map_ok(|()| meter.tick()).try_collect().await?)
}

async fn request(broker: &Broker, meter: &Meter) -> Result<(), BoxError> {
    let job = meter.job;
    let requester = Requester::start(broker).await?;
    meter.begin();
    let calls = stream::iter(0..job.messages).map(|id| requester.ask(order(id, job)));
    let replies = calls.buffer_unordered(job.prefetch.into());
    Ok(replies.map_ok(|Json(order)| meter.handle(order)).try_collect().await?)
}

/// Returns once `pending` messages, and no others, wait on the longest rung.
async fn start_relay(broker: &Broker, job: Job, pending: usize) -> Result<(), BoxError> {
    broker.declare(Topology::new().delay_queues()).await?;
    broker.purge_queue(LONGEST_RUNG).await?;
    let relay = Relay::new(broker);
    tokio::spawn(relay.consumer().run(relay));
    send_delayed(broker, job, pending, A_MONTH).await?;
    while broker
        .queue_status(LONGEST_RUNG)
        .await?
        .is_some_and(|it| (it.messages as usize) < pending)
    {
        tokio::time::sleep(ONE_SECOND / 20).await;
    }
    Ok(())
}

async fn send_delayed(
    broker: &Broker,
    job: Job,
    count: usize,
    delay: Duration,
) -> Result<(), BoxError> {
    let results =
        broker.publisher().send_all((0..count).map(|id| order(id, job).delay(delay))).await;
    Ok(results.into_iter().collect::<Result<(), _>>()?)
}

/// Each consumer has a full window and one handler, which has a second left at the trigger.
async fn drain(broker: &Broker, job: Job) -> Result<(), BoxError> {
    let slow = handler(|shutdown: Shutdown| async move {
        shutdown.draining().await;
        tokio::time::sleep(ONE_SECOND).await;
    });
    let add = |all: Supervisor, _| all.consumer(consumer(broker, job), stack(1, slow.clone()));
    let supervisor = (0..job.consumers).fold(Supervisor::new(broker), add);
    let all = supervisor.handle();
    // An empty queue would not do: the broker counts deliveries as gone seconds before they arrive.
    let held = || -> usize {
        all.consumers().iter().map(|it| it.status()).map(|it| it.waiting + it.running).sum()
    };
    let trigger = async {
        while held() < job.messages {
            tokio::time::sleep(ONE_SECOND / 20).await;
        }
        broker.shutdown().trigger();
        Ok(Instant::now())
    };
    let (drained, triggered) = tokio::try_join!(supervisor.run(), trigger)?;
    if drained.in_doubt() || drained.requeued() != job.messages - job.consumers {
        return Err(format!("the drain did not hand back full windows: {drained}").into());
    }
    report(Figures { drain_seconds: triggered.elapsed().as_secs_f64(), ..Figures::default() });
    Ok(())
}
