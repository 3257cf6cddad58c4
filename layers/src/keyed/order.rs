use std::{hash::Hash, pin::pin, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{sync::oneshot, time::Instant};

use super::KeyOf;
use crate::{
    Message, Outcome, Stack, Verdict,
    accessors::{layer_and_accessors, opaque_debug},
    dispatch::{always_ready, dispatch},
    driver::{LastRunTook, Observation},
    settle::{Plan, Then},
    turns::Queues,
};

/// Runs the messages of one key one at a time, in the order they arrived, and those of different
/// keys side by side.
///
/// Put it outermost. What the layers inside would retry, defer or requeue waits here and runs again
/// in place, so nothing overtakes it; such a wait holds a prefetch slot, and should add up to less
/// than the broker's consumer timeout (30 minutes). Only a dead-lettered or parked message is
/// passed. Attempts made in place are not stored, so a restart begins them again.
///
/// A message that is acked and [publishes](Outcome::and_publish) keeps its key's turn until that is
/// confirmed. One whose publish is unroutable is held until it can be routed.
///
/// Across replicas, declare the queue with a single active consumer. On a quorum queue two things
/// still reorder: lowering the prefetch while messages that were handed back are waiting, and a
/// message's fifth hand-back, which moves it to the back so that the delivery limit cannot drop it.
///
/// ```
/// # use tower_rabbitmq_layers::*;
/// let order = OrderByKeyLayer::new(|message| message.envelope().correlation_id().to_owned());
/// ```
#[derive(Clone)]
pub struct OrderByKeyLayer<K> {
    key_of: KeyOf<K>,
    queues: Arc<Queues<K>>,
}

impl<K: Hash + Eq + Clone + Send + 'static> OrderByKeyLayer<K> {
    /// Orders by the key that `key_of` gives.
    pub fn new(key_of: impl Fn(&Message) -> K + Send + Sync + 'static) -> Self {
        Self { key_of: Arc::new(key_of), queues: Queues::new() }
    }
}

/// The service of [`OrderByKeyLayer`].
#[derive(Clone)]
pub struct OrderByKey<S, K> {
    inner: S,
    layer: OrderByKeyLayer<K>,
}

impl<S: Stack + Clone, K: Hash + Eq + Clone + Send + 'static> OrderByKey<S, K> {
    fn respond(&self, message: Message) -> impl Future<Output = Outcome> + use<S, K> {
        message.source().keep_order();
        let turn = self.layer.queues.join((self.layer.key_of)(&message), 1);
        let inner = self.inner.clone();
        async move {
            message.mark_waiting();
            // A message gives up its turn unfinished only when it is withdrawn, and then so are its successors.
            let turn = tokio::select! {
                biased;
                () = message.withdrawn() => return Outcome::requeue(),
                turn = wait_at_rest(turn, &message) => turn,
            };
            let outcome = run_in_place(inner, message.clone()).await;
            let stops = outcome.verdict() != Verdict::Ack && message.source().stops_on_failure();
            if stops || outcome.may_fall_back() {
                keep_turn(outcome, turn, message)
            } else {
                outcome
            }
        }
    }
}

async fn wait_at_rest<T>(wait: impl Future<Output = T>, message: &Message) -> T {
    let mut wait = pin!(wait);
    if let Some(done) = wait.as_mut().now_or_never() {
        return done;
    }
    let _rest = message.source().rest();
    wait.await
}

async fn run_in_place(inner: impl Stack + Clone, mut message: Message) -> Outcome {
    let first_attempt = message.envelope().attempt();
    let mut is_rerun = false;
    loop {
        tokio::select! {
            biased;
            () = wait_at_rest(message.source().resumed(), &message) => {}
            () = message.withdrawn() => return Outcome::requeue(),
        }
        let attempt = message.envelope().attempt();
        let start = Instant::now();
        let plan = run_once(inner.clone(), &message).await;
        let Some(wait) = plan.wait_in_place() else {
            let mut outcome = plan.into_outcome();
            if is_rerun {
                outcome.extensions_mut().insert(LastRunTook(start.elapsed()));
            }
            return if attempt == first_attempt { outcome } else { outcome.with_attempt(attempt) };
        };
        let run_took = start.elapsed();
        if message.is_withdrawn() {
            return handed_back(run_took);
        }
        let source = message.source();
        source.observe(Observation::WaitsInPlace { message: &message, plan: &plan, run_took });
        plan.prepare_rerun(&mut message);
        drop(plan);
        message.mark_waiting();
        if wait_at_rest(tokio::time::timeout(wait, message.withdrawn()), &message).await.is_ok() {
            // Every run has been counted with its time.
            return handed_back(Duration::ZERO);
        }
        is_rerun = true;
        message.source().observe(Observation::RunsAgain { message: &message });
    }
}

fn handed_back(run_took: Duration) -> Outcome {
    let mut outcome = Outcome::requeue();
    outcome.extensions_mut().insert(LastRunTook(run_took));
    outcome
}

/// Work before the ack that waits for no confirm is done here, where its failure can still be
/// retried in place.
async fn run_once(inner: impl Stack, message: &Message) -> Plan {
    let plan = Plan::of(dispatch(inner, message).await, message);
    if *plan.then() != Then::Ack || !plan.publishes().is_empty() {
        return plan;
    }
    match plan.before_ack().await {
        Ok(()) => plan,
        Err(error) => plan.fall_back(Outcome::retry(error), message),
    }
}

/// Keeps the turn until the delivery is settled. With no consumer, as in a test of the stack alone,
/// that never happens, so it also ends when the outcome is dropped.
fn keep_turn(outcome: Outcome, turn: impl Send + 'static, message: Message) -> Outcome {
    let (lives_with_outcome, outcome_dropped) = oneshot::channel::<()>();
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = message.settled() => {}
            _ = outcome_dropped => {}
        }
        drop(turn);
    });
    outcome.on_fallback(move |failure| {
        let _kept = &lives_with_outcome;
        // The stack has returned, so it cannot run in place, and a retry would lose its place.
        if failure.is_dead_letter() || failure.is_final() { failure } else { Outcome::requeue() }
    })
}

always_ready!([S: Stack + Clone, K: Hash + Eq + Clone + Send + 'static] OrderByKey<S, K>);
layer_and_accessors!(OrderByKeyLayer<K>, OrderByKey);
opaque_debug!(OrderByKeyLayer<K>);
opaque_debug!(OrderByKey<S, K>);
