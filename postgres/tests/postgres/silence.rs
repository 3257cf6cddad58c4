//! A database link that goes silent, and an outbox that does not move.

use metrics_exporter_prometheus::PrometheusBuilder;
use sqlx::{PgPool, postgres::PgPoolOptions};
use tower_rabbitmq::*;
use tower_rabbitmq_postgres::{PgStore, outbox};

use crate::{
    count, database, effectful, execute, record,
    support::{
        alerts::Scrapes,
        proxy::{Link, Proxy},
        *,
    },
};

on_rabbitmq!(
    a_consumer_names_a_silent_store_and_goes_on_over_a_new_link,
    a_relay_says_that_its_database_is_silent_and_goes_on_over_a_new_link,
    a_relay_says_that_rows_have_waited_long,
);

/// A pool of one, so that a connection which is never given back stops everything.
pub(crate) async fn through_a_proxy(pool: &PgPool) -> (Proxy, PgPool) {
    let options = (*pool.connect_options()).clone();
    let proxy = Proxy::to(&format!("{}:{}", options.get_host(), options.get_port())).await;
    let port = proxy.address.rsplit_once(':').unwrap().1.parse().unwrap();
    let pool = PgPoolOptions::new().max_connections(1).test_before_acquire(false);
    (proxy, pool.connect_with(options.port(port)).await.unwrap())
}

async fn a_consumer_names_a_silent_store_and_goes_on_over_a_new_link(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let (proxy, far) = through_a_proxy(&pool).await;
    let broker = world.with_queue(&once()).await;
    let consumer = consume(&broker, effectful(PgStore::new(far), service));
    proxy.set(Link::Silent);
    world.send_numbers("q", 1).await;
    degraded_with(&Health::new(&broker), &["the deduplication store"]).await;

    proxy.set(Link::Up);
    calls.next().await.ack().settlement().await;
    assert_eq!(count(&pool, "effects").await, 1);
    consumer.stop().await;
}

async fn a_relay_says_that_its_database_is_silent_and_goes_on_over_a_new_link(world: &World) {
    let (pool, broker) = (database(world).await, world.with_queue(&once()).await);
    let (proxy, far) = through_a_proxy(&pool).await;
    proxy.set(Link::Silent);
    record(&pool, [Outgoing::to_queue("q", "row")]).await;
    tokio::spawn(outbox::Relay::new(far, &broker).run());
    let health = Health::new(&broker);
    degraded_with(&health, &["outbox", "database"]).await;

    proxy.set(Link::Up);
    world.wait_for_depth("q", 1).await;
    eventually("health is up", async || health.report().await.status() == HealthStatus::Up).await;
}

async fn a_relay_says_that_rows_have_waited_long(world: &World) {
    let (pool, broker) = (database(world).await, world.with_queue(&once()).await);
    record(&pool, [Outgoing::to_queue("missing", "row")]).await;
    execute(&pool, "UPDATE tower_rabbitmq_outbox SET created_at = now() - interval '1 hour'").await;
    tokio::spawn(outbox::Relay::new(pool.clone(), &broker).run());
    degraded_with(&Health::new(&broker), &["outbox", "row 1 has waited", "missing"]).await;
    assert_eq!(metric("acemq_outbox_backlog", &[&world.name]), 1.0);
    assert!(metric("acemq_outbox_oldest_age", &[&world.name]) >= 3600.0);
}

/// The database keeps real time, so each scrape is taken as soon as the relay has done some more.
#[tokio::test]
#[ignore = "needs PostgreSQL and promtool: run scripts/test"]
async fn the_alerts_of_the_outbox_fire_under_their_faults_alone() {
    let old_row = "INSERT INTO tower_rabbitmq_outbox (exchange, routing_key, properties, body, attempts, created_at)
        VALUES ('', 'missing', '{}', '', 10, now() - interval '1 hour')";
    let stranded = "INSERT INTO tower_rabbitmq_schedules VALUES ('key', 'gone', now() - interval '1 hour', '', 'q', '{}', '', true)";
    let no_access = "ALTER TABLE tower_rabbitmq_relays ADD CHECK (false)";
    for (fault, alerts) in [
        ("SELECT", &[][..]),
        (old_row, &["OutboxRowsWaiting"]),
        (stranded, &["SchedulesOverdue"]),
        (no_access, &["OutboxDatabaseFailing"]),
    ] {
        let recorder = PrometheusBuilder::new().build_recorder();
        let _recording = metrics::set_default_local_recorder(&recorder);
        let world = World::memory();
        let (pool, broker) = (database(&world).await, world.with_queue(&once()).await);
        execute(&pool, fault).await;
        let relay = tokio::spawn(outbox::Relay::new(pool.clone(), &broker).interval(ms(10)).run());

        if [old_row, stranded].contains(&fault) {
            degraded_with(&Health::new(&broker), &[]).await;
        }

        let mut scrapes = Scrapes::default();
        for _ in 0..16 {
            let counters = || {
                let page = recorder.handle().render();
                let lines = page
                    .lines()
                    .filter(|it| it.starts_with("acemq_outbox") && it.contains("_total{"));
                lines
                    .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
                    .sum::<u64>()
            };
            let before = counters();
            record(&pool, [Outgoing::to_queue("q", "row")]).await;
            eventually("the relay tries", async || counters() > before).await;
            scrapes.scrape(&recorder);
        }
        relay.abort();
        scrapes.assert_fired(alerts);
    }
}
