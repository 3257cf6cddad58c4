use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt, future::BoxFuture};
use lapin::ConnectionProperties;
use tokio::{runtime::Handle, time::timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    address::Address,
    channel::AmqpChannel,
    close_within_bound,
    driver::{SharedMultiplexer, drive},
    errors::{connection_closed, from_lapin},
    handshake::handshake,
    multiplexer::{ChannelAllowance, Multiplexer, Tuning},
    protocol::REPLY_SUCCESS,
    read::Method,
    socket,
    write::Command,
};
use crate::{
    secret::Secret,
    topology::{Declaration, EXPIRES, QueueStatus, Removal},
    transport::{Channel, Connection, PublishRequest, Status},
    watched::Watched,
    wire::{Error, ErrorKind, Result, said::Said},
};

/// Only the handshake's frames and heartbeats pass between lapin and the driver.
const PIPE_SIZE: usize = 64 << 10;
/// RabbitMQ's own waits for a node or a queue are over sooner.
const LONGEST_CALL: Duration = Duration::from_secs(150);

pub(super) struct AmqpConnection {
    lapin: Arc<lapin::Connection>,
    shared: Arc<SharedMultiplexer>,
    frame_size: usize,
    virtual_host: String,
    /// Aborting it closes the socket, even if the broker will not answer a close.
    driver: Arc<AbortOnDropHandle<()>>,
    runtime: &'static Handle,
}

impl AmqpConnection {
    pub(super) async fn open(
        address: Address,
        name: String,
        allowance: ChannelAllowance,
        runtime: &'static Handle,
    ) -> Result<Self> {
        let socket = socket::open(&address).await?;
        let virtual_host = address.uri.vhost.clone();
        let hint = address.likely_cause_of_a_cut_login();
        let shared = Arc::new(SharedMultiplexer::new(Multiplexer::new(allowance)));
        let (our_end, lapins_end) = tokio::io::duplex(PIPE_SIZE);
        let lapin_done = CancellationToken::new();
        let driving = drive(socket, our_end, shared.clone(), lapin_done.clone().drop_guard());
        let driver = Arc::new(AbortOnDropHandle::new(runtime.spawn(driving)));

        let properties = ConnectionProperties::default().with_connection_name(name.into());
        // lapin sees only the end of its pipe where the driver saw why.
        let lapin =
            handshake(lapins_end, address.uri, properties, runtime).await.map_err(|error| {
                let cause =
                    shared.inspect(|it| it.ended().cloned()).unwrap_or_else(|| from_lapin(&error));
                let hint = hint.filter(|_| cause.kind() == ErrorKind::Connection);
                hint.into_iter().fold(cause, Error::with_hint)
            })?;

        let agreed = lapin.configuration();
        let frame_size = agreed.frame_max() as usize;
        shared.update(|it| it.tune(Tuning { channel_max: agreed.channel_max(), frame_size }));
        runtime.spawn(end_with_lapin(lapin.events_listener(), lapin_done, shared.clone()));
        Ok(Self { lapin: Arc::new(lapin), shared, frame_size, virtual_host, driver, runtime })
    }

    async fn call(&self, command: Command) -> Result<Method> {
        if command.frame_length() > self.frame_size {
            return Err(Error::invalid(format_args!(
                "its arguments take {} bytes, and a frame holds {}",
                command.frame_length(),
                self.frame_size
            )));
        }
        let answer = self.shared.update(|multiplexer| multiplexer.call(command))?;
        let silence = |_| Error::connection(format_args!("no answer came in {LONGEST_CALL:?}"));
        timeout(LONGEST_CALL, answer).await.map_err(silence)?.map_err(|_| connection_closed())?
    }
}

/// Only lapin knows when the broker's heartbeats have stopped.
async fn end_with_lapin(
    mut events: impl Stream<Item = lapin::Event> + Unpin,
    lapin_done: CancellationToken,
    shared: Arc<SharedMultiplexer>,
) {
    let cause = loop {
        let event = lapin_done.run_until_cancelled(events.next()).await;
        match event.unwrap_or_else(|| events.next().now_or_never().flatten()) {
            Some(lapin::Event::Error(error)) => break from_lapin(&error),
            Some(_) => {}
            None => break connection_closed(),
        }
    };
    shared.end(cause);
}

impl Connection for AmqpConnection {
    fn status(&self) -> &Watched<Status> {
        &self.shared.status
    }

    fn can_refuse(&self, queue: &str) -> bool {
        let mut characters = queue.chars().chain(self.virtual_host.chars());
        !self.version().is_before(4, 0) || characters.all(|it| u8::try_from(it).is_ok())
    }

    fn frame_size(&self) -> usize {
        self.frame_size
    }

    fn declare<'a>(&'a self, step: &'a Declaration) -> BoxFuture<'a, Result<()>> {
        async move {
            self.call(Command::declare(step)).await?;
            // Only a question that reaches the queue puts off its expiry, and nobody needs its answer.
            if let Declaration::Queue(queue) = step
                && queue.is_classic()
                && queue.has(EXPIRES)
            {
                let answer =
                    self.shared.update(|it| it.call(Command::queue_status(&queue.name)))?;
                self.runtime.spawn(answer);
            }
            Ok(())
        }
        .boxed()
    }

    fn remove<'a>(&'a self, removal: &'a Removal) -> BoxFuture<'a, Result<u32>> {
        let count = |answer| match answer {
            Method::Removed { messages } => messages,
            _ => 0,
        };
        self.call(Command::remove(removal)).map(move |answer| answer.map(count)).boxed()
    }

    fn queue_status<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<QueueStatus>> {
        async move {
            match self.call(Command::queue_status(queue)).await? {
                Method::QueueDeclared { messages, consumers } => {
                    Ok(QueueStatus { messages, consumers })
                }
                other => Err(Error::connection(format_args!("the broker answered with {other:?}"))),
            }
        }
        .boxed()
    }

    fn find_queue<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<()>> {
        self.call(Command::find_queue(queue)).map(|answer| answer.map(drop)).boxed()
    }

    fn find_exchange<'a>(&'a self, exchange: &'a str) -> BoxFuture<'a, Result<()>> {
        self.call(Command::find_exchange(exchange)).map(|answer| answer.map(drop)).boxed()
    }

    fn try_publishing<'a>(&'a self, exchange: &'a str) -> BoxFuture<'a, Result<()>> {
        self.call(Command::trial_publish(exchange)).map(|answer| answer.map(drop)).boxed()
    }

    fn is_classic<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<bool>> {
        if !self.can_refuse(queue) {
            return std::future::ready(Ok(false)).boxed();
        }
        let read = |answer: Result<Method>| match answer {
            Err(refusal) if refusal.kind() == ErrorKind::Conflict => Ok(matches!(
                refusal.said(),
                Some(Said::InvalidArgument { is_of_a_classic_queue: true, .. })
            )),
            other => other.map(|_| false),
        };
        self.call(Command::reveal_queue_type(queue)).map(read).boxed()
    }

    fn is_stream<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<bool>> {
        let read = |answer: Result<Method>| match answer {
            // A stream takes the argument, and then refuses a subscription that has no prefetch.
            Err(refusal) if refusal.kind() == ErrorKind::Conflict => Ok(!refusal.is_of_no_stream()),
            other => other.map(|_| true),
        };
        self.call(Command::reveal_queue_type(queue)).map(read).boxed()
    }

    fn update_secret<'a>(&'a self, secret: &'a Secret) -> BoxFuture<'a, Result<()>> {
        let updating = self.lapin.update_secret(secret.expose().into(), "renewal".into());
        updating.map(|answer| answer.map_err(|error| from_lapin(&error))).boxed()
    }

    fn ping(&self) -> BoxFuture<'_, Result<()>> {
        self.call(Command::round_trip()).map(|answer| answer.map(drop)).boxed()
    }

    fn channel<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<Box<dyn Channel>>> {
        async move {
            let opening = self.shared.update(Multiplexer::open_consumer)?;
            let opened = opening.await.map_err(|_| connection_closed())?;
            Ok(Box::new(AmqpChannel::new(opened, queue, self.shared.clone(), self.runtime)) as _)
        }
        .boxed()
    }

    fn publish(&self, request: PublishRequest) {
        self.shared.update(|multiplexer| multiplexer.publish(request));
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        // No frame of a channel may follow the connection's close.
        self.shared.end(connection_closed());
        let lapin = self.lapin.clone();
        let closing = async move { lapin.close(REPLY_SUCCESS, "closed".into()).await };
        close_within_bound(self.runtime, closing).map(|_| self.driver.abort()).boxed()
    }
}

impl Drop for AmqpConnection {
    fn drop(&mut self) {
        let was_open = self.shared.status.read(|status| status.lost.is_none());
        self.shared.end(connection_closed());
        // lapin and the broker both log a socket that just goes, so it lives on for a proper close.
        if was_open {
            let lapin = self.lapin.clone();
            let driver = self.driver.clone();
            drop(close_within_bound(self.runtime, async move {
                let _socket = driver;
                lapin.close(REPLY_SUCCESS, "dropped".into()).await
            }));
        }
    }
}
