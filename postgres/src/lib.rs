//! Effects that happen exactly once, on PostgreSQL 13 or later.
//!
//! A message has one [`Transaction`]. Its id, the handler's writes, what it records in the [`outbox`] and what
//! it [schedules](schedule) are all committed together, or none is. The [guide](tower_rabbitmq::guide::database)
//! shows it at work.
//!
//! ```
//! use tower_rabbitmq::{BoxError, Json, Report, prelude::*};
//! use tower_rabbitmq_postgres::{Transaction, WorkerExt, migrate, outbox};
//!
//! async fn place_order(transaction: Transaction, Json(id): Json<i64>) -> Result<(), BoxError> {
//!     let mut db = transaction.connection().await?;
//!     sqlx::query("INSERT INTO orders VALUES ($1)").bind(id).execute(&mut *db).await?;
//!     outbox::record(&mut db, Outgoing::to_exchange("shop", "order.placed", Json(id))).await?;
//!     Ok(())
//! }
//!
//! async fn run(broker: Broker, pool: sqlx::PgPool) -> Result<Report, BoxError> {
//!     migrate(&pool).await?;
//!     Ok(Worker::new("orders", handler(place_order)).database(&pool).run(&broker).await?)
//! }
//! ```

pub mod outbox;
pub mod schedule;

#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../docs/guide/database.md")]
    mod database {}
    #[doc = include_str!("../../docs/guide/saga.md")]
    mod saga {}
    #[doc = include_str!("../../docs/database.md")]
    mod reference {}
}

mod checkpoints;
mod inbox;
mod lent;
mod pools;
mod pruning;
mod recurring;
mod row;
mod sagas;
mod schema;
mod sql;
mod store;
#[cfg(feature = "simulation")]
mod test_database;
mod transaction;
mod worker;

#[cfg(feature = "simulation")]
pub use self::test_database::TestDatabase;
pub use self::{
    checkpoints::PgCheckpoints,
    recurring::{InvalidRecurring, Missed, Recurring},
    sagas::{PgSagaLock, PgSagas},
    schema::migrate,
    store::{PgClaim, PgStore},
    transaction::Transaction,
    worker::WorkerExt,
};
