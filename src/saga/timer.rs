//! The message by which a timer comes back to its saga's queue.

use serde::{Deserialize, Serialize};
use tower_rabbitmq_layers::Contract;

#[derive(Deserialize, Serialize)]
pub(super) struct Timer {
    pub(super) saga: String,
    pub(super) key: String,
    pub(super) name: String,
}

impl Contract for Timer {
    const TYPE: &str = "tower-rabbitmq.timer";
}
