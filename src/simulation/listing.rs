//! A timeline as text: its story, or with `{:#}` every event.

use std::fmt;

use super::{event::Event, names::Names, story, text::printable, timeline::Timeline};
use crate::transport::memory::record::{BrokerEvent, delivery_number};

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() { list(self, f) } else { story::tell(self, f) }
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

fn list(timeline: &Timeline, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let names = Names::of(timeline);
    for (at, event) in &timeline.events {
        let line = printable(&timeline.without_url(&in_full(event, &names)));
        writeln!(f, "{:>9} ms  {line}", at.as_millis())?;
    }
    Ok(())
}
