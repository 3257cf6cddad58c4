//! The messages of the snapshot.

use std::sync::Arc;

use axum::{
    extract::{Query, State},
    response::Response,
};
use maud::{Markup, html};
use serde::Deserialize;
use tower_rabbitmq::replay::{Failure, State::Parked};

use super::{
    Page, Shared, Tab,
    parts::{command, counted, empty, replay_form, scan_form, text, thousands},
    show,
};
use crate::{
    bodies::{body_hash, readable_body},
    console::{
        Console,
        snapshot::Snapshot,
        wanted::{Field, Wanted, address},
    },
    failed::{Exit, Failed, Result},
    groups::{group_of, state_name},
    terminal::{age, header_text, printable},
};

const MOST_ROWS: usize = 100;
const LONGEST_BODY: usize = 64 << 10;

#[derive(Deserialize)]
pub(crate) struct Place {
    scan: u64,
    at: usize,
    #[serde(default)]
    body: bool,
}

impl Place {
    fn address(&self) -> String {
        let body = if self.body { "true" } else { "" };
        address(
            "message",
            [("scan", &*self.scan.to_string()), ("at", &self.at.to_string()), ("body", body)],
        )
    }
}

fn snapshot_if(console: &Console, is_it: impl Fn(&Snapshot) -> bool) -> Result<Arc<Snapshot>> {
    let why =
        "the console keeps only its latest scan, and this page is of another; scan the queue again";
    console
        .snapshot
        .lock()
        .clone()
        .filter(|it| is_it(it))
        .ok_or_else(|| Failed(Exit::NothingMatched, why.to_owned()))
}

pub(super) fn age_of(snapshot: &Snapshot) -> Markup {
    html! {
        p.faint {
            "As scanned " strong { (age(Some(snapshot.taken_at.elapsed()))) " ago" } ": " (counted(snapshot.count(), "message"))
            @if !snapshot.wanted.text.is_empty() { " that match " code { (text(&snapshot.wanted.text)) } }
            @if !snapshot.wanted.group.is_empty() { " in one group" }
            @if !snapshot.is_whole { ", before the scan was stopped" } "."
        }
    }
}

fn warning_of_parked() -> Markup {
    html! { p.notice { "A parked message could not be read, or may have killed its process. Replay it only once that is mended." } }
}

fn trail(queue: &str) -> Markup {
    html! { p.trail { a href="./" { "Queues" } " / " a href=(Wanted::of(queue).at("queue")) { (text(queue)) } } }
}

pub(crate) async fn messages(State(console): Shared, Query(wanted): Query<Wanted>) -> Response {
    let loading = async {
        // A browser sends the line ends of a form's fields in its own way.
        let lines = |name: &str| name.replace("\r\n", "\n").replace('\r', "\n");
        let snapshot = snapshot_if(&console, |it| lines(&it.wanted.queue) == lines(&wanted.queue))?;
        let wanted = Wanted { queue: snapshot.wanted.queue.clone(), id: String::new(), ..wanted };
        let selection = wanted.narrow(snapshot.all.clone())?;
        let found: Vec<_> =
            snapshot.kept.iter().enumerate().filter(|(_, it)| selection.takes(it)).collect();
        let group = snapshot.group(&wanted.group);
        let in_reach = group.map_or(snapshot.count(), |it| it.count);
        let kept = snapshot
            .kept
            .iter()
            .filter(|it| group.is_none() || group_of(it) == wanted.group)
            .count() as u64;
        let has_seen_all = snapshot.is_whole && wanted.is_within(&snapshot.wanted);
        let whom = match group {
            Some(_) => "this group",
            None if selection.spares_parked() => "all dead letters",
            None => "all dead and parked messages",
        };
        let label = &format!(
            "Replay {whom}{}",
            if wanted.text.is_empty() { "" } else { ", as far as they match" }
        );
        let takes_parked =
            !selection.spares_parked() && found.iter().any(|(_, it)| it.state() == Parked);
        let content = html! {
            (trail(&wanted.queue))
            h1 { @match group { Some(group) => (text(&group.reason)), None => "Failed messages" } }
            (age_of(&snapshot))
            (search_form(&wanted))
            @if !has_seen_all {
                p.notice { "That scan did not cover all of this, so the queue may have more than is shown." }
                (scan_form(&wanted, &selection, "Scan the whole queue for this"))
            } @else if kept < in_reach {
                p.notice { "The scan has kept " (thousands(kept)) " of these " (thousands(in_reach)) ". A search here covers only those, and a replay covers all." }
                @if !wanted.text.is_empty() { (scan_form(&wanted, &selection, "Scan the whole queue for this")) }
            }
            @if found.is_empty() {
                (empty("No message matches", html! { "Bodies that are encrypted or in a store cannot be searched." }))
            } @else {
                @if takes_parked { (warning_of_parked()) }
                @if has_seen_all { (replay_form(&console, &wanted, &selection, label)) }
                (table(&snapshot, &found))
            }
        };
        Ok(Page::new("Failed messages", content))
    };
    show(&console, Tab::Queues, loading).await
}

fn search_form(wanted: &Wanted) -> Markup {
    html! {
        form.search role="search" {
            input type="hidden" name="queue" value=(wanted.queue);
            input type="hidden" name="group" value=(wanted.group);
            select name="field" aria-label="Where to search" {
                @for (field, name, words) in Field::ALL { option value=(name) selected[field == wanted.field] { (words) } }
            }
            input type="search" name="text" value=(wanted.text) aria-label="What to search for";
            button { "Search" }
        }
    }
}

fn table(snapshot: &Snapshot, found: &[(usize, &Failure)]) -> Markup {
    html! {
        table.cards {
            thead { tr { th { "Id" } th { "Reason" } th { "Type" } th { "State" } th.number { "Age" } } }
            tbody { @for &(at, failure) in found.iter().take(MOST_ROWS) { tr {
                th scope="row" { a href=(Place { scan: snapshot.number, at, body: false }.address()) { code { (printable(&failure.id(), 80)) } } }
                td.wide data-label="Reason" { (printable(&failure.reason(), 200)) }
                td data-label="Type" { code { (printable(failure.message_type(), 80)) } }
                td data-label="State" { (state_name(failure.state())) }
                td.number data-label="Age" { (age(failure.age())) }
            } } }
        }
        @if found.len() > MOST_ROWS { p.faint { "These are the first " (MOST_ROWS) " of " (thousands(found.len() as u64)) ". Search to find others." } }
    }
}

pub(crate) async fn message(State(console): Shared, Query(place): Query<Place>) -> Response {
    let loading = async {
        let snapshot =
            snapshot_if(&console, |it| it.number == place.scan && place.at < it.kept.len())?;
        let failure = &snapshot.kept[place.at];
        let (message, id) = (failure.message(), printable(&failure.id(), usize::MAX));
        let wanted = Wanted {
            id,
            hash: body_hash(message),
            group: group_of(failure),
            ..Wanted::of(&snapshot.wanted.queue)
        };
        let selection = wanted.narrow(snapshot.all.clone())?;
        let content = html! {
            (trail(&wanted.queue))
            h1 { "Message " code { (text(&wanted.id)) } }
            (age_of(&snapshot))
            dl.facts {
                dt { "Reason" } dd { (text(&failure.reason())) }
                dt { "Type" } dd { code { (text(failure.message_type())) } }
                dt { "State" } dd { (state_name(failure.state())) ", at attempt " (message.envelope().attempt()) }
                dt { "Age" } dd { (age(failure.age())) }
                dt { "Replayed" } dd { (counted(message.envelope().replay_count().into(), "time")) }
                @if let Some(queue) = failure.failed_on() { dt { "Failed on" } dd { code { (text(queue)) } } }
            }
            @if failure.state() == Parked { (warning_of_parked()) }
            (replay_form(&console, &wanted, &selection, "Replay this message"))
            h2 #body { "Body" }
            @if place.body { (body(failure)) } @else {
                p { a.button href={ (Place { body: true, ..place }.address()) "#body" } { "Show its " (counted(message.body().len() as u64, "byte")) } }
            }
            (command(&selection.command_line("peek", [])))
            h2 { "Headers" }
            dl.facts.code { @for (name, value) in message.properties().headers.iter() { dt { (text(name)) } dd { (text(&header_text(value))) } } }
        };
        Ok(Page::new("Message", content))
    };
    show(&console, Tab::Queues, loading).await
}

fn body(failure: &Failure) -> Markup {
    let Some(body) = readable_body(failure.message()) else {
        return empty(
            "It cannot be shown",
            html! { "The body is encrypted, is in a store, or cannot be decompressed. The console has no keys." },
        );
    };
    let start = String::from_utf8_lossy(&body[..body.len().min(LONGEST_BODY)]);
    html! {
        pre.body { @for line in start.split('\n') { (printable(line, usize::MAX)) "\n" } }
        @if body.len() > LONGEST_BODY { p.faint { "This is the start of " (counted(body.len() as u64, "byte")) "." } }
    }
}
