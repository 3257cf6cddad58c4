//! The examples as processes, under signals and faults.

#[path = "../support/mod.rs"]
mod support;

mod drill;
mod examples;
mod monitoring;
mod restarts;
mod tenants;
mod webhooks;
