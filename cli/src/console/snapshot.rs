//! What one scan has seen: a count of every failure, and as many of the messages as fit.

use std::time::Instant;

use tower_rabbitmq::replay::Failure;
use tower_rabbitmq_layers::format::limits::properties_size;

use super::wanted::Wanted;
use crate::{
    groups::{Group, Groups},
    selection::Selection,
};

/// Half is kept for the first messages of each group, so that one flood of failures does not hide the others.
const MOST_BYTES: usize = 24 << 20;
const FIRST_OF_A_GROUP: u64 = 3;
const MOST_OF_A_GROUP: u64 = 1000;
/// In memory, a short header takes many times its bytes on the wire.
const HEADER_GROWTH: usize = 16;
const BYTES_OF_ANY_MESSAGE: usize = 1024;

pub(super) struct Snapshot {
    /// It tells the links of this scan from those of an earlier one.
    pub(super) number: u64,
    /// What was scanned for.
    pub(super) wanted: Wanted,
    /// All failures of that queue.
    pub(super) all: Selection,
    pub(super) taken_at: Instant,
    pub(super) is_whole: bool,
    pub(super) groups: Vec<Group>,
    pub(super) kept: Vec<Failure>,
}

#[derive(Default)]
pub(super) struct Collector {
    groups: Groups,
    kept: Vec<Failure>,
    bytes: usize,
}

impl Collector {
    pub(super) fn add(&mut self, failure: &Failure) {
        let message = failure.message();
        let headers = properties_size(message.properties()).unwrap_or(MOST_BYTES / HEADER_GROWTH);
        let bytes =
            self.bytes + BYTES_OF_ANY_MESSAGE + message.body().len() + HEADER_GROWTH * headers;
        let room = match self.groups.add(failure).count {
            count if count <= FIRST_OF_A_GROUP => MOST_BYTES,
            count if count <= MOST_OF_A_GROUP => MOST_BYTES / 2,
            _ => 0,
        };
        if bytes <= room {
            self.kept.push(failure.clone());
            self.bytes = bytes;
        }
    }

    pub(super) fn finish(
        self,
        number: u64,
        wanted: Wanted,
        all: Selection,
        is_whole: bool,
    ) -> Snapshot {
        let (groups, kept) = (self.groups.largest_first(), self.kept);
        Snapshot { number, wanted, all, taken_at: Instant::now(), is_whole, groups, kept }
    }
}

impl Snapshot {
    pub(super) fn count(&self) -> u64 {
        self.groups.iter().map(|group| group.count).sum()
    }

    pub(super) fn group(&self, id: &str) -> Option<&Group> {
        self.groups.iter().find(|group| group.id.as_deref() == Some(id))
    }
}
