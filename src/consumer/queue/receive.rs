//! Turns deliveries into messages, whose counts are the broker's and ours, and not a publisher's.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use tower_rabbitmq_layers::{
    HeaderValue, Headers, Message, Properties,
    driver::Driver,
    format::{epoch_millis, names, now},
};

use crate::{
    consumer::{
        Context,
        clean_returns::{Noted, key_of},
        state::{
            returns::Returns,
            suspects::{Blame, SUSPECT, count_after_trial},
        },
        subscription::Arrival,
        trial::OnTrial,
    },
    topology::SideQueues,
    transport::RawDelivery,
    wire::{BrokerVersion, forget_foreign_record, last_death, restore_held_back},
};

/// It lasts as long as a channel, since the queue may be made again with another type.
pub(super) struct Reception {
    context: Arc<Context>,
    returns: Returns,
    version: BrokerVersion,
    blame: Blame,
    has_used_a_note: bool,
}

impl Reception {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let facts = context.control.facts();
        Self {
            context,
            returns: facts.returns(),
            version: facts.version,
            blame: Blame::default(),
            has_used_a_note: false,
        }
    }

    pub(super) fn returns(&self) -> Returns {
        self.returns
    }

    pub(super) fn receive(&mut self, delivery: RawDelivery) -> Arrival {
        let returns = self.returns_of(&delivery);
        let RawDelivery { tag, redelivered, mut content, defect } = delivery;
        let queue = self.context.source().queue();
        restore_held_back(&mut content.properties);
        let headers = &mut content.properties.headers;
        if !SideQueues::is_for_set_aside(queue) {
            forget_foreign_record(headers, queue);
        }
        if was_moved_back(headers, queue) {
            headers.remove(names::ATTEMPT);
        }
        let earlier = earlier_returns(headers, queue);
        let builder = content.into_message().redelivered(redelivered || earlier > 0);
        let mut message = builder.source(self.context.source().clone()).build();
        let Noted { clean_returns, crashed_at } = self.noted_of(&message, returns);
        // One always counts, or a message that crashes could be replaced by equal copies for ever.
        let clean_returns = clean_returns.min(returns.saturating_sub(1));
        let is_in_a_partition = self.context.options.partition.is_some();
        let count = match crashed_at.filter(|_| is_in_a_partition) {
            Some(crashed_at) => count_after_trial(earlier, returns - clean_returns, crashed_at),
            None => self.blame.count(earlier, returns - clean_returns, Instant::now),
        };
        if is_in_a_partition && count >= SUSPECT {
            message.insert_extension(OnTrial::in_partition(&self.context));
        }
        Driver::set_delivery_count(&mut message, count);
        if let Some(end) =
            time_left(message.properties()).and_then(|it| Instant::now().checked_add(it))
        {
            Driver::set_expiry(&mut message, end);
        }
        Arrival { tag, message, returns, clean_returns, defect }
    }

    fn noted_of(&mut self, message: &Message, returns: u32) -> Noted {
        let notes = &self.context.clean_returns;
        if returns >= SUSPECT {
            self.has_used_a_note = true;
            return notes.claim(key_of(message));
        }
        if returns == 0 && std::mem::take(&mut self.has_used_a_note) {
            notes.note_a_first_delivery();
        }
        Noted::default()
    }

    pub(super) fn returns_of(&self, delivery: &RawDelivery) -> u32 {
        if !delivery.redelivered {
            return 0;
        }
        let headers = &delivery.content.properties.headers;
        // From 4.3 on, a nack or a consumer timeout raises only this one.
        let acquired = headers.get(names::ACQUIRED_COUNT).filter(|_| !self.version.is_before(4, 3));
        match self.returns {
            Returns::Harmless => 0,
            // A classic queue passes on whatever count the publisher set.
            Returns::Uncounted => 1,
            Returns::Counted { .. } | Returns::Unknown => {
                as_count(acquired.or(headers.get(names::DELIVERY_COUNT))).max(1)
            }
        }
    }
}

/// What is left of a message's time to live. The broker stops counting once it has delivered it.
fn time_left(properties: &Properties) -> Option<Duration> {
    // Zero means "now or never", and it has been delivered now.
    let millis: i64 = properties.expiration.as_ref()?.parse().ok().filter(|&millis| millis > 0)?;
    // Where the two differ, the header is that of an earlier hop of its run.
    let is_its_own = |made: &i64| properties.timestamp == Some(made.unsigned_abs() / 1000);
    let made = properties.headers.integer(names::FIRST_SEEN);
    let age = made.filter(is_its_own).map(|made| epoch_millis(now()).saturating_sub(made));
    // The broker found it alive, so any other age only shows that the publisher's clock is wrong.
    let age = age.filter(|age| (0..millis).contains(age)).unwrap_or(0);
    Some(Duration::from_millis((millis - age).unsigned_abs()))
}

/// The returns of the copies that this one has replaced.
fn earlier_returns(headers: &Headers, queue: &str) -> u32 {
    let is_of_this_queue = headers.text(names::RETURNED_TO) == Some(queue);
    if is_of_this_queue { as_count(headers.get(names::RETURNS)) } else { 0 }
}

fn as_count(header: Option<&HeaderValue>) -> u32 {
    let count = header.and_then(HeaderValue::as_i64).unwrap_or(0);
    u32::try_from(count.max(0)).unwrap_or(u32::MAX)
}

/// Whether it is a dead letter that a shovel or the management UI has put back, headers and all.
fn was_moved_back(headers: &Headers, queue: &str) -> bool {
    if !headers.contains_key(names::ERROR) {
        return last_death(headers).is_some_and(|death| {
            let text = |name| death.text(name);
            (text("queue"), text("reason")) == (Some(queue), Some("rejected"))
        });
    }
    match headers.get(names::FAILED_ON) {
        Some(failed_on) => failed_on.as_str() == Some(queue),
        // AceMQ does not say where a message failed.
        None => !SideQueues::is_for_set_aside(queue),
    }
}
