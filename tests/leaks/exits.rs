//! Each test plants a secret of its own, and looks for it in every way out.

use std::fmt::Debug;

use serde_json::json;
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_rabbitmq::{
    body::EncryptionLayer,
    credentials::Credentials,
    reply::{ReplyLayer, Requester},
    stream::{Reader, Start},
    *,
};

use crate::{recording::recording, support::*};

/// What has left the process, by the way that it took.
struct Exits(Vec<(String, String)>);

impl Exits {
    async fn of(world: &World, health: &Health) -> Self {
        let memory = world.memory.as_ref().unwrap();
        let mut exits = vec![
            ("log".to_owned(), recording().log()),
            ("spans".to_owned(), format!("{:?}", recording().spans())),
            ("metrics".to_owned(), prometheus().render()),
            ("health".to_owned(), serde_json::to_string(&health.report().await).unwrap()),
        ];
        for queue in memory.queues() {
            for message in memory.messages(&queue) {
                let headers = message.properties().headers.iter();
                let texts: Vec<_> = headers.filter_map(|(_, value)| value.as_str()).collect();
                let body = String::from_utf8_lossy(message.body());
                exits.push((queue.clone(), format!("{texts:?} {body}")));
            }
        }
        Self(exits)
    }

    fn and(mut self, way: &str, shown: impl Debug) -> Self {
        self.0.push((way.to_owned(), format!("{shown:?}")));
        self
    }

    fn holding(&self, secret: &str) -> Vec<&str> {
        let mut ways: Vec<_> = self
            .0
            .iter()
            .filter(|(_, text)| text.contains(secret))
            .map(|(way, _)| &**way)
            .collect();
        ways.dedup();
        ways
    }
}

fn encryption() -> EncryptionLayer {
    EncryptionLayer::new(format!("k={}", "ab".repeat(32)).parse().unwrap())
}

async fn send_encrypted(broker: &Broker, queue: &str, body: &str) {
    encryption().layer(broker.publisher()).oneshot(Outgoing::to_queue(queue, body)).await.unwrap();
}

async fn publish_in_every_way(
    State(broker): State<Broker>,
    message: Message,
    body: String,
) -> Outcome {
    let (publisher, to) = (broker.publisher(), |queue: &str| Outgoing::to_queue(queue, &*body));
    publisher.send(to("sent")).await.unwrap();
    publisher.send(Outgoing::raw("", "raw", Properties::default(), body.clone())).await.unwrap();
    publisher.send_all([to("sent-together")]).await.remove(0).unwrap();
    publisher.clone().oneshot(to("called")).await.unwrap();
    publisher.send(to("sent").delay(secs(60))).await.unwrap();
    drop(Requester::start(&broker).await.unwrap().timeout(ms(1)).oneshot(to("asked")).await);

    let (made_here, made_there) = (to("moved"), body.clone());
    let elsewhere = async move {
        publisher.send(made_here).await.unwrap();
        publisher
            .send(Outgoing::to_queue("spawned", made_there).caused_by(&message))
            .await
            .unwrap();
    };
    tokio::spawn(elsewhere).await.unwrap();

    // As the outbox does.
    let (exchange, key, properties, stored) = to("stored").into_parts().unwrap();
    let relaying = async move {
        broker.publisher().send(Outgoing::raw(exchange, key, properties, stored)).await
    };
    tokio::spawn(relaying).await.unwrap().unwrap();
    Outcome::reject(format!("cannot use {body}")).and_publish(to("outcome"))
}

#[tokio::test(start_paused = true)]
async fn a_body_that_came_encrypted_leaves_in_no_way_as_plaintext() {
    const SECRET: &str = "s3cr3t-body";
    const TARGETS: [&str; 11] = [
        "sent",
        "raw",
        "sent-together",
        "called",
        "asked",
        "moved",
        "spawned",
        "stored",
        "outcome",
        "batched",
        "hooked",
    ];
    recording();
    let world = World::memory();
    let queues =
        TARGETS.into_iter().fold(Topology::new().queue("q").queue("batches"), Topology::queue);
    let broker = world.with(queues.delay_queues()).await;
    let stack = ServiceBuilder::new()
        .layer(encryption())
        .layer(from_fn(|mut message: Message, next: Next| {
            hooks::on_set_aside(&mut message, |failure, seen| {
                failure.and_publish(Outgoing::to_queue("hooked", seen.body().to_vec()))
            });
            next.run(message)
        }))
        .service(handler(publish_in_every_way).with_state(broker.clone()));
    let _single = consume(&broker, stack);
    let publisher = broker.publisher();
    let batched = batch(move |bodies: Vec<String>| {
        let publisher = publisher.clone();
        async move { publisher.send(Outgoing::to_queue("batched", bodies.concat())).await }
    });
    let _batches = start(&broker, Consumer::new(&broker, "batches"), encryption().layer(batched));
    for queue in ["q", "batches"] {
        send_encrypted(&broker, queue, SECRET).await;
    }
    for queue in TARGETS.into_iter().chain(["q.dlq"]) {
        world.wait_for_depth(queue, 1).await;
    }

    assert_eq!(Exits::of(&world, &Health::new(&broker)).await.holding(SECRET), [""; 0]);
    let bodies = body::BodyLayer::new().encryption(encryption());
    for queue in TARGETS {
        assert_eq!(
            text(&bodies.decode(world.take_one(queue).await).await.unwrap()),
            SECRET,
            "{queue}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_may_work_for_an_encrypted_message_must_say_how_to_send() {
    let world = World::memory();
    let broker = world.with(Topology::new().queue("q").queue("plain").queue("out")).await;
    let from_a_task = async |make: fn() -> Outgoing| {
        let publisher = broker.publisher();
        tokio::spawn(async move { publisher.send(make()).await }).await.unwrap()
    };
    from_a_task(|| Outgoing::to_queue("out", "before")).await.unwrap();

    let (tell, mut told) = tokio::sync::mpsc::unbounded_channel();
    let publisher = broker.publisher();
    let spawning = handler(move |body: String| async move {
        tokio::spawn(async move {
            let careless = publisher.send(Outgoing::to_queue("out", body.clone())).await;
            let encrypting = encryption().layer(publisher);
            encrypting.oneshot(Outgoing::to_queue("out", body)).await.unwrap();
            tell.send(careless).unwrap();
        });
    });
    let _consumer = consume(&broker, encryption().layer(spawning));
    send_encrypted(&broker, "q", "s3cr3t-spawned").await;
    let refusal = told.recv().await.unwrap().unwrap_err();
    assert_eq!(refusal.kind(), PublishErrorKind::Invalid);
    assert!(refusal.to_string().contains("plaintext"), "{refusal}");

    from_a_task(|| Outgoing::to_queue("out", "asked for").plaintext()).await.unwrap();
    let passing_on = handler(async |body: String| Outgoing::to_queue("out", body));
    let _other = start(&broker, Consumer::new(&broker, "plain"), passing_on);
    world.send([Outgoing::to_queue("plain", "of another queue")]).await;
    let sent = world.take("out", 4).await;
    assert!(!format!("{:?}", sent[1].body()).contains("s3cr3t"));
    assert_eq!([0, 2, 3].map(|it| text(&sent[it])), ["before", "asked for", "of another queue"]);
}

#[tokio::test(start_paused = true)]
async fn a_publish_is_plaintext_when_that_is_asked_for() {
    let world = World::memory();
    let broker = world.with(Topology::new().queue("q").queue("open")).await;
    let announce = handler(async |State(publisher): State<Publisher>| {
        let open = || Outgoing::to_queue("open", "for all").plaintext();
        publisher.send(open()).await.unwrap();
        let only_decoding = body::BodyLayer::new().encryption(encryption()).encode_if(|_| false);
        only_decoding
            .layer(publisher)
            .oneshot(Outgoing::to_queue("open", "for all"))
            .await
            .unwrap();
        Outcome::ack().and_publish(open())
    });
    let _consumer = consume(&broker, encryption().layer(announce.with_state(broker.publisher())));
    send_encrypted(&broker, "q", "body").await;
    assert!(world.take("open", 3).await.iter().all(|message| text(message) == "for all"));
}

#[tokio::test(start_paused = true)]
async fn a_claim_check_in_a_handler_stores_no_plaintext() {
    let (world, folder) = (World::memory(), tempfile::tempdir().unwrap());
    let broker = world.with(Topology::new().queue("q").queue("next")).await;
    let storing =
        body::ClaimCheckLayer::new(body::FileStore::open(folder.path()).unwrap()).threshold(0);
    let publisher = storing.layer(broker.publisher());
    let passes_on =
        handler(move |body: String| publisher.clone().oneshot(Outgoing::to_queue("next", body)));
    let _consumer = consume(&broker, encryption().layer(passes_on));
    send_encrypted(&broker, "q", "s3cr3t").await;
    eventually("it is passed on", async || world.depth("next").await == 1).await;
    let stored =
        std::fs::read(folder.path().read_dir().unwrap().next().unwrap().unwrap().path()).unwrap();
    assert!(!String::from_utf8_lossy(&stored).contains("s3cr3t"));
}

#[test]
fn a_caller_is_told_the_words_that_the_handler_gave() {
    let request = Message::builder().build();
    let told = |result: Result<Outcome, BoxError>| {
        Outcome::from_result(result, &request).public_reason(&request)
    };
    assert!(told(Err(fatal("we do not sell that").into())).ends_with(": we do not sell that"));
    assert_eq!(told(Ok(Outcome::reject("sold out"))), "the handler rejected it: sold out");
    let explained = || Outcome::retry(String::from("s3cr3t")).with_reason("try tea");
    assert_eq!(told(Ok(explained())), "try tea");
    assert_eq!(told(Ok(explained().with_preface("exhausted"))), "exhausted: try tea");
}

#[test]
fn debug_shows_no_body_and_no_value_of_a_header() {
    let outgoing = Outgoing::to_queue("q", "s3cr3t").header("authorization", "s3cr3t");
    let builder = || Message::builder().body("s3cr3t").header("authorization", "s3cr3t");
    let outcome = Outcome::ack().and_publish(outgoing.clone());
    let shown = format!("{outgoing:?} {outcome:?} {:?} {:?}", builder(), builder().build());
    assert!(!shown.contains("s3cr3t") && shown.contains("body_len: 6"), "{shown}");
}

#[tokio::test(start_paused = true)]
async fn an_error_reaches_only_the_log_and_the_dead_letter() {
    const SECRET: &str = "s3cr3t-error";
    fn internal() -> std::io::Error {
        std::io::Error::other(format!("GET /prices?key={SECRET} failed"))
    }
    recording();
    let world = World::memory();
    let topology =
        Topology::new().queue("q").queue("replies").queue("unready").queue(Queue::stream("s"));
    let broker = world.with(topology).await;
    let fails = handler(move |how: String| async move {
        match &*how {
            "fatal" => Err(fatal(internal()))?,
            "formatted" => Err(fatal(internal().to_string()))?,
            "unreadable" => Err(unreadable(internal()))?,
            "reject" => Ok(Outcome::reject(internal())),
            "park" => Ok(Outcome::park(internal())),
            "panic" => panic!("{}", internal()),
            "commit" => Ok(Outcome::ack().before_ack(async move { Err(internal())? })),
            _ => Err::<_, BoxError>(internal().into()),
        }
    });
    let stack = ServiceBuilder::new()
        .layer(ReplyLayer::new())
        .layer(ParkLayer::new().redact(|reason| reason.replace("GET", "")))
        .layer(RetryRungLayer::new(RetryPolicy::fixed(2, ms(1))))
        .service(fails.clone());
    let _responder = consume(&broker, stack);
    let ways = ["fatal", "formatted", "unreadable", "reject", "park", "panic", "commit", "retry"];
    world
        .send(
            ways.map(|how| {
                Outgoing::to_queue("q", how).id(how).header("acemq-reply-to", "replies")
            }),
        )
        .await;
    world.wait_for_depth("replies", ways.len()).await;

    world.send([Outgoing::to_queue("s", "fatal"), Outgoing::to_queue("unready", "")]).await;
    let stopped = Reader::new(&broker, "s", Start::First).run(fails).await.unwrap_err();
    assert!(stopped.to_string().contains(SECRET), "the application is told all");
    let unready = Consumer::new(&broker, "unready").shutdown_on_failure(false);
    unready.run(FailsToReady(|| internal().to_string().into())).await.unwrap_err();

    let health =
        Health::new(&broker).check("prices", move || async move { Err::<(), _>(internal()) });
    let exits = Exits::of(&world, &health).await;
    assert_eq!(exits.holding(SECRET), ["log", "spans", "q.dlq", "q.parked"]);
    for reply in world.take("replies", ways.len()).await {
        let id = reply.envelope().correlation_id();
        let told = reply.header("acemq-error").unwrap().as_str().unwrap();
        assert!(told.contains(id), "{told}");
        assert!(!recording().lines(&[&format!("id=\"{id}\""), SECRET]).is_empty(), "{id}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_that_fails_under_a_router_is_named_in_health_without_its_error() {
    let world = World::memory();
    let broker = world.with_queue(&once()).await;
    let _consumer =
        consume(&broker, Router::new().fallback(FailsToReady(|| "s3cr3t-route".into())));
    world.send_numbers("q", 1).await;
    let detail = degraded_with(&Health::new(&broker), &["a service failed"]).await;
    assert!(!detail.contains("s3cr3t"), "{detail}");
}

/// Health quotes the error of a stuck message's publish.
#[tokio::test(start_paused = true)]
async fn a_publish_that_fails_for_want_of_credentials_does_not_quote_the_provider() {
    let world = World::memory();
    let answers = std::sync::Mutex::new(vec![Credentials::new("token"); 2]);
    let provider = move || std::future::ready(answers.lock().unwrap().pop().ok_or("s3cr3t-vault"));
    let builder = Broker::builder(&world.url).credentials(provider);
    let broker = builder.connect(&Shutdown::new()).await.unwrap();
    world.cut_connections().await;
    down_with(&Health::new(&broker), "provider failed").await;

    let error = broker.publisher().send(Outgoing::to_queue("q", "")).await.unwrap_err().to_string();
    assert!(error.contains("provider failed") && !error.contains("s3cr3t"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_redaction_that_panics_leaves_no_text_and_keeps_its_destination() {
    const SECRET: &str = "s3cr3t-ü";
    recording();
    let world = World::memory();
    let broker = world.with(Topology::new().queue("q").queue("graveyard")).await;
    let graveyard = || Destination::Queue("graveyard".into());
    let cuts_inside_a_character = |reason: &str| reason[..reason.len() - 1].to_owned();
    let stack = ServiceBuilder::new()
        .layer(DeadLetterLayer::new().destination(graveyard()).redact(cuts_inside_a_character))
        .layer(ParkLayer::new().destination(graveyard()).redact(cuts_inside_a_character))
        .service(handler(|Json(number): Json<u8>| async move {
            if number == 0 { Outcome::reject(SECRET) } else { Outcome::park(SECRET) }
        }));
    let _consumer = consume(&broker, stack);
    world.send_numbers("q", 2).await;
    world.wait_for_depth("graveyard", 2).await;
    assert_eq!(Exits::of(&world, &Health::new(&broker)).await.holding(SECRET), [""; 0]);
}

/// Each setting but those whose value is a name that is meant to be seen.
const SETTINGS: [&str; 34] = [
    "url",
    "password",
    "password_file",
    "login_wait",
    "format",
    "prefetch",
    "publisher_confirms",
    "max_outstanding_publishes",
    "max_message_size",
    "confirm_timeout",
    "connection_timeout",
    "consumer.prefetch",
    "consumer.concurrency",
    "consumer.declare",
    "consumer.auto_start",
    "consumer.shutdown_timeout",
    "consumer.retry.enabled",
    "consumer.retry.kind",
    "consumer.retry.max_attempts",
    "consumer.retry.initial_delay",
    "consumer.retry.max_delay",
    "consumer.retry.give_up_after",
    "consumer.retry.wait_in_broker_from",
    "tls.certificate_authority",
    "tls.client_certificate",
    "tls.client_key",
    "tls.client_key_password",
    "tls.verification",
    "topology.queues",
    "topology.exchanges",
    "topology.bindings",
    "topology.declare_retry_rungs",
    "health.timeout",
    "health.unhealthy_status_code",
];

#[tokio::test]
async fn no_setting_and_no_url_is_quoted() {
    const SECRET: &str = "739104739104739104";
    recording();
    let world = World::memory();
    let mut exits = Exits(Vec::new());
    for name in SETTINGS {
        let variable = format!("ACEMQ_{}", name.replace('.', "__").to_uppercase());
        let word = format!("x{SECRET}");
        let nested = |value| name.rsplit('.').fold(value, |inner, key| json!({key: inner}));
        let from_a_file = |value| serde_json::from_value::<Settings>(nested(value));
        exits = exits
            .and(&variable, Settings::from_vars([(&variable, &word)]))
            .and(name, from_a_file(json!(word)))
            .and(name, from_a_file(json!([word])))
            .and(name, from_a_file(json!(SECRET.parse::<u64>().unwrap())).err());
    }

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let host = listener.local_addr().unwrap();
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    for url in [
        format!("amqp://me:{SECRET}@{host}"),
        format!("amqp://me:{SECRET}/x@{host}"),
        format!("http://me:{SECRET}@{host}"),
        format!("amqps://{host}?password={SECRET}&certfile={SECRET}"),
        format!("amqp://{host}?heartbeat=x{SECRET}"),
    ] {
        let builder = Broker::builder(&url).startup_wait(ms(0));
        exits =
            exits.and("builder", &builder).and("connect", builder.connect(&Shutdown::new()).await);
    }
    exits.0.extend(Exits::of(&world, &Health::new(world.observer().await)).await.0);
    assert_eq!(exits.holding(SECRET), [""; 0]);
}

#[tokio::test]
async fn a_url_alone_never_turns_a_check_of_the_broker_off() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let host = listener.local_addr().unwrap();
    for (url, remedy) in [
        (format!("amqps://{host}?verify=verify_none"), "danger_skip_verification"),
        (format!("amqps://{host}?verify=verify_peer"), "disagrees"),
        (format!("amqp://{host}?verify=verify_peer"), "amqps://"),
        (format!("amqp://{host}?server_name_indication=broker.test"), "amqps://"),
    ] {
        let setting = if remedy == "disagrees" { "nothing-at-all" } else { "certificate" };
        let vars = [("ACEMQ_URL", &*url), ("ACEMQ_TLS__VERIFICATION", setting)];
        let (builder, shutdown) = (Settings::from_vars(vars).unwrap().broker(), Shutdown::new());
        tokio::select! {
            _ = listener.accept() => panic!("{url} connects"),
            Err(error) = builder.connect(&shutdown) => assert!(error.to_string().contains(remedy), "{error}"),
        }
    }
}
