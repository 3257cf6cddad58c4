//! Seeded property tests. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` widen them.

use std::time::Duration;

use futures_util::FutureExt;
use proptest::prelude::*;
use tower::{ServiceBuilder, ServiceExt};
use tower_rabbitmq_layers::*;

fn duration() -> impl Strategy<Value = Duration> {
    prop_oneof![
        (0..100_000_u64).prop_map(Duration::from_millis),
        any::<u64>().prop_map(Duration::from_millis),
        Just(Duration::MAX)
    ]
}

fn count() -> impl Strategy<Value = u32> {
    prop_oneof![0..12_u32, any::<u32>(), Just(u32::MAX)]
}

fn policy() -> impl Strategy<Value = RetryPolicy> {
    let multiplier = prop_oneof![Just(1.0), 1.0..4.0, Just(f64::MAX)];
    (count(), duration(), multiplier, 0.0..=1.0, duration(), duration()).prop_map(
        |(attempts, initial, multiplier, jitter, cap, threshold)| {
            RetryPolicy::exponential(attempts, initial)
                .multiplier(multiplier)
                .jitter(jitter)
                .max_delay(cap)
                .rung_threshold(threshold)
        },
    )
}

fn garbled() -> impl Strategy<Value = HeaderValue> {
    prop_oneof![
        Just(HeaderValue::Void),
        any::<i64>().prop_map(HeaderValue::I64),
        any::<i8>().prop_map(HeaderValue::I8),
        any::<f64>().prop_map(HeaderValue::F64),
        any::<i128>().prop_map(|number| number.to_string().into()),
        any::<Vec<u8>>().prop_map(|bytes| HeaderValue::String(bytes.into())),
        ".{0,3}".prop_map(HeaderValue::from),
    ]
}

fn run(
    stack: impl Stack<Response = Outcome, Error = BoxError>,
    message: MessageBuilder,
) -> Outcome {
    stack.oneshot(message.build()).now_or_never().unwrap().unwrap()
}

/// RabbitMQ's rule, by plain recursion.
fn matches(pattern: &[&str], key: &[&str]) -> bool {
    match (pattern, key) {
        (["#", rest @ ..], _) => (0..=key.len()).any(|skipped| matches(rest, &key[skipped..])),
        ([word, rest @ ..], [first, others @ ..]) => {
            (*word == "*" || word == first) && matches(rest, others)
        }
        _ => pattern.is_empty() && key.is_empty(),
    }
}

proptest! {
    #[test]
    fn a_retry_waits_in_process_or_on_one_of_the_policys_rungs(policy in policy(), attempt in count(), own in prop::option::of(duration())) {
        let fails = handler(move || async move { own.map_or(Outcome::retry("no"), |own| Outcome::retry("no").with_delay(own)) });
        let outcome = run(ServiceBuilder::new().layer(RetryRungLayer::new(policy.clone())).service(fails), Message::builder().attempt(attempt));
        let planned = policy.delay_after(attempt.max(1));
        prop_assert_eq!(outcome.is_dead_letter(), planned.is_none());
        match (outcome.destination(), planned) {
            (Some(&Destination::Rung(rung)), Some(planned)) => {
                prop_assert!(own.is_some() || rung == planned);
                prop_assert!(policy.rungs().take(1000).find(|&other| other >= rung).is_none_or(|other| other == rung));
            }
            (Some(_), Some(planned)) => prop_assert!(own.is_some() || outcome.delay().unwrap() <= 2 * planned + Duration::from_millis(1)),
            _ => prop_assert!(outcome.reason().starts_with("exhausted ")),
        }
    }

    #[test]
    fn waits_never_shrink_and_rungs_are_the_long_ones(attempts in 0..40_u32, initial in 0..100_000_u64, cap in duration()) {
        let policy = RetryPolicy::exponential(attempts, Duration::from_millis(initial)).max_delay(cap);
        let mut waits: Vec<_> = (1..).map_while(|attempt| policy.delay_after(attempt)).collect();
        prop_assert!(waits.is_sorted() && waits.len() as u32 == attempts.saturating_sub(1));
        waits.retain(|wait| wait.as_secs() >= 30);
        waits.dedup();
        prop_assert_eq!(policy.rungs().collect::<Vec<_>>(), waits);
    }

    #[test]
    fn no_header_makes_an_envelope_unusable(values in prop::collection::vec(garbled(), 9)) {
        let names = ["id", "type", "version", "correlation", "causation", "attempt", "first-seen", "origin", "error"];
        let message = names.iter().zip(values).fold(Message::builder(), |it, (name, value)| it.header(format!("x-acemq-{name}"), value)).build();
        let (envelope, again) = (message.envelope(), message.clone());
        prop_assert!(envelope.attempt() >= 1 && envelope.version() >= 1 && message.headers().count() == 0);
        prop_assert!([envelope.id(), envelope.message_type(), envelope.correlation_id()].iter().all(|text| !text.is_empty()));
        prop_assert_eq!((envelope.id(), envelope.first_seen()), (again.envelope().id(), again.envelope().first_seen()));
        prop_assert!(envelope.first_seen() > std::time::UNIX_EPOCH && envelope.age() < Duration::from_secs(1 << 40));
    }

    #[test]
    fn topic_patterns_match_as_on_rabbitmq(
        pattern in prop::collection::vec(prop::sample::select(&["a", "b", "*", "#"][..]), 0..6),
        key in prop::collection::vec(prop::sample::select(&["a", "b"][..]), 0..6),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let router = Router::new().by_routing_key(&pattern.join("."), handler(|| async {}));
        let outcome = runtime.block_on(router.oneshot(Message::builder().route("", key.join(".")).build())).unwrap();
        prop_assert_eq!(outcome.verdict() == Verdict::Ack, matches(&pattern, &key));
    }
}

#[test]
fn jitter_spreads_a_short_wait_by_a_fifth_each_way() {
    let fails = handler(|| async { Outcome::retry("no") });
    let stack = ServiceBuilder::new()
        .layer(RetryRungLayer::new(RetryPolicy::exponential(2, Duration::from_secs(10))))
        .service(fails);
    fastrand::seed(1);
    let waits: Vec<_> = (0..500)
        .map(|_| run(stack.clone(), Message::builder()).delay().unwrap().as_millis())
        .collect();
    assert!(
        (8000..8200).contains(waits.iter().min().unwrap())
            && (11_800..=12_000).contains(waits.iter().max().unwrap())
    );
}
