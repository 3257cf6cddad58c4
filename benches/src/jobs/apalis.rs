//! apalis-amqp, as its own examples consume. It publishes without confirms, so it has no other job.

use apalis::prelude::{TaskSink, WorkerBuilder};
use apalis_amqp::{AmqpBackend, Config};
use lapin::types::AMQPValue;
use tower_rabbitmq::BoxError;

use crate::{
    job::{Against, Order, QUEUE},
    meter::Meter,
};

pub async fn consume(meter: &'static Meter, url: &str) -> Result<(), BoxError> {
    let mut config = Config::default().queue(QUEUE).prefetch_count(meter.job.prefetch);
    if meter.job.broker != Against::Classic {
        let quorum = AMQPValue::LongString("quorum".into());
        config.declare_arguments.insert("x-queue-type".into(), quorum);
    }
    let mut backend = AmqpBackend::<Order>::new_from_addr(url)?.with_config(config);
    // Version 1.0.0 panics in a worker that has not pushed anything. This one lands behind the rest.
    backend.push(Order::new(meter.job.messages, meter.job.body_size)).await?;
    let worker = WorkerBuilder::new("bench").backend(backend);
    Ok(worker.build(move |order: Order| async move { meter.handle(order) }).run().await?)
}
