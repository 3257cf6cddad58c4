//! A handler that the test answers by hand, and a consumer that runs in the background.

use std::{
    ops::Deref,
    task::{Context, Poll},
};

use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
};
use tower::util::BoxCloneSyncService;
use tower_rabbitmq::*;
use tower_rabbitmq_layers::driver::{Driver, Plan};

pub type Scripted = BoxCloneSyncService<Message, Outcome, BoxError>;

pub fn scripted() -> (Scripted, Calls) {
    let (sender, calls) = mpsc::unbounded_channel();
    let service = handler(move |message: Message| async move {
        let (reply, answer) = oneshot::channel::<Result<Outcome, BoxError>>();
        let _ = sender.send(Call { message, reply });
        match answer.await {
            Ok(answer) => answer,
            Err(_unanswered) => std::future::pending().await,
        }
    });
    (BoxCloneSyncService::new(service), Calls(calls))
}

/// A service whose `poll_ready` gives this error.
#[derive(Clone)]
pub struct FailsToReady(pub fn() -> BoxError);

pub const POOL_CLOSED: FailsToReady = FailsToReady(|| "the pool is closed".into());

impl tower::Service<Message> for FailsToReady {
    type Response = Outcome;
    type Error = BoxError;
    type Future = std::future::Ready<Result<Outcome, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Err(self.0()))
    }

    fn call(&mut self, _: Message) -> Self::Future {
        unreachable!("it is never ready")
    }
}

pub struct Calls(mpsc::UnboundedReceiver<Call>);

impl Calls {
    pub async fn next(&mut self) -> Call {
        self.0.recv().await.expect("the service is gone")
    }

    pub async fn take(&mut self, count: usize) -> Vec<Call> {
        let mut calls = Vec::new();
        while calls.len() < count {
            calls.push(self.next().await);
        }
        calls
    }

    #[track_caller]
    pub fn assert_none(&mut self) {
        if let Ok(call) = self.0.try_recv() {
            panic!("the handler ran for {:?}", call.message);
        }
    }
}

/// A running handler. Dropped unanswered, it never returns.
pub struct Call {
    pub message: Message,
    reply: oneshot::Sender<Result<Outcome, BoxError>>,
}

impl Call {
    pub fn answer(self, outcome: Outcome) -> Message {
        let _ = self.reply.send(Ok(outcome));
        self.message
    }

    pub fn ack(self) -> Message {
        self.answer(Outcome::ack())
    }

    pub fn fail(self, error: impl Into<BoxError>) -> Message {
        let _ = self.reply.send(Err(error.into()));
        self.message
    }

    /// Resolves when the handler's future is dropped.
    pub async fn aborted(&mut self) {
        self.reply.closed().await;
    }

    pub fn attempt(&self) -> u32 {
        self.envelope().attempt()
    }
}

impl Deref for Call {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

pub struct Running {
    pub broker: Broker,
    pub task: JoinHandle<Result<Report, Error>>,
}

pub fn start(broker: &Broker, consumer: Consumer, stack: impl Stack) -> Running {
    Running { broker: broker.clone(), task: tokio::spawn(consumer.run(stack)) }
}

/// A consumer that declares nothing, and starts although its side queues may be missing.
pub fn unchecked(broker: &Broker, queue: &str) -> Consumer {
    Consumer::new(broker, queue).declare(false).check_at_start(false)
}

/// Starts a default consumer of `q`.
pub fn consume(broker: &Broker, stack: impl Stack) -> Running {
    start(broker, Consumer::new(broker, "q"), stack)
}

impl Running {
    pub async fn end(self) -> Result<Report, Error> {
        self.broker.close().await.unwrap();
        self.task.await.unwrap()
    }

    pub async fn stop(self) -> Report {
        self.end().await.unwrap()
    }
}

/// What a consumer would do with `message`, with no broker.
pub async fn plan_for(mut stack: impl Stack, message: MessageBuilder) -> Plan {
    let driver = Driver::new("test", 1, 1, &Shutdown::new(), None);
    let message = message.source(driver.source().clone()).build();
    assert!(std::future::poll_fn(|cx| stack.poll_ready(cx)).await.is_ok());
    let plan = Plan::of(driver.call(&mut stack, &message).await, &message);
    Driver::settle(&message, settle::Settlement::Acked);
    plan
}

pub fn again(message: &Message) -> MessageBuilder {
    Message::builder().properties(message.properties().clone()).body(message.body().clone())
}

/// Runs a group under a supervisor that leaves the broker open until the shutdown.
pub fn run_group<S: Stack + Clone>(
    broker: &Broker,
    consumer: Consumer,
    subscriptions: usize,
    stack: S,
) -> impl Future<Output = Result<Report, Error>> + use<S> {
    let handle = consumer.handle();
    let supervisor = Supervisor::new(broker).group(consumer, subscriptions, stack);
    let stays_open = supervisor.handle();
    tokio::spawn(async move { (supervisor.run().await, stays_open) });
    async move { handle.stopped().await }
}
