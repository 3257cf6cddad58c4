//! The one transaction of a message, which the inbox, the handler and a stream's checkpoint share.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use sqlx::{Executor, PgConnection, PgPool};
use tokio::{
    sync::{MappedMutexGuard, Mutex, MutexGuard},
    time::{Instant, timeout},
};
use tower_rabbitmq::{BoxError, FromMessage, Message, dedup::Unpublished};

use crate::{inbox::Entry, lent::Lent, outbox::wake, pools::are_the_same};

/// It has the isolation level that is the application's default. A host that dies closes no socket, and
/// by default the server would keep its locks for over two hours.
const BEGIN: &str = "
    BEGIN; SET LOCAL tcp_keepalives_idle = 10; SET LOCAL tcp_keepalives_interval = 5;
    SET LOCAL tcp_keepalives_count = 3";

/// Futures that are joined take turns with the connection, so a second call cannot be refused at once.
const LONGEST_TURN: Duration = Duration::from_secs(5);

const HELD: &str = "`Transaction::connection` was called while an earlier call's guard is held, and that was not \
    used or dropped in 5 s; pass the connection to the function that needs it, or drop the guard first";
const ENDED: &str = "the message's transaction has ended";
const MISSING: &str = "a `Transaction` needs `Worker::database`, `PgSagas`, a `DedupLayer` with a `PgStore`, or a \
    `TransactionLayer`";

/// An extractor for the transaction in which [`PgStore`](crate::PgStore) records the message as
/// handled, or [`PgCheckpoints`](crate::PgCheckpoints) saves its offset. It is committed on an ack,
/// and rolled back on anything else.
#[derive(Clone)]
pub struct Transaction(Arc<UnitOfWork>);

struct UnitOfWork {
    pool: PgPool,
    made_at: Instant,
    lifecycle: Mutex<Lifecycle>,
    /// How often the handler has reached for the connection.
    uses: AtomicU64,
    is_committed: AtomicBool,
    entry: Option<Entry>,
    /// What a stream's checkpoint is to keep.
    unpublished: OnceLock<Unpublished>,
}

enum Lifecycle {
    NotBegun,
    Open(Lent),
    Ended,
}

pub(crate) async fn begin(pool: &PgPool) -> Result<Lent, sqlx::Error> {
    Lent::in_transaction(pool, BEGIN).await
}

impl Transaction {
    /// The connection, inside the transaction. A second call waits until the first guard is dropped.
    /// Dropping the future has no effect.
    ///
    /// # Errors
    /// If the transaction cannot begin, or the message has already been decided. Also if another guard has
    /// been held for 5 s without a new statement, as happens when its holder waits for this call.
    pub async fn connection(
        &self,
    ) -> Result<impl DerefMut<Target = PgConnection> + Send, sqlx::Error> {
        let UnitOfWork { pool, lifecycle, uses, .. } = &*self.0;
        let mut locking = pin!(lifecycle.lock());
        let mut state = loop {
            let before = uses.load(Relaxed);
            match timeout(LONGEST_TURN, &mut locking).await {
                Ok(state) => break state,
                // With no use at all, the holder is still waiting for the pool.
                Err(_) if before == 0 || before != uses.load(Relaxed) => {}
                Err(_) => return Err(sqlx::Error::InvalidArgument(HELD.to_owned())),
            }
        };
        if let Lifecycle::NotBegun = *state {
            *state = Lifecycle::Open(begin(pool).await?);
        }
        let open = MutexGuard::try_map(state, |state| match state {
            Lifecycle::Open(open) => Some(&mut **open),
            _ => None,
        });
        let connection = open.map_err(|_| sqlx::Error::InvalidArgument(ENDED.to_owned()))?;
        uses.fetch_add(1, Relaxed);
        Ok(Guard { connection, uses })
    }

    /// One that has begun, and has inserted `entry`.
    pub(crate) fn with_entry(pool: PgPool, open: Lent, entry: Entry) -> Self {
        Self::new(pool, Lifecycle::Open(open), Some(entry))
    }

    /// One that has begun, and holds the lock of a saga's instance.
    pub(crate) fn begun(pool: PgPool, open: Lent) -> Self {
        Self::new(pool, Lifecycle::Open(open), None)
    }

    /// The one that `message` has on `pool`, or else a new one that begins when it is first used.
    pub(crate) fn join_or_attach(pool: &PgPool, message: &mut Message) -> Self {
        let outer =
            message.extension::<Self>().filter(|it| are_the_same(&it.0.pool, pool)).cloned();
        let joined = outer.unwrap_or_else(|| Self::new(pool.clone(), Lifecycle::NotBegun, None));
        message.insert_extension(joined.clone());
        joined
    }

    fn new(pool: PgPool, lifecycle: Lifecycle, entry: Option<Entry>) -> Self {
        Self(Arc::new(UnitOfWork {
            pool,
            made_at: Instant::now(),
            lifecycle: Mutex::new(lifecycle),
            uses: AtomicU64::new(0),
            is_committed: AtomicBool::new(false),
            entry,
            unpublished: OnceLock::new(),
        }))
    }

    pub(crate) fn was_used(&self) -> bool {
        self.0.uses.load(Relaxed) > 0
    }

    pub(crate) fn is_committed(&self) -> bool {
        self.0.is_committed.load(Relaxed)
    }

    pub(crate) fn entry(&self) -> Option<&Entry> {
        self.0.entry.as_ref()
    }

    pub(crate) fn unpublished(&self) -> &OnceLock<Unpublished> {
        &self.0.unpublished
    }

    /// Takes it from the handler, if it is open.
    pub(crate) async fn end(&self) -> Option<Lent> {
        match std::mem::replace(&mut *self.0.lifecycle.lock().await, Lifecycle::Ended) {
            Lifecycle::Open(open) => Some(open),
            _ => None,
        }
    }

    /// Commits what [`end`](Self::end) gave.
    pub(crate) async fn commit(&self, mut open: Lent) -> Result<(), sqlx::Error> {
        // After an error that the handler ignored, `COMMIT` would roll back and report success. Any other
        // statement fails.
        open.execute("SELECT").await?;
        open.commit().await?;
        self.0.is_committed.store(true, Relaxed);
        self.wake_relays();
        Ok(())
    }

    /// For after its commit.
    pub(crate) fn wake_relays(&self) {
        wake::if_recorded_since(self.0.made_at);
    }
}

struct Guard<'a> {
    connection: MappedMutexGuard<'a, PgConnection>,
    uses: &'a AtomicU64,
}

impl Deref for Guard<'_> {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.connection
    }
}

impl DerefMut for Guard<'_> {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.uses.fetch_add(1, Relaxed);
        &mut self.connection
    }
}

/// Rolls a transaction back when it is dropped, although clones of its message may live on.
pub(crate) struct Owned(pub(crate) Transaction);

impl Drop for Owned {
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.0.lifecycle.try_lock() {
            *state = Lifecycle::Ended;
        } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let transaction = self.0.clone();
            runtime.spawn(async move { drop(transaction.end().await) });
        }
    }
}

impl<S> FromMessage<S> for Transaction {
    fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
        Ok(message.extension::<Self>().ok_or(MISSING)?.clone())
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}
