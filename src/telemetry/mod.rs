//! Metrics, spans and the log of failed messages, under AceMQ's names where it has one.
//! `docs/metrics.md` lists them.
//!
//! A metric's handle is looked up once, so a recorder must be installed before the broker connects.
//! Several consumers or brokers may share a gauge, so each adds its part and takes that back.

mod connection;
mod consume;
mod delay;
mod disposition;
mod log;
mod names;
mod parts;
mod process;
mod publish;
mod request;
mod saga;
mod stream;

pub(crate) use self::{
    connection::ConnectionMetrics,
    consume::{ConsumeMetrics, PauseReason, consumer_down},
    delay::{DelayMetrics, DelayOutcome},
    disposition::Disposition,
    log::{log_copy, log_copy_in_place},
    parts::Raised,
    process::{process_span, record_foreign_envelope},
    publish::{PublishMetrics, PublishRecord},
    request::{DroppedReplies, DroppedReply, RequestEnd, RequestMetrics},
    saga::count_late,
    stream::StreamMetrics,
};
