//! Effects that happen exactly once, on PostgreSQL 13 or later.
//!
//! [`PgStore`] records a message as handled in the handler's own [`Transaction`], and the
//! [`outbox`] records what to publish in it too. Either all three are committed, or none is.
//! [`PgCheckpoints`] does the same for the place of a stream's reader.
//!
//! ```
//! use tower::ServiceBuilder;
//! use tower_rabbitmq::{BoxError, Json, Report, prelude::*};
//! use tower_rabbitmq_postgres::{PgStore, Transaction, migrate, outbox};
//!
//! async fn place_order(transaction: Transaction, Json(id): Json<i64>) -> Result<(), BoxError> {
//!     let mut db = transaction.connection().await?;
//!     sqlx::query("INSERT INTO orders VALUES ($1)").bind(id).execute(&mut *db).await?;
//!     outbox::record(&mut *db, Outgoing::to_exchange("shop", "order.placed", Json(id))).await?;
//!     Ok(())
//! }
//!
//! async fn run(broker: Broker, pool: sqlx::PgPool) -> Result<Report, BoxError> {
//!     migrate(&pool).await?;
//!     let stack = ServiceBuilder::new()
//!         .concurrency_limit(8)
//!         .layer(DedupLayer::new(PgStore::new(pool.clone())))
//!         .service(handler(place_order));
//!     let supervisor = Supervisor::new(&broker)
//!         .consumer(Consumer::new(&broker, "orders"), stack)
//!         .task("outbox", outbox::Relay::new(pool, &broker).run());
//!     Ok(supervisor.run().await?)
//! }
//! ```

pub mod outbox;

mod checkpoints;
mod lent;
mod pruning;
mod schema;
mod sql;
mod store;
mod transaction;

pub use self::{
    checkpoints::PgCheckpoints,
    schema::migrate,
    store::{PgClaim, PgStore},
    transaction::Transaction,
};
