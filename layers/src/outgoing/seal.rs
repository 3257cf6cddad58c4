//! Encrypts what is published for a message that came encrypted, by whichever way it leaves.

use std::sync::Arc;

use tower::BoxError;

use super::Outgoing;
use crate::{Message, format::describe, message::CURRENT};

type Encrypt = dyn Fn(&mut Outgoing) -> Result<(), BoxError> + Send + Sync;

pub(crate) struct Seal(pub(crate) Box<Encrypt>);

tokio::task_local! {
    /// For work that is done for messages, and outside their own tasks.
    pub(crate) static BORROWED: Option<Arc<Seal>>;
}

#[derive(Clone)]
pub(super) enum Sealing {
    Unknown,
    By(Arc<Seal>),
    Declined,
}

impl Seal {
    pub(crate) fn of(message: &Message) -> Option<Arc<Self>> {
        message.seal()?.downcast().ok()
    }
}

impl Sealing {
    pub(super) fn ambient() -> Self {
        let borrowed = || BORROWED.try_with(Clone::clone).ok().flatten();
        CURRENT.try_with(Seal::of).ok().flatten().or_else(borrowed).map_or(Self::Unknown, Self::By)
    }
}

impl Outgoing {
    /// Sends it unencrypted.
    ///
    /// Otherwise, whatever is made or sent in the handler of a message that has passed an encryption
    /// layer is encrypted with that layer's key: in an outcome, by a publisher or a requester, and in an outbox.
    pub fn plaintext(mut self) -> Self {
        self.sealing = Sealing::Declined;
        self
    }

    /// Whether it was marked as [`plaintext`](Self::plaintext).
    pub fn is_plaintext(&self) -> bool {
        matches!(self.sealing, Sealing::Declined)
    }

    pub(crate) fn seal_like(&mut self, cause: &Message) {
        if let Some(seal) = Seal::of(cause).filter(|_| !self.is_plaintext()) {
            self.sealing = Sealing::By(seal);
        }
    }

    /// Encrypts it now, if it [would be](Self::plaintext) when it is sent. It is for a layer that is about
    /// to store the body. If that fails, the message has a [mistake](Self::mistake).
    pub fn seal(&mut self) {
        let sealing = match &self.sealing {
            Sealing::Unknown => Sealing::ambient(),
            known => known.clone(),
        };
        if let Sealing::By(seal) = sealing
            && let Err(error) = seal.0(self)
        {
            self.body.clear();
            *self = self.clone().invalid(describe(&*error));
        }
    }
}
