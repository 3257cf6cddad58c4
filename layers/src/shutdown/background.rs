use std::{io, sync::LazyLock};

use tokio::runtime::{Builder, Handle, Runtime};

static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(1).thread_name("tower-rabbitmq").enable_all().build()
});

/// The one thread that serves signals, the shutdown clock, sockets and heartbeats. They must go on
/// when handlers block every thread of the application's runtime.
///
/// # Errors
/// If the thread cannot be started.
pub fn background() -> io::Result<&'static Handle> {
    match &*RUNTIME {
        Ok(runtime) => Ok(runtime.handle()),
        Err(error) => {
            Err(io::Error::new(error.kind(), format!("cannot start a background thread: {error}")))
        }
    }
}
