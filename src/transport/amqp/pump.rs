//! Publishes to one exchange on a channel of its own, so that a missing or forbidden exchange fails
//! only its own messages.
//!
//! lapin may attach a returned message to an earlier publish's confirm, though never a later one's.
//! So confirms are read strictly in publish order, none is ever dropped, and each return is
//! matched to the oldest publish in flight with the same route, id and body.

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use lapin::{
    Confirmation, ExchangeKind,
    message::BasicReturnMessage,
    options::{BasicPublishOptions, ExchangeDeclareOptions},
};
use tokio::sync::mpsc::UnboundedReceiver;
use tower_rabbitmq_layers::{PublishError, PublishErrorKind};

use super::{encode, from_lapin};
use crate::{
    transport::PublishRequest,
    wire::{Content, ErrorKind, Result, refusal},
};

/// An unused channel is given back, since a connection has only some two thousand.
const IDLE: Duration = Duration::from_secs(60);

pub(super) async fn run(
    connection: Arc<lapin::Connection>,
    mut requests: UnboundedReceiver<PublishRequest>,
) {
    let mut open: Option<Arc<lapin::Channel>> = None;
    loop {
        let request = match tokio::time::timeout(IDLE, requests.recv()).await {
            Ok(Some(request)) => request,
            Ok(None) => return,
            Err(_idle) => {
                open = None;
                continue;
            }
        };
        let channel = match open.take().filter(|channel| channel.status().connected()) {
            Some(channel) => Ok(channel),
            None => open_channel(&connection, &request.content.exchange).await.map(Arc::new),
        };
        match channel {
            Ok(channel) => {
                pump_until_confirmed(&channel, request, &mut requests).await;
                open = Some(channel);
            }
            Err(error) => {
                let waiting = std::iter::from_fn(|| requests.try_recv().ok());
                let refusal = refusal::before_sending(&error);
                [request]
                    .into_iter()
                    .chain(waiting)
                    .for_each(|request| request.answer(Err(refusal.clone())));
            }
        }
    }
}

async fn open_channel(connection: &lapin::Connection, exchange: &str) -> Result<lapin::Channel> {
    let mut channel = connection.create_channel().await.map_err(from_lapin)?;
    if !exchange.is_empty() {
        let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
        let found = channel.exchange_declare(
            encode::name(exchange),
            ExchangeKind::Direct,
            passive,
            Default::default(),
        );
        match found.await.map_err(from_lapin) {
            Ok(()) => {}
            // A login may be allowed to publish where it may not look.
            Err(error) if error.kind() == ErrorKind::AccessRefused => {
                channel = connection.create_channel().await.map_err(from_lapin)?
            }
            Err(error) => return Err(error),
        }
    }
    channel.confirm_select(Default::default()).await.map_err(from_lapin)?;
    Ok(channel)
}

/// Returns when nothing is in flight.
async fn pump_until_confirmed(
    channel: &Arc<lapin::Channel>,
    first: PublishRequest,
    requests: &mut UnboundedReceiver<PublishRequest>,
) {
    let mut in_flight = InFlight::default();
    in_flight.send(channel, first);
    poll_fn(|cx| {
        while channel.status().connected()
            && let Poll::Ready(Some(request)) = requests.poll_recv(cx)
        {
            in_flight.send(channel, request);
        }
        in_flight.poll_confirms(cx)
    })
    .await;
}

#[derive(Default)]
struct InFlight(VecDeque<Sent>);

struct Sent {
    request: PublishRequest,
    confirm: BoxFuture<'static, lapin::Result<Confirmation>>,
    returned: bool,
}

impl InFlight {
    fn send(&mut self, channel: &Arc<lapin::Channel>, request: PublishRequest) {
        let (channel, content) = (channel.clone(), request.content.clone());
        let mut confirm = async move {
            let Content { exchange, routing_key, properties, body } = &*content;
            let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
            let (exchange, routing_key) = (encode::name(exchange), encode::name(routing_key));
            channel
                .basic_publish(
                    exchange,
                    routing_key,
                    mandatory,
                    body,
                    encode::properties(properties),
                )
                .await?
                .await
        }
        .boxed();
        // The first poll queues the frames. Only the oldest confirm needs to wake us.
        if let Poll::Ready(early) = confirm.poll_unpin(&mut Context::from_waker(Waker::noop())) {
            confirm = std::future::ready(early).boxed();
        }
        self.0.push_back(Sent { request, confirm, returned: false });
    }

    fn poll_confirms(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(oldest) = self.0.front_mut() {
            let confirmation = std::task::ready!(oldest.confirm.poll_unpin(cx));
            self.confirm_oldest(confirmation);
        }
        Poll::Ready(())
    }

    fn confirm_oldest(&mut self, confirmation: lapin::Result<Confirmation>) {
        if let Ok(Confirmation::Ack(Some(returned)) | Confirmation::Nack(Some(returned))) =
            &confirmation
            && let Some(sent) = self
                .0
                .iter_mut()
                .find(|sent| !sent.returned && is_return_of(returned, &sent.request.content))
        {
            sent.returned = true;
        }
        let Some(Sent { request, returned, .. }) = self.0.pop_front() else { return };
        let result = match confirmation {
            _ if returned => Err(refusal::returned(&request.content)),
            Ok(Confirmation::Ack(_)) => Ok(()),
            Ok(_) => Err(refusal::nacked()),
            // The culprit and its neighbours get the same error, whether or not they were stored.
            Err(error) => Err(PublishError::new(PublishErrorKind::Unknown, from_lapin(error))),
        };
        request.answer(result);
    }
}

fn is_return_of(returned: &BasicReturnMessage, content: &Content) -> bool {
    returned.routing_key.as_str() == content.routing_key
        && returned.properties.message_id().as_ref().map(|id| id.as_str())
            == content.properties.message_id.as_deref()
        && returned.data == content.body
}
