//! Turns deliveries into messages, whose counts are the broker's and ours, and not a publisher's.

use tokio::time::Instant;
use tower_rabbitmq_layers::{HeaderValue, Headers, Message, Source, driver::Driver, format::names};

use super::state::{returns::Returns, suspects::Blame};
use crate::{
    topology::SideQueues,
    wire::{BrokerVersion, Content, restore_held_back},
};

/// It lasts as long as a channel, since the queue may be made again with another type.
pub(super) struct Reception {
    pub(super) source: Source,
    pub(super) returns: Returns,
    pub(super) version: BrokerVersion,
    pub(super) blame: Blame,
}

impl Reception {
    /// Also gives how often the broker has had this very copy back.
    pub(super) fn receive(
        &mut self,
        mut content: Box<Content>,
        is_redelivered: bool,
        now: Instant,
    ) -> (Message, u32) {
        let queue = self.source.queue();
        restore_held_back(&mut content.properties);
        let headers = &mut content.properties.headers;
        if was_moved_back(headers, queue) {
            headers.remove(names::ATTEMPT);
        }
        let returns = if is_redelivered { self.returns_of(headers) } else { 0 };
        let count = self.blame.count(earlier_returns(headers, queue), returns, now);
        let builder = content.into_message().redelivered(is_redelivered || count > 0);
        let mut message = builder.source(self.source.clone()).build();
        Driver::set_delivery_count(&mut message, count);
        (message, returns)
    }

    fn returns_of(&self, headers: &Headers) -> u32 {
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

/// The returns of the copies that this one has replaced.
fn earlier_returns(headers: &Headers, queue: &str) -> u32 {
    let is_of_this_queue =
        headers.get(names::RETURNED_TO).and_then(HeaderValue::as_str) == Some(queue);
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
    let HeaderValue::Array(deaths) = headers.get(names::DEATH)? else { return None };
    let HeaderValue::Table(death) = deaths.first()? else { return None };
    Some(death)
}
