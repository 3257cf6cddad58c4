//! Where the plaintext of an encrypted message must not get to.

use std::sync::{Arc, Mutex};

use tower::{Layer, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};
use tower_rabbitmq::{dedup::*, *};

use crate::{fixtures::*, support::*};

on_both!(no_copy_or_reason_holds_plaintext, what_a_late_failure_publishes_is_encrypted);

pub(crate) const FAILURES: [&str; 7] =
    ["error", "panic", "reject", "park", "late", "codec", "call"];

struct Unencodable(String);

impl Encode for Unencodable {
    fn content_type(&self) -> &str {
        "text/plain"
    }

    fn encode(self) -> Result<Bytes, BoxError> {
        Err(format!("{} has no encoding", self.0).into())
    }
}

/// Fails in the way that the message's type names, and quotes the body.
pub(crate) async fn indiscreet(envelope: Envelope, body: String) -> Result<Outcome, BoxError> {
    match envelope.message_type() {
        "error" => Err(anyhow::anyhow!("bad {body}").context("while charging"))?,
        "panic" => panic!("bad {body}"),
        "reject" => Ok(Outcome::reject(body)),
        "park" => Err(unreadable(body))?,
        "codec" => Ok(Outcome::ack().and_publish(Outgoing::to_queue("q", Unencodable(body)))),
        _ => Ok(Outcome::ack().before_ack(async { Err(body.into()) })),
    }
}

fn policy() -> RetryPolicy {
    RetryPolicy::exponential(3, ms(20)).rung_threshold(ms(40))
}

fn stacks() -> [Scripted; 3] {
    // A function that picks a key or a route runs in `call`, before there is a future.
    let work = handler(indiscreet).map_request(|message: Message| {
        assert!(message.envelope().message_type() != "call", "bad {}", text(&message));
        message
    });
    let inside = full_stack(policy(), 4, encryption().layer(work.clone()));
    let outside = encryption().layer(full_stack(policy(), 4, work.clone()));
    let bare = encryption().layer(work);
    [boxed(inside), boxed(outside), boxed(bare)]
}

pub(crate) fn boxed(stack: impl Stack + Clone + Sync) -> Scripted {
    BoxCloneSyncService::new(stack.map_response(Into::into).map_err(Into::into))
}

async fn no_copy_or_reason_holds_plaintext(world: &World) {
    for stack in stacks() {
        let consumer = consume(&world.with_queue(&policy()).await, stack);
        for failure in FAILURES {
            world.send([encoded(&encrypting(), SECRET).await.message_type(failure)]).await;
        }
        for copy in [world.take("q.dlq", FAILURES.len() - 1).await, world.take("q.parked", 1).await]
            .concat()
        {
            let stored = format!("{:?} {:?}", copy.properties(), copy.body());
            assert!(!stored.contains(SECRET), "{stored}");
            let words = match copy.envelope().message_type() {
                "codec" => "the body cannot be encoded",
                _ => "the error's text is withheld",
            };
            assert_says(copy.envelope().error().unwrap(), words);
            assert_eq!(read(&encrypting(), &passed_on(&copy)).await.body(), SECRET);
        }
        consumer.stop().await;
    }
}

#[tokio::test(start_paused = true)]
async fn no_log_line_holds_plaintext() {
    let (logs, _recording) = record_logs();
    World::memory().run(no_copy_or_reason_holds_plaintext).await;
    let breaker = CircuitBreakerLayer::new(|_| true).threshold(1).layer(handler(indiscreet));
    let message = delivered(&encoded(&encrypting(), SECRET).await.message_type("error"));
    drop(encryption().layer(breaker).oneshot(message.clone()).await.unwrap());

    let logs = logs.text();
    for line in ["message.retried", "message.dead_lettered", "message.parked", "breaker"] {
        assert_says(&logs, line);
    }
    assert!(!logs.contains(SECRET), "{logs}");
}

#[tokio::test(start_paused = true)]
async fn a_rung_holds_the_body_that_arrived() {
    let world = World::memory();
    let policy = RetryPolicy::fixed(2, secs(3600));
    let stack = stack_with(&encrypting(), policy.clone(), handler(indiscreet));
    let consumer = consume(&world.with_queue(&policy).await, stack);
    let sent = encoded(&encrypting(), SECRET).await.message_type("error");
    world.send([sent.clone()]).await;
    let waiting = world.take_one("q.retry.1h.safe").await;
    assert_eq!(waiting.body(), sent.body());
    assert!(!format!("{:?}", waiting.properties()).contains(SECRET));
    consumer.stop().await;
}

async fn outcome_of(stack: impl Stack, body: impl Encode) -> (Outcome, Message) {
    let message = delivered(&encoded(&encrypting(), body).await);
    (stack.oneshot(message.clone()).await.map_err(Into::into).unwrap().into(), message)
}

#[tokio::test(start_paused = true)]
async fn the_librarys_own_errors_keep_their_words() {
    let number = encryption().layer(handler(|Json(_): Json<u32>| async {}));
    let (outcome, _) = outcome_of(number, Json(SECRET)).await;
    assert_eq!(
        outcome.reason(),
        "could not be decoded: invalid type, expected u32 at line 1 column 11"
    );

    let hanging =
        ServiceBuilder::new().timeout(secs(1)).service(handler(std::future::pending::<()>));
    let (outcome, message) = outcome_of(encryption().layer(hanging), SECRET).await;
    assert_eq!(message.redacted(outcome.error_text()), "request timed out");

    let router = Router::new();
    let (outcome, _) = outcome_of(encryption().layer(router), SECRET).await;
    assert_says(&outcome.reason(), "no route");
    assert!(!outcome.reason().contains(SECRET));
}

#[tokio::test]
async fn the_application_still_has_the_whole_error_and_its_own_reason() {
    let parse = handler(|body: String| async move { body.parse::<u8>().map(drop) });
    let (outcome, _) = outcome_of(encryption().layer(parse.clone()), SECRET).await;
    assert!(outcome.find_error::<std::num::ParseIntError>().is_some());
    assert_says(&outcome.error().unwrap().to_string(), "invalid digit");
    assert!(!outcome.reason().contains("invalid digit"));

    let (outcome, _) =
        outcome_of(encryption().withhold_error_text(false).layer(parse), SECRET).await;
    assert_says(&outcome.reason(), "invalid digit");

    let own = handler(|body: String| async { Outcome::reject(body).with_reason("card declined") });
    assert_eq!(outcome_of(encryption().layer(own), SECRET).await.0.reason(), "card declined");
}

/// In a batch, one member's error may quote another's body.
#[tokio::test]
async fn a_migration_withholds_the_errors_of_unencrypted_messages_too() {
    let stack = encryption().allow_plaintext(true).layer(handler(indiscreet));
    let plain = delivered(&Outgoing::to_queue("q", SECRET).message_type("error"));
    assert_says(&stack.oneshot(plain).await.unwrap().reason(), "withheld");
}

#[tokio::test]
async fn a_reason_of_ones_own_outlasts_the_retries() {
    let own = handler(|body: String| async { Outcome::retry(body).with_reason("card declined") });
    let (outcome, _) = outcome_of(stack_with(&encrypting(), once(), own), SECRET).await;
    assert_says(&outcome.reason(), "card declined");
}

/// Publishes the body with any failure that an ack turns into, as a user's layer might.
async fn report_failures(mut message: Message, next: Next) -> Outcome {
    let report = Outgoing::to_queue("out", message.body().clone());
    hooks::on_failure(&mut message, move |failure, _| failure.and_publish(report.clone()));
    next.run(message).await
}

async fn what_a_late_failure_publishes_is_encrypted(world: &World) {
    let broker = with_queue_and_out(world, &once()).await;
    let inner = from_fn(report_failures).layer(handler(indiscreet));
    let consumer = consume(&broker, stack_with(&encrypting(), once(), inner));
    world.send([encoded(&encrypting(), SECRET).await]).await;
    let report = world.take_one("out").await;
    assert_eq!(read(&encrypting(), &passed_on(&report)).await.body(), SECRET);
    consumer.stop().await;
}

#[tokio::test]
async fn what_a_commit_publishes_is_encrypted() {
    let late = handler(|message: Message| async move {
        let event = Outgoing::to_queue("out", message.body().clone());
        hooks::on_ack(Outcome::ack(), &message, |it| async { Ok(it.and_publish(event)) }).await
    });
    let message = delivered(&encoded(&encrypting(), SECRET).await);
    let plan = plan_for(encrypting().layer(late), again(&message)).await;
    assert_eq!(read(&encrypting(), &plan.publishes()[0]).await.body(), SECRET);
}

/// Keeps what an ack owes, as the PostgreSQL store does, and answers duplicates with that.
#[derive(Clone, Default)]
struct Keeping(Arc<Mutex<Option<Unpublished>>>);

impl DedupStore for Keeping {
    type Token = ();

    async fn claim(
        &self,
        _: &str,
        _: std::time::Duration,
        _: &mut Message,
    ) -> Result<Claim<()>, BoxError> {
        Ok(self.0.lock().unwrap().clone().map_or(Claim::Granted(()), Claim::Unpublished))
    }

    async fn commit(&self, (): ()) -> Result<(), BoxError> {
        Ok(())
    }

    async fn release(&self, (): ()) -> Result<(), BoxError> {
        Ok(())
    }

    fn keep(&self, (): &mut (), unpublished: &Unpublished) -> bool {
        *self.0.lock().unwrap() = Some(unpublished.clone());
        true
    }
}

#[tokio::test]
async fn a_deduplication_store_keeps_publishes_encoded_on_either_side_of_the_layer() {
    for is_inside in [true, false] {
        let store = TestStore::default();
        let bodies = all_three(&store);
        let keeping = Keeping::default();
        let dedup = DedupLayer::new(keeping.clone());
        let echo = handler(|body: String| async { Outgoing::to_queue("out", body) });
        let stack = match is_inside {
            true => boxed(bodies.layer(dedup.layer(echo))),
            false => boxed(dedup.layer(bodies.layer(echo))),
        };
        let message = delivered(&encoded(&bodies, long_secret()).await);
        let first = plan_for(stack.clone(), again(&message)).await;
        let duplicate = plan_for(stack, again(&message)).await;
        let kept = Outcome::from(keeping.0.lock().unwrap().clone().unwrap());

        for publishes in [first.publishes(), duplicate.publishes(), kept.publishes()] {
            assert_eq!(read(&bodies, &publishes[0]).await.body(), &long_secret());
        }
        assert_eq!(store.bodies().len(), 2, "the delivery's, and the one publish's");
    }
}
