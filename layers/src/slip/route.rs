//! The form of a slip that holds only the names of a pipeline's steps.

use uuid::Uuid;

use super::{Pipeline, hop::Hop};
use crate::{
    Headers, Message,
    format::{limits::check_name, names},
};

pub(super) struct PipelineSlip {
    steps: Vec<String>,
    /// The step that the message is addressed to. Past the end, the run is finished.
    position: usize,
    run_id: String,
}

impl PipelineSlip {
    pub(super) fn new(pipeline: &Pipeline, position: usize, run_id: Uuid) -> Self {
        let steps = pipeline.steps().map(str::to_owned).collect();
        Self { steps, position, run_id: run_id.to_string() }
    }

    /// The run of a message that was sent straight to a step's queue.
    pub(super) fn starting_with(message: &Message, pipeline: &Pipeline) -> Result<Self, String> {
        let queue = message.source().queue();
        let (position, _) = pipeline.step_of(queue).ok_or_else(|| {
            format!("there is none, and {queue:?} is not a step of {:?}", pipeline.name())
        })?;
        Ok(Self::new(pipeline, position, derived_run_id(message)))
    }

    pub(super) fn read(list: &str, message: &Message, pipeline: &Pipeline) -> Result<Self, String> {
        let steps = list.split(',').map(str::trim).filter(|step| !step.is_empty());
        let steps: Vec<_> = steps.map(str::to_owned).collect();
        if steps.is_empty() {
            return Err(format!("{} names no step", names::ROUTE));
        }
        steps.iter().try_for_each(|step| check_name(step))?;

        let headers = &message.properties().headers;
        let position = headers.integer(names::ROUTE_POSITION);
        let position = position.and_then(|it| usize::try_from(it).ok()).unwrap_or(0);
        let run_id = match headers.text(names::ROUTE_ID) {
            None | Some("") => derived_run_id(message).to_string(),
            Some(run_id) => run_id.to_owned(),
        };
        let route = Self { steps, position, run_id };
        route.check_is_here(message, pipeline)?;
        Ok(route)
    }

    /// Going on from the wrong place would skip steps, or repeat them. A queue may also be bound
    /// under a step's earlier name, and then the routing key is the one that matches.
    fn check_is_here(&self, message: &Message, pipeline: &Pipeline) -> Result<(), String> {
        match (self.steps.get(self.position), pipeline.step_of(message.source().queue())) {
            (Some(addressed), Some((_, here)))
                if addressed != here && addressed != message.envelope().routing_key() =>
            {
                Err(format!("it is at the step {addressed:?}, and this is {here:?}"))
            }
            _ => Ok(()),
        }
    }

    /// `None` after the last step.
    pub(super) fn into_hop(mut self, pipeline: &Pipeline) -> Option<Hop> {
        self.position = self.position.checked_add(1)?;
        let routing_key = self.steps.get(self.position)?.clone();
        let mut slip = Headers::new();
        self.write(&mut slip);
        Some(Hop { exchange: pipeline.name().to_owned(), routing_key, slip })
    }

    pub(super) fn write(&self, headers: &mut Headers) {
        headers.insert(names::ROUTE, self.steps.join(","));
        headers.insert(names::ROUTE_POSITION, i32::try_from(self.position).unwrap_or(i32::MAX));
        headers.insert(names::ROUTE_ID, self.run_id.as_str());
    }
}

/// A step that runs twice must name the same run both times.
fn derived_run_id(message: &Message) -> Uuid {
    Uuid::new_v5(&Uuid::nil(), message.envelope().id().as_bytes())
}
