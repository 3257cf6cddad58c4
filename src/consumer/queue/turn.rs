//! Keeps an ordered consumer alone on a queue that has no single active consumer.
//!
//! Two consumers would each get some of a key's messages. So a replica stands by until the queue has no
//! consumer, and a lock decides among those that see this at once.

use std::{future::poll_fn, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::time::sleep;

use crate::{
    broker::check_queue_name,
    consumer::Context,
    topology::{Declaration, order_aids::turn_queue},
    transport::{Channel, ChannelEvent, Connection, Terms},
    wire::{Error, ErrorKind, Obstacle, Result, said::Said},
};

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// What is known of the queue's other consumers, which matters once this one keeps order.
pub(super) enum Company {
    Unchecked,
    Checking(BoxFuture<'static, Result<Option<Error>>>),
    /// There were none, or the session is ending because there were.
    Checked,
    /// Dropping the lock lets another replica have the turn.
    KeptOut {
        _lock: Box<dyn Channel>,
    },
}

pub(super) fn is_needed(context: &Context) -> bool {
    context.source().is_ordered()
        && !context.options.terms.is_exclusive
        && context.control.facts().is_known_to_share()
}

/// `None` if it must stand by. `again` if it has started.
pub(super) async fn take(context: &Context, again: bool) -> Result<Option<Company>> {
    if context.source().is_paused() {
        return Ok(None);
    }
    if consumers(context).await? > 0 {
        // The queue would be deleted with its messages between that consumer and this one.
        let is_fatal = !again && context.control.facts().ends_with_its_consumer();
        return if is_fatal { Err(not_alone("its queue is auto-delete")) } else { Ok(None) };
    }
    let connection = &*context.broker.consuming().current()?;
    match lock(context, connection).await {
        Err(refusal)
            if refusal.obstacle() == Some(Obstacle::Lock)
                || refusal.said() == Some(&Said::InExclusiveUse) =>
        {
            Ok(None)
        }
        Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => Ok(Some(Company::Unchecked)),
        lock => Ok(Some(lock?.map_or(Company::Unchecked, |_lock| Company::KeptOut { _lock }))),
    }
}

async fn lock(context: &Context, connection: &dyn Connection) -> Result<Option<Box<dyn Channel>>> {
    let queue = turn_queue(context.source().queue());
    let may_lock = context.options.declare
        && check_queue_name(queue.name()).is_ok()
        && connection.can_refuse(queue.name());
    if !may_lock {
        return Ok(None);
    }
    connection.declare(&Declaration::Queue(queue.clone())).await?;
    // An exclusive queue keeps other connections out, but not this one's other consumers.
    let mut channel = connection.channel(queue.name()).await?;
    channel.set_terms(Terms { is_exclusive: true, ..Terms::default() });
    channel.consume(1);
    match poll_fn(|cx| channel.poll_event(cx)).await {
        // The last holder's close has just deleted it.
        ChannelEvent::Lost(cause) if cause.kind() == ErrorKind::NotFound => {
            Err(Error::connection(cause))
        }
        ChannelEvent::Lost(cause) => Err(cause),
        _ => Ok(Some(channel)),
    }
}

/// Waits for the end of its pause, or until the queue has no consumer. The service is ready meanwhile, or a rolling deploy would never
/// stop the replica that has the turn.
pub(super) async fn stand_by(context: &Context) -> Result<()> {
    context.note_subscribed();
    if context.source().is_paused() {
        context.control.group.wait_for(|group| (!group.is_paused).then_some(())).await;
        return Ok(());
    }
    tracing::info!(
        queue = context.source().queue(),
        "standing by, since another consumer has the queue"
    );
    loop {
        sleep(LOOK_EVERY).await;
        if consumers(context).await? == 0 {
            return Ok(());
        }
        // Otherwise a test that sleeps for a year of paused time would look millions of times.
        if let Some(memory) = context.broker.memory() {
            memory.next_change().await;
        }
    }
}

/// For a consumer that has subscribed with no lock. Gives why it must stop, if it must.
pub(super) async fn check_alone(context: Arc<Context>) -> Result<Option<Error>> {
    if consumers(&context).await? > 1 {
        // A queue takes a moment to notice that the process before this one has gone.
        sleep(LOOK_EVERY).await;
        if consumers(&context).await? > 1 {
            let why = "its `OrderByKeyLayer` is inside a box, or it may not declare a lock";
            let queue = context.source().queue();
            return Ok(Some(not_alone(why).context(format_args!("cannot consume {queue:?}"))));
        }
    }
    Ok(None)
}

fn not_alone(why: &str) -> Error {
    Error::invalid(format_args!(
        "it keeps order, the queue has another consumer, and it cannot stand by, because {why}; use a queue that has a single active consumer"
    ))
}

async fn consumers(context: &Context) -> Result<u32> {
    let connection = context.broker.consuming().current()?;
    Ok(connection.queue_status(context.source().queue()).await?.consumers)
}
