use std::sync::Arc;

use super::{InvalidPipeline, route::PipelineSlip};
use crate::{
    Encode, Outgoing,
    format::{limits::check_name, new_id},
};

/// Named steps that run one after another.
///
/// On the broker it is a direct exchange of the same name and, for each step, the queue
/// `{pipeline}.{step}`. A run carries its own list of steps, so it keeps to the list that it
/// started with when a deploy changes the pipeline.
#[derive(Clone, Debug)]
pub struct Pipeline {
    name: Arc<str>,
    /// Never empty.
    steps: Arc<[String]>,
}

impl Pipeline {
    /// The pipeline `name`, with its steps in order.
    ///
    /// # Errors
    /// If it has no name or no steps, a queue's name would be too long, or a step's name is empty,
    /// holds a comma, or begins or ends with a space.
    pub fn new(
        name: impl Into<String>,
        steps: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, InvalidPipeline> {
        let this =
            Self { name: name.into().into(), steps: steps.into_iter().map(Into::into).collect() };
        this.check().map_err(InvalidPipeline)?;
        Ok(this)
    }

    fn check(&self) -> Result<(), String> {
        if self.name.is_empty() {
            return Err("it has no name".to_owned());
        }
        if self.steps.is_empty() {
            return Err(format!("{:?} has no steps", self.name));
        }
        for step in self.steps() {
            // Readers split the slip at commas, trim each name and drop the empty ones.
            if step.is_empty() || step.contains(',') || step.trim() != step {
                return Err(format!(
                    "the step {step:?} needs a name with no comma in it and no spaces around it"
                ));
            }
            check_name(&self.queue(step))?;
        }
        Ok(())
    }

    /// Its name, which is also that of its exchange.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The names of its steps, in order.
    pub fn steps(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().map(String::as_str)
    }

    /// The name of the queue that `step` consumes.
    pub fn queue(&self, step: &str) -> String {
        format!("{}.{step}", self.name)
    }

    /// The message that starts a run at the first step.
    pub fn start(&self, body: impl Encode) -> Outgoing {
        let mut first = Outgoing::to_exchange(self.name(), &self.steps[0], body);
        PipelineSlip::new(self, 0, new_id()).write(&mut first.properties_mut().headers);
        first
    }

    /// The step that `queue` belongs to, with its place in the list.
    pub(super) fn step_of(&self, queue: &str) -> Option<(usize, &str)> {
        let name = queue.strip_prefix(self.name())?.strip_prefix('.')?;
        self.steps().enumerate().find(|&(_, step)| step == name)
    }
}
