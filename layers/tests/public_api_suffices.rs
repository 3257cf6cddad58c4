//! The layers, compiled a second time outside the crate. This builds only while they use nothing
//! that a user's own layer could not.
#![allow(dead_code, unreachable_pub, unused_imports, unused_macros)]

pub use tower_rabbitmq_layers::{
    Degradation, Destination, Encode, FromMessage, HeaderValue, Headers, Message, Outcome,
    Outgoing, Properties, Source, Stack, State, Verdict, catch_panic, driver, format, handler,
    settle, unreadable,
};

#[path = "../src/accessors.rs"]
mod accessors;
#[path = "../src/batch/mod.rs"]
mod batch;
#[path = "../src/body/mod.rs"]
mod body;
#[path = "../src/breaker/mod.rs"]
mod breaker;
#[path = "../src/dead_letter.rs"]
mod dead_letter;
#[path = "../src/decide.rs"]
mod decide;
#[path = "../src/dedup/mod.rs"]
mod dedup;
#[path = "../src/dispatch.rs"]
mod dispatch;
#[path = "../src/drain_guard.rs"]
mod drain_guard;
#[path = "../src/envelope.rs"]
mod envelope;
#[path = "../src/from_fn.rs"]
mod from_fn;
#[path = "../src/keyed/mod.rs"]
mod keyed;
#[path = "../src/park.rs"]
mod park;
#[path = "../src/reply/mod.rs"]
mod reply;
#[path = "../src/retry/mod.rs"]
mod retry;
#[path = "../src/router/mod.rs"]
mod router;
#[path = "../src/set_aside.rs"]
mod set_aside;
#[path = "../src/slip/mod.rs"]
mod slip;
#[path = "../src/turns.rs"]
mod turns;
