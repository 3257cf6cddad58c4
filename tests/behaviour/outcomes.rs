//! What an outcome can ask for beyond its verdict, and what a layer learns afterwards.

use tokio::sync::{mpsc, oneshot};
use tower::ServiceBuilder;
use tower_rabbitmq::{settle::Settlement, *};

use crate::support::*;

on_both!(
    publishes_are_confirmed_in_order_before_the_ack,
    a_second_run_publishes_the_same_ids_and_another_queue_does_not,
    an_invalid_publish_is_dead_lettered_as_the_layer_says_wherever_that_stands,
    only_a_messages_last_run_publishes,
    a_publish_that_is_not_mandatory_may_go_nowhere,
    an_ordered_key_waits_for_its_publish,
    work_before_the_ack_follows_the_confirm_and_can_fail_the_message,
    a_layer_learns_how_each_delivery_ended,
    changed_properties_reach_the_handler_and_no_copy,
    parking_has_redaction_and_a_hook,
    a_batchs_work_before_the_ack_holds_back_every_member,
    work_before_an_ordered_ack_that_fails_is_retried_in_place,
);

async fn with_next(world: &World, policy: &RetryPolicy) -> Broker {
    world.with(Topology::new().work_queue("q", policy).queue("next")).await
}

fn next(body: &str) -> Outgoing {
    Outgoing::to_queue("next", body)
}

async fn publishes_are_confirmed_in_order_before_the_ack(world: &World) {
    let queue = world.unique("q");
    let broker =
        world.with(Topology::new().queue(&queue).queue("next").queue(capped("full", 1))).await;
    world.send([Outgoing::to_queue("full", "in the way")]).await;
    world.send([Outgoing::to_queue(&queue, "body").id("cause").correlation_id("talk")]).await;
    let (service, mut calls) = scripted();
    let consumer = start(&broker, Consumer::new(&broker, &queue), service);

    let outcome = Outcome::ack()
        .and_publish(next("first"))
        .and_publish(Outgoing::to_queue("full", "second"))
        .and_publish(next("third").id("chosen"));
    let message = calls.next().await.answer(outcome);
    let refusals = || metric("acemq_messages_set_aside_failed", &[&queue]);
    eventually("the second is refused again", async || refusals() >= 2.0).await;
    assert!(!message.is_withdrawn() && world.depth("next").await == 1);

    world.take_only_the_first("full").await;
    assert_eq!(message.settlement().await, Settlement::Acked);
    let published = world.take("next", 2).await;
    assert_eq!(published.iter().map(text).collect::<Vec<_>>(), ["first", "third"]);
    let envelope = published[1].envelope();
    assert_eq!((envelope.id(), envelope.causation_id()), ("chosen", Some("cause")));
    assert_eq!(envelope.correlation_id(), "talk");
    consumer.stop().await;
    calls.assert_none();
}

async fn a_second_run_publishes_the_same_ids_and_another_queue_does_not(world: &World) {
    let broker = world.with(Topology::new().queue("q").queue("other").queue("next")).await;
    let twice = handler(|| async { Outcome::ack().and_publish(next("a")).and_publish(next("b")) });
    let _consumers =
        ["q", "other"].map(|queue| start(&broker, Consumer::new(&broker, queue), twice.clone()));

    let mut ids = Vec::new();
    for queue in ["q", "q", "other"] {
        world.send([Outgoing::to_queue(queue, "body").id("same")]).await;
        let published = world.take("next", 2).await;
        ids.extend(published.iter().map(|it| it.envelope().id().to_owned()));
    }
    assert_eq!(ids[0..2], ids[2..4]);
    assert_eq!(std::collections::BTreeSet::from_iter(ids).len(), 4);
}

async fn an_invalid_publish_is_dead_lettered_as_the_layer_says_wherever_that_stands(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(1));
    let broker = world.with(Topology::new().queue("q").queue("graveyard")).await;
    let dead_letter = DeadLetterLayer::new()
        .destination(Destination::Queue("graveyard".into()))
        .redact(|reason| reason.replace("secret", "…"));
    let retry = RetryRungLayer::new(policy);
    let (service, mut calls) = scripted();
    let router = Router::new()
        .by_type(
            "usual",
            ServiceBuilder::new().layer(&dead_letter).layer(&retry).service(service.clone()),
        )
        .by_type(
            "swapped",
            ServiceBuilder::new().layer(&retry).layer(&dead_letter).service(service),
        );
    let consumer = consume(&broker, router);

    for order in ["usual", "swapped"] {
        world.send([Outgoing::to_queue("q", "body").message_type(order)]).await;
        calls
            .next()
            .await
            .answer(Outcome::ack().and_publish(next("hop").header("x-acemq-secret", 1)));
        let dead = world.take_one("graveyard").await;
        let reason = dead.envelope().error().unwrap();
        assert!(reason.contains("x-acemq-…") && reason.ends_with("is reserved"), "{reason}");
    }
    consumer.stop().await;
    calls.assert_none();
}

async fn only_a_messages_last_run_publishes(world: &World) {
    let policy = RetryPolicy::fixed(3, ms(1));
    let (broker, (service, mut calls)) = (with_next(world, &policy).await, scripted());
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, full_stack(policy, 1, service));

    let overturned = Outcome::ack().and_publish(next("overturned")).with_verdict(Verdict::Retry);
    assert!(overturned.publishes().is_empty());
    for outcome in [Outcome::defer(), Outcome::requeue(), Outcome::retry("no"), overturned] {
        calls.next().await.answer(outcome.and_publish(next("too soon")));
    }
    let last = Outcome::retry("no")
        .and_publish(Outgoing::to_queue("nowhere", "skipped"))
        .and_publish(next("last"));
    calls.next().await.answer(last);

    assert_eq!(world.take_one("q.dlq").await.envelope().error(), Some("exhausted 3 attempts: no"));
    assert_eq!(text(&world.take_one("next").await), "last");
    consumer.stop().await;
}

async fn a_publish_that_is_not_mandatory_may_go_nowhere(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, service);
    let reply = Outgoing::to_queue("gone", "reply").mandatory(false);
    let message = calls.next().await.answer(Outcome::ack().and_publish(reply));
    assert_eq!(message.settlement().await, Settlement::Acked);
    consumer.stop().await;
}

async fn an_ordered_key_waits_for_its_publish(world: &World) {
    let queue = world.unique("q");
    let (broker, (service, mut calls)) =
        (world.with(Topology::new().queue(&queue)).await, scripted());
    world.send_numbers(&queue, 2).await;
    let stack = ServiceBuilder::new().layer(OrderByKeyLayer::new(|_| ())).service(full_stack(
        RetryPolicy::fixed(3, ms(1)),
        5,
        service,
    ));
    let consumer = start(&broker, Consumer::new(&broker, &queue), stack);

    calls.next().await.answer(Outcome::ack().and_publish(next("0")));
    let refusals = || metric("acemq_messages_set_aside_failed", &[&queue]);
    eventually("it is sent again", async || refusals() >= 2.0).await;
    calls.assert_none();

    broker.declare(Topology::new().queue("next")).await.unwrap();
    calls.next().await.answer(Outcome::ack().and_publish(next("1")));
    assert_eq!(world.take("next", 2).await.iter().map(text).collect::<Vec<_>>(), ["0", "1"]);
    consumer.stop().await;
}

async fn work_before_the_ack_follows_the_confirm_and_can_fail_the_message(world: &World) {
    let (broker, (service, mut calls)) = (with_next(world, &once()).await, scripted());
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, full_stack(once(), 1, service));

    let (reached, has_reached) = oneshot::channel();
    let (fail, failure) = oneshot::channel::<&str>();
    let work = async move {
        reached.send(()).unwrap();
        panic!("{}", failure.await.unwrap());
    };
    let message =
        calls.next().await.answer(Outcome::ack().and_publish(next("hop")).before_ack(work));
    has_reached.await.unwrap();
    assert!(!message.is_withdrawn() && world.depth("next").await == 1);

    fail.send("no record").unwrap();
    let dead = world.take_one("q.dlq").await;
    assert_eq!(dead.envelope().error(), Some("exhausted 1 attempt: panicked: no record"));
    consumer.stop().await;
}

async fn a_layer_learns_how_each_delivery_ended(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, service);

    let cut = calls.next().await;
    world.cut_connections().await;
    assert_eq!(cut.settlement().await, Settlement::Lost);
    cut.ack();
    let requeued = calls.next().await.answer(Outcome::requeue());
    assert_eq!(requeued.settlement().await, Settlement::HandedBack);
    let deferred = calls.next().await.answer(Outcome::defer());
    assert_eq!(deferred.settlement().await, Settlement::Forwarded);
    assert_eq!(calls.next().await.ack().settlement().await, Settlement::Acked);
    consumer.stop().await;
}

async fn changed_properties_reach_the_handler_and_no_copy(world: &World) {
    #[derive(Clone)]
    struct Note(&'static str);

    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send([Outgoing::to_queue("q", "body").header("secret", "sealed")]).await;
    let open = from_fn(async |mut message: Message, next: Next| {
        message.properties_mut().headers.extend([("secret", "open"), ("x-acemq-type", "opened")]);
        let outcome = next.run(message).await;
        let Note(note) = outcome.extensions().get::<Note>().unwrap().clone();
        outcome.with_reason(note)
    });
    let consumer = consume(&broker, ServiceBuilder::new().layer(open).service(service));

    let mut outcome = Outcome::reject("no");
    outcome.extensions_mut().insert(Note("from further in"));
    let seen = calls.next().await.answer(outcome);
    assert_eq!(
        (seen.header("secret"), seen.envelope().message_type()),
        (Some(&"open".into()), "opened")
    );
    let dead = world.take_one("q.dlq").await;
    assert_eq!(
        (dead.header("secret"), dead.envelope().message_type()),
        (Some(&"sealed".into()), "q")
    );
    assert_eq!(dead.envelope().error(), Some("from further in"));
    consumer.stop().await;
}

async fn parking_has_redaction_and_a_hook(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (inspected, mut reasons) = mpsc::unbounded_channel();
    let park = ParkLayer::new()
        .max_body_size(9)
        .redact(|reason| reason.replace(|c: char| c.is_ascii_digit(), "#"))
        .inspect(move |_, outcome| inspected.send(outcome.reason()).unwrap());
    let quotes = handler(|body: String| async { Outcome::park(body) });
    let consumer = consume(&broker, ServiceBuilder::new().layer(park).service(quotes));

    for (body, reason) in [
        ("card-4242", "the handler parked it: card-####"),
        ("far too long", "the body has ## bytes, over the limit of #"),
    ] {
        world.send([Outgoing::to_queue("q", body)]).await;
        assert_eq!(world.take_one("q.parked").await.envelope().error(), Some(reason));
        assert_eq!(reasons.recv().await.unwrap(), reason);
    }
    consumer.stop().await;
}

async fn a_batchs_work_before_the_ack_holds_back_every_member(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 3).await;
    let fails = batch(|_: Vec<Bytes>| async {
        Outcome::ack().before_ack(async { Err("no commit".into()) })
    });
    let consumer = consume(&broker, fails.max_size(3).max_wait(secs(60)));
    for dead in world.take("q.dlq", 3).await {
        assert_eq!(dead.envelope().error(), Some("exhausted 1 attempt: no commit"));
    }
    consumer.stop().await;
}

async fn work_before_an_ordered_ack_that_fails_is_retried_in_place(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(1));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    world.send_numbers("q", 2).await;
    let stack = ServiceBuilder::new()
        .layer(OrderByKeyLayer::new(|_| ()))
        .service(full_stack(policy, 1, service));
    let consumer = consume(&broker, stack);
    for attempt in 1..=2 {
        let failed =
            calls.next().await.answer(Outcome::ack().before_ack(async { Err("no".into()) }));
        assert_eq!((text(&failed), failed.envelope().attempt()), ("0", attempt));
    }
    assert_eq!(text(&calls.next().await.ack()), "1");
    assert_eq!(world.take_one("q.dlq").await.envelope().error(), Some("exhausted 2 attempts: no"));
    consumer.stop().await;
}

#[test]
fn a_derived_id_does_not_depend_on_what_goes_elsewhere() {
    let message = Message::builder().id("cause").build();
    let id_of_the_last = |outcome| {
        let plan = tower_rabbitmq_layers::driver::Plan::of(outcome, &message);
        let (_, _, properties, _) = plan.publishes().last().unwrap().clone().into_parts().unwrap();
        properties.message_id.unwrap()
    };
    let after_another = Outcome::ack().and_publish(Outgoing::to_queue("other", "a"));
    assert_eq!(
        id_of_the_last(after_another.and_publish(next("b"))),
        id_of_the_last(Outcome::ack().and_publish(next("b")))
    );
}
