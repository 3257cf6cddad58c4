//! The deliveries that a channel has open.

use std::{cell::OnceCell, time::Duration};

use tokio::time::Instant;
use tower_rabbitmq_layers::{Message, driver::Driver, settle::Settlement};
use tracing::Span;

use super::{
    clean_returns::{Counts, key_of},
    orphans::Likeness,
    settle::StuckTracker,
    state::{
        ledger::Ledger,
        line::Waiter,
        suspects::{SUSPECT, is_suspect},
    },
};

pub(super) struct OpenDelivery {
    pub(super) message: Message,
    pub(super) arrived: Instant,
    /// How often the broker has had this very copy back.
    pub(super) returns: u32,
    clean_returns: u32,
    pub(super) span: Span,
    pub(super) took: Option<Duration>,
    /// Whether the stack has it.
    pub(super) is_running: bool,
    /// Set while it runs in place, which is a way of being stuck.
    pub(super) hold: Option<StuckTracker>,
    /// How it ends if it is still open when the channel closes.
    pub(super) at_close: Settlement,
    likeness: OnceCell<Likeness>,
}

impl OpenDelivery {
    pub(super) fn new(
        message: Message,
        returns: u32,
        clean_returns: u32,
        arrived: Instant,
    ) -> Self {
        Self {
            message,
            arrived,
            returns,
            clean_returns,
            span: Span::none(),
            took: None,
            is_running: false,
            hold: None,
            at_close: Settlement::Lost,
            likeness: OnceCell::new(),
        }
    }

    pub(super) fn likeness(&self) -> Likeness {
        *self.likeness.get_or_init(|| Likeness::of(&self.message))
    }

    pub(super) fn as_waiter(&self, tag: u64, channels_lost: u64) -> Waiter {
        Waiter {
            tag,
            arrived: self.arrived,
            has_returned: self.message.delivery_count() > 0,
            is_suspect: is_suspect(self.message.delivery_count(), channels_lost),
            returns: self.returns,
            body_size: self.message.body().len(),
            may_go_back: true,
        }
    }
}

pub(super) struct Deliveries(pub(super) Ledger<OpenDelivery>);

impl Deliveries {
    /// What to note if the channel closes now. A message that is at work may be why it closes, as at the
    /// consumer timeout, so its return counts.
    pub(super) fn clean_returns(&self) -> Counts {
        let mut counts = Counts::new();
        for (_, held) in self.0.iter().filter(|(_, held)| held.returns >= SUSPECT - 1) {
            let is_at_work = held.is_running && !Driver::is_waiting(&held.message);
            let clean =
                if is_at_work { held.clean_returns } else { held.returns.saturating_add(1) };
            // Messages with no id may be alike, and then the first has come back most often.
            counts.entry(key_of(&held.message)).or_insert(clean);
        }
        counts
    }
}

impl Drop for Deliveries {
    fn drop(&mut self) {
        // Newest first: a withdrawn message gives up its turn, and the next must not start with it.
        for (_, held) in self.0.iter().rev() {
            Driver::settle(&held.message, held.at_close);
        }
    }
}
