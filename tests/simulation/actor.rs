//! The user's code: a handler and a `from_fn` layer that do as each message's script says.

use std::{io, sync::Arc};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tower_rabbitmq::{
    BoxError, Destination, Message, Next, Outcome, Outgoing, fatal, retry_after,
    simulation::custom::{Ending, Work, Worker, World},
};

use crate::scenario::{Millis, Script, Step, Then, duration};

/// The outer error is how a handler fails through `anyhow`.
type Played = anyhow::Result<Result<Outcome, BoxError>>;

/// Where an ack with a destination or a publish sends its message.
pub(crate) const FORWARD_QUEUE: &str = "q.out";

/// Plays the scripts of one queue's messages, whose ids are their indexes. Clones share their progress.
#[derive(Clone)]
pub(crate) struct Actor {
    world: World,
    remaining: Arc<Mutex<Vec<Script>>>,
    uses_anyhow: bool,
    pub(crate) crash: Arc<Notify>,
}

impl Actor {
    pub(crate) fn new(world: &World, scripts: &[Script], uses_anyhow: bool) -> Self {
        Self {
            world: world.clone(),
            remaining: Arc::new(Mutex::new(scripts.to_vec())),
            uses_anyhow,
            crash: Arc::default(),
        }
    }

    pub(crate) async fn pass_on(self, message: Message, next: Next) -> Outcome {
        let work = self.world.start_work(&message, Worker::Layer);
        let takes = take_first(&mut self.remaining.lock()[index_of(&message)].layer_takes);
        spend(takes.unwrap_or(0)).await;
        work.end(Ending::PassedOn);
        next.run(message).await
    }

    pub(crate) async fn handle(self, message: Message) -> Played {
        let (work, then) = self.begin(&message, 1).await;
        self.end(&message, work, then)
    }

    /// The members end together, since a batch that panics or is dropped must have no effect.
    pub(crate) async fn handle_batch(self, messages: Vec<Message>) -> Vec<Played> {
        let begun = join_all(messages.iter().map(|it| self.begin(it, messages.len()))).await;
        let mut members: Vec<_> = messages.iter().zip(begun).collect();
        if let Some(index) = members.iter().position(|(_, (_, then))| *then == Then::Panic) {
            members.swap(0, index);
        }
        members.into_iter().map(|(message, (work, then))| self.end(message, work, then)).collect()
    }

    async fn begin(&self, message: &Message, batch_size: usize) -> (Work, Then) {
        let work = self.world.start_work(message, Worker::Handler { batch_size });
        if self.remaining.lock()[index_of(message)].crashes {
            self.crash.notify_waiters();
            std::future::pending::<()>().await;
        }
        let step = take_first(&mut self.remaining.lock()[index_of(message)].steps);
        let Step(takes, then) = step.unwrap_or(Step(0, Then::Ack));
        spend(takes).await;
        (work, then)
    }

    fn end(&self, message: &Message, work: Work, then: Then) -> Played {
        let (ending, result) = match then {
            Then::Ack => (Ending::Succeeded { forward_to: None }, Ok(Ok(Outcome::ack()))),
            Then::AckAndForward => {
                let destination = Destination::Queue(FORWARD_QUEUE.to_owned());
                let outcome = Outcome::ack().with_destination(destination.clone());
                (Ending::Succeeded { forward_to: Some(destination) }, Ok(Ok(outcome)))
            }
            Then::AckAndPublish => {
                // With the delivery's own headers, so that the audit can tell where it came from.
                let properties = message.properties().clone();
                let hop = Outgoing::raw("", FORWARD_QUEUE, properties, message.body().clone());
                let forward_to = Some(Destination::Queue(FORWARD_QUEUE.to_owned()));
                (Ending::Succeeded { forward_to }, Ok(Ok(Outcome::ack().and_publish(hop))))
            }
            Then::Fail => {
                let error = "out of stock";
                (Ending::Failed { error, wait: None }, Ok(Err(error.into())))
            }
            Then::RetryAfter(wait) => {
                let error = "busy";
                let wait = duration(wait);
                (Ending::Failed { error, wait: Some(wait) }, self.fail(retry_after(error, wait)))
            }
            Then::Outage => {
                let error = "the database is away";
                (Ending::Outage { error }, self.fail(io::Error::other(error)))
            }
            Then::Fatal => {
                let error = "no such customer";
                (Ending::Rejected { error }, self.fail(fatal(error)))
            }
            Then::Park => {
                let error = "unreadable";
                (Ending::Parked { error }, Ok(Ok(Outcome::park(error))))
            }
            Then::Defer => (Ending::Deferred { wait: None }, Ok(Ok(Outcome::defer()))),
            Then::DeferFor(wait) => {
                let wait = duration(wait);
                (Ending::Deferred { wait: Some(wait) }, Ok(Ok(Outcome::defer().with_delay(wait))))
            }
            Then::Requeue => (Ending::Requeued, Ok(Ok(Outcome::requeue()))),
            Then::Panic => {
                work.end(Ending::Panicked);
                // This skips the panic hook, which would print it.
                std::panic::resume_unwind(Box::new("the script says so"))
            }
        };
        work.end(ending);
        result
    }

    fn fail(&self, error: impl std::error::Error + Send + Sync + 'static) -> Played {
        if self.uses_anyhow { Err(error.into()) } else { Ok(Err(error.into())) }
    }
}

fn index_of(message: &Message) -> usize {
    message.envelope().id().parse().unwrap()
}

fn take_first<T>(items: &mut Vec<T>) -> Option<T> {
    (!items.is_empty()).then(|| items.remove(0))
}

async fn spend(time: Millis) {
    if time > 0 {
        tokio::time::sleep(duration(time)).await;
    }
}
