//! A loopback relay to the test's own broker, which can go silent or refuse.

use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Up,
    /// Sockets stay open and nothing crosses, for good: a connection does not survive this.
    Silent,
    /// The client's socket is closed, and the broker's stays open until the next change.
    HalfOpen,
    Down,
}

pub struct Proxy {
    pub address: String,
    link: watch::Sender<Link>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(target: &str) -> Self {
        let (listener, target) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), target.to_owned());
        let (address, (link, state)) =
            (listener.local_addr().unwrap().to_string(), watch::channel(Link::Up));
        let task = tokio::spawn(async move {
            loop {
                let (mut client, _) = listener.accept().await.unwrap();
                let (mut state, mut server) =
                    (state.clone(), TcpStream::connect(&target).await.unwrap());
                tokio::spawn(async move {
                    let _ = (client.set_nodelay(true), server.set_nodelay(true));
                    let link = tokio::select! {
                        biased;
                        link = state.wait_for(|link| *link != Link::Up) => link.map_or(Link::Down, |link| *link),
                        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => Link::Down,
                    };
                    while link == Link::Silent && state.changed().await.is_ok() {}
                    drop(client);
                    let _ = state.wait_for(|now| link != Link::HalfOpen || *now != link).await;
                });
            }
        });
        Self { address, link, _task: AbortOnDropHandle::new(task) }
    }

    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }
}
