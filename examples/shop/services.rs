//! Payment, stock and shipping. Each stands for another service, and may get a command twice.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::sleep;
use tower_rabbitmq::{BoxError, Router, State, dead_letter::announce, prelude::*};

use super::{checkout::send, messages::*};

/// The orders for which each thing has been done.
#[derive(Debug, Default)]
pub(crate) struct Books {
    pub(crate) charged: BTreeSet<i32>,
    pub(crate) refunded: BTreeSet<i32>,
    pub(crate) reserved: BTreeSet<i32>,
    pub(crate) released: BTreeSet<i32>,
    pub(crate) shipped: BTreeSet<i32>,
}

impl Books {
    /// Whether money and stock are kept for just the orders that have a parcel.
    pub(crate) fn are_in_balance(&self) -> bool {
        &self.charged - &self.refunded == self.shipped
            && &self.reserved - &self.released == self.shipped
    }
}

/// Where the books are kept. `write` adds an order to one of them.
pub(crate) trait Bookkeeper: Clone + Send + Sync + 'static {
    fn write(
        &self,
        book: fn(&mut Books) -> &mut BTreeSet<i32>,
        order: i32,
    ) -> impl Future<Output = ()> + Send;
}

/// How long the bank takes for the orders whose numbers end in 3.
pub(crate) const SLOW_PAYMENT: Duration = Duration::from_secs(2);

pub(crate) fn add_services<B: Bookkeeper>(supervisor: Supervisor, books: &B) -> Supervisor {
    supervisor.worker(payments(books)).worker(stock(books)).worker(shipping(books))
}

pub(crate) fn payments<B: Bookkeeper>(books: &B) -> Worker<impl Stack + Clone> {
    let router = Router::new()
        .on(handler(charge::<B>).with_state(books.clone()))
        .on(handler(refund::<B>).with_state(books.clone()));
    Worker::new("payments", router).bind(EXCHANGE, "payment.*")
}

pub(crate) fn stock<B: Bookkeeper>(books: &B) -> Worker<impl Stack + Clone> {
    let router = Router::new()
        .on(handler(reserve::<B>).with_state(books.clone()))
        .on(handler(release::<B>).with_state(books.clone()));
    Worker::new("stock", router).bind(EXCHANGE, "stock.*")
}

pub(crate) fn shipping<B: Bookkeeper>(books: &B) -> Worker<impl Stack + Clone> {
    Worker::new("shipping", handler(ship::<B>).with_state(books.clone()))
        .bind(EXCHANGE, Ship::TYPE)
        .layer(announce(|Ship(order)| send(NotShipped(order))))
}

async fn charge<B: Bookkeeper>(State(books): State<B>, Charge(order): Charge) -> Outgoing {
    match order % 10 {
        2 => return send(Declined(order)),
        3 => sleep(SLOW_PAYMENT).await,
        _ => {}
    }
    books.write(|it| &mut it.charged, order).await;
    send(Paid(order))
}

async fn refund<B: Bookkeeper>(State(books): State<B>, Refund(order): Refund) {
    books.write(|it| &mut it.refunded, order).await;
}

async fn reserve<B: Bookkeeper>(State(books): State<B>, Reserve(order): Reserve) -> Outgoing {
    if order % 10 == 4 {
        return send(SoldOut(order));
    }
    books.write(|it| &mut it.reserved, order).await;
    send(Reserved(order))
}

async fn release<B: Bookkeeper>(State(books): State<B>, Release(order): Release) {
    books.write(|it| &mut it.released, order).await;
}

async fn ship<B: Bookkeeper>(
    State(books): State<B>,
    Ship(order): Ship,
) -> Result<Outgoing, BoxError> {
    if order % 10 == 5 {
        return Err(fatal("there is no such address").into());
    }
    books.write(|it| &mut it.shipped, order).await;
    Ok(send(Shipped(order)))
}
