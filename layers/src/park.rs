//! Messages that cannot be read, or must not be run.
//!
//! Put it outside any layer that reads the body.
//!
//! ```
//! # use tower_rabbitmq_layers::*;
//! let park = ParkLayer::new().max_body_size(1 << 20).max_version(2);
//! ```

use std::sync::Arc;

use crate::{
    Destination, Message, Outcome, Verdict,
    decide::{Decide, deciding_service},
};

/// Sends unreadable messages to `{queue}.parked`, and parks some before the handler sees them.
///
/// When it parks a message unseen, the inner service is called with an empty stand-in whose future
/// is dropped unpolled: nothing else gives back the permit that `poll_ready` took.
#[derive(Clone, Debug)]
pub struct ParkLayer {
    destination: Option<Arc<Destination>>,
    max_body_size: usize,
    max_version: u32,
    max_deliveries: u32,
}

impl ParkLayer {
    /// Parks to `{queue}.parked`, with the default limits.
    pub fn new() -> Self {
        Self {
            destination: None,
            max_body_size: 16 << 20,
            max_version: u32::MAX,
            max_deliveries: 10,
        }
    }

    /// Parks to `destination` instead.
    #[must_use]
    pub fn destination(mut self, destination: Destination) -> Self {
        self.destination = Some(Arc::new(destination));
        self
    }

    /// Parks a body of more bytes than this, unread. The default is 16 MiB.
    #[must_use]
    pub fn max_body_size(mut self, bytes: usize) -> Self {
        self.max_body_size = bytes;
        self
    }

    /// Parks a message of a later [version](crate::Envelope::version). By default all are read.
    #[must_use]
    pub fn max_version(mut self, version: u32) -> Self {
        self.max_version = version;
        self
    }

    /// Parks a message that a quorum queue has had back this often, which is the mark of one that
    /// kills the process. The default is 10. Keep it under the queue's delivery limit (20), and
    /// over 5: up to there, the message's neighbours share its count.
    #[must_use]
    pub fn max_deliveries(mut self, deliveries: u32) -> Self {
        self.max_deliveries = deliveries;
        self
    }

    fn objection(&self, message: &Message) -> Option<String> {
        let (size, deliveries) = (message.body().len(), message.delivery_count());
        if size > self.max_body_size {
            Some(format!("the body has {size} bytes, over the limit of {}", self.max_body_size))
        } else if deliveries >= self.max_deliveries.max(1) {
            Some(format!(
                "delivered {deliveries} times and never settled; it may be crashing the process"
            ))
        } else if self.max_version < u32::MAX && message.envelope().version() > self.max_version {
            Some(format!(
                "version {} is newer than {}",
                message.envelope().version(),
                self.max_version
            ))
        } else {
            None
        }
    }
}

impl Default for ParkLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl Decide for ParkLayer {
    fn before(&self, message: &mut Message) -> Option<Outcome> {
        self.objection(message).map(|reason| Outcome::park(reason.clone()).with_reason(reason))
    }

    fn after(&self, outcome: Outcome, _: &Message) -> Outcome {
        if outcome.verdict() == Verdict::Park && outcome.destination().is_none() {
            outcome.with_destination(
                self.destination.as_deref().cloned().unwrap_or(Destination::Parked),
            )
        } else {
            outcome
        }
    }
}

deciding_service!(ParkLayer, Park);
