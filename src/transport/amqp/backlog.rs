//! How many commands the broker's side of a channel may still have to pass on to a quorum queue.
//!
//! Each ack or nack is a command, and so is a run of them in a transaction. The channel keeps 32 in
//! flight, stashes the rest until the queue has written some to disk, and forgets the stash when it
//! closes. Commands have no reply, and the only round trips that wait for the disk are those that
//! subscribe or cancel. So what a close may follow has to stay within the 32.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::transport::Acknowledgement;

const IN_FLIGHT: usize = 32;
/// This leaves room for the last commands, and for those that the channel sends by itself.
const NEARLY_FULL: usize = 24;
/// So many go without delay, and later ones at the pace of `SLOW_GATHERING`.
const PROMPT: usize = 8;
const SLOW_GATHERING: Duration = Duration::from_secs(1);
/// A command this old is taken to be on disk.
const LONGEST_STALL: Duration = Duration::from_secs(30);
/// A healthy queue works off a burst in this time.
const LINGER: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Backlog {
    /// When the last `IN_FLIGHT` commands were sent, newest first.
    sent: VecDeque<Instant>,
    sent_since_progress: usize,
    last_ack_past_the_limit: Option<Instant>,
}

impl Backlog {
    pub(super) fn note_command(&mut self, acknowledgement: Acknowledgement, now: Instant) {
        // A forgotten requeue does no harm, since the close hands its message back.
        if acknowledgement != Acknowledgement::Requeue && self.time_at(IN_FLIGHT, now).is_some() {
            self.last_ack_past_the_limit = Some(now);
        }
        self.sent.truncate(IN_FLIGHT - 1);
        self.sent.push_front(now);
        self.sent_since_progress = self.sent_since_progress.saturating_add(1);
    }

    /// A stalled queue delivers nothing, so a delivery shows that the commands are moving.
    pub(super) fn note_progress(&mut self) {
        self.sent_since_progress = 0;
        self.last_ack_past_the_limit = None;
    }

    pub(super) fn gathering_time(&self, now: Instant) -> Duration {
        let slow = self.time_at(PROMPT, now).map(|_| SLOW_GATHERING);
        self.time_at(NEARLY_FULL, now).or(slow).unwrap_or_default()
    }

    /// How long a close should wait, because a burst has just been sent.
    pub(super) fn linger(&self, now: Instant) -> Duration {
        match self.sent.get(NEARLY_FULL - 1) {
            Some(&first) if now - first < LINGER => LINGER.saturating_sub(now - self.sent[0]),
            _ => Duration::ZERO,
        }
    }

    pub(super) fn may_have_stashed_an_ack(&self, now: Instant) -> bool {
        self.last_ack_past_the_limit.is_some_and(|at| now - at < LONGEST_STALL)
    }

    /// For how much longer the backlog may be `count` commands or more, if it may be now.
    fn time_at(&self, count: usize, now: Instant) -> Option<Duration> {
        let &oldest = self.sent.get(count - 1).filter(|_| self.sent_since_progress >= count)?;
        LONGEST_STALL.checked_sub(now - oldest).filter(|left| !left.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(count: usize, acknowledgement: Acknowledgement, now: Instant) -> Backlog {
        let mut backlog = Backlog::default();
        (0..count).for_each(|_| backlog.note_command(acknowledgement, now));
        backlog
    }

    #[test]
    fn a_drain_that_gathers_as_told_never_overflows_however_long_it_takes() {
        let mut backlog = Backlog::default();
        let mut now = Instant::now();
        for _ in 0..1000 {
            now += backlog.gathering_time(now);
            backlog.note_command(Acknowledgement::Requeue, now);
            backlog.note_command(Acknowledgement::Ack, now);
            assert!(backlog.time_at(IN_FLIGHT - 3, now).is_none(), "no room for the last batch");
        }
    }

    #[test]
    fn an_ack_past_the_limit_is_in_doubt_until_the_queue_moves_or_it_is_old() {
        let now = Instant::now();
        assert!(!after(IN_FLIGHT, Acknowledgement::Ack, now).may_have_stashed_an_ack(now));
        assert!(!after(100, Acknowledgement::Requeue, now).may_have_stashed_an_ack(now));

        let mut backlog = after(IN_FLIGHT + 1, Acknowledgement::Ack, now);
        assert!(backlog.may_have_stashed_an_ack(now));
        assert!(!backlog.may_have_stashed_an_ack(now + LONGEST_STALL));
        backlog.note_progress();
        assert!(!backlog.may_have_stashed_an_ack(now));
        assert_eq!((backlog.gathering_time(now), backlog.linger(now)), (Duration::ZERO, LINGER));
    }
}
