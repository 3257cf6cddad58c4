//! The `replies` example as a process.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::{support::process::*, *};

on_rabbitmq!(the_tour_runs_on_a_real_broker, every_call_is_answered_through_kills_and_deploys);

const QUEUE: &str = "example.quotes";

async fn tour(args: &[&str]) {
    let mut tour = Process::spawn(example("replies").args(args));
    assert!(tour.exit().await.success(), "{}", tour.err.text());
    let lines = tour.out.all();
    let ends = [": 500 cents", ": 600 cents", "we do not sell that (Failed)", "(Unroutable)"];
    assert_eq!(lines.len(), ends.len(), "{lines:?}");
    assert!(lines.iter().zip(ends).all(|(line, end)| line.ends_with(end)), "{lines:?}");
}

#[tokio::test]
async fn the_tour_needs_no_set_up() {
    tour(&[]).await;
}

async fn the_tour_runs_on_a_real_broker(world: &World) {
    tour(&[&world.url]).await;
}

/// Every tenth order is retried, and every hundredth fails for good.
async fn check_quote(requester: &Requester, quantity: u64) {
    let (item, cents) = match quantity % 100 {
        1 => ("piano", None),
        rest if rest % 10 == 0 => ("coffee", Some(300 * quantity)),
        _ => ("tea", Some(250 * quantity)),
    };
    let order = Outgoing::to_queue(QUEUE, Json(json!({"item": item, "quantity": quantity})));
    match requester.ask::<Json<Value>>(order).await {
        Ok(quote) => assert_eq!(quote["cents"].as_u64(), cents),
        Err(error) => {
            assert_eq!((error.kind(), cents), (RequestErrorKind::Failed, None), "{error}")
        }
    }
}

/// The callers are the ledger: a request that was lost, or acked unanswered, would wait for ever.
async fn every_call_is_answered_through_kills_and_deploys(world: &World) {
    let launch = async || {
        let service = Process::spawn(example("replies").args([&world.url, "serve"]));
        service.wait_for(1, "serving").await;
        service
    };
    let mut service = launch().await;
    let requester = requester(world.observer().await).await;
    let answered = Arc::new(AtomicUsize::new(0));
    let stop = CancellationToken::new();

    let quantities = stream::iter(0..).take_until(stop.cancelled());
    let load = quantities.for_each_concurrent(200, async |quantity| {
        check_quote(&requester, quantity).await;
        answered.fetch_add(1, Relaxed);
    });
    let kills = size(4, 20);
    let faults = async {
        for round in 0..kills + 2 {
            let before = answered.load(Relaxed);
            eventually("more are answered", async || answered.load(Relaxed) > before + 400).await;
            if round < kills {
                service.kill().await
            } else {
                service.terminate().await
            }
            service = launch().await;
        }
        stop.cancel();
    };
    tokio::join!(load, faults);

    let answered = answered.load(Relaxed);
    let pianos = (0..answered).filter(|quantity| quantity % 100 == 1).count();
    let dead = async || world.depth("example.quotes.dlq").await;
    eventually("each failure is kept", async || dead().await >= pianos).await;
    world.wait_for_depth(QUEUE, 0).await;
    service.terminate().await;
    assert_eq!(world.depth("example.quotes.parked").await, 0);
    println!("{kills} SIGKILLs and 2 deploys: {answered} calls, all answered");
}
