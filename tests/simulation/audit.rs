//! The promise, as checks on the record of a run.

use std::time::Duration;

use tokio::time::Instant;
use tower_rabbitmq::{Error, Message};

use crate::{
    scenario::{Layer, Scenario},
    stack::{key, number},
};

/// The grace, and the time for the last forwards.
const ALLOWED_OVERRUN: Duration = Duration::from_millis(2500);

#[derive(Clone, Default)]
pub(crate) struct Record {
    began: Option<Instant>,
    pub(crate) story: Vec<String>,
    pub(crate) starts: Vec<Start>,
    pub(crate) successes: Vec<usize>,
    /// What is in any queue at the end.
    pub(crate) queued: Vec<Message>,
    pub(crate) settled: bool,
    pub(crate) failures: Vec<Error>,
    pub(crate) longest_overrun: Duration,
    pub(crate) protocol_errors: usize,
    pub(crate) open_connections: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Start {
    pub(crate) number: usize,
    pub(crate) attempt: u32,
    pub(crate) in_drain: bool,
}

impl Record {
    pub(crate) fn tell(&mut self, event: String) {
        let began = *self.began.get_or_insert_with(Instant::now);
        self.story.push(format!("{:>9} ms  {event}", began.elapsed().as_millis()));
    }
}

macro_rules! ensure {
    ($holds:expr, $($otherwise:tt)+) => {
        if !$holds {
            return Err(format!($($otherwise)+));
        }
    };
}

pub(crate) fn check(scenario: &Scenario, record: &Record) -> Result<(), String> {
    ensure!(record.protocol_errors == 0, "a delivery was settled twice");
    for message in 0..scenario.scripts.len() {
        check_message(scenario, record, message)?;
    }
    ensure!(record.failures.is_empty(), "the consumer failed: {:?}", record.failures);
    ensure!(
        record.longest_overrun <= ALLOWED_OVERRUN,
        "close came {:?} after the bound",
        record.longest_overrun
    );
    ensure!(record.open_connections == 0, "a connection was left open");
    ensure!(record.settled, "the work was not finished after an hour without faults");
    // A batch that has been gathered runs when the drain begins.
    ensure!(
        scenario.batch_size.is_some() || record.starts.iter().all(|start| !start.in_drain),
        "a handler started in the drain"
    );

    if scenario.layers.contains(&Layer::Order)
        && !scenario.has_faults()
        && scenario.batch_size.is_none()
    {
        for wanted in 0..3 {
            let of_key = record
                .starts
                .iter()
                .map(|start| start.number)
                .filter(|&number| key(number) == wanted);
            ensure!(of_key.is_sorted(), "a message of key {wanted} overtook another");
        }
    }
    Ok(())
}

fn check_message(scenario: &Scenario, record: &Record, message: usize) -> Result<(), String> {
    let copies: Vec<_> = record.queued.iter().filter(|copy| number(copy) == message).collect();
    let ends = copies.len() + record.successes.iter().filter(|&&number| number == message).count();
    ensure!(ends > 0, "message {message} was lost");
    // In a batch, a success can be undone by a neighbour's panic, a timeout or the bound.
    ensure!(
        ends == 1 || scenario.has_faults() || scenario.batch_size.is_some(),
        "message {message} has {ends} ends with no fault"
    );

    if scenario.may_time_out_before_any_start() {
        return Ok(());
    }
    let ran: Vec<_> = record
        .starts
        .iter()
        .filter(|start| start.number == message)
        .map(|start| start.attempt)
        .collect();
    let charged =
        |copy: &&Message| copy.envelope().attempt() - u32::from(copy.source().queue() != "q.dlq");
    let most_charged =
        copies.iter().map(charged).chain(ran.iter().map(|attempt| attempt - 1)).max().unwrap_or(0);
    ensure!(
        (1..=most_charged).all(|attempt| ran.contains(&attempt)),
        "message {message} was charged {most_charged} attempts and ran at {ran:?}"
    );
    Ok(())
}
