//! Behaviour through the public API. Most scenarios are written once and run on both transports.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod connecting;
mod forwards;
mod health;
mod memory_broker;
mod publishing;
mod recovery;
mod retries;
mod settings;
mod shutdown;
mod topology;
mod tower_layers;
mod wire;
