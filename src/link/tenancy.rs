//! Lets those who use a connection finish before it is replaced on purpose.

use std::{sync::Arc, task::Context};

use futures_util::{FutureExt, future::BoxFuture};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::watched::Watched;

pub(super) struct Tenants {
    tracker: TaskTracker,
    have_notice: Watched<bool>,
}

/// Keeps the present connection from being replaced, until its login expires.
pub(crate) struct Tenancy {
    _token: TaskTrackerToken,
    /// `None` once it has come.
    notice: Option<BoxFuture<'static, ()>>,
}

impl Tenants {
    pub(super) fn new() -> Arc<Self> {
        // A closed tracker still hands out tokens, and its `wait` resolves whenever none is left.
        let tracker = TaskTracker::new();
        tracker.close();
        Arc::new(Self { tracker, have_notice: Watched::new(false) })
    }

    pub(super) fn token(&self) -> TaskTrackerToken {
        self.tracker.token()
    }

    /// Waits until any replacement is over.
    pub(super) async fn admit(self: Arc<Self>) -> Tenancy {
        self.have_notice.wait_for(|&has_notice| (!has_notice).then_some(())).await;
        let _token = self.token();
        let notice = async move { self.have_notice.wait_for(|has| has.then_some(())).await };
        Tenancy { _token, notice: Some(notice.boxed()) }
    }

    /// Asks them all to finish, and resolves when they have.
    pub(super) async fn give_notice(&self) {
        self.have_notice.update(|has_notice| *has_notice = true);
        self.tracker.wait().await;
    }

    pub(super) fn reopen(&self) {
        self.have_notice.update(|has_notice| *has_notice = false);
    }
}

impl Tenancy {
    /// Has the task woken when it [has notice](Self::has_notice).
    pub(crate) fn poll_notice(&mut self, cx: &mut Context<'_>) {
        self.notice.take_if(|notice| notice.poll_unpin(cx).is_ready());
    }

    /// Whether the connection is about to be replaced, so that its user should finish and drop this.
    pub(crate) fn has_notice(&self) -> bool {
        self.notice.is_none()
    }
}
