//! Compressed, encrypted and very large bodies.

#[path = "../support/mod.rs"]
mod support;

mod claim_check;
mod composing;
mod compression;
mod delays;
mod encryption;
mod fixtures;
mod keys;
mod other_side;
mod outages;
mod patterns;
mod replies;
mod secrecy;
mod stores;
