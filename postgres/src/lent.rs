//! A connection of the pool that makes way for another if it stops answering.
//!
//! sqlx gives a dropped connection back only once that has answered. On a link that has gone silent it
//! never does, and each call that is given up on would cost the pool a connection for good.

use std::{
    ops::{Deref, DerefMut},
    time::Duration,
};

use sqlx::{
    Connection, PgConnection, PgPool, Postgres, SqlSafeStr, pool::PoolConnection,
    postgres::PgTransactionManager,
};
use sqlx_core::transaction::TransactionManager;
use tokio::{runtime::Handle, sync::Semaphore, time::timeout};

const ANSWERS_WITHIN: Duration = Duration::from_secs(5);
/// The server may only be waiting for a lock, and then keeps its side open even if we close ours. So
/// few connections at a time make way for new ones, or they would use up the server's limit.
static OUTSIDE_THEIR_POOLS: Semaphore = Semaphore::const_new(10);
const LONGEST_OUTSIDE: Duration = Duration::from_secs(900);
const UNTIL_IT_ENDS: &str = "the connection is taken only by what ends its loan";

/// Dropping it rolls back any transaction.
pub(crate) struct Lent(Option<PoolConnection<Postgres>>);

impl Lent {
    /// sqlx's own transaction would keep the connection to itself. Its manager counts the depth, so
    /// that a `begin` of the application's makes a savepoint.
    pub(crate) async fn in_transaction(
        pool: &PgPool,
        begin: impl SqlSafeStr,
    ) -> Result<Self, sqlx::Error> {
        let begin = begin.into_sql_str();
        let mut lent = Self(Some(pool.acquire().await?));
        PgTransactionManager::begin(&mut lent, Some(begin)).await?;
        Ok(lent)
    }

    pub(crate) async fn commit(mut self) -> Result<(), sqlx::Error> {
        PgTransactionManager::commit(&mut self).await.map(|()| self.give_back())
    }

    pub(crate) async fn rollback(mut self) -> Result<(), sqlx::Error> {
        PgTransactionManager::rollback(&mut self).await.map(|()| self.give_back())
    }

    /// For one that has just answered.
    fn give_back(mut self) {
        self.0 = None;
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(mut connection) = self.0.take() else { return };
        PgTransactionManager::start_rollback(&mut connection);
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move {
                if timeout(ANSWERS_WITHIN, connection.ping()).await.is_ok() {
                    return;
                }
                let _place = tokio::select! {
                    place = OUTSIDE_THEIR_POOLS.acquire() => place,
                    _ = connection.ping() => return,
                };
                let _ = timeout(LONGEST_OUTSIDE, connection.detach().ping()).await;
            });
        }
    }
}

impl Deref for Lent {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        self.0.as_ref().expect(UNTIL_IT_ENDS)
    }
}

impl DerefMut for Lent {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.0.as_mut().expect(UNTIL_IT_ENDS)
    }
}
