//! lapin as a careful user writes it: the same decoding, envelope and confirms as ours.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use lapin::{
    BasicProperties, Channel, Confirmation, Connection,
    message::Delivery,
    options::{BasicAckOptions, BasicConsumeOptions, BasicPublishOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use tower_rabbitmq::BoxError;

use crate::job::{DEAD_LETTERS, Job, Meter, Order, Peer, QUEUE, Work};

async fn channel(url: &str, confirms: bool) -> Result<Arc<Channel>, BoxError> {
    let channel = Connection::connect(url, Default::default()).await?.create_channel().await?;
    if confirms {
        channel.confirm_select(Default::default()).await?;
    }
    Ok(Arc::new(channel))
}

async fn publish(
    channel: &Channel,
    queue: &str,
    body: &[u8],
    properties: BasicProperties,
) -> Result<(), BoxError> {
    let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
    match channel.basic_publish("".into(), queue.into(), mandatory, body, properties).await?.await?
    {
        Confirmation::Ack(None) => Ok(()),
        refused => Err(format!("{refused:?}"))?,
    }
}

async fn publish_order(channel: &Channel, id: usize, body_size: usize) -> Result<(), BoxError> {
    let (order, id, mut headers) =
        (Order::new(id, body_size), uuid::Uuid::new_v4().to_string(), FieldTable::default());
    for (name, text) in [
        ("x-acemq-id", &*id),
        ("x-acemq-correlation", &id),
        ("x-acemq-type", QUEUE),
        ("x-acemq-origin", "acemq@host"),
    ] {
        headers.insert(name.into(), AMQPValue::LongString(text.into()));
    }
    headers.insert("x-acemq-version".into(), 1.into()).insert("x-acemq-attempt".into(), 1.into());
    headers.insert(
        "x-acemq-first-seen".into(),
        AMQPValue::LongLongInt(order.sent_micros as i64 / 1000),
    );
    let properties = BasicProperties::default()
        .with_content_type("application/json".into())
        .with_delivery_mode(2);
    publish(
        channel,
        QUEUE,
        &serde_json::to_vec(&order)?,
        properties.with_message_id(id.into()).with_headers(headers),
    )
    .await
}

/// The load of the latency runs, the same for every consumer.
pub async fn publish_steadily(job: Job, per_second: usize, url: &str) -> Result<(), BoxError> {
    let channel = channel(url, true).await?;
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    while channel.queue_declare(QUEUE.into(), passive, Default::default()).await?.consumer_count()
        == 0
    {}
    let mut pace = tokio::time::interval(Duration::from_secs(1) / per_second as u32);
    for id in 0..job.messages {
        pace.tick().await;
        let channel = channel.clone();
        tokio::spawn(async move { publish_order(&channel, id, job.body_size).await.unwrap() });
    }
    std::future::pending().await
}

pub async fn run(meter: &'static Meter, url: &str) -> Result<(), BoxError> {
    let (job, publishing) = (meter.job, channel(url, true).await?);
    if job.work == Work::Publish {
        meter.begin();
        let sends =
            stream::iter(0..job.messages).map(|id| publish_order(&publishing, id, job.body_size));
        return sends.buffered(1000).map_ok(|()| meter.tick()).try_collect::<()>().await;
    }

    let consuming = channel(url, false).await?;
    consuming.basic_qos(job.prefetch, Default::default()).await?;
    let options =
        BasicConsumeOptions { no_ack: job.peer == Peer::LapinNoAck, ..Default::default() };
    let mut deliveries =
        consuming.basic_consume(QUEUE.into(), "".into(), options, Default::default()).await?;
    while let Some(delivery) = deliveries.try_next().await? {
        match job.peer {
            Peer::LapinNoAck => meter.handle(serde_json::from_slice(&delivery.data)?),
            Peer::LapinLoop => settle(meter, delivery, &consuming, &publishing).await?,
            Peer::LapinTasks => {
                let (consuming, publishing) = (consuming.clone(), publishing.clone());
                tokio::spawn(async move {
                    settle(meter, delivery, &consuming, &publishing).await.unwrap()
                });
            }
            _ => {
                // One ack for all that has arrived, half a window at most, and no waiting for the write.
                let arrived = std::iter::from_fn(|| deliveries.next().now_or_never().flatten());
                let mut last_tag = 0;
                for delivery in
                    std::iter::once(Ok(delivery)).chain(arrived).take(usize::from(job.prefetch / 2))
                {
                    let delivery = delivery?;
                    meter.handle(serde_json::from_slice(&delivery.data)?);
                    last_tag = delivery.delivery_tag;
                }
                consuming.basic_ack(last_tag, BasicAckOptions { multiple: true }).now_or_never();
            }
        }
    }
    Ok(())
}

async fn settle(
    meter: &Meter,
    delivery: Delivery,
    consuming: &Channel,
    publishing: &Channel,
) -> Result<(), BoxError> {
    let order: Order = serde_json::from_slice(&delivery.data)?;
    let is_first = order.id == 0;
    meter.handle(order);

    let attempt =
        || delivery.properties.headers().as_ref()?.inner().get("x-acemq-attempt")?.as_long_int();
    let forward = match meter.job.work {
        Work::AckBehindStuck if is_first => return Ok(()),
        Work::DeadLetter => Some((
            DEAD_LETTERS,
            "x-acemq-error",
            AMQPValue::LongString("the handler rejected it: no stock".into()),
        )),
        Work::RetryOnce if attempt() == Some(1) => Some((QUEUE, "x-acemq-attempt", 2.into())),
        _ => None,
    };
    if let Some((queue, name, value)) = forward {
        let mut headers = delivery.properties.headers().clone().unwrap_or_default();
        headers.insert(name.into(), value);
        publish(publishing, queue, &delivery.data, delivery.properties.with_headers(headers))
            .await?;
    }
    Ok(consuming.basic_ack(delivery.delivery_tag, Default::default()).await?)
}
