//! What only a layer can see, for the consumer to count and log.

use std::time::Duration;

use crate::{Message, settle::Plan};

/// Something that a layer [tells its consumer](crate::Source::observe). It decides nothing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are what their names say")]
pub enum Observation<'a> {
    /// A run has ended, and the layer will [wait in place](Plan::wait_in_place) of its plan.
    WaitsInPlace { message: &'a Message, plan: &'a Plan, run_took: Duration },
    /// The next run in place begins.
    RunsAgain { message: &'a Message },
    /// A message had been handled already, and is not run.
    Duplicate,
    /// A breaker is open, until a [`BreakerClosed`](Self::BreakerClosed). After a failed probe it
    /// is open `again`.
    BreakerOpened { again: bool },
    /// A breaker that this consumer saw open no longer is.
    BreakerClosed,
    /// The run of a [routing slip](crate::slip) has ended, at its last step or before.
    RunEnded { message: &'a Message, pipeline: Option<&'a str>, step: &'a str, is_early: bool },
}

/// Hears the [`Observation`]s of one [driver's](super::Driver::set_observer) stack.
pub trait Observer: Send + Sync {
    /// It is called in the layer's own task, and must not block.
    fn observe(&self, observation: Observation<'_>);
}

/// An [extension](crate::Outcome::extensions) of an outcome that took several runs in place: how
/// long the last one took. It is recorded instead of the stack's time, which includes the others.
#[derive(Clone, Copy, Debug)]
pub struct LastRunTook(pub Duration);
