use std::{collections::BTreeMap, time::Duration};

use tower_rabbitmq_layers::{BoxError, Outcome, Outgoing, fatal, handler::HandlerOutput};

use super::state::{SagaState, read};
use super::store::StoredState;

/// What a saga's handler returns: the next state, and what to publish and to arm. All of it is committed
/// together, and nothing is published before that.
#[derive(Debug)]
#[must_use]
pub struct Step<S> {
    state: Option<S>,
    kind: Kind,
    publishes: Vec<Outgoing>,
    timers: BTreeMap<String, Option<Duration>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Kind {
    #[default]
    GoOn,
    End,
    NotYet,
}

/// A step without its publishes, as an extension of the handler's ack.
#[derive(Clone, Default)]
pub(super) struct Decision {
    /// Whose state the handler has returned, if it has returned a step.
    pub(super) saga: Option<&'static str>,
    pub(super) state: Option<StoredState>,
    pub(super) kind: Kind,
    /// `None` cancels.
    pub(super) timers: BTreeMap<String, Option<Duration>>,
}

impl<S> Step<S> {
    fn new(state: Option<S>, kind: Kind) -> Self {
        Self { state, kind, publishes: Vec::new(), timers: BTreeMap::new() }
    }

    /// Goes on with this state.
    pub fn to(state: S) -> Self {
        Self::new(Some(state), Kind::GoOn)
    }

    /// Ends with this state, and cancels every timer.
    pub fn end(state: S) -> Self {
        Self::new(Some(state), Kind::End)
    }

    /// Goes on with the state as it is.
    pub fn stay() -> Self {
        Self::new(None, Kind::GoOn)
    }

    /// Holds the message, and runs it again when the state has changed. Nothing of this run is committed.
    pub fn not_yet() -> Self {
        Self::new(None, Kind::NotYet)
    }

    /// Publishes `message` at least once, after the earlier ones of this instance.
    pub fn publish(mut self, message: Outgoing) -> Self {
        self.publishes.push(message);
        self
    }

    /// Has the [handler of this name](super::Saga::on_timer) run `after` so long, in place of any earlier time.
    pub fn timer(mut self, name: &str, after: Duration) -> Self {
        self.timers.insert(name.to_owned(), Some(after));
        self
    }

    /// Cancels that timer. Its handler then does not run, even if its time has just come.
    pub fn cancel(mut self, name: &str) -> Self {
        self.timers.insert(name.to_owned(), None);
        self
    }

    /// The state that it goes to, if any. This and the next two are for a test of a handler.
    pub fn state(&self) -> Option<&S> {
        self.state.as_ref()
    }

    /// Whether it ends the instance.
    pub fn ends(&self) -> bool {
        self.kind == Kind::End
    }

    /// What it publishes.
    pub fn publishes(&self) -> &[Outgoing] {
        &self.publishes
    }
}

impl<S: SagaState> HandlerOutput for Step<S> {
    fn into_result(self) -> Result<Outcome, BoxError> {
        let Self { state, kind, publishes, timers } = self;
        let state = state.as_ref().map(stored).transpose()?;
        let mut outcome = publishes.into_iter().fold(Outcome::ack(), Outcome::and_publish);
        outcome.extensions_mut().insert(Decision { saga: Some(S::NAME), state, kind, timers });
        Ok(outcome)
    }
}

/// JSON writes some values that it cannot read back, such as a float that is not a number.
fn stored<S: SagaState>(state: &S) -> Result<StoredState, BoxError> {
    let stored =
        StoredState { version: S::VERSION, json: serde_json::to_string(state).map_err(fatal)? };
    match read::<S>(&stored) {
        Ok(_) => Ok(stored),
        Err(_) => {
            Err(fatal(format!("the next state of {:?} cannot be read back from its JSON", S::NAME))
                .into())
        }
    }
}
