//! The limit on publishes that await a confirm.
//!
//! Each [`Target`] may have the whole limit, and all of them together have it once. So that a target
//! which confirms nothing cannot keep it from the others, its publishes are set aside after a while:
//! they still count against its own limit, and no longer against the common one.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

use crate::transport::Target;

/// How long a target can go without an answer before it counts as stalled.
const STALL: Duration = Duration::from_secs(2);
/// How often those who wait look for stalled targets.
const STALL_CHECK: Duration = Duration::from_millis(250);
/// How many times the limit can be set aside, which bounds the memory that stalled targets take.
const SET_ASIDE_LIMITS: usize = 3;

#[derive(Debug)]
pub(crate) struct Cap {
    limit: usize,
    common: Arc<Semaphore>,
    /// Bounds the reserved calls that wait for their own target, having given their common permit back.
    reservations: Arc<Semaphore>,
    accounts: Mutex<Accounts>,
}

#[derive(Debug, Default)]
struct Accounts {
    by_target: BTreeMap<Target, Account>,
    set_aside: usize,
    last_check: Option<Instant>,
}

#[derive(Debug)]
struct Account {
    own: Arc<Semaphore>,
    /// Its permits, and the calls that wait for one. The account is removed with the last.
    users: usize,
    /// How many of its permits count against the common limit, and how many are set aside.
    common: usize,
    set_aside: usize,
    /// When it was last answered, or last began to wait for an answer.
    quiet_since: Instant,
}

/// Room for a publish whose target is not known yet.
#[derive(Debug)]
pub(crate) struct Reservation {
    _place: OwnedSemaphorePermit,
    common: Option<OwnedSemaphorePermit>,
}

/// Room for one publish, until it is dropped.
pub(crate) struct Permit {
    cap: Arc<Cap>,
    target: Target,
    /// `None` only while it is being acquired.
    own: Option<OwnedSemaphorePermit>,
    was_answered: bool,
}

impl Cap {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            common: Arc::new(Semaphore::new(limit)),
            reservations: Arc::new(Semaphore::new(limit)),
            accounts: Mutex::default(),
        })
    }

    pub(crate) async fn reserve(self: Arc<Self>) -> Reservation {
        let place = acquire(&self.reservations).await;
        Reservation { _place: place, common: Some(self.acquire_common().await) }
    }

    /// Callers to one target are served in order. Dropping the future gives back what it has.
    pub(crate) async fn acquire(
        self: &Arc<Self>,
        target: Target,
        mut reservation: Option<Reservation>,
    ) -> Permit {
        let own = self.join(target);
        let mut permit = Permit { cap: self.clone(), target, own: None, was_answered: false };
        let mut common = reservation.as_mut().and_then(|reservation| reservation.common.take());
        if own.available_permits() == 0 {
            // Kept, it would be lost to the other targets for as long as this one is full.
            common = None;
        }
        let own = acquire(&own).await;
        match common {
            Some(common) => common.forget(),
            None => self.acquire_common().await.forget(),
        }

        if let Some(account) = self.accounts.lock().by_target.get_mut(&target) {
            if account.common + account.set_aside == 0 {
                account.quiet_since = Instant::now();
            }
            account.common += 1;
        }
        permit.own = Some(own);
        permit
    }

    fn join(&self, target: Target) -> Arc<Semaphore> {
        let mut accounts = self.accounts.lock();
        let account = accounts.by_target.entry(target).or_insert_with(|| Account {
            own: Arc::new(Semaphore::new(self.limit)),
            users: 0,
            common: 0,
            set_aside: 0,
            quiet_since: Instant::now(),
        });
        account.users += 1;
        account.own.clone()
    }

    async fn acquire_common(&self) -> OwnedSemaphorePermit {
        match self.common.clone().try_acquire_owned() {
            Ok(permit) => permit,
            Err(_) => Box::pin(self.wait_for_common()).await,
        }
    }

    async fn wait_for_common(&self) -> OwnedSemaphorePermit {
        let mut acquiring = pin!(acquire(&self.common));
        loop {
            self.set_stalled_aside();
            if let Ok(permit) = timeout(STALL_CHECK, &mut acquiring).await {
                return permit;
            }
        }
    }

    fn set_stalled_aside(&self) {
        let now = Instant::now();
        let Accounts { by_target, set_aside, last_check } = &mut *self.accounts.lock();
        if last_check.is_some_and(|last| now < last + STALL_CHECK) {
            return;
        }
        *last_check = Some(now);
        for account in by_target.values_mut().filter(|it| it.quiet_since + STALL <= now) {
            let moved = account.common.min(self.limit * SET_ASIDE_LIMITS - *set_aside);
            account.common -= moved;
            account.set_aside += moved;
            *set_aside += moved;
            self.common.add_permits(moved);
        }
    }
}

impl Permit {
    pub(crate) fn target(&self) -> Target {
        self.target
    }

    pub(crate) fn release_answered(mut self) {
        self.was_answered = true;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let Accounts { by_target, set_aside, .. } = &mut *self.cap.accounts.lock();
        let Some(account) = by_target.get_mut(&self.target) else { return };
        if self.own.take().is_some() {
            if account.set_aside > 0 {
                account.set_aside -= 1;
                *set_aside -= 1;
            } else {
                account.common -= 1;
                self.cap.common.add_permits(1);
            }
        }
        account.users -= 1;
        if account.users == 0 {
            by_target.remove(&self.target);
        } else if self.was_answered {
            account.quiet_since = Instant::now();
        }
    }
}

/// Takes a free permit without yielding, so that a publish can start within its first poll.
async fn acquire(semaphore: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    match semaphore.clone().try_acquire_owned() {
        Ok(permit) => permit,
        Err(_) => {
            Box::pin(semaphore.clone().acquire_owned()).await.expect("no semaphore is ever closed")
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::{transport::Traffic, wire::Content};

    fn queue(number: usize) -> Target {
        let content = Content::to_queue(number.to_string(), Default::default(), Default::default());
        Target::of(&content, Traffic::User)
    }

    /// Acquires permits for as long as they come.
    async fn fill(cap: &Arc<Cap>, mut target: impl FnMut(usize) -> Target) -> Vec<Permit> {
        let mut permits = Vec::new();
        while let Ok(permit) = timeout(10 * STALL, cap.acquire(target(permits.len()), None)).await {
            permits.push(permit);
        }
        permits
    }

    #[tokio::test(start_paused = true)]
    async fn one_target_has_the_whole_limit_and_no_more() {
        assert_eq!(fill(&Cap::new(10), |_| queue(0)).await.len(), 10);
    }

    #[tokio::test(start_paused = true)]
    async fn any_number_of_stalled_targets_hold_four_limits_and_leave_nothing_behind() {
        let cap = Cap::new(10);
        assert_eq!(fill(&cap, queue).await.len(), 40);
        let accounts = cap.accounts.lock();
        assert_eq!((accounts.by_target.len(), accounts.set_aside), (0, 0));
        assert_eq!(cap.common.available_permits(), 10);
    }

    #[tokio::test(start_paused = true)]
    async fn a_target_that_is_being_answered_is_not_set_aside() {
        let cap = Cap::new(10);
        let mut permits = fill(&cap, |_| queue(0)).await;
        for _ in 0..5 {
            permits.remove(0).release_answered();
            permits.push(cap.acquire(queue(0), None).await);
            assert!(timeout(STALL / 2, cap.acquire(queue(1), None)).await.is_err());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_target_whose_publishes_only_expire_stays_set_aside() {
        let cap = Cap::new(2);
        let mut permits = fill(&cap, |_| queue(0)).await;
        permits.pop();
        permits.push(cap.acquire(queue(0), None).await);
        assert!(cap.acquire(queue(1), None).now_or_never().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn reserved_calls_to_a_full_target_are_bounded_and_keep_no_room_from_others() {
        let cap = Cap::new(2);
        let _permits = fill(&cap, |_| queue(0)).await;
        let mut calls = Vec::new();
        while let Ok(reservation) = timeout(10 * STALL, cap.clone().reserve()).await {
            let mut call = Box::pin(cap.acquire(queue(0), Some(reservation)));
            assert!((&mut call).now_or_never().is_none());
            calls.push(call);
        }
        assert_eq!(calls.len(), 2);
        assert_eq!(fill(&cap, |_| queue(1)).await.len(), 2);
    }
}
