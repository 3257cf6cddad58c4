//! Each process drains and closes as it should, and in the end the work is done.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    Breach, Findings, KILLED_AFTER, Promises, Violation,
    history::{Delivery, History},
};
use crate::{
    simulation::{event::Event, timeline::Timeline},
    transport::memory::record::{BrokerEvent, CloseCause},
};

/// The grace, and the time for the last forwards.
const ALLOWED_OVERRUN: Duration = Duration::from_millis(2500);

pub(super) fn check_delivery(delivery: &Delivery, promises: &Promises, findings: &mut Findings) {
    // A batch that has been gathered runs when the drain begins.
    let may_run = promises.batches && delivery.called().is_some_and(|call| call < delivery.drain);
    if !may_run && delivery.runs().any(|run| run.started > delivery.drain) {
        findings.blame(delivery, Breach::StartedInDrain, "started in the drain");
    }
}

pub(super) fn check_pauses(
    delivery: &Delivery,
    history: &History,
    promises: &Promises,
    findings: &mut Findings,
) {
    for (_, pause) in history.pauses.iter().filter(|(queue, _)| *queue == delivery.queue) {
        let may_run = promises.batches && delivery.called().is_some_and(|call| call < pause.start);
        let starts = delivery.runs().map(|run| run.started).filter(|_| !may_run);
        if starts.chain(delivery.called()).any(|start| pause.contains(&start)) {
            findings.blame(delivery, Breach::StartedInPause, "started in a pause");
        }
    }
}

/// What is asked of a process beyond that it starts and, in the end, stops.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standard {
    /// A fault may end it, since it is started again.
    AnyProgram,
    /// It never fails, and it closes its connections within the bound.
    Supervisor,
}

pub(super) fn check_timeline(timeline: &Timeline, standard: Standard, findings: &mut Findings) {
    let is_strict = standard == Standard::Supervisor;
    let mut open_connections = BTreeMap::new();
    let mut bounds = BTreeMap::new();
    let mut ended = BTreeSet::new();
    let mut has_had_a_fault = false;
    let mut has_settled = false;
    for (at, event) in &timeline.events {
        has_settled |= matches!(event, Event::Settled);
        has_had_a_fault |= !has_settled && event.is_a_fault();
        match event {
            Event::Broker(BrokerEvent::Connected { connection, client, .. }) => {
                open_connections.insert(connection, client);
                if is_strict && ended.contains(client) {
                    findings
                        .add(Breach::LeftOpen, format_args!("{client} connected after its end"));
                }
            }
            Event::Broker(BrokerEvent::Disconnected { connection }) => {
                open_connections.remove(connection);
            }
            Event::Broker(BrokerEvent::ChannelClosed {
                cause: CloseCause::UnknownDelivery,
                ..
            }) => {
                findings
                    .add(Breach::SettledTwice, "a channel settled a delivery that it did not hold");
            }
            Event::DrainBegan { process, bound } => {
                bounds.insert(process, *at + *bound);
            }
            Event::ProcessEnded { process, failure } => {
                ended.insert(process);
                let bound = bounds.remove(process);
                let may_fail = !is_strict && has_had_a_fault;
                if let Some(failure) = failure.as_ref().filter(|_| !may_fail) {
                    findings
                        .add(Breach::ProcessFailed, format_args!("{process} failed: {failure}"));
                }
                let overrun = bound.map(|bound| at.saturating_sub(bound)).unwrap_or_default();
                if overrun >= KILLED_AFTER || (is_strict && overrun > ALLOWED_OVERRUN) {
                    let what =
                        format_args!("{process} still ran {overrun:?} after its shutdown's bound");
                    findings.add(Breach::SlowClose, what);
                }
                if is_strict && open_connections.values().any(|client| *client == process) {
                    findings.add(Breach::LeftOpen, format_args!("a connection outlived {process}"));
                }
            }
            Event::GaveUp(why) => {
                // What follows the first clause names messages, which shrinking changes.
                let cause = why.split([',', ';', ':']).next().map(str::to_owned);
                let violation =
                    Violation { breach: Breach::Unfinished, detail: why.clone(), location: cause };
                findings.violations.push(violation);
            }
            _ => {}
        }
    }
}
