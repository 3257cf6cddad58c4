//! What a layer leaves with a delivery, for when the whole stack has answered.
//!
//! A layer sees only the outcome of the services inside it. A layer further out may still change that,
//! or drop it in a timeout, and a commit may fail later still. A hook gets the outcome that counts.
//!
//! Hooks run innermost first, each with the message as its layer had it. When a message passes a layer
//! again, its new hook replaces the old. A message that a test built has no
//! consumer to run them, so there [`on_ack`] runs its hook at once, and the others do nothing.
//!
//! ```
//! # use tower_rabbitmq_layers::*;
//! async fn alert(mut message: Message, next: Next) -> Outcome {
//!     hooks::on_set_aside(&mut message, |failure, _| {
//!         let alert = Outgoing::to_queue("alerts", failure.reason());
//!         failure.and_publish(alert)
//!     });
//!     next.run(message).await
//! }
//! ```

use std::{
    any::{Any, TypeId},
    future::{poll_fn, ready},
    pin::Pin,
    sync::Arc,
    task::Poll,
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tower::BoxError;

use crate::{
    Message, Outcome, Outgoing, Verdict, catch_panic,
    error::box_error,
    outcome::bounded,
    outgoing::seal::{BORROWED, Seal},
};

type Amend = Arc<dyn Fn(Outcome, &Message) -> Outcome + Send + Sync>;
type Commit = Box<dyn FnOnce(Outcome) -> BoxFuture<'static, Result<Outcome, BoxError>> + Send>;

#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    Failure,
    SetAside,
}

/// How many hooks stand further out, and the type of what the layer gave. No other layer has the same pair.
type HookId = (usize, TypeId);

enum Hook {
    Amend(Occasion, Amend, Message),
    Hold(Box<dyn Any + Send>),
}

/// Its entries hold clones of the message that owns it, so it must be emptied: `commits` when the stack
/// has answered, and the rest when the delivery is settled.
#[derive(Default)]
struct Hooks {
    /// Outermost first.
    way_in: Vec<(HookId, Hook)>,
    commits: Vec<Commit>,
}

/// Has `decide` amend a failure that is still [undecided](Outcome::is_undecided) in the end. Call it on
/// the way in, and pass `message` on.
pub fn on_failure(
    message: &mut Message,
    decide: impl Fn(Outcome, &Message) -> Outcome + Send + Sync + 'static,
) {
    add(message, decide.type_id(), |message| {
        Hook::Amend(Occasion::Failure, Arc::new(decide), message.clone())
    });
}

/// Has `amend` called once if the delivery ends dead-lettered or parked, before the copy is made. It runs
/// on the consumer's own task, so it must not block. Call it on the way in, and pass `message` on.
pub fn on_set_aside(
    message: &mut Message,
    amend: impl Fn(Outcome, &Message) -> Outcome + Send + Sync + 'static,
) {
    add(message, amend.type_id(), |message| {
        Hook::Amend(Occasion::SetAside, Arc::new(amend), message.clone())
    });
}

/// Keeps `held` until the delivery is settled, and gives a clone of it. If the consumer runs the delivery
/// again in place, the first run's value stays and is given. Call it on the way in, and pass `message` on.
pub fn hold<T: Clone + Send + 'static>(message: &mut Message, held: T) -> T {
    let id = (message.trail.hooks, TypeId::of::<T>());
    let of_an_earlier_run = |(known, hook): &(HookId, Hook)| match hook {
        Hook::Hold(earlier) if *known == id => earlier.downcast_ref::<T>().cloned(),
        _ => None,
    };
    let earlier = record_of(message).lock().way_in.iter().find_map(of_an_earlier_run);
    let held = earlier.unwrap_or(held);
    add(message, id.1, |_| Hook::Hold(Box::new(held.clone())));
    held
}

/// Has `commit` awaited if the whole stack answers with an ack, before anything is published. Otherwise
/// it is dropped. Call it on the way out, and answer with what it returns.
///
/// It runs even if the delivery's channel has been lost, since the work was done. If it fails or takes
/// over a minute, the message is retried. Dropping this future drops `commit`.
pub async fn on_ack<F>(
    outcome: Outcome,
    message: &Message,
    commit: impl FnOnce(Outcome) -> F + Send + 'static,
) -> Outcome
where
    F: Future<Output = Result<Outcome, BoxError>> + Send + 'static,
{
    if !message.source().has_driver() {
        let outcome = outcome.with_derived_ids(message);
        return Outcome::from_result(commit(outcome).await, message);
    }
    add_commit(message, Box::new(|outcome| commit(outcome).boxed()));
    outcome
}

/// Awaits an inner service's `response`, and [reads](Outcome::from_result) its result or its panic.
/// Dropping the future drops `response`.
///
/// A response may hold a permit, as that of tower's concurrency limit does. This keeps it until the
/// [`on_ack`] hooks further in have run, so that the limit covers a handler's commit too.
pub async fn outcome_of<F, T, E>(mut response: Pin<Box<F>>, message: &Message) -> Outcome
where
    F: Future<Output = Result<T, E>> + Send + ?Sized + 'static,
    T: Into<Outcome>,
    E: Into<BoxError> + 'static,
{
    let answer = poll_fn(|cx| {
        let poll = || response.as_mut().poll(cx).map_ok(Into::into).map_err(box_error);
        catch_panic(poll).unwrap_or_else(|panic| Poll::Ready(Ok(Outcome::retry(panic))))
    });
    let outcome = Outcome::from_result(answer.await, message);
    let has_commits =
        || message.hooks().get().is_some() && !record_of(message).lock().commits.is_empty();
    if outcome.verdict() == Verdict::Ack && has_commits() {
        let release = move |outcome| {
            drop(response);
            ready(Ok(outcome)).boxed()
        };
        add_commit(message, Box::new(release));
    }
    outcome
}

fn add_commit(message: &Message, commit: Commit) {
    let mut hooks = record_of(message).lock();
    // A task that a layer spawned may come here after the stack has answered, when nothing empties the list.
    if message.is_with_the_stack() {
        hooks.commits.push(commit);
    }
}

/// Has `seal` called on whatever is published for this delivery and not marked as
/// [plaintext](Outgoing::plaintext), just before it is sent or stored. It is for a layer that encrypts, and
/// must leave alone what is encrypted already. If it fails, the publish is invalid.
pub fn seal_publishes(
    message: &Message,
    seal: impl Fn(&mut Outgoing) -> Result<(), BoxError> + Send + Sync + 'static,
) {
    message.set_seal(Seal::new(Box::new(seal)));
}

/// Runs `work` so that what it publishes is [encrypted](Outgoing::plaintext) as it would be in the
/// handlers of `messages`. It is for a task that a handler spawns. Dropping the future drops `work`.
pub fn sealed_like<F: Future>(
    messages: &[Message],
    work: F,
) -> impl Future<Output = F::Output> + use<F> {
    BORROWED.scope(messages.iter().find_map(Seal::of), work)
}

fn add(message: &mut Message, kind: TypeId, make: impl FnOnce(&Message) -> Hook) {
    if !message.source().has_driver() || message.is_stand_in() {
        return;
    }
    let (origin, mut hook) = ((message.trail.hooks, kind), make(message));
    message.trail.hooks += 1;
    let mut record = record_of(message).lock();
    if message.is_settled() {
        return;
    }
    match record.way_in.iter_mut().find(|(known, _)| *known == origin) {
        // The old one is dropped after the lock is.
        Some((_, of_an_earlier_run)) => std::mem::swap(of_an_earlier_run, &mut hook),
        None => record.way_in.push((origin, hook)),
    }
}

fn record_of(message: &Message) -> &Mutex<Hooks> {
    let record = message.hooks().get_or_init(|| Box::new(Mutex::<Hooks>::default()));
    record.downcast_ref().expect("only this module fills that place")
}

fn take<T: Default>(message: &Message, part: impl FnOnce(&mut Hooks) -> &mut T) -> T {
    let record = message.hooks().get().map(|_| record_of(message));
    record.map(|record| std::mem::take(part(&mut record.lock()))).unwrap_or_default()
}

/// Lets the layers decide on `outcome`, if it is a failure on which none has.
pub(crate) fn decide(outcome: Outcome, message: &Message) -> Outcome {
    if outcome.is_undecided() { amend(Occasion::Failure, outcome, message) } else { outcome }
}

pub(crate) fn set_aside(outcome: Outcome, message: &Message) -> Outcome {
    let is_set_aside = outcome.is_undecided() || outcome.is_final();
    if is_set_aside { amend(Occasion::SetAside, outcome.into_final(), message) } else { outcome }
}

/// A hook that panics changes nothing, since the delivery must still be settled.
fn amend(occasion: Occasion, outcome: Outcome, message: &Message) -> Outcome {
    let wanted = |(_, hook): &(HookId, Hook)| match hook {
        Hook::Amend(when, amend, seen) if *when == occasion => Some((amend.clone(), seen.clone())),
        _ => None,
    };
    // A layer's code must not run under the lock.
    let hooks: Vec<_> = record_of(message).lock().way_in.iter().rev().filter_map(wanted).collect();
    hooks.into_iter().fold(outcome.screened(message), |outcome, (amend, seen)| {
        let seen = seen.caught_up_with(message);
        match catch_panic(|| amend(outcome.clone(), &seen)) {
            Ok(amended) => amended.screened(message),
            Err(_) => outcome,
        }
    })
}

/// Runs the [`on_ack`] hooks if `outcome` is an ack, and otherwise drops them.
pub(crate) async fn commit(mut outcome: Outcome, message: &Message) -> Result<Outcome, BoxError> {
    for commit in take(message, |record| &mut record.commits) {
        if outcome.verdict() == Verdict::Ack {
            let committing = async { commit(outcome.with_derived_ids(message)).await };
            outcome =
                Box::pin(message.source().watch("the work before an ack", bounded(committing)))
                    .await?;
        }
    }
    Ok(outcome)
}

pub(crate) fn drop_commits(message: &Message) {
    take(message, |record| &mut record.commits);
}

/// For a delivery that is settled.
pub(crate) fn release(message: &Message) {
    take(message, |record| &mut record.way_in);
}
