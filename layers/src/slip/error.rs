use std::{error::Error, fmt};

/// A [`Pipeline`](super::Pipeline) has a name or a step that its slip cannot carry.
#[derive(Clone, Debug)]
pub struct InvalidPipeline(pub(super) String);

impl fmt::Display for InvalidPipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the pipeline is invalid: {}", self.0)
    }
}

impl Error for InvalidPipeline {}

/// A message has no slip that this step can follow, so its handler did not run.
#[derive(Clone, Debug)]
pub struct UnreadableSlip(pub(super) String);

impl fmt::Display for UnreadableSlip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the routing slip cannot be followed: {}", self.0)
    }
}

impl Error for UnreadableSlip {}

/// A step that is not the last acked its message, and gave nothing to send on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NoOutput;

impl fmt::Display for NoOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            "the step gave no output for the next one: \
             return a value, `slip::unchanged(..)` or `slip::end_early()`",
        )
    }
}

impl Error for NoOutput {}
