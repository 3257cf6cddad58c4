//! Finds at start-up what would otherwise show only when the first message fails.

use tokio::time::timeout_at;

use super::Options;
use crate::{
    broker::{Broker, check_queue_name},
    link::rungs::{find_rung, may_exist},
    transport::Connection,
    wire::{Error, ErrorKind, Result},
};

pub(super) async fn check(broker: &Broker, queue: &str, options: &Options) -> Result<()> {
    check_queue_name(queue)?;
    let mut faults = unfit_side_queues(broker, queue, options).await?;
    let outbound = broker.outbound();
    let connection = outbound.link.connected().await?;
    match timeout_at(outbound.deadline(), connection.try_publishing("")).await {
        Ok(Ok(())) => {}
        Ok(Err(refusal)) if refusal.kind() == ErrorKind::AccessRefused => {
            faults.push(cannot_copy(refusal))
        }
        Ok(Err(error)) => return Err(error),
        Err(_) => {
            return Err(Error::connection("the broker did not answer a trial publish in time"));
        }
    }
    all_of(&faults)
}

/// As [`check`], but a trial publish that gets no answer passes.
pub(super) async fn check_at_start(broker: &Broker, queue: &str, options: &Options) -> Result<()> {
    if !options.check_at_start {
        return Ok(());
    }
    let mut faults = unfit_side_queues(broker, queue, options).await?;
    faults.extend(refused_publishing(broker).await);
    all_of(&faults)
}

pub(super) async fn refused_publishing(broker: &Broker) -> Option<Error> {
    broker.outbound().try_publishing("").await?.err().map(cannot_copy)
}

fn cannot_copy(refusal: Error) -> Error {
    refusal.context(
        "no message can be retried or dead-lettered until the login has write permission on \
         \"amq.default\"",
    )
}

fn all_of(faults: &[Error]) -> Result<()> {
    let Some(kind) = faults.first().map(Error::kind) else { return Ok(()) };
    let texts: Vec<_> = faults.iter().map(Error::to_string).collect();
    Err(Error::new(kind, texts.join("; ")))
}

async fn unfit_side_queues(broker: &Broker, queue: &str, options: &Options) -> Result<Vec<Error>> {
    if options.declare {
        return Ok(Vec::new());
    }
    let side = options.side_queues(broker, queue);
    let connection = &*broker.consuming().connected().await?;
    let missing = |what: String| {
        Error::new(
            ErrorKind::NotFound,
            format_args!("{what}, so declare it or let the consumer do so"),
        )
    };
    let mut faults = Vec::new();
    for name in side.set_aside_queues() {
        if !may_exist(connection, &name).await? {
            faults.push(missing(format!("the queue {name:?} is missing")));
        }
    }
    let rungs =
        options.rungs.as_ref().map(|policy| side.rungs_of(policy)).transpose()?.unwrap_or_default();
    for &delay in &rungs {
        match find_rung(connection, &side.safe_rung(delay), options.accepts_lossy_rungs).await {
            Err(fault) if fault.kind() == ErrorKind::NotFound => {
                faults.push(missing(fault.to_string()))
            }
            Err(fault) if fault.kind() == ErrorKind::Conflict => faults.push(fault),
            found => drop(found?),
        }
    }
    let exchange = side.retry_exchange();
    if !rungs.is_empty() && !may_have_exchange(connection, exchange).await? {
        faults.push(missing(format!("the exchange {exchange:?} is missing")));
    }
    Ok(faults)
}

/// Some versions of RabbitMQ let a login look only at what it has a permission for.
pub(super) async fn may_have_exchange(connection: &dyn Connection, exchange: &str) -> Result<bool> {
    if exchange.is_empty() {
        return Ok(true);
    }
    match connection.find_exchange(exchange).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) if error.kind() != ErrorKind::AccessRefused => Err(error),
        _ => Ok(true),
    }
}
