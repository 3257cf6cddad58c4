//! A real database as the state of a simulation.

use std::{fmt, sync::Arc, thread, time::Duration};

use parking_lot::Mutex;
use sqlx::{
    AssertSqlSafe, PgConnection, PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tower_rabbitmq::{BoxError, Topology, simulation::Simulation};
use tower_rabbitmq_layers::format::{epoch_millis, now};
use uuid::Uuid;

use crate::migrate;

/// A run takes a second or two, most of it for the relays' looks at the outbox.
const SEEDS: u64 = 30;
const LINGER: Duration = Duration::from_secs(10);

/// Leases, backoffs and schedules go by the database's clock, so that must jump with the run's. A schema
/// that stands before `pg_catalog` in the search path hides its functions.
const SEARCH_PATH: &str = "public,simulated,pg_catalog";
const CLOCK: &str = "
    CREATE SCHEMA simulated;
    CREATE FUNCTION simulated.now() RETURNS timestamptz STABLE LANGUAGE sql
        AS $$ SELECT pg_catalog.now() + current_setting('simulated.lead')::interval $$;
    CREATE FUNCTION simulated.clock_timestamp() RETURNS timestamptz LANGUAGE sql
        AS $$ SELECT pg_catalog.clock_timestamp() + current_setting('simulated.lead')::interval $$";
/// In seconds, since adding days would follow the changes of a time zone.
const SET_CLOCK: &str = "
    SELECT set_config('simulated.lead', ($1 / 1000.0 - extract(epoch FROM pg_catalog.now())) || ' seconds', false)";

/// The database of one run of a [`Simulation`]. Clones share it. The [guide](crate::guide) has an example.
#[derive(Clone)]
pub struct TestDatabase {
    scratch: Arc<Scratch>,
    pools: Arc<Mutex<Vec<PgPool>>>,
}

/// The one database that a simulation makes, anew for each run. Dropping this deletes it.
struct Scratch {
    server: PgConnectOptions,
    name: String,
}

impl TestDatabase {
    /// A simulation of 30 seeds, each of whose runs has a new database on the server at `url`. That is
    /// [migrated](migrate), and then given to `prepare`, which makes your own tables.
    ///
    /// The role needs the right to create databases. The one that `url` names is left as it is.
    ///
    /// # Panics
    /// If `url` is not that of a PostgreSQL.
    #[track_caller]
    pub fn simulation<F, E>(
        url: &str,
        topology: Topology,
        prepare: impl Fn(PgPool) -> F + Send + Sync + 'static,
    ) -> Simulation<Self>
    where
        F: Future<Output = Result<(), E>> + 'static,
        E: Into<BoxError>,
    {
        let server = url.parse().expect("the URL is that of a PostgreSQL");
        let name = format!("tower_rabbitmq_simulation_{}", Uuid::new_v4().simple());
        let (scratch, prepare) = (Arc::new(Scratch { server, name }), Arc::new(prepare));
        let create = move |database: Self| {
            let prepare = prepare.clone();
            async move { prepare(database.create().await?).await.map_err(Into::into) }
        };
        Simulation::new(topology, move || Self { scratch: scratch.clone(), pools: Arc::default() })
            .real_io(create, Self::is_busy)
            .seeds(0..SEEDS)
            .linger(LINGER)
    }

    /// A new pool of ten connections, for one process or a check. On these, `now()` and
    /// `clock_timestamp()` give the time of the run.
    pub fn pool(&self) -> PgPool {
        let Scratch { server, name } = &*self.scratch;
        let options = PgPoolOptions::new()
            .test_before_acquire(false)
            .after_connect(|connection, _| Box::pin(set_clock(connection)))
            .before_acquire(|connection, _| {
                Box::pin(async { set_clock(connection).await.map(|()| true) })
            });
        let database = server.clone().database(name).options([("search_path", SEARCH_PATH)]);
        self.watch(options.connect_lazy_with(database))
    }

    fn watch(&self, pool: PgPool) -> PgPool {
        self.pools.lock().push(pool.clone());
        pool
    }

    /// A pool's size includes the connections that it is opening, or taking back.
    fn is_busy(&self) -> bool {
        self.pools.lock().iter().any(|pool| pool.size() as usize > pool.num_idle())
    }

    async fn create(&self) -> Result<PgPool, BoxError> {
        let server = self.watch(PgPool::connect_lazy_with(self.scratch.server.clone()));
        self.scratch.delete(&server).await?;
        sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {}", self.scratch.name)))
            .execute(&server)
            .await?;
        let pool = self.pool();
        sqlx::raw_sql(CLOCK).execute(&pool).await?;
        migrate(&pool).await?;
        Ok(pool)
    }
}

/// While a connection is lent, the two clocks run at the same speed.
async fn set_clock(connection: &mut PgConnection) -> Result<(), sqlx::Error> {
    sqlx::query(SET_CLOCK).bind(epoch_millis(now())).execute(connection).await.map(drop)
}

impl Scratch {
    async fn delete(&self, server: &PgPool) -> Result<(), sqlx::Error> {
        let statement = format!("DROP DATABASE IF EXISTS {} WITH (FORCE)", self.name);
        sqlx::raw_sql(AssertSqlSafe(statement)).execute(server).await.map(drop)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let delete = || -> Result<(), sqlx::Error> {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async {
                self.delete(&PgPool::connect_lazy_with(self.server.clone())).await
            })
        };
        // This thread may be in a runtime, and then cannot start another.
        if let Ok(Err(error)) = thread::scope(|scope| scope.spawn(delete).join()) {
            tracing::warn!(%error, database = self.name, "the simulation's database is left behind");
        }
    }
}

impl fmt::Debug for TestDatabase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestDatabase").field("name", &self.scratch.name).finish_non_exhaustive()
    }
}
