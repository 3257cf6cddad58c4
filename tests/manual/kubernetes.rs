//! The times in `docs/kubernetes.yaml`, against those that the library takes with the manifest's settings.

use std::{future::pending, time::Duration};

use tokio::time::Instant;
use tower_rabbitmq::{HealthReport, MemoryBroker, Settings, Shutdown};
use tower_rabbitmq_layers::driver::{CHANNEL_CLOSE, Stage, reached};

const MANIFEST: &str = include_str!("../../docs/kubernetes.yaml");

/// The text after the first line that has `key`, up to the next line that is indented no further.
fn block(key: &str) -> String {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let mut lines = MANIFEST.lines().skip_while(|line| line.trim() != key);
    let head = lines.next().unwrap();
    lines.take_while(|line| indent(line) > indent(head)).collect::<Vec<_>>().join("\n")
}

fn number(block: &str, key: &str) -> u32 {
    let value = block.lines().find_map(|line| line.trim().strip_prefix(key)).unwrap();
    value.trim_matches([':', ' ', '"']).parse().unwrap()
}

fn seconds(block: &str, key: &str) -> Duration {
    Duration::from_secs(number(block, key).into())
}

fn variable(name: &str) -> u32 {
    number(&block(&format!("- name: {name}")), "value")
}

fn settings(memory: &MemoryBroker) -> Settings {
    let names =
        ["ACEMQ_CONSUMER__SHUTDOWN_TIMEOUT", "ACEMQ_CONNECTION_TIMEOUT", "ACEMQ_HEALTH__TIMEOUT"];
    let variables = names.map(|name| (name, variable(name).to_string()));
    Settings::from_vars(variables).unwrap().with_url(memory.url())
}

/// From a probe's first failure to the one at which Kubernetes kills the container.
fn patience_of(probe: &str) -> Duration {
    let probe = block(probe);
    seconds(&probe, "periodSeconds") * (number(&probe, "failureThreshold") - 1)
}

async fn time(work: impl Future) -> Duration {
    let start = Instant::now();
    work.await;
    start.elapsed()
}

#[tokio::test(start_paused = true)]
async fn neither_the_grace_period_nor_the_liveness_probe_cuts_a_drain_short() {
    let shutdown = settings(&MemoryBroker::new()).shutdown().build();
    shutdown.trigger();
    // After the last stage, the connections get as long to close as the channels had.
    let longest_drain = time(reached(&shutdown, Stage::Closed)).await + CHANNEL_CLOSE;

    let pre_stop = seconds(&block("preStop:"), "seconds");
    assert!(seconds(MANIFEST, "terminationGracePeriodSeconds") > pre_stop + longest_drain);
    assert!(patience_of("livenessProbe:") > longest_drain);
}

#[tokio::test(start_paused = true)]
async fn readiness_answers_before_its_probe_times_out() {
    let memory = MemoryBroker::new();
    let settings = settings(&memory);
    let broker = settings.broker().connect(&Shutdown::new()).await.unwrap();
    let health = settings.health(&broker).check("silent", pending::<HealthReport>);

    let slowest_answer = time(async { assert!(!health.is_ready().await) }).await;
    assert!(seconds(&block("readinessProbe:"), "timeoutSeconds") > slowest_answer);
}

#[tokio::test(start_paused = true)]
async fn the_startup_probe_outlasts_the_first_connect() {
    let memory = MemoryBroker::new();
    memory.set_reachable(false);
    let shutdown = Shutdown::new();
    let connecting = settings(&memory).broker().connect(&shutdown);
    let tries = time(async { connecting.await.unwrap_err() }).await;

    // The memory broker refuses at once, where a real one may use up the timeout of the last try.
    let last_try = Duration::from_secs(variable("ACEMQ_CONNECTION_TIMEOUT").into());
    let connections = 2;
    assert!(patience_of("startupProbe:") > (tries + last_try) * connections);
}
