//! A stack's result follows from what its layers say, in any order and with any error type.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::sync::{Semaphore, mpsc};
use tower::{ServiceBuilder, ServiceExt, limit::ConcurrencyLimit};
use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    a_breaker_sees_an_outage_under_anyhow,
    a_breaker_defers_an_outage_that_comes_after_the_stack_has_acked,
    a_breaker_outside_the_dead_letter_layer_dead_letters_no_outage,
    an_inner_retry_layer_that_gives_up_is_final,
    a_layer_that_hangs_costs_attempts_whatever_ran_before,
    a_timeout_that_nothing_marked_is_deferred_ten_times,
    a_parked_reason_holds_none_of_the_bodys_values,
    a_consumer_that_loses_its_channel_passes_a_shared_permit_on,
);

fn breaker() -> CircuitBreakerLayer {
    CircuitBreakerLayer::new(|outcome| outcome.find_error::<io::Error>().is_some()).open_for(ms(20))
}

fn outage() -> io::Error {
    io::ErrorKind::ConnectionRefused.into()
}

async fn a_breaker_sees_an_outage_under_anyhow(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 10).await;
    let runs = Arc::new(AtomicUsize::new(0));
    let (served, mut all_served) = mpsc::unbounded_channel();
    let call = move || async move {
        if runs.fetch_add(1, SeqCst) < 20 {
            Err(outage())?;
        }
        anyhow::Ok(served.send(())?)
    };
    let stack = ServiceBuilder::new().layer(breaker()).service(handler(call));
    let consumer = consume(&broker, full_stack(once(), 2, stack));

    tokio::select! {
        () = eventually("all are served", async || all_served.len() == 10) => {}
        () = world.wait_for_depth("q.dlq", 10) => panic!("the outage was dead-lettered"),
    }
    consumer.stop().await;
    all_served.close();
    assert_eq!(world.depth("q.dlq").await, 0);
}

#[tokio::test]
async fn an_error_is_found_under_anyhow_wherever_it_is_returned() {
    fn fails() -> anyhow::Result<()> {
        Err(outage())?
    }
    async fn is_found(stack: impl Stack) -> bool {
        let message = Message::builder().build();
        let outcome = Outcome::from_result(stack.oneshot(message.clone()).await, &message);
        outcome.find_error::<io::Error>().is_some()
    }
    let in_a_layer = from_fn(|_: Message, _: Next| async { fails() });
    let bare = tower::service_fn(|_: Message| async { fails() });

    assert!(is_found(handler(|| async { fails() })).await);
    assert!(is_found(handler(|| async { Ok::<_, BoxError>(fails()) })).await);
    assert!(is_found(ServiceBuilder::new().layer(in_a_layer).service(handler(|| async {}))).await);
    assert!(is_found(batch(|_: Vec<Bytes>| async { fails() }).max_size(1)).await);
    assert!(is_found(batch(|_: Vec<Bytes>| async { vec![fails()] }).max_size(1)).await);
    assert!(is_found(ServiceBuilder::new().layer(breaker()).service(bare)).await);
    assert!(is_found(Router::new().fallback(bare)).await);
}

async fn a_breaker_outside_the_dead_letter_layer_dead_letters_no_outage(world: &World) {
    let broker = world.with(Topology::new().queue("q").queue("graveyard")).await;
    for attempts in [None, Some(1), Some(3)] {
        let (service, mut calls) = scripted();
        let (inspected, mut dead_letters) = mpsc::unbounded_channel();
        let dead_letter = DeadLetterLayer::new()
            .destination(Destination::Queue("graveyard".into()))
            .inspect(move |_, outcome| inspected.send(outcome.reason()).unwrap());
        let retry = attempts.map(|it| RetryRungLayer::new(RetryPolicy::fixed(it, secs(3600))));
        let stack = ServiceBuilder::new()
            .layer(breaker())
            .layer(dead_letter)
            .option_layer(retry)
            .service(service);
        let consumer = consume(&broker, stack);
        world.send_numbers("q", 1).await;

        for _ in 0..3 {
            assert_eq!(calls.next().await.fail(outage()).envelope().attempt(), 1);
        }
        calls.next().await.fail(fatal("its own fault"));
        world.take_one("graveyard").await;
        assert!(dead_letters.recv().await.unwrap().ends_with("its own fault"));
        assert!(dead_letters.is_empty());
        consumer.task.abort();
        assert_eq!(world.resting_depth("q").await, 0);
    }
}

async fn an_inner_retry_layer_that_gives_up_is_final(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 1).await;
    let route = ServiceBuilder::new()
        .layer(RetryRungLayer::new(once()))
        .service(handler(|| async { Err::<(), _>("no") }));
    let stack = full_stack(RetryPolicy::fixed(6, ms(1)), 1, Router::new().fallback(route));
    let consumer = consume(&broker, stack);

    let dead = world.take_one("q.dlq").await;
    assert_eq!(dead.envelope().error(), Some("exhausted 1 attempt: no"));
    assert_eq!(dead.envelope().attempt(), 1);
    consumer.stop().await;
}

async fn a_layer_that_hangs_costs_attempts_whatever_ran_before(world: &World) {
    let broker = world.with_queue(&once()).await;
    let hangs = Arc::new(AtomicUsize::new(0));
    let counted = hangs.clone();
    let hang_on_one = from_fn(move |message: Message, next: Next| {
        let counted = counted.clone();
        async move {
            if text(&message) == "1" {
                assert!(counted.fetch_add(1, SeqCst) < 2, "a hang was not charged");
                std::future::pending::<()>().await;
            }
            next.run(message).await
        }
    });
    let stack =
        ServiceBuilder::new().timeout(ms(200)).layer(hang_on_one).service(handler(|| async {}));
    world.send_numbers("q", 2).await;
    let consumer = consume(&broker, full_stack(RetryPolicy::fixed(2, ms(1)), 1, stack));

    let dead = world.take_one("q.dlq").await;
    assert_eq!(dead.envelope().error(), Some("exhausted 2 attempts: request timed out"));
    assert_eq!(hangs.load(SeqCst), 2);
    consumer.stop().await;
}

async fn a_timeout_that_nothing_marked_is_deferred_ten_times(world: &World) {
    world.with_queue(&once()).await;
    for is_ordered in [false, true] {
        let broker = world.connect(Shutdown::new()).await;
        let hangs = Arc::new(AtomicUsize::new(0));
        let counted = hangs.clone();
        let unmarked = tower::service_fn(move |_: Message| {
            assert!(counted.fetch_add(1, SeqCst) < 12, "it is deferred without end");
            std::future::pending::<Result<(), BoxError>>()
        });
        let router = Router::new().by_type("marked", handler(|| async {})).fallback(unmarked);
        let stack = ServiceBuilder::new()
            .option_layer(is_ordered.then(|| OrderByKeyLayer::new(|_| ())))
            .map_response(|outcome: Outcome| match outcome.verdict() {
                Verdict::Defer => outcome.with_delay(ms(1)),
                _ => outcome,
            })
            .layer(RetryRungLayer::new(RetryPolicy::fixed(2, ms(1))))
            .timeout(ms(200))
            .service(router);
        let first = Outgoing::to_queue("q", "first").message_type("marked");
        world.send([first, Outgoing::to_queue("q", "hangs")]).await;
        let consumer = consume(&broker, stack);

        let dead = world.take_one("q.dlq").await;
        assert_eq!(dead.envelope().error(), Some("exhausted 2 attempts: request timed out"));
        assert_eq!(hangs.load(SeqCst), 10 + 2);
        consumer.stop().await;
    }
}

async fn a_parked_reason_holds_none_of_the_bodys_values(world: &World) {
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    #[expect(dead_code)]
    struct Payment {
        cents: u32,
        kind: Option<Kind>,
        checked: Option<Checked>,
    }
    #[derive(serde::Deserialize)]
    enum Kind {
        Card,
    }
    #[derive(serde::Deserialize)]
    #[serde(try_from = "String")]
    struct Checked;
    impl TryFrom<String> for Checked {
        type Error = String;
        fn try_from(text: String) -> Result<Self, String> {
            Err(format!("{text} is wrong, expected other than {text}"))
        }
    }

    let broker = world.with_queue(&once()).await;
    let cases = [
        (r#"{"cents": "card-4242"}"#, "invalid type, expected u32 at line 1 column 21"),
        (r#"{"cents": "a, expected 4242"}"#, "invalid type, expected u32 at"),
        (r#"{"cents": -4242}"#, "invalid value, expected u32 at"),
        (r#"{"kind": "4242"}"#, "unknown variant, expected `Card` at"),
        (r#"{"4242": 1}"#, "unknown field, expected one of `cents`, `kind`, `checked` at"),
        (r#"{"checked": "4242"}"#, "a value that its type refuses at line 1"),
        ("{}", "missing field `cents` at line 1 column 2"),
        (r#"{"cents": 4242"#, "EOF while parsing an object at line 1 column 14"),
    ];
    world.send(cases.map(|(body, _)| Outgoing::to_queue("q", body))).await;
    let stack = full_stack(once(), 1, handler(|Json(_): Json<Payment>| async {}));
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(1), stack);

    for (parked, (_, words)) in world.take("q.parked", cases.len()).await.iter().zip(cases) {
        let reason = parked.envelope().error().unwrap();
        assert!(!reason.contains("4242"), "{reason}");
        assert!(reason.starts_with(&format!("could not be decoded: {words}")), "{reason}");
    }
    consumer.stop().await;
}

async fn a_consumer_that_loses_its_channel_passes_a_shared_permit_on(world: &World) {
    let broker = world.with(Topology::new().queue("q")).await;
    let permits = Arc::new(Semaphore::new(1));
    let (service, mut calls) = scripted();
    let limited = || ConcurrencyLimit::with_semaphore(service.clone(), permits.clone());
    let _busy = consume(&broker, limited());

    for is_guarded in [false, true] {
        let other = world.connect(Shutdown::new()).await;
        world.with(Topology::new().queue("waits")).await;
        let guard = is_guarded.then(DrainGuardLayer::new);
        let (asked, mut has_asked) = mpsc::unbounded_channel();
        let stack = ServiceBuilder::new().option_layer(guard).service(limited());
        let mut events = other.events();
        let waiting = start(&other, Consumer::new(&other, "waits"), Announcing(stack, asked));

        world.send_numbers("q", 1).await;
        let running = calls.next().await;
        world.send_numbers("waits", 1).await;
        has_asked.recv().await;
        // With no queue to subscribe to, nothing comes that could use the permit.
        world.delete_queue("waits").await;
        next_event(&mut events, |event| matches!(event, Event::SubscriptionLost { .. })).await;
        running.ack();

        world.send_numbers("q", 1).await;
        assert_eq!(calls.next().await.ack().source().queue(), "q");
        waiting.stop().await;
    }
}

/// Says when it is asked whether it is ready.
struct Announcing<S>(S, mpsc::UnboundedSender<()>);

impl<S: Stack> tower::Service<Message> for Announcing<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(
        &mut self,
        cx: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Result<(), S::Error>> {
        let ready = self.0.poll_ready(cx);
        let _ = self.1.send(());
        ready
    }

    fn call(&mut self, message: Message) -> S::Future {
        self.0.call(message)
    }
}

async fn a_breaker_defers_an_outage_that_comes_after_the_stack_has_acked(world: &World) {
    let (broker, (service, mut calls)) = (world.with_queue(&once()).await, scripted());
    world.send_numbers("q", 1).await;
    let stack = ServiceBuilder::new().layer(breaker()).service(service);
    let consumer = consume(&broker, full_stack(once(), 1, stack));
    calls.next().await.answer(Outcome::ack().before_ack(async { Err(outage().into()) }));
    tokio::select! {
        call = calls.next() => assert_eq!(call.ack().envelope().attempt(), 1),
        () = world.wait_for_depth("q.dlq", 1) => panic!("the outage was dead-lettered"),
    }
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_breaker_counts_timeouts_that_nothing_marked_and_keeps_them_free() {
    let is_timeout =
        |outcome: &Outcome| outcome.find_error::<tower::timeout::error::Elapsed>().is_some();
    let hangs = tower::service_fn(|_: Message| std::future::pending::<Result<(), BoxError>>());
    let stack = ServiceBuilder::new()
        .layer(CircuitBreakerLayer::new(is_timeout).threshold(1))
        .timeout(secs(1))
        .service(hangs);
    let message = Message::builder().build();
    let outcome = stack.clone().oneshot(message.clone()).await.unwrap();

    assert_eq!(outcome.verdict(), Verdict::Defer);
    assert_eq!(outcome.header_edits().last().unwrap().1.unwrap().as_i64(), Some(0));
    assert_eq!(message.source().degradations(), ["the circuit breaker is open"]);
}
