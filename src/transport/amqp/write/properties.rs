//! Writes a message's properties, and field tables.

use bytes::{BufMut, BytesMut};
use tower_rabbitmq_layers::{HeaderValue, Headers, Properties};

use super::{short_string, with_length};

/// The properties go in a fixed order, behind a bit for each that says whether it is there.
struct Fields<'a> {
    out: &'a mut BytesMut,
    present: u16,
    next_bit: u16,
}

impl Fields<'_> {
    fn next<T>(&mut self, field: Option<T>, write: impl FnOnce(&mut BytesMut, T)) {
        if let Some(field) = field {
            self.present |= self.next_bit;
            write(self.out, field);
        }
        self.next_bit >>= 1;
    }
}

pub(crate) fn write(out: &mut BytesMut, properties: &Properties) {
    let bits = out.len()..out.len() + size_of::<u16>();
    out.put_u16(0);
    let mut fields = Fields { out, present: 0, next_bit: 0x8000 };
    fields.next(properties.content_type.as_deref(), short_string);
    fields.next(properties.content_encoding.as_deref(), short_string);
    fields.next(Some(&properties.headers), table);
    fields.next(properties.delivery_mode, BytesMut::put_u8);
    fields.next(properties.priority, BytesMut::put_u8);
    fields.next(properties.correlation_id.as_deref(), short_string);
    fields.next(properties.reply_to.as_deref(), short_string);
    fields.next(properties.expiration.as_deref(), short_string);
    fields.next(properties.message_id.as_deref(), short_string);
    fields.next(properties.timestamp, BytesMut::put_u64);
    fields.next(properties.kind.as_deref(), short_string);
    fields.next(properties.user_id.as_deref(), short_string);
    fields.next(properties.app_id.as_deref(), short_string);
    fields.next(properties.cluster_id.as_deref(), short_string);
    let present = fields.present;
    out[bits].copy_from_slice(&present.to_be_bytes());
}

pub(super) fn table(out: &mut BytesMut, table: &Headers) {
    with_length(out, |out| {
        for (name, entry) in table.iter() {
            short_string(out, name);
            value(out, entry);
        }
    });
}

fn value(out: &mut BytesMut, header: &HeaderValue) {
    let mut typed = |kind: u8, bytes: &[u8]| {
        out.put_u8(kind);
        out.put_slice(bytes);
    };
    match header {
        HeaderValue::Bool(it) => typed(b't', &[u8::from(*it)]),
        HeaderValue::I8(it) => typed(b'b', &it.to_be_bytes()),
        HeaderValue::U8(it) => typed(b'B', &it.to_be_bytes()),
        HeaderValue::I16(it) => typed(b's', &it.to_be_bytes()),
        HeaderValue::U16(it) => typed(b'u', &it.to_be_bytes()),
        HeaderValue::I32(it) => typed(b'I', &it.to_be_bytes()),
        HeaderValue::U32(it) => typed(b'i', &it.to_be_bytes()),
        HeaderValue::I64(it) => typed(b'l', &it.to_be_bytes()),
        HeaderValue::F32(it) => typed(b'f', &it.to_be_bytes()),
        HeaderValue::F64(it) => typed(b'd', &it.to_be_bytes()),
        HeaderValue::Timestamp(it) => typed(b'T', &it.to_be_bytes()),
        HeaderValue::Decimal { scale, value } => {
            typed(b'D', &[*scale]);
            out.put_u32(*value);
        }
        HeaderValue::String(bytes) => {
            out.put_u8(b'S');
            with_length(out, |out| out.put_slice(bytes));
        }
        HeaderValue::Bytes(bytes) => {
            out.put_u8(b'x');
            with_length(out, |out| out.put_slice(bytes));
        }
        HeaderValue::Array(items) => {
            out.put_u8(b'A');
            with_length(out, |out| items.iter().for_each(|item| value(out, item)));
        }
        HeaderValue::Table(entries) => {
            out.put_u8(b'F');
            table(out, entries);
        }
        _ => out.put_u8(b'V'),
    }
}
