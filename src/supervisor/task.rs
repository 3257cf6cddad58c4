//! A task of the application's, which has until its stage's bound to end.

use futures_util::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;
use tower_rabbitmq_layers::{
    BoxError, Shutdown,
    driver::{Stage, reached},
};

use crate::wire::{Error, ErrorKind, Result};

pub(crate) type Task = BoxFuture<'static, Result<(), BoxError>>;

/// The task holds `stage` open, and its failure triggers `shutdown`.
pub(crate) fn supervised(
    name: String,
    task: Task,
    stage: &Shutdown,
    shutdown: &Shutdown,
) -> impl Future<Output = Result<()>> + use<> {
    let (stage, shutdown) = (stage.clone(), shutdown.clone());
    async move {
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
        shutdown.trigger();
        Err(Error::of_the_application(
            ErrorKind::Service,
            format_args!("the task {name:?} failed"),
            error,
        ))
    }
}
