//! Which channel ids are taken, and the frames that wait to be written.
//!
//! An id is free again once both sides have agreed on its close, whichever side began it. All
//! frames go through one buffer, so the broker sees that close before the id's next use.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{BufMut, BytesMut};
use tokio::sync::oneshot;

use super::Tuning;
use crate::transport::amqp::write::Command;

#[derive(Default)]
pub(super) struct Channels {
    tuning: Option<Tuning>,
    open: BTreeSet<u16>,
    /// Those that we have asked to close. Each sender is told when the broker agrees.
    closing: BTreeMap<u16, Option<oneshot::Sender<()>>>,
    last_opened: u16,
    frames: BytesMut,
}

impl Channels {
    pub(super) fn tune(&mut self, tuning: Tuning) {
        self.tuning = Some(tuning);
    }

    pub(super) fn tuning(&self) -> Option<Tuning> {
        self.tuning
    }

    pub(super) fn channel_max(&self) -> u16 {
        self.tuning.map_or(0, |tuning| tuning.channel_max)
    }

    /// How many channels consumers or publishes may keep. One is left for calls, such as the probe.
    pub(super) fn most_to_keep(&self) -> usize {
        usize::from(self.channel_max()).saturating_sub(1).max(1)
    }

    /// The broker takes a channel's frames in order, so more can follow without waiting for it.
    pub(super) fn open(&mut self) -> Option<u16> {
        let channel_max = self.channel_max();
        if self.open.len() + self.closing.len() >= channel_max.into() {
            return None;
        }
        let later = (self.last_opened..channel_max).map(|id| id + 1);
        let id = later
            .chain(1..=self.last_opened)
            .find(|id| !self.open.contains(id) && !self.closing.contains_key(id))?;
        self.last_opened = id;
        self.open.insert(id);
        self.send(id, &Command::open_channel());
        Some(id)
    }

    /// Where the frames of channel `id` go, unless it is closing or closed.
    pub(super) fn frames(&mut self, id: u16) -> Option<&mut BytesMut> {
        self.open.contains(&id).then_some(&mut self.frames)
    }

    pub(super) fn send(&mut self, id: u16, command: &Command) {
        if let Some(frames) = self.frames(id) {
            command.write(frames, id);
        }
    }

    pub(super) fn close(&mut self, id: u16, closed: Option<oneshot::Sender<()>>) {
        if self.open.remove(&id) {
            Command::close_channel().write(&mut self.frames, id);
            self.closing.insert(id, closed);
        }
    }

    /// If the broker's close has crossed ours, the id stays taken until ours is answered too.
    pub(super) fn on_close(&mut self, id: u16) {
        // The broker had a reason of its own, so it may not have taken the last frames.
        self.closing.entry(id).and_modify(|closed| *closed = None);
        if self.open.remove(&id) || self.closing.contains_key(&id) {
            Command::channel_closed().write(&mut self.frames, id);
        }
    }

    pub(super) fn on_closed(&mut self, id: u16) {
        if let Some(Some(closed)) = self.closing.remove(&id) {
            let _ = closed.send(());
        }
    }

    pub(super) fn is_any_closing(&self) -> bool {
        !self.closing.is_empty()
    }

    pub(super) fn pass_on(&mut self, frames: &[u8]) {
        self.frames.put_slice(frames);
    }

    pub(super) fn swap_frames(&mut self, buffer: &mut BytesMut) {
        std::mem::swap(&mut self.frames, buffer);
    }

    pub(super) fn end(&mut self) {
        self.open.clear();
        self.closing.clear();
    }
}
