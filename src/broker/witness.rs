//! How a simulation sees each call of each stack, without the application's help.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tower_rabbitmq_layers::{Message, Outcome};

use super::Broker;

pub(crate) type Answer = BoxFuture<'static, Outcome>;

pub(crate) trait Witness: Send + Sync {
    /// Has `call` give `message` to the stack, and returns the future to run in place of that one's.
    fn watch(self: Arc<Self>, message: &Message, call: &mut dyn FnMut() -> Answer) -> Answer;
}

impl Broker {
    /// Only the first call counts.
    pub(crate) fn set_witness(&self, witness: Arc<dyn Witness>) {
        let _ = self.0.witness.set(witness);
    }

    pub(crate) fn witness(&self) -> Option<Arc<dyn Witness>> {
        self.0.witness.get().cloned()
    }
}
