//! The types that a [`MemoryBroker`](crate::MemoryBroker)'s faults take, and the record of events
//! that it keeps for tests that ask how a message got where it is.
//!
//! [`MemoryBroker::start_recording`](crate::MemoryBroker::start_recording) turns the record on. The
//! [reference](crate::reference::testing) has an example.

pub use crate::transport::memory::{
    Access, Overflow, Version,
    record::{BrokerEvent, CloseCause, Entry, GiveUpCause, Origin, delivery_number},
};
