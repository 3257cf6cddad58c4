//! Opens the socket ourselves, and gets lapin to use it. That gives us rustls as we configure it,
//! the [`Screen`], and a way to let go of a connection that will not close.

use std::{
    io,
    net::{Shutdown, SocketAddr},
    time::{Duration, Instant},
};

use async_rs::{
    Runtime, Tokio,
    traits::{Executor, Reactor, RuntimeKit},
    util::Task,
};
use futures_util::Stream;
use lapin::{ConnectionProperties, tcp::AsyncTcpStream, uri::AMQPUri};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    runtime::Handle,
};
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

use super::{from_lapin, screen::Screen};
use crate::{
    transport::Config,
    wire::{Error, Result},
};

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Shuts the socket when dropped, whatever lapin is doing with it.
pub(super) struct Plug(std::net::TcpStream);

impl Plug {
    pub(super) fn pull(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        self.pull();
    }
}

#[cfg_attr(not(feature = "tls"), expect(unused_variables))]
pub(super) async fn open(address: &AMQPUri, options: &Config) -> Result<(Box<dyn Io>, Plug)> {
    let tcp = async {
        let tcp = TcpStream::connect((address.authority.host.as_str(), address.authority.port))
            .await?
            .into_std()?;
        tcp.set_nodelay(true)?;
        Ok((Plug(tcp.try_clone()?), TcpStream::from_std(tcp)?))
    };
    let (plug, tcp) = tcp.await.map_err(|error| from_io(&error))?;
    #[cfg(feature = "tls")]
    if address.scheme == lapin::uri::AMQPScheme::AMQPS {
        let tls = options.tls.clone().unwrap_or_default();
        return Ok((Box::new(tls.handshake(&address.authority.host, tcp).await?), plug));
    }
    Ok((Box::new(tcp), plug))
}

pub(super) fn from_io(error: &io::Error) -> Error {
    #[cfg(feature = "tls")]
    if error.get_ref().is_some_and(|inner| inner.is::<tokio_rustls::rustls::Error>()) {
        return Error::new(crate::wire::ErrorKind::Tls, format_args!("TLS failed: {error}"));
    }
    Error::connection(error)
}

pub(super) async fn speak_amqp(
    screen: Screen,
    address: AMQPUri,
    properties: ConnectionProperties,
    runtime: &Handle,
) -> Result<lapin::Connection> {
    let socket = Mutex::new(Some(screen.compat()));
    let hand_over = async move |_, _| {
        let socket = socket.lock().take();
        Ok(AsyncTcpStream::Plain(
            socket.ok_or_else(|| io::Error::from(io::ErrorKind::ConnectionAborted))?,
        ))
    };
    let kit = Runtime::new(Kit(Tokio::default().with_handle(runtime.clone())));
    lapin::Connection::connector(address, kit, hand_over, properties).await.map_err(from_lapin)
}

/// tokio with our socket type, which lapin takes from its runtime.
#[derive(Clone, Debug)]
struct Kit(Tokio);

impl RuntimeKit for Kit {}

impl Executor for Kit {
    type Task<T: Send + 'static> = <Tokio as Executor>::Task<T>;

    fn block_on<T, F: Future<Output = T>>(&self, future: F) -> T {
        self.0.block_on(future)
    }

    fn spawn<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        future: F,
    ) -> Task<Self::Task<T>> {
        self.0.spawn(future)
    }

    fn spawn_blocking<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        work: F,
    ) -> Task<Self::Task<T>> {
        self.0.spawn_blocking(work)
    }
}

impl Reactor for Kit {
    type TcpStream = Compat<Screen>;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn register<H: Send + 'static>(
        &self,
        _: H,
    ) -> io::Result<impl futures_util::AsyncRead + futures_util::AsyncWrite + Send + Unpin + 'static>
    {
        Err::<Self::TcpStream, _>(opens_no_sockets())
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, duration: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(duration)
    }

    fn tcp_connect_addr(
        &self,
        _: SocketAddr,
    ) -> impl Future<Output = io::Result<Self::TcpStream>> + Send + 'static {
        std::future::ready(Err(opens_no_sockets()))
    }
}

fn opens_no_sockets() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "lapin is handed its socket")
}
