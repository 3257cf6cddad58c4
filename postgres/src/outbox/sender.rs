//! A relay's main loop. Each round is one short transaction, which writes the results so far and takes
//! the next batch.

use std::time::Duration;

use sqlx::PgPool;
use tokio::time::{Instant, sleep};
use tower_rabbitmq::{Blocked, Broker, Shutdown};

use super::{
    flight::Flight,
    outage::Outage,
    round::{self, Batch, LEASE, Results},
    wake::Alarm,
};
use crate::sql::begin_read_committed;

const RENEW_EVERY: Duration = Duration::from_secs(LEASE.as_secs() / 3);
/// How often it looks whether there is room again, or a lease to renew.
const CHECK_EVERY: Duration = Duration::from_millis(200);

pub(super) struct Sender<'a> {
    pool: &'a PgPool,
    broker: &'a Broker,
    flight: Flight,
    renewed_at: Instant,
}

impl<'a> Sender<'a> {
    pub(super) fn new(pool: &'a PgPool, broker: &'a Broker) -> Self {
        Self { pool, broker, flight: Flight::new(broker), renewed_at: Instant::now() }
    }

    /// Once the drain has begun it takes one more batch, and ends when all that it sent is written down.
    pub(super) async fn run(
        mut self,
        interval: Duration,
        shutdown: &Shutdown,
    ) -> Result<(), sqlx::Error> {
        let (mut alarm, mut outage) = (Alarm::new(), Outage::new("take rows", self.broker));
        let (mut only_retries, mut has_taken_the_last) = (false, false);
        loop {
            self.flight.note_answers();
            let (is_draining, is_blocked) =
                (shutdown.is_draining(), self.broker.blocked() != Blocked::No);
            has_taken_the_last |= is_draining && is_blocked;
            if has_taken_the_last && self.flight.is_empty() && self.flight.results().is_empty() {
                return Ok(());
            }

            let takes = !has_taken_the_last && !is_blocked && self.flight.has_room();
            only_retries &= !is_draining;
            alarm.reset();
            let Some(batch) = outage.unless(self.round(takes.then_some(only_retries))).await?
            else {
                if is_draining {
                    return Ok(());
                }
                continue;
            };
            self.flight.send(batch.rows);
            has_taken_the_last |= is_draining && takes;

            // Under a backlog, new rows and retries take turns, so that neither can starve the other.
            let looks_again = takes && (batch.is_full || only_retries);
            only_retries = if takes { batch.is_full && !only_retries } else { only_retries };
            let is_done = has_taken_the_last && self.flight.is_empty();
            if looks_again || is_done || !self.flight.results().is_empty() {
                continue;
            }
            let has_to_check = !takes || !self.flight.is_empty();
            tokio::select! {
                biased;
                () = self.flight.answered() => {}
                () = shutdown.draining(), if !is_draining => {}
                () = alarm.rings(interval), if takes => {}
                () = sleep(CHECK_EVERY), if has_to_check => {}
            }
        }
    }

    /// It takes a batch if it is told which.
    async fn round(&mut self, only_retries: Option<bool>) -> Result<Batch, sqlx::Error> {
        let began = Instant::now();
        let renews = self.flight.is_empty() || began - self.renewed_at >= RENEW_EVERY;
        let to_renew = if renews { self.flight.ids() } else { Vec::new() };
        let mut batch = Batch::default();

        if only_retries.is_some() || !to_renew.is_empty() || !self.flight.results().is_empty() {
            let virtual_host = self.broker.virtual_host();
            let mut transaction = begin_read_committed(self.pool).await?;
            self.flight.results().write(&mut transaction, virtual_host).await?;
            round::renew(&mut transaction, &to_renew).await?;
            if let Some(only_retries) = only_retries {
                batch = round::take(&mut transaction, virtual_host, only_retries).await?;
            }
            transaction.commit().await?;
            *self.flight.results() = Results::default();
        }
        if renews {
            self.renewed_at = began;
        }
        Ok(batch)
    }
}
