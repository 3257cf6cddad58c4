//! Tells this process's relays when to look for the rows that it has recorded. `NOTIFY` would reach other
//! processes too, but it makes all of a database's commits take turns.
//!
//! The commit of a message's transaction wakes them at once. That of the application's own cannot be seen,
//! so they look for its row soon after it was recorded, and then less and less often.

use std::{collections::VecDeque, sync::LazyLock, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// Under a load that has more rows on their way, the relays are looking all the time.
const MOST_AWAITED: usize = 32;

static NEWS: LazyLock<watch::Sender<News>> = LazyLock::new(watch::Sender::default);

#[derive(Default)]
struct News {
    /// The ids of rows that no relay here has seen yet, and when they were recorded, oldest first.
    awaited: VecDeque<(i64, Instant)>,
    commits: u64,
}

pub(super) fn recorded(id: i64) {
    NEWS.send_modify(|news| {
        if news.awaited.len() == MOST_AWAITED {
            news.awaited.pop_front();
        }
        news.awaited.push_back((id, Instant::now()));
    });
}

/// For a transaction that began then, and has been committed.
pub(crate) fn if_recorded_since(began: Instant) {
    if NEWS.borrow().awaited.back().is_some_and(|&(_, recorded)| recorded >= began) {
        now();
    }
}

pub(crate) fn now() {
    NEWS.send_modify(|news| news.commits += 1);
}

pub(super) fn seen(is_seen: impl Fn(i64) -> bool) {
    NEWS.send_if_modified(|news| {
        news.awaited.retain(|&(id, _)| !is_seen(id));
        false
    });
}

pub(super) struct Alarm {
    news: watch::Receiver<News>,
    commits: u64,
    looked_at: Instant,
}

impl Alarm {
    pub(super) fn new() -> Self {
        Self { news: NEWS.subscribe(), commits: 0, looked_at: Instant::now() }
    }

    /// Call it just before a look at the outbox.
    pub(super) fn reset(&mut self) {
        (self.commits, self.looked_at) = (self.news.borrow().commits, Instant::now());
    }

    /// Waits until the next look is due, at most `interval` after the last. It is safe to drop.
    pub(super) async fn rings(&mut self, interval: Duration) {
        let mut due = self.looked_at + interval;
        loop {
            let (commits, latest) = {
                let news = self.news.borrow_and_update();
                (news.commits, news.awaited.back().map(|&(_, recorded)| recorded))
            };
            if commits != self.commits {
                return;
            }
            if let Some(recorded) = latest {
                let pause = self.looked_at.saturating_duration_since(recorded) / 2;
                let soon = self.looked_at.max(recorded) + pause.max(SHORTEST_PAUSE);
                due = due.min(soon);
            }
            tokio::select! {
                biased;
                () = sleep_until(due) => return,
                _ = self.news.changed() => {}
            }
        }
    }
}
