//! What is seen of a run: the broker's record, and what a probe around the stack adds to it.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::Service;
use tower_rabbitmq::{
    BoxError, Destination, HealthStatus, MemoryBroker, Message, Outcome, Stack,
    memory::{BrokerEvent, delivery_number},
};

/// Everything that happened in a run, in order.
#[derive(Clone, Default)]
pub(crate) struct Timeline(pub(crate) Vec<(Duration, Event)>);

#[derive(Clone, Debug)]
pub(crate) enum Event {
    Broker(BrokerEvent),
    /// The consumer called the stack.
    Called {
        delivery: u64,
        attempt: u32,
    },
    Answered {
        delivery: u64,
        outcome: Outcome,
    },
    /// The consumer dropped the stack's future before it had answered.
    CallDropped {
        delivery: u64,
    },
    WorkStarted {
        work: usize,
        delivery: u64,
        attempt: u32,
        worker: Worker,
    },
    WorkEnded {
        work: usize,
        ending: Ending,
    },
    /// What health said at the end of a fault, and how many messages waited in `queue` then.
    HealthChecked {
        status: HealthStatus,
        detail: String,
        queue: &'static str,
        waiting: usize,
    },
    /// The application paused or resumed the consumer of `queue`.
    Paused {
        queue: &'static str,
        is_paused: bool,
    },
    /// It began to stop that consumer alone.
    StopBegan {
        queue: &'static str,
        bound: Duration,
    },
    Stopped,
    DrainBegan {
        bound: Duration,
    },
    ProcessEnded {
        failure: Option<String>,
    },
    /// The run ended with nothing left to do, or was given up.
    RunEnded {
        is_finished: bool,
    },
    /// For the reader only. The audit learns of a fault from what the broker did.
    Note(String),
}

/// The user's code that has a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Worker {
    /// A `from_fn` layer, until it passes the message on.
    Layer,
    /// The handler, with so many messages in the same call.
    Handler { batch_size: usize },
}

/// How a piece of work ended, as the code that did it knows.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Ending {
    PassedOn,
    Succeeded {
        forward_to: Option<Destination>,
    },
    Failed {
        error: &'static str,
        wait: Option<Duration>,
    },
    /// It failed because a dependency is away.
    Outage {
        error: &'static str,
    },
    Rejected {
        error: &'static str,
    },
    Parked {
        error: &'static str,
    },
    Deferred {
        wait: Option<Duration>,
    },
    Requeued,
    Panicked,
    /// Its future was dropped.
    Interrupted,
}

/// Writes the timeline. Clones share it.
#[derive(Clone)]
pub(crate) struct Probe(Arc<Shared>);

struct Shared {
    memory: MemoryBroker,
    began: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    timeline: Timeline,
    work_started: usize,
}

impl Probe {
    pub(crate) fn new(memory: &MemoryBroker) -> Self {
        memory.start_recording();
        let shared =
            Shared { memory: memory.clone(), began: Instant::now(), state: Mutex::default() };
        Self(Arc::new(shared))
    }

    /// Adds an event, after all that the broker has done so far.
    pub(crate) fn add(&self, event: Event) {
        let Shared { memory, began, state } = &*self.0;
        let earlier = memory.take_record().into_iter();
        let events = &mut state.lock().timeline.0;
        events.extend(earlier.map(|entry| (entry.at - *began, Event::Broker(entry.event))));
        events.push((began.elapsed(), event));
    }

    /// The outermost layer, which records each call and its answer.
    pub(crate) fn around<S: Stack>(&self, stack: S) -> Probed<S> {
        Probed { inner: stack, probe: self.clone() }
    }

    /// For the user's code to call when it gets a message.
    pub(crate) fn start_work(&self, message: &Message, worker: Worker) -> WorkInProgress {
        let work = {
            let mut state = self.0.state.lock();
            state.work_started += 1;
            state.work_started
        };
        let attempt = message.envelope().attempt();
        self.add(Event::WorkStarted { work, delivery: number_of(message), attempt, worker });
        WorkInProgress { probe: self.clone(), work, ending: Ending::Interrupted }
    }

    pub(crate) fn work_started(&self) -> usize {
        self.0.state.lock().work_started
    }

    pub(crate) fn finish(&self, is_finished: bool) -> Timeline {
        self.add(Event::RunEnded { is_finished });
        std::mem::take(&mut self.0.state.lock().timeline)
    }
}

fn number_of(message: &Message) -> u64 {
    delivery_number(message).expect("the broker is recording")
}

/// Work that counts as interrupted if this is dropped before [`end`](Self::end).
pub(crate) struct WorkInProgress {
    probe: Probe,
    work: usize,
    ending: Ending,
}

impl WorkInProgress {
    pub(crate) fn end(mut self, ending: Ending) {
        self.ending = ending;
    }
}

impl Drop for WorkInProgress {
    fn drop(&mut self) {
        self.probe.add(Event::WorkEnded { work: self.work, ending: self.ending.clone() });
    }
}

#[derive(Clone)]
pub(crate) struct Probed<S> {
    inner: S,
    probe: Probe,
}

impl<S: Stack> Service<Message> for Probed<S> {
    type Response = Outcome;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Outcome, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, message: Message) -> Self::Future {
        // A call with a withdrawn message only passes a permit on.
        let call = (!message.is_withdrawn()).then(|| Call::begin(&self.probe, &message));
        let response = self.inner.call(message.clone());
        let answer = move |result| {
            let outcome = Outcome::from_result(result, &message);
            if let Some(mut call) = call {
                call.outcome = Some(outcome.clone());
            }
            Ok(outcome)
        };
        response.map(answer).boxed()
    }
}

/// Records how a call ended when it is dropped.
struct Call {
    probe: Probe,
    delivery: u64,
    outcome: Option<Outcome>,
}

impl Call {
    fn begin(probe: &Probe, message: &Message) -> Self {
        let delivery = number_of(message);
        probe.add(Event::Called { delivery, attempt: message.envelope().attempt() });
        Self { probe: probe.clone(), delivery, outcome: None }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let delivery = self.delivery;
        self.probe.add(match self.outcome.take() {
            Some(outcome) => Event::Answered { delivery, outcome },
            None => Event::CallDropped { delivery },
        });
    }
}

/// One line an event. It leaves out what differs between runs: dates, and the broker's name.
impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, event) in &self.0 {
            write!(f, "{:>9} ms  ", at.as_millis())?;
            match event {
                Event::Broker(BrokerEvent::Published { publish, routing_key, message, .. }) => {
                    let envelope = message.envelope();
                    write!(f, "Published {publish} to {routing_key}: message {}", envelope.id())?;
                    write!(f, " at attempt {}", envelope.attempt())?;
                    if let Some(delivery) = delivery_number(message) {
                        write!(f, ", from delivery {delivery}")?;
                    }
                    if let Some(reason) = envelope.error() {
                        write!(f, ", because {reason:?}")?;
                    }
                }
                Event::Broker(event) => write!(f, "{event:?}")?,
                Event::Answered { delivery, outcome } => {
                    write!(f, "Answered delivery {delivery}: {:?}", outcome.verdict())?;
                    if let Some(destination) = outcome.destination() {
                        write!(f, " to {destination:?}")?;
                    }
                    if let Some(delay) = outcome.delay() {
                        write!(f, " after {delay:?}")?;
                    }
                    if let Some(error) = outcome.error() {
                        write!(f, " ({error})")?;
                    }
                }
                Event::CallDropped { delivery } => {
                    write!(f, "Dropped the call of delivery {delivery}")?
                }
                Event::Note(note) => write!(f, "{note}")?,
                event => write!(f, "{event:?}")?,
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
