//! Encodes what an outcome publishes.

use std::{sync::Once, time::Duration};

use super::{BodyError, BodyErrorKind, BodyLayer, steps::Steps};
use crate::{
    Message, Observation, Outcome, Outgoing, Verdict,
    format::{describe, names},
    hooks,
    placement::{self, Kind},
    quotes_no_body,
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// As between the tries of a publish that the broker refuses.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// The body layers that a delivery has passed, as an extension of the message. The innermost encodes
/// for all of them, so that the steps come in order however the layers are stacked.
#[derive(Clone)]
pub(super) struct Scope {
    innermost: BodyLayer,
    /// Outermost first.
    others: Vec<BodyLayer>,
}

impl Scope {
    pub(super) fn enter(layer: BodyLayer, message: &mut Message) -> Result<Self, Outcome> {
        placement::enter(message, Kind::Body)?;
        let outer = message.extension::<Self>().into_iter().flat_map(Self::layers);
        let others: Vec<_> = outer.cloned().collect();
        if others.iter().any(|outer| layer.steps.belong_outside(&outer.steps)) {
            let why = "a delivery must pass the claim check, then encryption, then compression; put the \
                       steps in one BodyLayer, which takes them in that order";
            return Err(placement::refuse(message, why));
        }
        let scope = Self { innermost: layer, others };
        message.insert_extension(scope.clone());
        if scope.innermost.steps.encrypts() {
            let sealing = scope.clone();
            hooks::seal_publishes(message, move |outgoing| Ok(sealing.encrypt(outgoing)?));
        }
        Ok(scope)
    }

    /// For a publish that has not passed the layer. Its sender cannot wait, so it is neither compressed nor stored.
    fn encrypt(&self, outgoing: &mut Outgoing) -> Result<(), BodyError> {
        // By its format, an error reply has no body.
        let is_error_reply = outgoing.properties().headers.contains_key(names::REPLY_ERROR);
        if is_error_reply && outgoing.body().is_empty() {
            return Ok(());
        }
        self.steps_for(outgoing).encode_at_once(outgoing)
    }

    fn layers(&self) -> impl Iterator<Item = &BodyLayer> {
        self.others.iter().chain([&self.innermost])
    }

    fn steps_for(&self, outgoing: &Outgoing) -> Steps {
        let applying = self.layers().filter(|layer| layer.applies_to(outgoing));
        applying.fold(Steps::default(), |steps, layer| steps.overlaid_with(&layer.steps))
    }
}

/// It waits for a store that is away, until the drain begins; the outcome is then a requeue. An ack
/// whose publish can never be encoded turns into a dead letter.
pub(super) async fn encode_publishes(
    mut outcome: Outcome,
    scope: &Scope,
    message: &Message,
) -> Outcome {
    let mut done = 0;
    while done < outcome.publishes().len() {
        let outgoing = &mut outcome.publishes_mut()[done];
        let steps = scope.steps_for(outgoing);
        match encode_patiently(outgoing, &steps, &scope.innermost.order_warning, message).await {
            Ok(()) => done += 1,
            Err(error) if error.kind() == BodyErrorKind::StoreUnavailable => {
                return Outcome::requeue().with_error(quotes_no_body(error));
            }
            Err(error) if outcome.verdict() == Verdict::Ack => {
                return Outcome::retry(quotes_no_body(error)).into_fatal();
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
    let is_outage = |error: &BodyError| error.kind() == BodyErrorKind::StoreUnavailable;
    let mut pause = FIRST_PAUSE;
    let mut encoded = steps.encode(outgoing, order_warning).await;
    while let Some(outage) = encoded.as_ref().err().filter(|error| is_outage(error)) {
        report_outage(outage, message);
        let again = async {
            tokio::time::sleep(pause).await;
            steps.encode(outgoing, order_warning).await
        };
        // The handler is not to blame if a timeout further out ends this.
        let Some(result) = message.wait(again).await else { break };
        encoded = result;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    encoded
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
    source.report(Observation::Trouble(trouble));
}
