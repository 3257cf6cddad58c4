//! Runs a stack as a consumer does. Without that, a handler's message would not be the current one, and the
//! outbox would spend a statement on finding its virtual host.

use std::future::poll_fn;

use tower_rabbitmq::{BoxError, MessageBuilder, Shutdown, Stack, Verdict};
use tower_rabbitmq_layers::{driver::Driver, settle::Settlement};

pub fn driver() -> Driver {
    Driver::new("test", 100, 1, &Shutdown::new(), None)
}

pub async fn deliver(
    driver: Driver,
    mut stack: impl Stack,
    message: MessageBuilder,
) -> Result<(), BoxError> {
    let message = message.source(driver.source().clone()).build();
    poll_fn(|cx| Driver::poll_ready_for(&mut stack, &message, cx)).await?;
    let outcome = driver.call(&mut stack, &message).await;
    Driver::settle(&message, Settlement::Acked);
    match outcome.verdict() {
        Verdict::Ack => Ok(()),
        _ => Err(format!("a message was not acked: {outcome:?}").into()),
    }
}
