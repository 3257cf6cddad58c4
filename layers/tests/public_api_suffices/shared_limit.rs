#![allow(dead_code, missing_docs, unreachable_pub, unused_imports, unused_macros)]
include!("below.rs");
#[path = "../../src/shared_limit.rs"]
mod shared_limit;
