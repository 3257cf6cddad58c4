use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use metrics_exporter_prometheus::PrometheusBuilder;
use tower::ServiceBuilder;
use tower_rabbitmq::{replay::Failures, *};

use crate::job::{Figures, Meter, Order, QUEUE, Work, finish};

const ONE_SECOND: Duration = Duration::from_secs(1);

/// The README's stack.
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

async fn place_order(
    State(meter): State<&'static Meter>,
    envelope: Envelope,
    Json(order): Json<Order>,
) -> Outcome {
    let is_first = order.id == 0;
    meter.handle(order);
    match meter.job.work {
        Work::AckBehindStuck if is_first => std::future::pending().await,
        Work::DeadLetter => Outcome::reject("no stock"),
        Work::RetryOnce if envelope.attempt() == 1 => Outcome::retry("no stock"),
        _ => Outcome::ack(),
    }
}

pub async fn run(meter: &'static Meter, url: &str) -> Result<(), BoxError> {
    let prometheus = PrometheusBuilder::new()
        .set_buckets(&[0.005, 0.025, 0.1, 0.5, 1.0, 2.5, 10.0, 60.0])?
        .install_recorder()?;
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(ONE_SECOND).await;
            prometheus.run_upkeep();
        }
    });
    let (job, broker) = (meter.job, Broker::connect(url, &Shutdown::new()).await?);
    match job.work {
        Work::Publish => {
            let publisher = broker.publisher();
            meter.begin();
            let send =
                |id| publisher.send(Outgoing::to_queue(QUEUE, Json(Order::new(id, job.body_size))));
            stream::iter(0..job.messages)
                .map(send)
                .buffered(1000)
                .map_ok(|()| meter.tick())
                .try_collect::<()>()
                .await?;
        }
        Work::Drain { consumers } => drain(&broker, consumers, job.prefetch).await?,
        Work::Replay => {
            meter.begin();
            (0..Failures::of(&broker, QUEUE).replay().await?.matched).for_each(|_| meter.tick());
        }
        _ => {
            let stack = stack(job.prefetch.into(), handler(place_order).with_state(meter));
            Supervisor::new(&broker)
                .consumer(Consumer::new(&broker, QUEUE).prefetch(job.prefetch), stack)
                .run()
                .await?;
        }
    }
    Ok(())
}

/// Each consumer has a full window and one handler, which has a second left at the trigger.
async fn drain(broker: &Broker, consumers: usize, prefetch: u16) -> Result<(), BoxError> {
    let slow = handler(|shutdown: Shutdown| async move {
        shutdown.draining().await;
        tokio::time::sleep(ONE_SECOND).await;
    });
    let add = |all: Supervisor, _| {
        all.consumer(Consumer::new(broker, QUEUE).prefetch(prefetch), stack(1, slow.clone()))
    };
    let trigger = async {
        while broker.queue_status(QUEUE).await?.is_some_and(|status| status.messages > 0) {
            tokio::time::sleep(ONE_SECOND / 20).await;
        }
        // The last deliveries are still on their way.
        tokio::time::sleep(
            ONE_SECOND / 5 + Duration::from_micros(10) * consumers as u32 * u32::from(prefetch),
        )
        .await;
        broker.shutdown().trigger();
        Ok(Instant::now())
    };
    let (_, triggered) =
        tokio::try_join!((0..consumers).fold(Supervisor::new(broker), add).run(), trigger)?;
    finish(Figures { drain_ratio: triggered.elapsed().as_secs_f64(), ..Figures::default() })
}
