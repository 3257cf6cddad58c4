use std::{fmt, time::Duration};

use super::{event::Event, names::Names, story, text::printable};
use crate::transport::memory::{
    record::{BrokerEvent, delivery_number},
    simulated::Census,
};

/// Everything that happened in a run.
///
/// `{}` tells what matters in plain words, and `{:#}` lists every event. Both leave out what differs
/// between runs.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// In order, each with its time since the start.
    pub events: Vec<(Duration, Event)>,
    pub(super) census: Census,
    pub(super) url: String,
}

impl Timeline {
    /// Errors quote the broker's URL, which is random so that runs can go on side by side.
    pub(super) fn without_url(&self, text: &str) -> String {
        if self.url.is_empty() { text.to_owned() } else { text.replace(&self.url, "memory://") }
    }

    fn list(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Names::of(self);
        for (at, event) in &self.events {
            let line = printable(&self.without_url(&in_full(event, &names)));
            writeln!(f, "{:>9} ms  {line}", at.as_millis())?;
        }
        Ok(())
    }
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() { self.list(f) } else { story::tell(self, f) }
    }
}

fn in_full(event: &Event, names: &Names) -> String {
    match event {
        Event::Broker(BrokerEvent::Published {
            publish, exchange, routing_key, message, ..
        }) => {
            let envelope = message.envelope();
            let route = story::route(exchange, routing_key);
            let name = names.message(message);
            let mut line =
                format!("Published {publish} to {route}: {name} at attempt {}", envelope.attempt());
            line.extend(delivery_number(message).map(|it| format!(", from delivery {it}")));
            line.extend(envelope.error().map(|reason| format!(", because {reason:?}")));
            line
        }
        Event::Broker(event) => format!("{event:?}"),
        Event::Answered { delivery, outcome } => {
            let mut line = format!("Answered delivery {delivery}: {:?}", outcome.verdict());
            line.extend(outcome.destination().map(|destination| format!(" to {destination:?}")));
            line.extend(outcome.delay().map(|delay| format!(" after {delay:?}")));
            line.extend(outcome.error().map(|error| format!(" ({error})")));
            line
        }
        // Its text may list a `HashMap`, whose order says nothing about the run.
        Event::CheckFailed(panic) => format!("CheckFailed at {:?}", panic.location),
        event => format!("{event:?}"),
    }
}
