//! Lets a layer say what a message's envelope is, where its producer did not write ours.

use std::{sync::OnceLock, time::SystemTime};

use parking_lot::Mutex;

use super::Message;
use crate::{
    HeaderValue,
    format::{epoch_millis, names},
};

/// A value may come from the body, and every copy must have room for it among its headers.
const LONGEST_TEXT: usize = 4096;

/// Values that stand in for the envelope's headers.
#[derive(Default)]
pub(super) struct Adopted {
    id: OnceLock<HeaderValue>,
    message_type: OnceLock<HeaderValue>,
    correlation_id: OnceLock<HeaderValue>,
    first_seen: OnceLock<HeaderValue>,
    content_hash: Mutex<Option<u128>>,
}

impl Adopted {
    fn in_place_of(&self, header: &str) -> Option<&OnceLock<HeaderValue>> {
        match header {
            names::ID => Some(&self.id),
            names::TYPE => Some(&self.message_type),
            names::CORRELATION => Some(&self.correlation_id),
            names::FIRST_SEEN => Some(&self.first_seen),
            _ => None,
        }
    }

    pub(super) fn get(&self, header: &str) -> Option<&HeaderValue> {
        self.in_place_of(header)?.get()
    }
}

/// For layers that read another producer's envelope, as [`EnvelopeLayer`](crate::EnvelopeLayer) does.
///
/// An adopted value holds for every clone of this delivery. So the layers further out and the
/// consumer's log use it too, and a retried or dead-lettered copy records it. The first value of each
/// kind stays. Text that is empty or over 4,096 bytes is ignored.
impl Message {
    /// Makes `id` the envelope's [id](crate::Envelope::id).
    pub fn adopt_id(&self, id: &str) {
        self.adopt_text(names::ID, id);
    }

    /// Makes `message_type` the envelope's [type](crate::Envelope::message_type).
    pub fn adopt_type(&self, message_type: &str) {
        self.adopt_text(names::TYPE, message_type);
    }

    /// Makes `id` the envelope's [correlation id](crate::Envelope::correlation_id).
    pub fn adopt_correlation_id(&self, id: &str) {
        self.adopt_text(names::CORRELATION, id);
    }

    /// Makes `time` the one when the message was [first seen](crate::Envelope::first_seen).
    pub fn adopt_first_seen(&self, time: SystemTime) {
        self.adopt(names::FIRST_SEEN, epoch_millis(time).into());
    }

    /// Makes `hash` stand for the body in the [fingerprint](Self::fingerprint). It is for a layer that undoes
    /// an encoding which is new each time that a message is sent. The last call counts.
    pub fn adopt_content_hash(&self, hash: u128) {
        *self.delivery().adopted.get_or_init(Box::default).content_hash.lock() = Some(hash);
    }

    pub(super) fn adopted_content_hash(&self) -> Option<u128> {
        *self.delivery().adopted.get()?.content_hash.lock()
    }

    fn adopt_text(&self, header: &str, text: &str) {
        if (1..=LONGEST_TEXT).contains(&text.len()) {
            self.adopt(header, text.into());
        }
    }

    fn adopt(&self, header: &str, value: HeaderValue) {
        // A stand-in has no body, so what is read from it may not be true of the delivery.
        if self.is_stand_in {
            return;
        }
        if let Some(place) = self.delivery().adopted.get_or_init(Box::default).in_place_of(header) {
            let _ = place.set(value);
        }
    }
}
