//! Servers that a test starts for itself: a pooler, and a database that crashes.

use std::{
    collections::BTreeMap, fs, os::unix::fs::PermissionsExt, path::Path, process::Command,
    time::SystemTime,
};

use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use tempfile::TempDir;
use tower_rabbitmq_postgres::{Recurring, WorkerExt, schedule};

use crate::*;

on_rabbitmq!(
    everything_works_through_pgbouncer_in_transaction_mode,
    three_replicas_keep_their_promises_through_sigkill_and_database_restarts,
);

/// Under root, a server runs as another user.
fn folder_for_a_server() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    folder
}

async fn through_pgbouncer(direct: &PgPool) -> (PgPool, Process, TempDir) {
    let (folder, options) = (folder_for_a_server(), direct.connect_options());
    let (path, settings) = (folder.path().display(), folder.path().join("pgbouncer.ini"));
    let user = if nix::unistd::geteuid().is_root() { "user = nobody" } else { "" };
    let text = format!(
        "[databases]\n* = host={} port={} user=postgres\n\
        [pgbouncer]\nlisten_port = 6432\nunix_socket_dir = {path}\nauth_type = any\n{user}\n\
        pool_mode = transaction\nserver_round_robin = 1\nignore_startup_parameters = extra_float_digits\n",
        options.get_host(),
        options.get_port(),
    );
    fs::write(&settings, text).unwrap();
    let pooler =
        Process::spawn(tokio::process::Command::new(server("TEST_PGBOUNCER")).arg(settings));
    pooler.err.nth(1, "process up").await.unwrap_or_else(|| panic!("{}", pooler.err.text()));

    // Before version 1.21, PgBouncer does not keep track of named statements.
    let options = (*options).clone().socket(folder.path()).port(6432).statement_cache_capacity(0);
    (PgPool::connect_with(options).await.unwrap(), pooler, folder)
}

async fn everything_works_through_pgbouncer_in_transaction_mode(world: &World) {
    let (direct, _) = empty_database(world).await;
    let (pool, _pooler, _folder) = through_pgbouncer(&direct).await;
    let chatter = async |pool: PgPool| {
        while sqlx::raw_sql("SELECT pg_sleep(0.002)").execute(&pool).await.is_ok() {}
    };
    let _others: tokio::task::JoinSet<_> = (0..4).map(|_| chatter(pool.clone())).collect();
    for _deploy in 0..5 {
        let replicas = async { tokio::try_join!(migrate(&pool), migrate(&pool)) };
        tokio::time::timeout(secs(60), replicas)
            .await
            .expect("it waits for a leaked lock")
            .unwrap();
    }
    let locks = "pg_locks JOIN pg_database ON oid = database WHERE locktype = 'advisory' AND datname = current_database()";
    assert_eq!(count(&direct, locks).await, 0);

    let broker = world.with(Topology::new().queue("q").queue("events").queue("ticks")).await;
    let work = handler(async |transaction: Transaction, body: String| {
        let (mut db, event) =
            (transaction.connection().await?, || Outgoing::to_queue("events", &*body));
        outbox::record(&mut db, event().ordered_by("key")).await?;
        schedule::set(&mut db, &body, SystemTime::now(), event()).await?;
        Ok::<_, sqlx::Error>(Outcome::ack().and_publish(event()))
    });
    world
        .send((0..100).map(|number| Outgoing::to_queue("q", Json(number % 50)).id(number % 50)))
        .await;
    let tick =
        Recurring::new("tick", "* * * * * *", "UTC", Outgoing::to_queue("ticks", "now")).unwrap();
    let supervisor = Supervisor::new(&broker)
        .worker(Worker::new("q", work).database(&pool))
        .task("ticks", outbox::Relay::new(pool.clone(), &broker).recurring(tick).run());
    let running = tokio::spawn(supervisor.run());

    let sent = "routing_key = 'events' AND published_at IS NOT NULL";
    eventually("all are sent", async || rows(&direct, sent).await >= 100).await;
    eventually("it ticks", async || world.depth("ticks").await > 0).await;
    broker.shutdown().trigger();
    running.await.unwrap().unwrap();
    assert_eq!(rows(&direct, "routing_key = 'events'").await, 100);
    assert_eq!(metric("acemq_outbox_database_failures_total", &[&world.name]), 0.0);
}

/// It listens only on a socket in its folder.
struct OwnPostgres(TempDir);

impl OwnPostgres {
    fn start() -> Self {
        let node = Self(folder_for_a_server());
        let options = format!("-c listen_addresses='' -k {}", node.0.path().display());
        assert!(node.control("start").arg(options).status().unwrap().success());
        node
    }

    fn control(&self, action: &str) -> Command {
        let mut script =
            Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/postgres-node"));
        script.arg(action).arg(self.0.path().join("data"));
        script
    }

    fn url(&self) -> String {
        format!("postgres://postgres@localhost:5432/postgres?host={}", self.0.path().display())
    }
}

impl Drop for OwnPostgres {
    fn drop(&mut self) {
        let _ = self.control("stop").status();
    }
}

async fn three_replicas_keep_their_promises_through_sigkill_and_database_restarts(world: &World) {
    let (deposits, accounts, faults) = (size(3000, 20_000), 20, size(6, 12));
    let postgres = OwnPostgres::start();
    let pool =
        PgPoolOptions::new().connect_with(postgres.url().parse::<PgConnectOptions>().unwrap());
    let pool = pool.await.unwrap();
    execute(&pool, "CREATE TABLE accounts (name text PRIMARY KEY, cents bigint)").await;
    let launch = || {
        let mut accounts = example("accounts");
        Process::spawn(
            accounts
                .arg("* * * * * *")
                .env("ACEMQ_URL", &world.url)
                .env("DATABASE_URL", postgres.url()),
        )
    };
    let mut replicas = [(); 3].map(|()| launch());
    let all_consume = async || world.status("deposits").await.is_some_and(|it| it.consumers == 3);

    // Each fault strikes in the middle of its own share of the work. One deposit in five is sent twice.
    let (share, statements) = (deposits / faults, "routing_key = 'statements'");
    for fault in 0..faults {
        eventually("all replicas consume", all_consume).await;
        let before = rows(&pool, statements).await;
        let numbers = fault * share..(fault + 1) * share;
        let copies = numbers.flat_map(|n| std::iter::repeat_n(n, 1 + usize::from(n % 5 == 0)));
        let deposit = |n: usize| json!({"account": (n % accounts).to_string(), "cents": 1});
        world.send(copies.map(|n| order("deposits", deposit(n)).id(n))).await;
        eventually("it gets on", async || rows(&pool, statements).await > before + 20).await;
        if fault % 3 == 1 {
            assert!(postgres.control("crash").status().unwrap().success());
        } else {
            replicas[fault % 3].kill().await;
            replicas[fault % 3] = launch();
        }
    }
    let (total, sent) =
        ((share * faults) as i64, format!("{statements} AND published_at IS NOT NULL"));
    within(secs(400), "all is relayed", async || rows(&pool, &sent).await >= total).await;
    eventually("all replicas consume", all_consume).await;
    world.wait_for_depth("deposits", 0).await;
    for replica in &mut replicas {
        replica.terminate().await;
    }

    let booked: i64 = sqlx::query_scalar("SELECT sum(cents)::bigint FROM accounts")
        .fetch_one(&pool)
        .await
        .unwrap();
    assert_eq!((booked, rows(&pool, statements).await), (total, total));
    assert_eq!(count(&pool, "tower_rabbitmq_schedules").await, accounts as i64);
    assert_eq!(world.depth("deposits.dlq").await + world.depth("deposits.parked").await, 0);

    // A crash may repeat a statement, with its id, and then only before the next one of that account.
    let (mut balances, arrived) = (BTreeMap::new(), world.depth("statements").await);
    for statement in world.take("statements", arrived).await {
        let (account, balance): (String, i64) = serde_json::from_str(text(&statement)).unwrap();
        let id = statement.envelope().id().to_owned();
        let (last, last_id) = balances.insert(account, (balance, id.clone())).unwrap_or_default();
        assert!(
            balance == last + 1 || (balance, &id) == (last, &last_id),
            "{balance} after {last}"
        );
    }
    assert_eq!(balances.values().map(|(balance, _)| balance).sum::<i64>(), total);

    let audits = world.take("audits", world.depth("audits").await).await;
    let ticks: BTreeSet<_> = audits.iter().map(|it| it.envelope().first_seen()).collect();
    let span = ticks.last().unwrap().duration_since(*ticks.first().unwrap()).unwrap();
    let recorded = rows(&pool, "routing_key = 'audits' AND published_at IS NOT NULL").await;
    assert_eq!((ticks.len() as u64, ticks.len() as i64), (span.as_secs() + 1, recorded));
    println!(
        "{total} deposits, {arrived} statements, {} ticks in {} messages",
        ticks.len(),
        audits.len()
    );
}
