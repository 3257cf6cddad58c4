//! Which queues are read, and which queue each of their messages belongs to.

use tower_rabbitmq_layers::format::partition::slot_of;

use super::{Failure, State};
use crate::{
    topology::{Partitions, SideNames, SideQueues},
    wire::{Error, ErrorKind, Result},
};

#[derive(Clone, Debug)]
pub(super) struct Places {
    /// `None` for the failures of any queue.
    pub(super) source: Option<String>,
    /// Set once an operation has found that the source is a partitioned queue.
    pub(super) partitions: Option<Partitions>,
    pub(super) names: SideNames,
    pub(super) assumes_source: bool,
}

pub(super) enum Owner<'a> {
    /// The source, or any queue if there is no one source.
    Wanted(&'a str),
    Other,
    Unknown,
}

impl Places {
    pub(super) fn source(&self) -> Option<&str> {
        self.source.as_deref()
    }

    pub(super) fn side(&self) -> Option<SideQueues> {
        Some(SideQueues { names: self.names.clone(), ..SideQueues::of(self.source()?) })
    }

    /// The name that the user gave, if any.
    pub(super) fn named(&self, state: State) -> Option<&str> {
        match state {
            State::Dead => self.names.dead_letter_queue.as_deref(),
            State::Parked => self.names.parked_queue.as_deref(),
        }
    }

    pub(super) fn queue(&self, state: State) -> Option<String> {
        let by_default = || match state {
            State::Dead => self.side().as_ref().map(SideQueues::dead_letter),
            State::Parked => self.side().as_ref().map(SideQueues::parked),
        };
        self.named(state).map(str::to_owned).or_else(by_default)
    }

    /// The queues that hold messages in these states, each queue once.
    pub(super) fn to_read(&self, states: &[State]) -> Result<Vec<(State, String)>> {
        let mut queues: Vec<_> =
            states.iter().filter_map(|&state| Some((state, self.queue(state)?))).collect();
        if queues.is_empty() {
            return Err(Error::invalid("no queue is named that would hold such messages"));
        }
        if let Some((_, queue)) = queues.iter().find(|(_, queue)| self.source() == Some(queue)) {
            return Err(Error::invalid(format_args!("{queue:?} cannot hold its own failures")));
        }
        if self.queue(State::Dead) == self.queue(State::Parked) {
            if let [(_, queue)] = &queues[..] {
                return Err(Error::invalid(format_args!(
                    "{queue:?} holds both dead and parked messages, which cannot be told apart"
                )));
            }
            queues.truncate(1);
        }
        Ok(queues)
    }

    /// Where a replay sends `failure`. The number of partitions may have changed.
    pub(super) fn way_back(&self, failure: &Failure) -> String {
        let Some(partitions) = &self.partitions else {
            return self.source().or(failure.failed_on()).unwrap_or_default().to_owned();
        };
        let stated = || partitions.queues().into_iter().find(|it| failure.failed_on() == Some(it));
        let by_key = slot_of(&failure.message.properties().headers)
            .map(|slot| partitions.queue_of_slot(slot));
        by_key.or_else(stated).unwrap_or_else(|| partitions.queue_of_slot(0))
    }

    /// Several queues may dead-letter into `holder`, unless it is named after one of them.
    pub(super) fn owner<'a>(&'a self, failure: &'a Failure, holder: &str) -> Owner<'a> {
        match (failure.failed_on(), self.source()) {
            (Some(stated), Some(source))
                if self.partitions.is_some() && Partitions::may_include(source, stated) =>
            {
                Owner::Wanted(source)
            }
            (Some(stated), Some(source)) if stated != source => Owner::Other,
            (Some(stated), _) => Owner::Wanted(stated),
            (None, Some(source)) if self.assumes_source || is_named_after(holder, source) => {
                Owner::Wanted(source)
            }
            (None, _) => Owner::Unknown,
        }
    }
}

/// Whether `name` is `source` and one word more, as in `orders_error` or `dead.orders`. With two, as in
/// `orders.eu.dlq`, it may be named after another queue.
fn is_named_after(name: &str, source: &str) -> bool {
    let is_separator = |character: char| !character.is_alphanumeric();
    let after = name.strip_prefix(source).and_then(|rest| rest.strip_prefix(is_separator));
    let before = name.strip_suffix(source).and_then(|rest| rest.strip_suffix(is_separator));
    after.into_iter().chain(before).any(|word| !word.contains(is_separator))
}

/// For a source that exists, and has neither of its queues for failures.
pub(super) fn nowhere_to_look(side: &SideQueues) -> Error {
    let source = &side.source;
    let text = match source.rsplit_once('.').filter(|_| SideQueues::is_for_set_aside(source)) {
        Some((stem, _)) => format!(
            "{source:?} is where failed messages are kept; name the queue that they failed on, {stem:?}"
        ),
        None => format!(
            "there is no queue {:?} or {:?}; name the one that holds the failed messages, with --dead-letter-queue or `side_names`",
            side.dead_letter(),
            side.parked()
        ),
    };
    Error::new(ErrorKind::NotFound, text)
}
