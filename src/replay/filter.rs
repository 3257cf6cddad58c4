use std::{fmt, sync::Arc, time::Duration};

use super::{Failure, State};

/// Which failed messages an operation takes. A message must meet every condition.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Filter {
    state: Option<State>,
    ids: Vec<String>,
    types: Vec<String>,
    reason: Option<String>,
    older_than: Option<Duration>,
    newer_than: Option<Duration>,
    predicates: Vec<Predicate>,
}

/// Equal only to its own clones.
#[derive(Clone)]
struct Predicate(Arc<dyn Fn(&Failure) -> bool + Send + Sync>);

impl PartialEq for Predicate {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Predicate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Predicate").finish_non_exhaustive()
    }
}

impl Filter {
    /// A filter that passes all.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only dead-lettered, or only parked.
    pub fn state(self, state: State) -> Self {
        Self { state: Some(state), ..self }
    }

    /// With this [id](Failure::id), or another given the same way.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.ids.push(id.into());
        self
    }

    /// Of this type, or another given the same way.
    pub fn message_type(mut self, message_type: impl Into<String>) -> Self {
        self.types.push(message_type.into());
        self
    }

    /// Whose [reason](Failure::reason) contains this text, in any case.
    pub fn reason(self, text: &str) -> Self {
        Self { reason: Some(text.to_lowercase()), ..self }
    }

    /// Whose [age](Failure::age) is known, and at least this.
    pub fn older_than(self, age: Duration) -> Self {
        Self { older_than: Some(age), ..self }
    }

    /// Whose [age](Failure::age) is known, and under this.
    pub fn newer_than(self, age: Duration) -> Self {
        Self { newer_than: Some(age), ..self }
    }

    /// For which `predicate` is true, as is every other that is given this way.
    ///
    /// ```
    /// # use tower_rabbitmq::replay::Filter;
    /// let large = Filter::new().matching(|failure| failure.message().body().len() > 1000);
    /// ```
    pub fn matching(
        mut self,
        predicate: impl Fn(&Failure) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.predicates.push(Predicate(Arc::new(predicate)));
        self
    }

    pub(super) fn states(&self) -> Vec<State> {
        self.state.map_or_else(|| vec![State::Dead, State::Parked], |only| vec![only])
    }

    pub(super) fn passes_all(&self) -> bool {
        *self == Self { state: self.state, ..Self::default() }
    }

    pub(super) fn passes(&self, failure: &Failure) -> bool {
        (self.ids.is_empty() || self.ids.contains(&failure.id().into_owned()))
            && (self.types.is_empty() || self.types.iter().any(|it| it == failure.message_type()))
            && self
                .reason
                .as_ref()
                .is_none_or(|text| failure.reason().to_lowercase().contains(text))
            && self.older_than.is_none_or(|least| failure.age().is_some_and(|age| age >= least))
            && self.newer_than.is_none_or(|most| failure.age().is_some_and(|age| age < most))
            && self.predicates.iter().all(|Predicate(predicate)| predicate(failure))
    }
}
