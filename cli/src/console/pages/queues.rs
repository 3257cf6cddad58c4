//! All queues, and one.

use std::cmp::Reverse;

use axum::{
    extract::{Query, State},
    response::Response,
};
use maud::{Markup, html};
use serde::Deserialize;

use super::{
    Page, Shared, Tab,
    messages::age_of,
    parts::{
        command, counted, empty, figure, finding, replay_form, scan_form, severity, text, thousands,
    },
    show,
};
use crate::{
    console::{Console, snapshot::Snapshot, wanted::Wanted},
    doctor::{Diagnosis, Severity},
    failed::Failed,
    groups::state_name,
    overview::{Condition, Line},
    terminal::{age, command_line},
};

const MOST_LINES: usize = 200;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Search {
    find: String,
}

pub(crate) async fn overview(
    State(console): Shared,
    Query(Search { find }): Query<Search>,
) -> Response {
    let loading = async {
        let (session, part) = (console.session(), find.trim().to_lowercase());
        let mut families = console.families(&session).await?;
        families.retain(|it| it.name.to_lowercase().contains(&part));
        let mut rows = Vec::new();
        for line in session.overview(families).await? {
            let diagnosis = session.glance_at(&line.family).await?;
            let findings = diagnosis.into_iter().flat_map(|it| it.findings).map(|it| it.severity);
            rows.push((line, findings.filter(|&it| it != Severity::Advice).collect::<Vec<_>>()));
        }
        rows.sort_by_key(|(line, risks)| {
            (line.state, Reverse(line.state == Condition::Ok && !risks.is_empty()))
        });
        Ok(Page::new("Queues", all_queues(&console, &rows, &find)))
    };
    show(&console, Tab::Queues, loading).await
}

fn all_queues(console: &Console, rows: &[(Line, Vec<Severity>)], find: &str) -> Markup {
    let queues_where = |test: fn(&(Line, Vec<Severity>)) -> bool| {
        rows.iter().filter(|row| test(row)).count() as u64
    };
    html! {
        div.heading {
            h1 { "Queues" }
            form role="search" {
                input type="search" name="find" value=(find) aria-label="Part of a queue's name" placeholder="Part of a name";
                button { "Find" }
            }
        }
        dl.tiles {
            (tile("Queues", Some(rows.len() as u64), false))
            (tile("Not moving", Some(queues_where(|row| row.0.state <= Condition::Unconsumed)), true))
            (tile("Failed messages", Some(rows.iter().map(|row| row.0.failures()).sum()), true))
            (tile("Queues at risk", Some(queues_where(|row| !row.1.is_empty())), true))
        }
        @if rows.is_empty() {
            (empty("No queues", html! { @if find.is_empty() { "A worker declares its queue when it starts." } @else { "No name contains that." } }))
        } @else {
            table.cards {
                thead { tr {
                    th { "Queue" } th { "State" }
                    @for name in FIGURES { th.number { (name) } }
                    th { "Risk" }
                } }
                tbody { @for (line, risks) in rows.iter().take(MOST_LINES) { tr {
                    th scope="row" { a href=(Wanted::of(&line.queue).at("queue")) { (text(&line.queue)) } }
                    td data-label="State" { (condition(line.state)) }
                    @for (name, number) in FIGURES.into_iter().zip(line.figures()) { td.number data-label=(name) { (figure(number)) } }
                    td data-label="Risk" { @match risks.first() { Some(&worst) => (severity(worst)), None => span.faint { "none seen" } } }
                } } }
            }
            @if rows.len() > MOST_LINES { p.faint { "These are the worst " (MOST_LINES) ". Find the others by name." } }
        }
        @if console.site.management.is_some() {
            (command("tower-rabbitmq status"))
            (command("tower-rabbitmq doctor"))
        } @else {
            p.faint { "Only the management API shows policies, other queues, and the messages that are unacked or waiting." }
        }
    }
}

const FIGURES: [&str; 6] = ["Ready", "Unacked", "Consumers", "Waiting", "Dead", "Parked"];

pub(super) fn tile(name: &str, number: Option<u64>, is_bad_news: bool) -> Markup {
    html! { div.bad[is_bad_news && number > Some(0)] { dt { (name) } dd { (figure(number)) } } }
}

fn condition(state: Condition) -> Markup {
    let class = match state {
        Condition::Down | Condition::Unconsumed => "bad",
        Condition::Failures => "warn",
        Condition::Unknown => "",
        Condition::Ok => "good",
    };
    html! { span class={ "badge " (class) } { (state.name()) } }
}

pub(crate) async fn queue(
    State(console): Shared,
    Query(Wanted { queue, .. }): Query<Wanted>,
) -> Response {
    let loading = async {
        let session = console.session();
        let lines = session.overview(vec![console.family(&session, &queue).await?]).await?;
        let line = lines.first().ok_or_else(|| Failed::because("the queue has gone"))?;
        let diagnosis = session.glance_at(&line.family).await?;
        let snapshot = console.snapshot.lock().clone().filter(|it| it.wanted.queue == queue);
        let content = html! {
            p.trail { a href="./" { "Queues" } }
            h1 { (text(&queue)) " " (condition(line.state)) }
            dl.tiles { @for (name, number) in FIGURES.into_iter().zip(line.figures()) { (tile(name, number, ["Dead", "Parked"].contains(&name))) } }
            h2 { "Failures" }
            (failures(&console, line, snapshot.as_deref()))
            h2 { "Doctor" }
            (findings(&queue, diagnosis.as_ref()))
        };
        Ok(Page::new(&queue, content))
    };
    show(&console, Tab::Queues, loading).await
}

fn failures(console: &Console, line: &Line, snapshot: Option<&Snapshot>) -> Markup {
    let (wanted, all) = (Wanted::of(&line.queue), line.family.selection());
    html! {
        @if let Some(snapshot) = snapshot {
            (age_of(snapshot))
            @if snapshot.groups.is_empty() { (empty("The scan found none", html! { "Scan again to see what has failed since." })) }
            @else { (groups(snapshot)) }
            (scan_form(&wanted, &all, "Scan again"))
        } @else if line.family.holders().next().is_none() {
            (empty("It has no .dlq or .parked queue", html! { "If its failures are kept under another name, this command says where." }))
            (command(&all.command_line("failures", [])))
        } @else if line.dead == Some(0) && line.parked == Some(0) {
            (empty("Nothing has failed", html! { "The dead-letter and parked queues are empty." }))
        } @else {
            p { "A scan reads " (counted(line.failures(), "failed message")) " to see why they failed. They are hidden from other readers while it runs, and all stay in their queue." }
            (scan_form(&wanted, &all, "Scan"))
        }
        @if line.dead > Some(0) && snapshot.is_some_and(|it| it.is_whole && wanted.is_within(&it.wanted)) {
            (replay_form(console, &wanted, &all, "Replay all dead letters"))
        }
    }
}

fn groups(snapshot: &Snapshot) -> Markup {
    html! {
        table.cards {
            thead { tr { th { "Reason" } th.number { "Count" } th.number { "Failed again" } th { "State" } th { "Type" } th.number { "Oldest" } th.number { "Newest" } } }
            tbody { @for group in &snapshot.groups { tr {
                th scope="row" {
                    @match &group.id {
                        Some(id) => a href=(Wanted { group: id.clone(), ..snapshot.wanted.clone() }.at("messages")) { (text(&group.reason)) },
                        None => (text(&group.reason)),
                    }
                }
                td.number data-label="Count" { (thousands(group.count)) }
                td.number data-label="Failed again" { (figure(Some(group.replayed))) }
                td data-label="State" { (state_name(group.state)) }
                td data-label="Type" { code { (text(&group.kind)) } }
                td.number data-label="Oldest" { (age(group.oldest)) }
                td.number data-label="Newest" { (age(group.newest)) }
            } } }
        }
        p { a href=(snapshot.wanted.at("messages")) { "Search the messages" } }
    }
}

fn findings(queue: &str, diagnosis: Option<&Diagnosis>) -> Markup {
    html! {
        @match diagnosis {
            None => (empty("Not checked", html! { "The queue was declared to be temporary, or only its failures are left." })),
            Some(diagnosis) => {
                @if diagnosis.findings.is_empty() { (empty("No findings", html! { "Nothing that was checked can lose or stall messages." })) }
                ul.plain { @for it in &diagnosis.findings { (finding(it)) } }
                @if !diagnosis.not_checked.is_empty() {
                    details { summary { "What was not checked" } ul { @for it in &diagnosis.not_checked { li { (text(it)) } } } }
                }
            }
        }
        p.faint { "With your workers' settings, the command checks their permissions too." }
        (command(&command_line("doctor", Some(queue), &[])))
    }
}
