//! The warnings that a test's own calls log.

use std::sync::{Arc, Mutex};

use tracing::instrument::WithSubscriber;

#[derive(Clone, Default)]
pub struct Buffer(Arc<Mutex<Vec<u8>>>);

impl Buffer {
    pub fn text(&self) -> String {
        String::from_utf8(self.0.lock().unwrap().clone()).unwrap()
    }
}

impl std::io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// What `work` returns, and what it warned of. Tasks that it spawns are not heard.
pub async fn with_warnings<T>(work: impl Future<Output = T>) -> (T, String) {
    // While there is only one subscriber, tracing asks the current thread's whether a log line is
    // wanted, and keeps the answer for all threads. Another test's thread would say no.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let buffer = Buffer::default();
    let writer = buffer.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_ansi(false)
        .with_writer(move || writer.clone())
        .finish();
    let result = work.with_subscriber(subscriber).await;
    (result, buffer.text())
}
