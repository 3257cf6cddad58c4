//! Where sagas are kept. An application needs this only to write a store of its own.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use tower_rabbitmq_layers::{BoxError, Message, Outgoing, Shutdown};

use crate::broker::Broker;

/// A store holds no more messages than this for one instance, since each change of its state runs them all.
pub const MOST_HELD: usize = 100;

/// Keeps instances, the messages that each has handled, and what they have yet to publish. Each future
/// may be dropped at any time, and its change must then have been made whole or not at all.
pub trait SagaStore: Clone + Send + Sync + 'static {
    /// Keeps all others from an instance. Dropping it changes nothing, and lets the next one in.
    type Lock: Send;

    /// Locks `instance`, whether or not it exists, for `message`, whose `entry` it looks for in the journal.
    /// `None` if another has kept it for too long. It may give the message an extension for its handler.
    ///
    /// # Errors
    /// The message then waits, at no cost in attempts.
    fn lock(
        &self,
        instance: &Instance,
        entry: u128,
        message: &mut Message,
    ) -> impl Future<Output = Result<Option<Locked<Self::Lock>>, BoxError>> + Send;

    /// Makes all of `change` true at once, and unlocks.
    ///
    /// # Errors
    /// The message then fails an attempt.
    fn commit(
        &self,
        lock: Self::Lock,
        change: Change,
    ) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Keeps `message` until `until`, or until a change [wakes](Change::wakes_held) it, and unlocks. It is then
    /// published. One with the same `entry` is replaced. Gives false, and keeps nothing, if the instance
    /// has [`MOST_HELD`] others.
    ///
    /// # Errors
    /// The message then fails an attempt.
    fn hold(
        &self,
        lock: Self::Lock,
        entry: u128,
        message: Outgoing,
        until: SystemTime,
    ) -> impl Future<Output = Result<bool, BoxError>> + Send;

    /// Publishes what has been committed for `broker`'s virtual host, each message at least once and when
    /// it is due, until the drain of `stop` begins.
    ///
    /// # Errors
    /// Only for what waiting cannot mend. It ends the worker.
    fn relay(
        self,
        broker: Broker,
        stop: Shutdown,
    ) -> impl Future<Output = Result<(), BoxError>> + Send;
}

/// Names one instance.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Instance {
    /// A hash of the virtual host, the saga and the key.
    pub id: u128,
    /// The virtual host of its messages.
    pub virtual_host: String,
    /// The [name](super::SagaState::NAME) of its saga.
    pub saga: &'static str,
    /// Its key, for people to look it up by. It may be of any length, and is `None` if the body came encoded, as an
    /// encrypted one does.
    pub public_key: Option<String>,
}

/// What a store has of an instance. The default stands for one that has not started.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// `None` until it starts.
    pub state: Option<StoredState>,
    /// Whether it has ended.
    pub is_ended: bool,
    /// By their names, the timers that have been set, and neither handled nor cancelled.
    pub timers: BTreeMap<String, Armed>,
}

/// A state as it is stored.
#[derive(Clone, PartialEq, Eq)]
pub struct StoredState {
    /// The [version](super::SagaState::VERSION) that wrote it.
    pub version: u16,
    /// The state.
    pub json: String,
}

/// A timer of a [`Record`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Armed {
    /// The id of its message. One that has another was sent for an earlier timer.
    pub token: String,
    /// When it is due, in milliseconds since the Unix epoch.
    pub due: i64,
}

/// What [`SagaStore::lock`] found.
#[derive(Debug)]
pub struct Locked<L> {
    /// The lock.
    pub lock: L,
    /// The instance.
    pub record: Record,
    /// Whether the journal has the message.
    pub is_duplicate: bool,
}

/// What one message does to an instance.
#[derive(Debug)]
#[non_exhaustive]
pub struct Change {
    /// The instance from now on.
    pub record: Record,
    /// For the journal.
    pub entry: JournalEntry,
    /// In order. Each is [ordered by](Outgoing::ordered_by) a key.
    pub publishes: Vec<Outgoing>,
    /// By the name of a timer, the message to publish at a time, in place of any that waits. `None` for none.
    pub timers: BTreeMap<String, Option<(SystemTime, Outgoing)>>,
    /// Whether the messages that are held for the instance are to be published now.
    pub wakes_held: bool,
    /// For an instance that is not running, when from now it is forgotten, with its journal.
    pub forget_after: Option<Duration>,
}

/// A message that an instance has handled.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct JournalEntry {
    /// A hash of the id and the type.
    pub hash: u128,
    /// The message's id.
    pub id: String,
    /// The message's type, or for a timer its name.
    pub message_type: String,
    /// Whether it was acked with no handler.
    pub is_late: bool,
}

/// A state may hold a secret.
impl fmt::Debug for StoredState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoredState").field("version", &self.version).finish_non_exhaustive()
    }
}
