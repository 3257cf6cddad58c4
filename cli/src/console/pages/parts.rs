//! What several pages have.

use maud::{Markup, html};

use crate::{
    console::{Action, Console, FLAGS_OF_THE_CONSOLE, job::Work, wanted::Wanted},
    doctor::{Finding, Severity},
    selection::Selection,
    terminal::printable,
};

const LONGEST_TEXT: usize = 2000;
/// Gentle enough for a service that has only just recovered.
pub(super) const USUAL_RATE: u32 = 100;

/// Someone's text, with the characters spelt out that would hide or reorder it.
pub(super) fn text(text: &str) -> String {
    printable(text, LONGEST_TEXT)
}

/// One of the command's messages, as a sentence.
pub(super) fn sentence(message: &str) -> String {
    let mut characters = message.chars();
    let first: String = characters.next().into_iter().flat_map(char::to_uppercase).collect();
    format!("{first}{}.", text(characters.as_str()))
}

pub(super) fn thousands(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

pub(super) fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", thousands(number), if number == 1 { "" } else { "s" })
}

pub(super) fn figure(number: Option<u64>) -> Markup {
    html! {
        @match number {
            None => span.faint title="The broker did not give this figure" { "–" },
            Some(0) => span.faint { "0" },
            Some(number) => (thousands(number)),
        }
    }
}

/// The command that does the same as what stands beside it.
pub(super) fn command(line: &str) -> Markup {
    let flags = FLAGS_OF_THE_CONSOLE.get().map_or("", String::as_str);
    let line = &line
        .strip_prefix("tower-rabbitmq ")
        .map_or(line.to_owned(), |rest| format!("tower-rabbitmq {flags}{rest}"));
    html! { pre.command { code { (printable(line, usize::MAX)) } } }
}

pub(super) fn empty(title: &str, explanation: Markup) -> Markup {
    html! { div.empty { p.lead { (title) } p { (explanation) } } }
}

/// In place of a button that the console was not started with.
pub(super) fn not_allowed(action: Action) -> Markup {
    html! { p.faint { "To do this here, start the console with " code { "--allow " (action.name()) } "." } }
}

pub(super) fn scan_form(wanted: &Wanted, selection: &Selection, label: &str) -> Markup {
    html! {
        div.action {
            form method="post" action=(wanted.at("scan")) { button { (label) } }
            (command(&Work::Scan.command(selection)))
        }
    }
}

pub(super) fn replay_form(
    console: &Console,
    wanted: &Wanted,
    selection: &Selection,
    label: &str,
) -> Markup {
    let rate = Some(USUAL_RATE).filter(|_| wanted.id.is_empty());
    html! {
        div.action {
            @if console.allows(Action::Replay) {
                form method="post" action=(wanted.at("replay")) {
                    button.primary { (label) }
                    @if let Some(rate) = rate {
                        label { "at " input type="number" name="rate" min="1" value=(rate) required; " a second" }
                    }
                }
            } @else {
                p.lead { (label) } (not_allowed(Action::Replay))
            }
            (command(&Work::Replay { rate: rate.and_then(|it| it.try_into().ok()) }.command(selection)))
        }
    }
}

pub(super) fn severity(severity: Severity) -> Markup {
    html! {
        @match severity {
            Severity::Loss => span.badge.bad { "can lose" },
            Severity::Stall => span.badge.warn { "can stall" },
            Severity::Advice => span.badge { "advice" },
        }
    }
}

pub(super) fn finding(finding: &Finding) -> Markup {
    html! {
        li.card {
            p { (severity(finding.severity)) " " code { (text(&finding.queue)) } " " span.faint { (finding.id) } }
            p { (text(&finding.problem)) }
            p { strong { "Remedy: " } (text(&finding.remedy)) }
            @for (title, lines) in [("With rabbitmqctl", &finding.commands), ("Through the management API, with API_LOGIN set to user:password", &finding.api_commands)] {
                @if !lines.is_empty() {
                    details { summary { (title) } @for line in lines { (command(line)) } }
                }
            }
        }
    }
}
