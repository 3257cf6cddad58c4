//! The `pipeline` example, as a process.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use tower_rabbitmq::{
    replay::{Failures, Filter},
    slip::Pipeline,
    *,
};

use crate::support::{process::*, *};

on_rabbitmq!(under_sigkill_every_run_ends_and_a_fork_keeps_its_id);

#[tokio::test]
async fn the_example_needs_no_set_up() {
    let mut example = Process::spawn(&mut example("pipeline"));
    assert!(example.exit().await.success(), "{}", example.err.text());
    for part in ["shipped 9 ", "shipped 10 ", "order 11 is empty"] {
        assert!(example.out.text().contains(part), "no {part:?} in\n{}", example.out.text());
    }
}

/// For each order, the ids of the messages that shipped it.
fn shipped(outputs: &[Lines]) -> BTreeMap<usize, BTreeSet<String>> {
    let mut ids = BTreeMap::<_, BTreeSet<_>>::new();
    for line in outputs.iter().flat_map(Lines::all) {
        let words: Vec<_> = line.split(' ').collect();
        ids.entry(words[1].parse().unwrap()).or_default().insert(words[6].to_owned());
    }
    ids
}

async fn under_sigkill_every_run_ends_and_a_fork_keeps_its_id(world: &World) {
    let kills = size(4, 20);
    let orders = 500 * kills;
    let fulfil = Pipeline::new("fulfil", ["reserve", "charge", "ship"]).unwrap();
    let broker = world.with(Topology::new().replicated_pipeline(&fulfil, &once())).await;
    let order = |id| fulfil.start(Json(json!({"id": id, "cents": 500})));

    let mut outputs = Vec::new();
    for kill in 0..kills {
        world.send((500 * kill..500 * (kill + 1)).map(order)).await;
        let mut replica = Process::spawn(example("pipeline").arg(&world.url));
        replica.wait_for(100, "shipped").await;
        replica.kill().await;
        outputs.push(replica.out.clone());
    }
    world.send([order(orders)]).await;
    let mut last = Process::spawn(example("pipeline").arg(&world.url));
    outputs.push(last.out.clone());
    // A replica may live for less than a charge's backoff. An order that waits through ten crashes is
    // parked as their suspect, and the guarantees say to replay it.
    let suspects = Failures::of(&broker, "fulfil.charge")
        .filter(Filter::new().reason("it may be crashing the process"))
        .risk_delivery_limit(true);
    eventually("every order is shipped", async || {
        if world.depth("fulfil.charge.parked").await > 0 {
            suspects.replay().await.unwrap();
        }
        shipped(&outputs).len() == orders + 1
    })
    .await;
    last.terminate().await;

    assert!(shipped(&outputs).values().all(|ids| ids.len() == 1));
    for step in fulfil.steps() {
        assert_eq!(world.depth(&format!("fulfil.{step}.dlq")).await, 0);
        assert_eq!(world.depth(&format!("fulfil.{step}.parked")).await, 0);
    }
    let runs: usize = outputs.iter().map(Lines::count).sum();
    println!("{} runs, all ended, {} twice", orders + 1, runs - orders - 1);
}
