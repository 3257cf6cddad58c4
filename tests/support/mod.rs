//! What the test binaries share.
#![allow(dead_code, unreachable_pub, unused_imports, unused_macros)]

pub mod alerts;
pub mod ledger;
pub mod logs;
pub mod metric_names;
pub mod node;
pub mod operator;
pub mod process;
pub mod proxy;
pub mod raw;
pub mod results;
pub mod scripted;
pub mod world;

use std::{sync::LazyLock, time::Duration};

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
pub use scripted::*;
use tower::ServiceBuilder;
use tower_rabbitmq::*;
pub use world::*;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn once() -> RetryPolicy {
    RetryPolicy::fixed(1, secs(1))
}

/// The size of a test: the second under `scripts/test --long`.
pub fn size(short: usize, long: usize) -> usize {
    if std::env::var_os("TEST_LONG").is_some() { long } else { short }
}

pub fn server(variable: &str) -> String {
    std::env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} is not set: run this test through scripts/test"))
}

/// The README's stack.
pub fn full_stack(
    policy: RetryPolicy,
    concurrency: usize,
    inner: impl Stack + Clone,
) -> impl Stack + Clone {
    ServiceBuilder::new()
        .layer(DeadLetterLayer::new())
        .layer(ParkLayer::new())
        .layer(RetryRungLayer::new(policy))
        .concurrency_limit(concurrency)
        .layer(DrainGuardLayer::new())
        .service(inner)
}

pub fn text(message: &Message) -> &str {
    std::str::from_utf8(message.body()).unwrap()
}

/// For state that nothing announces, such as a real queue's depth. On a paused clock it allows only
/// seconds, so that no later timer can hide a lost wake-up.
pub async fn eventually(what: &str, holds: impl AsyncFnMut() -> bool) {
    within(secs(10), what, holds).await;
}

/// As `eventually`, for what takes up to `limit` by design.
pub async fn within(limit: Duration, what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let is_paused = tokio::runtime::Handle::current().runtime_flavor()
        == tokio::runtime::RuntimeFlavor::CurrentThread;
    let polling = async {
        let mut pause = ms(10);
        while !holds().await {
            tokio::time::sleep(pause).await;
            pause = pause.mul_f32(1.2).min(ms(200));
        }
    };
    // A real broker may be slow for reasons that are not the test's.
    tokio::time::timeout(if is_paused { limit } else { limit + secs(190) }, polling)
        .await
        .unwrap_or_else(|_| panic!("never happened: {what}"));
}

pub async fn next_event(events: &mut Events, wanted: impl Fn(&Event) -> bool) -> Event {
    loop {
        let event = events.recv().await.unwrap();
        if wanted(&event) {
            return event;
        }
    }
}

static PROMETHEUS: LazyLock<PrometheusHandle> =
    LazyLock::new(|| PrometheusBuilder::new().install_recorder().unwrap());

pub fn prometheus() -> &'static PrometheusHandle {
    &PROMETHEUS
}

/// The sum of the series of `name` that have all these label values. Tests share the recorder, so
/// one of the values should be [`World::unique`].
pub fn metric(name: &str, label_values: &[&str]) -> f64 {
    let page = prometheus().render();
    let series = page.lines().filter(|line| line.starts_with(&format!("{name}{{")));
    let series = series
        .filter(|line| label_values.iter().all(|value| line.contains(&format!("\"{value}\""))));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

/// Runs each `async fn(&World)` on the memory broker, under paused time, and on RabbitMQ.
macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod memory {$(
            #[tokio::test(start_paused = true)]
            async fn $test() {
                $crate::support::World::memory().run(super::$test).await;
            }
        )*}
        $crate::support::on_rabbitmq!($($test),*);
    };
}

macro_rules! on_rabbitmq {
    (@$module:ident $($test:ident),* $(,)?) => {
        mod $module {$(
            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs RabbitMQ: run scripts/test"]
            async fn $test() {
                $crate::support::World::rabbitmq().await.run(super::$test).await;
            }
        )*}
    };
    ($($test:ident),* $(,)?) => { $crate::support::on_rabbitmq!(@rabbitmq $($test),*); };
}

pub(crate) use {on_both, on_rabbitmq};
