//! Whoever hears of an order can look for it at once, so it must be saved before it is announced.

use std::{collections::BTreeSet, time::Duration};

use tower::ServiceBuilder;
use tower_rabbitmq::{
    BoxError, Json, State,
    prelude::*,
    simulation::{Remote, Simulation},
};

#[derive(Default)]
pub(crate) struct Database {
    orders: BTreeSet<u32>,
    shipped: BTreeSet<u32>,
}

async fn announce_and_save(
    State((database, broker)): State<(Remote<Database>, Broker)>,
    Json(order): Json<u32>,
) -> Result<(), BoxError> {
    broker.publisher().send(Outgoing::to_queue("placed", Json(order))).await?;
    database.call(format!("save order {order}"), |it| it.orders.insert(order)).await;
    Ok(())
}

/// The consumer publishes after the handler has returned, and acks once that is confirmed.
async fn save_and_announce(
    State(database): State<Remote<Database>>,
    Json(order): Json<u32>,
) -> Outcome {
    database.call(format!("save order {order}"), |it| it.orders.insert(order)).await;
    Outcome::ack().and_publish(Outgoing::to_queue("placed", Json(order)))
}

/// It takes an order that it cannot find for one that has been cancelled.
async fn ship(State(database): State<Remote<Database>>, Json(order): Json<u32>) {
    let ship_if_saved = |it: &mut Database| it.shipped.extend(it.orders.get(&order));
    database.call(format!("ship order {order}, if there is one"), ship_if_saved).await;
}

fn policy() -> RetryPolicy {
    RetryPolicy::exponential(8, Duration::from_secs(10))
}

fn service(broker: &Broker, database: Remote<Database>, orders: impl Stack + Clone) -> Supervisor {
    let orders = ServiceBuilder::new().layer(RetryRungLayer::new(policy())).service(orders);
    Supervisor::new(broker)
        .consumer(Consumer::new(broker, "orders"), orders)
        .consumer(Consumer::new(broker, "placed"), handler(ship).with_state(database))
}

fn simulation() -> Simulation<Database> {
    let topology = Topology::new().work_queue("orders", &policy()).queue("placed");
    Simulation::new(topology, Database::default)
        .messages(|| (1..=4).map(|order| Outgoing::to_queue("orders", Json(order))))
        .replicas(2)
        .check(|database, queues| {
            if let Some(order) = database.orders.difference(&database.shipped).next() {
                panic!("order {order} was never shipped");
            }
            assert_eq!(database.orders.len(), queues.sent().len(), "every order is saved");
        })
}

pub(crate) fn mistaken() -> Simulation<Database> {
    simulation().process(|broker, database| {
        let orders = handler(announce_and_save).with_state((database.clone(), broker.clone()));
        service(&broker, database, orders).run()
    })
}

pub(crate) fn corrected() -> Simulation<Database> {
    simulation().process(|broker, database| {
        let orders = handler(save_and_announce).with_state(database.clone());
        service(&broker, database, orders).run()
    })
}
