//! Behaviour through the public API. Most scenarios are written once and run on both transports.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod batches;
mod breaker;
mod by_key;
mod combinations;
mod connecting;
mod control;
mod credentials;
mod dedup;
mod drain_faults;
mod encodings;
mod exceptions;
mod formats;
mod forwards;
mod handlers;
mod health;
mod isolation;
mod keeping;
mod losses;
mod memory_broker;
mod outcomes;
mod permissions;
mod publishing;
mod queue_rules;
mod queue_shapes;
mod recovery;
mod refusals;
mod replay;
mod retries;
mod router;
mod routing;
mod rungs;
mod settings;
mod shutdown;
mod side_names;
mod stalls;
mod supervising;
mod tls_files;
mod topology;
mod tower_layers;
mod waits;
mod wire;
mod worker;
