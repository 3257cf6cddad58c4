//! The saga of the example `shop`, unchanged and with three mistakes.

use std::{collections::BTreeSet, time::Duration};

use tower_rabbitmq::saga::{Current, MemorySagas, Saga, Step};

use crate::{
    checkout::{Checkout, checkout, send, undo},
    messages::*,
    services::{Bookkeeper, Books, add_services},
    *,
};

/// Longer than the slow payment, so that only a fault makes an order miss it.
const DEADLINE: Duration = Duration::from_secs(10);

type CheckoutSaga = Saga<Checkout, MemorySagas>;

#[derive(Default)]
struct Outside {
    books: Books,
    sagas: MemorySagas,
}

impl Bookkeeper for Remote<Outside> {
    async fn write(&self, book: fn(&mut Books) -> &mut BTreeSet<i32>, order: i32) {
        self.call(format!("book order {order}"), |outside| book(&mut outside.books).insert(order))
            .await;
    }
}

fn shop(orders: &'static [i32], change: fn(CheckoutSaga) -> CheckoutSaga) -> Simulation<Outside> {
    let topology = Topology::new()
        .exchange(Exchange::topic(EXCHANGE))
        .queue("checkout")
        .bind("checkout", EXCHANGE, "order.*");
    Simulation::new(topology, Outside::default)
        .messages(|| orders.iter().map(|&order| send(Placed(order))))
        .replicas(2)
        .process(move |broker, outside: Remote<Outside>| {
            let saga = change(checkout(outside.with(|it| it.sagas.clone()), DEADLINE));
            add_services(Supervisor::new(&broker), &outside).worker(saga.worker("checkout")).run()
        })
        .linger(Duration::from_secs(300))
        .check(|outside, queues| {
            assert!(outside.books.are_in_balance(), "{:?}", outside.books);
            let reserves = queues.sent().iter().map(|it| Placed::from_message(it, &()).unwrap().0);
            assert_eq!(outside.books.reserved, reserves.filter(|&order| order != 4).collect());
            assert_eq!(
                queues.messages("checkout.dlq").len() + queues.messages("checkout.parked").len(),
                0
            );
        })
}

/// A customer changes their mind a moment after the order. That may be before the parcel goes out, or after.
fn with_a_cancel(simulation: Simulation<Outside>) -> Simulation<Outside> {
    simulation.client(|broker, outside| async move {
        outside.call("think it over", |_| ()).await;
        while broker.publisher().send(send(Cancelled(1))).await.is_err() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    })
}

#[track_caller]
fn assert_out_of_balance(simulation: Simulation<Outside>) {
    let failure = simulation.try_run().unwrap_err();
    assert!(
        failure.breach() == Breach::CheckFailed && failure.to_string().contains("Books {"),
        "{failure}"
    );
}

#[test]
fn the_shop_keeps_its_books_in_balance() {
    let seeds = if std::env::var_os("TEST_LONG").is_some() { 3000 } else { 150 };
    with_a_cancel(shop(&[1, 2, 3, 4, 5, 6], |saga| saga)).seeds(0..seeds).run();
}

#[test]
fn no_refund_for_a_late_payment_is_found() {
    assert_out_of_balance(shop(&[3], |saga| {
        saga.after_end(|it: &Paid| it.0, handler(async || {}))
    }));
}

#[test]
fn a_cancel_while_the_parcel_is_on_its_way_is_found() {
    assert_out_of_balance(with_a_cancel(shop(&[1], |saga| {
        saga.on(|it: &Cancelled| it.0, handler(undo))
    })));
}

#[test]
fn stock_that_is_not_released_at_the_deadline_is_found() {
    async fn only_refund(Current(state): Current<Checkout>) -> Step<Checkout> {
        let refund = state.is_paid.then(|| send(Refund(state.order)));
        refund.into_iter().fold(Step::end(state), Step::publish)
    }
    assert_out_of_balance(shop(&[3], |saga| saga.on_timer("deadline", handler(only_refund))));
}
