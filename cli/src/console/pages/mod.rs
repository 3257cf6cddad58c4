//! The pages. Loading one changes nothing. maud escapes every text that is put into one.

mod database;
mod job;
mod messages;
mod parts;
mod queues;

use std::{sync::Arc, time::Duration};

use axum::{
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Redirect, Response},
};
use maud::{DOCTYPE, Markup, html};
use tokio::time::timeout;

use self::parts::text;
pub(super) use self::{
    database::{outbox, sagas, schedules},
    job::job,
    messages::{message, messages},
    queues::{overview, queue},
};
use super::Console;
use crate::failed::{Exit, Failed, Result};

/// A call to the broker would wait through a whole outage.
const LONGEST_LOAD: Duration = Duration::from_secs(45);

type Shared = State<Arc<Console>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tab {
    Queues,
    Outbox,
    Schedules,
    Sagas,
}

const TABS: [(Tab, &str, &str); 4] = [
    (Tab::Queues, "./", "Queues"),
    (Tab::Outbox, "outbox", "Outbox"),
    (Tab::Schedules, "schedules", "Schedules"),
    (Tab::Sagas, "sagas", "Sagas"),
];

struct Page {
    title: String,
    content: Markup,
    /// After how many seconds it loads itself again.
    refresh: Option<u32>,
    is_of_the_job: bool,
}

impl Page {
    fn new(title: impl Into<String>, content: Markup) -> Self {
        Self { title: title.into(), content, refresh: None, is_of_the_job: false }
    }
}

pub(super) async fn not_found(State(console): Shared) -> Response {
    trouble(&console, Tab::Queues, &Failed(Exit::NoSuchQueue, "there is no such page".to_owned()))
}

/// The answer to an action.
pub(super) fn lead_on(console: &Console, tab: Tab, result: Result<Redirect>) -> Response {
    result.map_or_else(|failed| trouble(console, tab, &failed), IntoResponse::into_response)
}

async fn show(
    console: &Console,
    tab: Tab,
    loading: impl Future<Output = Result<Page>>,
) -> Response {
    let no_answer = |_| {
        Err(Failed::because(format_args!(
            "there was no answer within {LONGEST_LOAD:?}; is the broker up?"
        )))
    };
    match timeout(LONGEST_LOAD, loading).await.unwrap_or_else(no_answer) {
        Ok(page) => frame(console, tab, &page).into_response(),
        Err(failed) => trouble(console, tab, &failed),
    }
}

fn trouble(console: &Console, tab: Tab, Failed(exit, why): &Failed) -> Response {
    let (status, title) = match exit {
        Exit::BadInput => (StatusCode::BAD_REQUEST, "That cannot be done"),
        Exit::NoSuchQueue | Exit::NothingMatched => (StatusCode::NOT_FOUND, "Not found"),
        Exit::Refused => (StatusCode::CONFLICT, "That was not done"),
        _ => (StatusCode::BAD_GATEWAY, "Something failed"),
    };
    let content = html! {
        h1 { (title) }
        p.notice.bad role="alert" { (parts::sentence(why)) }
        p { a href="./" { "Back to the queues" } }
    };
    (status, frame(console, tab, &Page::new(title, content))).into_response()
}

fn frame(console: &Console, current: Tab, page: &Page) -> Markup {
    let (host, virtual_host) = &console.place;
    let allowed: Vec<_> = console.allowed.iter().map(|action| action.name()).collect();
    let running = console.job.lock().clone().filter(|job| job.is_running() && !page.is_of_the_job);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if let Some(seconds) = page.refresh { meta http-equiv="refresh" content=(seconds); }
                title { (text(&page.title)) " · tower-rabbitmq" }
                link rel="stylesheet" href="style.css";
            }
            body {
                a.skip href="#content" { "Skip to the content" }
                header {
                    a.brand href="./" { "tower-rabbitmq" }
                    nav aria-label="Sections" {
                        @for (tab, address, name) in TABS {
                            a href=(address) aria-current=[(tab == current).then_some("page")] { (name) }
                        }
                    }
                    p.place {
                        code { (text(virtual_host)) } " on " (text(host)) " "
                        @if allowed.is_empty() { span.badge { "read-only" } }
                        @else { span.badge.warn { "may " (allowed.join(", ")) } }
                    }
                }
                main #content {
                    @if let Some(job) = running {
                        p.notice { "A scan or a replay of " code { (text(&job.family.name)) } " is running. " a href="job" { "Watch it" } }
                    }
                    (page.content)
                }
            }
        }
    }
}
