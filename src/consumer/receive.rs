//! Turns deliveries into messages, whose counts are the broker's and not a publisher's.

use std::{
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::timeout;
use tower_rabbitmq_layers::{HeaderValue, Headers, Message, driver::Driver, format::names};

use super::{Context, state::suspects::Suspicion};
use crate::{
    topology::SideQueues,
    wire::{BrokerVersion, Content},
};

/// Nothing starts while the broker is being asked for the queue's type.
const QUESTION_BOUND: Duration = Duration::from_secs(5);

/// Whether the queue counts a message's returns. A classic one passes on whatever count the
/// publisher set, as when the message was moved there from a quorum queue.
enum Counting {
    /// The broker logs the question as an error, so it is put off until a count matters.
    Unasked,
    Asking(BoxFuture<'static, bool>),
    Known(bool),
}

/// It lasts as long as a channel, since the queue may be made again with another type.
pub(super) struct Reception {
    context: Arc<Context>,
    counting: Counting,
    version: BrokerVersion,
}

impl Reception {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let counting = match context.broker.declared().queue(context.source().queue()) {
            Some(queue) if queue.is_quorum() => Counting::Known(true),
            _ => Counting::Unasked,
        };
        let connection = context.broker.consuming().current();
        let version =
            connection.map(|it| it.status().read(|status| status.version)).unwrap_or_default();
        Self { context, counting, version }
    }

    pub(super) fn receive(&mut self, mut content: Box<Content>, is_redelivered: bool) -> Message {
        let source = self.context.source().clone();
        if was_moved_back(&content.properties.headers, source.queue()) {
            content.properties.headers.remove(names::ATTEMPT);
        }
        let mut message = content.into_message().redelivered(is_redelivered).source(source).build();
        if is_redelivered {
            let count = self.count_of(&message.properties().headers);
            Driver::set_delivery_count(&mut message, count);
        }
        message
    }

    fn count_of(&mut self, headers: &Headers) -> u32 {
        // From 4.3 on, a nack or a consumer timeout raises only this one.
        let acquired = headers.get(names::ACQUIRED_COUNT).filter(|_| !self.version.is_before(4, 3));
        let count = acquired
            .or(headers.get(names::DELIVERY_COUNT))
            .and_then(HeaderValue::as_i64)
            .unwrap_or(0);
        let count = u32::try_from(count.max(0)).unwrap_or(u32::MAX);
        match self.counting {
            Counting::Known(false) => return 0,
            Counting::Unasked if Suspicion::of(count, 0) != Suspicion::None => {
                self.counting = Counting::Asking(queue_counts(self.context.clone()).boxed());
            }
            _ => {}
        }
        count
    }

    /// Whether the queue, as this process declared it, gives `message` up at its next return.
    pub(super) fn is_last_delivery(&self, message: &Message) -> bool {
        let declared = self.context.broker.declared().queue(self.context.source().queue());
        let limit = declared.and_then(|queue| queue.delivery_limit(self.version));
        limit.is_some_and(|limit| u64::from(message.delivery_count()) >= limit)
    }

    /// Whether the counts of the messages so far may yet turn out to be false.
    pub(super) fn is_in_doubt(&self) -> bool {
        matches!(self.counting, Counting::Asking(_))
    }

    /// True once, when they have.
    pub(super) fn poll_counts_were_false(&mut self, cx: &mut task::Context<'_>) -> bool {
        let Counting::Asking(answer) = &mut self.counting else { return false };
        let Poll::Ready(counts) = answer.poll_unpin(cx) else { return false };
        self.counting = Counting::Known(counts);
        !counts
    }
}

/// With no answer the counts are believed, which at worst parks a message.
async fn queue_counts(context: Arc<Context>) -> bool {
    let Ok(connection) = context.broker.consuming().current() else { return true };
    let answer = timeout(QUESTION_BOUND, connection.is_classic(context.source().queue())).await;
    !matches!(answer, Ok(Ok(true)))
}

/// Whether it is a dead letter that a shovel or the management UI has put back, headers and all.
fn was_moved_back(headers: &Headers, queue: &str) -> bool {
    if !headers.contains_key(names::ERROR) {
        return last_death(headers).is_some_and(|death| {
            let text = |name| death.get(name).and_then(HeaderValue::as_str);
            (text("queue"), text("reason")) == (Some(queue), Some("rejected"))
        });
    }
    match headers.get(names::FAILED_ON) {
        Some(failed_on) => failed_on.as_str() == Some(queue),
        // AceMQ does not say where a message failed.
        None => !SideQueues::is_for_set_aside(queue),
    }
}

fn last_death(headers: &Headers) -> Option<&Headers> {
    let HeaderValue::Array(deaths) = headers.get("x-death")? else { return None };
    let HeaderValue::Table(death) = deaths.first()? else { return None };
    Some(death)
}
