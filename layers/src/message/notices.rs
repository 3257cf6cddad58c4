//! What to publish if a delivery is set aside, whichever layer decides that.

use std::{any::TypeId, sync::Arc};

use super::Message;
use crate::{Outcome, Outgoing, body::notice_encoder, catch_panic};

type MakeNotice = Arc<dyn Fn(&Outcome) -> Option<Outgoing> + Send + Sync>;

/// Each function, with its type.
pub(super) type Notices = Vec<(TypeId, MakeNotice)>;

/// For layers that tell someone of a final failure.
impl Message {
    /// Publishes what `make` gives if this delivery ends dead-lettered or parked, ahead of its copy.
    ///
    /// It holds for every clone of the delivery. So `make` gets the outcome that the whole stack
    /// gave, with its reason redacted, even if a timeout further out dropped this layer's future, or
    /// an ack [fell back](Outcome::may_fall_back). It may be called more than once. Inside a
    /// [body layer](crate::body) the notice is encrypted, but neither compressed nor stored.
    ///
    /// A later function of the same type replaces this one, so a message that passes a layer twice
    /// still has one notice. `make` must not own a clone of the message, or neither is ever freed.
    pub fn notify_if_set_aside<F>(&self, make: F)
    where
        F: Fn(&Outcome) -> Outgoing + Send + Sync + 'static,
    {
        let encode = notice_encoder(self);
        let mut notices = self.delivery().notices.lock();
        notices.retain(|(kind, _)| *kind != TypeId::of::<F>());
        notices.push((TypeId::of::<F>(), Arc::new(move |failure| encode(make(failure)))));
    }

    /// A function that panics gives no notice, since the delivery must still be set aside.
    pub(crate) fn notices_of(&self, failure: &Outcome) -> Vec<Outgoing> {
        // A layer's code must not run under the lock.
        let notices = self.delivery().notices.lock().clone();
        notices.iter().filter_map(|(_, make)| catch_panic(|| make(failure)).ok()?).collect()
    }
}
