//! The outbox, the schedules and the sagas.

use std::time::Duration;

use axum::{
    extract::{Query, State},
    response::Response,
};
use maud::{Markup, html};
use serde::Deserialize;

use super::{
    Page, Shared, Tab,
    parts::{command, counted, empty, not_allowed, text, thousands},
    show,
};
use crate::{
    console::{
        Action, Console,
        actions::{cancel_command, row_command},
        wanted::address,
    },
    database::{Database, Excerpt, Saga},
    failed::Result,
    terminal::{age, command_line, due, flag, route, time},
};

const MOST_ROWS: u32 = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Asked {
    key: String,
    /// What the last action did.
    changed: Option<u64>,
    states: bool,
}

async fn with_the_database(
    console: &Console,
    tab: Tab,
    title: &str,
    content: impl Future<Output = Result<Markup>>,
) -> Response {
    let loading = async {
        let content = match console.site.database {
            Some(_) => content.await?,
            None => empty(
                "No database",
                html! { "Start the console with " code { "--database" } ", or set " code { "DATABASE_URL" } "." },
            ),
        };
        Ok(Page::new(title, html! { h1 { (title) } (content) }))
    };
    show(console, tab, loading).await
}

fn outcome(changed: Option<u64>) -> Markup {
    html! {
        @match changed {
            None => {},
            Some(0) => p.notice role="status" { "Nothing was changed. It has been sent meanwhile, or is about to be tried." },
            Some(_) => p.notice.good role="status" { "Done." },
        }
    }
}

fn rest<T>(Excerpt { rows, total }: &Excerpt<T>) -> Markup {
    html! { @if *total > rows.len() as i64 { p.faint { "These are the first " (rows.len()) " of " (thousands(total.unsigned_abs())) "." } } }
}

/// It takes two clicks: one shows what the second will do.
fn action(
    console: &Console,
    action: Action,
    title: &str,
    (button, address): (&str, String),
    line: &str,
) -> Markup {
    html! {
        details.action {
            summary { (title) }
            @if console.allows(action) {
                form method="post" action=(address) { button.danger[action != Action::OutboxRetry] { (button) } }
            } @else { (not_allowed(action)) }
            (command(line))
        }
    }
}

pub(crate) async fn outbox(State(console): Shared, Query(asked): Query<Asked>) -> Response {
    let content = async {
        let stuck = Database::of(&console.site).await?.stuck_rows(MOST_ROWS).await?;
        Ok(html! {
            (outcome(asked.changed))
            @if stuck.rows.is_empty() { (empty("No row is stuck", html! { "None has failed, and none is over a minute old." })) }
            @else { p { "These rows have failed, or are over a minute old. Once the cause is mended they go out by themselves." } }
            ul.plain { @for row in &stuck.rows { li.card {
                p { strong { "Row " (row.id) } " " (text(&route(&row.exchange, &row.routing_key))) }
                p { (text(&row.why())) }
                p.faint { (age(Some(Duration::from_secs(row.age_seconds)))) " old, refused " (counted(row.attempts.into(), "time")) }
                @if row.last_error.is_some() && !row.is_of_another_virtual_host {
                    (action(&console, Action::OutboxRetry, "Retry", ("Try it now", format!("outbox-retry?id={}", row.id)), &row_command("retry", row.id)))
                }
                @if !row.is_of_another_virtual_host {
                    (action(&console, Action::OutboxDiscard, "Discard", ("Delete it for good", format!("outbox-discard?id={}", row.id)), &row_command("discard", row.id)))
                }
            } } }
            (rest(&stuck))
            (command("tower-rabbitmq outbox"))
        })
    };
    with_the_database(&console, Tab::Outbox, "Outbox", content).await
}

fn key_form(key: &str, hint: &str) -> Markup {
    html! {
        form.search role="search" {
            input type="search" name="key" value=(key) aria-label=(hint) placeholder=(hint);
            button { "Find" }
        }
    }
}

pub(crate) async fn schedules(State(console): Shared, Query(asked): Query<Asked>) -> Response {
    let content = async {
        let part = asked.key.trim();
        let schedules = Database::of(&console.site).await?.schedules(part, MOST_ROWS).await?;
        Ok(html! {
            (outcome(asked.changed))
            (key_form(part, "Part of a key"))
            @if schedules.rows.is_empty() { (empty("Nothing is scheduled", html! { "A saga's timers are shown with the saga." })) }
            ul.plain { @for it in &schedules.rows { li.card {
                p { strong { (text(&it.key)) } " " span.badge.bad[it.due_in_seconds < -60] { (due(it.due_in_seconds)) } }
                p.faint { (time(it.due)) ", " (text(&it.what())) }
                @if it.rule.is_none() {
                    (action(&console, Action::SchedulesCancel, "Cancel", ("Delete it for good", address("schedules-cancel", [("key", &*it.key)])), &cancel_command(&it.key)))
                }
            } } }
            (rest(&schedules))
            (command(&command_line("schedules", None, &Vec::from_iter((!part.is_empty()).then(|| flag("key", part))))))
        })
    };
    with_the_database(&console, Tab::Schedules, "Schedules", content).await
}

pub(crate) async fn sagas(
    State(console): Shared,
    Query(Asked { key, states, .. }): Query<Asked>,
) -> Response {
    let content = async {
        let key = key.trim();
        let sagas = if key.is_empty() {
            Vec::new()
        } else {
            Database::of(&console.site).await?.sagas(key, None).await?
        };
        Ok(html! {
            (key_form(key, "An instance's key"))
            @if key.is_empty() { (empty("Find an instance", html! { "Give its whole key, such as the number of an order." })) }
            @else if sagas.is_empty() { (empty("No saga has this key", html! { "An instance is forgotten some time after it has ended." })) }
            @for saga in &sagas { (timeline(saga, states)) }
            @if !sagas.is_empty() && !states { p { a.button href=(address("sagas", [("key", key), ("states", "true")])) { "Show the states" } } }
            @if !key.is_empty() { (command(&command_line("saga", Some(key), &[]))) }
        })
    };
    with_the_database(&console, Tab::Sagas, "Sagas", content).await
}

fn timeline(saga: &Saga, shows_states: bool) -> Markup {
    html! {
        h2 { (text(&saga.name)) " " code { (text(&saga.key)) } " " span.badge { (saga.status) } }
        @if saga.held > 0 { p.notice { "It holds " (counted(saga.held.unsigned_abs(), "message")) " that came too early." } }
        @if saga.earlier > 0 { p.faint { (counted(saga.earlier.unsigned_abs(), "earlier message")) " left out." } }
        ol.timeline {
            @for entry in &saga.journal { li {
                p { strong { (text(&entry.message_type)) } " " @if entry.is_late { span.badge.warn { "late" } } }
                p.faint { (time(entry.handled)) " · " code { (text(&entry.message_id)) } }
                @if let Some(state) = entry.state.as_ref().filter(|_| shows_states) { pre.body { (text(state)) } }
            } }
            @for (name, due) in &saga.timers { li.pending {
                p { "Timer " strong { (text(name)) } }
                p.faint { "due at " (time(*due)) }
            } }
        }
    }
}
