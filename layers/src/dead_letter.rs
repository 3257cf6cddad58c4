//! Everything that is bound for the dead-letter queue.
//!
//! It usually stands outermost.
//!
//! ```
//! # use tower_rabbitmq_layers::*;
//! let dead_letter = DeadLetterLayer::new()
//!     .redact(|reason| reason.replace(|c: char| c.is_ascii_digit(), "#"))
//!     .inspect(|message, outcome| eprintln!("{:?}: {:?}", message.envelope().id(), outcome.reason()));
//! ```

use std::sync::Arc;

use crate::{
    Destination, Message, Outcome, Verdict,
    accessors::opaque_debug,
    decide::{Decide, deciding_service},
};

/// Sends rejected messages, and those out of attempts, to `{queue}.dlq` or a place of your choice.
#[derive(Clone, Default)]
pub struct DeadLetterLayer(Arc<Config>);

type Redact = dyn Fn(&str) -> String + Send + Sync;
type Inspect = dyn Fn(&Message, &Outcome) + Send + Sync;

#[derive(Clone, Default)]
struct Config {
    destination: Option<Destination>,
    redact: Option<Arc<Redact>>,
    inspect: Option<Arc<Inspect>>,
}

impl DeadLetterLayer {
    /// Dead-letters to `{queue}.dlq`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Dead-letters to `destination` instead.
    #[must_use]
    pub fn destination(mut self, destination: Destination) -> Self {
        Arc::make_mut(&mut self.0).destination = Some(destination);
        self
    }

    /// Rewrites the reason before it is stored and logged.
    #[must_use]
    pub fn redact(mut self, redact: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).redact = Some(Arc::new(redact));
        self
    }

    /// Calls `inspect` for each dead letter, before it is forwarded. If the forward fails and the
    /// message runs again, so does this.
    #[must_use]
    pub fn inspect(mut self, inspect: impl Fn(&Message, &Outcome) + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).inspect = Some(Arc::new(inspect));
        self
    }
}

impl Decide for DeadLetterLayer {
    fn after(&self, mut outcome: Outcome, message: &Message) -> Outcome {
        if !outcome.is_dead_letter() {
            return outcome;
        }
        if outcome.destination().is_none() {
            if outcome.verdict() == Verdict::Retry && message.inside_retry_layer {
                outcome.detail_mut().pending_dead_letter = Some(self.clone());
                return outcome;
            }
            outcome = outcome
                .with_destination(self.0.destination.clone().unwrap_or(Destination::DeadLetter));
        }
        if let Some(redact) = &self.0.redact {
            let reason = redact(&outcome.reason());
            outcome = outcome.with_reason(reason);
        }
        if let Some(inspect) = &self.0.inspect {
            inspect(message, &outcome);
        }
        outcome
    }
}

opaque_debug!(DeadLetterLayer);
deciding_service!(DeadLetterLayer, DeadLetter);
