//! Gets a rung that drops no retry: under its usual name, or under its other one where an unsafe
//! queue has taken that.

use super::{
    inspect::{Inspected, inspect},
    queues::as_sent_to,
};
use crate::{
    topology::{
        Declaration, Queue,
        rung::{flaw, has_other_name, under_other_name, usual_name},
    },
    transport::Connection,
    wire::{Error, ErrorKind, Result},
};

const UNREADABLE: &str = "has arguments that cannot be read, so it may drop messages";

/// Gives the rung that now exists.
pub(crate) async fn declare_rung(connection: &dyn Connection, wanted: &Queue) -> Result<Queue> {
    let other = under_other_name(wanted);
    // Where a refusal would end the connection, only the name that is ours alone can be tried.
    if !has_other_name(wanted)
        && connection.can_refuse(&wanted.name)
        && let Ok(rung) = declare_as(connection, wanted).await?
    {
        return Ok(rung);
    }
    declare_as(connection, &other).await?.map_err(|flaw| {
        Error::new(ErrorKind::Conflict, format_args!("the existing queue {:?} {flaw}", other.name))
    })
}

/// The inner error is the flaw of a queue that has this name already.
async fn declare_as(
    connection: &dyn Connection,
    wanted: &Queue,
) -> Result<Result<Queue, &'static str>> {
    let step = Declaration::Queue(as_sent_to(connection.version(), wanted));
    step.check()?;
    match connection.declare(&step).await {
        Ok(()) => Ok(Ok(wanted.clone())),
        Err(refusal) if refusal.is_of_a_dead_node() => Ok(Err("is on a node that is down")),
        Err(refusal) if refusal.difference().is_some() => judge(connection, wanted).await,
        Err(error) => Err(error),
    }
}

async fn judge(connection: &dyn Connection, wanted: &Queue) -> Result<Result<Queue, &'static str>> {
    if !connection.can_refuse(&wanted.name) {
        return Ok(Err(UNREADABLE));
    }
    match inspect(connection, wanted).await {
        Ok(Inspected::Known(existing)) => Ok(flaw(&existing, wanted).map_or(Ok(existing), Err)),
        Ok(Inspected::Unreadable { .. }) => Ok(Err(UNREADABLE)),
        Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => Ok(Err(UNREADABLE)),
        Err(error) => Err(error),
    }
}

/// Gives a rung that exists, and makes none. The other name is taken as a promise where the arguments
/// cannot be read.
pub(crate) async fn find_rung(
    connection: &dyn Connection,
    wanted: &Queue,
    accepts_lossy: bool,
) -> Result<Queue> {
    let usual = Queue { name: usual_name(wanted).to_owned(), ..wanted.clone() };
    let other = under_other_name(wanted);
    let missing = format!("the queue {:?} is missing, as is {:?}", usual.name, other.name);
    let mut refusal = Error::new(ErrorKind::NotFound, missing);
    let remedy = format!(
        "add a replicated rung {:?}, or accept that with `Consumer::accept_lossy_rungs`",
        other.name
    );
    for rung in [usual, other] {
        if !may_exist(connection, &rung.name).await? {
            continue;
        }
        match judge(connection, &rung).await? {
            Ok(existing) => return Ok(existing),
            Err(flaw) if accepts_lossy || (flaw == UNREADABLE && has_other_name(&rung)) => {
                return Ok(rung);
            }
            Err(flaw) => {
                let text = format_args!("the rung {:?} {flaw}; {remedy}", rung.name);
                refusal = Error::new(ErrorKind::Conflict, text);
            }
        }
    }
    Err(refusal)
}

/// Some versions of RabbitMQ let a login look only at what it has a permission for.
pub(crate) async fn may_exist(connection: &dyn Connection, queue: &str) -> Result<bool> {
    // A name too long to send is a queue that cannot exist.
    if Declaration::Queue(Queue::classic(queue)).check().is_err() {
        return Ok(false);
    }
    match connection.find_queue(queue).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(error.is_of_a_dead_node()),
        Err(error) if error.kind() != ErrorKind::AccessRefused => Err(error),
        _ => Ok(true),
    }
}
