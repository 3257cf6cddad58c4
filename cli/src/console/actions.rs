//! What the buttons do. Each is logged, and leads to a page that can be loaded again with no effect.

use std::{num::NonZeroU32, sync::Arc};

use axum::{
    Form,
    extract::{Query, State},
    response::{Redirect, Response},
};
use serde::Deserialize;

use super::{
    Action, Console,
    job::Work,
    log,
    pages::{self, Tab},
    wanted::{Wanted, address},
};
use crate::{
    database::Database,
    failed::{Exit, Failed, Result},
    terminal::command_line,
};

type Shared = State<Arc<Console>>;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Pace {
    rate: String,
}

#[derive(Deserialize)]
pub(super) struct Row {
    id: i64,
}

#[derive(Deserialize)]
pub(super) struct Key {
    key: String,
}

pub(super) fn row_command(verb: &str, id: i64) -> String {
    command_line(&format!("outbox {verb}"), Some(&id.to_string()), &[])
}

pub(super) fn cancel_command(key: &str) -> String {
    command_line("schedules cancel", Some(key), &[])
}

pub(super) async fn scan(State(console): Shared, Query(wanted): Query<Wanted>) -> Response {
    pages::lead_on(
        &console,
        Tab::Queues,
        console.start(Work::Scan, wanted).await.map(|()| Redirect::to("job")),
    )
}

pub(super) async fn replay(
    State(console): Shared,
    Query(wanted): Query<Wanted>,
    Form(Pace { rate }): Form<Pace>,
) -> Response {
    let starting = async {
        console.require(Action::Replay)?;
        let rate =
            Some(rate.trim()).filter(|it| !it.is_empty()).map(str::parse::<NonZeroU32>).transpose();
        let rate = rate.map_err(|_| {
            Failed::bad_input("the rate must be a whole number of messages a second, from 1 up")
        })?;
        console.start(Work::Replay { rate }, wanted).await.map(|()| Redirect::to("job"))
    };
    pages::lead_on(&console, Tab::Queues, starting.await)
}

/// It names its job, so that a page which was left open cannot stop a later one.
pub(super) async fn stop(State(console): Shared, Query(Row { id }): Query<Row>) -> Redirect {
    if let Some(job) = console
        .job
        .lock()
        .as_ref()
        .filter(|job| job.number == id.unsigned_abs() && job.is_running())
    {
        log(&format!("asked to stop: {}", job.command));
        job.stop();
    }
    Redirect::to("job")
}

pub(super) async fn retry_row(State(console): Shared, Query(Row { id }): Query<Row>) -> Response {
    let changing =
        async { console.database_for(Action::OutboxRetry).await?.retry_rows(&[id]).await };
    pages::lead_on(
        &console,
        Tab::Outbox,
        conclude(changing.await, &row_command("retry", id), "outbox"),
    )
}

pub(super) async fn discard_row(State(console): Shared, Query(Row { id }): Query<Row>) -> Response {
    let changing =
        async { console.database_for(Action::OutboxDiscard).await?.discard_rows(&[id]).await };
    pages::lead_on(
        &console,
        Tab::Outbox,
        conclude(changing.await, &row_command("discard", id), "outbox"),
    )
}

pub(super) async fn cancel_schedule(
    State(console): Shared,
    Query(Key { key }): Query<Key>,
) -> Response {
    let keys = [key];
    let changing = async {
        console.database_for(Action::SchedulesCancel).await?.cancel_schedules(&keys).await
    };
    pages::lead_on(
        &console,
        Tab::Schedules,
        conclude(changing.await, &cancel_command(&keys[0]), "schedules"),
    )
}

fn conclude(changed: Result<u64>, command: &str, page: &str) -> Result<Redirect> {
    match &changed {
        Ok(count) => log(&format!("changed {count}: {command}")),
        Err(Failed(_, why)) => log(&format!("failed ({why}): {command}")),
    }
    Ok(Redirect::to(&address(page, [("changed", &*changed?.to_string())])))
}

impl Console {
    fn require(&self, action: Action) -> Result<()> {
        let why =
            || format!("this console may not do that; start it with --allow {}", action.name());
        self.allows(action).then_some(()).ok_or_else(|| Failed(Exit::Refused, why()))
    }

    async fn database_for(&self, action: Action) -> Result<Database> {
        self.require(action)?;
        Database::of(&self.site).await
    }
}
