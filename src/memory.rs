//! The record of events that a [`MemoryBroker`](crate::MemoryBroker) keeps on request, for tests
//! that ask how a message got where it is.
//!
//! [`MemoryBroker::start_recording`](crate::MemoryBroker::start_recording) turns it on. The
//! [guide](crate::guide::testing) has an example.

pub use crate::transport::memory::record::{
    BrokerEvent, CloseCause, Entry, GiveUpCause, Origin, delivery_number,
};
