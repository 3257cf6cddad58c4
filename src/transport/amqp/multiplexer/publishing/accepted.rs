//! What this connection has learnt of the publishes that its broker takes, and those it refuses.

use std::collections::BTreeSet;

use tower_rabbitmq_layers::{PublishError, PublishErrorKind};

use crate::wire::said::Said;
use crate::{
    transport::{
        amqp::{
            errors::from_close,
            protocol::{ACCESS_REFUSED, BASIC_PUBLISH, NOT_FOUND, PRECONDITION_FAILED},
            read::Close,
        },
        too_large,
    },
    wire::Content,
};

/// No broker is expected to refuse a body of this size.
const SMALL_BODY: usize = 4096;
/// Exchanges can be computed without limit. Forgetting one costs a round trip.
const MOST_EXCHANGES: usize = 4096;

#[derive(Default)]
pub(super) struct Accepted {
    exchanges: BTreeSet<String>,
    user_id: Option<String>,
    largest_body: usize,
    size_limit: Option<usize>,
}

impl Accepted {
    /// Whether the broker has taken the like of `content`.
    pub(super) fn covers(&self, content: &Content) -> bool {
        // The margin keeps bodies that grow a little each time from all going alone.
        let usual_size = SMALL_BODY.max(self.largest_body + self.largest_body / 8);
        let user_id = &content.properties.user_id;
        content.body.len() <= self.size_limit.unwrap_or(usual_size)
            && (user_id.is_none() || *user_id == self.user_id)
            && self.exchanges.contains(&content.exchange)
    }

    pub(super) fn add(&mut self, content: &Content) {
        if self.exchanges.len() >= MOST_EXCHANGES {
            self.exchanges.clear();
        }
        self.exchanges.insert(content.exchange.clone());
        self.largest_body = self.largest_body.max(content.body.len());
        if content.properties.user_id.is_some() {
            self.user_id.clone_from(&content.properties.user_id);
        }
    }

    pub(super) fn doubt(&mut self, content: &Content) {
        self.exchanges.remove(&content.exchange);
    }

    pub(super) fn set_size_limit(&mut self, limit: usize) {
        self.size_limit = Some(limit);
    }

    /// Why the broker is known to refuse `content`.
    pub(super) fn refusal(&self, content: &Content) -> Option<PublishError> {
        let size = content.body.len();
        self.size_limit.filter(|&limit| size > limit).map(|limit| too_large(size, limit))
    }
}

pub(super) fn size_limit(close: &Close) -> Option<usize> {
    match Said::parse(&close.text)? {
        Said::SizeLimit(bytes) => Some(bytes),
        _ => None,
    }
}

/// The answer for the publish that caused `close`, if the broker checks for that before routing.
pub(super) fn refusal(close: &Close) -> Option<PublishError> {
    let kind = match close.code {
        NOT_FOUND => PublishErrorKind::Unroutable,
        ACCESS_REFUSED => PublishErrorKind::NotSent,
        PRECONDITION_FAILED => PublishErrorKind::Invalid,
        _ => return None,
    };
    (close.refused == BASIC_PUBLISH).then(|| PublishError::new(kind, from_close(close)))
}

/// Whether `close`, which `refused` caused, holds for `other` too. Permissions can go by routing key.
pub(super) fn holds_for(close: &Close, refused: &Content, other: &Content) -> bool {
    refused.exchange == other.exchange
        && match close.code {
            NOT_FOUND => true,
            ACCESS_REFUSED => refused.routing_key == other.routing_key,
            _ => false,
        }
}
