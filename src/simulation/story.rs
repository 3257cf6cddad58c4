//! A timeline in plain words, with only what the author of a handler needs to follow it.

use std::{collections::BTreeMap, fmt, time::Duration};

use tower_rabbitmq_layers::{Outcome, Verdict};

use super::{
    event::Event,
    names::Names,
    text::{printable, time},
    timeline::Timeline,
};
use crate::transport::memory::record::{BrokerEvent, GiveUpCause, delivery_number};

/// A longer story keeps so many lines at each end.
const LINES_AT_EACH_END: usize = 25;
const BYTES_OF_A_BODY: usize = 80;
/// The name of whoever sends a simulation's first messages.
pub(super) const SENDER: &str = "sender";

struct Line {
    at: Duration,
    text: String,
    times: usize,
}

pub(super) fn tell(timeline: &Timeline, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let mut teller = Teller { names: Names::of(timeline), ..Teller::default() };
    let mut lines: Vec<Line> = Vec::new();
    for (at, event) in &timeline.events {
        let Some(text) = teller.words_for(event) else { continue };
        match lines.last_mut() {
            Some(last) if last.text == text => last.times += 1,
            _ => lines.push(Line { at: *at, text, times: 1 }),
        }
    }

    let left_out = LINES_AT_EACH_END..lines.len().saturating_sub(LINES_AT_EACH_END);
    for (index, line) in lines.iter().enumerate() {
        if left_out.len() > 1 && left_out.contains(&index) {
            if index == left_out.start {
                writeln!(f, "{:>10}  ({} more lines)", "…", left_out.len())?;
            }
            continue;
        }
        write!(f, "{:>10}  {}", time(line.at), printable(&timeline.without_url(&line.text)))?;
        if line.times > 1 {
            write!(f, " ({} times)", line.times)?;
        }
        writeln!(f)?;
    }
    Ok(())
}

pub(super) fn route(exchange: &str, routing_key: &str) -> String {
    match exchange {
        "" => format!("{routing_key:?}"),
        _ => format!("the exchange {exchange:?} as {routing_key:?}"),
    }
}

#[derive(Default)]
struct Teller {
    names: Names,
    /// By delivery.
    held: BTreeMap<u64, Held>,
    has_settled: bool,
}

struct Held {
    channel: u64,
    was_taken: bool,
    has_succeeded: bool,
    is_settled: bool,
}

impl Teller {
    fn words_for(&mut self, event: &Event) -> Option<String> {
        Some(match event {
            Event::Broker(event) => self.words_for_the_broker(event)?,
            Event::Settled => {
                self.has_settled = true;
                return None;
            }
            Event::ProcessStarted { process } => format!("{process} starts"),
            Event::DrainBegan { process, .. } if !self.has_settled => {
                format!("{process} is told to shut down")
            }
            Event::Crashed { process } => format!("{process} crashes"),
            Event::ProcessEnded { process, failure: Some(failure) } => {
                format!("{process} fails: {failure}")
            }
            Event::Called { delivery, attempt } => {
                self.held.entry(*delivery).and_modify(|held| held.was_taken = true);
                let (process, message) = self.parties(*delivery)?;
                let queue = &self.names.delivered(*delivery)?.queue;
                let again =
                    if *attempt > 1 { format!(", at attempt {attempt}") } else { String::new() };
                format!("{process} takes {message} from {queue:?}{again}")
            }
            Event::Answered { delivery, outcome } => {
                let has_succeeded = outcome.verdict() == Verdict::Ack;
                self.held.entry(*delivery).and_modify(|held| held.has_succeeded = has_succeeded);
                let (process, message) = self.parties(*delivery)?;
                format!("{process} {}", answer(outcome, &message))
            }
            Event::RemoteCalled { process, delivery, what } => {
                match delivery.and_then(|delivery| self.parties(delivery)) {
                    Some((_, message)) => format!("{process}, for {message}: {what}"),
                    None => format!("{process}: {what}"),
                }
            }
            Event::Panicked(panic) => format!("the code panics{panic}"),
            Event::Paused { queue, is_paused: true } => format!("{queue:?} is paused"),
            Event::Paused { queue, is_paused: false } => format!("{queue:?} is resumed"),
            Event::GaveUp(words) | Event::Fault(words) | Event::Note(words) => words.clone(),
            _ => return None,
        })
    }

    fn words_for_the_broker(&mut self, event: &BrokerEvent) -> Option<String> {
        Some(match event {
            BrokerEvent::Published { connection, exchange, routing_key, message, .. } => {
                let process = self.names.clients.get(connection)?;
                let name = self.names.message(message);
                let route = route(exchange, routing_key);
                if process == SENDER {
                    format!("{name} is sent to {route}: {}", beginning_of(message.body()))
                } else if delivery_number(message).is_some() {
                    format!("{process} moves {name} to {route}")
                } else {
                    format!("{process} publishes {name} to {route}")
                }
            }
            BrokerEvent::Refused { publish, error } => {
                let name = self.names.message(self.names.publishes.get(publish)?);
                format!("{name} is refused: {error}")
            }
            BrokerEvent::Abandoned { publish } => {
                format!(
                    "{} gets no confirm",
                    self.names.message(self.names.publishes.get(publish)?)
                )
            }
            &BrokerEvent::Delivered { delivery, channel, .. } => {
                let held =
                    Held { channel, was_taken: false, has_succeeded: false, is_settled: false };
                self.held.insert(delivery, held);
                return None;
            }
            BrokerEvent::SettlementDelayed { delivery } => {
                self.held.get_mut(delivery)?.is_settled = true;
                return None;
            }
            BrokerEvent::Acked { delivery } | BrokerEvent::Rejected { delivery } => {
                self.held.remove(delivery);
                return None;
            }
            BrokerEvent::Requeued { delivery } | BrokerEvent::TimedOut { delivery } => {
                let held = self.held.remove(delivery)?;
                self.going_back(*delivery, &Held { is_settled: false, ..held })?
            }
            BrokerEvent::ChannelClosed { channel, .. } => {
                let lost: Vec<_> =
                    self.held.extract_if(.., |_, it| it.channel == *channel).collect();
                let each =
                    lost.iter().filter_map(|(delivery, held)| self.going_back(*delivery, held));
                each.reduce(|earlier, next| format!("{earlier}; {next}"))?
            }
            BrokerEvent::GivenUp { copy, cause } if *cause != GiveUpCause::Expired => {
                let copy = self.names.copies.get(copy)?;
                format!(
                    "{:?} gives up {} ({cause:?})",
                    copy.queue,
                    self.names.message(&copy.message)
                )
            }
            BrokerEvent::Dropped { copy } => {
                let copy = self.names.copies.get(copy)?;
                format!("{} is dropped from {:?}", self.names.message(&copy.message), copy.queue)
            }
            _ => return None,
        })
    }

    /// One that the stack never saw goes back without a word.
    fn going_back(&self, delivery: u64, held: &Held) -> Option<String> {
        let copy = self.names.delivered(delivery).filter(|_| held.was_taken)?;
        let why =
            if held.has_succeeded && held.is_settled { ", since its ack was lost" } else { "" };
        Some(format!("{} goes back to {:?}{why}", self.names.message(&copy.message), copy.queue))
    }

    /// The process and the message of a delivery.
    fn parties(&self, delivery: u64) -> Option<(&str, String)> {
        let message = self.names.message(&self.names.delivered(delivery)?.message);
        Some((self.names.holder(delivery)?, message))
    }
}

fn answer(outcome: &Outcome, message: &str) -> String {
    let verb = match outcome.verdict() {
        Verdict::Ack => "finishes",
        Verdict::Defer => "defers",
        Verdict::Requeue => "hands back",
        Verdict::Reject => "rejects",
        Verdict::Park => "parks",
        _ => "fails at",
    };
    match outcome.error() {
        Some(error) => format!("{verb} {message}: {error}"),
        None => format!("{verb} {message}"),
    }
}

fn beginning_of(body: &[u8]) -> String {
    match str::from_utf8(body) {
        Ok(text) if text.len() <= BYTES_OF_A_BODY => text.to_owned(),
        Ok(text) => format!("{}…", &text[..text.floor_char_boundary(BYTES_OF_A_BODY)]),
        Err(_) => format!("{} bytes", body.len()),
    }
}
