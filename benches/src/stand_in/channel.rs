//! One channel of the stand-in: what it has delivered, and the publish that is arriving.

use std::collections::BTreeSet;

use tower_rabbitmq::BoxError;

use super::{
    content::{Content, check_body, check_header},
    frames::{BODY, CONTENT_HEADER, METHOD, put_frame},
};

#[derive(Default)]
pub struct Channel {
    pub prefetch: usize,
    pub subscription: Option<Subscription>,
    pub has_confirms: bool,
    last_delivered: u64,
    /// Every tag up to this one is acked, and so are those in `acked_singly`.
    acked_through: u64,
    acked_singly: BTreeSet<u64>,
    publishes: u64,
    confirmed: u64,
    arriving: Arriving,
    routing_key: Vec<u8>,
    content: Content,
}

pub struct Subscription {
    pub queue: Vec<u8>,
    /// With its length in front.
    pub consumer_tag: Vec<u8>,
}

#[derive(Default, PartialEq)]
enum Arriving {
    #[default]
    Method,
    Header,
    Body {
        size: usize,
    },
}

impl Channel {
    fn unacked(&self) -> usize {
        (self.last_delivered - self.acked_through) as usize - self.acked_singly.len()
    }

    pub fn has_room(&self) -> bool {
        self.unacked() < self.prefetch
    }

    pub fn deliver(&mut self, id: u16, content: &Content, out: &mut Vec<u8>) {
        let Some(Subscription { queue, consumer_tag }) = &self.subscription else { return };
        self.last_delivered += 1;
        let tag = self.last_delivered.to_be_bytes();
        let not_redelivered_and_no_exchange = [0, 0];
        let key_length = [queue.len() as u8];
        let deliver: [&[u8]; _] = [
            &[0, 60, 0, 60],
            consumer_tag,
            &tag,
            &not_redelivered_and_no_exchange,
            &key_length,
            queue,
        ];
        put_frame(out, METHOD, id, &deliver);
        put_frame(out, CONTENT_HEADER, id, &[&content.header]);
        put_frame(out, BODY, id, &[&content.body]);
    }

    /// Returns how many deliveries that acked.
    ///
    /// # Errors
    /// If `tag` is not open, which RabbitMQ refuses too.
    pub fn ack(&mut self, tag: u64, multiple: bool) -> Result<usize, BoxError> {
        let before = self.unacked();
        let is_open = self.acked_through < tag && tag <= self.last_delivered;
        if !is_open || !self.acked_singly.insert(tag) {
            return Err(format!("the tag {tag} was acked twice, or never delivered").into());
        }
        if multiple {
            self.acked_singly = self.acked_singly.split_off(&(tag + 1));
            self.acked_through = tag;
        }
        while self.acked_singly.remove(&(self.acked_through + 1)) {
            self.acked_through += 1;
        }
        Ok(before - self.unacked())
    }

    pub fn begin_publish(&mut self, routing_key: &[u8]) -> Result<(), BoxError> {
        if self.arriving != Arriving::Method {
            return Err("a publish began inside another".into());
        }
        routing_key.clone_into(&mut self.routing_key);
        self.content.body.clear();
        self.arriving = Arriving::Header;
        Ok(())
    }

    /// Returns the routing key and the content of a publish that this frame completes.
    pub fn continue_publish(
        &mut self,
        kind: u8,
        payload: &[u8],
    ) -> Result<Option<(&[u8], &Content)>, BoxError> {
        if !self.has_confirms {
            self.arriving = Arriving::Method;
            return Ok(None);
        }
        match (kind, &self.arriving) {
            (CONTENT_HEADER, Arriving::Header) => {
                self.arriving = Arriving::Body { size: check_header(payload)? };
                payload.clone_into(&mut self.content.header);
                Ok(None)
            }
            (BODY, &Arriving::Body { size }) if self.content.body.len() + payload.len() <= size => {
                self.content.body.extend_from_slice(payload);
                if self.content.body.len() < size {
                    return Ok(None);
                }
                check_body(&self.content.body)?;
                self.arriving = Arriving::Method;
                self.publishes += 1;
                Ok(Some((&self.routing_key, &self.content)))
            }
            _ => Err("the frames of a publish are out of order, or too long".into()),
        }
    }

    /// Returns how many publishes that confirmed.
    pub fn confirm_all(&mut self, id: u16, out: &mut Vec<u8>) -> usize {
        let unconfirmed = self.publishes - self.confirmed;
        if unconfirmed > 0 {
            self.confirmed = self.publishes;
            put_frame(out, METHOD, id, &[&[0, 60, 0, 80], &self.confirmed.to_be_bytes(), &[1]]);
        }
        unconfirmed as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_acked_once_and_only_after_its_delivery() {
        let mut channel = Channel { last_delivered: 5, ..Channel::default() };
        assert_eq!(channel.ack(2, false).unwrap(), 1);
        assert!(channel.ack(2, false).is_err());
        assert!(channel.ack(2, true).is_err());
        assert_eq!(channel.ack(4, true).unwrap(), 3);
        assert!(channel.ack(3, false).is_err());
        assert!(channel.ack(6, true).is_err());
    }

    fn publish(header: &[u8], body: &[u8]) -> Result<bool, BoxError> {
        let mut channel = Channel { has_confirms: true, ..Channel::default() };
        channel.begin_publish(b"q")?;
        channel.continue_publish(CONTENT_HEADER, header)?;
        Ok(channel.continue_publish(BODY, body)?.is_some())
    }

    #[test]
    fn only_a_whole_publish_with_its_envelope_counts() {
        let Content { header, body } = Content::order(256);
        assert!(publish(&header, &body).unwrap());
        assert!(!publish(&header, &body[1..]).unwrap());
        assert!(publish(&header, &[&body[..], b"}"].concat()).is_err());
        assert!(publish(&header[..header.len() - 1], &body).is_err());

        let mut renamed = header.clone();
        let at = header.windows(8).position(|it| it == b"x-acemq-").unwrap();
        renamed[at] = b'y';
        assert!(publish(&renamed, &body).is_err());
    }
}
