//! Writes frames into a buffer. Names and properties have passed `limits`, so they fit their fields.

pub(super) mod properties;

use bytes::{BufMut, Bytes, BytesMut};
use tower_rabbitmq_layers::{Headers, Properties};

use super::protocol::{
    BASIC_ACK, BASIC_CANCEL, BASIC_CONSUME, BASIC_NACK, BASIC_PUBLISH, BASIC_QOS, BODY,
    CHANNEL_CLOSE, CHANNEL_CLOSE_OK, CHANNEL_OPEN, CONFIRM_SELECT, CONTENT_HEADER, EXCHANGE_BIND,
    EXCHANGE_DECLARE, EXCHANGE_DELETE, EXCHANGE_UNBIND, FRAME_END, FRAME_OVERHEAD, METHOD,
    MethodId, QUEUE_BIND, QUEUE_DECLARE, QUEUE_DELETE, QUEUE_PURGE, QUEUE_UNBIND, REPLY_SUCCESS,
    TX_COMMIT, TX_ROLLBACK, TX_SELECT,
};
use crate::{
    topology::{Binding, Declaration, Removal},
    transport::{Acknowledgement, SettleFrame, Terms},
    wire::Content,
};

/// What the protocol once used for an access ticket, and still has room for.
const RESERVED: u16 = 0;
const STANDARD_EXCHANGES: [&str; 4] = ["direct", "fanout", "headers", "topic"];

/// A method and its arguments, for any channel. Acks and publishes are written in place instead.
pub(super) struct Command {
    pub(super) id: MethodId,
    /// Whether it asks for something that not every broker has.
    pub(super) is_unusual: bool,
    arguments: BytesMut,
    /// The exchange of a [trial publish](Self::trial_publish).
    tried_exchange: Option<String>,
    /// Whether the broker is told not to answer it, and a round trip follows in place of the answer.
    ///
    /// To answer a queue's declaration, RabbitMQ asks the queue for its depth, and waits a minute for
    /// a classic one whose node is down. With no answer to give, it only looks at its metadata.
    is_unanswered: bool,
}

impl Command {
    fn new(id: MethodId, write_arguments: impl FnOnce(&mut BytesMut)) -> Self {
        let mut arguments = BytesMut::new();
        write_arguments(&mut arguments);
        Self { id, is_unusual: false, arguments, tried_exchange: None, is_unanswered: false }
    }

    pub(super) fn open_channel() -> Self {
        Self::new(CHANNEL_OPEN, |out| short_string(out, ""))
    }

    pub(super) fn close_channel() -> Self {
        Self::new(CHANNEL_CLOSE, |out| {
            out.put_u16(REPLY_SUCCESS);
            short_string(out, "closed");
            method_id(out, MethodId(0, 0));
        })
    }

    pub(super) fn channel_closed() -> Self {
        Self::new(CHANNEL_CLOSE_OK, |_| {})
    }

    pub(super) fn select_confirms() -> Self {
        let no_wait = false;
        Self::new(CONFIRM_SELECT, |out| flags(out, [no_wait]))
    }

    pub(super) fn select_transactions() -> Self {
        Self::new(TX_SELECT, |_| {})
    }

    pub(super) fn commit() -> Self {
        Self::new(TX_COMMIT, |_| {})
    }

    /// Setting the prefetch of a channel that consumes nothing needs no permission and does
    /// nothing. The answer shows that the channel has dealt with all that came before.
    pub(super) fn round_trip() -> Self {
        Self::set_prefetch(0)
    }

    pub(super) fn set_prefetch(messages: u16) -> Self {
        let bytes = 0;
        let global = false;
        Self::new(BASIC_QOS, |out| {
            out.put_u32(bytes);
            out.put_u16(messages);
            flags(out, [global]);
        })
    }

    pub(super) fn consume(queue: &str, consumer_tag: &str, terms: &Terms) -> Self {
        let no_local = false;
        let no_ack = false;
        Self::new(BASIC_CONSUME, |out| {
            out.put_u16(RESERVED);
            short_string(out, queue);
            short_string(out, consumer_tag);
            flags(out, [no_local, no_ack, terms.is_exclusive]);
            properties::table(out, &terms.arguments);
        })
    }

    /// AMQP has no way to ask for a queue's type. But only a stream takes this argument, and the
    /// broker's refusal names the type. It needs no permission beyond that to consume.
    pub(super) fn reveal_queue_type(queue: &str) -> Self {
        let arguments = Headers::from_iter([("x-stream-offset", "next")]);
        Self::consume(queue, "", &Terms { arguments, ..Terms::default() })
    }

    pub(super) fn cancel(consumer_tag: &str) -> Self {
        Self::new(BASIC_CANCEL, |out| {
            short_string(out, consumer_tag);
            flags(out, []);
        })
    }

    pub(super) fn queue_status(queue: &str) -> Self {
        Self::of_queue(queue, [true, false, false, false, false], &Headers::new())
    }

    pub(super) fn find_queue(queue: &str) -> Self {
        Self::of_queue(queue, [true, false, false, false, true], &Headers::new())
    }

    /// The flags are passive, durable, exclusive, auto-delete and no-wait.
    fn of_queue(name: &str, bits @ [.., no_wait]: [bool; 5], arguments: &Headers) -> Self {
        let command = Self::new(QUEUE_DECLARE, |out| {
            out.put_u16(RESERVED);
            short_string(out, name);
            flags(out, bits);
            properties::table(out, arguments);
        });
        Self { is_unanswered: no_wait, ..command }
    }

    pub(super) fn find_exchange(exchange: &str) -> Self {
        let passive = true;
        Self::new(EXCHANGE_DECLARE, |out| {
            out.put_u16(RESERVED);
            short_string(out, exchange);
            short_string(out, "direct");
            flags(out, [passive]);
            properties::table(out, &Headers::new());
        })
    }

    /// A publish in a transaction that is rolled back. The broker checks the permission, and neither
    /// stores the message nor counts it as unroutable, which operators alert on.
    pub(super) fn trial_publish(exchange: &str) -> Self {
        Self { tried_exchange: Some(exchange.to_owned()), ..Self::new(TX_ROLLBACK, |_| {}) }
    }

    /// Whether its channel is no use for other calls afterwards.
    pub(super) fn spoils_its_channel(&self) -> bool {
        matches!(self.id, BASIC_CONSUME | TX_ROLLBACK)
    }

    pub(super) fn declare(step: &Declaration) -> Self {
        let passive = false;
        let is_unusual = match step {
            Declaration::Exchange(exchange) => !STANDARD_EXCHANGES.contains(&&*exchange.kind),
            Declaration::Queue(queue) => queue.is_transient(),
            Declaration::Binding(_) => false,
        };
        let command = match step {
            Declaration::Exchange(exchange) => Self::new(EXCHANGE_DECLARE, |out| {
                out.put_u16(RESERVED);
                short_string(out, &exchange.name);
                short_string(out, &exchange.kind);
                flags(out, [passive, exchange.durable, exchange.auto_delete]);
                properties::table(out, &exchange.arguments);
            }),
            Declaration::Queue(queue) => {
                let no_wait = queue.is_classic();
                let bits = [passive, queue.durable, queue.exclusive, queue.auto_delete, no_wait];
                Self::of_queue(&queue.name, bits, &queue.arguments)
            }
            Declaration::Binding(binding) if binding.is_to_exchange => {
                Self::of_binding(EXCHANGE_BIND, binding)
            }
            Declaration::Binding(binding) => Self::of_binding(QUEUE_BIND, binding),
        };
        Self { is_unusual, ..command }
    }

    pub(super) fn remove(removal: &Removal) -> Self {
        let (id, name) = match removal {
            Removal::Binding(binding) if binding.is_to_exchange => {
                return Self::of_binding(EXCHANGE_UNBIND, binding);
            }
            Removal::Binding(binding) => return Self::of_binding(QUEUE_UNBIND, binding),
            Removal::Queue(name) => (QUEUE_DELETE, name),
            Removal::Exchange(name) => (EXCHANGE_DELETE, name),
            Removal::Messages(name) => (QUEUE_PURGE, name),
        };
        Self::new(id, |out| {
            out.put_u16(RESERVED);
            short_string(out, name);
            flags(out, []);
        })
    }

    fn of_binding(id: MethodId, binding: &Binding) -> Self {
        Self::new(id, |out| {
            out.put_u16(RESERVED);
            short_string(out, &binding.destination);
            short_string(out, &binding.exchange);
            short_string(out, &binding.key);
            // It alone has no `no-wait` flag.
            if id != QUEUE_UNBIND {
                flags(out, []);
            }
            properties::table(out, &binding.arguments);
        })
    }

    pub(super) fn frame_length(&self) -> usize {
        FRAME_OVERHEAD + size_of::<MethodId>() + self.arguments.len()
    }

    pub(super) fn write(&self, out: &mut BytesMut, channel: u16) {
        if let Some(exchange) = self.tried_exchange.clone() {
            method(out, channel, TX_SELECT, |_| {});
            let empty =
                Content { exchange, ..Content::to_queue("", Properties::default(), Bytes::new()) };
            publish(out, channel, &empty, false, usize::MAX);
        }
        method(out, channel, self.id, |out| out.put_slice(&self.arguments));
        if self.is_unanswered {
            Self::round_trip().write(out, channel);
        }
    }
}

pub(super) fn settle(out: &mut BytesMut, channel: u16, frame: SettleFrame) {
    let (id, requeue) = match frame.acknowledgement {
        Acknowledgement::Ack => (BASIC_ACK, false),
        Acknowledgement::Requeue => (BASIC_NACK, true),
        Acknowledgement::Reject => (BASIC_NACK, false),
    };
    method(out, channel, id, |out| {
        out.put_u64(frame.tag);
        flags(out, [frame.multiple, requeue]);
    });
}

pub(super) fn publish(
    out: &mut BytesMut,
    channel: u16,
    content: &Content,
    is_mandatory: bool,
    frame_size: usize,
) {
    method(out, channel, BASIC_PUBLISH, |out| {
        out.put_u16(RESERVED);
        short_string(out, &content.exchange);
        short_string(out, &content.routing_key);
        flags(out, [is_mandatory]);
    });
    frame(out, CONTENT_HEADER, channel, |out| {
        let MethodId(class, _) = BASIC_PUBLISH;
        let weight = 0;
        out.put_u16(class);
        out.put_u16(weight);
        out.put_u64(content.body.len() as u64);
        properties::write(out, &content.properties);
    });
    let parts = content.body.chunks(frame_size.saturating_sub(FRAME_OVERHEAD).max(1));
    out.reserve(content.body.len() + parts.len() * FRAME_OVERHEAD);
    for part in parts {
        frame(out, BODY, channel, |out| out.put_slice(part));
    }
}

fn method(out: &mut BytesMut, channel: u16, id: MethodId, arguments: impl FnOnce(&mut BytesMut)) {
    frame(out, METHOD, channel, |out| {
        method_id(out, id);
        arguments(out);
    });
}

fn frame(out: &mut BytesMut, kind: u8, channel: u16, payload: impl FnOnce(&mut BytesMut)) {
    out.put_u8(kind);
    out.put_u16(channel);
    with_length(out, payload);
    out.put_u8(FRAME_END);
}

/// Writes `part` behind its length in four bytes.
fn with_length(out: &mut BytesMut, part: impl FnOnce(&mut BytesMut)) {
    let length_at = out.len();
    out.put_u32(0);
    let start = out.len();
    part(out);
    let length = (out.len() - start) as u32;
    out[length_at..start].copy_from_slice(&length.to_be_bytes());
}

fn method_id(out: &mut BytesMut, MethodId(class, method): MethodId) {
    out.put_u16(class);
    out.put_u16(method);
}

/// One byte of flags, the first in its lowest bit. Those that are left out are false.
fn flags<const N: usize>(out: &mut BytesMut, flags: [bool; N]) {
    out.put_u8(flags.into_iter().rev().fold(0, |byte, flag| byte << 1 | u8::from(flag)));
}

/// Cuts a text that is too long, so that even an unchecked one cannot break the framing.
fn short_string(out: &mut BytesMut, text: &str) {
    let length = u8::try_from(text.len()).unwrap_or(u8::MAX);
    out.put_u8(length);
    out.put_slice(&text.as_bytes()[..length.into()]);
}
