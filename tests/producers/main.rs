//! Messages from producers that know nothing of the envelope, and ours as their consumers see them.

#[path = "../support/mod.rs"]
mod support;

mod defaults;
mod envelope;
mod publishing;
mod recipes;
mod routing;
