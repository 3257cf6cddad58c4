//! Which instance a message is for, and which handler it goes to.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tower::{ServiceExt, util::BoxCloneService};
use tower_rabbitmq_layers::{
    BoxError, Contract, FromMessage, Message, Outcome, Stack, handler::box_error, quotes_no_body,
    unreadable,
};

use super::{store::Record, timer::Timer};

pub(super) type Handler = BoxCloneService<Message, Outcome, BoxError>;
type KeyOf = Arc<dyn Fn(&Message) -> Result<String, BoxError> + Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum When {
    Unstarted,
    Running,
    Ended,
}

impl When {
    pub(super) fn of(record: &Record) -> Self {
        match record.state {
            None => Self::Unstarted,
            Some(_) if record.is_ended => Self::Ended,
            Some(_) => Self::Running,
        }
    }
}

/// A stack need not be `Sync`, so each is cloned under a lock.
#[derive(Default)]
pub(super) struct Routes {
    by_type: BTreeMap<&'static str, BTreeMap<When, (KeyOf, Mutex<Handler>)>>,
    timers: BTreeMap<String, Mutex<Handler>>,
}

/// Whom a message is for.
pub(super) struct Address {
    pub(super) key: String,
    /// Its name, if the message is a timer's.
    pub(super) timer: Option<String>,
}

pub(super) enum Choice {
    Run(Handler),
    /// A later state of its instance has a handler for it.
    Early,
    Late,
}

fn boxed(stack: impl Stack + Clone) -> Mutex<Handler> {
    Mutex::new(BoxCloneService::new(stack.map_response(Into::into).map_err(box_error)))
}

impl Routes {
    pub(super) fn add<M: Contract, K: ToString + 'static>(
        &mut self,
        when: When,
        key_of: fn(&M) -> K,
        handler: impl Stack + Clone,
    ) {
        let key_of =
            move |message: &Message| Ok(key_of(&M::from_message(message, &())?).to_string());
        self.by_type.entry(M::TYPE).or_default().insert(when, (Arc::new(key_of), boxed(handler)));
    }

    pub(super) fn add_timer(&mut self, name: &str, handler: impl Stack + Clone) {
        self.timers.insert(name.to_owned(), boxed(handler));
    }

    pub(super) fn types(&self) -> Vec<&'static str> {
        self.by_type.keys().copied().collect()
    }

    pub(super) fn timer(&self, name: &str) -> Option<Handler> {
        Some(self.timers.get(name)?.lock().clone())
    }

    pub(super) fn address(&self, saga: &str, message: &Message) -> Result<Address, BoxError> {
        let kind = message.envelope().message_type();
        if kind == Timer::TYPE {
            return match Timer::from_message(message, &())? {
                timer if timer.saga == saga => {
                    Ok(Address { key: timer.key, timer: Some(timer.name) })
                }
                _ => Err(unreadable(format!(
                    "it is a timer of another saga than {saga:?}; give each a queue of its own"
                ))
                .into()),
            };
        }
        let routes = self.by_type.get(kind).into_iter().flat_map(BTreeMap::values);
        let keys = routes.map(|(key_of, _)| key_of(message)).collect::<Result<Vec<_>, _>>()?;
        match &keys[..] {
            // A deploy may be about to bring a replica that has one, so this is tried again.
            [] => Err(quotes_no_body(format!(
                "the saga {saga:?} has no handler for the type {kind:?}"
            ))),
            [key, others @ ..] if others.iter().all(|other| other == key) => {
                Ok(Address { key: key.clone(), timer: None })
            }
            _ => Err(unreadable(format!(
                "the handlers of {kind:?} in {saga:?} give it different keys"
            ))
            .into()),
        }
    }

    pub(super) fn choose(&self, message: &Message, now: When) -> Choice {
        let routes = self.by_type.get(message.envelope().message_type());
        match routes.and_then(|routes| routes.range(now..).next()) {
            Some((&when, (_, handler))) if when == now => Choice::Run(handler.lock().clone()),
            Some(_) => Choice::Early,
            None => Choice::Late,
        }
    }
}
