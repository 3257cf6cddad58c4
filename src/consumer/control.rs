//! What a consumer's handles share with the subscriptions of its group.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tower_rabbitmq_layers::driver::Driver;

use super::{facts::QueueFacts, orphans::GroupOrphans, state::holdings::CancelCost};
use crate::{
    broker::{
        registry::{Activity, Registration},
        stuck::StuckForwards,
    },
    watched::Watched,
    wire::{Error, Report, Reports, Result},
};

#[derive(Debug)]
pub(super) struct Control {
    pub(super) queue: String,
    /// As the last subscription found the queue. Before the first, as it was declared here.
    pub(super) facts: Mutex<Arc<QueueFacts>>,
    pub(super) orphans: GroupOrphans,
    /// Held while a suspect of one of its partitions runs.
    pub(super) trials: tokio::sync::Mutex<()>,
    pub(super) group: Watched<Group>,
}

impl Control {
    pub(super) fn facts(&self) -> Arc<QueueFacts> {
        self.facts.lock().clone()
    }

    pub(super) fn cancel_cost(&self) -> CancelCost {
        let facts = self.facts();
        let deletes = facts.may_need_a_consumer();
        let hands_over =
            facts.has_single_active_consumer() || self.group.read(|group| group.is_exclusive);
        match (deletes, hands_over) {
            (false, false) => CancelCost::None,
            (false, true) => CancelCost::HandsOver,
            (true, false) => CancelCost::Deletes,
            (true, true) => CancelCost::Both,
        }
    }
}

/// The wishes hold for members that join later too.
#[derive(Debug, Default)]
pub(super) struct Group {
    pub(super) prefetch: u16,
    pub(super) is_exclusive: bool,
    pub(super) is_paused: bool,
    pub(super) is_stopping: bool,
    /// Why it is stopping, if that is no wish of the application's.
    pub(super) failure: Option<Error>,
    /// The queues to which a member has ever subscribed, or on which it has come up paused.
    pub(super) subscribed: BTreeSet<String>,
    /// Whether those are all of its queues.
    pub(super) has_started: bool,
    /// The members that run.
    pub(super) members: Vec<Arc<Member>>,
    /// These, and those that have yet to run.
    pub(super) memberships: usize,
    pub(super) reports: Reports,
}

impl Group {
    /// Tells every member the wishes, and wakes it.
    pub(super) fn apply(&self) {
        for Member { driver, registration, .. } in self.members.iter().map(Arc::as_ref) {
            if let Some(failure) = &self.failure {
                registration.set(Activity::Failed(failure.clone()));
            }
            driver.set_prefetch(self.prefetch);
            driver.set_paused(self.is_paused);
            if self.is_stopping {
                driver.source().shutdown().trigger();
            }
        }
    }

    pub(super) fn result(&self) -> Option<Result<Report>> {
        (self.memberships == 0).then(|| self.reports.clone().into_result())
    }
}

/// One running subscription.
#[derive(Debug)]
pub(super) struct Member {
    pub(super) driver: Driver,
    pub(super) registration: Registration,
    pub(super) stuck: Arc<StuckForwards>,
    pub(super) counts: Counts,
}

/// The deliveries of a session. Those that are `unsettled` include the others.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) waiting: usize,
    pub(super) settling: usize,
    pub(super) unsettled: usize,
}

/// What a member held when it last had nothing more to do.
#[derive(Debug, Default)]
pub(super) struct Counts {
    pub(super) waiting: AtomicUsize,
    pub(super) running: AtomicUsize,
    pub(super) settling: AtomicUsize,
    pub(super) unsettled: AtomicUsize,
    /// All that have ever come.
    pub(super) deliveries: AtomicU64,
}

impl Counts {
    pub(super) fn note_delivery(&self) {
        self.deliveries.fetch_add(1, Relaxed);
    }
}

/// A consumer's place in its group, from when it is made until it has ended or is dropped.
#[derive(Debug)]
pub(crate) struct Membership {
    pub(super) control: Arc<Control>,
    member: Option<Arc<Member>>,
}

impl Membership {
    pub(super) fn of(control: Arc<Control>) -> Self {
        control.group.update(|group| group.memberships += 1);
        Self { control, member: None }
    }

    pub(super) fn begin(&mut self, member: Arc<Member>) {
        self.member = Some(member.clone());
        self.control.group.update(|group| {
            group.members.push(member);
            group.apply();
        });
    }

    pub(crate) fn end(self, result: Result<Report>) {
        self.control.group.update(|group| group.reports.add(result));
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // The member goes first, so that whoever waits for the end finds it gone from health.
        if let Some(member) = self.member.take() {
            self.control
                .group
                .update(|group| group.members.retain(|other| !Arc::ptr_eq(other, &member)));
        }
        self.control.group.update(|group| group.memberships -= 1);
    }
}
