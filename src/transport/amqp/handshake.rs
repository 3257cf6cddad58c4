//! Starts lapin on one end of a pipe, where it logs in and then keeps up the heartbeats.

use std::{
    io,
    net::SocketAddr,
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
use tokio::{io::DuplexStream, runtime::Handle};
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

pub(super) async fn handshake(
    pipe: DuplexStream,
    address: AMQPUri,
    properties: ConnectionProperties,
    runtime: &Handle,
) -> lapin::Result<lapin::Connection> {
    let pipe = Mutex::new(Some(pipe.compat()));
    let hand_over = async move |_, _| {
        let pipe = pipe.lock().take();
        Ok(AsyncTcpStream::Plain(
            pipe.ok_or_else(|| io::Error::from(io::ErrorKind::ConnectionAborted))?,
        ))
    };
    let runtime = Runtime::new(PipeRuntime(Tokio::default().with_handle(runtime.clone())));
    lapin::Connection::connector(address, runtime, hand_over, properties).await
}

/// tokio with a pipe as the socket type, which lapin takes from its runtime.
#[derive(Clone, Debug)]
struct PipeRuntime(Tokio);

impl RuntimeKit for PipeRuntime {}

impl Executor for PipeRuntime {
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

impl Reactor for PipeRuntime {
    type TcpStream = Compat<DuplexStream>;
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
