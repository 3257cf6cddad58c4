//! Metrics and spans, under AceMQ's names. `docs/operations.md` lists them.
//!
//! A metric's handle is looked up once, so a recorder must be installed before consumers start.

mod consume;
mod publish;

pub(crate) use self::{
    consume::{ConsumeMetrics, Disposition, process_span},
    publish::{PublishMetrics, PublishRecord},
};
