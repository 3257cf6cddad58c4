//! Hands work to other threads: handlers to the runtime's workers, and frames to the socket's thread.
//!
//! Waking a thread costs more than a quick handler or an ack does. So all that consumers ask for in one
//! poll is handed over together, when that poll ends.

use std::{cell::RefCell, future::poll_fn, mem, sync::Arc, thread, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::Notify,
    time::Instant,
};

type Task = BoxFuture<'static, ()>;

/// A stack may be slow to call, and the timeouts of the handlers that wait are already running.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

/// Dropping it hands it over.
#[derive(Default)]
struct Postponed {
    tasks: Vec<Task>,
    first_task_at: Option<Instant>,
    notifications: Vec<Arc<Notify>>,
}

impl Drop for Postponed {
    fn drop(&mut self) {
        self.notifications.iter().for_each(|waiter| waiter.notify_one());
        if !thread::panicking() {
            spawn_all(mem::take(&mut self.tasks));
        }
    }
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
        POSTPONED.sync_scope(RefCell::default(), || consumers.poll_unpin(cx))
    })
    .await
}

/// `called_at` is when the stack was called for this task.
pub(crate) fn spawn(task: Task, called_at: Instant) {
    if !is_postponing() {
        return drop(tokio::spawn(task));
    }
    POSTPONED.with(|postponed| {
        let mut postponed = postponed.borrow_mut();
        postponed.tasks.push(task);
        let first_task_at = *postponed.first_task_at.get_or_insert(called_at);
        let overdue = (first_task_at.elapsed() > LONGEST_WAIT).then(|| mem::take(&mut *postponed));
        drop(postponed);
        drop(overdue);
    });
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

    fn never_overdue() -> Instant {
        Instant::now() + Duration::from_secs(3600)
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_call_does_not_keep_the_tasks_waiting() {
        let waiting = || POSTPONED.with(|postponed| postponed.borrow().tasks.len());
        let starting = async {
            spawn(async {}.boxed(), Instant::now() - 2 * LONGEST_WAIT);
            assert_eq!(waiting(), 0);
            spawn(async {}.boxed(), Instant::now());
            assert_eq!(waiting(), 1);
        };
        together(starting.boxed()).await;
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn tasks_start_after_the_poll_and_in_order() {
        let (started, mut starts) = mpsc::unbounded_channel();
        let starting = async {
            for number in 0..10 {
                let started = started.clone();
                spawn(async move { started.send(number).unwrap() }.boxed(), never_overdue());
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
            together(
                async { tasks.into_iter().for_each(|task| spawn(task, never_overdue())) }.boxed(),
            )
            .await;
            assert_eq!(end.await, Ok(2));
        }
    }
}
