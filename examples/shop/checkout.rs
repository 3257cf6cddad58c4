//! The saga: charge and reserve, then ship, and undo it all if a step fails or takes too long.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tower_rabbitmq::{
    prelude::*,
    saga::{Current, Saga, SagaState, Step, store::SagaStore},
};

use super::messages::*;

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Checkout {
    pub(crate) order: i32,
    pub(crate) is_paid: bool,
    pub(crate) is_reserved: bool,
}

impl SagaState for Checkout {
    const NAME: &str = "checkout";
}

pub(crate) fn checkout<S: SagaStore>(store: S, deadline: Duration) -> Saga<Checkout, S> {
    Saga::new(store)
        .subscribe(EXCHANGE)
        .start(|it: &Placed| it.0, handler(move |it: Placed| placed(it, deadline)))
        .on(|it: &Paid| it.0, handler(paid))
        .on(|it: &Reserved| it.0, handler(reserved))
        .on(|it: &Shipped| it.0, handler(shipped))
        .on(|it: &Cancelled| it.0, handler(cancelled))
        .on(|it: &Declined| it.0, handler(undo))
        .on(|it: &SoldOut| it.0, handler(undo))
        .on(|it: &NotShipped| it.0, handler(undo))
        .on_timer("deadline", handler(undo))
        .after_end(|it: &Paid| it.0, handler(paid_too_late))
        .after_end(|it: &Reserved| it.0, handler(reserved_too_late))
}

pub(crate) fn send(message: impl Contract) -> Outgoing {
    Outgoing::event(EXCHANGE, message)
}

async fn placed(Placed(order): Placed, deadline: Duration) -> Step<Checkout> {
    Step::to(Checkout { order, is_paid: false, is_reserved: false })
        .publish(send(Charge(order)))
        .publish(send(Reserve(order)))
        .timer("deadline", deadline)
}

async fn paid(Current(state): Current<Checkout>) -> Step<Checkout> {
    ship_if_ready(Checkout { is_paid: true, ..state })
}

async fn reserved(Current(state): Current<Checkout>) -> Step<Checkout> {
    ship_if_ready(Checkout { is_reserved: true, ..state })
}

fn ship_if_ready(state: Checkout) -> Step<Checkout> {
    if state.is_shipping() {
        Step::to(state).publish(send(Ship(state.order))).cancel("deadline")
    } else {
        Step::to(state)
    }
}

async fn shipped(Current(state): Current<Checkout>) -> Step<Checkout> {
    Step::end(state)
}

/// A parcel that is on its way cannot be called back.
async fn cancelled(Current(state): Current<Checkout>) -> Step<Checkout> {
    if state.is_shipping() { Step::stay() } else { undo(Current(state)).await }
}

/// What has not answered yet is undone when it does, after the end.
pub(crate) async fn undo(Current(state): Current<Checkout>) -> Step<Checkout> {
    let refund = state.is_paid.then(|| send(Refund(state.order)));
    let release = state.is_reserved.then(|| send(Release(state.order)));
    refund.into_iter().chain(release).fold(Step::end(state), Step::publish)
}

async fn paid_too_late(Current(state): Current<Checkout>) -> Step<Checkout> {
    let refund = (!state.is_paid).then(|| send(Refund(state.order)));
    refund.into_iter().fold(Step::to(Checkout { is_paid: true, ..state }), Step::publish)
}

async fn reserved_too_late(Current(state): Current<Checkout>) -> Step<Checkout> {
    let release = (!state.is_reserved).then(|| send(Release(state.order)));
    release.into_iter().fold(Step::to(Checkout { is_reserved: true, ..state }), Step::publish)
}

impl Checkout {
    fn is_shipping(&self) -> bool {
        self.is_paid && self.is_reserved
    }
}
