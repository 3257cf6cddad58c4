//! Our properties as lapin's. They have passed `limits`, so nothing here is ever cut short.

use std::collections::BTreeMap;

use lapin::{
    BasicProperties,
    types::{AMQPValue, DecimalValue, FieldTable, ShortString},
};
use tower_rabbitmq_layers::{HeaderValue, Headers, Properties};

/// `ShortString::from` would panic on a long name.
pub(super) fn name(name: &str) -> ShortString {
    ShortString::truncated(name)
}

pub(super) fn properties(ours: &Properties) -> BasicProperties {
    let mut theirs = BasicProperties::default().with_headers(table(&ours.headers));
    macro_rules! copy {
        ($convert:expr; $($field:ident => $setter:ident),*) => {$(
            if let Some(value) = &ours.$field {
                theirs = theirs.$setter($convert(value));
            }
        )*};
    }
    copy!(name;
        content_type => with_content_type, content_encoding => with_content_encoding,
        correlation_id => with_correlation_id, reply_to => with_reply_to, expiration => with_expiration,
        message_id => with_message_id, kind => with_type, user_id => with_user_id, app_id => with_app_id,
        cluster_id => with_cluster_id
    );
    copy!(Clone::clone; delivery_mode => with_delivery_mode, priority => with_priority, timestamp => with_timestamp);
    theirs
}

pub(super) fn table(ours: &Headers) -> FieldTable {
    ours.iter().map(|(key, it)| (name(key), value(it))).collect::<BTreeMap<_, _>>().into()
}

fn value(ours: &HeaderValue) -> AMQPValue {
    match ours {
        &HeaderValue::Bool(it) => AMQPValue::Boolean(it),
        &HeaderValue::I8(it) => AMQPValue::ShortShortInt(it),
        &HeaderValue::U8(it) => AMQPValue::ShortShortUInt(it),
        &HeaderValue::I16(it) => AMQPValue::ShortInt(it),
        &HeaderValue::U16(it) => AMQPValue::ShortUInt(it),
        &HeaderValue::I32(it) => AMQPValue::LongInt(it),
        &HeaderValue::U32(it) => AMQPValue::LongUInt(it),
        &HeaderValue::I64(it) => AMQPValue::LongLongInt(it),
        &HeaderValue::F32(it) => AMQPValue::Float(it),
        &HeaderValue::F64(it) => AMQPValue::Double(it),
        &HeaderValue::Decimal { scale, value } => {
            AMQPValue::DecimalValue(DecimalValue { scale, value })
        }
        &HeaderValue::Timestamp(it) => AMQPValue::Timestamp(it),
        HeaderValue::String(it) => AMQPValue::LongString(it.to_vec().into()),
        HeaderValue::Bytes(it) => AMQPValue::ByteArray(it.to_vec().into()),
        HeaderValue::Array(it) => {
            AMQPValue::FieldArray(it.iter().map(value).collect::<Vec<_>>().into())
        }
        HeaderValue::Table(it) => AMQPValue::FieldTable(table(it)),
        _ => AMQPValue::Void,
    }
}
