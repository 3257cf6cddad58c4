use std::{
    fmt,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::{Sleep, sleep};
use tower::Service;
use tower_rabbitmq_layers::{
    FromMessage, Message, Outgoing, PublishErrorKind,
    driver::{Stage, reached},
    format::describe,
};

use super::{
    RequestError, RequestErrorKind,
    inbox::Slot,
    listener::{Listener, queue_name},
};
use crate::{
    broker::{Broker, check_queue_name},
    publisher::Publisher,
    telemetry::RequestEnd,
    wire::{Error, ErrorKind, refusal::not_sent},
};

const DEFAULT_PREFIX: &str = "acemq-reply";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Publishes requests, and waits for their replies. Make one and clone it: clones share a reply
/// queue, which is deleted with the last of them.
///
/// It works until the broker is closed, so a handler gets its reply throughout the drain. It is also
/// a `Service<Outgoing>`, ready when a [`Publisher`] is.
///
/// ```
/// # use std::time::Duration;
/// # use tower::{ServiceBuilder, ServiceExt};
/// # use tower_rabbitmq::{reply::{self, Requester}, *};
/// # async fn ask(broker: Broker) -> Result<(), BoxError> {
/// let prices = ServiceBuilder::new()
///     .concurrency_limit(50)
///     .timeout(Duration::from_secs(2))
///     .service(Requester::start(&broker).await?);
///
/// let reply = prices.oneshot(Outgoing::to_queue("prices", Json("tea"))).await?;
/// let Json(cents): Json<u64> = reply::decode(&reply)?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Requester {
    broker: Broker,
    publisher: Publisher,
    listener: Arc<Listener>,
    timeout: Duration,
}

impl Requester {
    /// Declares a reply queue named `acemq-reply-` and a random part, and listens on it. It waits
    /// through an outage. Dropping the future leaves no queue behind.
    ///
    /// # Errors
    /// If the login may not declare or read that queue, or the shutdown's bound passes first.
    pub async fn start(broker: &Broker) -> Result<Self, Error> {
        Self::start_with_prefix(broker, DEFAULT_PREFIX).await
    }

    /// As [`start`](Self::start), for a login that may use only certain names. The queue's name is
    /// `prefix`, a hyphen and a random part.
    ///
    /// # Errors
    /// As [`start`](Self::start), or if `prefix` has over 222 bytes.
    pub async fn start_with_prefix(broker: &Broker, prefix: &str) -> Result<Self, Error> {
        check_queue_name(&queue_name(prefix))?;
        let listener = Listener::spawn(broker, prefix);
        tokio::select! {
            biased;
            inbox = listener.inbox() => inbox?,
            () = reached(broker.shutdown(), Stage::GraceOver) => {
                let why = "gave up waiting for a reply queue: shutting down";
                return Err(Error::new(ErrorKind::Shutdown, why));
            }
        };
        Ok(Self {
            broker: broker.clone(),
            publisher: broker.publisher(),
            listener: Arc::new(listener),
            timeout: DEFAULT_TIMEOUT,
        })
    }

    /// Sets how long a call of this clone may take; 30 s by default. The request outlives its call,
    /// unless it has a [time to live](Outgoing::time_to_live).
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Publishes `request`, and reads its reply as a handler's argument is read: as a `Json<T>`, a
    /// `String`, the whole [`Message`], or any other [extractor](crate::extract).
    ///
    /// The request gets a new correlation id, in place of any that it has. If the future is dropped,
    /// the request may still run, and its reply is dropped.
    ///
    /// # Errors
    /// The [kind](RequestErrorKind) says whether the request may have run.
    pub async fn ask<T: FromMessage>(&self, request: Outgoing) -> Result<T, RequestError> {
        decode(&self.clone().run(request).await?)
    }

    async fn run(self, request: Outgoing) -> Result<Message, RequestError> {
        let mut record = self.broker.outbound().requests.start(request.routing_key());
        let result = self.send_and_wait(request).await;
        record.set_end(match result.as_ref().map_err(RequestError::kind) {
            Ok(_) => RequestEnd::Answered,
            Err(RequestErrorKind::TimedOut) => RequestEnd::TimedOut,
            Err(_) => RequestEnd::Failed,
        });
        result
    }

    async fn send_and_wait(mut self, mut request: Outgoing) -> Result<Message, RequestError> {
        let mut deadline = pin!(sleep(self.timeout));
        let mut slot = self.take_slot(deadline.as_mut()).await?;
        slot.mark(&mut request);

        let waited = |what| {
            let detail = format_args!("{what} after {:?}", self.timeout);
            RequestError::new(RequestErrorKind::TimedOut, detail)
        };
        let mut publishing = self.publisher.call(request);
        let published = tokio::select! {
            biased;
            answer = slot.answer() => {
                if !is_lost(&answer) {
                    // The reply has overtaken the confirm, which still has to be counted.
                    tokio::spawn(publishing);
                }
                return answer;
            }
            published = &mut publishing => published,
            () = &mut deadline => return Err(waited("the broker had not confirmed the request")),
        };
        let doubt = match published {
            Ok(()) => None,
            // It may have arrived, and then the reply will tell.
            Err(cause) if cause.kind() == PublishErrorKind::Unknown => Some(cause),
            Err(cause) => return Err(cause.into()),
        };
        tokio::select! {
            biased;
            answer = slot.answer() => answer,
            () = deadline => Err(doubt.map_or_else(|| waited("gave up"), RequestError::from)),
        }
    }

    async fn take_slot(&self, deadline: Pin<&mut Sleep>) -> Result<Slot, RequestError> {
        let refusal = tokio::select! {
            biased;
            inbox = self.listener.inbox() => match inbox {
                Ok(inbox) => return Ok(inbox.take_slot()),
                Err(cause) => not_sent(cause.public_text()),
            },
            () = deadline => match self.broker.consuming().current() {
                Ok(_) => not_sent("no reply queue could be made in time"),
                Err(outage) => not_sent(outage.public_text()),
            },
        };
        Err(refusal.into())
    }
}

fn is_lost(answer: &Result<Message, RequestError>) -> bool {
    answer.as_ref().is_err_and(|error| error.kind() == RequestErrorKind::ConnectionLost)
}

/// Reads a reply as [`Requester::ask`] does, for a requester that is wrapped in layers.
///
/// # Errors
/// [`RequestErrorKind::Undecodable`], with the extractor's words.
pub fn decode<T: FromMessage>(reply: &Message) -> Result<T, RequestError> {
    // The extractor's error is marked as unreadable. If it were kept as the source, a handler that
    // passed this one on would have its own message parked.
    T::from_message(reply, &())
        .map_err(|error| RequestError::new(RequestErrorKind::Undecodable, describe(&*error)))
}

impl Service<Outgoing> for Requester {
    type Response = Message;
    type Error = RequestError;
    type Future = BoxFuture<'static, Result<Message, RequestError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), RequestError>> {
        self.publisher.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: Outgoing) -> Self::Future {
        let unready = self.clone();
        std::mem::replace(self, unready).run(request).boxed()
    }
}

impl fmt::Debug for Requester {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Requester")
            .field("broker", &self.broker)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
