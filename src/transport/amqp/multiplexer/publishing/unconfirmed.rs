//! The publishes that one channel has written and the broker has not confirmed.
//!
//! Confirms name their publish, and count in any order. A return names none. It comes before its
//! publish's confirm, and returns come in the order of their publishes.

use std::collections::VecDeque;

use tokio::time::Instant;
use tower_rabbitmq_layers::{HeaderValue, Properties, PublishError};

use crate::{
    transport::{PublishRequest, amqp::read::Confirm},
    wire::{Content, refusal},
};

/// The header that routes a message and is then taken off it, so that its return does not show it.
const BCC: &str = "BCC";

/// RabbitMQ holds a channel back once a quorum queue owes it this many confirms.
const QUEUE_CREDIT: usize = 32;
/// After this many more publishes on that channel, it may stop reading the whole connection.
const CHANNEL_CREDIT: usize = 200;

/// How many publishes a channel may write ahead of its confirms.
#[derive(Clone, Copy)]
pub(super) enum Window {
    /// So few that a queue which stops confirming cannot stop the connection.
    Safe,
    /// More for each confirm, as suits a connection with a single target.
    Growing,
}

pub(super) struct Sent {
    pub(super) request: PublishRequest,
    tag: u64,
    written_at: Instant,
    is_returned: bool,
}

#[derive(Default)]
pub(super) struct Unconfirmed {
    /// By tag.
    sent: VecDeque<Sent>,
    last_tag: u64,
    /// The broker takes a channel's publishes in order, and is known to have got this far.
    last_taken: u64,
    last_returned: u64,
    may_hold_bcc: bool,
    window_growth: usize,
}

impl Unconfirmed {
    pub(super) fn len(&self) -> usize {
        self.sent.len()
    }

    pub(super) fn requests(&self) -> impl Iterator<Item = &PublishRequest> {
        self.sent.iter().map(|sent| &sent.request)
    }

    pub(super) fn newest_written_at(&self) -> Option<Instant> {
        self.sent.back().map(|sent| sent.written_at)
    }

    pub(super) fn has_room(&self, window: Window) -> bool {
        let growth = match window {
            Window::Safe => 0,
            Window::Growing => self.window_growth,
        };
        // The oldest publish at which the broker can have begun to hold the channel back.
        self.sent.get(QUEUE_CREDIT - 1).is_none_or(|held_back_at| {
            let written_since = (self.last_tag - held_back_at.tag) as usize;
            QUEUE_CREDIT + written_since < CHANNEL_CREDIT.saturating_add(growth)
        })
    }

    pub(super) fn grow_window(&mut self, publishes: usize) {
        self.window_growth = self.window_growth.saturating_add(publishes);
    }

    pub(super) fn reset_window(&mut self) {
        self.window_growth = 0;
    }

    /// Whether a return of `request` would look like that of a publish that is routed otherwise.
    pub(super) fn could_be_confused_with(&self, request: &PublishRequest) -> bool {
        let content = &*request.content;
        let is_lookalike = |other: &PublishRequest| {
            other.is_mandatory
                && bcc(&other.content) != bcc(content)
                && differences(&other.content, content) == Some(0)
        };
        request.is_mandatory
            && (self.may_hold_bcc || bcc(content).is_some())
            && self.requests().any(is_lookalike)
    }

    pub(super) fn push(&mut self, request: PublishRequest, now: Instant) {
        self.may_hold_bcc &= !self.sent.is_empty();
        self.may_hold_bcc |= bcc(&request.content).is_some();
        self.last_tag += 1;
        let tag = self.last_tag;
        self.sent.push_back(Sent { request, tag, written_at: now, is_returned: false });
    }

    pub(super) fn mark_all_taken(&mut self) {
        self.last_taken = self.last_tag;
    }

    /// Answers the publishes that `confirm` names. Returns how many of the oldest those were.
    pub(super) fn confirm(&mut self, confirm: Confirm) -> usize {
        let Confirm { tag, multiple, is_ack } = confirm;
        let tag = if multiple && tag == 0 { self.last_tag } else { tag };
        self.last_taken = self.last_taken.max(tag.min(self.last_tag));

        let end = self.sent.partition_point(|sent| sent.tag <= tag);
        let start = if multiple { 0 } else { self.sent.partition_point(|sent| sent.tag < tag) };
        for sent in self.sent.drain(start..end) {
            sent.answer(if is_ack { Ok(()) } else { Err(refusal::nacked()) });
        }
        if start == 0 { end } else { 0 }
    }

    /// Marks the publish that came back as `returned`. `None` if there is none that it can be.
    ///
    /// The broker may have added headers, so it is the one that differs least. Of equals it is the
    /// oldest: they are routed alike, and it does not matter to a queue which of them it got.
    pub(super) fn mark_returned(&mut self, returned: &Content) -> Option<()> {
        let first = self.sent.partition_point(|sent| sent.tag <= self.last_returned);
        let mut closest: Option<(usize, &mut Sent)> = None;
        for sent in self.sent.range_mut(first..).filter(|sent| sent.request.is_mandatory) {
            let Some(count) = differences(&sent.request.content, returned) else { continue };
            if closest.as_ref().is_none_or(|(fewest, _)| count < *fewest) {
                closest = Some((count, sent));
            }
            if count == 0 {
                break;
            }
        }
        let (_, sent) = closest?;
        sent.is_returned = true;
        self.last_returned = sent.tag;
        self.last_taken = self.last_taken.max(sent.tag);
        Some(())
    }

    /// Those that the broker is known to have taken, and those after them.
    pub(super) fn into_taken_and_rest(mut self) -> (VecDeque<Sent>, VecDeque<Sent>) {
        let taken = self.sent.partition_point(|sent| sent.tag <= self.last_taken);
        let rest = self.sent.split_off(taken);
        (self.sent, rest)
    }
}

impl Sent {
    /// A return outweighs `result`: the broker acks a publish that it has returned.
    pub(super) fn answer(self, result: Result<(), PublishError>) {
        let returned = self.is_returned.then(|| refusal::returned(&self.request.content));
        self.request.answer(returned.map_or(result, Err));
    }
}

fn bcc(content: &Content) -> Option<&HeaderValue> {
    content.properties.headers.get(BCC)
}

/// In how many properties and headers two messages differ, if they have one route and body.
fn differences(one: &Content, other: &Content) -> Option<usize> {
    let is_alike = one.routing_key == other.routing_key
        && one.exchange == other.exchange
        && one.body == other.body;
    is_alike.then(|| property_differences(&one.properties, &other.properties))
}

fn property_differences(one: &Properties, other: &Properties) -> usize {
    let fields_match = [
        one.content_type == other.content_type,
        one.content_encoding == other.content_encoding,
        one.delivery_mode == other.delivery_mode,
        one.priority == other.priority,
        one.correlation_id == other.correlation_id,
        one.reply_to == other.reply_to,
        one.expiration == other.expiration,
        one.message_id == other.message_id,
        one.timestamp == other.timestamp,
        one.kind == other.kind,
        one.user_id == other.user_id,
        one.app_id == other.app_id,
        one.cluster_id == other.cluster_id,
    ];
    let headers_missing = |from: &Properties, of: &Properties| {
        let shown = of.headers.iter().filter(|(name, _)| *name != BCC);
        shown.filter(|(name, value)| from.headers.get(name) != Some(value)).count()
    };
    fields_match.into_iter().filter(|matches| !matches).count()
        + headers_missing(one, other)
        + headers_missing(other, one)
}
