//! The messages that the stand-in makes up, and its check of those that it is sent.

use bytes::Buf;
use tower_rabbitmq::BoxError;

use super::frames::{long, short, take, take_long, take_short};
use crate::job::{Order, QUEUE};

/// Ids from here on all have the same length, so a body can be reused.
const FIRST_ID: usize = 10_000_000;
const ID_AT: std::ops::Range<usize> = r#"{"id":"#.len()..r#"{"id":10000000"#.len();
const ENVELOPE: [&str; 7] =
    ["id", "correlation", "type", "origin", "version", "attempt", "first-seen"];
const PERSISTENT: u8 = 2;

#[derive(Clone, Default)]
pub struct Content {
    /// The payload of the content header frame.
    pub header: Vec<u8>,
    pub body: Vec<u8>,
}

impl Content {
    /// An order, with the envelope that every contestant publishes.
    pub fn order(body_size: usize) -> Self {
        let order = Order::new(FIRST_ID, body_size);
        let body = serde_json::to_vec(&order).expect("an order is JSON");
        let id = uuid::Uuid::new_v4().to_string();
        let text = |text: &str| [&b"S"[..], &long(text.as_bytes())].concat();
        let one = b"I\0\0\0\x01".to_vec();
        let first_seen = [&b"l"[..], &(order.sent_micros / 1000).to_be_bytes()].concat();
        let values =
            [text(&id), text(&id), text(QUEUE), text("acemq@host"), one.clone(), one, first_seen];
        let entry = |(name, value)| [short(format!("x-acemq-{name}").as_bytes()), value].concat();
        let table: Vec<u8> = ENVELOPE.into_iter().zip(values).flat_map(entry).collect();
        let header = [
            vec![0, 60, 0, 0],
            (body.len() as u64).to_be_bytes().into(),
            0b1011_0100_1110_0000_u16.to_be_bytes().into(),
            short(b"application/json"),
            long(&table),
            vec![PERSISTENT],
            short(id.as_bytes()),
            short(id.as_bytes()),
            (order.sent_micros / 1_000_000).to_be_bytes().into(),
            short(QUEUE.as_bytes()),
        ];
        Self { header: header.concat(), body }
    }

    pub fn set_order_number(&mut self, number: usize) {
        let mut id = FIRST_ID + number;
        for digit in self.body[ID_AT].iter_mut().rev() {
            *digit = b'0' + (id % 10) as u8;
            id /= 10;
        }
    }
}

/// Reads a content header to its last byte, and returns the size of the body.
///
/// # Errors
/// If it is not well formed, not persistent, or lacks a part of the envelope.
pub fn check_header(mut header: &[u8]) -> Result<usize, BoxError> {
    let input = &mut header;
    if input.try_get_u32()? != 60 << 16 {
        return Err("a content header is of the wrong class".into());
    }
    let body_size = input.try_get_u64()? as usize;
    let flags = input.try_get_u16()?;
    let mut envelope_headers = 0;
    let mut delivery_mode = 0;
    for property in (0..14).filter(|property| flags & (0x8000 >> property) != 0) {
        match property {
            2 => envelope_headers = count_envelope_headers(take_long(input)?)?,
            3 => delivery_mode = input.try_get_u8()?,
            4 => _ = input.try_get_u8()?,
            9 => _ = input.try_get_u64()?,
            _ => _ = take_short(input)?,
        }
    }
    if !input.is_empty() {
        return Err("a content header has bytes left over".into());
    }
    if delivery_mode != PERSISTENT || envelope_headers != ENVELOPE.len() {
        return Err("a publish is not persistent, or lacks a part of the envelope".into());
    }
    Ok(body_size)
}

fn count_envelope_headers(mut table: &[u8]) -> Result<usize, BoxError> {
    let mut count = 0;
    while !table.is_empty() {
        let name = take_short(&mut table)?.strip_prefix(b"x-acemq-");
        count += usize::from(ENVELOPE.iter().any(|it| name == Some(it.as_bytes())));
        match table.try_get_u8()? {
            b'S' => take_long(&mut table)?,
            b't' => take(&mut table, 1)?,
            b'I' => take(&mut table, 4)?,
            b'l' => take(&mut table, 8)?,
            other => return Err(format!("a header has the type {:?}", char::from(other)).into()),
        };
    }
    Ok(count)
}

/// Every body in the benchmark is a JSON object.
pub fn check_body(body: &[u8]) -> Result<(), BoxError> {
    match body {
        [b'{', .., b'}'] => Ok(()),
        _ => Err("a body is not a JSON object".into()),
    }
}
