//! The channels that publish.
//!
//! A [`Target`] stays on one channel while it has publishes in progress, which keeps them in order.
//! It has that channel to itself unless there are too few, so that its trouble stays its own.

mod accepted;
mod allowance;
mod channel;
mod unconfirmed;

use tokio::time::Instant;

pub(in crate::transport::amqp) use self::allowance::ChannelAllowance;
use self::{accepted::Accepted, channel::PublishChannel, unconfirmed::Window};
use super::channels::Channels;
use crate::{
    transport::{
        PublishRequest, Target,
        amqp::{
            errors::from_close,
            read::{Close, Confirm, Method},
        },
    },
    wire::{Content, Error, said::Said},
};

/// For how many ticks the connection counts as shared after a change of target.
const SHARED_TICKS: u32 = 10;

#[derive(Default)]
pub(super) struct Publishing {
    channels: Vec<PublishChannel>,
    allowance: ChannelAllowance,
    accepted: Accepted,
    last_target: Option<Target>,
    shared_ticks_left: u32,
}

impl Publishing {
    pub(super) fn new(allowance: ChannelAllowance) -> Self {
        Self { allowance, ..Self::default() }
    }

    pub(super) fn queue(&mut self, request: PublishRequest, channels: &Channels) {
        let target = request.target;
        if self.last_target.replace(target).is_some_and(|last| last != target) {
            self.shared_ticks_left = SHARED_TICKS;
        }
        let index = self.choose_channel(target, channels.most_to_keep().min(self.allowance.get()));
        self.channels[index].queue(request);
    }

    fn choose_channel(&mut self, target: Target, most_channels: usize) -> usize {
        let serving = self.channels.iter().position(|channel| channel.serves(target));
        let idle = || self.channels.iter().position(PublishChannel::is_idle);
        if let Some(index) = serving.or_else(idle) {
            return index;
        }
        if self.channels.len() < most_channels {
            self.channels.push(PublishChannel::default());
            return self.channels.len() - 1;
        }
        (0..self.channels.len()).min_by_key(|&index| self.channels[index].burden()).unwrap_or(0)
    }

    pub(super) fn open_waiting(&mut self, channels: &mut Channels) {
        for channel in self.channels.iter_mut().filter(|channel| channel.lacks_id()) {
            channel.open(channels);
        }
    }

    pub(super) fn lacks_channel(&self) -> bool {
        self.channels.iter().any(PublishChannel::lacks_id)
    }

    pub(super) fn give_up_idle(&mut self) -> Option<u16> {
        let is_spare = |channel: &PublishChannel| channel.is_idle() && channel.id().is_some();
        let index = self.channels.iter().rposition(is_spare)?;
        self.channels.remove(index).id()
    }

    pub(super) fn write(&mut self, now: Instant, channels: &mut Channels) {
        let window = if self.shared_ticks_left > 0 { Window::Safe } else { Window::Growing };
        for channel in &mut self.channels {
            channel.write(now, window, &self.accepted, channels);
        }
    }

    pub(super) fn tick(&mut self, now: Instant, channels: &mut Channels) {
        self.shared_ticks_left = self.shared_ticks_left.saturating_sub(1);
        self.allowance.recover(now);
        self.channels.iter_mut().for_each(|channel| channel.tick(now));
        let unused = self.channels.extract_if(.., |channel| channel.is_long_unused());
        for id in unused.filter_map(|channel| channel.id()) {
            channels.close(id, None);
        }
    }

    pub(super) fn on_confirm(&mut self, id: u16, confirm: Confirm) {
        if let Some(channel) = find(&mut self.channels, id) {
            channel.on_confirm(confirm);
        }
    }

    pub(super) fn on_return(&mut self, id: u16, returned: &Content, channels: &mut Channels) {
        if let Some(channel) = find(&mut self.channels, id) {
            channel.on_return(returned, channels);
        }
    }

    pub(super) fn on_answer(&mut self, id: u16, answer: &Method) {
        if let Some(channel) = find(&mut self.channels, id) {
            channel.on_answer(answer, &mut self.accepted);
        }
    }

    pub(super) fn on_close(&mut self, id: u16, close: &Close) {
        if let Some(channel) = find(&mut self.channels, id) {
            channel.on_close(close, &mut self.accepted);
        }
    }

    pub(super) fn on_connection_close(&self, close: &Close) {
        if let Some(Said::ChannelLimit(limit)) = from_close(close).said() {
            self.allowance.shrink_below(*limit, Instant::now());
        }
    }

    pub(super) fn end(self, cause: &Error) {
        self.channels.into_iter().for_each(|channel| channel.end(cause));
    }
}

fn find(channels: &mut [PublishChannel], id: u16) -> Option<&mut PublishChannel> {
    channels.iter_mut().find(|channel| channel.id() == Some(id))
}
