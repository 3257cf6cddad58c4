//! Which of a message's returns were no crashes.
//!
//! A quorum queue counts a clean close just as it counts a crash. Other consumers start the count over
//! with a copy, but that would break the order. So one that keeps order leaves a note before it closes,
//! in a small queue of its own, and whoever gets those messages next takes the noted returns off their counts.
//!
//! In a partition, the note also names the suspect that is [on trial](super::trial).

use std::{collections::BTreeMap, future::poll_fn, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tower_rabbitmq_layers::{
    Message, Properties, PublishError,
    driver::{Driver, Stage, reached},
    format::{PERSISTENT, names},
};

use super::Context;
use crate::{
    broker::check_queue_name,
    topology::{Declaration, Queue, order_aids},
    transport::{ChannelEvent, Connection},
    wire::{Content, Error, ErrorKind, Result},
};

/// With no note, messages run alone for a while. That is not worth a longer wait.
const PATIENCE: Duration = Duration::from_secs(3);

/// What a note knows a message by. The copy that replaces one near its delivery limit carries a higher count,
/// so what was noted of the one does not hold for the other.
pub(super) fn key_of(message: &Message) -> u64 {
    let earlier = message.properties().headers.integer(names::RETURNS);
    Driver::likeness(message).wrapping_add_signed(earlier.unwrap_or(0))
}

/// A number for each message, by its [key](key_of).
pub(super) type Counts = BTreeMap<u64, u32>;

/// It is stored as JSON.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
struct Note {
    /// How many of each message's returns do not count.
    clean: Counts,
    /// The count that each had when a run began that has not ended.
    running: Counts,
}

#[derive(Default)]
pub(super) struct CleanReturns(Mutex<Notes>);

#[derive(Default)]
struct Notes {
    /// The last that this consumer has read or written.
    latest: Note,
    /// Whether its last look found the note's queue.
    can_be_read: bool,
    /// What it has noted itself, which it remembers even if the note could not be written.
    own: Counts,
    /// The clean returns of noted messages that have not come, and may still wait in the queue.
    awaited: Counts,
}

/// What the notes say of a message.
#[derive(Default)]
pub(super) struct Noted {
    pub(super) clean_returns: u32,
    /// Its count when it began a run that never ended, or else 0. `None` if no note can tell.
    pub(super) crashed_at: Option<u32>,
}

impl CleanReturns {
    /// For a message that has just come.
    pub(super) fn claim(&self, key: u64) -> Noted {
        let Notes { latest, can_be_read, own, awaited } = &mut *self.0.lock();
        awaited.remove(&key);
        Noted {
            clean_returns: latest.clean.get(&key).max(own.get(&key)).copied().unwrap_or(0),
            crashed_at: can_be_read.then(|| latest.running.get(&key).copied().unwrap_or(0)),
        }
    }

    /// A queue delivers what it has had back before anything new, so no noted message is left there.
    pub(super) fn note_a_first_delivery(&self) {
        self.0.lock().awaited.clear();
    }
}

/// For the messages that a close is about to return. Dropping the future gives up.
pub(super) async fn note_clean_close(context: &Context, held: Counts) {
    let edit = |Notes { latest, own, awaited, .. }: &mut Notes| {
        *own = awaited.clone().into_iter().chain(held).collect();
        latest.clean.clone_from(own);
        latest.running.retain(|key, _| own.contains_key(key));
    };
    leave_note(context, edit).await;
}

/// `count` is the message's as a run begins, and `None` when that has ended. Dropping the future gives up.
pub(super) async fn note_run(context: &Context, key: u64, count: Option<u32>) {
    let edit = |notes: &mut Notes| match count {
        Some(count) => drop(notes.latest.running.insert(key, count)),
        None => drop(notes.latest.running.remove(&key)),
    };
    leave_note(context, edit).await;
}

async fn leave_note(context: &Context, edit: impl FnOnce(&mut Notes)) {
    let body = {
        let notes = &mut *context.clean_returns.0.lock();
        edit(notes);
        serde_json::to_vec(&notes.latest).unwrap_or_default()
    };
    let queue = order_aids::note_queue(context.source().queue());
    let writing = async {
        make(context, &queue).await?;
        let mut properties = Properties::default();
        properties.delivery_mode = Some(PERSISTENT);
        let note =
            |_| Ok::<_, PublishError>(Content::to_queue(queue.name(), properties, body.into()));
        let sent = context.broker.outbound().send(true, note).await;
        sent.map_err(|error| Error::caused_by(ErrorKind::Transfer, "cannot publish", error))
    };
    let written = tokio::select! {
        biased;
        written = in_time(writing) => written,
        () = reached(context.source().shutdown(), Stage::Closing) => return,
    };
    if let Err(cause) = written {
        tracing::warn!(queue = queue.name(), %cause, "cannot note which returns are no crashes");
    }
}

/// Dropping the future gives up.
pub(super) async fn read_note(context: Arc<Context>) {
    let queue = order_aids::note_queue(context.source().queue());
    let reading = async {
        check_queue_name(queue.name())?;
        // There, an empty queue says that none of its messages was running at the crash.
        if context.options.partition.is_some() {
            make(&context, &queue).await?;
        }
        look_at(&*context.broker.consuming().current()?, queue.name()).await
    };
    let read = in_time(reading).await;
    let notes = &mut *context.clean_returns.0.lock();
    notes.can_be_read = read.is_ok();
    match read {
        Ok(note) => (notes.awaited, notes.latest) = (note.clean.clone(), note),
        Err(missing) if missing.kind() == ErrorKind::NotFound => {}
        Err(cause) => {
            tracing::warn!(queue = queue.name(), %cause, "cannot read which returns were no crashes")
        }
    }
}

async fn make(context: &Context, queue: &Queue) -> Result<()> {
    check_queue_name(queue.name())?;
    let connection = context.broker.consuming().current()?;
    if context.options.declare && connection.can_refuse(queue.name()) {
        connection.declare(&Declaration::Queue(queue.clone())).await?;
    }
    Ok(())
}

/// The note stays in its queue, since this process may be about to crash.
async fn look_at(connection: &dyn Connection, queue: &str) -> Result<Note> {
    if !connection.can_refuse(queue) {
        return Err(Error::new(ErrorKind::NotFound, "asking for it could end the connection"));
    }
    if connection.queue_status(queue).await?.messages == 0 {
        return Ok(Note::default());
    }
    let mut channel = connection.channel(queue).await?;
    channel.consume(1);
    loop {
        match poll_fn(|cx| channel.poll_event(cx)).await {
            ChannelEvent::Delivery(note) => {
                return serde_json::from_slice(&note.content.body)
                    .map_err(|_| Error::invalid("its message is no note of ours"));
            }
            ChannelEvent::Lost(cause) => return Err(cause),
            ChannelEvent::Subscribed | ChannelEvent::Cancelled => {}
        }
    }
}

async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = Box::pin(timeout(PATIENCE, call)).await;
    answer.unwrap_or_else(|_| Err(Error::connection("the broker did not answer")))
}
