//! What the dead-letter and park layers both do to a message that they set aside.

use std::{fmt, sync::Arc};

use crate::{Destination, Message, Outcome};

type Redact = dyn Fn(&str) -> String + Send + Sync;
type Inspect = dyn Fn(&Message, &Outcome) + Send + Sync;

#[derive(Clone)]
pub(crate) struct SetAside {
    pub(crate) destination: Destination,
    pub(crate) redact: Option<Arc<Redact>>,
    pub(crate) inspect: Option<Arc<Inspect>>,
}

impl SetAside {
    pub(crate) fn to(destination: Destination) -> Self {
        Self { destination, redact: None, inspect: None }
    }

    /// A destination that was chosen further in stays.
    pub(crate) fn apply(&self, mut outcome: Outcome, message: &Message) -> Outcome {
        if outcome.destination().is_none() {
            outcome = outcome.with_destination(self.destination.clone());
        }
        if let Some(redact) = &self.redact {
            let reason = redact(&outcome.reason());
            outcome = outcome.with_reason(reason);
        }
        if let Some(inspect) = &self.inspect {
            inspect(message, &outcome);
        }
        outcome
    }
}

impl fmt::Debug for SetAside {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SetAside").field("destination", &self.destination).finish_non_exhaustive()
    }
}
