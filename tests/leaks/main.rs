//! Under default settings no secret leaves the process, and no message steers the worker.
//! `docs/secrets.md` lists the ways out, and the headers, that are tried here.

#[path = "../support/recording.rs"]
mod recording;
#[path = "../support/mod.rs"]
mod support;

mod exits;
mod steering;
