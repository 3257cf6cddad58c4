//! Dead-letter queues that others named, and dead letters that other programs made.

use reqwest::Method;
use serde_json::{Value, json};
use tower_rabbitmq::*;

use crate::{expect, json_lines, support::*, take_bodies, with_headers};

on_rabbitmq!(
    a_shared_queue_is_replayed_to_each_source_without_configure,
    springs_reasons_are_shown_and_its_messages_go_nowhere_on_a_guess,
    masstransits_error_and_skipped_queues_are_read_and_replayed,
    a_task_that_celery_rejected_is_shown_by_its_name_and_id,
    an_auto_delete_queue_is_not_read,
);

/// Rejects the first message without requeue, as another program would.
pub(crate) async fn reject_one(world: &World, queue: &str) {
    let request = json!({"count": 1, "ackmode": "reject_requeue_false", "encoding": "auto"});
    let taken = world.manage(Method::POST, &format!("queues/$/{queue}/get"), request).await;
    assert_eq!(taken.as_array().unwrap().len(), 1);
}

async fn with_queues(world: &World, names: &[&str]) {
    let topology = names.iter().map(|name| Queue::classic(*name));
    world.with(topology.fold(Topology::new(), Topology::queue)).await;
}

/// Has an operator's policy dead-letter these queues into `graveyard`.
async fn with_graveyard(world: &World, queues: &[&str]) {
    let graveyard = Topology::new().queue(Queue::classic("graveyard"));
    world.with(graveyard.bind("graveyard", "amq.fanout", "")).await;
    let pattern = format!("^({})$", queues.join("|"));
    world.set_policy("dead", &pattern, json!({"dead-letter-exchange": "amq.fanout"})).await;
    with_queues(world, queues).await;
}

/// The state, type and reason of each group.
async fn groups(world: &World, args: &str) -> Value {
    let groups = json_lines(world, &format!("failures {args}")).await.remove(0);
    let describe = |it: &Value| json!([it["state"], it["type"], it["reason"]]);
    groups.as_array().unwrap().iter().map(describe).collect()
}

async fn a_shared_queue_is_replayed_to_each_source_without_configure(world: &World) {
    with_graveyard(world, &["a", "b", "gone"]).await;
    for (count, queue) in ["a", "gone", "b", "a"].into_iter().enumerate() {
        world.send([with_headers(queue, &format!("{queue}{count}"), &[])]).await;
        reject_one(world, queue).await;
        world.wait_for_depth("graveyard", count + 1).await;
    }
    world.send([with_headers("graveyard", "silent", &[])]).await;
    world.delete_queue("gone").await;
    world.permit_configuring("^$").await;
    let before = world.manage(Method::GET, "definitions/$", json!({})).await;

    let graveyard = "--dead-letter-queue graveyard";
    let rejected = "the broker dead-lettered it: rejected";
    expect(world, &format!("status a {graveyard}"), 0, &["graveyard"]).await;
    expect(world, &format!("peek b {graveyard}"), 0, &[rejected, "queue  b"]).await;
    let notes = ["replayed 1 of 5", "3 that failed on other queues", "1 that do not say"];
    expect(world, &format!("replay b {graveyard}"), 0, &notes).await;
    assert_eq!(take_bodies(world, "b").await, ["b2"]);

    let notes = ["replay 2 of 4", "1 whose queue is gone", "1 that do not say"];
    expect(world, &format!("replay {graveyard} --dry-run"), 0, &notes).await;
    expect(world, &format!("replay {graveyard}"), 0, &["replayed 2 of 4"]).await;
    assert_eq!(take_bodies(world, "a").await, ["a0", "a3"]);
    assert_eq!(take_bodies(world, "graveyard").await, ["gone1", "silent"]);
    assert_eq!(world.manage(Method::GET, "definitions/$", json!({})).await, before);
}

async fn springs_reasons_are_shown_and_its_messages_go_nowhere_on_a_guess(world: &World) {
    with_queues(world, &["orders", "errors"]).await;
    let republished = |body, exchange, key, message: Option<&str>| {
        let trace = "org.example.ListenerFailed: threw\n\tat A.b(A.java:1)\n\
            Caused by: java.lang.NullPointerException\n\tat C.d(C.java:2)\n";
        let mut outgoing = with_headers(
            "errors",
            body,
            &[
                ("__TypeId__", "com.shop.Order"),
                ("x-exception-stacktrace", trace),
                ("x-original-exchange", exchange),
                ("x-original-routingKey", key),
            ],
        );
        let message = message.map_or(HeaderValue::Void, HeaderValue::from);
        outgoing.properties_mut().headers.insert("x-exception-message", message);
        outgoing
    };
    world
        .send([
            republished("by name", "", "orders", Some("no stock")),
            republished("by exchange", "shop", "order.placed", None),
            republished("another's", "", "billing", Some("no money")),
        ])
        .await;

    let errors = "orders --dead-letter-queue errors";
    let expected = json!([
        ["dead", "com.shop.Order", "java.lang.NullPointerException"],
        ["dead", "com.shop.Order", "no stock"],
    ]);
    assert_eq!(groups(world, errors).await, expected);
    expect(world, &format!("replay {errors}"), 0, &["replayed 1 of 3", "--assume-queue"]).await;
    expect(world, &format!("discard {errors} --yes"), 4, &["discarded 0 of 2"]).await;
    expect(world, &format!("replay {errors} --assume-queue"), 0, &["replayed 1 of 2"]).await;

    let replayed = world.take("orders", 2).await.remove(1);
    let envelope = replayed.envelope();
    assert_eq!((envelope.exchange(), envelope.routing_key()), ("shop", "order.placed"));
    assert!(replayed.header("__TypeId__").is_some());
    assert!(replayed.headers().all(|(name, _)| !name.starts_with("x-exception-")));
}

async fn masstransits_error_and_skipped_queues_are_read_and_replayed(world: &World) {
    with_queues(world, &["submit", "other", "submit_error", "submit_skipped"]).await;
    let fault = [
        ("MT-Reason", "fault"),
        ("MT-Fault-ExceptionType", "System.TimeoutException"),
        ("MT-Fault-Message", "The ledger is slow"),
        ("MT-Fault-MessageType", "Shop.SubmitOrder"),
        ("MT-Fault-InputAddress", "rabbitmq://localhost/shop/submit?bind=true"),
        ("MT-Fault-Timestamp", "2017-09-05T14:56:09.5841863Z"),
        ("MT-Redelivery-Count", "5"),
    ];
    let skipped = with_headers("submit_skipped", "skipped", &[("MT-Reason", "dead-letter")]);
    world.send([with_headers("submit_error", "fault", &fault), skipped]).await;

    expect(world, "failures submit", 3, &["--dead-letter-queue"]).await;
    let both = "submit --dead-letter-queue submit_error --parked-queue submit_skipped";
    let expected = json!([
        ["dead", "Shop.SubmitOrder", "System.TimeoutException: The ledger is slow"],
        ["parked", "submit_skipped", "MassTransit skipped it: no consumer took it"],
    ]);
    assert_eq!(groups(world, both).await, expected);
    expect(world, "replay other --dead-letter-queue submit_error", 4, &["other queues"]).await;
    expect(
        world,
        &format!("replay {both} --dead --parked --older-than 24h"),
        0,
        &["replayed 1 of 2"],
    )
    .await;
    expect(world, &format!("replay {both} --parked"), 0, &["replayed 1 of 1"]).await;
    for message in world.take("submit", 2).await {
        assert!(message.headers().all(|(name, _)| !name.starts_with("MT-")));
    }
}

async fn a_task_that_celery_rejected_is_shown_by_its_name_and_id(world: &World) {
    with_graveyard(world, &["celery"]).await;
    for id in ["7f3a", "9c1d"] {
        let headers = [("lang", "py"), ("task", "shop.tasks.add"), ("id", id)];
        world.send([with_headers("celery", id, &headers)]).await;
        reject_one(world, "celery").await;
    }
    world.wait_for_depth("graveyard", 2).await;

    let celery = "celery --dead-letter-queue graveyard";
    let expected = json!([["dead", "shop.tasks.add", "the broker dead-lettered it: rejected"]]);
    assert_eq!(groups(world, celery).await, expected);
    let replay = format!("replay {celery} --id 9c1d --type shop.tasks.add --newer-than 1h");
    expect(world, &replay, 0, &["replayed 1 of 2"]).await;
    assert_eq!(world.take_one("celery").await.header("id"), Some(&"9c1d".into()));
}

async fn an_auto_delete_queue_is_not_read(world: &World) {
    world.with(Topology::new().queue(Queue::classic("errors").auto_delete())).await;
    world.send_numbers("errors", 2).await;
    let peek = "peek --dead-letter-queue errors --risk-delivery-limit";
    let with_management = format!("{peek} --management {}", world.administrator_url());
    for args in [peek, &with_management] {
        expect(world, args, 5, &["auto-delete"]).await;
    }
    assert_eq!(world.depth("errors").await, 2);
}
