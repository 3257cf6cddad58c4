//! Keeps what the user redacts out of log lines, whichever layer writes them.

use std::sync::Arc;

use super::Message;
use crate::catch_panic;

type Redaction = Arc<dyn Fn(&str) -> String + Send + Sync>;

/// Outermost first. Most stacks have one at most, and that takes no allocation.
#[derive(Default)]
pub(super) struct Redactions {
    first: Option<Redaction>,
    others: Vec<Redaction>,
}

impl Redactions {
    fn iter(&self) -> impl DoubleEndedIterator<Item = &Redaction> {
        self.first.iter().chain(&self.others)
    }
}

/// For layers that redact, and those that log an error.
impl Message {
    /// Adds a step to [`redacted`](Self::redacted), for every clone of this delivery, so the layers
    /// further out use it too. To add the same one again changes nothing.
    pub fn add_redaction(&self, redact: Arc<dyn Fn(&str) -> String + Send + Sync>) {
        let mut redactions = self.delivery().redactions.lock();
        if redactions.first.is_none() {
            redactions.first = Some(redact);
        } else if !redactions.iter().any(|known| Arc::ptr_eq(known, &redact)) {
            redactions.others.push(redact);
        }
    }

    /// `text` after each [redaction](crate::DeadLetterLayer::redact) that this delivery has passed,
    /// innermost first. If one of them panics, none of the text is kept.
    pub fn redacted(&self, text: String) -> String {
        // The user's code must not run under the lock.
        let steps: Vec<_> = self.delivery().redactions.lock().iter().rev().cloned().collect();
        catch_panic(|| steps.iter().fold(text, |text, redact| redact(&text)))
            .unwrap_or_else(|_| "left out, because the redaction panicked".to_owned())
    }
}
