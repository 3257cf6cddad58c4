//! Layers, bodies and a store that the tests share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use tokio::sync::watch;
use tower::Layer;
use tower_rabbitmq::{body::*, *};
use tracing_subscriber::fmt::format::FmtSpan;

use crate::support::*;

pub(crate) const SECRET: &str = "card-4242";
pub(crate) const ENCRYPTED_TYPE: &str = "application/vnd.acemq.encrypted";

/// That of the format's test vector.
pub(crate) fn key() -> Key {
    Key::from_bytes("2026-01", Vec::from_iter(0..32)).unwrap()
}

pub(crate) fn encryption() -> EncryptionLayer {
    EncryptionLayer::new(Keyring::new(key()))
}

pub(crate) fn encrypting() -> BodyLayer {
    BodyLayer::new().encryption(encryption())
}

pub(crate) fn storing_all(store: &TestStore) -> ClaimCheckLayer<TestStore> {
    ClaimCheckLayer::new(store.clone()).threshold(0)
}

/// Each step acts on [`long_secret`].
pub(crate) fn all_three(store: &TestStore) -> BodyLayer {
    encrypting().claim_check(storing_all(store)).compression(CompressionLayer::zstd())
}

pub(crate) fn long_secret() -> String {
    SECRET.repeat(500)
}

pub(crate) fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(7).fill(&mut bytes);
    bytes
}

pub(crate) fn unhex(text: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
    (0..text.len()).step_by(2).map(byte).collect()
}

pub(crate) fn foreign(content_type: &str, encoding: &str, body: impl Into<Bytes>) -> Outgoing {
    let mut properties = Properties::default();
    properties.content_type = Some(content_type.to_owned()).filter(|it| !it.is_empty());
    properties.content_encoding = Some(encoding.to_owned()).filter(|it| !it.is_empty());
    Outgoing::raw("", "q", properties, body)
}

pub(crate) fn delivered(outgoing: &Outgoing) -> Message {
    Message::builder()
        .properties(outgoing.properties().clone())
        .body(outgoing.body().clone())
        .build()
}

pub(crate) fn passed_on(message: &Message) -> Outgoing {
    Outgoing::raw("", "q", message.properties().clone(), message.body().clone())
}

pub(crate) async fn encoded(bodies: &BodyLayer, body: impl Encode) -> Outgoing {
    bodies.encode(Outgoing::to_queue("q", body)).await.unwrap()
}

pub(crate) async fn read(bodies: &BodyLayer, outgoing: &Outgoing) -> Message {
    bodies.decode(delivered(outgoing)).await.unwrap()
}

pub(crate) async fn refusal(bodies: &BodyLayer, outgoing: &Outgoing) -> BodyError {
    bodies.decode(delivered(outgoing)).await.unwrap_err()
}

/// The README's stack, with the body layer where the manual puts it.
pub(crate) fn stack_with(
    bodies: &BodyLayer,
    policy: RetryPolicy,
    inner: impl Stack + Clone,
) -> impl Stack {
    full_stack(policy, 4, bodies.layer(inner))
}

pub(crate) async fn with_queue_and_out(world: &World, policy: &RetryPolicy) -> Broker {
    world.with(Topology::new().work_queue("q", policy).queue("out")).await
}

/// Sends `outgoing`, which must be parked as it is, and gives the reason.
pub(crate) async fn parked_reason(world: &World, outgoing: Outgoing) -> String {
    world.send([outgoing.clone()]).await;
    let parked = world.take_one("q.parked").await;
    assert_eq!(parked.body(), outgoing.body());
    parked.envelope().error().unwrap().to_owned()
}

#[track_caller]
pub(crate) fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "no {words:?} in {text:?}");
}

#[derive(Clone, Copy, Default)]
pub(crate) enum Mood {
    #[default]
    Working,
    Failing,
    Hanging,
}

/// A store in memory, which can be made to fail.
#[derive(Clone, Default)]
pub(crate) struct TestStore {
    bodies: Arc<Mutex<HashMap<ClaimKey, Bytes>>>,
    mood: Arc<Mutex<Mood>>,
    unanswered: watch::Sender<usize>,
}

impl TestStore {
    pub(crate) fn set(&self, mood: Mood) {
        *self.mood.lock().unwrap() = mood;
    }

    pub(crate) fn bodies(&self) -> Vec<Bytes> {
        self.bodies.lock().unwrap().values().cloned().collect()
    }

    /// Resolves once so many calls have failed or hung.
    pub(crate) async fn let_down(&self, calls: usize) {
        self.unanswered.subscribe().wait_for(|&count| count >= calls).await.unwrap();
    }

    async fn answer(&self) -> Result<(), BoxError> {
        let mood = *self.mood.lock().unwrap();
        if let Mood::Working = mood {
            return Ok(());
        }
        self.unanswered.send_modify(|count| *count += 1);
        if let Mood::Hanging = mood {
            std::future::pending::<()>().await;
        }
        Err("503 from the store".into())
    }
}

impl ClaimStore for TestStore {
    async fn put(&self, key: &ClaimKey, body: Bytes) -> Result<(), BoxError> {
        self.answer().await?;
        self.bodies.lock().unwrap().insert(key.clone(), body);
        Ok(())
    }

    async fn get(&self, key: &ClaimKey, _: usize) -> Result<Stored, BoxError> {
        self.answer().await?;
        Ok(self.bodies.lock().unwrap().get(key).cloned().map_or(Stored::Missing, Stored::Found))
    }
}

/// Every line and span that is logged on this thread, at any level, until the guard is dropped.
pub(crate) fn record_logs() -> (logs::Buffer, impl Sized) {
    // With one subscriber alone, tracing would let another test's thread decide what is wanted.
    let second = tracing::Dispatch::new(tracing_subscriber::registry());
    let buffer = logs::Buffer::default();
    let writer = buffer.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_span_events(FmtSpan::CLOSE)
        .with_ansi(false)
        .with_writer(move || writer.clone())
        .finish();
    (buffer, (second, tracing::subscriber::set_default(subscriber)))
}
