//! What a tool needs to examine queues: where the settings lead, what AMQP can show, and how the side
//! queues of a queue are laid out. The `tower-rabbitmq` command is built on this and on [`replay`](crate::replay).

mod layout;
mod login;
mod probe;

pub use self::{
    layout::{Declaration, Layout, QueueShape},
    login::Login,
    probe::{Probe, Sight},
};
pub use crate::{duration::parse_duration, wire::version::BrokerVersion};
