//! What AMQP can carry. One publish past these limits would close the channel or the connection
//! under its neighbours, so it is refused before it is sent.

use std::time::Duration;

use crate::{HeaderValue, Headers, Properties, PublishError, PublishErrorKind};

/// No message waits longer for its next run. RabbitMQ refuses a time to live of over ten years.
pub const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);
/// From here on, a wait is made outside the consumer, so that a drain or a crash cannot cut it short.
pub const LONG_WAIT: Duration = Duration::from_secs(30);
/// How long RabbitMQ lets a consumer hold a delivery, unless it is set up otherwise.
pub const DEFAULT_CONSUMER_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// RabbitMQ's default limit on the size of a body.
pub const DEFAULT_MAX_BODY_SIZE: usize = 16 << 20;
const LONGEST_NAME: usize = 255;
/// How deep tables and arrays may nest in a header.
///
/// lapin writes 64 levels. At two levels of JSON each, 60 keep an export readable by serde_json.
pub const DEEPEST_NESTING: usize = 60;
const LONGEST_EXPIRATION: u64 = 10 * 365 * 24 * 3600 * 1000;
/// The bytes of a frame that are not its payload: the type, channel and size, and the end mark.
pub const FRAME_OVERHEAD: usize = 8;
/// A content header's class, weight, body size and flags.
const CONTENT_HEADER_OVERHEAD: usize = 14;

/// Checks a whole publish, but for the size of its body.
///
/// # Errors
/// If AMQP cannot carry it, or its properties do not fit a frame.
pub fn check(
    exchange: &str,
    routing_key: &str,
    properties: &Properties,
    frame_size: usize,
) -> Result<(), PublishError> {
    let size = check_name(exchange)
        .and(check_name(routing_key))
        .and_then(|()| properties_size(properties))
        .map_err(|why| PublishError::new(PublishErrorKind::Invalid, why))?;
    if size > frame_size {
        let why =
            format!("the properties and headers take {size} bytes, and a frame holds {frame_size}");
        return Err(PublishError::new(PublishErrorKind::TooLarge, why));
    }
    Ok(())
}

/// Checks the name of a queue, an exchange or a header, or a routing key.
///
/// # Errors
/// Why AMQP cannot carry it.
pub fn check_name(name: &str) -> Result<(), String> {
    if name.len() > LONGEST_NAME {
        Err(format!(
            "\"{:.40}…\" has {} bytes, and AMQP allows {LONGEST_NAME}",
            name.escape_debug().to_string(),
            name.len()
        ))
    } else if has_nul(name.as_bytes()) {
        Err(format!("{name:?} holds a NUL character"))
    } else {
        Ok(())
    }
}

/// The size of the frame that carries these properties.
///
/// # Errors
/// Why AMQP cannot carry them.
pub fn properties_size(it: &Properties) -> Result<usize, String> {
    let is_valid =
        |text: &str| text.parse::<u64>().is_ok_and(|millis| millis <= LONGEST_EXPIRATION);
    if let Some(expiration) = it.expiration.as_ref().filter(|text| !is_valid(text)) {
        return Err(format!("the expiration {expiration:?} is not milliseconds, up to ten years"));
    }
    if ["CC", "BCC"]
        .iter()
        .filter_map(|name| it.headers.get(name))
        .any(|keys| !matches!(keys, HeaderValue::Array(_)))
    {
        return Err("the CC and BCC headers must be arrays of routing keys".to_owned());
    }
    let texts = [
        &it.content_type,
        &it.content_encoding,
        &it.correlation_id,
        &it.reply_to,
        &it.expiration,
        &it.message_id,
        &it.kind,
        &it.user_id,
        &it.app_id,
        &it.cluster_id,
    ];
    let texts: usize =
        texts.into_iter().flatten().map(|text| name_size(text)).sum::<Result<_, _>>()?;
    let numbers = it.delivery_mode.map_or(0, |_| 1)
        + it.priority.map_or(0, |_| 1)
        + it.timestamp.map_or(0, |_| 8);
    Ok(FRAME_OVERHEAD + CONTENT_HEADER_OVERHEAD + texts + numbers + table_size(&it.headers)?)
}

/// The size of a table on the wire.
///
/// # Errors
/// Why AMQP cannot carry it.
pub fn table_size(table: &Headers) -> Result<usize, String> {
    nested_table_size(table, 0)
}

/// The size of one header on the wire.
///
/// # Errors
/// Why AMQP cannot carry it.
pub fn entry_size(name: &str, value: &HeaderValue) -> Result<usize, String> {
    Ok(name_size(name)? + value_size(value, 0)?)
}

/// With no early exit it compiles to vector code, which beats `contains` on short text.
fn has_nul(text: &[u8]) -> bool {
    text.iter().fold(false, |found, &byte| found | (byte == 0))
}

fn name_size(name: &str) -> Result<usize, String> {
    check_name(name).map(|()| 1 + name.len())
}

fn nested_table_size(table: &Headers, depth: usize) -> Result<usize, String> {
    table
        .iter()
        .try_fold(4, |size, (name, value)| Ok(size + name_size(name)? + value_size(value, depth)?))
}

fn value_size(value: &HeaderValue, depth: usize) -> Result<usize, String> {
    use HeaderValue::*;
    Ok(1 + match value {
        Void => 0,
        Bool(_) | I8(_) | U8(_) => 1,
        I16(_) | U16(_) => 2,
        I32(_) | U32(_) => 4,
        I64(_) | Timestamp(_) => 8,
        F32(number) if number.is_finite() => 4,
        F64(number) if number.is_finite() => 8,
        Decimal { .. } => 5,
        String(bytes) | Bytes(bytes) => 4 + bytes.len(),
        Array(_) | Table(_) if depth >= DEEPEST_NESTING => {
            return Err(format!("a header nests more than {DEEPEST_NESTING} deep"));
        }
        Array(items) => {
            4 + items.iter().map(|item| value_size(item, depth + 1)).sum::<Result<usize, _>>()?
        }
        Table(table) => nested_table_size(table, depth + 1)?,
        other => return Err(format!("RabbitMQ takes no header value of {other:?}")),
    })
}
