//! Encrypts what is published for a message that came encrypted, by whichever way it leaves.

use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::RwLock;
use tokio::runtime::{self, Handle};
use tower::BoxError;

use super::Outgoing;
use crate::{
    Message,
    format::{describe, frames::has_encrypted_type},
    message::CURRENT,
};

type Encrypt = dyn Fn(&mut Outgoing) -> Result<(), BoxError> + Send + Sync;

pub(crate) struct Seal(Box<Encrypt>);

tokio::task_local! {
    /// For work that is done for messages, and outside their own tasks.
    pub(crate) static BORROWED: Option<Arc<Seal>>;
}

/// The runtimes that have had an encrypted message. tokio does not tell who spawned a task, so any
/// task of theirs may have been spawned by that message's handler.
static DECRYPTING: RwLock<Vec<runtime::Id>> = RwLock::new(Vec::new());

const UNTRACED: &str = "this service handles encrypted messages, and a task outside any handler may hold \
    their contents; send it through the encryption layer, or mark it `caused_by` its message, or `plaintext`";

#[derive(Clone)]
pub(super) enum Sealing {
    /// It was made in a handler whose message has no seal, or outside any task.
    Unneeded,
    /// It was made in a task that is no handler's own.
    Untraced,
    By(Arc<Seal>),
    Declined,
}

impl Seal {
    pub(crate) fn new(encrypt: Box<Encrypt>) -> Arc<Self> {
        if let Some(runtime) = runtime_id().filter(|_| !is_decrypting()) {
            DECRYPTING.write().push(runtime);
        }
        Arc::new(Self(encrypt))
    }

    pub(crate) fn of(message: &Message) -> Option<Arc<Self>> {
        message.seal()?.downcast().ok()
    }
}

/// Has what `work` publishes sealed as it would be here and now, whichever task runs it.
pub(crate) fn with_the_ambient_seal<F: Future>(work: F) -> impl Future<Output = F::Output> {
    match Sealing::ambient() {
        Sealing::By(seal) => BORROWED.scope(Some(seal), work).left_future(),
        Sealing::Untraced => work.right_future(),
        Sealing::Unneeded | Sealing::Declined => BORROWED.scope(None, work).left_future(),
    }
}

fn runtime_id() -> Option<runtime::Id> {
    Some(Handle::try_current().ok()?.id())
}

fn is_decrypting() -> bool {
    let runtimes = DECRYPTING.read();
    !runtimes.is_empty() && runtime_id().is_some_and(|id| runtimes.contains(&id))
}

impl Sealing {
    pub(super) fn ambient() -> Self {
        match (CURRENT.try_with(Seal::of), BORROWED.try_with(Clone::clone)) {
            (Ok(Some(seal)), _) | (_, Ok(Some(seal))) => Self::By(seal),
            (Err(_), Err(_)) if tokio::task::try_id().is_some() => Self::Untraced,
            _ => Self::Unneeded,
        }
    }
}

impl Outgoing {
    /// Sends it unencrypted.
    ///
    /// Otherwise, whatever is made or sent in the handler of a message that has passed an encryption
    /// layer is encrypted with that layer's key: in an outcome, by a publisher or a requester, and in an outbox.
    /// Once such a message has come, what is made in a task outside any handler is refused, unless it is
    /// encrypted, [caused by](Self::caused_by) a message, or marked with this.
    pub fn plaintext(mut self) -> Self {
        self.sealing = Sealing::Declined;
        self
    }

    /// Whether it was marked as [`plaintext`](Self::plaintext).
    pub fn is_plaintext(&self) -> bool {
        matches!(self.sealing, Sealing::Declined)
    }

    pub(crate) fn seal_like(&mut self, cause: &Message) {
        match (Seal::of(cause), &self.sealing) {
            (_, Sealing::Declined) => {}
            (Some(seal), _) => self.sealing = Sealing::By(seal),
            (None, Sealing::Untraced) => self.sealing = Sealing::Unneeded,
            (None, _) => {}
        }
    }

    /// Encrypts it now, if it [would be](Self::plaintext) when it is sent. It is for a layer that is about
    /// to store the body. If that fails, the message has a [mistake](Self::mistake).
    pub fn seal(&mut self) {
        let sealed = match (self.sealing.clone(), Sealing::ambient()) {
            (Sealing::Declined, _) => Ok(()),
            (Sealing::By(seal), _) | (_, Sealing::By(seal)) => seal.0(self),
            (Sealing::Untraced, _) if is_decrypting() && !has_encrypted_type(self.properties()) => {
                Err(UNTRACED.into())
            }
            _ => Ok(()),
        };
        if let Err(error) = sealed {
            self.body.clear();
            *self = self.clone().invalid(describe(&*error));
        }
    }
}
