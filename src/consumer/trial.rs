//! Finds the message that crashes the process, among the suspects of several partitions.
//!
//! In one queue that is the first to come back. Partitions have no order among them, and the first of each
//! would be blamed. So their suspects take turns, and each is noted on the broker for as long as it runs.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::time::timeout;
use tower_rabbitmq_layers::{Message, Next, Outcome};

use super::{
    Context,
    clean_returns::{key_of, note_run},
};

/// How long a suspect waits for the one before it, which may never return.
const PATIENCE: Duration = Duration::from_secs(30);

/// The extension of a suspect in a partition.
#[derive(Clone)]
pub(super) struct OnTrial(Weak<Context>);

impl OnTrial {
    pub(super) fn in_partition(context: &Arc<Context>) -> Self {
        Self(Arc::downgrade(context))
    }
}

/// A layer around each attempt.
pub(crate) async fn try_suspects_in_turn(message: Message, next: Next) -> Outcome {
    let Some(context) = message.extension::<OnTrial>().and_then(|it| it.0.upgrade()) else {
        return next.run(message).await;
    };
    let key = key_of(&message);
    let beginning = async {
        let turn = timeout(PATIENCE, context.control.trials.lock()).await;
        note_run(&context, key, Some(message.delivery_count())).await;
        turn
    };
    let Some(_turn) = message.wait(beginning).await else { return Outcome::requeue() };
    let outcome = next.run(message).await;
    note_run(&context, key, None).await;
    outcome
}
