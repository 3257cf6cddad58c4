//! Bounds a relay's calls of the database, and shows their failures.

use std::time::Duration;

use metrics::{Counter, counter, describe_counter};
use tokio::time::sleep;
use tower_rabbitmq::{Broker, Degradation};

use crate::sql::{LONGEST_CALL, UNDEFINED_COLUMN, UNDEFINED_TABLE, has_code, within};

const FAILURES: &str = "acemq.outbox.database.failures.total";
const PAUSE: Duration = Duration::from_secs(1);

/// Whether one of a relay's jobs is failing.
pub(super) struct Outage<'a> {
    job: &'static str,
    broker: &'a Broker,
    failures: Counter,
    degradation: Option<Degradation>,
}

impl<'a> Outage<'a> {
    pub(super) fn new(job: &'static str, broker: &'a Broker) -> Self {
        describe_counter!(FAILURES, "Times that a relay could not reach its database.");
        let failures = counter!(FAILURES, "virtual.host" => broker.virtual_host().to_owned());
        Self { job, broker, failures, degradation: None }
    }

    /// Gives `None`, after a pause, if `call` fails in a way that may pass.
    pub(super) async fn unless<T>(
        &mut self,
        call: impl Future<Output = Result<T, sqlx::Error>>,
    ) -> Result<Option<T>, sqlx::Error> {
        let error = match within(LONGEST_CALL, call).await {
            Ok(answer) => {
                self.degradation = None;
                return Ok(Some(answer));
            }
            Err(sqlx::Error::PoolClosed) => return Err(sqlx::Error::PoolClosed),
            Err(error) => error,
        };
        if has_code(&error, UNDEFINED_TABLE) || has_code(&error, UNDEFINED_COLUMN) {
            let remedy = format!("call `tower_rabbitmq_postgres::migrate` first: {error}");
            return Err(sqlx::Error::Configuration(remedy.into()));
        }
        let what = format!("the relay of the outbox cannot {} in its database", self.job);
        tracing::warn!(error = error.to_string(), "{what}");
        self.degradation = Some(self.broker.degrade(format!("{what}; the cause is in the log")));
        self.failures.increment(1);
        sleep(PAUSE).await;
        Ok(None)
    }
}
