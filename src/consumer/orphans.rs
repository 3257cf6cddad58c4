//! Handlers that still run after their channel was lost.
//!
//! The broker delivers their messages again at once. So they count against the prefetch, and such a
//! delivery does not start until the handler that has the same message has returned, or has been aborted
//! for outlasting the consumer timeout.

use std::sync::Arc;

use parking_lot::Mutex;
use tower_rabbitmq_layers::{Degradation, Message, driver::Driver, format::names};

use super::{Context, control::Group, state::intake::Ticket};

/// What a message has in common with its redelivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Likeness {
    hash: u64,
    has_id: bool,
}

impl Likeness {
    pub(super) fn of(message: &Message) -> Self {
        let properties = message.properties();
        let has_id = properties.headers.contains_key(names::ID) || properties.message_id.is_some();
        Self { hash: Driver::likeness(message), has_id }
    }
}

/// Those of all the consumers of a group, any of which may get the redelivery.
#[derive(Debug, Default)]
pub(super) struct GroupOrphans(Mutex<Vec<Likeness>>);

impl GroupOrphans {
    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Messages with no id may well have equal bodies, so there only a redelivery counts as the same.
    pub(super) fn run_the_same(&self, likeness: Likeness, is_redelivered: bool) -> bool {
        (likeness.has_id || is_redelivered) && self.0.lock().contains(&likeness)
    }
}

/// Those of one consumer.
pub(super) struct Orphans {
    context: Arc<Context>,
    running: Vec<(Ticket, Likeness)>,
    /// With the count that it names.
    shown: Option<(usize, Degradation)>,
}

impl Orphans {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self { context, running: Vec::new(), shown: None }
    }

    pub(super) fn count(&self) -> usize {
        self.running.len()
    }

    pub(super) fn add(&mut self, ticket: Ticket, likeness: Likeness) {
        self.running.push((ticket, likeness));
        self.context.control.orphans.0.lock().push(likeness);
    }

    /// It does nothing for another handler.
    pub(super) fn end(&mut self, ticket: Ticket) {
        let Some(index) = self.running.iter().position(|&(own, _)| own == ticket) else { return };
        let (_, likeness) = self.running.swap_remove(index);
        let control = &self.context.control;
        let mut of_the_group = control.orphans.0.lock();
        if let Some(index) = of_the_group.iter().position(|&other| other == likeness) {
            of_the_group.swap_remove(index);
        }
        drop(of_the_group);
        self.shown = None;
        control.group.read(Group::apply);
    }

    /// Health tells of them while deliveries wait, since one that hangs stops those for long.
    pub(super) fn show(&mut self, deliveries_wait: bool) {
        let count = self.count();
        if count == 0 || !deliveries_wait {
            self.shown = None;
        } else if self.shown.as_ref().is_none_or(|&(shown, _)| shown != count) {
            let who = match count {
                1 => "1 handler still runs".to_owned(),
                _ => format!("{count} handlers still run"),
            };
            let reason = format!("{who} for a lost channel, and deliveries may wait for that");
            self.shown = Some((count, self.context.source().degrade(reason)));
        }
    }
}

impl Drop for Orphans {
    fn drop(&mut self) {
        while let Some(&(ticket, _)) = self.running.last() {
            self.end(ticket);
        }
    }
}
