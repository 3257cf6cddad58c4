//! Keeps an ordered consumer alone on a queue that has no single active consumer, or may have none.
//!
//! Two consumers would each get some of a key's messages. So a replica stands by until the queue has no
//! consumer, and a lock decides among those that see this at once.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::sleep;

use crate::{
    broker::check_queue_name,
    consumer::{Context, subscription::Event},
    topology::{Declaration, order_aids::turn_queue},
    transport::{Channel, ChannelEvent, Connection, Terms},
    wire::{Error, ErrorKind, Obstacle, Result, said::Said},
};

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// What is known of the queue's other consumers, which matters once this one keeps order.
pub(super) enum Company {
    Unchecked,
    Checking {
        consumers: BoxFuture<'static, Result<u32>>,
        is_last_look: bool,
    },
    /// There were none, or the session is ending because there were.
    Checked,
    /// Dropping the lock lets another replica have the turn.
    KeptOut {
        _lock: Box<dyn Channel>,
    },
}

impl Company {
    pub(super) fn is_in_doubt(&self, context: &Context) -> bool {
        matches!(self, Self::Unchecked | Self::Checking { .. }) && is_needed(context)
    }

    /// For a consumer that has subscribed with no lock. Gives the event that ends its session, if it is not alone.
    pub(super) fn poll_check(
        &mut self,
        context: &Arc<Context>,
        has_received: bool,
        cx: &mut task::Context<'_>,
    ) -> Poll<Event> {
        while self.is_in_doubt(context) {
            let Self::Checking { consumers, is_last_look } = self else {
                *self = Self::look(context.clone(), false);
                continue;
            };
            let (count, was_last_look) = (task::ready!(consumers.poll_unpin(cx)), *is_last_look);
            *self = Self::Checked;
            match count {
                Err(cause) => return Poll::Ready(Event::Lost(cause)),
                Ok(0 | 1) if !was_last_look => {}
                // What the other held has gone back, and may belong before what this one holds.
                Ok(0 | 1) => return Poll::Ready(start_over()),
                // It can still stand by. Where there is a single active consumer, all the others do this.
                Ok(_) if !has_received => return Poll::Ready(start_over()),
                Ok(_) if !was_last_look => *self = Self::look(context.clone(), true),
                Ok(_) => {
                    let why = "its `OrderByKeyLayer` is inside a box, or it may not declare a lock";
                    let queue = context.source().queue();
                    let refusal = not_alone(why).context(format_args!("cannot consume {queue:?}"));
                    return Poll::Ready(Event::Failed(refusal));
                }
            }
        }
        Poll::Pending
    }

    fn look(context: Arc<Context>, is_last_look: bool) -> Self {
        let consumers = async move {
            // The others need a moment to leave, and a queue to notice that the process before this one has gone.
            if is_last_look {
                sleep(LOOK_EVERY).await;
            }
            consumers(&context).await
        };
        Self::Checking { consumers: consumers.boxed(), is_last_look }
    }
}

/// A partition is made with a single active consumer, and its replicas must all subscribe.
pub(super) fn is_needed(context: &Context) -> bool {
    context.source().is_ordered()
        && !context.options.terms.is_exclusive
        && context.options.partition.is_none()
        && context.control.facts().may_share()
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

fn start_over() -> Event {
    Event::Lost(Error::connection("starting over, since it keeps order and had company"))
}

fn not_alone(why: &str) -> Error {
    Error::invalid(format_args!(
        "it keeps order, the queue has another consumer, and it cannot stand by, because {why}; use a queue that has a single active consumer, and let the layer stand outside any box or grant the configure permission"
    ))
}

async fn consumers(context: &Context) -> Result<u32> {
    let connection = context.broker.consuming().current()?;
    Ok(connection.queue_status(context.source().queue()).await?.consumers)
}
