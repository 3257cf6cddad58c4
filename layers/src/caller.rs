//! Who asked, as a request's headers and properties tell it, and the replies that go there.

use std::{error::Error, fmt};

use bytes::Bytes;

use crate::{
    HeaderValue, Message, Outgoing,
    format::{NO_REASON, limits::check_name, names},
};

/// What a caller writes to use direct reply-to. RabbitMQ puts the real address in its place, but
/// only in the property.
const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// In bytes. It leaves room for the other headers in the smallest frame that AMQP allows.
const LONGEST_ERROR: usize = 2048;

/// The queue that `request` wants its reply in: the `acemq-reply-to` header, else the `reply_to`
/// property. The caller chose it, so it may name any queue.
///
/// # Errors
/// If no queue could have that name.
pub fn address_of(request: &Message) -> Result<Option<&str>, BadAddress> {
    let properties = request.properties();
    let header = match properties.headers.get(names::REPLY_TO) {
        None | Some(HeaderValue::Void) => None,
        Some(value) => Some(value.as_str().ok_or_else(|| BadAddress("it is not text".into()))?),
    };
    let is_given = |address: &&str| !address.is_empty() && *address != DIRECT_REPLY_TO;
    let address = header.filter(is_given).or(properties.reply_to.as_deref().filter(is_given));
    address.map(check_name).transpose().map_err(BadAddress)?;
    Ok(address)
}

/// A request's reply address cannot be the name of a queue. [`Outcome::find_error`](crate::Outcome::find_error) finds it.
#[derive(Clone, Debug)]
pub struct BadAddress(String);

impl fmt::Display for BadAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the reply address cannot be used: {}", self.0)
    }
}

impl Error for BadAddress {}

pub(crate) struct Caller {
    address: String,
    /// Spring AMQP writes `exchange/key`, and only in the property.
    may_name_an_exchange: bool,
    /// AceMQ pairs a reply with its request by this.
    correlation_header: String,
    /// Everyone else does by this.
    correlation_property: Option<String>,
}

impl Caller {
    pub(crate) fn of(request: &Message) -> Result<Option<Self>, BadAddress> {
        let Some(address) = address_of(request)? else { return Ok(None) };
        // Not the envelope's: a layer may have adopted one that the caller does not go by.
        let properties = request.properties();
        let header = properties.headers.text(names::CORRELATION);
        let property = properties.correlation_id.as_deref();
        let correlation = [header, property].into_iter().flatten().find(|id| !id.is_empty());
        let correlation = correlation.unwrap_or_else(|| request.envelope().id());
        let fits_a_property = check_name(correlation).is_ok();
        Ok(Some(Self {
            address: address.to_owned(),
            // A direct reply-to address is in base64, which has slashes.
            may_name_an_exchange: address.contains('/')
                && !address.starts_with(DIRECT_REPLY_TO)
                && !properties.headers.contains_key(names::REPLY_TO),
            correlation_header: correlation.to_owned(),
            correlation_property: property
                .or(fits_a_property.then_some(correlation))
                .map(str::to_owned),
        }))
    }

    pub(crate) fn reply_with(&self, mut value: Outgoing) -> Outgoing {
        value.set_address("", &self.address);
        let properties = value.properties_mut();
        // A value that copies its request's properties would ask for a reply in turn.
        properties.reply_to = None;
        properties.headers.remove(names::REPLY_TO);
        properties.headers.insert(names::IS_REPLY, true);
        properties.headers.insert(names::CORRELATION, self.correlation_header.as_str());
        properties.correlation_id.clone_from(&self.correlation_property);
        // The caller may have gone, and the request has been handled all the same. But where the
        // address may be an exchange's, the consumer must learn that no queue has it.
        value.mandatory(self.may_name_an_exchange)
    }

    pub(crate) fn reply_to_failure(&self, reason: String, request: &Message) -> Outgoing {
        let error = match reason.as_str() {
            // A caller would read an empty error as a success.
            "" => NO_REASON.to_owned(),
            whole if whole.len() <= LONGEST_ERROR => reason,
            long => {
                format!("{}…", &long[..long.floor_char_boundary(LONGEST_ERROR - '…'.len_utf8())])
            }
        };
        let reply = Outgoing::unaddressed(Bytes::new()).causation_id(request.envelope().id());
        self.reply_with(reply.header(names::REPLY_ERROR, error))
    }
}
