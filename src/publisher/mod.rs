use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    vec,
};

use futures_util::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use tower::Service;
use tower_rabbitmq_layers::{
    Outgoing, PublishError, PublishErrorKind, driver::as_sent, format::names,
};

use crate::{
    broker::Broker,
    outbound::{Outbound, Reservation},
    telemetry::PublishRecord,
    transport::{Confirm, Traffic, too_large},
    wire::{Content, refusal::not_sent},
};

/// Publishes with confirms. `Ok` means that the message is in at least one queue.
///
/// It works until the broker is closed, so a handler can publish throughout the drain. It is also a
/// `Service<Outgoing>`, ready while the outstanding confirms are under their limit.
///
/// ```
/// # use tower_rabbitmq::*;
/// # async fn publish(broker: Broker) -> Result<(), PublishError> {
/// broker.publisher().send(Outgoing::to_queue("orders", Json(7))).await
/// # }
/// ```
pub struct Publisher {
    broker: Broker,
    reserving: Option<Pin<Box<dyn Future<Output = Reservation> + Send + Sync>>>,
    reservation: Option<Reservation>,
}

/// How a message comes to be published.
enum Turn {
    /// By itself, with the room that `poll_ready` reserved, if it did.
    Alone(Option<Reservation>),
    InBatch,
    /// In a batch, behind one that could not be sent for this reason.
    Forfeited(PublishError),
}

/// A message as it goes out. It is small, since each future on its way has room for a copy.
struct Prepared {
    content: Result<Arc<Content>, PublishError>,
    is_mandatory: bool,
    record: PublishRecord,
}

/// A publish that has been started, or refused.
struct Started {
    confirm: Result<Confirm, PublishError>,
    record: PublishRecord,
}

impl Broker {
    /// A publisher. All of a broker's publishers share one limit on outstanding confirms.
    pub fn publisher(&self) -> Publisher {
        Publisher::new(self.clone())
    }
}

impl Publisher {
    fn new(broker: Broker) -> Self {
        Self { broker, reserving: None, reservation: None }
    }

    /// Publishes `message` and waits for its confirm. During an outage it waits for the connection,
    /// within the same [timeout](crate::BrokerBuilder::confirm_timeout).
    ///
    /// If the future is dropped, the message may still arrive, and counts as outstanding until the
    /// broker answers.
    ///
    /// # Errors
    /// The [kind](PublishErrorKind) says whether it is safe to send again.
    pub async fn send(&self, message: Outgoing) -> Result<(), PublishError> {
        let _caller = self.outbound().callers.token();
        let prepared = self.prepare(message);
        let started = self.start(prepared, Turn::Alone(None)).await;
        started.finish().await
    }

    /// As [`send`](Self::send), but once the message is written its confirm counts however late it comes.
    pub(crate) async fn send_patiently(&self, message: Outgoing) -> Result<(), PublishError> {
        let _caller = self.outbound().callers.token();
        let prepared = self.prepare(message);
        let started = self.start(prepared, Turn::Alone(None)).await;
        started.finish_with(Confirm::wait_however_late).await
    }

    /// Publishes `messages` in order, many at a time, and returns a result for each, by index.
    ///
    /// Once one is [not sent](PublishErrorKind::NotSent) for want of a connection or of room, or the
    /// shutdown's bound has passed, the rest are not sent either. If the future is dropped, some of
    /// them may still arrive.
    pub fn send_all(
        &self,
        messages: impl IntoIterator<Item = Outgoing>,
    ) -> BoxFuture<'_, Vec<Result<(), PublishError>>> {
        let answers = self.send_each(messages);
        Box::pin(async {
            let mut answers: Vec<_> = answers.collect().await;
            answers.sort_unstable_by_key(|&(index, _)| index);
            answers.into_iter().map(|(_, result)| result).collect()
        })
    }

    /// As [`send_all`](Self::send_all), but gives each result as soon as it is known, with its index. So
    /// one queue that confirms nothing does not keep back the results of the others.
    pub fn send_each(
        &self,
        messages: impl IntoIterator<Item = Outgoing>,
    ) -> BoxStream<'_, (usize, Result<(), PublishError>)> {
        // A stream that held the iterator could not be spawned if that had a borrowing closure.
        let messages = Vec::from_iter(messages).into_iter();
        let start_next = move |(mut rest, refusal): (vec::IntoIter<_>, Option<_>)| async move {
            let turn = refusal.clone().map_or(Turn::InBatch, Turn::Forfeited);
            let started = self.start(self.prepare(rest.next()?), turn).await;
            let error = started.confirm.as_ref().err();
            let not_sent = error.filter(|it| it.kind() == PublishErrorKind::NotSent).cloned();
            Some((started, (rest, not_sent.or(refusal))))
        };
        let mut caller = None;
        let mut answers = stream::unfold((messages, None), start_next)
            .enumerate()
            .map(|(index, started)| started.finish().map(move |result| (index, result)))
            .buffer_unordered(usize::MAX)
            .boxed();
        // The broker does not close from the first poll until the stream is dropped.
        Box::pin(stream::poll_fn(move |cx| {
            caller.get_or_insert_with(|| self.outbound().callers.token());
            answers.poll_next_unpin(cx)
        }))
    }

    fn prepare(&self, message: Outgoing) -> Prepared {
        let message = as_sent(message);
        let mistake = message.mistake().cloned();
        let is_mandatory = message.is_mandatory();
        let mut content = Content::from(message);
        let headers = &mut content.properties.headers;
        if headers.get(names::ID).is_some() && headers.get(names::ORIGIN).is_none() {
            headers.insert(names::ORIGIN, self.outbound().origin.clone());
        }
        let record = self.outbound().metrics.start(&mut content);
        Prepared { content: mistake.map_or_else(|| Ok(content.into()), Err), is_mandatory, record }
    }

    async fn start(&self, prepared: Prepared, turn: Turn) -> Started {
        let confirm = match prepared.content {
            Ok(content) => self.submit(content, prepared.is_mandatory, turn).await,
            Err(mistake) => Err(mistake),
        };
        Started { confirm, record: prepared.record }
    }

    async fn submit(
        &self,
        content: Arc<Content>,
        is_mandatory: bool,
        turn: Turn,
    ) -> Result<Confirm, PublishError> {
        let outbound = self.outbound();
        let (reservation, stops_at_the_bound) = match turn {
            Turn::Alone(reservation) => (reservation, false),
            Turn::InBatch => (None, true),
            Turn::Forfeited(refusal) => return Err(refusal),
        };
        if content.body.len() > outbound.max_message_size {
            return Err(too_large(content.body.len(), outbound.max_message_size));
        }
        let deadline = outbound.deadline();
        let admission = outbound.admit(&content, Traffic::User, reservation, deadline).await;
        if stops_at_the_bound && self.broker.shutdown().is_cancelled() {
            return Err(not_sent("the shutdown's bound has passed"));
        }
        outbound.submit(content, is_mandatory, admission?, deadline).await
    }

    fn outbound(&self) -> &Outbound {
        self.broker.outbound()
    }
}

impl Started {
    fn finish(self) -> impl Future<Output = Result<(), PublishError>> {
        self.finish_with(Confirm::wait)
    }

    async fn finish_with<F>(self, wait: fn(Confirm) -> F) -> Result<(), PublishError>
    where
        F: Future<Output = Result<(), PublishError>>,
    {
        let result = match self.confirm {
            Ok(confirm) => wait(confirm).await,
            Err(refusal) => Err(refusal),
        };
        self.record.finish(&result);
        result
    }
}

/// A clone is not ready, whatever the original was.
impl Clone for Publisher {
    fn clone(&self) -> Self {
        Self::new(self.broker.clone())
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").field("broker", &self.broker).finish_non_exhaustive()
    }
}

impl Service<Outgoing> for Publisher {
    type Response = ();
    type Error = PublishError;
    type Future = BoxFuture<'static, Result<(), PublishError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), PublishError>> {
        let outbound = self.broker.outbound();
        // When blocked, `call` refuses at once. An error here would end the service for good.
        if self.reservation.is_none() && outbound.refuse_if_blocked().is_ok() {
            let reserving = self.reserving.get_or_insert_with(|| Box::pin(outbound.reserve()));
            self.reservation = Some(ready!(reserving.poll_unpin(cx)));
        }
        self.reserving = None;
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, message: Outgoing) -> Self::Future {
        let this = self.clone();
        let turn = Turn::Alone(self.reservation.take());
        let caller = self.outbound().callers.token();
        async move {
            let _caller = caller;
            let prepared = this.prepare(message);
            let started = this.start(prepared, turn).await;
            started.finish().await
        }
        .boxed()
    }
}
