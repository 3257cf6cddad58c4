//! Makes sure of the way back before a copy goes to a rung, since a rung drops what it cannot route.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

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
}

struct Check {
    number: u64,
    result: Result<()>,
}

impl Context {
    pub(super) async fn ensure_return_route(&self) -> Result<()> {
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
