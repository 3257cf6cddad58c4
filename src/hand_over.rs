//! Hands work to other threads: handlers to the runtime's workers, and frames to the socket's thread.
//!
//! Waking a thread costs more than a quick handler or an ack does. So all that consumers ask for in one
//! poll is handed over together, when that poll ends.

use std::{cell::RefCell, future::poll_fn, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::Notify,
};

type Task = BoxFuture<'static, ()>;

#[derive(Default)]
struct Postponed {
    tasks: Vec<Task>,
    notifications: Vec<Arc<Notify>>,
}

tokio::task_local! {
    static POSTPONED: RefCell<Postponed>;
}

/// Awaits `consumers`, and postpones each [`spawn`] and [`notify`] to the end of the poll that asks for it.
pub(crate) async fn together<T>(mut consumers: impl Future<Output = T> + Unpin) -> T {
    poll_fn(|cx| {
        if is_postponing() {
            return consumers.poll_unpin(cx);
        }
        let (polled, postponed) = POSTPONED.sync_scope(RefCell::default(), || {
            (consumers.poll_unpin(cx), POSTPONED.with(RefCell::take))
        });
        postponed.notifications.iter().for_each(|waiter| waiter.notify_one());
        spawn_all(postponed.tasks);
        polled
    })
    .await
}

pub(crate) fn spawn(task: Task) {
    if is_postponing() {
        POSTPONED.with(|postponed| postponed.borrow_mut().tasks.push(task));
    } else {
        tokio::spawn(task);
    }
}

#[cfg(any(test, feature = "amqp"))]
pub(crate) fn notify(waiter: &Arc<Notify>) {
    let postpone = |postponed: &RefCell<Postponed>| {
        let notifications = &mut postponed.borrow_mut().notifications;
        if !notifications.iter().any(|other| Arc::ptr_eq(other, waiter)) {
            notifications.push(waiter.clone());
        }
    };
    POSTPONED.try_with(postpone).unwrap_or_else(|_| waiter.notify_one());
}

fn is_postponing() -> bool {
    POSTPONED.try_with(|_| ()).is_ok()
}

/// From outside the workers each spawn wakes one of them, so there a single task spawns the rest.
fn spawn_all(tasks: Vec<Task>) {
    if tasks.len() < 2 || !is_outside_the_workers() {
        return spawn_each(tasks);
    }
    tokio::spawn(async move {
        spawn_each(tasks);
        // A worker runs the task that it spawned last before the others, and no other worker can take
        // that one. This keeps the handlers in order, and out of the way of one that blocks.
        tokio::spawn(async {});
    });
}

fn spawn_each(tasks: Vec<Task>) {
    for task in tasks {
        tokio::spawn(task);
    }
}

/// As under `#[tokio::main]`, which polls its future on the main thread, and not in a task.
fn is_outside_the_workers() -> bool {
    let has_workers = |runtime: Handle| runtime.runtime_flavor() == RuntimeFlavor::MultiThread;
    tokio::task::try_id().is_none() && Handle::try_current().is_ok_and(has_workers)
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn tasks_start_after_the_poll_and_in_order() {
        let (started, mut starts) = mpsc::unbounded_channel();
        let starting = async {
            for number in 0..10 {
                let started = started.clone();
                spawn(async move { started.send(number).unwrap() }.boxed());
            }
            assert_eq!(POSTPONED.with(|postponed| postponed.borrow().tasks.len()), 10);
            let mut order = Vec::new();
            while order.len() < 10 {
                order.extend(starts.recv().await);
            }
            order
        };
        assert_eq!(together(together(starting.boxed()).boxed()).await, Vec::from_iter(0..10));
    }

    #[tokio::test]
    async fn a_notification_waits_for_the_end_of_the_poll_and_no_longer() {
        let waiter = Arc::new(Notify::new());
        let is_notified = || waiter.notified().now_or_never().is_some();
        let notifying = async {
            notify(&waiter);
            assert!(!is_notified());
            tokio::task::yield_now().await;
            assert!(is_notified());
        };
        together(notifying.boxed()).await;
        notify(&waiter);
        assert!(is_notified());
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    async fn a_task_that_blocks_its_worker_holds_up_no_other() {
        for blocking in 0..3 {
            let (finished, finishes) = std::sync::mpsc::channel();
            let (all_finished, end) = tokio::sync::oneshot::channel();
            let block = async move { all_finished.send(finishes.iter().take(2).count()).unwrap() };
            let finish = || {
                let finished = finished.clone();
                async move { finished.send(()).unwrap() }.boxed()
            };
            let mut tasks = vec![finish(), finish()];
            tasks.insert(blocking, block.boxed());
            together(async { tasks.into_iter().for_each(spawn) }.boxed()).await;
            assert_eq!(end.await, Ok(2));
        }
    }
}
