//! Encodes what an outcome publishes.

use std::{sync::Once, time::Duration};

use super::{BodyError, BodyErrorKind, BodyLayer, steps::Steps};
use crate::{
    Message, Outcome, Outgoing, Verdict,
    format::{describe, names},
    settle::Plan,
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// As between the tries of a publish that the broker refuses.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Longer than the usual time between two health probes.
const TROUBLE_SHOWS_FOR: Duration = Duration::from_secs(60);

/// The body layers that a delivery has passed, as an extension of the message. The innermost encodes
/// for all of them, so that the steps come in order however the layers are stacked.
#[derive(Clone)]
pub(super) struct Scope {
    innermost: BodyLayer,
    /// Outermost first.
    others: Vec<BodyLayer>,
}

impl Scope {
    pub(super) fn enter(layer: BodyLayer, message: &mut Message) {
        let outer = message.extension::<Self>().into_iter().flat_map(Self::layers);
        let others: Vec<_> = outer.cloned().collect();
        if others.iter().any(|outer| layer.steps.belong_outside(&outer.steps)) {
            layer.order_warning.call_once(|| {
                tracing::warn!(
                    queue = message.source().queue(),
                    "the body layers are in the wrong order: a delivery must pass the claim check, \
                     then encryption, then compression; one BodyLayer does that by itself"
                );
            });
        }
        message.insert_extension(Self { innermost: layer, others });
    }

    fn layers(&self) -> impl Iterator<Item = &BodyLayer> {
        self.others.iter().chain([&self.innermost])
    }

    fn steps_for(&self, outgoing: &Outgoing) -> Steps {
        let applying = self.layers().filter(|layer| layer.applies_to(outgoing));
        applying.fold(Steps::default(), |steps, layer| steps.overlaid_with(&layer.steps))
    }
}

/// Whether a body layer further out has had the message, and so has applied its own limits.
pub(crate) fn is_decoded(message: &Message) -> bool {
    message.extension::<Scope>().is_some()
}

/// Encodes `outcome`'s publishes now, as the body layers outside `message`'s present layer would
/// later. It is for a layer that stores them, as [`DedupLayer`](crate::DedupLayer) does. With no body
/// layer further out it does nothing.
///
/// It waits for a store that is away, until the drain begins; the outcome is then a requeue. An ack
/// whose publish can never be encoded turns into a dead letter.
///
/// If the future is dropped, the store may be left with a body that no message names.
pub async fn encode_publishes(mut outcome: Outcome, message: &Message) -> Outcome {
    let Some(scope) = message.extension::<Scope>() else { return outcome };
    let mut done = 0;
    while done < outcome.publishes().len() {
        let outgoing = &mut outcome.publishes_mut()[done];
        let steps = scope.steps_for(outgoing);
        match encode_patiently(outgoing, &steps, &scope.innermost.order_warning, message).await {
            Ok(()) => done += 1,
            Err(error) if error.kind() == BodyErrorKind::StoreUnavailable => {
                return Outcome::requeue().with_error(error);
            }
            Err(error) if outcome.verdict() == Verdict::Ack => {
                // By way of the plan, so that the layers further in have their say on the failure.
                let failure = Outcome::retry(error).into_fatal();
                outcome = Plan::of(outcome, message).fall_back(failure, message).into_outcome();
                done = 0;
            }
            Err(error) => {
                warn_of_dropped(&error, message);
                drop(outcome.publishes_mut().remove(done));
            }
        }
    }
    outcome
}

/// The handler has done its work, so it is the store that is tried again, and not the message.
async fn encode_patiently(
    outgoing: &mut Outgoing,
    steps: &Steps,
    order_warning: &Once,
    message: &Message,
) -> Result<(), BodyError> {
    let mut pause = FIRST_PAUSE;
    loop {
        let outage = match steps.encode(outgoing, order_warning).await {
            Err(error) if error.kind() == BodyErrorKind::StoreUnavailable => error,
            done => return done,
        };
        report_outage(&outage, message);
        // The handler is not to blame if a timeout further out ends this.
        message.mark_waiting();
        if tokio::time::timeout(pause, message.withdrawn()).await.is_ok() {
            return Err(outage);
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// A layer further in may add publishes after the stack has answered, which must not go out in the clear.
pub(super) fn cover_late_publishes(outcome: Outcome, message: Message) -> Outcome {
    if outcome.may_fall_back() {
        outcome.on_fallback(move |failure| {
            cover_late_publishes(encode_at_once(failure, &message), message.clone())
        })
    } else if outcome.verdict() != Verdict::Ack && message.is_provisional() {
        outcome.postpone(move |decided| encode_at_once(decided, &message))
    } else {
        outcome
    }
}

fn encode_at_once(mut outcome: Outcome, message: &Message) -> Outcome {
    let Some(scope) = message.extension::<Scope>() else { return outcome };
    outcome.publishes_mut().retain_mut(|outgoing| {
        let encoded = scope.steps_for(outgoing).encode_at_once(outgoing);
        encoded.inspect_err(|error| warn_of_dropped(error, message)).is_ok()
    });
    outcome
}

/// Encrypts a [notice](Message::notify_if_set_aside) as the body layers that `message` has passed
/// would. A notice is made after the stack has answered, so they never see it.
pub(crate) fn notice_encoder(message: &Message) -> impl Fn(Outgoing) -> Option<Outgoing> + use<> {
    let scope = message.extension::<Scope>().cloned();
    move |mut notice| {
        // By its format, an error reply has no body.
        let is_error_reply = notice.properties().headers.contains_key(names::REPLY_ERROR);
        if let Some(scope) = &scope
            && !(is_error_reply && notice.body().is_empty())
            && let Err(error) = scope.steps_for(&notice).encode_at_once(&mut notice)
        {
            tracing::warn!(cause = describe(&error), "a notice of a failure was not sent");
            return None;
        }
        Some(notice)
    }
}

/// The delivery has failed already, and must still be set aside.
fn warn_of_dropped(error: &BodyError, message: &Message) {
    let queue = message.source().queue();
    let id = message.envelope().id();
    tracing::warn!(queue, id, cause = describe(error), "a publish of an outcome failed");
}

pub(super) fn report_outage(error: &BodyError, message: &Message) {
    report("the claim check's store is away, so messages wait", &describe(error), message);
}

pub(super) fn report(trouble: &str, cause: &str, message: &Message) {
    let source = message.source();
    tracing::warn!(queue = source.queue(), id = message.envelope().id(), cause, "{trouble}");
    source.degrade_for(trouble, TROUBLE_SHOWS_FOR);
}
