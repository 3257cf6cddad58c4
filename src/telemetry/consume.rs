use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use tower_rabbitmq_layers::{
    Destination, Message,
    format::trace,
    settle::{Purpose, Republish},
};
use tracing::{Span, field::Empty};

/// What the consumer did with a delivery, whatever the handler asked for. It only labels metrics
/// and spans, and decides nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Disposition {
    Acked,
    PassedOn,
    RetriedHere,
    RetriedOnRung,
    DeadLettered,
    Rejected,
    Parked,
    Deferred,
    Requeued,
}

impl Disposition {
    const ALL: [Self; 9] = [
        Self::Acked,
        Self::PassedOn,
        Self::RetriedHere,
        Self::RetriedOnRung,
        Self::DeadLettered,
        Self::Rejected,
        Self::Parked,
        Self::Deferred,
        Self::Requeued,
    ];

    pub(crate) fn of(copy: &Republish) -> Self {
        match (copy.purpose, &copy.destination) {
            (Purpose::Retry, Destination::Rung(_)) => Self::RetriedOnRung,
            (Purpose::Retry, _) => Self::RetriedHere,
            (Purpose::DeadLetter, _) => Self::DeadLettered,
            (Purpose::Reject, _) => Self::Rejected,
            (Purpose::Park, _) => Self::Parked,
            (Purpose::Defer, _) => Self::Deferred,
            (Purpose::Requeue, _) => Self::Requeued,
            _ => Self::PassedOn,
        }
    }

    fn outcome(self) -> &'static str {
        match self {
            Self::Acked | Self::PassedOn => "acked",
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
            Self::Acked | Self::PassedOn | Self::Deferred => return None,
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
    by_disposition: [(Counter, Histogram, Option<Counter>); Disposition::ALL.len()],
    attempts: Histogram,
    age: Histogram,
    pub(crate) in_flight: Gauge,
    pub(crate) held: Gauge,
}

impl ConsumeMetrics {
    pub(crate) fn new(queue: &str) -> Self {
        let by_queue = [("queue", queue.to_owned())];
        let by_disposition = Disposition::ALL.map(|disposition| {
            let labels =
                [("queue", queue.to_owned()), ("outcome", disposition.outcome().to_owned())];
            (
                counter!("acemq.consume.total", &labels),
                histogram!("acemq.consume.duration", &labels),
                disposition.own_counter(queue),
            )
        });
        Self {
            queue: queue.to_owned(),
            by_disposition,
            attempts: histogram!("acemq.consume.attempts", &by_queue),
            age: histogram!("acemq.consume.message.age", &by_queue),
            in_flight: gauge!("acemq.consume.in.flight", &by_queue),
            held: gauge!("acemq.consume.held", &by_queue),
        }
    }

    pub(crate) fn started(&self, message: &Message) {
        self.attempts.record(message.envelope().attempt());
        self.age.record(message.envelope().age());
    }

    pub(crate) fn settled(&self, disposition: Disposition, took: Option<Duration>, span: &Span) {
        let (total, duration, own) = &self.by_disposition[disposition as usize];
        total.increment(1);
        own.iter().for_each(|own| own.increment(1));
        took.into_iter().for_each(|took| duration.record(took));
        if !span.is_disabled() {
            span.record("messaging.acemq.outcome", disposition.outcome());
            if disposition == Disposition::DeadLettered {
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
