use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use tower_rabbitmq_layers::{Message, format::trace};
use tracing::{Span, field::Empty};

/// What the consumer did with a delivery, whatever the handler asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Acked,
    RetriedHere,
    RetriedOnRung,
    DeadLettered,
    Rejected,
    Parked,
    Deferred,
    Requeued,
}

impl Fate {
    const ALL: [Self; 8] = [
        Self::Acked,
        Self::RetriedHere,
        Self::RetriedOnRung,
        Self::DeadLettered,
        Self::Rejected,
        Self::Parked,
        Self::Deferred,
        Self::Requeued,
    ];

    fn outcome(self) -> &'static str {
        match self {
            Self::Acked => "acked",
            Self::RetriedHere | Self::RetriedOnRung => "retried",
            Self::DeadLettered => "dead_lettered",
            Self::Rejected => "rejected",
            Self::Parked => "parked",
            Self::Deferred => "in_progress",
            Self::Requeued => "requeued",
        }
    }

    fn own_counter(self, queue: &str) -> Option<Counter> {
        let (name, label) = match self {
            Self::Acked | Self::Deferred => return None,
            Self::RetriedHere => ("acemq.messages.retried.total", Some(("where", "consumer"))),
            Self::RetriedOnRung => ("acemq.messages.retried.total", Some(("where", "broker"))),
            Self::DeadLettered | Self::Rejected => {
                ("acemq.messages.dead.lettered.total", Some(("outcome", "dead_lettered")))
            }
            Self::Parked => ("acemq.messages.dead.lettered.total", Some(("outcome", "parked"))),
            Self::Requeued => ("acemq.messages.requeued.total", None),
        };
        let labels: Vec<_> = [("queue", queue)]
            .into_iter()
            .chain(label)
            .map(|(key, value)| (key, value.to_owned()))
            .collect();
        Some(counter!(name, &labels))
    }
}

pub(crate) struct ConsumeMetrics {
    queue: String,
    by_fate: [(Counter, Histogram, Option<Counter>); Fate::ALL.len()],
    attempts: Histogram,
    age: Histogram,
    pub(crate) in_flight: Gauge,
}

impl ConsumeMetrics {
    pub(crate) fn new(queue: &str) -> Self {
        let by_queue = [("queue", queue.to_owned())];
        let by_fate = Fate::ALL.map(|fate| {
            let labels = [("queue", queue.to_owned()), ("outcome", fate.outcome().to_owned())];
            (
                counter!("acemq.consume.total", &labels),
                histogram!("acemq.consume.duration", &labels),
                fate.own_counter(queue),
            )
        });
        Self {
            queue: queue.to_owned(),
            by_fate,
            attempts: histogram!("acemq.consume.attempts", &by_queue),
            age: histogram!("acemq.consume.message.age", &by_queue),
            in_flight: gauge!("acemq.consume.in.flight", &by_queue),
        }
    }

    pub(crate) fn started(&self, message: &Message) {
        self.attempts.record(message.envelope().attempt());
        self.age.record(message.envelope().age());
    }

    pub(crate) fn settled(&self, fate: Fate, took: Option<Duration>, span: &Span) {
        let (total, duration, own) = &self.by_fate[fate as usize];
        total.increment(1);
        own.iter().for_each(|own| own.increment(1));
        took.into_iter().for_each(|took| duration.record(took));
        if !span.is_disabled() {
            span.record("messaging.acemq.outcome", fate.outcome());
            if fate == Fate::DeadLettered {
                span.record("otel.status_code", "ERROR");
            }
        }
    }

    pub(crate) fn set_aside_failed(&self, target: String) {
        counter!("acemq.messages.set.aside.failed", "queue" => self.queue.clone(), "target" => target).increment(1);
    }

    pub(crate) fn rung_missing(&self, rung: String) {
        counter!("acemq.retry.rung.missing", "queue" => self.queue.clone(), "rung" => rung)
            .increment(1);
    }

    pub(crate) fn drained(&self, took: Duration, stranded: usize) {
        histogram!("acemq.drain.duration", "queue" => self.queue.clone()).record(took);
        counter!("acemq.messages.stranded.total", "queue" => self.queue.clone())
            .increment(stranded as u64);
    }
}

pub(crate) fn process_span(message: &Message) -> Span {
    let (queue, envelope) = (message.source().queue(), message.envelope());
    let span = tracing::info_span!(
        parent: None,
        "process",
        otel.name = format!("{queue} process"),
        otel.kind = "consumer",
        otel.status_code = Empty,
        messaging.system = "rabbitmq",
        messaging.operation = "process",
        messaging.destination.name = queue,
        messaging.message.id = envelope.id(),
        messaging.message.conversation_id = envelope.correlation_id(),
        messaging.acemq.message_type = envelope.message_type(),
        messaging.acemq.attempt = i64::from(envelope.attempt()),
        messaging.acemq.outcome = Empty,
    );
    trace::continue_from(&span, &message.properties().headers);
    span
}
