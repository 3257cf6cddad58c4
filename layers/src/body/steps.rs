//! The three steps, and their order.

use std::{
    fmt,
    sync::{Arc, Once},
};

use futures_util::future::BoxFuture;

use super::{BodyError, BodyErrorKind, form};
use crate::{Message, Outgoing};

/// In the order of the way out. Ciphertext does not compress, and a store must not hold plaintext.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Step {
    Compression,
    Encryption,
    ClaimCheck,
}

const STEPS: [Step; 3] = [Step::Compression, Step::Encryption, Step::ClaimCheck];

pub(super) type Coding<'a> = BoxFuture<'a, Result<(), BodyError>>;

/// One step. If it fails, it leaves the message as it was.
pub(super) trait Codec: fmt::Debug + Send + Sync + 'static {
    fn encode<'a>(&'a self, outgoing: &'a mut Outgoing) -> Coding<'a>;

    fn decode<'a>(&'a self, message: &'a mut Message) -> Coding<'a>;

    /// Encodes where there is no way to wait. Only a step that readers insist on has to.
    fn encode_at_once(&self, _outgoing: &mut Outgoing) -> Result<(), BodyError> {
        Ok(())
    }
}

#[derive(Clone, Default)]
pub(super) struct Steps([Option<Arc<dyn Codec>>; STEPS.len()]);

impl Steps {
    pub(super) fn set(&mut self, step: Step, codec: impl Codec) {
        self.0[step as usize] = Some(Arc::new(codec));
    }

    /// These steps, with those of `other` in place of any of the same kind.
    pub(super) fn overlaid_with(mut self, other: &Self) -> Self {
        for (step, codec) in other.iter() {
            self.0[step as usize] = Some(codec.clone());
        }
        self
    }

    /// Whether a delivery that passed `outer` before these had its steps undone in the wrong order.
    pub(super) fn belong_outside(&self, outer: &Self) -> bool {
        self.iter().any(|(own, _)| !outer.has(own) && outer.iter().any(|(step, _)| step < own))
    }

    /// Takes the steps that `outgoing` has yet to take.
    pub(super) async fn encode(
        &self,
        outgoing: &mut Outgoing,
        order_warning: &Once,
    ) -> Result<(), BodyError> {
        let last = self.last_taken(outgoing)?;
        if let Some(last) = last.filter(|&last| self.has(Step::Compression) && !self.has(last)) {
            order_warning.call_once(|| {
                tracing::warn!(
                    after = ?last,
                    "a body came to compression too late, and is not compressed; put the steps \
                     in one BodyLayer, which takes them in the right order"
                );
            });
        }
        for (step, codec) in self.iter() {
            // A layer with no key of its own may be used in the handler of an encrypted message.
            if step == Step::ClaimCheck && last.is_none() && !self.encrypts() {
                outgoing.seal();
            }
            if Some(step) > last && !(step == Step::Encryption && outgoing.is_plaintext()) {
                codec.encode(outgoing).await?;
            }
        }
        Ok(())
    }

    pub(super) fn encode_at_once(&self, outgoing: &mut Outgoing) -> Result<(), BodyError> {
        let last = self.last_taken(outgoing)?;
        let mut remaining = self.iter().filter(|&(step, _)| Some(step) > last);
        remaining.try_for_each(|(_, codec)| codec.encode_at_once(outgoing))
    }

    pub(super) async fn decode(&self, message: &mut Message) -> Result<(), BodyError> {
        let packed = message.body().clone();
        for codec in self.0.iter().rev().flatten() {
            codec.decode(message).await?;
        }
        if message.body().as_ptr_range() != packed.as_ptr_range() {
            message.insert_extension(form::Unpacked);
        }
        Ok(())
    }

    /// Compression is left out: it tells by itself whether it has been done.
    fn last_taken(&self, outgoing: &Outgoing) -> Result<Option<Step>, BodyError> {
        let is_encrypted = form::is_encrypted(outgoing);
        if !form::is_claim_checked(outgoing) {
            return Ok(is_encrypted.then_some(Step::Encryption));
        }
        if self.encrypts() && !is_encrypted && !outgoing.is_plaintext() {
            let detail = "the claim check came before encryption, so its store may hold plaintext; \
                          put the steps in one BodyLayer, which takes them in the right order";
            return Err(BodyError::new(BodyErrorKind::WrongOrder, detail));
        }
        Ok(Some(Step::ClaimCheck))
    }

    pub(super) fn encrypts(&self) -> bool {
        self.has(Step::Encryption)
    }

    fn has(&self, step: Step) -> bool {
        self.0[step as usize].is_some()
    }

    fn iter(&self) -> impl Iterator<Item = (Step, &Arc<dyn Codec>)> + Send {
        let present = STEPS.into_iter().zip(&self.0);
        present.filter_map(|(step, codec)| Some((step, codec.as_ref()?)))
    }
}

impl fmt::Debug for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().flatten()).finish()
    }
}
