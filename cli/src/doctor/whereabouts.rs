//! What becomes of the messages that a queue gives up.

use tower_rabbitmq::{Broker, replay::Drops};

use super::{
    Doctor,
    facts::{DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, DeadLetterRouting, LENGTH_LIMITS, MESSAGE_TTL},
    gather,
};
use crate::failed::Result;

/// Where the broker puts what a queue rejects or gives up.
#[derive(Debug)]
pub(crate) enum Whereabouts {
    /// In a queue that was read, or in none.
    NowhereElse,
    /// In these queues, none of which was read.
    Queues(Vec<String>),
    /// Wherever this exchange sends it, which could not be followed.
    Exchange(String),
    /// A policy may say, and AMQP does not show those.
    Unknown,
}

impl Doctor {
    pub(crate) async fn what_drops_from(&self, broker: &Broker, queue: &str) -> Result<Drops> {
        let facts = gather::queue(self, broker, queue)
            .await?
            .filter(|it| !it.route.may_keep_messages() && !it.is_stream());
        let Some(queue) = facts else { return Ok(Drops::default()) };
        let [length, size] =
            LENGTH_LIMITS.map(|key| queue.number(key).filter(|_| !queue.refuses_when_full()));
        Ok(Drops {
            past_length: length.map(i64::unsigned_abs),
            past_size: size.is_some(),
            after_a_time: queue.number(MESSAGE_TTL).is_some(),
        })
    }

    /// Where the dead letters of `queue` go, besides the queues that were `read`.
    pub(crate) async fn find_dead_letters(
        &self,
        broker: &Broker,
        queue: &str,
        read: &[String],
    ) -> Result<Whereabouts> {
        let facts = gather::queue(self, broker, queue).await?.unwrap_or_default();
        let was_read = |name: &str| read.iter().any(|it| it == name);
        Ok(match (&facts.route, facts.text(DEAD_LETTER_EXCHANGE)) {
            (_, None) if self.management.is_none() => Whereabouts::Unknown,
            (_, None) => Whereabouts::NowhereElse,
            (DeadLetterRouting::To(queues), _) if queues.iter().any(|it| was_read(it)) => {
                Whereabouts::NowhereElse
            }
            (DeadLetterRouting::To(queues), _) => {
                Whereabouts::Queues(queues.iter().cloned().collect())
            }
            // A dead-letter queue is commonly bound by its own name, as ours are.
            _ if facts.text(DEAD_LETTER_KEY).is_some_and(was_read) => Whereabouts::NowhereElse,
            (_, Some(exchange)) => Whereabouts::Exchange(exchange.to_owned()),
        })
    }
}
