//! A subscription to a stream, which keeps its place in a store.
//!
//! It lasts for one `term` of the reader's lease. In that term the `feed` fetches each message once,
//! through any number of channels: an ack only asks a stream for more, so nothing that has begun depends
//! on its channel. The engine's acks go to the `window` instead, whose start is the checkpoint.

mod cursor;
mod feed;
mod lag;
mod memory;
mod offset;
mod options;
mod probe;
mod reader;
mod store;
mod subscriber;
mod subscription;
mod term;
mod transaction;
mod window;

pub use self::{
    memory::MemoryCheckpoints,
    offset::Offset,
    options::Start,
    reader::Reader,
    store::{Checkpoint, CheckpointStore, Claim, Commit, Lease, Saved},
    transaction::{TransactionLayer, Transactional},
};
pub use super::settle::{OnFailure, Stopped};
