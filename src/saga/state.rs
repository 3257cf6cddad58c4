use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tower_rabbitmq_layers::{BoxError, FromMessage, Message, fatal};

use super::store::StoredState;

/// The state of one instance of a saga. It is stored as JSON.
pub trait SagaState: Serialize + DeserializeOwned + Send + 'static {
    /// The saga's name. Its instances are stored under this, so it must never change.
    const NAME: &str;
    /// Raise it when the release before could no longer read the state rightly, or would drop a field of it.
    /// That release then leaves such an instance, and its messages, to this one.
    const VERSION: u16 = 1;

    /// Reads a state of an earlier version. By default it is read as if it had this one.
    ///
    /// # Errors
    /// The message is then parked, and the state stays as it is.
    fn upgrade(_from_version: u16, state: Value) -> Result<Self, BoxError> {
        Ok(serde_json::from_value(state)?)
    }
}

/// An extractor for the state of the instance that a message is for. A handler that starts one has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Current<S>(pub S);

/// The extension that [`Current`] reads.
#[derive(Clone)]
pub(super) struct Loaded {
    pub(super) saga: &'static str,
    pub(super) state: Arc<StoredState>,
}

pub(super) fn read<S: SagaState>(
    StoredState { version, json }: &StoredState,
) -> Result<S, BoxError> {
    if *version == S::VERSION {
        Ok(serde_json::from_str(json)?)
    } else {
        S::upgrade(*version, serde_json::from_str(json)?)
    }
}

impl<T, S: SagaState> FromMessage<T> for Current<S> {
    fn from_message(message: &Message, _: &T) -> Result<Self, BoxError> {
        let missing = || {
            fatal(format!(
                "this handler takes the state of {:?}, and no such instance is running",
                S::NAME
            ))
        };
        let loaded =
            message.extension::<Loaded>().filter(|it| it.saga == S::NAME).ok_or_else(missing)?;
        read(&loaded.state).map(Self)
    }
}
