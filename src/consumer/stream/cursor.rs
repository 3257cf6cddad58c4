//! Where to subscribe, and what each delivery then means. It does no I/O.

use std::{
    ops::Range,
    time::{SystemTime, UNIX_EPOCH},
};

use tower_rabbitmq_layers::{HeaderValue, format::names};
use uuid::Uuid;

use super::store::Checkpoint;
use crate::wire::{Content, Error, ErrorKind, Obstacle, Result};

/// Checkpoints hold fingerprints, so how they are made must never change.
const FINGERPRINTED_BYTES: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(super) enum Cursor {
    First,
    Time(SystemTime),
    /// All before it has been handed to the work.
    At(Checkpoint),
}

pub(super) enum Accepted {
    Seen,
    /// `skipped` are the offsets before it that never came.
    New {
        skipped: Range<u64>,
    },
}

/// The checkpoint that holds once this delivery is finished.
pub(super) fn checkpoint_after(content: &Content) -> Result<Checkpoint> {
    let header = |name| content.properties.headers.get(name);
    let offset = header(names::STREAM_OFFSET).and_then(|it| u64::try_from(it.as_i64()?).ok());
    let offset = offset.ok_or_else(|| {
        Error::new(ErrorKind::Conflict, "it is not a stream, since a delivery has no offset")
    })?;

    // Only what every version of the broker gives back as it was published.
    let id = header(names::ID).and_then(HeaderValue::as_str).unwrap_or_default();
    let body = &content.body;
    let start = &body[..body.len().min(FINGERPRINTED_BYTES)];
    let length = Uuid::from_u128(body.len() as u128);
    let (high, low) = Uuid::new_v5(&length, &[id.as_bytes(), start].concat()).as_u64_pair();
    Ok(Checkpoint::new(offset + 1, Some(high ^ low)))
}

impl Cursor {
    /// The offset just before the reader's place. It is fetched again, to show that the stream has it.
    pub(super) fn anchor(self) -> Option<u64> {
        match self {
            Self::At(at) => at.next_offset.checked_sub(1),
            Self::First | Self::Time(_) => None,
        }
    }

    /// Whether the reader has seen a message at its anchor, on which the stream must still agree.
    pub(super) fn has_seen_anchor(self) -> bool {
        matches!(self, Self::At(Checkpoint { fingerprint: Some(_), .. }))
    }

    /// The value of `x-stream-offset` with which to subscribe.
    pub(super) fn argument(self) -> HeaderValue {
        match self {
            Self::First => "first".into(),
            Self::Time(time) => HeaderValue::Timestamp(
                time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
            ),
            Self::At(_) => offset_argument(self.anchor().unwrap_or(0)),
        }
    }

    pub(super) fn is_new(self, after: Checkpoint) -> bool {
        !matches!(self, Self::At(at) if after.next_offset <= at.next_offset)
    }

    /// The offsets before this delivery that never came, if they are more than the one that a new
    /// segment uses up.
    pub(super) fn gap_before(self, after: Checkpoint) -> Option<Range<u64>> {
        let Self::At(at) = self else { return None };
        Some(at.next_offset..after.next_offset - 1).filter(|gap| gap.end > gap.start + 1)
    }

    /// Moves past a delivery. It fails if that shows the stream to be another.
    pub(super) fn accept(&mut self, after: Checkpoint) -> Result<Accepted> {
        let offset = after.next_offset - 1;
        let expected = match *self {
            Self::At(at)
                if self.has_seen_anchor() && self.anchor() == Some(offset) && at != after =>
            {
                return Err(made_again(offset, "holds another message there"));
            }
            _ if !self.is_new(after) => return Ok(Accepted::Seen),
            Self::At(at) => at.next_offset,
            Self::First | Self::Time(_) => offset,
        };
        *self = Self::At(after);
        Ok(Accepted::New { skipped: expected..offset })
    }
}

pub(super) fn offset_argument(offset: u64) -> HeaderValue {
    HeaderValue::I64(offset.try_into().unwrap_or(i64::MAX))
}

pub(super) fn undelivered(gap: &Range<u64>) -> Error {
    let text = format_args!(
        "RabbitMQ does not deliver offsets {} to {}, which may be a batch that a client of the stream protocol \
         compressed; if such clients only store their offsets there, set `Reader::allow_gaps`",
        gap.start,
        gap.end - 1
    );
    Error::new(ErrorKind::Conflict, text).with_obstacle(Obstacle::Gap)
}

pub(super) fn made_again(anchor: u64, evidence: &str) -> Error {
    let text = format_args!(
        "the reader has come to offset {anchor}, and the stream {evidence}, so it must have been \
         deleted and made again; to read it, delete the checkpoint or give the reader another name"
    );
    Error::new(ErrorKind::Conflict, text)
}

#[cfg(test)]
mod tests {
    use tower_rabbitmq_layers::Properties;

    use super::*;

    #[test]
    fn a_fingerprint_is_what_stores_hold_already() {
        let mut properties = Properties::default();
        properties.headers.insert(names::ID, "order-7");
        properties.headers.insert(names::STREAM_OFFSET, 41_i64);
        let content = Content::to_queue("s", properties, vec![b'x'; 300].into());
        assert_eq!(
            checkpoint_after(&content).unwrap(),
            Checkpoint::new(42, Some(0x389406f62c099afd))
        );
    }
}
