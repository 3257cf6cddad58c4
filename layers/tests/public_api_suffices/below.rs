// What a layer may use: the public API below the layers, and helpers that are written on that.

pub use tower_rabbitmq_layers::{
    Contract, Degradation, Destination, Duplicate, Encode, FromMessage, HeaderValue, Headers, Message,
    Observation, Outcome, Outgoing, Properties, Source, Stack, State, Verdict, catch_panic, driver, format,
    handler, hooks, placement, quotes_no_body, release_readiness, settle, unreadable,
};

#[path = "../../src/accessors.rs"]
mod accessors;
#[path = "../../src/decide.rs"]
mod decide;
#[path = "../../src/dispatch.rs"]
mod dispatch;
#[path = "../../src/turns.rs"]
mod turns;
#[path = "../../src/caller.rs"]
mod caller;
