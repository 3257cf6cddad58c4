//! The reply layer gives the same answers wherever it stands among the other layers.

use std::sync::{Arc, Mutex};

use tower::{ServiceBuilder, ServiceExt, timeout::TimeoutLayer, util::BoxCloneSyncService};
use tower_rabbitmq::dedup::{Claim, DedupStore, MemoryStore, Unpublished};

use crate::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    Reply,
    Order,
    DeadLetter,
    Park,
    Retry,
    Dedup,
    Timeout,
}

fn wrap(inner: Scripted, part: Part) -> Scripted {
    let redact = |reason: &str| reason.replace("secret", "***");
    match part {
        Part::Reply => Scripted::new(ReplyLayer::new().layer(inner)),
        Part::Order => {
            let by_id = OrderByKeyLayer::new(|message| message.envelope().id().to_owned());
            Scripted::new(by_id.layer(inner))
        }
        Part::DeadLetter => Scripted::new(DeadLetterLayer::new().redact(redact).layer(inner)),
        Part::Park => Scripted::new(ParkLayer::new().max_version(1).redact(redact).layer(inner)),
        Part::Retry => {
            Scripted::new(RetryRungLayer::new(RetryPolicy::fixed(2, ms(10))).layer(inner))
        }
        Part::Dedup => Scripted::new(DedupLayer::new(MemoryStore::new()).layer(inner)),
        Part::Timeout => Scripted::new(TimeoutLayer::new(secs(5)).layer(inner)),
    }
}

async fn do_as_told(envelope: Envelope, what: String) -> Result<Outcome, BoxError> {
    match what.as_str() {
        "fail once" if envelope.attempt() == 1 => Err("secret")?,
        "fail" => Err("secret")?,
        "reject" => Ok(Outcome::reject("secret")),
        "park" => Ok(Outcome::park("secret")),
        "panic" => panic!("secret"),
        "hang" => std::future::pending().await,
        "fall back" => Ok(Outcome::ack().before_ack(async { Err("secret")? })),
        "too large" => Ok(Outcome::ack().and_publish(Outgoing::unaddressed(vec![0; 1001]))),
        _ => Ok(value(7)),
    }
}

/// Every order of `parts`.
fn permutations(parts: &[Part]) -> Vec<Vec<Part>> {
    if parts.is_empty() {
        return vec![Vec::new()];
    }
    let starting_with = |&first: &Part| {
        let others: Vec<_> = parts.iter().copied().filter(|&part| part != first).collect();
        permutations(&others).into_iter().map(move |rest| [vec![first], rest].concat())
    };
    parts.iter().flat_map(starting_with).collect()
}

/// Each request gets one reply: its value, or else the reason that its copy has, but for an internal error.
async fn check(outermost_first: &[Part]) {
    let memory = MemoryBroker::new();
    let builder = Broker::builder(memory.url()).max_message_size(1000);
    let broker = builder.connect(&Shutdown::new()).await.unwrap();
    let topology = Topology::new().work_queue("q", &once()).queue("replies");
    broker.declare(topology).await.unwrap();
    let successes = ["succeed", "fail once"];
    let failures = ["fail", "reject", "park", "panic", "hang", "fall back", "too large", "too new"];
    for what in successes.into_iter().chain(failures) {
        let request = Outgoing::to_queue("q", what).id(what).header("acemq-reply-to", "replies");
        let version = if what == "too new" { 2 } else { 1 };
        broker.publisher().send(request.version(version)).await.unwrap();
    }
    let innermost = BoxCloneSyncService::new(handler(do_as_told));
    let stack = outermost_first.iter().rev().copied().fold(innermost, wrap);
    let running = consume(&broker, stack);
    memory.settled().await;
    running.stop().await;

    let replies = memory.messages("replies");
    let set_aside = [memory.messages("q.dlq"), memory.messages("q.parked")].concat();
    assert_eq!(set_aside.len(), failures.len(), "{outermost_first:?}");
    for what in successes.into_iter().chain(failures) {
        let own: Vec<_> =
            replies.iter().filter(|reply| reply.envelope().correlation_id() == what).collect();
        let copy = set_aside.iter().find(|copy| copy.envelope().id() == what);
        let reason = copy.map(|copy| copy.envelope().error().unwrap());
        if what == "too new" && is_parked_out_of_reach(outermost_first) {
            assert!(own.is_empty(), "{what} in {outermost_first:?}");
            continue;
        }
        assert_eq!(own.len(), 1, "{what} in {outermost_first:?}");
        let told = match (what, reason) {
            ("fail" | "panic" | "fall back", Some(reason)) => {
                let preface = reason.split(": ").next().unwrap();
                Some(format!("{preface}: the cause is in the log, under the id {what}"))
            }
            _ => reason.map(str::to_owned),
        };
        assert_eq!(error_header(own[0]), told.as_deref(), "{what} in {outermost_first:?}");
        assert_eq!(text(own[0]), if successes.contains(&what) { "7" } else { "" });
        assert!(!reason.is_some_and(|it| it.contains("secret")), "{what} in {outermost_first:?}");
    }
}

fn is_parked_out_of_reach(parts: &[Part]) -> bool {
    parts.iter().skip_while(|&&part| part != Part::Park).any(|&part| part == Part::Reply)
}

#[tokio::test(start_paused = true)]
async fn a_request_is_answered_once_and_after_redaction_in_every_order() {
    use Part::*;
    for order in permutations(&[Reply, DeadLetter, Park, Retry, Dedup]) {
        check(&[&order[..], &[Timeout]].concat()).await;
    }
    for place in 0..=6 {
        let mut order = vec![Order, DeadLetter, Park, Retry, Dedup, Timeout];
        order.insert(place, Reply);
        check(&order).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_that_drops_the_reply_layers_future_is_answered_too() {
    use Part::*;
    for order in permutations(&[Reply, DeadLetter, Park, Retry, Timeout]) {
        check(&order).await;
    }
}

/// A store that commits a handler's effects, as the one for PostgreSQL does.
#[derive(Default)]
struct Transactional(Arc<Mutex<Option<String>>>);

impl DedupStore for Transactional {
    type Token = Option<String>;

    async fn claim(
        &self,
        _: &str,
        _: std::time::Duration,
        _: &mut Message,
    ) -> Result<Claim<Self::Token>, BoxError> {
        Ok(match &*self.0.lock().unwrap() {
            Some(kept) => Claim::Unpublished(serde_json::from_str(kept)?),
            None => Claim::Granted(None),
        })
    }

    fn keep(&self, token: &mut Self::Token, unpublished: &Unpublished) -> bool {
        *token = serde_json::to_string(unpublished).ok();
        true
    }

    async fn commit(&self, token: Self::Token) -> Result<(), BoxError> {
        *self.0.lock().unwrap() = token;
        Ok(())
    }

    async fn release(&self, _: Self::Token) -> Result<(), BoxError> {
        Ok(())
    }
}

#[tokio::test]
async fn a_value_is_committed_before_it_is_told_and_is_told_after_a_crash() {
    let store = Transactional::default();
    let committed = store.0.clone();
    let stack = ServiceBuilder::new()
        .layer(ReplyLayer::new())
        .layer(DedupLayer::new(store))
        .service(handler(|| async { Json(uuid::Uuid::new_v4().to_string()) }));
    let run = async || {
        let request = Message::builder().id("one").header("acemq-reply-to", "replies");
        plan_for(stack.clone(), request).await.publishes().to_vec().remove(0).into_parts().unwrap()
    };

    let never_sent = run().await;
    assert!(committed.lock().unwrap().is_some());
    assert_eq!(never_sent.1, "replies");
    assert_eq!(run().await, never_sent);
}

#[tokio::test]
async fn a_value_that_was_kept_is_not_passed_over_as_a_duplicate() {
    let stack = DedupLayer::new(Transactional::default()).layer(handler(|| async { Json(7) }));
    let message = || Message::builder().id("one").build();
    drop(stack.clone().oneshot(message()).await.unwrap());

    let second = stack.oneshot(message()).await.unwrap();
    assert!(!second.publishes()[0].is_addressed());
    assert!(second.extensions().get::<dedup::Duplicate>().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_value_that_is_told_after_a_crash_keeps_its_delay() {
    let stack = ServiceBuilder::new()
        .layer(ReplyLayer::new())
        .layer(DedupLayer::new(Transactional::default()))
        .service(handler(|| async { Outgoing::unaddressed("value").delay(secs(3600)) }));
    let due = tower_rabbitmq::format::now() + secs(3600);
    for _ in 0..2 {
        let request = Message::builder().id("one").header("acemq-reply-to", "replies").build();
        let outcome = stack.clone().oneshot(request).await.unwrap();
        let reply = &outcome.publishes()[0];
        assert_eq!((reply.routing_key(), reply.due()), ("replies", Some(due)));
        tokio::time::sleep(secs(60)).await;
    }
}
