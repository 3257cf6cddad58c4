use std::{collections::HashMap, sync::Arc};

use futures_util::{FutureExt, Stream, StreamExt, future::BoxFuture};
use lapin::{
    ConnectionProperties, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    uri::AMQPUri,
};
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::mpsc};
use tokio_util::sync::CancellationToken;

use super::{
    channel::AmqpChannel,
    close_within_bound,
    encode::{name, table},
    from_lapin, pump,
    screen::{Inboxes, Screen},
    socket::{self, Plug},
};
use crate::{
    topology::{Declaration, QueueStatus},
    transport::{Channel, Config, Connection, ConnectionRole, PublishRequest, Status},
    watched::Watched,
    wire::{Error, Result},
};

type Pumps = HashMap<String, mpsc::UnboundedSender<PublishRequest>>;

pub(super) struct AmqpConnection {
    lapin: Arc<lapin::Connection>,
    status: Arc<Watched<Status>>,
    inboxes: Inboxes,
    /// For calls that the broker may refuse, which closes the channel.
    spare: Mutex<Option<lapin::Channel>>,
    /// By lane, then by exchange.
    pumps: [Mutex<Pumps>; 2],
    plug: Plug,
    runtime: &'static Handle,
}

impl AmqpConnection {
    pub(super) async fn open(
        address: AMQPUri,
        role: ConnectionRole,
        options: Arc<Config>,
        runtime: &'static Handle,
    ) -> Result<Self> {
        let (socket, plug) = socket::open(&address, &options).await?;
        let (inboxes, closed) = (Inboxes::default(), CancellationToken::new());
        let screen = Screen::new(socket, inboxes.clone(), closed.clone().drop_guard());
        let properties = ConnectionProperties::default()
            .with_connection_name(format!("{} ({role})", options.name).into());
        let lapin = socket::speak_amqp(screen, address, properties, runtime).await?;

        let status = Arc::<Watched<Status>>::default();
        runtime.spawn(watch(
            lapin.events_listener(),
            lapin.status().clone(),
            closed,
            status.clone(),
        ));
        let (spare, pumps) = Default::default();
        Ok(Self { lapin: Arc::new(lapin), status, inboxes, spare, pumps, plug, runtime })
    }

    async fn on_spare<T, F>(&self, call: impl FnOnce(lapin::Channel) -> F) -> Result<T>
    where
        F: Future<Output = lapin::Result<T>>,
    {
        let spare = self.spare.lock().take().filter(|channel| channel.status().connected());
        let channel = match spare {
            Some(channel) => channel,
            None => self.lapin.create_channel().await.map_err(from_lapin)?,
        };
        let answer = call(channel.clone()).await.map_err(from_lapin)?;
        *self.spare.lock() = Some(channel);
        Ok(answer)
    }
}

async fn watch(
    mut events: impl Stream<Item = lapin::Event> + Unpin,
    lapin: lapin::ConnectionStatus,
    closed: CancellationToken,
    status: Arc<Watched<Status>>,
) {
    let cause = loop {
        match closed
            .run_until_cancelled(events.next())
            .await
            .unwrap_or_else(|| events.next().now_or_never().flatten())
        {
            Some(lapin::Event::ConnectionBlocked(reason)) => {
                status.update(|status| status.blocked = Some(reason))
            }
            Some(lapin::Event::ConnectionUnblocked) => {
                status.update(|status| status.blocked = None)
            }
            // A channel's errors come this way too.
            Some(lapin::Event::Error(error))
                if !lapin.connected() && !error.is_amqp_soft_error() =>
            {
                break Error::connection(from_lapin(error));
            }
            Some(_) => {}
            None => break Error::connection("the connection was closed"),
        }
    };
    status.update(|status| *status = Status { blocked: None, lost: Some(cause) });
}

impl Connection for AmqpConnection {
    fn status(&self) -> &Watched<Status> {
        &self.status
    }

    fn frame_size(&self) -> usize {
        self.lapin.configuration().frame_max() as usize
    }

    fn declare<'a>(&'a self, step: &'a Declaration) -> BoxFuture<'a, Result<()>> {
        self.on_spare(move |channel| async move {
            match step {
                Declaration::Exchange(it) => {
                    let options = ExchangeDeclareOptions {
                        durable: it.durable,
                        auto_delete: it.auto_delete,
                        ..Default::default()
                    };
                    channel
                        .exchange_declare(
                            name(&it.name),
                            ExchangeKind::Custom(it.kind.clone()),
                            options,
                            table(&it.arguments),
                        )
                        .await
                }
                Declaration::Queue(it) => {
                    let (durable, exclusive, auto_delete) =
                        (it.durable, it.exclusive, it.auto_delete);
                    let options = QueueDeclareOptions {
                        durable,
                        exclusive,
                        auto_delete,
                        ..Default::default()
                    };
                    channel
                        .queue_declare(name(&it.name), options, table(&it.arguments))
                        .await
                        .map(drop)
                }
                Declaration::Binding(it) => {
                    let (options, arguments) = Default::default();
                    channel
                        .queue_bind(
                            name(&it.queue),
                            name(&it.exchange),
                            name(&it.key),
                            options,
                            arguments,
                        )
                        .await
                }
            }
        })
        .boxed()
    }

    fn queue_status<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<QueueStatus>> {
        self.on_spare(move |channel| async move {
            let options = QueueDeclareOptions { passive: true, ..Default::default() };
            let found = channel.queue_declare(name(queue), options, Default::default()).await?;
            Ok(QueueStatus { messages: found.message_count(), consumers: found.consumer_count() })
        })
        .boxed()
    }

    /// Setting the prefetch of a channel that consumes nothing needs no permission, and does nothing.
    fn ping(&self) -> BoxFuture<'_, Result<()>> {
        self.on_spare(|channel| async move { channel.basic_qos(0, Default::default()).await })
            .boxed()
    }

    fn channel<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<Box<dyn Channel>>> {
        async move {
            let channel = self.lapin.create_channel().await.map_err(from_lapin)?;
            let (sender, inbox) = mpsc::unbounded_channel();
            let mut inboxes = self.inboxes.lock();
            inboxes.retain(|_, inbox| !inbox.is_closed());
            inboxes.insert(channel.id(), sender);
            Ok(Box::new(AmqpChannel::new(channel, queue, inbox, self.runtime)) as _)
        }
        .boxed()
    }

    fn publish(&self, request: PublishRequest) {
        let mut pumps = self.pumps[request.lane as usize].lock();
        let exchange = &request.content.exchange;
        let pump = match pumps.get(exchange) {
            Some(pump) => pump,
            None => {
                let (pump, requests) = mpsc::unbounded_channel();
                self.runtime.spawn(pump::run(self.lapin.clone(), requests));
                &*pumps.entry(exchange.clone()).or_insert(pump)
            }
        };
        let _ = pump.send(request);
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        let lapin = self.lapin.clone();
        let closing =
            close_within_bound(self.runtime, async move { lapin.close(200, name("closed")).await });
        closing.map(|()| self.plug.pull()).boxed()
    }
}
