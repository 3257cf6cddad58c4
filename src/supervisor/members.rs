//! The consumers of a supervisor, and how its members have ended.

use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Member;
use crate::{
    consumer::ConsumerHandle,
    wire::{Report, Reports, Result},
};

#[derive(Debug, Default)]
pub(super) struct Members {
    state: Mutex<Roster>,
    /// Held from the look for a queue's consumer until the new one is enrolled.
    pub(super) adding: Mutex<()>,
    /// Cancelled when the supervisor begins to run, before which nothing polls them.
    pub(super) are_supervised: CancellationToken,
}

#[derive(Debug, Default)]
struct Roster {
    consumers: Vec<ConsumerHandle>,
    /// Those that have been taken out, until their drain is over.
    leaving: Vec<ConsumerHandle>,
    /// In the order in which they ended, so that the first failure is the one reported.
    ended: Vec<(Option<ConsumerHandle>, Result<Report>)>,
}

impl Members {
    pub(super) fn enrol(
        self: &Arc<Self>,
        handle: ConsumerHandle,
        running: impl Future<Output = Result<Report>> + Send + 'static,
    ) -> Member {
        self.state.lock().consumers.push(handle.clone());
        let members = self.clone();
        let keep_result = move |result| {
            let mut state = members.state.lock();
            state.leaving.retain(|other| !other.is(&handle));
            if state.consumers.iter().any(|enrolled| enrolled.is(&handle)) {
                state.ended.push((Some(handle), result));
            }
        };
        running.map(keep_result).boxed()
    }

    pub(super) fn enrol_task(
        self: &Arc<Self>,
        running: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Member {
        let members = self.clone();
        Box::pin(async move {
            if let Err(failure) = running.await {
                members.state.lock().ended.push((None, Err(failure)));
            }
        })
    }

    pub(super) fn consumers(&self) -> Vec<ConsumerHandle> {
        self.state.lock().consumers.clone()
    }

    /// Takes out the consumers that pass `test`, with their results.
    pub(super) fn take(&self, test: impl Fn(&ConsumerHandle) -> bool) -> Vec<ConsumerHandle> {
        let mut state = self.state.lock();
        let taken: Vec<_> = state.consumers.extract_if(.., |handle| test(handle)).collect();
        let is_taken = |handle: &ConsumerHandle| taken.iter().any(|other| other.is(handle));
        state.ended.retain(|(handle, _)| !handle.as_ref().is_some_and(is_taken));
        state.leaving.extend(taken.iter().filter(|handle| !handle.has_ended()).cloned());
        taken
    }

    pub(super) fn is_consumed(&self, queue: &str) -> bool {
        let state = self.state.lock();
        state
            .consumers
            .iter()
            .chain(&state.leaving)
            .any(|it| it.queue() == queue && !it.has_ended())
    }

    pub(super) fn reports(&self) -> Reports {
        let mut reports = Reports::default();
        for (_, result) in self.state.lock().ended.drain(..) {
            reports.add(result);
        }
        reports
    }
}
