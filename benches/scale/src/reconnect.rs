//! From a cut connection until every consumer is back, on a far link.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tower_rabbitmq::{BoxError, Event, prelude::*};

use crate::slow_link;

const QUEUES: usize = 50;
const ROUND_TRIP: Duration = Duration::from_millis(50);

/// Gives the seconds that it took, and those of one round trip for each step of the topology.
pub async fn round(url: &str) -> Result<(f64, f64), BoxError> {
    let (login, address) = url.rsplit_once('@').ok_or("the URL has no login")?;
    let far = slow_link::to(address.to_owned(), ROUND_TRIP / 2)?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("{login}@{}", listener.local_addr()?);
    let first_links = carry_two(&listener, far);
    let shutdown = Shutdown::new();
    let (broker, first_links) = tokio::join!(Broker::connect(&url, &shutdown), first_links);
    let broker = broker?;

    let queues: Vec<_> = (0..QUEUES).map(|number| format!("far-{number}")).collect();
    let policy = RetryPolicy::fixed(2, Duration::from_secs(60));
    let topology = queues.iter().fold(Topology::new(), |all, it| all.work_queue(&**it, &policy));
    broker.declare(&topology).await?;
    let supervisor = queues.iter().fold(Supervisor::new(&broker), |supervisor, queue| {
        supervisor.consumer(Consumer::new(&broker, queue), handler(|| async {}))
    });
    let running = tokio::spawn(supervisor.run());
    broker.subscribed().await?;

    let (mut events, cut) = (broker.events(), Instant::now());
    drop(first_links?);
    let _second_links = carry_two(&listener, far).await?;
    let mut back = 0;
    while back < QUEUES {
        let event = events.recv().await.ok_or("the broker has gone")?;
        back += usize::from(matches!(event, Event::Resubscribed { .. }));
    }
    let took = cut.elapsed().as_secs_f64();
    shutdown.trigger();
    running.await??;
    Ok((took, ROUND_TRIP.as_secs_f64() * topology.to_string().lines().count() as f64))
}

/// Carries a broker's two connections, until the set is dropped.
async fn carry_two(listener: &TcpListener, to: SocketAddr) -> Result<JoinSet<()>, BoxError> {
    let mut links = JoinSet::new();
    for _ in 0..2 {
        let (mut client, mut server) = (listener.accept().await?.0, TcpStream::connect(to).await?);
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        links.spawn(async move {
            let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
        });
    }
    Ok(links)
}
