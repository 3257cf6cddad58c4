#![allow(dead_code, missing_docs, unreachable_pub, unused_imports, unused_macros)]
include!("below.rs");
#[path = "../../src/drain_guard.rs"]
mod drain_guard;
