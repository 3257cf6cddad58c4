use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, Consumer,
    options::{BasicAckOptions, BasicPublishOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use tower_rabbitmq::BoxError;

use super::by_hand::{BareClient, Delivery, Envelope, publish_order};
use crate::{
    job::{Job, QUEUE},
    meter::Meter,
};

pub struct Lapin(Channel);

impl Lapin {
    async fn subscribe(&self, queue: &str, prefetch: u16) -> Result<Consumer, BoxError> {
        self.0.basic_qos(prefetch, Default::default()).await?;
        let no_arguments = FieldTable::default();
        Ok(self.0.basic_consume(queue.into(), "".into(), Default::default(), no_arguments).await?)
    }
}

impl BareClient for Lapin {
    type Properties = BasicProperties;

    async fn connect(url: &str) -> Result<Self, BoxError> {
        Ok(Self(Connection::connect(url, Default::default()).await?.create_channel().await?))
    }

    async fn select_confirms(&self) -> Result<(), BoxError> {
        Ok(self.0.confirm_select(Default::default()).await?)
    }

    async fn consume(
        &self,
        queue: &str,
        prefetch: u16,
    ) -> Result<impl Stream<Item = Delivery<BasicProperties>>, BoxError> {
        Ok(self.subscribe(queue, prefetch).await?.map(|delivery| {
            let delivery = delivery.expect("the connection is lost");
            Delivery {
                tag: delivery.delivery_tag,
                properties: delivery.properties,
                body: delivery.data,
            }
        }))
    }

    /// The first poll queues the frame, and nothing needs to wait for the write.
    async fn ack_up_to(&self, tag: u64) -> Result<(), BoxError> {
        let sent = self.0.basic_ack(tag, BasicAckOptions { multiple: true }).now_or_never();
        Ok(sent.unwrap_or(Ok(()))?)
    }

    async fn publish(
        &self,
        queue: &str,
        body: Vec<u8>,
        properties: BasicProperties,
        is_mandatory: bool,
    ) -> Result<(), BoxError> {
        let options = BasicPublishOptions { mandatory: is_mandatory, ..Default::default() };
        let confirm = self.0.basic_publish("".into(), queue.into(), options, &body, properties);
        match confirm.await?.await? {
            Confirmation::Ack(None) => Ok(()),
            refused => Err(format!("{refused:?}").into()),
        }
    }

    fn properties(envelope: &Envelope<'_>) -> BasicProperties {
        let mut headers = FieldTable::default();
        for (name, text) in envelope.text_headers() {
            headers.insert(name.into(), AMQPValue::LongString(text.into()));
        }
        headers.insert("x-acemq-version".into(), 1.into());
        headers.insert("x-acemq-attempt".into(), 1.into());
        headers.insert("x-acemq-first-seen".into(), (envelope.first_seen_millis as i64).into());
        let properties = BasicProperties::default()
            .with_content_type("application/json".into())
            .with_delivery_mode(2)
            .with_message_id(envelope.id.as_str().into())
            .with_correlation_id(envelope.correlation_id().into())
            .with_timestamp(envelope.first_seen_millis / 1000)
            .with_type(QUEUE.into())
            .with_headers(headers);
        match envelope.reply_to {
            Some(queue) => properties.with_reply_to(queue.into()),
            None => properties,
        }
    }

    fn with_error(properties: BasicProperties, error: &str) -> BasicProperties {
        let mut headers = properties.headers().clone().unwrap_or_default();
        headers.insert("x-acemq-error".into(), AMQPValue::LongString(error.into()));
        properties.with_headers(headers)
    }

    fn correlation_id(properties: &BasicProperties) -> Option<&str> {
        properties.correlation_id().as_ref().map(|id| id.as_str())
    }

    fn reply_to(properties: &BasicProperties) -> Option<&str> {
        properties.reply_to().as_ref().map(|queue| queue.as_str())
    }
}

pub async fn consume_plainly(meter: &Meter, url: &str) -> Result<(), BoxError> {
    let client = Lapin::connect(url).await?;
    let mut deliveries = client.subscribe(QUEUE, meter.job.prefetch).await?;
    while let Some(delivery) = deliveries.try_next().await? {
        meter.handle(serde_json::from_slice(&delivery.data)?);
        delivery.ack(Default::default()).await?;
    }
    Err("the deliveries ended".into())
}

/// The load of the latency runs, the same for every consumer.
pub async fn publish_steadily(job: Job, per_second: usize, url: &str) -> Result<(), BoxError> {
    let client = Arc::new(Lapin::connect(url).await?);
    client.select_confirms().await?;
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let status = || client.0.queue_declare(QUEUE.into(), passive, Default::default());
    while status().await?.consumer_count() == 0 {}

    let mut pace = tokio::time::interval(Duration::from_secs(1) / per_second as u32);
    let mut sends = tokio::task::JoinSet::new();
    for id in 0..job.messages {
        pace.tick().await;
        let client = client.clone();
        sends.spawn(
            async move { publish_order(&*client, id, job.body_size, Envelope::new()).await },
        );
    }
    sends.join_all().await.into_iter().collect()
}
