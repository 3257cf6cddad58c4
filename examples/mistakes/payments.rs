//! A message whose ack is lost is delivered again, though its handler succeeded.

use std::collections::BTreeMap;

use tower_rabbitmq::{
    Json, State,
    prelude::*,
    simulation::{Remote, Simulation},
};

/// The payment provider.
#[derive(Default)]
pub(crate) struct Bank {
    /// By order, how often its card has been charged.
    charges: BTreeMap<u32, u32>,
}

impl Bank {
    fn charge(&mut self, order: u32) {
        *self.charges.entry(order).or_default() += 1;
    }

    /// A request with an idempotency key, which the provider carries out once.
    fn charge_once(&mut self, order: u32) {
        self.charges.entry(order).or_insert(1);
    }
}

async fn pay(State(bank): State<Remote<Bank>>, Json(order): Json<u32>) {
    bank.call(format!("charge the card for order {order}"), |bank| bank.charge(order)).await;
}

async fn pay_once(State(bank): State<Remote<Bank>>, Json(order): Json<u32>) {
    bank.call(format!("charge the card, with the key {order}"), |bank| bank.charge_once(order))
        .await;
}

fn simulation() -> Simulation<Bank> {
    Simulation::new(Topology::new().queue("orders"), Bank::default)
        .messages(|| (1..=4).map(|order| Outgoing::to_queue("orders", Json(order))))
        .replicas(2)
        .check(|bank, queues| {
            for (order, &charges) in &bank.charges {
                assert!(charges == 1, "order {order} was charged {charges} times");
            }
            assert_eq!(bank.charges.len(), queues.sent().len(), "every order is paid");
        })
}

pub(crate) fn mistaken() -> Simulation<Bank> {
    simulation()
        .process(|broker, bank| Consumer::new(&broker, "orders").run(handler(pay).with_state(bank)))
}

pub(crate) fn corrected() -> Simulation<Bank> {
    simulation().process(|broker, bank| {
        Consumer::new(&broker, "orders").run(handler(pay_once).with_state(bank))
    })
}
