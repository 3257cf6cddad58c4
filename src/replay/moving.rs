//! The copies by which a look moves messages to the back of their queue.
//!
//! A scan ends by count, so a copy that it met again would stand in for a message that it has not seen.
//! Each therefore says which scan made it, and when.

use tower_rabbitmq_layers::{
    Message, Properties,
    format::{epoch_millis, new_id, now},
};

use super::failure::with_its_deaths;
use crate::wire::{Content, hold_priority_back, restore_held_back};

const MOVED: &str = "tower-rabbitmq-moved";

pub(super) struct Mover {
    id: String,
    began: i64,
}

impl Mover {
    pub(super) fn new() -> Self {
        Self { id: new_id().to_string(), began: epoch_millis(now()) }
    }

    pub(super) fn copy(&self, queue: &str, message: &Message) -> Content {
        let mut properties = with_its_deaths(message.properties());
        hold_priority_back(&mut properties);
        properties.headers.insert(MOVED, format!("{} {}", self.id, epoch_millis(now())));
        Content::to_queue(queue, properties, message.body().clone())
    }

    /// Undoes what any scan did to a copy. Answers whether that was made since this one began.
    pub(super) fn restore(&self, properties: &mut Properties) -> bool {
        let Some(stamp) = properties.headers.remove(MOVED) else { return false };
        restore_held_back(properties);
        let stamp = stamp.as_str().and_then(|it| it.split_once(' '));
        stamp.is_some_and(|(id, time)| {
            id == self.id || time.parse().is_ok_and(|it: i64| it > self.began)
        })
    }
}
