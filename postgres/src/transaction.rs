use std::{fmt, ops::DerefMut, sync::Arc};

use sqlx::{PgConnection, PgPool};
use tokio::sync::{Mutex, MutexGuard};
use tower_rabbitmq::{BoxError, FromMessage, Message};

use crate::lent::Lent;

/// An extractor for the transaction in which [`PgStore`](crate::PgStore) records the message as
/// handled, or [`PgCheckpoints`](crate::PgCheckpoints) saves its offset. It is committed on an ack,
/// and rolled back on anything else.
///
/// Between the first [`connection`](Self::connection) and the end it holds one connection of the
/// pool, so give the pool more connections than the stack runs handlers.
#[derive(Clone)]
pub struct Transaction(Arc<Mutex<Lifecycle>>);

enum Lifecycle {
    Unused(PgPool),
    Open(Lent),
    Ended,
}

impl Transaction {
    pub(crate) fn new(pool: PgPool) -> Self {
        Self(Arc::new(Mutex::new(Lifecycle::Unused(pool))))
    }

    /// The connection, inside the transaction, which the first call begins. A second call waits until
    /// the first guard is dropped. Dropping the future has no effect.
    ///
    /// # Errors
    /// If the transaction cannot begin, or the message has already been decided.
    pub async fn connection(
        &self,
    ) -> Result<impl DerefMut<Target = PgConnection> + Send, sqlx::Error> {
        let mut state = self.0.lock().await;
        if let Lifecycle::Unused(pool) = &*state {
            *state = Lifecycle::Open(Lent::in_transaction(pool, None).await?);
        }
        MutexGuard::try_map(state, |state| match state {
            Lifecycle::Open(transaction) => Some(&mut **transaction),
            _ => None,
        })
        .map_err(|_| sqlx::Error::InvalidArgument("the message's transaction has ended".to_owned()))
    }

    /// The transaction, if the handler began it.
    pub(crate) async fn end(&self) -> Option<Lent> {
        match std::mem::replace(&mut *self.0.lock().await, Lifecycle::Ended) {
            Lifecycle::Open(transaction) => Some(transaction),
            _ => None,
        }
    }
}

/// Rolls a transaction back when it is dropped, although clones of its message may live on.
pub(crate) struct Owned(pub(crate) Transaction);

impl Drop for Owned {
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.0.try_lock() {
            *state = Lifecycle::Ended;
        } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let transaction = self.0.clone();
            runtime.spawn(async move { drop(transaction.end().await) });
        }
    }
}

impl<S> FromMessage<S> for Transaction {
    fn from_message(message: &Message, _: &S) -> Result<Self, BoxError> {
        Ok(message
            .extension::<Self>()
            .ok_or("a `Transaction` needs a `DedupLayer` with a `PgStore`, or a `TransactionLayer`, in the stack")?
            .clone())
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}
