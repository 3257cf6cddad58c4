use std::{sync::Arc, time::Duration};

use sqlx::PgPool;
use tower_rabbitmq::{Broker, DedupLayer, Shutdown, Stack, Worker, dedup::Dedup};

use crate::{PgStore, outbox::Relay, pools::SharedPool};

/// A worker's default timeout. With less, two copies of a slow message would roll each other back.
const LEASE: Duration = Duration::from_secs(15 * 60);

/// Adds [`database`](Self::database) to a [`Worker`].
pub trait WorkerExt<S> {
    /// Gives the handler a [`Transaction`](crate::Transaction) on `pool`, runs each message once by its id, and
    /// runs a [relay](Relay) until the worker has drained. Workers that share a pool share one relay.
    ///
    /// Call [`migrate`](crate::migrate) first, or the worker ends with an error that says so.
    fn database(self, pool: &PgPool) -> Worker<Dedup<S, PgStore>>;
}

impl<S: Stack + Clone> WorkerExt<S> for Worker<S> {
    fn database(self, pool: &PgPool) -> Worker<Dedup<S, PgStore>> {
        let shared = SharedPool::of(pool.clone());
        self.layer(DedupLayer::new(PgStore::new(pool.clone())).lease(LEASE))
            .task("outbox", |broker, stop| relay_in_turn(shared, broker, stop))
    }
}

/// Runs a relay while no other worker on this pool does.
pub(crate) async fn relay_in_turn(
    shared: Arc<SharedPool>,
    broker: Broker,
    stop: Shutdown,
) -> Result<(), sqlx::Error> {
    // One that never had its turn still sends what its last handlers recorded.
    let _turn = tokio::select! {
        biased;
        turn = shared.turn_to_relay(broker.virtual_host()).lock_owned() => Some(turn),
        () = stop.draining() => None,
    };
    Relay::new(shared.pool().clone(), &broker).stop_with(&stop).run().await
}
