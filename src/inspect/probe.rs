use std::{fmt, sync::Arc};

use super::QueueShape;
use crate::{
    broker::Broker,
    link::inspect::{Inspected, inspect},
    topology::Queue,
    transport::Connection,
    wire::{BrokerVersion, Error, ErrorKind, Result},
};

/// Questions that change nothing, and whose futures can be dropped. AMQP answers most of them only by a
/// refusal, which the broker logs as a channel error. Each fails if the connection is lost.
pub struct Probe {
    broker: Broker,
    connection: Arc<dyn Connection>,
}

/// What AMQP shows of a queue.
#[derive(Clone, Debug)]
pub enum Sight {
    /// There is none.
    Missing,
    /// It belongs to another connection.
    Exclusive,
    /// It may exist, and this is why no more is known.
    Unread(String),
    /// How it was declared. Policies do not show.
    Known(QueueShape),
}

impl Probe {
    /// On the connection that `broker` has now.
    pub fn new(broker: &Broker) -> Result<Self> {
        Ok(Self { broker: broker.clone(), connection: broker.consuming().current()? })
    }

    /// The broker's version.
    pub fn version(&self) -> BrokerVersion {
        self.connection.version()
    }

    /// Whether [`queue`](Self::queue) and [`may_read`](Self::may_read) are safe. RabbitMQ 3 ends the
    /// connection over a name that is not in Latin-1.
    pub fn can_ask_of(&self, queue: &str) -> bool {
        self.connection.can_refuse(queue)
    }

    /// The queues that `name` stands for, if it has [partitions](crate::Topology::partitioned_queue).
    pub async fn partitions(&self, name: &str) -> Result<Option<Vec<String>>> {
        Ok(self.broker.find_partitions(name).await?.map(|it| it.queues()))
    }

    /// The queue with the name of `guess`. A good guess saves questions.
    pub async fn queue(&self, guess: &QueueShape) -> Result<Sight> {
        let unread = |why: &str| Ok(Sight::Unread(why.to_owned()));
        if let Err(refusal) = self.connection.queue_status(&guess.name).await {
            return match refusal.kind() {
                ErrorKind::NotFound => Ok(Sight::Missing),
                ErrorKind::Conflict => Ok(Sight::Exclusive),
                ErrorKind::AccessRefused => unread("the login may not ask whether it exists"),
                _ => Err(refusal),
            };
        }
        let guess = Queue { arguments: guess.arguments.clone(), ..Queue::quorum(&guess.name) };
        match inspect(&*self.connection, &guess).await {
            Ok(Inspected::Known(queue)) => Ok(Sight::Known(QueueShape::of(queue))),
            Ok(Inspected::Unreadable { argument }) => {
                unread(&format!("the broker did not give its {argument}"))
            }
            Err(refusal) if is_refused(&refusal) => {
                unread("the login lacks the configure permission on it")
            }
            Err(error) => Err(error),
        }
    }

    /// Whether the exchange exists; `None` if the login may not ask.
    pub async fn has_exchange(&self, exchange: &str) -> Result<Option<bool>> {
        match self.connection.find_exchange(exchange).await {
            Ok(()) => Ok(Some(true)),
            Err(refusal) if refusal.kind() == ErrorKind::NotFound => Ok(Some(false)),
            Err(refusal) if is_refused(&refusal) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether the login may consume from `queue`.
    pub async fn may_read(&self, queue: &str) -> Result<bool> {
        is_allowed(self.connection.is_classic(queue).await.map(drop))
    }

    /// Whether the login may publish to a queue by name. The inner error is the reason for which the broker is
    /// blocking publishers, and so does not answer.
    pub async fn may_publish(&self) -> Result<Result<bool, String>> {
        let publishing = self.broker.outbound().link.current()?;
        tokio::select! {
            answer = publishing.try_publishing("") => is_allowed(answer).map(Ok),
            reason = publishing.status().wait_for(|status| status.blocked.clone()) => Ok(Err(reason.to_string())),
        }
    }
}

fn is_refused(error: &Error) -> bool {
    error.kind() == ErrorKind::AccessRefused
}

fn is_allowed(answer: Result<()>) -> Result<bool> {
    answer.map(|()| true).or_else(|error| if is_refused(&error) { Ok(false) } else { Err(error) })
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Probe").finish_non_exhaustive()
    }
}
