//! What the stand-in has to deliver, and its count of what the client did.

use std::collections::{BTreeMap, VecDeque};

use tower_rabbitmq::BoxError;

use super::content::Content;
use crate::job::{DEAD_LETTERS, Job, QUEUE, Work};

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
    work: Work,
    confirms: usize,
}

impl Queues {
    pub fn new(job: Job) -> Self {
        let mut queues = Self {
            orders_left: if job.work.needs_a_full_queue() { job.messages } else { 0 },
            next: Content::order(job.body_size),
            routed: BTreeMap::new(),
            tally: Tally::default(),
            work: job.work,
            confirms: 0,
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

    pub fn route(&mut self, queue: &[u8], content: &Content) -> Result<(), BoxError> {
        self.tally.publishes += 1;
        let unread = if self.work == Work::DeadLetter { DEAD_LETTERS } else { QUEUE };
        match self.routed.get_mut(queue).filter(|_| self.work == Work::RequestReply) {
            Some(waiting) => waiting.push_back(content.clone()),
            None if queue == unread.as_bytes() => {}
            None => return Err("a publish went to the wrong queue".into()),
        }
        Ok(())
    }

    pub fn note_confirms(&mut self, count: usize) {
        self.confirms += count;
    }

    pub fn note_acks(&mut self, count: usize) -> Result<(), BoxError> {
        self.tally.acks += count;
        if self.work == Work::DeadLetter && self.tally.acks > self.confirms {
            return Err("a delivery was acked before its copy was confirmed".into());
        }
        Ok(())
    }

    pub fn next(&mut self, queue: &[u8]) -> Option<&Content> {
        if self.orders_left > 0 && queue == QUEUE.as_bytes() {
            self.orders_left -= 1;
            self.next.set_order_number(self.orders_left);
        } else {
            self.next = self.routed.get_mut(queue)?.pop_front()?;
        }
        Some(&self.next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::rows;

    /// An ordered consumer also subscribes to a queue that is its lock.
    #[test]
    fn only_the_benchmarks_queue_has_orders() {
        let mut queues = Queues::new(rows()[0].comparisons[0].ours);
        queues.subscribe(b"bench.turn");
        assert!(queues.next(b"bench.turn").is_none());
        assert!(queues.next(QUEUE.as_bytes()).is_some());
    }
}
