//! The consumer's decisions, as plain code: no I/O, and the time passed in.

pub(super) mod holdings;
pub(super) mod intake;
pub(super) mod ledger;
pub(super) mod line;
pub(super) mod remedy;
pub(super) mod replacements;
pub(super) mod returns;
pub(super) mod suspects;
mod window;
