//! Bindings, priorities and removals, the same on both transports.

use tower_rabbitmq::{topology::Binding, *};

use crate::support::*;

on_both!(
    a_headers_exchange_compares_all_or_any_arguments,
    exchanges_pass_a_message_on_once_even_in_a_loop,
    what_is_removed_is_gone_and_is_not_declared_again,
    a_purge_leaves_what_consumers_hold,
    a_removal_that_is_refused_forgets_nothing,
    verify_names_a_missing_exchange,
    messages_of_a_higher_priority_come_first,
    a_consumer_of_a_lower_priority_gets_only_the_overflow,
    an_exclusive_consumer_is_the_only_one,
);

async fn bodies(world: &World, queue: &str, count: usize) -> String {
    world.take(queue, count).await.iter().map(text).collect()
}

fn classic(names: &[&str]) -> Topology {
    names.iter().fold(Topology::new(), |topology, name| topology.queue(Queue::classic(*name)))
}

async fn a_headers_exchange_compares_all_or_any_arguments(world: &World) {
    let binding = |queue| {
        Binding::queue(queue, "docs")
            .argument("kind", "pdf")
            .argument("pages", 2_i32)
            .argument("x-note", "ignored")
    };
    let topology = classic(&["all", "any"])
        .exchange(Exchange::headers("docs"))
        .binding(binding("all"))
        .binding(binding("any").argument("x-match", "any"));
    let broker = world.with(topology).await;
    let document = |body| Outgoing::to_exchange("docs", "", body);
    world
        .send([
            document("a").header("kind", "pdf").header("pages", 2_i64),
            document("b").header("kind", "pdf"),
        ])
        .await;

    let neither =
        broker.publisher().send(document("c").header("kind", "png").header("pages", "2")).await;
    assert_eq!(neither.unwrap_err().kind(), PublishErrorKind::Unroutable);
    assert_eq!((&*bodies(world, "all", 1).await, &*bodies(world, "any", 2).await), ("a", "ab"));
}

async fn exchanges_pass_a_message_on_once_even_in_a_loop(world: &World) {
    let link = Binding::exchange("orders", "shop").key("order.*");
    let topology = classic(&["q"])
        .exchange(Exchange::topic("shop"))
        .exchange(Exchange::fanout("orders"))
        .binding(link.clone())
        .binding(Binding::exchange("shop", "orders"))
        .bind("q", "orders", "");
    let broker = world.with(topology).await;
    let send = async |key| broker.publisher().send(Outgoing::to_exchange("shop", key, key)).await;
    send("order.placed").await.unwrap();
    send("user.left").await.unwrap_err();
    broker.unbind(link).await.unwrap();
    send("order.paid").await.unwrap_err();
    assert_eq!(bodies(world, "q", 1).await, "order.placed");
}

async fn what_is_removed_is_gone_and_is_not_declared_again(world: &World) {
    let unbound = || Binding::queue("stays", "kept");
    let topology = classic(&["goes", "stays"])
        .exchange(Exchange::headers("kept"))
        .exchange(Exchange::direct("deleted"))
        .bind("stays", "deleted", "")
        .binding(unbound().argument("a", 1).argument("b", 2))
        .binding(unbound().argument("c", 3));
    let broker = world.with(topology).await;
    world.send_numbers("goes", 2).await;
    for messages in [2, 0] {
        assert_eq!(broker.delete_queue("goes").await.unwrap(), messages);
        broker.delete_exchange("deleted").await.unwrap();
        broker.unbind(unbound().argument("b", 2).argument("a", 1)).await.unwrap();
    }

    // A consumer that finds its queue missing has the broker declare again all that it remembers.
    let consumer = start(&broker, Consumer::new(&broker, "stays"), handler(|| async {}));
    broker.subscribed().await.unwrap();
    let mut events = broker.events();
    world.delete_queue("stays").await;
    next_event(&mut events, |event| matches!(event, Event::Resubscribed { .. })).await;

    assert_eq!(world.status("goes").await, None);
    let is_routed = async |message| broker.publisher().send(message).await.is_ok();
    assert!(!is_routed(Outgoing::to_exchange("deleted", "", "")).await);
    assert!(!is_routed(Outgoing::to_exchange("kept", "", "").header("a", 1).header("b", 2)).await);
    assert!(is_routed(Outgoing::to_exchange("kept", "", "").header("c", 3)).await);
    consumer.stop().await;
}

async fn a_purge_leaves_what_consumers_hold(world: &World) {
    let broker = world.with(Topology::new().queue("q")).await;
    world.send_numbers("q", 4).await;
    let (service, mut calls) = scripted();
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(1), service);
    let call = calls.next().await;
    assert_eq!(broker.purge_queue("q").await.unwrap(), 3);
    call.answer(Outcome::requeue());
    assert_eq!(text(&calls.next().await.ack()), "0");

    assert_eq!(broker.purge_queue("missing").await.unwrap_err().kind(), ErrorKind::NotFound);
    for name in ["", &"x".repeat(256)] {
        assert_eq!(broker.purge_queue(name).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(broker.delete_queue(name).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    consumer.stop().await;
}

async fn a_removal_that_is_refused_forgets_nothing(world: &World) {
    let broker = world.with(Topology::new().queue(Queue::classic("q").auto_delete())).await;
    world.refuse_access(tower_rabbitmq::memory::Access::Configure, "q").await;
    // On RabbitMQ a channel remembers what it was allowed, and this refusal closes it.
    broker.purge_queue("missing").await.unwrap_err();

    let refusal = broker.delete_queue("q").await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::AccessRefused, "{refusal}");
    // The broker declares it again only if it still knows of it.
    let mut events = broker.events();
    world.refuse_access(tower_rabbitmq::memory::Access::Configure, "other").await;
    world
        .memory
        .iter()
        .for_each(|it| it.refuse_access(tower_rabbitmq::memory::Access::Configure, "q", false));
    world.delete_queue("q").await;
    let is_back =
        |event: &Event| matches!(event, Event::Reconnected { role: ConnectionRole::Consuming, .. });
    let cutting = async {
        loop {
            world.cut_connections().await;
            tokio::time::sleep(secs(1)).await;
        }
    };
    tokio::select! { biased; _ = next_event(&mut events, is_back) => {}, () = cutting => {} }
    assert!(broker.queue_status("q").await.unwrap().is_some());
}

async fn verify_names_a_missing_exchange(world: &World) {
    let there = Topology::new()
        .exchange(Exchange::topic("there"))
        .exchange(Exchange::headers("amq.headers"));
    let broker = world.with(Topology::new().exchange(Exchange::topic("there"))).await;
    broker.verify(&there).await.unwrap();
    for _ in 0..2 {
        let fault =
            broker.verify(there.clone().exchange(Exchange::topic("gone"))).await.unwrap_err();
        assert_eq!(fault.to_string(), r#"these exchanges do not exist: ["gone"]"#);
    }
}

async fn messages_of_a_higher_priority_come_first(world: &World) {
    let quorum = if world.is_before_4().await { "abcde" } else { "bcade" };
    let queues = [
        (Queue::classic("ranked").argument("x-max-priority", 7), "cdbea"),
        (Queue::classic("plain"), "abcde"),
        (Queue::quorum("replicated"), quorum),
    ];
    for (queue, order) in queues {
        world.with(Topology::new().queue(queue.clone())).await;
        let priorities = [("a", 0), ("b", 5), ("c", 7), ("d", 9), ("e", 1)];
        world
            .send(
                priorities.map(|(body, priority)| {
                    Outgoing::to_queue(queue.name(), body).priority(priority)
                }),
            )
            .await;
        assert_eq!(bodies(world, queue.name(), 5).await, order, "{}", queue.name());
    }
}

async fn a_consumer_of_a_lower_priority_gets_only_the_overflow(world: &World) {
    for queue in [Queue::classic("plain"), Queue::quorum("replicated")] {
        let broker = world.with(Topology::new().queue(queue.clone())).await;
        let (spare, mut spare_calls) = scripted();
        let (main, mut main_calls) = scripted();
        let _spare = start(&broker, Consumer::new(&broker, queue.name()).priority(-1), spare);
        broker.subscribed().await.unwrap();
        let _main = start(&broker, Consumer::new(&broker, queue.name()).prefetch(2), main);
        broker.subscribed().await.unwrap();

        world.send_numbers(queue.name(), 3).await;
        assert_eq!(text(&spare_calls.next().await.ack()), "2");
        main_calls.take(2).await.into_iter().for_each(|call| drop(call.ack()));
        broker.close().await.unwrap();
    }
}

async fn an_exclusive_consumer_is_the_only_one(world: &World) {
    let broker = world.with(classic(&["q"]).queue("replicated")).await;
    let (service, mut calls) = scripted();
    let only = Consumer::new(&broker, "q").exclusive(true);
    let handle = only.handle();
    let only = start(&broker, only, service);
    broker.subscribed().await.unwrap();
    assert_eq!(handle.set_prefetch(1).unwrap_err().kind(), ErrorKind::Conflict);

    let refusal = async |queue, is_exclusive| {
        let other = world.connect(Shutdown::new()).await;
        Consumer::new(&other, queue)
            .exclusive(is_exclusive)
            .run(handler(|| async {}))
            .await
            .unwrap_err()
            .to_string()
    };
    assert!(refusal("q", false).await.ends_with("in exclusive use"));
    assert!(refusal("q", true).await.ends_with("in exclusive use"));
    assert!(refusal("replicated", true).await.contains("single active consumer"));
    world.send_numbers("q", 1).await;
    calls.next().await.ack();
    only.stop().await;
}

#[tokio::test(start_paused = true)]
async fn an_exclusive_consumer_that_was_displaced_waits_for_its_turn() {
    let world = World::memory();
    let broker = world.with(classic(&["q"])).await;
    let (service, mut calls) = scripted();
    let _displaced = start(&broker, Consumer::new(&broker, "q").exclusive(true), service);
    broker.subscribed().await.unwrap();

    world.cut_connections().await;
    let other = consume(&world.connect(Shutdown::new()).await, handler(|| async {}));
    degraded_with(&Health::new(&broker), &["in exclusive use"]).await;
    other.stop().await;
    world.send_numbers("q", 1).await;
    calls.next().await.ack();
}
