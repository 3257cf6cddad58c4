//! What the stores and workers that use one pool have in common.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use sqlx::PgPool;
use tokio::sync::{Mutex as Turn, Semaphore};

/// One connection in this many is kept from the handlers' transactions.
const SPARE_ONE_IN: u32 = 5;

static IN_USE: Mutex<Vec<Weak<SharedPool>>> = Mutex::new(Vec::new());

pub(crate) struct SharedPool {
    pool: PgPool,
    transactions: Arc<Semaphore>,
    relays: Mutex<HashMap<String, Arc<Turn<()>>>>,
}

/// sqlx cannot compare pools, but the clones of one share its options.
pub(crate) fn are_the_same(one: &PgPool, other: &PgPool) -> bool {
    std::ptr::eq(one.options(), other.options())
}

impl SharedPool {
    pub(crate) fn of(pool: PgPool) -> Arc<Self> {
        let mut in_use = IN_USE.lock();
        in_use.retain(|known| known.strong_count() > 0);
        let known =
            in_use.iter().filter_map(Weak::upgrade).find(|it| are_the_same(&it.pool, &pool));
        known.unwrap_or_else(|| {
            let connections = pool.options().get_max_connections();
            let room = (connections - connections.div_ceil(SPARE_ONE_IN)).max(1);
            let transactions = Arc::new(Semaphore::new(room as usize));
            let shared = Arc::new(Self { pool, transactions, relays: Mutex::default() });
            in_use.push(Arc::downgrade(&shared));
            shared
        })
    }

    pub(crate) fn pool(&self) -> &PgPool {
        &self.pool
    }

    /// A permit for each handler that may hold a connection. If they held all, one that made a query
    /// through the pool would wait for ever, and so would the relay.
    pub(crate) fn transactions(&self) -> Arc<Semaphore> {
        self.transactions.clone()
    }

    /// Held by the one worker whose relay runs for `virtual_host`.
    pub(crate) fn turn_to_relay(&self, virtual_host: &str) -> Arc<Turn<()>> {
        self.relays.lock().entry(virtual_host.to_owned()).or_default().clone()
    }
}
