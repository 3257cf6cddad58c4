//! Tests your worker under deploys, crashes, lost connections, lost acks and refused publishes.
//!
//! Delivery is at least once, so a handler must survive a repeat, and a stop at any await. A
//! [`Simulation`] plays yours on `memory://` under paused time, for many seeds. It audits each run
//! from the broker's own record, and then applies your check. It shrinks a failure to the fewest
//! messages and faults that still show it, and prints that as a timeline.
//!
//! ```
//! use std::collections::BTreeSet;
//! use tower_rabbitmq::{Json, State, prelude::*, simulation::{Remote, Simulation}};
//!
//! /// The orders that have been paid.
//! type Bank = BTreeSet<u32>;
//!
//! async fn pay(State(bank): State<Remote<Bank>>, Json(order): Json<u32>) {
//!     bank.call(format!("charge order {order}, unless it is paid"), |paid| paid.insert(order)).await;
//! }
//!
//! Simulation::new(Topology::new().queue("orders"), Bank::new)
//!     .messages(|| (1..=3).map(|order| Outgoing::to_queue("orders", Json(order))))
//!     .process(|broker, bank| Consumer::new(&broker, "orders").run(handler(pay).with_state(bank)))
//!     .check(|paid, queues| assert_eq!(paid.len(), queues.sent().len()))
//!     .run();
//! ```
//!
//! The [reference](crate::reference::simulation) says what is audited.
//!
//! # What it cannot see
//!
//! - A real server, unless you say when it is [busy](Simulation::real_io). Stand in for it with a [`Remote`].
//! - A blocked thread or a race between threads. A run has one thread, on which work takes no time.
//! - A crash that skips destructors, or that stops a task from `tokio::spawn` at once. Such a task runs
//!   on until its next [`Remote::call`], and can publish nothing.
//! - Your broker's policies, permissions and cluster.

pub mod custom;

mod audit;
mod builder;
mod case;
mod cluster;
mod event;
mod failure;
mod fault;
mod listing;
mod names;
mod pace;
mod panics;
mod play;
mod process;
mod queues;
mod remote;
mod run;
mod search;
mod seeds;
mod setup;
mod shrink;
mod story;
mod text;
mod timeline;
mod witness;
mod world;

pub use self::{
    audit::Breach, builder::Simulation, failure::Failure, fault::Fault, queues::Queues,
    remote::Remote,
};
