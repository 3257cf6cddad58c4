//! Makes sure of the way back before a copy goes to a rung, since a rung drops what it cannot route.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use tokio::{sync::Mutex, time::timeout_at};

use crate::{
    consumer::Context,
    link::declared::declare,
    wire::{Error, ErrorKind, Result},
};

/// Copies that wait together share a check, but none relies on one that began before it came.
#[derive(Default)]
pub(in crate::consumer) struct ReturnRoute {
    checks_begun: AtomicU64,
    latest: Mutex<Option<Check>>,
    /// The waits of the rungs that are known to lead back here.
    own_rungs: Mutex<BTreeSet<Duration>>,
}

struct Check {
    number: u64,
    result: Result<()>,
}

impl Context {
    pub(super) async fn ensure_way_back(&self, delay: Duration) -> Result<()> {
        self.ensure_own_rung(delay).await?;
        self.ensure_return_route().await
    }

    /// Another queue may have been given the same prefix, and then its rung would take our retries there.
    async fn ensure_own_rung(&self, delay: Duration) -> Result<()> {
        if self.side.names.rung_prefix.is_none() || !self.options.declare {
            return Ok(());
        }
        let mut own_rungs = self.return_route.own_rungs.lock().await;
        if !own_rungs.contains(&delay) {
            declare(&*self.broker.consuming().current()?, &self.side.declare_rung(delay)).await?;
            own_rungs.insert(delay);
        }
        Ok(())
    }

    async fn ensure_return_route(&self) -> Result<()> {
        // The default exchange leads to every queue.
        if self.side.retry_exchange().is_empty() {
            return Ok(());
        }
        let route = &self.return_route;
        let begun_before = route.checks_begun.load(SeqCst);
        let mut latest = route.latest.lock().await;
        if let Some(check) = latest.as_ref().filter(|check| check.number > begun_before) {
            return check.result.clone();
        }
        let number = route.checks_begun.fetch_add(1, SeqCst) + 1;
        let checked = timeout_at(self.broker.outbound().deadline(), self.restore_or_find()).await;
        let result =
            checked.unwrap_or_else(|_| Err(Error::connection("the broker did not answer")));
        latest.insert(Check { number, result }).result.clone()
    }

    async fn restore_or_find(&self) -> Result<()> {
        let connection = self.broker.consuming().current()?;
        if self.options.declare {
            for step in self.side.declare_return_binding() {
                declare(&*connection, &step).await?;
            }
            return Ok(());
        }
        // AMQP has no way to look for a binding, and some brokers do not let us look for the exchange.
        match connection.find_exchange(self.side.retry_exchange()).await {
            Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => Ok(()),
            found => found,
        }
    }
}
