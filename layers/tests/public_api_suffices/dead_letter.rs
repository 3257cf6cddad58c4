#![allow(dead_code, missing_docs, unreachable_pub, unused_imports, unused_macros)]
include!("below.rs");
#[path = "../../src/dead_letter.rs"]
mod dead_letter;
