//! The parts that [`Simulation`](super::Simulation) is made of, for scenarios of your own.
//!
//! A [`Scenario`] plays a script in a [`World`]: it starts and ends [processes](Process), and
//! inflicts any of the [memory broker](crate::MemoryBroker)'s faults. A [`Search`] audits each
//! [`Run`], and shrinks the first that fails. A stack that makes [`Promises`] is held to all of the
//! [guarantees](crate::reference::guarantees). This crate's own simulation is written in this way.
//!
//! ```
//! use std::time::Duration;
//! use tower_rabbitmq::{prelude::*, simulation::custom::Run};
//!
//! let run = Run::of(7, async |world| {
//!     let mut process = world.connect("worker", Duration::from_secs(20)).await;
//!     let broker = process.broker().clone();
//!     broker.declare(Topology::new().queue("orders")).await.unwrap();
//!     broker.publisher().send(Outgoing::to_queue("orders", "tea")).await.unwrap();
//!
//!     process.start(Consumer::new(&broker, "orders").run(handler(|| async {})));
//!     world.memory().cut_connections();
//!     world.settle(Duration::from_secs(60)).await;
//!     process.stop().await;
//! });
//! assert!(run.violations().is_empty(), "{}", run.timeline);
//! ```

pub use super::{
    audit::{Promises, Timeout, Violation},
    event::{Ending, Event, Worker},
    panics::Panic,
    process::Process,
    run::{Run, Scenario},
    search::Search,
    timeline::Timeline,
    world::{Work, World},
};
