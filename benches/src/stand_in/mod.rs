//! A broker that costs almost nothing, so that a client's own cost shows. It also holds the client
//! to its job: every delivery acked once, and every publish well formed and confirmed.

mod channel;
mod connection;
mod content;
mod frames;
mod queues;

use std::{cell::RefCell, net::SocketAddr, time::Duration};

use bytes::{Buf, BytesMut};
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Notify, oneshot},
};
use tower_rabbitmq::BoxError;

use self::{
    connection::Connection,
    frames::next_frame,
    queues::{Queues, Tally},
};
use crate::{cores, job::Job};

/// How long the last acks may take, once the client has reported.
const LAST_ACKS: Duration = Duration::from_secs(10);

/// A stand-in for one job, on a thread and a core of its own.
pub struct StandIn {
    pub address: SocketAddr,
    client_done: oneshot::Sender<()>,
    verdict: oneshot::Receiver<Result<(), BoxError>>,
}

impl StandIn {
    pub fn start(job: Job) -> Result<Self, BoxError> {
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let (client_done, done) = oneshot::channel();
        let (report, verdict) = oneshot::channel();
        let run = move || {
            cores::pin(cores::Role::StandIn)?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async { serve(TcpListener::from_std(listener)?, job, done).await })
        };
        std::thread::spawn(move || report.send(run()));
        Ok(Self { address, client_done, verdict })
    }

    /// # Errors
    /// What the client did wrong, or left undone.
    pub async fn verdict(self) -> Result<(), BoxError> {
        let _ = self.client_done.send(());
        self.verdict.await?
    }
}

struct Shared {
    queues: RefCell<Queues>,
    /// After each read, since one connection delivers what another published.
    changed: Notify,
}

async fn serve(
    listener: TcpListener,
    job: Job,
    client_done: oneshot::Receiver<()>,
) -> Result<(), BoxError> {
    let shared = Shared { queues: Queues::new(job).into(), changed: Notify::new() };
    let tally = || shared.queues.borrow().tally;
    let serving = async {
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => connections.push(converse(accepted?.0, &shared)),
                Some(ended) = connections.next() => ended?,
            }
        }
    };
    let judging = async {
        let _ = client_done.await;
        let complete = async {
            while tally() != Tally::of(job) {
                shared.changed.notified().await;
            }
        };
        let expected = Tally::of(job);
        let incomplete = |_| format!("the stand-in counted {:?}, not {expected:?}", tally()).into();
        tokio::time::timeout(LAST_ACKS, complete).await.map_err(incomplete)
    };
    tokio::select! {
        fault = serving => fault,
        verdict = judging => verdict,
    }
}

async fn converse(mut socket: TcpStream, shared: &Shared) -> Result<(), BoxError> {
    socket.set_nodelay(true)?;
    let _protocol_header = socket.read_u64().await?;
    let (mut from_client, mut to_client) = socket.split();
    let mut connection = Connection::default();
    let mut input = BytesMut::new();
    connection.greet();
    loop {
        connection.produce(&mut shared.queues.borrow_mut());
        input.reserve(256 << 10);
        let has_output = !connection.out.is_empty();
        tokio::select! {
            written = to_client.write(&connection.out), if has_output => {
                connection.out.drain(..written?);
            }
            length = from_client.read_buf(&mut input) => {
                if length? == 0 {
                    return Ok(());
                }
                let mut rest = &input[..];
                while let Some(frame) = next_frame(&mut rest)? {
                    connection.receive(frame, &mut shared.queues.borrow_mut())?;
                }
                input.advance(input.len() - rest.len());
                shared.changed.notify_waiters();
            }
            () = shared.changed.notified(), if !has_output => {}
        }
    }
}
