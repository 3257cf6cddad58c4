//! A real database as the state of a simulation.

use std::{fmt, panic::resume_unwind, sync::Arc, thread};

use parking_lot::Mutex;
use sqlx::{
    AssertSqlSafe, ConnectOptions, Executor, PgConnection, PgPool, RawSql,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tower_rabbitmq::{
    BoxError, Topology,
    simulation::{Remote, Simulation},
};
use tower_rabbitmq_layers::format::{epoch_millis, now};
use uuid::Uuid;

use crate::migrate;

/// A run takes a second or two, most of it for the relays' looks at the outbox.
const SEEDS: u64 = 30;

/// Leases, backoffs and schedules go by the database's clock, so that must jump with the run's. A schema
/// that stands before `pg_catalog` in the search path hides its functions.
const FIND_CLOCK: &str = "SELECT set_config('search_path', current_setting('search_path') || ', simulated, pg_catalog', false)";
const CLOCK: &str = "
    CREATE SCHEMA simulated;
    CREATE FUNCTION simulated.now() RETURNS timestamptz STABLE LANGUAGE sql
        AS $$ SELECT pg_catalog.now() + current_setting('simulated.lead')::interval $$;
    CREATE FUNCTION simulated.clock_timestamp() RETURNS timestamptz LANGUAGE sql
        AS $$ SELECT pg_catalog.clock_timestamp() + current_setting('simulated.lead')::interval $$";
/// In seconds, since adding days would follow the changes of a time zone.
const SET_CLOCK: &str = "
    SELECT set_config('simulated.lead', ($1 / 1000.0 - extract(epoch FROM pg_catalog.now())) || ' seconds', false)";

/// The database of one run of a [`Simulation`]. Clones share it. The [reference](tower_rabbitmq::reference::database#testing-it-under-faults) has an example.
#[derive(Clone)]
pub struct TestDatabase {
    scratch: Arc<Scratch>,
    own: PgPool,
    others: Arc<Mutex<Vec<PgPool>>>,
}

/// The one database that a simulation makes, anew for each run. Dropping this deletes it.
struct Scratch {
    server: PgConnectOptions,
    name: String,
}

impl TestDatabase {
    /// A simulation of 30 seeds, each of whose runs has a new database on the server at `url`. That is
    /// [migrated](migrate), and then given to `prepare`, which makes your own tables. The database that
    /// `url` names is left as it is.
    ///
    /// # Panics
    /// If the server cannot be reached, or the role may not create databases.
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
        let scratch = match Scratch::create(url) {
            Ok(scratch) => Arc::new(scratch),
            Err(error) => panic!("the simulation cannot make its database: {error}"),
        };
        let prepare = Arc::new(prepare);
        let renew = move |database: Self| {
            let prepare = prepare.clone();
            async move {
                database.renew().await?;
                prepare(database.pool().clone()).await.map_err(Into::into)
            }
        };
        let state =
            move || Self { own: scratch.pool(), others: Arc::default(), scratch: scratch.clone() };
        Simulation::new(topology, state).real_io(renew, Self::is_busy).seeds(0..SEEDS)
    }

    /// A new pool of ten connections for the process that has `remote`. It closes when that process ends.
    pub fn pool_for(remote: &Remote<Self>) -> PgPool {
        let pool = remote.with(|database| database.watch(database.scratch.pool()));
        let (ended, closing) = (remote.ended(), pool.clone());
        tokio::spawn(async move {
            ended.await;
            closing.close().await;
        });
        pool
    }

    /// The pool for a check.
    pub fn pool(&self) -> &PgPool {
        &self.own
    }

    fn watch(&self, pool: PgPool) -> PgPool {
        self.others.lock().push(pool.clone());
        pool
    }

    /// A pool's size includes the connections that it is opening, or taking back.
    fn is_busy(&self) -> bool {
        self.others
            .lock()
            .iter()
            .chain([&self.own])
            .any(|pool| pool.size() as usize > pool.num_idle())
    }

    async fn renew(&self) -> Result<(), BoxError> {
        let server = self.watch(PgPool::connect_lazy_with(self.scratch.server.clone()));
        for statement in [self.scratch.deletion(), self.scratch.creation()] {
            statement.execute(&server).await?;
        }
        sqlx::raw_sql(CLOCK).execute(&self.own).await?;
        Ok(migrate(&self.own).await?)
    }
}

/// While a connection is lent, the two clocks run at the same speed.
async fn set_clock(connection: &mut PgConnection) -> Result<(), sqlx::Error> {
    sqlx::query(SET_CLOCK).bind(epoch_millis(now())).execute(connection).await.map(drop)
}

impl Scratch {
    fn create(url: &str) -> Result<Self, sqlx::Error> {
        let name = format!("tower_rabbitmq_simulation_{}", Uuid::new_v4().simple());
        let scratch = Self { server: url.parse()?, name };
        scratch.run_blocking(scratch.creation()).map(|()| scratch)
    }

    fn creation(&self) -> RawSql {
        sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {}", self.name)))
    }

    fn deletion(&self) -> RawSql {
        sqlx::raw_sql(AssertSqlSafe(format!("DROP DATABASE IF EXISTS {} WITH (FORCE)", self.name)))
    }

    fn pool(&self) -> PgPool {
        PgPoolOptions::new()
            .test_before_acquire(false)
            .after_connect(|connection, _| {
                Box::pin(async {
                    connection.execute(FIND_CLOCK).await?;
                    set_clock(connection).await
                })
            })
            .before_acquire(|connection, _| {
                Box::pin(async { set_clock(connection).await.map(|()| true) })
            })
            .connect_lazy_with(self.server.clone().database(&self.name))
    }

    /// It uses no pool, since that would try an absent server again and again, and then report only a timeout.
    fn run_blocking(&self, statement: RawSql) -> Result<(), sqlx::Error> {
        let run = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async {
                statement.execute(&mut self.server.connect().await?).await.map(drop)
            })
        };
        // This thread may be in a runtime, and then cannot start another.
        thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = self.run_blocking(self.deletion()) {
            tracing::warn!(%error, database = self.name, "the simulation's database cannot be deleted");
        }
    }
}

impl fmt::Debug for TestDatabase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestDatabase").field("name", &self.scratch.name).finish_non_exhaustive()
    }
}
