//! Work that a layer commits once the whole stack has answered.

use std::sync::{Arc, Mutex};

use tokio::{sync::Semaphore, time::sleep};
use tower::{
    Layer, ServiceBuilder,
    limit::{ConcurrencyLimitLayer, GlobalConcurrencyLimitLayer},
    util::BoxCloneSyncService,
};
use tower_rabbitmq::{body::BodyLayer, dedup::MemoryStore, *};

use crate::support::*;

on_both!(
    an_ordered_message_whose_commit_fails_keeps_its_place_and_runs_out_of_attempts,
    an_ack_that_is_overturned_outside_the_order_layer_is_not_recorded,
);

async fn an_ordered_message_whose_commit_fails_keeps_its_place_and_runs_out_of_attempts(
    world: &World,
) {
    let policy = RetryPolicy::fixed(3, ms(10));
    let broker = world.with(Topology::new().work_queue("q", &policy).queue("events")).await;
    let (service, mut calls) = scripted();
    world.send_numbers("q", 2).await;
    let stack = ServiceBuilder::new()
        .layer(OrderByKeyLayer::new(|_| ()))
        .layer(RetryRungLayer::new(policy));
    let consumer = consume(&broker, stack.service(service));

    for attempt in 1..=3 {
        let announced = Outcome::ack().and_publish(Outgoing::to_queue("events", "done"));
        let run = calls.next().await.answer(announced.before_ack(async { Err("a constraint")? }));
        assert_eq!(
            (text(&run), run.envelope().attempt(), run.redelivered()),
            ("0", attempt, false)
        );
    }
    assert_eq!(text(&calls.next().await.ack()), "1");
    let dead = world.take_one("q.dlq").await;
    assert_eq!(dead.envelope().error(), Some("exhausted 3 attempts: a constraint"));
    consumer.stop().await;
}

async fn an_ack_that_is_overturned_outside_the_order_layer_is_not_recorded(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(10));
    let (broker, (service, mut calls)) = (world.with_queue(&policy).await, scripted());
    world.send_numbers("q", 2).await;
    let verdicts = Arc::new(Mutex::new(Some(Outcome::retry("the audit failed"))));
    let stack = ServiceBuilder::new()
        .map_response(move |outcome: Outcome| verdicts.lock().unwrap().take().unwrap_or(outcome))
        .layer(OrderByKeyLayer::new(|_| ()))
        .layer(RetryRungLayer::new(policy))
        .layer(DedupLayer::new(MemoryStore::new()).defer_for(ms(10)));
    let consumer = consume(&broker, stack.service(service));

    for expected in ["0", "0", "1"] {
        assert_eq!(text(&calls.next().await.ack()), expected);
    }
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_limit_covers_the_commit() {
    let limits: [fn(Scripted) -> Scripted; 5] = [
        |inner| Scripted::new(ConcurrencyLimitLayer::new(1).layer(inner)),
        |inner| Scripted::new(ConcurrencyLimitByKeyLayer::new(1, |_| ()).layer(inner)),
        |inner| Scripted::new(BodyLayer::new().layer(ConcurrencyLimitLayer::new(1).layer(inner))),
        |inner| {
            let passing = from_fn(|message, next: Next| next.run(message));
            Scripted::new(passing.layer(ConcurrencyLimitLayer::new(1).layer(inner)))
        },
        |inner| {
            let by_id = OrderByKeyLayer::new(|message| message.envelope().id().to_owned());
            Scripted::new(by_id.layer(ConcurrencyLimitLayer::new(1).layer(inner)))
        },
    ];
    for (case, limit) in limits.into_iter().enumerate() {
        let (world, total) = (World::memory(), Arc::new(Mutex::new(0)));
        let broker = world.with_queue(&once()).await;
        world.send_numbers("q", 3).await;
        let stored = total.clone();
        let adds_one = from_fn(move |message: Message, next: Next| {
            let stored = stored.clone();
            async move {
                let read = *stored.lock().unwrap();
                let commit = move |outcome| async move {
                    sleep(ms(10)).await;
                    *stored.lock().unwrap() = read + 1;
                    Ok(outcome)
                };
                hooks::on_ack(next.run(message.clone()).await, &message, commit).await
            }
        });
        let _consumer =
            consume(&broker, limit(BoxCloneSyncService::new(adds_one.layer(handler(async || {})))));
        world.memory.as_ref().unwrap().settled().await;
        assert_eq!(*total.lock().unwrap(), 3, "case {case}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_comes_after_the_answer_is_dropped() {
    let (world, held) = (World::memory(), Arc::new(()));
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 1).await;
    let claim = Arc::downgrade(&held);
    let detaches = handler(move |message: Message| {
        let claim = claim.upgrade();
        tokio::spawn(async move {
            sleep(secs(1)).await;
            hooks::on_ack(Outcome::ack(), &message, async move |outcome| Ok((outcome, claim).0))
                .await
        });
        async {}
    });
    let _consumer = consume(&broker, detaches);
    eventually("the handler has run", async || Arc::strong_count(&held) == 2).await;
    eventually("its claim is dropped", async || Arc::strong_count(&held) == 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_guard_that_holds_a_message_back_frees_the_permit_inside_it() {
    let (world, permits) = (World::memory(), Arc::new(Semaphore::new(1)));
    let broker = world.with_queue(&once()).await;
    let shared = GlobalConcurrencyLimitLayer::with_semaphore(permits.clone());
    let (service, mut calls) = scripted();
    let stack =
        ServiceBuilder::new().concurrency_limit(1).layer(DrainGuardLayer::new()).layer(shared);
    let _consumer = consume(&broker, stack.service(service));
    world
        .send([Outgoing::to_queue("q", "0"), Outgoing::to_queue("q", "1").time_to_live(secs(2))])
        .await;

    let slow = calls.next().await;
    sleep(secs(3)).await;
    slow.ack();
    world.wait_for_depth("q.dlq", 1).await;
    assert_eq!(permits.available_permits(), 1);
}
