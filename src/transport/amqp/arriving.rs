//! One delivery, put together from its method, header and body frames.

use bytes::{Buf, Bytes};
use tower_rabbitmq_layers::Properties;

use super::decode;
use crate::{transport::Delivery, wire::Content};

/// RabbitMQ's own ceiling on `max_message_size`.
const LARGEST_BODY: usize = 512 << 20;

pub(super) struct Arriving {
    delivery: Delivery,
    raw_routing_key: Option<Bytes>,
    body: Vec<u8>,
    body_size: Option<usize>,
}

impl Arriving {
    /// From the arguments of `basic.deliver`. Like the others, it gives `None` for a malformed frame.
    pub(super) fn new(mut arguments: &[u8]) -> Option<Self> {
        let _consumer_tag = short(&mut arguments)?;
        let (tag, redelivered) =
            (arguments.try_get_u64().ok()?, arguments.try_get_u8().ok()? & 1 == 1);
        let (exchange, key) = (short(&mut arguments)?, short(&mut arguments)?);
        let content = Content {
            exchange: String::from_utf8_lossy(exchange).into_owned(),
            routing_key: String::from_utf8_lossy(key).into_owned(),
            properties: Properties::default(),
            body: Bytes::new(),
        };
        let raw_routing_key =
            (content.routing_key.as_bytes() != key).then(|| Bytes::copy_from_slice(key));
        let delivery = Delivery { tag, redelivered, content, defect: None };
        Some(Self { delivery, raw_routing_key, body: Vec::new(), body_size: None })
    }

    pub(super) fn read_header(&mut self, mut payload: Bytes) -> Option<()> {
        let (_class_and_weight, size) = (payload.try_get_u32().ok()?, payload.try_get_u64().ok()?);
        let size = usize::try_from(size).ok().filter(|&size| size <= LARGEST_BODY)?;
        let decoded = decode::properties(payload, self.raw_routing_key.take());
        (self.delivery.content.properties, self.delivery.defect) =
            (decoded.properties, decoded.defect);
        (self.body, self.body_size) = (Vec::with_capacity(size), Some(size));
        Some(())
    }

    pub(super) fn read_body(&mut self, payload: &[u8]) -> Option<()> {
        self.body.extend_from_slice(payload);
        (self.body.len() <= self.body_size?).then_some(())
    }

    pub(super) fn is_complete(&self) -> bool {
        self.body_size == Some(self.body.len())
    }

    pub(super) fn into_delivery(mut self) -> Delivery {
        self.delivery.content.body = self.body.into();
        self.delivery
    }
}

fn short<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = input.try_get_u8().ok()?;
    input.split_off(..length.into())
}
