//! Finds a safe rung for a copy, and makes sure of the way back from it.
//!
//! The broker writes each declaration of a binding to its store of metadata, and closes the connection
//! if that store has stalled. So a copy seldom declares anything, and then on the publishing connection.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    consumer::{Context, check::may_have_exchange},
    link::{
        declaring::declare_available,
        rungs::{declare_rung, find_rung},
    },
    topology::{
        Queue,
        rung::{declare_inlet, inlet_of, keeps_keys},
    },
    transport::Connection,
    wire::{Error, ErrorKind, Result},
};

/// AMQP cannot look for a binding. A safe rung keeps its messages while that is missing, so it is
/// enough to declare it again this often.
const BIND_AGAIN_AFTER: Duration = Duration::from_secs(5 * 60);
/// The broker logs each search that fails, so copies that come together share one.
const SEARCH_AGAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(in crate::consumer) struct Rung {
    pub(super) name: String,
    /// Whether it is entered through the exchange of the same name.
    pub(super) has_inlet: bool,
    keeps_keys: bool,
}

#[derive(Default)]
pub(in crate::consumer) struct Rungs {
    found: Mutex<BTreeMap<Duration, Rung>>,
    last_bound: Mutex<Option<Instant>>,
    /// OpenDelivery while the broker is asked anything.
    last_search: tokio::sync::Mutex<Option<Search>>,
}

struct Search {
    delay: Duration,
    may_declare: bool,
    began: Instant,
    result: Result<Rung>,
}

impl Rungs {
    pub(in crate::consumer) fn forget(&self) {
        self.found.lock().clear();
    }

    pub(in crate::consumer) fn note_bound(&self) {
        *self.last_bound.lock() = Some(Instant::now());
    }

    pub(super) fn found(&self, delay: Duration) -> Option<Rung> {
        self.found.lock().get(&delay).cloned()
    }
}

/// The rung for `delay`, with its binding back to the queue. `is_missing` says that a copy has just found
/// the remembered one gone, so that it is looked for again.
pub(super) async fn rung(
    context: &Context,
    delay: Duration,
    may_declare: bool,
    is_missing: bool,
) -> Result<Rung> {
    let asked = Instant::now();
    let mut last = context.rungs.last_search.lock().await;
    let is_alike = |it: &&Search| (it.delay, it.may_declare) == (delay, may_declare);
    match last.as_ref().filter(is_alike) {
        Some(Search { began, result: Err(error), .. })
            if asked < *began + SEARCH_AGAIN_AFTER && error.kind() != ErrorKind::Connection =>
        {
            return Err(error.clone());
        }
        // No copy relies on a search that began before it came.
        Some(Search { began, result, .. }) if asked < *began => return result.clone(),
        _ => {}
    }
    let began = Instant::now();
    if is_missing {
        context.rungs.found.lock().remove(&delay);
    }
    let result = search(context, delay, may_declare).await;
    last.insert(Search { delay, may_declare, began, result }).result.clone()
}

async fn search(context: &Context, delay: Duration, may_declare: bool) -> Result<Rung> {
    let connection = &*context.broker.consuming().current()?;
    let rung = match context.rungs.found(delay) {
        Some(rung) => rung,
        None if may_declare => {
            make_rung(context, &*declaring_connection(context).await?, delay).await?
        }
        None => {
            let wanted = context.side_queues().safe_rung(delay);
            let queue = find_rung(connection, &wanted, context.options.accepts_lossy_rungs).await?;
            let has_inlet = may_use_inlet_of(context, &queue)
                && may_have_exchange(connection, &queue.name).await?;
            note_rung(context, delay, queue, has_inlet)
        }
    };
    ensure_way_back(context, connection, &rung).await?;
    Ok(rung)
}

pub(in crate::consumer) async fn make_rung(
    context: &Context,
    connection: &dyn Connection,
    delay: Duration,
) -> Result<Rung> {
    let wanted = context.side_queues().safe_rung(delay);
    let accepted = match context.options.accepts_lossy_rungs {
        true => find_rung(connection, &wanted, true).await.ok(),
        false => None,
    };
    let queue = match accepted {
        Some(queue) => queue,
        None => declare_rung(connection, &wanted).await?,
    };
    let has_inlet = may_use_inlet_of(context, &queue);
    if has_inlet {
        declare_available(connection, &declare_inlet(&queue.name, &queue.name)).await?;
    }
    Ok(note_rung(context, delay, queue, has_inlet))
}

fn may_use_inlet_of(context: &Context, rung: &Queue) -> bool {
    context.side_queues().keeps_keys && keeps_keys(rung)
}

fn note_rung(context: &Context, delay: Duration, queue: Queue, has_inlet: bool) -> Rung {
    let rung = Rung { keeps_keys: keeps_keys(&queue), name: queue.name, has_inlet };
    context.rungs.found.lock().insert(delay, rung.clone());
    rung
}

async fn ensure_way_back(
    context: &Context,
    connection: &dyn Connection,
    rung: &Rung,
) -> Result<()> {
    let (exchange, steps) = if rung.keeps_keys {
        (inlet_of(&context.side.source), context.side.declare_inlet().into())
    } else {
        (context.side.retry_exchange().to_owned(), context.side.declare_return_binding())
    };
    let exists = may_have_exchange(connection, &exchange).await?;
    let is_recent =
        context.rungs.last_bound.lock().is_some_and(|at| at.elapsed() < BIND_AGAIN_AFTER);
    if !context.options.declare || (exists && is_recent) {
        let missing = || {
            Error::new(ErrorKind::NotFound, format_args!("the exchange {exchange:?} is missing"))
        };
        return if exists { Ok(()) } else { Err(missing()) };
    }
    context.rungs.note_bound();
    // Only its own connection may bind an exclusive queue.
    if context.control.facts().is_exclusive() {
        return declare_available(connection, &steps).await;
    }
    declare_available(&*declaring_connection(context).await?, &steps).await
}

/// A blocked connection would not answer, and the copy could not be sent on it either.
pub(super) async fn declaring_connection(context: &Context) -> Result<Arc<dyn Connection>> {
    let connection = context.broker.outbound().link.connected().await?;
    match connection.status().read(|status| status.blocked.clone()) {
        Some(reason) => {
            Err(Error::connection(format_args!("the broker is blocking publishers: {reason}")))
        }
        None => Ok(connection),
    }
}
