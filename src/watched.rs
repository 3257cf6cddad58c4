use parking_lot::Mutex;
use tokio::sync::Notify;

/// A value that tasks can wait on. tokio's `watch` wakes its waiters in random order, which would
/// stop a seeded run on the memory broker from replaying.
#[derive(Debug, Default)]
pub(crate) struct Watched<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T> Watched<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Mutex::new(value), changed: Notify::new() }
    }

    pub(crate) fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.value.lock())
    }

    pub(crate) fn update<R>(&self, update: impl FnOnce(&mut T) -> R) -> R {
        let result = update(&mut self.value.lock());
        self.changed.notify_waiters();
        result
    }

    pub(crate) async fn wait_for<R>(&self, mut found: impl FnMut(&T) -> Option<R>) -> R {
        loop {
            let changed = self.changed.notified();
            if let Some(result) = self.read(&mut found) {
                return result;
            }
            changed.await;
        }
    }
}
