//! A task of the application's, which has until its stage's bound to end.

use futures_util::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;
use tower_rabbitmq_layers::{
    BoxError, Shutdown,
    driver::{Stage, reached},
};

use crate::wire::{Error, ErrorKind, Result};

pub(crate) type Task = BoxFuture<'static, Result<(), BoxError>>;

/// The task holds `stage` open. Its failure is logged, and given to `on_failure` before it lets go.
pub(crate) async fn supervised(
    name: String,
    task: Task,
    stage: Shutdown,
    on_failure: impl FnOnce(&Error),
) -> Result<()> {
    let _hold = stage.hold();
    let error: BoxError = tokio::select! {
        biased;
        ended = AbortOnDropHandle::new(tokio::spawn(task)) => match ended {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => error,
            Err(panic) => panic.into(),
        },
        () = reached(&stage, Stage::GraceOver) => {
            return Err(Error::new(ErrorKind::DrainCutShort, format_args!("the task {name:?} outlasted the bound")));
        }
    };
    let what = format!("the task {name:?} failed");
    let failure = Error::of_the_application(ErrorKind::Service, what, error);
    tracing::error!(%failure, "a task failed");
    on_failure(&failure);
    Err(failure)
}
