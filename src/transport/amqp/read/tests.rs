use bytes::BufMut;
use lapin::protocol::basic::{gen_properties, parse_properties};
use proptest::prelude::*;
use tower_rabbitmq_layers::{HeaderValue, Headers, Properties, format::limits::properties_size};

use super::*;
use crate::{
    transport::amqp::{
        protocol::{BASIC_ACK, BASIC_NACK, CHANNEL_CLOSE, FRAME_OVERHEAD, HEARTBEAT_FRAME},
        write,
    },
    wire::{Content, republishable},
};

const NAME: &str = "[^\0]{0,20}";

fn any_value() -> impl Strategy<Value = HeaderValue> {
    use HeaderValue::*;
    let leaf = prop_oneof![
        Just(Void),
        any::<bool>().prop_map(Bool),
        any::<i8>().prop_map(I8),
        any::<u8>().prop_map(U8),
        any::<i16>().prop_map(I16),
        any::<u16>().prop_map(U16),
        any::<i32>().prop_map(I32),
        any::<u32>().prop_map(U32),
        any::<i64>().prop_map(I64),
        prop::num::f32::NORMAL.prop_map(F32),
        prop::num::f64::NORMAL.prop_map(F64),
        any::<(u8, u32)>().prop_map(|(scale, value)| Decimal { scale, value }),
        any::<u64>().prop_map(Timestamp),
        any::<Vec<u8>>().prop_map(|it| String(it.into())),
        any::<Vec<u8>>().prop_map(|it| Bytes(it.into())),
        ".*".prop_map(HeaderValue::from),
    ];
    leaf.prop_recursive(4, 24, 4, |inner| {
        let entries = prop::collection::vec((NAME, inner.clone()), 0..4);
        prop_oneof![
            prop::collection::vec(inner, 0..4).prop_map(Array),
            entries.prop_map(|it| Table(Headers::from_iter(it)))
        ]
    })
}

fn any_properties() -> impl Strategy<Value = Properties> {
    let texts = prop::array::uniform9(prop::option::of(NAME));
    (
        texts,
        any::<(Option<u8>, Option<u8>, Option<u64>, Option<u32>)>(),
        prop::collection::vec(("h[^\0]{0,9}", any_value()), 0..6),
    )
        .prop_map(|(texts, numbers, headers)| {
            let mut it = Properties::default();
            [
                it.content_type,
                it.content_encoding,
                it.correlation_id,
                it.reply_to,
                it.message_id,
                it.kind,
                it.user_id,
                it.app_id,
                it.cluster_id,
            ] = texts;
            (it.delivery_mode, it.priority, it.timestamp) = (numbers.0, numbers.1, numbers.2);
            it.expiration = numbers.3.map(|millis| millis.to_string());
            it.headers = Headers::from_iter(headers);
            it
        })
}

fn on_the_wire(properties: &Properties) -> Vec<u8> {
    let mut wire = BytesMut::new();
    write::properties::write(&mut wire, properties);
    wire.to_vec()
}

fn frame(kind: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
    let size = (payload.len() as u32).to_be_bytes();
    [&[kind][..], &channel.to_be_bytes(), &size, payload, &[FRAME_END]].concat()
}

fn method(channel: u16, MethodId(class, method): MethodId, arguments: &[u8]) -> Vec<u8> {
    frame(METHOD, channel, &[&class.to_be_bytes(), &method.to_be_bytes(), arguments].concat())
}

fn short(text: &str) -> Vec<u8> {
    [&[text.len() as u8], text.as_bytes()].concat()
}

/// Something that a broker can send on a channel.
#[derive(Clone, Debug)]
enum Sent {
    Message { reason: Reason, content: Box<Content>, bytes_a_frame: usize },
    Confirm(Confirm),
}

impl Sent {
    fn frames(&self, channel: u16) -> Vec<Vec<u8>> {
        let (reason, content, bytes_a_frame) = match self {
            Self::Message { reason, content, bytes_a_frame } => (reason, content, *bytes_a_frame),
            &Self::Confirm(Confirm { tag, multiple, is_ack }) => {
                let arguments = [&tag.to_be_bytes()[..], &[multiple.into()]].concat();
                let id = if is_ack { BASIC_ACK } else { BASIC_NACK };
                return vec![method(channel, id, &arguments)];
            }
        };
        let (id, first_arguments) = match *reason {
            Reason::Delivered { tag, redelivered } => {
                let tag = tag.to_be_bytes().to_vec();
                (BASIC_DELIVER, [short("consumer"), tag, vec![redelivered.into()]].concat())
            }
            Reason::Returned => (BASIC_RETURN, [vec![1, 56], short("NO_ROUTE")].concat()),
        };
        let arguments = [first_arguments, short(&content.exchange), short(&content.routing_key)];
        let size = (content.body.len() as u64).to_be_bytes();
        let header = [&[0, 60, 0, 0][..], &size, &on_the_wire(&content.properties)].concat();
        [method(channel, id, &arguments.concat()), frame(CONTENT_HEADER, channel, &header)]
            .into_iter()
            .chain(content.body.chunks(bytes_a_frame).map(|part| frame(BODY, channel, part)))
            .collect()
    }

    fn expected(&self, channel: u16) -> Incoming {
        match self.clone() {
            Self::Message { reason, content, .. } => {
                Incoming::Message(channel, Arrived { reason, content, defect: None })
            }
            Self::Confirm(confirm) => Incoming::Method(channel, Method::Confirm(confirm)),
        }
    }
}

fn any_sent() -> impl Strategy<Value = Sent> {
    let reason = prop_oneof![
        Just(Reason::Returned),
        any::<(u64, bool)>().prop_map(|(tag, redelivered)| Reason::Delivered { tag, redelivered }),
    ];
    let body = prop_oneof![Just(Vec::new()), any::<Vec<u8>>()];
    let message = (reason, NAME, NAME, any_properties(), body, 1..60usize).prop_map(
        |(reason, exchange, routing_key, properties, body, bytes_a_frame)| {
            let content = Content { exchange, routing_key, properties, body: body.into() };
            Sent::Message { reason, content: Box::new(content), bytes_a_frame }
        },
    );
    let confirm = any::<(u64, bool, bool)>()
        .prop_map(|(tag, multiple, is_ack)| Sent::Confirm(Confirm { tag, multiple, is_ack }));
    prop_oneof![3 => message, 1 => confirm]
}

/// The bytes of three channels and of heartbeats, interleaved frame by frame, and what they mean.
fn any_stream() -> impl Strategy<Value = (Vec<u8>, Vec<(u16, Option<Sent>)>)> {
    let channels = prop::array::uniform3(prop::collection::vec(any_sent(), 0..3));
    (channels, prop::collection::vec(0..=3u16, 0..40)).prop_map(|(channels, turns)| {
        let mut left = [1, 2, 3].map(|channel: u16| {
            let sent = &channels[usize::from(channel) - 1];
            let frames = sent.iter().flat_map(move |sent| {
                let frames = sent.frames(channel);
                let last = frames.len() - 1;
                frames.into_iter().enumerate().map(move |(n, it)| (it, (n == last).then_some(sent)))
            });
            frames.collect::<std::collections::VecDeque<_>>()
        });
        let count = left.iter().map(|frames| frames.len()).sum();
        let mut wire = Vec::new();
        let mut meaning = Vec::new();
        for channel in turns.into_iter().chain([1, 2, 3].repeat(count)) {
            if channel == 0 {
                wire.extend(HEARTBEAT_FRAME);
                meaning.push((0, None));
            } else if let Some((frame, completes)) = left[usize::from(channel) - 1].pop_front() {
                wire.extend(frame);
                meaning.extend(completes.map(|sent| (channel, Some(sent.clone()))));
            }
        }
        (wire, meaning)
    })
}

/// All that `wire` reads as, when it arrives in reads of these sizes, and why reading stopped.
fn read_in_parts(mut wire: &[u8], sizes: &[usize]) -> (Vec<Incoming>, Option<Unreadable>) {
    let mut reader = Reader::new();
    let mut input = BytesMut::new();
    let mut read = Vec::new();
    for &size in sizes.iter().cycle() {
        let Some(part) = wire.split_off(..size.min(wire.len())).filter(|it| !it.is_empty()) else {
            break;
        };
        input.put_slice(part);
        loop {
            match reader.next(&mut input) {
                Ok(Some(incoming)) => read.push(incoming),
                Ok(None) => break,
                Err(why) => return (read, Some(why)),
            }
        }
    }
    (read, None)
}

fn read_whole(wire: &[u8]) -> (Vec<Incoming>, Option<Unreadable>) {
    read_in_parts(wire, &[usize::MAX])
}

fn any_read_sizes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(1..50usize, 1..8)
}

proptest! {
    #[test]
    fn properties_read_back_and_have_the_size_we_reckon(sent in any_properties()) {
        let wire = on_the_wire(&sent);
        prop_assert_eq!(properties_size(&sent), Ok(wire.len() + 20));
        let read = properties::read(wire.into(), None);
        prop_assert_eq!((&read.properties, read.defect), (&sent, None));
        let json = serde_json::to_string(&sent).unwrap();
        prop_assert_eq!(serde_json::from_str::<Properties>(&json).unwrap(), sent);
    }

    #[test]
    fn lapin_reads_our_properties_and_writes_the_same_bytes(sent in any_properties()) {
        let wire = on_the_wire(&sent);
        let (rest, theirs) = parse_properties(&wire[..]).unwrap();
        prop_assert!(rest.is_empty());
        prop_assert_eq!(theirs.reply_to().as_ref().map(|it| it.as_str()), sent.reply_to.as_deref());
        prop_assert_eq!(gen_properties(&theirs)(Vec::new().into()).unwrap().into_inner().0, wire);
    }

    #[test]
    fn damaged_headers_read_as_something_that_can_be_sent_again(
        sent in any_properties(),
        damage in any::<[(prop::sample::Index, u8); 3]>(),
    ) {
        let mut wire = on_the_wire(&sent);
        for (place, byte) in damage {
            *place.get_mut(&mut wire) = byte;
        }
        let read = properties::read(wire.into(), None).properties;
        prop_assert!(properties_size(&republishable(&read)).is_ok());
    }

    #[test]
    fn interleaved_channels_read_back_however_the_reads_are_split(
        (wire, meaning) in any_stream(),
        sizes in any_read_sizes(),
    ) {
        let heartbeat = || Incoming::Connection(Bytes::from_static(&HEARTBEAT_FRAME), None);
        let expected = meaning
            .iter()
            .map(|(channel, sent)| sent.as_ref().map_or_else(heartbeat, |it| it.expected(*channel)));
        prop_assert_eq!(read_in_parts(&wire, &sizes), (expected.collect(), None));
    }

    #[test]
    fn a_damaged_stream_reads_the_same_however_it_is_split(
        (mut wire, _) in any_stream(),
        garbage in any::<Vec<u8>>(),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
        sizes in any_read_sizes(),
    ) {
        wire.extend(garbage);
        wire.push(0);
        for (place, byte) in damage {
            *place.get_mut(&mut wire) = byte;
        }
        prop_assert_eq!(read_in_parts(&wire, &sizes), read_whole(&wire));
    }
}

fn delivery_frames(body: &'static str) -> Vec<Vec<u8>> {
    let content = Box::new(Content::to_queue("q", Properties::default(), body.into()));
    let reason = Reason::Delivered { tag: 1, redelivered: false };
    Sent::Message { reason, content, bytes_a_frame: 2 }.frames(1)
}

#[test]
fn a_frame_past_the_bound_is_refused_from_its_head_alone() {
    let head = |length: usize| {
        let size = ((length - FRAME_OVERHEAD) as u32).to_be_bytes();
        BytesMut::from(&[&[CONTENT_HEADER, 0, 1][..], &size].concat()[..])
    };
    let mut reader = Reader::new();
    reader.set_frame_size(8192);
    let limit = 8192 + FRAME_ALLOWANCE;
    assert_eq!(reader.next(&mut head(limit)), Ok(None));
    let too_large = Unreadable::FrameTooLarge { length: limit + 1, limit };
    assert_eq!(reader.next(&mut head(limit + 1)), Err(too_large));
}

#[test]
fn frames_out_of_their_order_are_refused() {
    let frames = delivery_frames("four");
    let ack = Sent::Confirm(Confirm { tag: 1, multiple: false, is_ack: true }).frames(1).remove(0);
    let too_long = frame(BODY, 1, b"three");
    let [deliver, header, body] = [0, 1, 2].map(|index| &frames[index][..]);
    let orders: [&[&[u8]]; 7] = [
        &[header],
        &[deliver, body],
        &[deliver, deliver],
        &[deliver, header, header],
        &[deliver, header, body, &ack],
        &[deliver, header, &too_long],
        &[b"HTTP/1.1 400 Bad Request"],
    ];
    for order in orders {
        assert_eq!(read_whole(&order.concat()), (vec![], Some(Unreadable::NotAmqp)), "{order:?}");
    }
}

#[test]
fn a_close_cuts_a_message_short_even_if_its_text_is_cut_within_a_character() {
    let close = method(1, CHANNEL_CLOSE, &[1, 148, 2, b'x', 0xC3, 0, 60, 0, 40]);
    let wire = [&delivery_frames("four")[..3], &[close], &delivery_frames("")].concat().concat();
    let (read, None) = read_whole(&wire) else { panic!("unreadable") };
    let close = Close { code: 404, text: "x\u{FFFD}".into(), refused: MethodId(60, 40) };
    assert_eq!(read[0], Incoming::Method(1, Method::ChannelClose(close)));
    assert!(matches!(&read[1..], [Incoming::Message(1, it)] if it.content.body.is_empty()));
}
