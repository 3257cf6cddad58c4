//! Declares and probes. The broker refuses one by closing its channel, and can be slow to answer
//! one, so each has a channel to itself while it runs.

use std::collections::{BTreeMap, VecDeque};

use tokio::sync::oneshot;

use super::{ChannelAllowance, channels::Channels};
use crate::{
    transport::amqp::{
        errors::from_close,
        read::{Close, Method},
        write::Command,
    },
    wire::{Error, Result},
};

struct Call {
    command: Command,
    reply: oneshot::Sender<Result<Method>>,
}

#[derive(Default)]
pub(super) struct Calls {
    waiting: VecDeque<Call>,
    running: BTreeMap<u16, Call>,
    idle: Vec<u16>,
    spoilt: Vec<u16>,
    allowance: ChannelAllowance,
}

impl Calls {
    pub(super) fn new(allowance: ChannelAllowance) -> Self {
        Self { allowance, ..Self::default() }
    }

    pub(super) fn queue(&mut self, command: Command) -> oneshot::Receiver<Result<Method>> {
        let (reply, answer) = oneshot::channel();
        self.waiting.push_back(Call { command, reply });
        answer
    }

    pub(super) fn start_waiting(&mut self, channels: &mut Channels) {
        self.spoilt.drain(..).for_each(|id| channels.close(id, None));
        while self.lacks_channel()
            && let Some(id) = self.idle.pop().or_else(|| channels.open())
            && let Some(call) = self.waiting.pop_front()
        {
            channels.send(id, &call.command);
            self.running.insert(id, call);
        }
        // They count towards a login's limit, which the consumers and publishes that come next could pass.
        if self.running.is_empty() {
            self.close_spare(channels);
        }
    }

    /// One is kept for the next call.
    fn close_spare(&mut self, channels: &mut Channels) {
        self.idle.drain(self.idle.len().min(1)..).for_each(|id| channels.close(id, None));
    }

    pub(super) fn lacks_channel(&self) -> bool {
        !self.waiting.is_empty() && self.running.len() < self.allowance.get()
    }

    pub(super) fn give_up_idle(&mut self) -> Option<u16> {
        self.idle.pop()
    }

    pub(super) fn tick(&mut self, channels: &mut Channels) {
        self.waiting.retain(|call| !call.reply.is_closed());
        self.close_spare(channels);
    }

    pub(super) fn on_answer(&mut self, id: u16, answer: Method) {
        if let Some(call) = self.running.remove(&id) {
            let _ = call.reply.send(Ok(answer));
            let free =
                if call.command.spoils_its_channel() { &mut self.spoilt } else { &mut self.idle };
            free.push(id);
        }
    }

    pub(super) fn on_close(&mut self, id: u16, close: &Close) {
        self.idle.retain(|idle| *idle != id);
        if let Some(call) = self.running.remove(&id) {
            let _ = call.reply.send(Err(from_close(close)));
        }
    }

    /// The broker names only the method. Of several calls of it, the unusual ones take the blame.
    pub(super) fn on_connection_close(&mut self, close: &Close) {
        let is_named = |call: &Call| call.command.id == close.refused;
        let any_is_unusual = self.running.values().any(|it| is_named(it) && it.command.is_unusual);
        let is_to_blame = |call: &Call| is_named(call) && call.command.is_unusual == any_is_unusual;
        for (_, call) in self.running.extract_if(.., |_, call| is_to_blame(call)) {
            let _ = call.reply.send(Err(from_close(close)));
        }
    }

    pub(super) fn end(self, cause: &Error) {
        for call in self.running.into_values().chain(self.waiting) {
            let _ = call.reply.send(Err(cause.clone()));
        }
    }
}
