//! Sends the steps of a topology to the broker.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};

use super::queues::declare_queue;
use crate::{
    topology::Declaration,
    transport::Connection,
    wire::{Error, ErrorKind, Result},
};

/// Each takes a channel, and a login may be allowed only a few dozen.
const MOST_AT_ONCE: usize = 16;

pub(crate) type Refusal = (Declaration, Error);

pub(crate) async fn declare(connection: &dyn Connection, step: &Declaration) -> Result<()> {
    step.check()?;
    let declared = match step {
        Declaration::Queue(queue) => declare_queue(connection, queue).await,
        _ => connection.declare(step).await,
    };
    declared.map_err(|error| error.context(format_args!("cannot declare {step}")))
}

/// Passes over a classic queue whose node is down, which must not stop work on the others.
pub(crate) async fn declare_available(
    connection: &dyn Connection,
    steps: &[Declaration],
) -> Result<()> {
    for step in steps {
        match declare(connection, step).await {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                tracing::warn!(%cause, "going on without it")
            }
            other => other?,
        }
    }
    Ok(())
}

/// Declares `steps` side by side, [stage](Declaration::stage) after stage, and gives those that were
/// refused. A refusal that is not `bearable` ends it after that stage. A step that is not `wanted`
/// when its turn comes is passed over.
pub(crate) async fn declare_together(
    connection: &dyn Connection,
    mut steps: Vec<Declaration>,
    wanted: impl Fn(&Declaration) -> bool + Sync,
    bearable: impl Fn(&Error) -> bool,
) -> Result<Vec<Refusal>> {
    steps.sort_by_key(Declaration::stage);
    let mut refused: Vec<Refusal> = Vec::new();
    for stage in steps.chunk_by(|one, next| one.stage() == next.stage()) {
        let wanted = &wanted;
        let calls = stage.iter().map(|step| async move {
            if !wanted(step) {
                return None;
            }
            Some((step.clone(), declare(connection, step).await.err()?))
        });
        let answers = side_by_side(calls.collect()).await;
        // A step that makes the broker close the connection fails the others, and is the one to name.
        let fatal = answers.iter().map(|(_, cause)| cause).filter(|cause| !bearable(cause));
        if let Some(cause) = fatal.min_by_key(|cause| cause.kind() == ErrorKind::Connection) {
            return Err(cause.clone());
        }
        refused.extend(answers);
    }
    Ok(refused)
}

/// What the `calls` give, in their order.
pub(super) async fn side_by_side<T>(calls: Vec<impl Future<Output = Option<T>>>) -> Vec<T> {
    let mut numbered = Vec::new();
    for (place, call) in calls.into_iter().enumerate() {
        numbered.push(async move { (place, call.await) });
    }
    let answers: BTreeMap<_, _> =
        stream::iter(numbered).buffer_unordered(MOST_AT_ONCE).collect().await;
    answers.into_values().flatten().collect()
}
