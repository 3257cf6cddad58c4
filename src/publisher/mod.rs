use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use parking_lot::Mutex;
use tokio::{sync::OwnedSemaphorePermit, time::timeout_at};
use tokio_util::sync::PollSemaphore;
use tower::Service;
use tower_rabbitmq_layers::{Outgoing, PublishError, PublishErrorKind, format::names};

use crate::{
    broker::Broker,
    outbound::{Confirm, Outbound},
    telemetry::PublishRecord,
    transport::Lane,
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
#[derive(Debug)]
pub struct Publisher {
    broker: Broker,
    permits: PollSemaphore,
    permit: Option<OwnedSemaphorePermit>,
}

/// A publish that has been started, or refused.
struct Started {
    confirm: Result<(Confirm, OwnedSemaphorePermit), PublishError>,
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
        Self {
            permits: PollSemaphore::new(broker.outbound().permits.clone()),
            broker,
            permit: None,
        }
    }

    /// Publishes `message` and waits for its confirm. During an outage it waits for the connection,
    /// within the same [timeout](crate::BrokerBuilder::confirm_timeout).
    ///
    /// If the future is dropped, the message may still arrive.
    ///
    /// # Errors
    /// The [kind](PublishErrorKind) says whether it is safe to send again.
    pub async fn send(&self, message: Outgoing) -> Result<(), PublishError> {
        let _caller = self.outbound().callers.token();
        self.start(message, Ok(None)).await.finish().await
    }

    /// Publishes `messages` in order, many at a time, and returns a result for each, by index.
    ///
    /// Once one is [not sent](PublishErrorKind::NotSent), or the shutdown's bound has passed, the
    /// rest are not sent either. If the future is dropped, some of them may still arrive.
    pub fn send_all(
        &self,
        messages: impl IntoIterator<Item = Outgoing>,
    ) -> BoxFuture<'_, Vec<Result<(), PublishError>>> {
        // A future that held the iterator could not be spawned if that had a borrowing closure.
        self.send_in_order(messages.into_iter().collect()).boxed()
    }

    async fn send_in_order(&self, messages: Vec<Outgoing>) -> Vec<Result<(), PublishError>> {
        let _caller = self.outbound().callers.token();
        let refusal = Mutex::new(None);
        let start = |message| async {
            let earlier = refusal.lock().clone();
            let turn = match earlier {
                Some(error) => Err(error),
                None => self.turn_before_the_bound().await,
            };
            let started = self.start(message, turn.map(Some)).await;
            if let Err(error) = &started.confirm
                && error.kind() == PublishErrorKind::NotSent
            {
                *refusal.lock() = Some(error.clone());
            }
            started
        };
        stream::iter(messages)
            .then(start)
            .boxed()
            .map(Started::finish)
            .buffered(usize::MAX)
            .boxed()
            .collect()
            .await
    }

    async fn turn_before_the_bound(&self) -> Result<OwnedSemaphorePermit, PublishError> {
        let past_the_bound = || not_sent("the shutdown's bound has passed");
        let permit = self.permit().await;
        if self.broker.shutdown().is_cancelled() { Err(past_the_bound()) } else { permit }
    }

    /// `turn` is a permit that the caller already has, or its reason to refuse the message.
    async fn start(
        &self,
        message: Outgoing,
        turn: Result<Option<OwnedSemaphorePermit>, PublishError>,
    ) -> Started {
        let mistake = message.mistake().cloned();
        let is_mandatory = message.is_mandatory();
        let mut content = Content::from(message);
        let headers = &mut content.properties.headers;
        if headers.get(names::ID).is_some() && headers.get(names::ORIGIN).is_none() {
            headers.insert(names::ORIGIN, self.outbound().origin.as_str());
        }
        let record = self.outbound().metrics.start(&mut content);
        let confirm = match mistake.map_or(turn, Err) {
            Ok(permit) => self.submit(content, is_mandatory, permit).await,
            Err(error) => Err(error),
        };
        Started { confirm, record }
    }

    async fn submit(
        &self,
        content: Content,
        is_mandatory: bool,
        permit: Option<OwnedSemaphorePermit>,
    ) -> Result<(Confirm, OwnedSemaphorePermit), PublishError> {
        let outbound = self.outbound();
        if content.body.len() > outbound.max_message_size {
            let why = format!(
                "the body has {} bytes, and the limit is {}",
                content.body.len(),
                outbound.max_message_size
            );
            return Err(PublishError::new(PublishErrorKind::TooLarge, why));
        }
        let permit = match permit {
            Some(permit) => permit,
            None => self.permit().await?,
        };
        let deadline = outbound.deadline();
        let connection = outbound.connection(deadline).await?;
        Ok((
            outbound.submit(&*connection, Arc::new(content), is_mandatory, Lane::User, deadline)?,
            permit,
        ))
    }

    async fn permit(&self) -> Result<OwnedSemaphorePermit, PublishError> {
        let outbound = self.outbound();
        if let Ok(permit) = outbound.permits.clone().try_acquire_owned() {
            return Ok(permit);
        }
        outbound.refuse_if_blocked()?;
        let permit =
            timeout_at(outbound.deadline(), outbound.permits.clone().acquire_owned()).await;
        permit
            .ok()
            .and_then(Result::ok)
            .ok_or_else(|| not_sent("too many publishes are waiting for their confirms"))
    }

    fn outbound(&self) -> &Outbound {
        self.broker.outbound()
    }
}

impl Started {
    async fn finish(self) -> Result<(), PublishError> {
        let result = match self.confirm {
            Ok((confirm, _permit)) => confirm.wait().await,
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

impl Service<Outgoing> for Publisher {
    type Response = ();
    type Error = PublishError;
    type Future = BoxFuture<'static, Result<(), PublishError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), PublishError>> {
        // When blocked, `call` refuses at once. An error here would end the service for good.
        if self.permit.is_none() && self.outbound().refuse_if_blocked().is_ok() {
            self.permit = ready!(self.permits.poll_acquire(cx));
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, message: Outgoing) -> Self::Future {
        let (this, permit, caller) =
            (self.clone(), self.permit.take(), self.outbound().callers.token());
        async move {
            let _caller = caller;
            this.start(message, Ok(permit)).await.finish().await
        }
        .boxed()
    }
}
