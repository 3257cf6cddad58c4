//! Keeps what the user redacts out of log lines, whichever layer writes them.

use std::{any::Any, error::Error, sync::Arc};

use super::Message;
use crate::error::{WITHHELD, catch_panic, without_secrets};

type Redaction = Arc<dyn Fn(&str) -> String + Send + Sync>;

#[derive(Default)]
pub(super) struct Secrecy {
    redactions: Redactions,
    /// Set while errors' text is withheld: the latest that was found harmless, which may be logged.
    harmless: Option<Arc<str>>,
    /// Of a type that is not named here, since it takes publishes, which are made from messages.
    seal: Option<Arc<dyn Any + Send + Sync>>,
}

/// Outermost first.
#[derive(Clone, Default)]
pub(crate) struct Redactions(Vec<Redaction>);

impl Redactions {
    pub(crate) fn of(redaction: Redaction) -> Self {
        Self(vec![redaction])
    }

    pub(crate) fn add_further_out(&mut self, outer: &Self) {
        self.0.splice(..0, outer.0.iter().cloned());
    }

    pub(crate) fn apply(&self, text: String) -> String {
        catch_panic(|| self.0.iter().rev().fold(text, |text, redact| redact(&text)))
            .unwrap_or_else(|_| "left out, because the redaction panicked".to_owned())
    }
}

/// For layers that redact, and those that log an error.
impl Message {
    /// Adds a step to [`redacted`](Self::redacted) and to the [reason](crate::Outcome::reason) of a dead
    /// letter. It holds for every clone of this delivery. To add the same one again changes nothing.
    pub fn add_redaction(&self, redact: Arc<dyn Fn(&str) -> String + Send + Sync>) {
        let Redactions(known) = &mut self.delivery().secrecy.lock().redactions;
        if !known.iter().any(|known| Arc::ptr_eq(known, &redact)) {
            known.push(redact);
        }
    }

    pub(crate) fn seal(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        self.delivery().secrecy.lock().seal.clone()
    }

    pub(crate) fn set_seal(&self, seal: Arc<dyn Any + Send + Sync>) {
        self.delivery().secrecy.lock().seal = Some(seal);
    }

    pub(crate) fn redactions(&self) -> Redactions {
        self.delivery().secrecy.lock().redactions.clone()
    }

    /// Says that the body is secret, so that an error, which may quote it, must not be put into words.
    /// It holds for every clone of this delivery.
    ///
    /// From then on [`redacted`](Self::redacted) gives a fixed sentence. So do the
    /// [`error_text`](crate::Outcome::error_text) and the [`reason`](crate::Outcome::reason) of an outcome
    /// that has been through [`Outcome::from_result`](crate::Outcome::from_result). The library's own
    /// errors that quote no body keep their words, as does a reason that was
    /// [set](crate::Outcome::with_reason). The [error](crate::Outcome::error) itself stays whole.
    pub fn withhold_error_text(&self) {
        self.delivery().secrecy.lock().harmless.get_or_insert_with(Arc::default);
    }

    /// What may be said of `error`, or `None` if all of it may. If nothing may, its outcome's `reason`
    /// stands in for it.
    pub(crate) fn harmless_text(
        &self,
        error: &(dyn Error + 'static),
        reason: Option<&str>,
    ) -> Option<String> {
        self.delivery().secrecy.lock().harmless.as_ref()?;
        let text = without_secrets(error).unwrap_or_else(|| reason.unwrap_or(WITHHELD).to_owned());
        self.delivery().secrecy.lock().harmless = Some(text.as_str().into());
        Some(text)
    }

    /// `text` after each [redaction](crate::DeadLetterLayer::redact) that this delivery has passed,
    /// innermost first. If one of them panics, none of the text is kept.
    pub fn redacted(&self, mut text: String) -> String {
        let harmless = self.delivery().secrecy.lock().harmless.clone();
        if harmless.is_some_and(|harmless| *harmless != text) {
            WITHHELD.clone_into(&mut text);
        }
        self.redactions().apply(text)
    }
}
