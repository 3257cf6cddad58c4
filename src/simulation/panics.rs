//! Keeps the panics of a run for its timeline. Printed, those of a search would fill the screen.

use std::{
    cell::RefCell,
    fmt,
    future::poll_fn,
    panic::{self, AssertUnwindSafe},
    pin::pin,
    sync::Once,
    task::Poll,
};

use tower_rabbitmq_layers::{format::NO_REASON, handler::Panicked};

/// A panic's message, and where in the source it arose.
#[derive(Clone, Debug)]
pub struct Panic {
    text: String,
    pub(super) location: Option<String>,
}

/// It continues a sentence such as "the check failed".
impl fmt::Display for Panic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location {
            Some(location) => write!(f, " at {location}: {}", self.text),
            None => write!(f, ": {}", self.text),
        }
    }
}

thread_local! {
    /// `None` on a thread that is not in a run, whose panics are printed as ever.
    static KEPT: RefCell<Option<Vec<Panic>>> = const { RefCell::new(None) };
}

/// This thread's panics are kept until it is dropped.
pub(super) struct Keeping(());

pub(super) fn keep() -> Keeping {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let panic = || Panic {
                text: info.payload_as_str().unwrap_or(NO_REASON).to_owned(),
                location: info.location().map(|at| format!("{}:{}", at.file(), at.line())),
            };
            let is_kept =
                KEPT.try_with(|kept| kept.borrow_mut().as_mut().map(|it| it.push(panic())));
            if !matches!(is_kept, Ok(Some(()))) {
                earlier(info);
            }
        }));
    });
    KEPT.set(Some(Vec::new()));
    Keeping(())
}

impl Drop for Keeping {
    fn drop(&mut self) {
        KEPT.set(None);
    }
}

/// Those since the last call.
pub(super) fn take() -> Vec<Panic> {
    KEPT.with_borrow_mut(|kept| kept.as_mut().map(std::mem::take).unwrap_or_default())
}

pub(super) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, Panic> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        // The hook has not seen it if it came from `resume_unwind`, or if another has taken our place.
        let seen = KEPT.with_borrow_mut(|kept| kept.as_mut()?.pop());
        seen.unwrap_or_else(|| Panic {
            text: Panicked::new(payload).text().to_owned(),
            location: None,
        })
    })
}

pub(super) async fn catch_while_polled(work: impl Future<Output = ()>) -> Result<(), Panic> {
    let mut work = pin!(work);
    poll_fn(|cx| match catch(|| work.as_mut().poll(cx)) {
        Ok(polled) => polled.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    })
    .await
}
