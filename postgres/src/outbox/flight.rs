//! The rows that a relay has sent, until the broker answers.
//!
//! A queue that confirms nothing must not fill the room of the others. So its route counts as stalled, its
//! rows in flight no longer count, and further rows for it go back to the table unsent.

use std::{collections::HashMap, time::Duration};

use futures_util::StreamExt;
use tokio::{sync::mpsc, task::JoinSet, time::Instant};
use tower_rabbitmq::{Blocked, Broker, Outgoing, PublishError, PublishErrorKind};

use super::{
    metrics::Metrics,
    round::{BATCH_BYTES, BATCH_ROWS, Failure, Results, Route, Taken},
};

/// A route stalls when one of its rows has had no answer for this long.
const LATE: Duration = Duration::from_secs(2);
/// It also stalls once this many of its rows were sent well before one that has been answered. RabbitMQ
/// holds back a whole exchange's channel when one of its queues owes 32 confirms.
const MOST_OVERTAKEN: usize = 16;
const WELL_BEFORE: Duration = Duration::from_millis(100);
/// The rows of stalled routes may take up this many batches, and then the relay waits for them.
const MOST_BATCHES: usize = 5;

const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(30);

const UNCONFIRMED: &str =
    "it was not sent, since the broker has yet to confirm an earlier row on its route";

type Answer = (i64, Result<(), PublishError>);

struct Sent {
    route: Route,
    size: usize,
    age: Duration,
    failing_for: Duration,
    at: Instant,
}

struct Stall {
    since: Instant,
    last_in_flight: Instant,
}

pub(super) struct Flight {
    broker: Broker,
    rows: HashMap<i64, Sent>,
    stalls: HashMap<Route, Stall>,
    /// When the newest row that has been answered was sent.
    answered_up_to: Instant,
    results: Results,
    metrics: Metrics,
    batches: JoinSet<()>,
    answer: mpsc::UnboundedSender<Answer>,
    answers: mpsc::UnboundedReceiver<Answer>,
}

impl Flight {
    pub(super) fn new(broker: &Broker) -> Self {
        let (answer, answers) = mpsc::unbounded_channel();
        Self {
            broker: broker.clone(),
            rows: HashMap::new(),
            stalls: HashMap::new(),
            answered_up_to: Instant::now(),
            results: Results::default(),
            metrics: Metrics::default(),
            batches: JoinSet::new(),
            answer,
            answers,
        }
    }

    pub(super) fn ids(&self) -> Vec<i64> {
        self.rows.keys().copied().collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub(super) fn results(&mut self) -> &mut Results {
        &mut self.results
    }

    /// Whether another batch may be sent.
    pub(super) fn has_room(&self) -> bool {
        let fits = |batches: usize, rows: &mut dyn Iterator<Item = &Sent>| {
            let (count, bytes) =
                rows.fold((0, 0), |(count, bytes), it| (count + 1, bytes + it.size));
            count < batches * BATCH_ROWS && bytes < batches * BATCH_BYTES
        };
        let mut moving = self.rows.values().filter(|it| !self.stalls.contains_key(&it.route));
        fits(1, &mut moving) && fits(MOST_BATCHES, &mut self.rows.values())
    }

    pub(super) fn send(&mut self, batch: Vec<Taken>) {
        self.note_answers();
        let (mut ids, mut messages, at) = (Vec::new(), Vec::new(), Instant::now());
        for Taken { id, route, properties, body, is_mandatory, age, failing_for } in batch {
            if self.rows.contains_key(&id) {
                continue;
            }
            // One row at a time finds out whether a stall is over.
            let stall = self.stalls.get(&route);
            if let Some(stall) = stall.filter(|_| self.rows.values().any(|it| it.route == route)) {
                let (error, wait) = (UNCONFIRMED.to_owned(), backoff(stall.since.elapsed()));
                self.results.failed.push(Failure { id, error, was_refused: false, wait });
                continue;
            }
            let size = properties.len() + body.len();
            match serde_json::from_str(&properties) {
                Ok(properties) => {
                    let message = Outgoing::raw(&route.0, &route.1, properties, body);
                    // It was encrypted when it was recorded, if it had to be.
                    messages.push(message.mandatory(is_mandatory).plaintext());
                    ids.push(id);
                    self.rows.insert(id, Sent { route, size, age, failing_for, at });
                }
                // serde's own words could quote a header, and this text shows in health.
                Err(error) => {
                    let error =
                        format!("its properties cannot be read at column {}", error.column());
                    self.fail(Failure { id, error, was_refused: true, wait: backoff(failing_for) });
                }
            }
        }

        while self.batches.try_join_next().is_some() {}
        if !messages.is_empty() {
            let (publisher, answer) = (self.broker.publisher(), self.answer.clone());
            self.batches.spawn(async move {
                let mut answers = publisher.send_each(messages);
                while let Some((index, result)) = answers.next().await {
                    let _ = answer.send((ids[index], result));
                }
            });
        }
    }

    /// Waits for an answer. It is safe to drop.
    pub(super) async fn answered(&mut self) {
        if let Some(answer) = self.answers.recv().await {
            self.note(answer);
        }
    }

    /// Takes in the answers that have come, and sees which routes are without.
    pub(super) fn note_answers(&mut self) {
        while let Ok(answer) = self.answers.try_recv() {
            self.note(answer);
        }
        if self.broker.blocked() != Blocked::No {
            return self.stalls.clear();
        }
        let (now, mut overtaken) = (Instant::now(), HashMap::<&Route, usize>::new());
        for Sent { route, at, .. } in self.rows.values() {
            let mut is_stalled = now - *at >= LATE;
            if *at + WELL_BEFORE < self.answered_up_to {
                let count = overtaken.entry(route).or_default();
                *count += 1;
                is_stalled |= *count >= MOST_OVERTAKEN;
            }
            if is_stalled {
                let stall = Stall { since: *at, last_in_flight: now };
                self.stalls.entry(route.clone()).or_insert(stall).last_in_flight = now;
            }
        }
        // By then each of its rows has been due again, so it has none left.
        self.stalls.retain(|_, stall| now - stall.last_in_flight < LONGEST_WAIT * 4);
    }

    fn note(&mut self, (id, result): Answer) {
        let Some(Sent { route, age, failing_for, at, .. }) = self.rows.remove(&id) else { return };
        self.metrics.count(&route, result.is_ok(), age);
        let kind = result.as_ref().err().map(PublishError::kind);
        let is_answered =
            !matches!(kind, Some(PublishErrorKind::NotSent | PublishErrorKind::Unknown));
        if is_answered {
            self.stalls.remove(&route);
            self.answered_up_to = self.answered_up_to.max(at);
        }
        let Err(error) = result else { return self.results.published.push(id) };
        // If no later row could go either, this one keeps its place.
        let is_an_outage = !is_answered && self.broker.blocked() != Blocked::No;
        let wait = if is_an_outage { Duration::ZERO } else { backoff(failing_for) };
        self.fail(Failure { id, error: error.to_string(), was_refused: is_answered, wait });
    }

    fn fail(&mut self, failure: Failure) {
        tracing::warn!(id = failure.id, error = failure.error, "outbox.publish_failed");
        self.results.failed.push(failure);
    }
}

/// Waiting as long again as the trouble has lasted doubles the wait each time.
fn backoff(so_far: Duration) -> Duration {
    so_far.clamp(SHORTEST_WAIT, LONGEST_WAIT)
}
