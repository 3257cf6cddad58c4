//! The other Rust clients, each as its own examples consume and ack.

use amqprs::{
    channel::{BasicAckArguments, BasicConsumeArguments, BasicQosArguments},
    connection::{Connection, OpenConnectionArguments},
};
use apalis::prelude::{TaskSink, WorkerBuilder};
use apalis_amqp::{AmqpBackend, Config};
use lapin::types::AMQPValue;
use tower_rabbitmq::BoxError;

use crate::job::{Meter, Order, QUEUE};

pub async fn amqprs(meter: &Meter, url: &str) -> Result<(), BoxError> {
    let connection = Connection::open(&OpenConnectionArguments::try_from(url)?).await?;
    let channel = connection.open_channel(None).await?;
    channel.basic_qos(BasicQosArguments::new(0, meter.job.prefetch, false)).await?;
    let (_, mut deliveries) =
        channel.basic_consume_rx(BasicConsumeArguments::new(QUEUE, "")).await?;
    while let Some(delivery) = deliveries.recv().await {
        meter.handle(serde_json::from_slice(&delivery.content.ok_or("no body")?)?);
        channel
            .basic_ack(BasicAckArguments::new(
                delivery.deliver.ok_or("no tag")?.delivery_tag(),
                false,
            ))
            .await?;
    }
    Ok(())
}

pub async fn apalis(meter: &'static Meter, url: &str) -> Result<(), BoxError> {
    let mut config = Config::default().queue(QUEUE).prefetch_count(meter.job.prefetch);
    if meter.job.quorum {
        config
            .declare_arguments
            .insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
    }
    let mut backend = AmqpBackend::<Order>::new_from_addr(url)?.with_config(config);
    // Version 1.0.0 panics in a worker that has not pushed anything. This one lands behind the rest.
    backend.push(Order::new(meter.job.messages, meter.job.body_size)).await?;
    Ok(WorkerBuilder::new("bench")
        .backend(backend)
        .build(move |order: Order| async move { meter.handle(order) })
        .run()
        .await?)
}
