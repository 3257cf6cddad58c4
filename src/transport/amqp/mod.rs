//! RabbitMQ. Nothing outside this folder names lapin.
//!
//! lapin has channel 0: the login and its renewal, the heartbeats and the close. Every other
//! channel is the [`multiplexer`]'s, because lapin closes the connection over a message that it
//! cannot parse, can attach a return to the wrong confirm, and never again opens a channel id that
//! the broker closed.

mod address;
mod backlog;
mod channel;
mod connection;
mod driver;
mod errors;
mod handshake;
#[cfg(feature = "inspect")]
pub(crate) mod login;
mod multiplexer;
mod parameters;
mod protocol;
mod read;
mod socket;
#[cfg(feature = "tls")]
mod tls;
mod write;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use tower_rabbitmq_layers::driver::{CHANNEL_CLOSE, background};

#[cfg(feature = "tls")]
pub use self::tls::Tls;
use self::{address::Address, connection::AmqpConnection, multiplexer::ChannelAllowance};
use super::{Connection, Transport};
use crate::{
    credentials::Credentials,
    transport::{Config, ConnectionRole},
    wire::{Error, Result},
};

pub(crate) struct Amqp {
    addresses: Vec<Address>,
    /// The address that answered last, which is tried first.
    preferred: AtomicUsize,
    name: String,
    allowance: ChannelAllowance,
    runtime: &'static Handle,
}

impl Amqp {
    pub(crate) fn new(options: &Config) -> Result<Self> {
        Ok(Self {
            addresses: address::parse_all(options)?,
            preferred: AtomicUsize::new(0),
            name: options.name.clone(),
            allowance: ChannelAllowance::default(),
            runtime: background().map_err(Error::connection)?,
        })
    }

    async fn connect_to(&self, address: Address, role: ConnectionRole) -> Result<AmqpConnection> {
        let timeout = address.connect_timeout;
        let place = address.describe();
        let name = format!("{} ({role})", self.name);
        let opening = AmqpConnection::open(address, name, self.allowance.clone(), self.runtime);
        let attempt =
            self.runtime.spawn(async move { tokio::time::timeout(timeout, opening).await });
        match AbortOnDropHandle::new(attempt).await {
            Ok(Ok(opened)) => opened,
            Ok(Err(_)) => Err(Error::connection(format_args!("no answer within {timeout:?}"))),
            Err(panic) => Err(Error::connection(panic)),
        }
        .map_err(|error| error.context(format_args!("cannot connect to {place}")))
    }
}

impl Transport for Amqp {
    /// All addresses have the same.
    fn virtual_host(&self) -> &str {
        self.addresses.first().map_or("/", |address| &address.uri.vhost)
    }

    fn connect<'a>(
        &'a self,
        role: ConnectionRole,
        credentials: Option<&'a Credentials>,
    ) -> BoxFuture<'a, Result<Arc<dyn Connection>>> {
        async move {
            let in_turn =
                self.addresses.iter().enumerate().cycle().skip(self.preferred.load(Relaxed));
            let mut failure: Option<Error> = None;
            for (index, address) in in_turn.take(self.addresses.len()) {
                match self.connect_to(address.clone().with_credentials(credentials), role).await {
                    Ok(connection) => {
                        self.preferred.store(index, Relaxed);
                        tracing::info!(
                            %role,
                            address = address.describe(),
                            virtual_host = address.uri.vhost,
                            "connected"
                        );
                        return Ok(Arc::new(connection) as _);
                    }
                    Err(error) if error.is_permanent() => return Err(error),
                    Err(error) => {
                        failure = Some(failure.map_or(error.clone(), |earlier| {
                            error.context(format_args!("{earlier}; then"))
                        }))
                    }
                }
            }
            Err(failure.unwrap_or_else(|| Error::invalid("no broker URL was given")))
        }
        .boxed()
    }
}

/// Runs `closing` on the background thread, even if the caller stops waiting. It is bounded because
/// a blocked or silent connection never answers, and then gives `None`.
fn close_within_bound<T: Send + 'static>(
    runtime: &Handle,
    closing: impl Future<Output = T> + Send + 'static,
) -> BoxFuture<'static, Option<T>> {
    runtime
        .spawn(async { tokio::time::timeout(CHANNEL_CLOSE, closing).await })
        .map(|ended| ended.ok()?.ok())
        .boxed()
}
