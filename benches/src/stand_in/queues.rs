//! What the stand-in has to deliver, and its count of what the client did.

use std::collections::{BTreeMap, VecDeque};

use super::content::Content;
use crate::job::{Job, QUEUE, Work};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub acks: usize,
    /// Those that were whole and well formed, on a channel with confirms.
    pub publishes: usize,
    pub mandatory: usize,
}

impl Tally {
    /// What a client that does all of `job`, and no more, comes to.
    pub fn of(job: Job) -> Self {
        let (acks, publishes, mandatory) = match job.work {
            Work::Publish => (0, 1, 1),
            Work::DeadLetter => (1, 1, 1),
            Work::RequestReply => (2, 2, 1),
            _ => (1, 0, 0),
        };
        let all = job.messages;
        Self { acks: acks * all, publishes: publishes * all, mandatory: mandatory * all }
    }
}

pub struct Queues {
    /// How many orders are yet to be made up for the benchmark's queue.
    orders_left: usize,
    next: Content,
    /// What was published to the queues that have a consumer. The rest is only counted.
    routed: BTreeMap<Vec<u8>, VecDeque<Content>>,
    pub tally: Tally,
}

impl Queues {
    pub fn new(job: Job) -> Self {
        let mut queues = Self {
            orders_left: if job.work.needs_a_full_queue() { job.messages } else { 0 },
            next: Content::order(job.body_size),
            routed: BTreeMap::new(),
            tally: Tally::default(),
        };
        // A request may come before its responder does.
        if job.work == Work::RequestReply {
            queues.subscribe(QUEUE.as_bytes());
        }
        queues
    }

    pub fn subscribe(&mut self, queue: &[u8]) {
        self.routed.entry(queue.to_vec()).or_default();
    }

    pub fn route(&mut self, queue: &[u8], content: &Content) {
        self.tally.publishes += 1;
        if let Some(waiting) = self.routed.get_mut(queue) {
            waiting.push_back(content.clone());
        }
    }

    pub fn next(&mut self, queue: &[u8]) -> Option<&Content> {
        if self.orders_left > 0 {
            self.orders_left -= 1;
            self.next.set_order_number(self.orders_left);
        } else {
            self.next = self.routed.get_mut(queue)?.pop_front()?;
        }
        Some(&self.next)
    }
}
