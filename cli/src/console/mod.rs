//! `console`: the command's answers as pages, on loopback. The pages need no script.

mod actions;
mod demo;
mod guard;
mod job;
mod pages;
mod snapshot;
mod wanted;

use std::{
    io::{self, Write},
    net::Ipv4Addr,
    sync::{Arc, OnceLock},
};

use axum::{
    Router,
    http::header::CONTENT_TYPE,
    middleware,
    routing::{get, post},
};
use clap::{Args, ValueEnum};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tower_rabbitmq::{Broker, Shutdown};
use uuid::Uuid;

use self::{job::Job, snapshot::Snapshot};
use crate::{
    args::Places,
    doctor::Family,
    failed::{Exit, Failed, Result},
    session::{Session, Site},
    terminal::note,
};

/// Without these, a command that is copied from a page would act on another broker or database. The URLs may hold
/// passwords, so words stand in for them.
static FLAGS_OF_THE_CONSOLE: OnceLock<String> = OnceLock::new();

#[derive(Args)]
pub(crate) struct Options {
    /// The queues to show, if there is no management API to list them
    queues: Vec<String>,
    /// What it may change; by default nothing
    #[arg(long, value_name = "ACTIONS", value_delimiter = ',')]
    allow: Vec<Action>,
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// Show an example shop that runs in this process, and needs no server
    #[arg(long, conflicts_with = "queues")]
    demo: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Action {
    Replay,
    OutboxRetry,
    OutboxDiscard,
    SchedulesCancel,
}

struct Console {
    site: Site,
    /// The hosts and the virtual host.
    place: (String, String),
    broker: Broker,
    queues: Vec<String>,
    allowed: Vec<Action>,
    /// The latest. Reading a queue hides its messages, so only one runs at a time.
    job: Mutex<Option<Arc<Job>>>,
    snapshot: Mutex<Option<Arc<Snapshot>>>,
}

pub(crate) async fn run(places: Places, options: Options) -> Result<Exit> {
    let shutdown = Shutdown::on_signal()?;
    FLAGS_OF_THE_CONSOLE.get_or_init(|| {
        let flags = [
            ("--url BROKER_URL ", places.url.is_some() || options.demo),
            ("--management API_URL ", places.management.is_some()),
            ("--database DATABASE_URL ", places.database != std::env::var("DATABASE_URL").ok()),
        ];
        flags.into_iter().filter_map(|(flag, is_given)| is_given.then_some(flag)).collect()
    });
    let (site, queues, allowed) = match options.demo {
        true => (
            demo::open_shop(&shutdown).await?,
            demo::QUEUES.map(str::to_owned).into(),
            vec![Action::Replay],
        ),
        false => (Site::named_by(places)?, options.queues, options.allow),
    };
    let broker = site.connect(&shutdown, note).await?.broker;
    let (job, snapshot) = Default::default();
    let console =
        Arc::new(Console { place: site.place()?, site, broker, queues, allowed, job, snapshot });
    // A wrong login or name is better told here than on a page.
    console.families(&console.session()).await?;

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port)).await;
    let listener = listener.map_err(|error| {
        Failed::because(format_args!("cannot listen on port {}: {error}", options.port))
    })?;
    let token = secret_token()?;
    let (host, virtual_host) = &console.place;
    note(&format!(
        "showing the virtual host {virtual_host:?} on {host}; keep this address to yourself"
    ));
    writeln!(io::stdout(), "http://{}/{token}/", listener.local_addr()?)?;

    tokio::select! {
        served = axum::serve(listener, router(console.clone(), token)) => served?,
        () = shutdown.draining() => {}
    }
    let job = console.job.lock().clone();
    if let Some(job) = job {
        job.stop();
        job.ended().await;
    }
    console.broker.close().await?;
    Ok(Exit::Done)
}

/// The library's ids come from a generator in the process, and this from the system's.
fn secret_token() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(Failed::because)?;
    Ok(Uuid::from_bytes(bytes).simple().to_string())
}

/// Every page is at one level under the token, so that links can be relative.
fn router(console: Arc<Console>, token: String) -> Router {
    let style = async || ([(CONTENT_TYPE, "text/css")], include_str!("style.css"));
    Router::new()
        .route("/{token}/", get(pages::overview))
        .route("/{token}/queue", get(pages::queue))
        .route("/{token}/messages", get(pages::messages))
        .route("/{token}/message", get(pages::message))
        .route("/{token}/job", get(pages::job))
        .route("/{token}/outbox", get(pages::outbox))
        .route("/{token}/schedules", get(pages::schedules))
        .route("/{token}/sagas", get(pages::sagas))
        .route("/{token}/style.css", get(style))
        .route("/{token}/scan", post(actions::scan))
        .route("/{token}/replay", post(actions::replay))
        .route("/{token}/stop", post(actions::stop))
        .route("/{token}/outbox-retry", post(actions::retry_row))
        .route("/{token}/outbox-discard", post(actions::discard_row))
        .route("/{token}/schedules-cancel", post(actions::cancel_schedule))
        .fallback(pages::not_found)
        .layer(middleware::from_fn_with_state(Arc::<str>::from(token), guard::admit))
        .with_state(console)
}

impl Console {
    /// For one page, which then sees the broker as it is now.
    fn session(&self) -> Session {
        self.site.session(self.broker.clone(), note)
    }

    async fn families(&self, session: &Session) -> Result<Vec<Family>> {
        if self.site.management.is_none() && !self.queues.is_empty() {
            let mut families = Vec::new();
            for name in &self.queues {
                families.push(session.family_named(name).await?);
            }
            return Ok(families);
        }
        let mut families = session.doctor()?.families(&self.broker).await?;
        families.retain(|it| self.queues.is_empty() || self.queues.contains(&it.name));
        Ok(families)
    }

    async fn family(&self, session: &Session, name: &str) -> Result<Family> {
        let found = self.families(session).await?.into_iter().find(|it| it.name == name);
        found.ok_or_else(|| Failed(Exit::NoSuchQueue, format!("there is no queue {name:?}")))
    }

    fn allows(&self, action: Action) -> bool {
        self.allowed.contains(&action)
    }
}

impl Action {
    fn name(self) -> String {
        self.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default()
    }
}

/// Writes a line of the record of what was done.
fn log(what: &str) {
    note(&format!("{:.0} {what}", jiff::Timestamp::now()));
}
