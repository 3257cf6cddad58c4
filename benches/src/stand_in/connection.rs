//! One connection of the stand-in, with no I/O. It agrees to every declaration.

use std::{
    collections::BTreeMap,
    ops::Bound::{Excluded, Included, Unbounded},
};

use bytes::Buf;
use tower_rabbitmq::BoxError;

use super::{
    channel::{Channel, Subscription},
    frames::{FRAME_MAX, Frame, HEARTBEAT, METHOD, long, put_frame, short, take, take_short},
    queues::Queues,
};

/// How many bytes of deliveries are written at once.
const BURST: usize = 256 << 10;

#[derive(Default)]
pub struct Connection {
    channels: BTreeMap<u16, Channel>,
    /// The channel that was last given a delivery.
    last_fed: u16,
    pub out: Vec<u8>,
}

impl Connection {
    pub fn greet(&mut self) {
        let start: [&[u8]; _] =
            [&[0, 10, 0, 10, 0, 9], &long(b""), &long(b"PLAIN"), &long(b"en_US")];
        put_frame(&mut self.out, METHOD, 0, &start);
    }

    pub fn receive(&mut self, frame: Frame<'_>, queues: &mut Queues) -> Result<(), BoxError> {
        match frame.kind {
            HEARTBEAT => Ok(()),
            METHOD => self.receive_method(frame.channel, frame.payload, queues),
            kind => {
                let channel = self.channels.entry(frame.channel).or_default();
                if let Some((queue, content)) = channel.continue_publish(kind, frame.payload)? {
                    queues.route(queue, content)?;
                }
                Ok(())
            }
        }
    }

    fn receive_method(
        &mut self,
        id: u16,
        mut payload: &[u8],
        queues: &mut Queues,
    ) -> Result<(), BoxError> {
        let input = &mut payload;
        let class = input.try_get_u16()? as u8;
        let method = input.try_get_u16()? as u8;
        let channel = self.channels.entry(id).or_default();
        let (answer, arguments) = match (class, method) {
            // basic.ack
            (60, 80) => {
                let acked = channel.ack(input.try_get_u64()?, input.try_get_u8()? == 1)?;
                return queues.note_acks(acked);
            }
            // basic.publish
            (60, 40) => {
                let _reserved_and_exchange = (take(input, 2)?, take_short(input)?);
                let routing_key = take_short(input)?;
                queues.tally.mandatory += usize::from(channel.has_confirms && *input == [1]);
                return channel.begin_publish(routing_key);
            }
            // basic.qos
            (60, 10) => {
                take(input, 4)?;
                channel.prefetch = input.try_get_u16()?.into();
                (11, Vec::new())
            }
            // basic.consume
            (60, 20) => {
                take(input, 2)?;
                let queue = take_short(input)?.to_vec();
                let asked = Some(take_short(input)?).filter(|tag| !tag.is_empty());
                let consumer_tag = short(asked.unwrap_or(b"tag"));
                queues.subscribe(&queue);
                channel.subscription =
                    Some(Subscription { queue, consumer_tag: consumer_tag.clone() });
                (21, consumer_tag)
            }
            // connection.start-ok, answered by a tune with no heartbeats
            (10, 11) => {
                (30, [&2047_u16.to_be_bytes()[..], &FRAME_MAX.to_be_bytes(), &[0, 0]].concat())
            }
            // connection.tune-ok
            (10, 31) => return Ok(()),
            // connection.open
            (10, 40) => (41, short(b"")),
            // channel.open
            (20, 10) => (11, long(b"")),
            // channel.close
            (20, 40) => {
                self.channels.remove(&id);
                (41, Vec::new())
            }
            // queue.declare
            (50, 10) => {
                take(input, 2)?;
                let name = take_short(input)?;
                let no_wait = take(input, 1)?[0] & 0b1_0000 != 0;
                if no_wait {
                    return Ok(());
                }
                (11, [short(name), vec![0; 8]].concat())
            }
            // confirm.select
            (85, 10) => {
                channel.has_confirms = true;
                (11, Vec::new())
            }
            // connection.close, exchange.declare, queue.bind, tx.select, tx.rollback
            (10, 50) | (40, 10) | (50, 20) | (90, 10 | 30) => (method + 1, Vec::new()),
            _ => return Err(format!("the client sent the method {class}.{method}").into()),
        };
        put_frame(&mut self.out, METHOD, id, &[&[0, class, 0, answer], &arguments]);
        Ok(())
    }

    /// Confirms every publish so far, and delivers what the prefetches allow, a channel at a time.
    pub fn produce(&mut self, queues: &mut Queues) {
        for (&id, channel) in &mut self.channels {
            queues.note_confirms(channel.confirm_all(id, &mut self.out));
        }
        let later = (Excluded(self.last_fed), Unbounded);
        for turn in [later, (Unbounded, Included(self.last_fed))] {
            for (&id, channel) in self.channels.range_mut(turn) {
                while self.out.len() < BURST
                    && channel.has_room()
                    && let Some(content) =
                        channel.subscription.as_ref().and_then(|it| queues.next(&it.queue))
                {
                    channel.deliver(id, content, &mut self.out);
                    self.last_fed = id;
                }
            }
        }
    }
}
