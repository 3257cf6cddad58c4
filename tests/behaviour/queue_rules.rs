//! What a queue's arguments and a login's permissions do, the same on both transports.

use tower_rabbitmq::{
    memory::{Access, Overflow},
    *,
};

use crate::support::*;

on_both!(
    a_full_queue_drops_its_oldest_or_refuses_the_newest,
    a_policy_limits_a_queue_that_exists,
    a_message_is_given_up_one_return_past_its_delivery_limit,
    an_exclusive_queue_is_locked_and_goes_with_its_connection,
    an_auto_delete_queue_goes_with_its_last_consumer,
    each_permission_refuses_what_needs_it,
    a_full_classic_queue_drops_a_dead_letter_and_a_quorum_queue_keeps_it,
);

async fn a_full_queue_drops_its_oldest_or_refuses_the_newest(world: &World) {
    for (argument, limit) in [("x-max-length", 2), ("x-max-length-bytes", 8)] {
        for (overflow, kept) in
            [("drop-head", ["bbbb", "cccc"]), ("reject-publish", ["aaaa", "bbbb"])]
        {
            let queue =
                Queue::classic("q").argument(argument, limit).argument("x-overflow", overflow);
            let broker = world.with(Topology::new().queue(queue)).await;
            for body in ["aaaa", "bbbb", "cccc"] {
                let sent = broker.publisher().send(Outgoing::to_queue("q", body)).await;
                assert_eq!(sent.is_err(), (overflow, body) == ("reject-publish", "cccc"));
            }
            assert_eq!(world.take("q", 2).await.iter().map(text).collect::<Vec<_>>(), kept);
            world.delete_queue("q").await;
        }
    }
}

async fn a_policy_limits_a_queue_that_exists(world: &World) {
    let broker = world.with(Topology::new().queue(Queue::classic("q"))).await;
    match &world.memory {
        Some(memory) => memory.limit_length("q", 2, Overflow::RejectPublish),
        None => {
            let definition = serde_json::json!({"max-length": 2, "overflow": "reject-publish"});
            let policy = serde_json::json!({"pattern": "^q$", "definition": definition});
            world.manage(reqwest::Method::PUT, "policies/$/short", policy).await;
        }
    }
    world.fill("q").await;
    let refusal = broker.publisher().send(Outgoing::to_queue("q", "more")).await.unwrap_err();
    assert_eq!((refusal.kind(), world.depth("q").await), (PublishErrorKind::Nacked, 2));
}

async fn a_message_is_given_up_one_return_past_its_delivery_limit(world: &World) {
    for limit in [0, 2] {
        let queue = Queue::quorum("q").argument("x-delivery-limit", limit as i32);
        let broker = world.with(Topology::new().work_queue(queue, &once())).await;
        world.send_numbers("q", 1).await;
        world.crash_with("q", 1, limit).await;

        if limit == 0 {
            let (service, mut calls) = scripted();
            let consumer = consume(&broker, service);
            calls.next().await;
            consumer.task.abort();
        } else {
            world.look_at("q").await;
        }
        assert_eq!(text(&world.take_one("q.dlq").await), "0");
        world.delete_queue("q").await;
    }
}

async fn an_exclusive_queue_is_locked_and_goes_with_its_connection(world: &World) {
    let topology = Topology::new().queue(Queue::classic("q").exclusive());
    let owner = world.with(topology.clone()).await;
    let other = world.observer().await;
    let refusal = other.declare(topology).await.unwrap_err();
    assert!(refusal.to_string().contains("RESOURCE_LOCKED"), "{refusal}");
    assert_eq!(other.queue_status("q").await.unwrap_err().kind(), ErrorKind::Conflict);
    world.send_numbers("q", 1).await;

    owner.close().await.unwrap();
    eventually("it is gone", async || matches!(other.queue_status("q").await, Ok(None))).await;
}

async fn an_auto_delete_queue_goes_with_its_last_consumer(world: &World) {
    world.with(Topology::new().queue(Queue::classic("q").auto_delete())).await;
    let mut consumers = Vec::new();
    for _ in 0..2 {
        let broker = world.connect(Shutdown::new()).await;
        consumers.push(consume(&broker, handler(|| async {})));
        broker.subscribed().await.unwrap();
    }
    consumers.pop().unwrap().stop().await;
    assert_eq!(world.status("q").await.unwrap().consumers, 1);
    consumers.pop().unwrap().stop().await;
    eventually("it is gone", async || world.status("q").await.is_none()).await;
}

async fn each_permission_refuses_what_needs_it(world: &World) {
    world.with(Topology::new().queue("q").exchange(Exchange::topic("shop"))).await;
    let is_refused = |error: Error| error.kind() == ErrorKind::AccessRefused;

    world.refuse_access(Access::Configure, "new").await;
    let broker = world.connect(Shutdown::new()).await;
    assert!(broker.declare(Topology::new().queue("new")).await.is_err_and(is_refused));

    world.refuse_access(Access::Read, "shop").await;
    assert!(broker.declare(Topology::new().bind("q", "shop", "#")).await.is_err_and(is_refused));

    world.refuse_access(Access::Write, "amq.default").await;
    let refusal = broker.publisher().send(Outgoing::to_queue("q", "body")).await.unwrap_err();
    assert!(refusal.to_string().contains("ACCESS_REFUSED"), "{refusal}");
    assert_eq!(refusal.kind(), PublishErrorKind::NotSent);

    world.refuse_access(Access::Read, "q").await;
    assert!(Consumer::new(&broker, "q").run(handler(|| async {})).await.is_err_and(is_refused));
}

async fn a_full_classic_queue_drops_a_dead_letter_and_a_quorum_queue_keeps_it(world: &World) {
    for (kind, extra) in [("classic", 0), ("quorum", 1)] {
        let expiring = Queue::classic(format!("to-{kind}"))
            .argument("x-message-ttl", 0)
            .argument("x-dead-letter-exchange", "amq.fanout");
        let witness = format!("witness-{kind}");
        let topology = Topology::new()
            .queue(capped(kind, 1).argument("x-queue-type", kind))
            .queue(Queue::classic(&witness))
            .queue(expiring)
            .bind(kind, "amq.fanout", "")
            .bind(&witness, "amq.fanout", "");
        world.with(topology).await;
        let full = world.fill(kind).await;
        world.send_numbers(&format!("to-{kind}"), 1).await;
        world.wait_for_depth(&witness, 1).await;
        world.wait_for_depth(kind, full + extra).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_cut_loses_the_acks_on_their_way_and_a_clean_close_does_not() {
    for is_cut in [false, true] {
        let world = World::memory();
        let memory = world.memory.clone().unwrap();
        let broker = world.with_queue(&once()).await;
        world.send_numbers("q", 1).await;
        memory.delay_acks(secs(60));
        let (service, mut calls) = scripted();
        let consumer = consume(&broker, service);
        calls.next().await.ack().settlement().await;
        assert_eq!(memory.unacked("q"), 1);

        if is_cut {
            memory.cut_connections();
        }
        consumer.task.abort();
        assert_eq!(world.resting_depth("q").await, usize::from(is_cut));
    }
}

#[tokio::test(start_paused = true)]
async fn a_killed_process_never_comes_back_and_the_others_stay() {
    let memory = MemoryBroker::new();
    let connect = async |name| {
        Broker::builder(memory.url()).name(name).connect(&Shutdown::new()).await.unwrap()
    };
    let killed = connect("one").await;
    let _other = connect("other").await;
    memory.kill("one");
    let _successor = connect("one").await;

    assert!(tokio::time::timeout(secs(3600), killed.queue_status("q")).await.is_err());
    assert_eq!(memory.connections(), 4);
}
