//! What the user has said of a simulation, which holds for every seed.

use std::time::Duration;

use futures_util::future::{BoxFuture, LocalBoxFuture};
use tower_rabbitmq_layers::{BoxError, Outgoing};

use super::{audit::Breach, fault::Fault, queues::Queues, remote::Remote};
use crate::{broker::Broker, topology::Topology};

pub(super) type Main<T> =
    Box<dyn Fn(Broker, Remote<T>) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>;
type Check<T> = Box<dyn Fn(&T, Queues) -> LocalBoxFuture<'static, ()> + Send + Sync>;
type Prepare<T> = Box<dyn Fn(&T) -> LocalBoxFuture<'static, Result<(), BoxError>> + Send + Sync>;

pub(super) struct RealIo<T> {
    pub(super) prepare: Prepare<T>,
    pub(super) is_busy: fn(&T) -> bool,
}

pub(super) struct Setup<T> {
    pub(super) topology: Topology,
    pub(super) state: Box<dyn Fn() -> T + Send + Sync>,
    pub(super) real_io: Option<RealIo<T>>,
    pub(super) messages: Box<dyn Fn() -> Vec<Outgoing> + Send + Sync>,
    pub(super) processes: Vec<Main<T>>,
    pub(super) clients: Vec<Main<T>>,
    pub(super) checks: Vec<Check<T>>,
    pub(super) replicas: usize,
    pub(super) faults: Vec<(Fault, u32)>,
    pub(super) most_faults: usize,
    pub(super) most_steps: Option<usize>,
    pub(super) linger: Duration,
    pub(super) allowed: Vec<Breach>,
}
