//! The larger layers, compiled a second time outside the crate. This builds only while they use
//! nothing that a user's own layer could not.
#![allow(dead_code, unreachable_pub, unused_imports)]

pub use tower_rabbitmq_layers::{
    Degradation, Destination, FromMessage, Message, Outcome, Source, Stack, Verdict, catch_panic,
    format, handler,
};

#[path = "../src/accessors.rs"]
mod accessors;
#[path = "../src/batch/mod.rs"]
mod batch;
#[path = "../src/breaker/mod.rs"]
mod breaker;
#[path = "../src/dedup/mod.rs"]
mod dedup;
#[path = "../src/dispatch.rs"]
mod dispatch;
#[path = "../src/keyed/mod.rs"]
mod keyed;
#[path = "../src/router/mod.rs"]
mod router;
