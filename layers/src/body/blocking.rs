//! Keeps slow work off the runtime's threads.

/// Work on a body of up to this many bytes is done in place. It is over too soon to hold up other
/// tasks, and a test under paused time then runs the same way every time.
pub(super) const SMALL: usize = 64 << 10;

/// Does `work` on a body of `size` bytes, on a thread of its own unless that is [`SMALL`].
pub(super) async fn by_size<T: Send + 'static>(
    size: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if size <= SMALL { work() } else { on_a_thread(work).await }
}

/// If the future is dropped, `work` still runs to its end.
pub(super) async fn on_a_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(done) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // Only a runtime that is shutting down cancels the work, and it drops this task too.
        Err(Err(_cancelled)) => std::future::pending().await,
    }
}
