use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use amqprs::{
    Ack, BasicProperties, Cancel, CloseChannel, FieldTable, FieldValue, Nack, Return,
    callbacks::ChannelCallback,
    channel::{
        BasicAckArguments, BasicConsumeArguments, BasicPublishArguments, BasicQosArguments,
        Channel, ConfirmSelectArguments,
    },
    connection::{Connection, OpenConnectionArguments},
    error::Error,
};
use async_trait::async_trait;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::oneshot;
use tower_rabbitmq::BoxError;

use super::by_hand::{BareClient, Delivery, Envelope};
use crate::job::QUEUE;

pub struct Amqprs {
    _connection: Connection,
    channel: Channel,
    /// Held while a publish is queued, so that the tags follow the order on the wire.
    last_tag: tokio::sync::Mutex<u64>,
    unconfirmed: Unconfirmed,
}

/// amqprs gives confirms to a callback, and leaves it to the user to find their publishes.
#[derive(Clone, Default)]
struct Unconfirmed(Arc<Mutex<BTreeMap<u64, oneshot::Sender<()>>>>);

#[async_trait]
impl ChannelCallback for Unconfirmed {
    async fn publish_ack(&mut self, _: &Channel, ack: Ack) {
        let last = ack.delivery_tag();
        let first = if ack.mutiple() { 0 } else { last };
        for (_, confirm) in self.0.lock().unwrap().extract_if(first..=last, |_, _| true) {
            let _ = confirm.send(());
        }
    }

    // No job expects a refusal, so any of them fails every publish.
    async fn publish_nack(&mut self, _: &Channel, _: Nack) {
        self.0.lock().unwrap().clear();
    }

    async fn publish_return(&mut self, _: &Channel, _: Return, _: BasicProperties, _: Vec<u8>) {
        self.0.lock().unwrap().clear();
    }

    async fn close(&mut self, _: &Channel, _: CloseChannel) -> Result<(), Error> {
        self.0.lock().unwrap().clear();
        Ok(())
    }

    async fn cancel(&mut self, _: &Channel, _: Cancel) -> Result<(), Error> {
        Ok(())
    }

    async fn flow(&mut self, _: &Channel, active: bool) -> Result<bool, Error> {
        Ok(active)
    }
}

fn insert(table: &mut FieldTable, name: &str, value: FieldValue) {
    table.insert(name.try_into().expect("the name is short"), value);
}

impl BareClient for Amqprs {
    type Properties = BasicProperties;

    async fn connect(url: &str) -> Result<Self, BoxError> {
        let connection = Connection::open(&OpenConnectionArguments::try_from(url)?).await?;
        let channel = connection.open_channel(None).await?;
        let unconfirmed = Unconfirmed::default();
        channel.register_callback(unconfirmed.clone()).await?;
        Ok(Self { _connection: connection, channel, last_tag: 0.into(), unconfirmed })
    }

    async fn select_confirms(&self) -> Result<(), BoxError> {
        Ok(self.channel.confirm_select(ConfirmSelectArguments::default()).await?)
    }

    async fn consume(
        &self,
        queue: &str,
        prefetch: u16,
    ) -> Result<impl Stream<Item = Delivery<BasicProperties>>, BoxError> {
        self.channel.basic_qos(BasicQosArguments::new(0, prefetch, false)).await?;
        let arguments = BasicConsumeArguments::new(queue, "");
        let (_, mut deliveries) = self.channel.basic_consume_rx(arguments).await?;
        Ok(stream::poll_fn(move |cx| deliveries.poll_recv(cx)).map(|message| Delivery {
            tag: message.deliver.expect("a delivery has a tag").delivery_tag(),
            properties: message.basic_properties.unwrap_or_default(),
            body: message.content.unwrap_or_default(),
        }))
    }

    async fn ack_up_to(&self, tag: u64) -> Result<(), BoxError> {
        Ok(self.channel.basic_ack(BasicAckArguments::new(tag, true)).await?)
    }

    async fn publish(
        &self,
        queue: &str,
        body: Vec<u8>,
        properties: BasicProperties,
        is_mandatory: bool,
    ) -> Result<(), BoxError> {
        let (confirm, confirmed) = oneshot::channel();
        let mut arguments = BasicPublishArguments::new("", queue);
        arguments.mandatory = is_mandatory;
        let mut last_tag = self.last_tag.lock().await;
        *last_tag += 1;
        self.unconfirmed.0.lock().unwrap().insert(*last_tag, confirm);
        self.channel.basic_publish(properties, body, arguments).await?;
        drop(last_tag);
        Ok(confirmed.await?)
    }

    fn properties(envelope: &Envelope<'_>) -> BasicProperties {
        let mut headers = FieldTable::new();
        for (name, text) in envelope.text_headers() {
            insert(&mut headers, name, text.into());
        }
        insert(&mut headers, "x-acemq-version", FieldValue::I(1));
        insert(&mut headers, "x-acemq-attempt", FieldValue::I(1));
        insert(
            &mut headers,
            "x-acemq-first-seen",
            FieldValue::l(envelope.first_seen_millis as i64),
        );
        let mut properties = BasicProperties::default();
        properties
            .with_content_type("application/json")
            .with_delivery_mode(2)
            .with_message_id(&envelope.id)
            .with_correlation_id(envelope.correlation_id())
            .with_timestamp(envelope.first_seen_millis / 1000)
            .with_message_type(QUEUE)
            .with_headers(headers);
        if let Some(queue) = envelope.reply_to {
            properties.with_reply_to(queue);
        }
        properties
    }

    fn with_error(mut properties: BasicProperties, error: &str) -> BasicProperties {
        let mut headers = properties.headers().cloned().unwrap_or_default();
        insert(&mut headers, "x-acemq-error", error.into());
        properties.with_headers(headers);
        properties
    }

    fn correlation_id(properties: &BasicProperties) -> Option<&str> {
        properties.correlation_id().map(String::as_str)
    }

    fn reply_to(properties: &BasicProperties) -> Option<&str> {
        properties.reply_to().map(String::as_str)
    }
}
