mod checks;
mod report;
#[cfg(feature = "http")]
mod routes;

use std::{collections::BTreeMap, fmt, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use tower_rabbitmq_layers::handler::Panicked;

pub use self::report::{HealthReport, HealthStatus};
use crate::broker::{Broker, registry::Entry};

type Check = Arc<dyn Fn() -> BoxFuture<'static, HealthReport> + Send + Sync>;

/// Readiness and health, from the broker, the consumers and checks of your own.
///
/// With the `http` feature it is also a tower service for `/livez`, `/readyz`, `/acemq-health`,
/// `/metrics`, `/acemq-metrics` and `/acemq-info`. In axum, mount it with `.fallback_service(health)`.
///
/// ```
/// # use tower_rabbitmq::*;
/// # async fn probe(broker: Broker) {
/// let health = Health::new(&broker).check("disk", || async { std::fs::metadata("/var/spool") });
/// println!("{:?}", health.report().await.status());
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Health {
    broker: Broker,
    checks: BTreeMap<String, Check>,
    timeout: Duration,
    #[cfg(feature = "http")]
    routes: routes::Routes,
}

impl Health {
    /// Health with two checks: `broker`, one round trip of 3 s at most, and `consumers`.
    pub fn new(broker: &Broker) -> Self {
        let this = Self {
            broker: broker.clone(),
            checks: BTreeMap::new(),
            timeout: Duration::from_secs(5),
            #[cfg(feature = "http")]
            routes: routes::Routes::default(),
        };
        let broker = broker.clone();
        this.check_consumers(HealthStatus::Degraded).check("broker", move || {
            let broker = broker.clone();
            async move { checks::broker(&broker).await }
        })
    }

    /// Makes the `consumers` check down, and so the service unready, while forwards that keep
    /// failing hold every slot of a consumer. By default it is only degraded, since one full queue
    /// would otherwise take every replica out of service.
    pub fn down_when_stalled(self) -> Self {
        self.check_consumers(HealthStatus::Down)
    }

    fn check_consumers(self, when_stalled: HealthStatus) -> Self {
        let broker = self.broker.clone();
        self.check("consumers", move || {
            std::future::ready(checks::consumers(&broker, when_stalled))
        })
    }

    /// Adds a check, or replaces the one of that name. It gives a [`HealthReport`] or a `Result`.
    pub fn check<F>(
        mut self,
        name: impl Into<String>,
        check: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output: Into<HealthReport>> + Send + 'static,
    {
        self.checks.insert(name.into(), Arc::new(move || check().map(Into::into).boxed()));
        self
    }

    /// Leaves a check out: `broker`, say, for an API that should stay in rotation without it.
    pub fn without(mut self, name: &str) -> Self {
        self.checks.remove(name);
        self
    }

    /// How long the checks, which run side by side, may take before they count as down. The default is 5 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Runs every check; the worst wins. Dropping the future drops the checks.
    pub async fn report(&self) -> HealthReport {
        let run = |(name, check): (&String, &Check)| {
            let (name, check, timeout) = (name.clone(), check.clone(), self.timeout);
            async move {
                let checking = AssertUnwindSafe(async { check().await }).catch_unwind();
                let report = match tokio::time::timeout(timeout, checking).await {
                    Ok(Ok(report)) => report,
                    Ok(Err(panic)) => Err::<(), _>(Panicked::new(panic)).into(),
                    Err(_) => HealthReport::new(
                        HealthStatus::Down,
                        format!("{name} did not answer within {timeout:?}"),
                    ),
                };
                (name, report)
            }
        };
        let checks: Vec<_> = self.checks.iter().map(run).collect();
        HealthReport::aggregate(join_all(checks).await)
    }

    /// Whether the service should get traffic: every consumer has subscribed, the shutdown has not
    /// been triggered, and the [report](Self::report) is not down. Dropping the future drops the checks.
    pub async fn is_ready(&self) -> bool {
        let is_starting = self.broker.registry().entries().iter().any(Entry::holds_up_readiness);
        let is_stopping = || self.broker.shutdown().is_triggered();
        !is_starting
            && !is_stopping()
            && self.report().await.status() != HealthStatus::Down
            && !is_stopping()
    }
}

impl fmt::Debug for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Health").field("checks", &self.checks.keys()).finish_non_exhaustive()
    }
}
