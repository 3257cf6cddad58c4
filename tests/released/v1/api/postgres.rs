//! The signatures, fields, variants and trait implementations of `tower-rabbitmq-postgres`.

use super::*;

fn calls_pg_migrate(pool: &PgPool) -> impl Send + Future<Output = Result<(), MigrateError>> { pg::migrate(pool) }
fn calls_pg_outbox_record<'c>(transaction: impl PgExecutor<'c>, message: Outgoing) -> impl Send + Future<Output = Result<(), sqlx::Error>> { pg::outbox::record(transaction, message) }

mod pg_claim_api {
    use super::*;
    implements!(pg::PgClaim: [Send + Sync + Unpin + Debug]);
}

mod pg_store_api {
    use super::*;
    fn new(pool: PgPool) -> pg::PgStore { pg::PgStore::new(pool) }
    fn retention(it: pg::PgStore, retention: Duration) -> pg::PgStore { pg::PgStore::retention(it, retention) }
    implements!(pg::PgStore: [Send + Sync + Unpin + Clone + Debug]);
    implements!(pg::PgStore: [dedup::DedupStore<Token = pg::PgClaim>]);
}

mod pg_transaction_api {
    use super::*;
    fn connection(it: &pg::Transaction) -> impl Send + Future<Output = Result<impl DerefMut<Target = PgConnection> + Send, sqlx::Error>> { pg::Transaction::connection(it) }
    implements!(pg::Transaction: [Send + Sync + Unpin + Clone + Debug]);
    implements!(for[S] pg::Transaction: [FromMessage<S>]);
}

mod pg_outbox_relay_api {
    use super::*;
    fn new(pool: PgPool, broker: &Broker) -> pg::outbox::Relay { pg::outbox::Relay::new(pool, broker) }
    fn interval(it: pg::outbox::Relay, interval: Duration) -> pg::outbox::Relay { pg::outbox::Relay::interval(it, interval) }
    fn retention(it: pg::outbox::Relay, retention: Duration) -> pg::outbox::Relay { pg::outbox::Relay::retention(it, retention) }
    fn run(it: pg::outbox::Relay) -> impl Send + Future<Output = Result<(), sqlx::Error>> { pg::outbox::Relay::run(it) }
    implements!(pg::outbox::Relay: [Send + Sync + Unpin + Debug]);
}
