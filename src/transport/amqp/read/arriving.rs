//! One message, put together from its method, header and body frames.

use bytes::{Buf, Bytes};
use tower_rabbitmq_layers::Properties;

use super::{LARGEST_BODY, Unreadable, properties, short_string};
use crate::wire::Content;

/// The most memory that is set aside for a body on the word of its header alone.
const LARGEST_RESERVATION: usize = 16 << 20;

#[derive(Debug, PartialEq)]
pub(crate) struct Arrived {
    pub(crate) reason: Reason,
    /// Boxed, since it is large and is moved many times on its way to a consumer.
    pub(crate) content: Box<Content>,
    /// What could not be read. The raw bytes of that part are in a header.
    pub(crate) defect: Option<String>,
}

/// Why the broker sent a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reason {
    Delivered { tag: u64, redelivered: bool },
    Returned,
}

pub(super) struct Arriving {
    message: Arrived,
    raw_routing_key: Option<Bytes>,
    body: Vec<u8>,
    body_size: Option<usize>,
}

impl Arriving {
    /// From the arguments of `basic.deliver`.
    pub(super) fn delivery(mut arguments: &[u8]) -> Result<Self, Unreadable> {
        let _consumer_tag = short_string(&mut arguments)?;
        let tag = arguments.try_get_u64()?;
        let redelivered = arguments.try_get_u8()? & 1 == 1;
        Self::new(Reason::Delivered { tag, redelivered }, arguments)
    }

    /// From the arguments of `basic.return`.
    pub(super) fn returned(mut arguments: &[u8]) -> Result<Self, Unreadable> {
        let _reply_code = arguments.try_get_u16()?;
        let _reply_text = short_string(&mut arguments)?;
        Self::new(Reason::Returned, arguments)
    }

    fn new(reason: Reason, mut route: &[u8]) -> Result<Self, Unreadable> {
        let exchange = short_string(&mut route)?;
        let key = short_string(&mut route)?;
        let content = Box::new(Content {
            exchange: String::from_utf8_lossy(exchange).into_owned(),
            routing_key: String::from_utf8_lossy(key).into_owned(),
            properties: Properties::default(),
            body: Bytes::new(),
        });
        let raw_routing_key =
            (content.routing_key.as_bytes() != key).then(|| Bytes::copy_from_slice(key));
        let message = Arrived { reason, content, defect: None };
        Ok(Self { message, raw_routing_key, body: Vec::new(), body_size: None })
    }

    pub(super) fn read_header(&mut self, mut payload: &[u8]) -> Result<(), Unreadable> {
        let _class_and_weight = payload.try_get_u32()?;
        let size = usize::try_from(payload.try_get_u64()?).unwrap_or(usize::MAX);
        if size > LARGEST_BODY || self.body_size.is_some() {
            return Err(Unreadable::NotAmqp);
        }
        // Header values are slices of this copy, so a held message does not pin the read buffer.
        let decoded =
            properties::read(Bytes::copy_from_slice(payload), self.raw_routing_key.take());
        self.message.content.properties = decoded.properties;
        self.message.defect = decoded.defect;
        self.body = Vec::with_capacity(size.min(LARGEST_RESERVATION));
        self.body_size = Some(size);
        Ok(())
    }

    pub(super) fn read_body(&mut self, payload: &[u8]) -> Result<(), Unreadable> {
        let length = self.body.len() + payload.len();
        let size = self.body_size.filter(|&size| length <= size).ok_or(Unreadable::NotAmqp)?;
        if length > self.body.capacity() {
            self.body.reserve_exact(size - self.body.len());
        }
        self.body.extend_from_slice(payload);
        Ok(())
    }

    pub(super) fn is_complete(&self) -> bool {
        self.body_size == Some(self.body.len())
    }

    pub(super) fn finish(mut self) -> Arrived {
        self.message.content.body = self.body.into();
        self.message
    }
}
