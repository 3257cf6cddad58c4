//! Finds at start-up what would otherwise show only when the first message fails.

use std::{convert::Infallible, future::pending, time::Duration};

use tokio::time::{sleep, timeout_at};

use super::{Context, Options};
use crate::{
    broker::{Broker, check_queue_name},
    wire::{Error, ErrorKind, Result},
};

const FIRST_RECHECK: Duration = Duration::from_secs(1);
/// The broker logs each refusal, so a fault that stays is asked about seldom.
const LONGEST_RECHECK: Duration = Duration::from_secs(5 * 60);

pub(super) async fn check(broker: &Broker, queue: &str, options: &Options) -> Result<()> {
    check_queue_name(queue)?;
    let mut faults = Vec::new();
    if !options.declare {
        faults.extend(missing_side_queues(broker, queue, options).await?);
    }
    faults.extend(refused_publishing(broker).await?);
    let Some(kind) = faults.first().map(Error::kind) else { return Ok(()) };
    let texts: Vec<_> = faults.iter().map(Error::to_string).collect();
    Err(Error::new(kind, texts.join("; ")))
}

async fn missing_side_queues(
    broker: &Broker,
    queue: &str,
    options: &Options,
) -> Result<Vec<Error>> {
    let side = options.side_queues(broker, queue);
    let connection = broker.consuming().connected().await?;
    let mut missing = Vec::new();
    let rungs =
        options.rungs.as_ref().map(|policy| side.rungs_of(policy)).transpose()?.unwrap_or_default();
    let rung_names = rungs.iter().map(|&delay| side.rung(delay));
    for name in side.set_aside_queues().into_iter().chain(rung_names) {
        // A name too long to send is a queue that cannot exist.
        if check_queue_name(&name).is_err() || is_missing(connection.queue_status(&name).await)? {
            missing.push(format!("the queue {name:?}"));
        }
    }
    let exchange = side.retry_exchange();
    if !rungs.is_empty()
        && !exchange.is_empty()
        && is_missing(connection.find_exchange(exchange).await)?
    {
        missing.push(format!("the exchange {exchange:?}"));
    }
    let fault = |what| {
        let text = format!("{what} is missing, so declare it or let the consumer do so");
        Error::new(ErrorKind::NotFound, text)
    };
    Ok(missing.into_iter().map(fault).collect())
}

/// Some versions of RabbitMQ let a login look only at what it has a permission for.
fn is_missing<T>(looked_up: Result<T>) -> Result<bool> {
    match looked_up {
        Ok(_) => Ok(false),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
        Err(error) if error.kind() == ErrorKind::AccessRefused => Ok(false),
        Err(error) => Err(error),
    }
}

async fn refused_publishing(broker: &Broker) -> Result<Option<Error>> {
    let outbound = broker.outbound();
    let connection = outbound.link.connected().await?;
    match timeout_at(outbound.deadline(), connection.try_publishing()).await {
        Ok(Ok(())) => Ok(None),
        Ok(Err(refusal)) if refusal.kind() == ErrorKind::AccessRefused => Ok(Some(refusal.context(
            "no message can be retried or dead-lettered until the login has write permission on \
             \"amq.default\"",
        ))),
        Ok(Err(error)) => Err(error),
        Err(_) => Err(Error::connection("the broker did not answer a trial publish in time")),
    }
}

impl Context {
    pub(super) async fn check_until_mended(&self) -> Infallible {
        let queue = self.source().queue();
        let mut degradation = None;
        let mut pause = FIRST_RECHECK;
        while self.options.check_at_start
            && let Err(fault) = check(&self.broker, queue, &self.options).await
        {
            // Anything else is trouble with the connection, which health shows already.
            if matches!(fault.kind(), ErrorKind::NotFound | ErrorKind::AccessRefused) {
                if degradation.is_none() {
                    tracing::error!(queue, %fault, "a message that fails will be held");
                }
                degradation = Some(self.source().degrade(fault.to_string()));
            }
            sleep(pause).await;
            pause = LONGEST_RECHECK.min(pause * 2);
        }
        drop(degradation);
        pending().await
    }
}
