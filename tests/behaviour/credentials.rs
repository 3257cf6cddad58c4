//! Passwords that change, and tokens that expire. `tests/nodes` has RabbitMQ's OAuth 2 plugin.

use std::{
    collections::BTreeSet,
    future::{pending, ready},
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use reqwest::Method;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tower_rabbitmq::{credentials::Credentials, *};

use crate::support::{logs::with_warnings, *};

on_both!(
    a_password_file_rotates_under_load_with_nothing_lost,
    a_first_connect_waits_for_the_broker_to_learn_the_password,
    a_provider_names_the_user_and_its_secret_is_not_shown,
);

const HOUR: Duration = secs(3600);

async fn set_password(world: &World, password: &str) {
    match &world.memory {
        Some(memory) => memory.set_password(password),
        None => {
            world.manage(Method::PUT, "users/$", json!({"password": password, "tags": ""})).await;
        }
    }
}

#[derive(Clone, Copy)]
enum Answer {
    Token(&'static str),
    TokenFor(&'static str),
    Expired,
    Fail,
    Hang,
    Panic,
}

/// A provider of tokens that last an hour, whose answer the test sets.
#[derive(Clone)]
struct Issuer {
    answer: Arc<Mutex<Answer>>,
    calls: Arc<Mutex<Vec<Instant>>>,
}

impl Issuer {
    fn new(answer: Answer) -> Self {
        Self { answer: Arc::new(Mutex::new(answer)), calls: Arc::default() }
    }

    fn set(&self, answer: Answer) {
        *self.answer.lock().unwrap() = answer;
    }

    fn minutes_asked_at(&self) -> Vec<u64> {
        let calls = self.calls.lock().unwrap();
        calls.iter().map(|at| (*at - calls[0]).as_secs() / 60).collect()
    }

    async fn issue(self) -> Result<Credentials, BoxError> {
        self.calls.lock().unwrap().push(Instant::now());
        let answer = *self.answer.lock().unwrap();
        match answer {
            Answer::Token(token) => Ok(Credentials::new(token).expires_in(HOUR)),
            Answer::TokenFor(user) => Ok(Credentials::new("t").username(user).expires_in(HOUR)),
            Answer::Expired => Ok(Credentials::new("stale").expires_in(Duration::ZERO)),
            Answer::Fail => Err("the vault is sealed".into()),
            Answer::Hang => pending().await,
            Answer::Panic => panic!("cannot parse hunter2"),
        }
    }

    fn builder(&self, memory: &MemoryBroker) -> BrokerBuilder {
        let issuer = self.clone();
        Broker::builder(memory.url()).credentials(move || issuer.clone().issue())
    }

    /// A broker with the queue `q`.
    async fn connect(&self, memory: &MemoryBroker) -> Broker {
        let broker = self.builder(memory).connect(&Shutdown::new()).await.unwrap();
        broker.declare(Topology::new().queue("q")).await.unwrap();
        broker
    }
}

const FAILURES: [(Answer, &str); 4] = [
    (Answer::Fail, "the credentials provider failed: the vault is sealed"),
    (Answer::Hang, "the credentials provider gave no answer within 10s"),
    (Answer::Panic, "the credentials provider panicked"),
    (Answer::Expired, "the credentials provider gave a secret that has expired"),
];

fn disconnects(events: &mut Events) -> Vec<Error> {
    let so_far = std::iter::from_fn(|| events.recv().now_or_never().flatten());
    so_far
        .filter_map(|event| match event {
            Event::Disconnected { cause, .. } => Some(cause),
            _ => None,
        })
        .collect()
}

async fn a_password_file_rotates_under_load_with_nothing_lost(world: &World) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "first\n").unwrap();
    set_password(world, "first").await;
    let vars = [("ACEMQ_URL", &*world.url), ("ACEMQ_PASSWORD_FILE", file.path().to_str().unwrap())];
    let builder = Settings::from_vars(vars).unwrap().broker();
    let broker = builder.connect(&Shutdown::new()).await.unwrap();
    let policy = RetryPolicy::fixed(2, ms(10));
    broker.declare(Topology::new().work_queue("q", &policy)).await.unwrap();
    let health = Health::new(&broker);

    // Every tenth message fails once, so that the consumer needs both connections.
    let handled = Arc::new(Mutex::new(BTreeSet::new()));
    let record = handled.clone();
    let service = handler(move |Json(number): Json<u32>, message: Message| async move {
        if number.is_multiple_of(10) && message.envelope().attempt() == 1 {
            return Err("not yet");
        }
        record.lock().unwrap().insert(number);
        Ok(())
    });
    let consumer = consume(&broker, full_stack(policy, 8, service));

    let stop = CancellationToken::new();
    let load = async {
        let mut confirmed = BTreeSet::new();
        for first in (0_u32..).step_by(20).take_while(|_| !stop.is_cancelled()) {
            let batch = (first..first + 20).map(|number| Outgoing::to_queue("q", Json(number)));
            let results = broker.publisher().send_all(batch).await;
            confirmed.extend((first..).zip(results).filter(|it| it.1.is_ok()).map(|it| it.0));
            sleep(ms(20)).await;
        }
        confirmed
    };
    let progress = async || {
        let count = || handled.lock().unwrap().len();
        let before = count();
        eventually("more is handled", async || {
            assert!(!broker.shutdown().is_triggered(), "the consumer has failed");
            count() > before + 300
        })
        .await;
    };
    let rotations = async {
        progress().await;
        // The broker has the new password first, and the file is empty for a moment.
        set_password(world, "second").await;
        world.cut_connections().await;
        down_with(&health, "ACCESS_REFUSED").await;
        std::fs::write(&file, "").unwrap();
        down_with(&health, "the password file is empty").await;
        std::fs::write(&file, "\u{feff}second\r\n").unwrap();
        progress().await;

        // The file has it first.
        std::fs::write(&file, " th!rd ").unwrap();
        world.cut_connections().await;
        down_with(&health, "ACCESS_REFUSED").await;
        set_password(world, " th!rd ").await;
        progress().await;
        stop.cancel();
    };
    let (confirmed, ()) = tokio::join!(load, rotations);
    eventually("every confirmed message is handled", async || {
        handled.lock().unwrap().is_superset(&confirmed)
    })
    .await;
    consumer.stop().await;
}

async fn a_first_connect_waits_for_the_broker_to_learn_the_password(world: &World) {
    set_password(world, PASSWORD).await;
    let (asked, mut calls) = tokio::sync::mpsc::unbounded_channel();
    let builder = Broker::builder(&world.url)
        .credentials(move || ready(asked.send(()).map(|()| Credentials::new("next"))));
    let rotating = async {
        for _ in 0..3 {
            calls.recv().await.unwrap();
        }
        set_password(world, "next").await;
    };
    let shutdown = Shutdown::new();
    tokio::join!(builder.startup_wait(ms(0)).connect(&shutdown), rotating).0.unwrap();
}

async fn a_provider_names_the_user_and_its_secret_is_not_shown(world: &World) {
    set_password(world, PASSWORD).await;
    let url = world.url.replace(&format!("{}:{PASSWORD}@", world.name), "");
    let with_secret = |secret| {
        let credentials = Credentials::new(secret).username(&world.name);
        assert!(!format!("{credentials:?}").contains(secret));
        Broker::builder(&url).credentials(move || ready(Ok::<_, BoxError>(credentials.clone())))
    };
    let shutdown = Shutdown::new();
    with_secret(PASSWORD).connect(&shutdown).await.unwrap();

    let wrong = with_secret("hunter2").login_wait(ms(300));
    let (result, warnings) = with_warnings(wrong.clone().connect(&shutdown)).await;
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AccessRefused);
    assert!(warnings.contains("ACCESS_REFUSED"), "{warnings}");
    assert!(!format!("{wrong:?} {error:?} {warnings}").contains("hunter2"));
}

#[tokio::test(start_paused = true)]
async fn a_refused_first_login_is_tried_for_the_login_wait_and_without_a_provider_once() {
    let memory = MemoryBroker::new();
    memory.set_password("right");
    let with_provider = Issuer::new(Answer::Token("wrong")).builder(&memory);
    for (builder, wait) in [
        (with_provider.clone(), 120),
        (with_provider.clone().login_wait(secs(7)), 7),
        (with_provider.password("wrong"), 0),
        (Broker::builder(memory.url()), 0),
        (Broker::builder(memory.url()).login_wait(secs(30)), 30),
    ] {
        let start = Instant::now();
        let error = builder.connect(&Shutdown::new()).await.unwrap_err();
        assert_eq!((error.kind(), start.elapsed().as_secs()), (ErrorKind::AccessRefused, wait));
    }
    Broker::builder(memory.url()).password("right").connect(&Shutdown::new()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_refused_reconnect_ends_a_consumer_only_after_the_login_wait() {
    let memory = MemoryBroker::new();
    let broker = Issuer::new(Answer::Token("old")).connect(&memory).await;
    let consumer = consume(&broker, handler(|| async {}));
    broker.subscribed().await.unwrap();

    // The time that the broker is away does not count.
    memory.set_password("new");
    memory.set_reachable(false);
    memory.cut_connections();
    sleep(HOUR).await;
    memory.set_reachable(true);
    let start = Instant::now();
    let error = consumer.task.await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AccessRefused);
    assert!((secs(120)..secs(150)).contains(&start.elapsed()), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_fails_at_start_up_is_named_after_the_startup_wait() {
    for (answer, cause) in FAILURES {
        let builder = Issuer::new(answer).builder(&MemoryBroker::new()).startup_wait(secs(60));
        let start = Instant::now();
        let error = builder.connect(&Shutdown::new()).await.unwrap_err();
        assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Credentials, cause));
        assert!(start.elapsed() >= secs(60));
    }
}

#[tokio::test(start_paused = true)]
async fn a_password_given_in_place_of_its_file_is_not_shown() {
    let vars = [("ACEMQ_URL", "memory://"), ("ACEMQ_PASSWORD_FILE", "hunter2")];
    let settings = Settings::from_vars(vars).unwrap();
    let error = settings.broker().connect(&Shutdown::new()).await.unwrap_err();
    assert!(error.to_string().starts_with("cannot read the password file: No such"), "{error}");
    assert!(!format!("{settings:?} {:?} {error:?}", settings.broker()).contains("hunter2"));
}

#[tokio::test(start_paused = true)]
async fn a_token_is_renewed_halfway_on_both_connections() {
    let memory = MemoryBroker::new();
    let issuer = Issuer::new(Answer::Token("first"));
    let broker = issuer.connect(&memory).await;
    let mut events = broker.events();
    memory.set_password("second");
    issuer.set(Answer::Token("second"));
    sleep(secs(100 * 60)).await;
    assert_eq!(issuer.minutes_asked_at(), [0, 0, 30, 30, 60, 60, 90, 90]);
    assert!(disconnects(&mut events).is_empty());

    broker.close().await.unwrap();
    sleep(HOUR).await;
    assert_eq!(issuer.minutes_asked_at().len(), 8);
}

#[tokio::test(start_paused = true)]
async fn a_renewal_is_tried_again_and_a_consumer_outlasts_an_expiry() {
    for (answer, cause) in FAILURES {
        let memory = MemoryBroker::new();
        memory.set_password("token");
        let issuer = Issuer::new(Answer::Token("token"));
        let broker = issuer.connect(&memory).await;
        let mut events = broker.events();
        let (service, mut calls) = scripted();
        let consumer = consume(&broker, service);

        issuer.set(answer);
        sleep(HOUR - secs(30)).await;
        issuer.set(Answer::Token("token"));
        sleep(secs(60)).await;
        assert!(disconnects(&mut events).is_empty(), "{cause}");

        issuer.set(answer);
        sleep(HOUR + secs(600)).await;
        let kinds: Vec<_> = disconnects(&mut events).iter().map(Error::kind).collect();
        assert_eq!(kinds, [ErrorKind::Credentials; 2]);
        assert_eq!(memory.connections(), 0);
        down_with(
            &Health::new(&broker),
            &cause.replace(": the vault is sealed", "; the cause is in the log"),
        )
        .await;

        issuer.set(Answer::Token("token"));
        broker.publisher().send(Outgoing::to_queue("q", "body")).await.unwrap();
        calls.next().await.ack();
        consumer.stop().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_caches_its_token_is_asked_more_often_as_the_expiry_nears() {
    let memory = MemoryBroker::new();
    let expiry = Arc::new(Mutex::new(Instant::now()));
    let calls = Arc::new(Mutex::new(0));
    let counted = calls.clone();
    let builder = Broker::builder(memory.url()).credentials(move || {
        *counted.lock().unwrap() += 1;
        let now = Instant::now();
        let mut expiry = expiry.lock().unwrap();
        if *expiry < now + secs(10) {
            *expiry = now + HOUR;
        }
        ready(Ok::<_, BoxError>(Credentials::new("token").expires_in(*expiry - now)))
    });
    let broker = builder.connect(&Shutdown::new()).await.unwrap();
    let mut events = broker.events();
    sleep(HOUR * 3).await;
    assert!(disconnects(&mut events).is_empty());
    assert!(*calls.lock().unwrap() < 70, "{calls:?}");
}

#[tokio::test(start_paused = true)]
async fn a_token_that_the_broker_refuses_costs_a_reconnect() {
    let memory = MemoryBroker::new();
    memory.set_password("good");
    let issuer = Issuer::new(Answer::Token("good"));
    let broker = issuer.connect(&memory).await;
    let mut events = broker.events();
    let consumer = consume(&broker, handler(|| async {}));

    issuer.set(Answer::Token("bad"));
    sleep(HOUR / 2 + secs(30)).await;
    assert!(disconnects(&mut events)[0].to_string().contains("New secret was refused"));
    issuer.set(Answer::Token("good"));
    next_event(&mut events, |event| matches!(event, Event::Resubscribed { .. })).await;
    consumer.stop().await;
}

#[tokio::test(start_paused = true)]
async fn another_username_takes_a_new_connection_just_before_the_old_login_expires() {
    let memory = MemoryBroker::new();
    let issuer = Issuer::new(Answer::TokenFor("first"));
    let broker = issuer.connect(&memory).await;
    let mut events = broker.events();
    issuer.set(Answer::TokenFor("second"));
    sleep(HOUR + secs(60)).await;
    assert_eq!(issuer.minutes_asked_at(), [0, 0, 30, 30, 59, 59]);
    assert_eq!((disconnects(&mut events).len(), memory.connections()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn a_blocked_connection_is_kept_and_renewed_when_the_alarm_ends() {
    let memory = MemoryBroker::new();
    let issuer = Issuer::new(Answer::Token("first"));
    let broker = issuer.connect(&memory).await;
    let mut events = broker.events();
    memory.block("low on memory");
    broker.publisher().send(Outgoing::to_queue("q", "body")).await.unwrap_err();

    sleep(secs(100 * 60)).await;
    issuer.set(Answer::Token("second"));
    memory.set_password("second");
    memory.unblock();
    sleep(secs(60)).await;
    assert_eq!(issuer.minutes_asked_at(), [0, 0, 30, 60, 90, 100]);
    assert!(disconnects(&mut events).is_empty());
    assert_eq!(memory.messages("q").len(), 1);
}
