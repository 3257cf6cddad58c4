//! Each process drains and closes as it should, and in the end the work is done.

use std::time::Duration;

use tower_rabbitmq::memory::{BrokerEvent, CloseCause};

use super::{
    Breach, Findings, Promises,
    history::{Delivery, History},
};
use crate::probe::{Event, Timeline};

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

pub(super) fn check_timeline(timeline: &Timeline, history: &History, findings: &mut Findings) {
    let mut open_connections = 0;
    let mut latest_close = Duration::MAX;
    for (at, event) in &timeline.0 {
        match event {
            Event::Broker(BrokerEvent::Connected { .. }) => open_connections += 1,
            Event::Broker(BrokerEvent::Disconnected { .. }) => open_connections -= 1,
            Event::Broker(BrokerEvent::ChannelClosed {
                cause: CloseCause::UnknownDelivery,
                ..
            }) => {
                findings
                    .add(Breach::SettledTwice, "a channel settled a delivery that it did not hold");
            }
            Event::DrainBegan { bound } => latest_close = *at + *bound + ALLOWED_OVERRUN,
            Event::ProcessEnded { failure } => {
                if let Some(failure) = failure {
                    findings.add(Breach::ConsumerFailed, failure);
                }
                if *at > latest_close {
                    findings.add(
                        Breach::SlowClose,
                        format_args!("it closed {:?} late", *at - latest_close),
                    );
                }
                latest_close = Duration::MAX;
                if open_connections > 0 {
                    findings.add(Breach::LeftOpen, "a connection outlived its process");
                }
            }
            Event::RunEnded { is_finished: false } => match history.deliveries.last() {
                Some(last) => findings.blame(last, Breach::Unfinished, "came last, with work left"),
                None => findings.add(Breach::Unfinished, "nothing was ever delivered"),
            },
            _ => {}
        }
    }
}
