//! How the scan or the replay is going.

use axum::{
    extract::State,
    response::{IntoResponse, Redirect, Response},
};
use maud::html;

use super::{
    Page, Shared, Tab,
    parts::{command, empty, scan_form, sentence, text},
    queues::tile,
    show,
};
use crate::{
    console::{job::Work, wanted::Wanted},
    failed::Failed,
};

pub(crate) async fn job(State(console): Shared) -> Response {
    let Some(job) = console.job.lock().clone() else {
        let content = html! { h1 { "Nothing is running" } (empty("No scan or replay has been started", html! { a href="./" { "Choose a queue" } })) };
        return show(&console, Tab::Queues, async { Ok(Page::new("Nothing is running", content)) })
            .await;
    };
    let (state, is_a_scan) = (job.state.borrow().clone(), job.work == Work::Scan);
    let (progress, of_the_queue) = (state.progress, Wanted::of(&job.family.name));
    let results = if job.wanted.text.is_empty() && job.wanted.group.is_empty() {
        of_the_queue.at("queue")
    } else {
        job.wanted.at("messages")
    };
    if is_a_scan
        && matches!(state.end, Some(Ok(())))
        && !progress.interrupted
        && (state.notes.len() == usize::from(progress.moved > 0) || progress.total == 0)
    {
        return Redirect::to(&results).into_response();
    }

    let loading = async {
        let failed_again = if is_a_scan || matches!(state.end, Some(Err(_))) {
            None
        } else {
            job.failed_since(&console.session()).await
        };
        let how = match &state.end {
            None if job.is_stopping() => "is stopping",
            None => "is running",
            Some(Err(_)) => "has failed",
            Some(Ok(())) if progress.interrupted => "was stopped",
            Some(Ok(())) => "has finished",
        };
        let title = format!("The {} {how}", if is_a_scan { "scan" } else { "replay" });
        // A replay reads well ahead of what it has sent.
        let done = if is_a_scan { progress.seen } else { progress.matched };
        let content = html! {
            p.trail { a href="./" { "Queues" } " / " a href=(of_the_queue.at("queue")) { (text(&job.family.name)) } }
            h1 role="status" { (title) }
            @if state.end.is_none() {
                progress aria-label="Progress" value=[(progress.total > 0).then_some(done)] max=(progress.total.max(1)) {}
                form method="post" action={ "stop?id=" (job.number) } { button.danger autofocus disabled[job.is_stopping()] { "Stop" } }
            }
            dl.tiles {
                (tile("In the queue at first", Some(progress.total), false))
                (tile("Looked at", Some(progress.seen), false))
                @if !is_a_scan {
                    (tile("Replayed", Some(progress.matched), false))
                    (tile("Failed again", failed_again, true))
                }
            }
            @if let Some(Err(Failed(_, why))) = &state.end { p.notice.bad role="alert" { (sentence(why)) " No message was lost." } }
            @for note in &state.notes { p.notice { (sentence(note)) } }
            (command(&job.command))
            @if !is_a_scan {
                p.faint { "“Failed again” counts what has failed on this queue since the replay began, new failures too. A message may take minutes to use up its retries, so this page keeps counting. A scan tells the two kinds apart." }
            }
            @if state.end.is_some() {
                @if is_a_scan { p { a.button href=(results) { "See what it found" } } }
                @else { (scan_form(&of_the_queue, &job.family.selection(), "Scan again")) }
            }
        };
        let refresh = if state.end.is_none() { Some(1) } else { Some(10).filter(|_| !is_a_scan) };
        Ok(Page { refresh, is_of_the_job: true, ..Page::new(title.clone(), content) })
    };
    show(&console, Tab::Queues, loading).await
}
