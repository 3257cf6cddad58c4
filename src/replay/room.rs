//! Whether a queue would keep what is replayed to it. The broker also confirms a message that pushes out
//! another, or that expires a moment later.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::BoxFuture;
use tower_rabbitmq_layers::BoxError;

use super::Failures;
use crate::{
    link::inspect::{Inspected, inspect},
    topology::{DEAD_LETTER_EXCHANGE, LENGTH_LIMITS, MESSAGE_TTL, Queue},
    wire::{Error, ErrorKind, Result},
};

/// When a queue drops a message that it has confirmed, with no dead-letter route to keep it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drops {
    /// It drops its oldest once it has more than so many.
    pub past_length: Option<u64>,
    /// It drops its oldest past a size in bytes.
    pub past_size: bool,
    /// Its messages have a time to live.
    pub after_a_time: bool,
}

pub(super) type ShowDrops =
    Arc<dyn Fn(String) -> BoxFuture<'static, Result<Drops, BoxError>> + Send + Sync>;

/// By queue, how many more it can take. Each is asked once, since a dry run must come to the same end.
#[derive(Default)]
pub(super) struct Rooms(BTreeMap<String, Room>);

struct Room {
    at_first: u64,
    left: u64,
}

impl Rooms {
    /// Fails unless so many more fit.
    pub(super) async fn require(&mut self, of: &Failures, queue: &str, count: u64) -> Result<()> {
        if !self.0.contains_key(queue) {
            let at_first = of.room_in(queue).await?;
            self.0.insert(queue.to_owned(), Room { at_first, left: at_first });
        }
        let Room { at_first, left } = self.0[queue];
        if count <= left {
            return Ok(());
        }
        let why =
            format!("has room for {at_first}, and then drops its oldest; give a limit that fits");
        Err(no_room(queue, &why))
    }

    pub(super) async fn take_one(&mut self, of: &Failures, queue: &str) -> Result<()> {
        self.require(of, queue, 1).await?;
        self.0.get_mut(queue).into_iter().for_each(|room| room.left -= 1);
        Ok(())
    }
}

impl Failures {
    async fn room_in(&self, queue: &str) -> Result<u64> {
        let drops = self.drops_of(queue).await?;
        if drops == Drops::default() {
            return Ok(u64::MAX);
        }
        // AMQP does not tell how many bytes a queue holds, so only the caller can say how many fit.
        if drops.past_size && self.limit == u64::MAX {
            return Err(no_room(
                queue,
                "drops its oldest past a size in bytes; give a limit that fits",
            ));
        }
        let status = self.visible_status(queue).await?.flatten();
        if drops.after_a_time && status.is_some_and(|it| it.consumers == 0) {
            let why = "drops what has waited too long, and has no consumer; start one first";
            return Err(no_room(queue, why));
        }
        let ready = status.map_or(0, |it| it.messages.into());
        Ok(drops.past_length.map_or(u64::MAX, |length| length.saturating_sub(ready)))
    }

    async fn drops_of(&self, queue: &str) -> Result<Drops> {
        if let Some(show) = &self.show_drops {
            return show(queue.to_owned()).await.map_err(|cause| {
                Error::caused_by(
                    ErrorKind::Transfer,
                    format_args!("cannot examine {queue:?}"),
                    cause,
                )
            });
        }
        let connection = self.broker.consuming().connected().await?;
        if !connection.can_refuse(queue) {
            return Ok(Drops::default());
        }
        match inspect(&*connection, &Queue::quorum(queue)).await {
            Ok(Inspected::Known(queue)) if !queue.has(DEAD_LETTER_EXCHANGE) => {
                let [length, size] =
                    LENGTH_LIMITS.map(|it| queue.number(it).filter(|_| queue.drops_when_full()));
                Ok(Drops {
                    past_length: length.map(i64::unsigned_abs),
                    past_size: size.is_some(),
                    after_a_time: queue.has(MESSAGE_TTL),
                })
            }
            Err(error)
                if ![ErrorKind::AccessRefused, ErrorKind::NotFound].contains(&error.kind()) =>
            {
                Err(error)
            }
            _ => Ok(Drops::default()),
        }
    }
}

fn no_room(queue: &str, why: &str) -> Error {
    Error::new(ErrorKind::NoRoom, format_args!("{queue:?} {why}, or see `doctor` for the remedy"))
}
