//! Compressed, encrypted and very large bodies.

#[path = "../support/mod.rs"]
mod support;

mod claim_check;
mod composing;
mod compression;
mod encryption;
mod fixtures;
mod keys;
mod other_side;
mod outages;
mod patterns;
mod secrecy;
mod stores;
