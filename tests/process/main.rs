//! The examples as processes, under signals and faults.

#[path = "../support/mod.rs"]
mod support;

mod drill;
mod examples;
mod monitoring;
mod partitions;
mod restarts;
mod tenants;
mod webhooks;
