//! A consumer runs its messages side by side, so a later change can be written before an earlier one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tower::ServiceBuilder;
use tower_rabbitmq::{
    Json, OrderByKeyLayer, State,
    prelude::*,
    simulation::{Remote, Simulation},
};

/// By customer, the town.
pub(crate) type Addresses = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
struct Move {
    customer: String,
    town: String,
}

async fn record_move(State(addresses): State<Remote<Addresses>>, Json(to): Json<Move>) {
    let what = format!("write that {} lives in {}", to.customer, to.town);
    addresses.call(what, |addresses| addresses.insert(to.customer, to.town)).await;
}

fn moves() -> [Outgoing; 5] {
    let moves = [("c1", "Oslo"), ("c2", "Lima"), ("c1", "Rome"), ("c2", "Pune"), ("c1", "Kyiv")];
    moves.map(|(customer, town)| {
        let body = Move { customer: customer.into(), town: town.into() };
        Outgoing::to_queue("moves", Json(body)).correlation_id(customer)
    })
}

fn simulation() -> Simulation<Addresses> {
    Simulation::new(Topology::new().queue("moves"), Addresses::new).messages(moves).check(
        |addresses, queues| {
            let sent = queues.sent().iter().map(|it| serde_json::from_slice(it.body()).unwrap());
            let latest: Addresses = sent.map(|it: Move| (it.customer, it.town)).collect();
            assert!(*addresses == latest, "the addresses are {addresses:?}, not {latest:?}");
        },
    )
}

pub(crate) fn mistaken() -> Simulation<Addresses> {
    simulation().process(|broker, addresses| {
        Consumer::new(&broker, "moves").run(handler(record_move).with_state(addresses))
    })
}

pub(crate) fn corrected() -> Simulation<Addresses> {
    simulation().process(|broker, addresses| {
        let stack = ServiceBuilder::new()
            .layer(OrderByKeyLayer::new(|message| message.envelope().correlation_id().to_owned()))
            .service(handler(record_move).with_state(addresses));
        Consumer::new(&broker, "moves").run(stack)
    })
}
