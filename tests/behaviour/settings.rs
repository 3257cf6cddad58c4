use tower_rabbitmq::*;

use crate::support::*;

fn read(vars: &[(&str, &str)]) -> Result<Settings, Error> {
    Settings::from_vars(vars.iter().map(|(name, value)| (format!("ACEMQ_{name}"), value)))
}

#[test]
fn the_defaults_are_acemqs() {
    let settings = Settings::from_vars([("PATH", "/bin"), ("ACEMQ_PREFETCH", "")]).unwrap();
    assert_eq!(
        (settings.concurrency(), settings.auto_start(), settings.retry_policy().delay_after(1)),
        (1, true, None)
    );
    let enabled = read(&[("CONSUMER__RETRY__ENABLED", "true")]).unwrap();
    assert_eq!(enabled.retry_policy(), RetryPolicy::exponential(3, secs(1)).max_delay(secs(60)));
}

#[test]
fn values_read_as_people_write_them() {
    for delay in ["20", "20s", "PT20S", "pt20s", "20.0", " 20 seconds\r", "20S", "20000ms"] {
        for (enabled, kind) in [
            ("true", "fixed"),
            ("True", "FIXED"),
            ("1", "Fixed"),
            ("yes", " fixed "),
            ("ON", "fixed"),
        ] {
            let vars = [
                ("CONSUMER__RETRY__ENABLED", enabled),
                ("CONSUMER__RETRY__KIND", kind),
                ("consumer__retry__initial_delay", delay),
            ];
            assert_eq!(
                read(&vars).unwrap().retry_policy(),
                RetryPolicy::fixed(3, secs(20)),
                "{vars:?}"
            );
        }
    }
}

#[test]
fn a_bad_value_or_name_is_reported_with_its_variable() {
    for (name, value, explanation) in [
        ("CONSUMER__PREFETCH", "many", "expected an integer"),
        ("CONSUMER__PREFETCH", "70000", "16 bit"),
        ("CONSUMER__CONCURRENCY", "0", "nonzero"),
        ("CONSUMER__SHUTDOWN_TIMEOUT", "-5", "not a duration"),
        ("CONSUMER__RETRY__MAX_DELAY", "1 fortnight", "not a duration"),
        ("CONSUMER__RETRY__KIND", "linear", "exponential"),
        ("CONSUMER__RETRY__ENABLED", "maybe", "boolean"),
        ("PUBLISHER_CONFIRMS", "false", "cannot be turned off"),
        ("FORMAT", "xml", "json"),
        ("HEALTH__UNHEALTHY_STATUS_CODE", "42", "200 to 599"),
        ("TOPOLOGY__QUEUES", r#"[{"nmae": "q"}]"#, "nmae"),
        ("CONSUMER__PREFTECH", "5", "prefetch"),
        ("CONSUMER_PREFETCH", "5", "unknown field"),
        ("CONSUMR__PREFETCH", "5", "consumer"),
        ("PASWORD", "hunter2", "password"),
    ] {
        let error = read(&[(name, value)]).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("ACEMQ_{name}: ")) && error.contains(explanation),
            "{name}: {error}"
        );
        assert!(!error.contains("hunter2"));
    }
}

#[test]
fn debug_shows_no_password() {
    let settings = read(&[
        ("URL", "amqp://me:hunter2@host"),
        ("PASSWORD", "hunter2"),
        ("TLS__CLIENT_KEY_PASSWORD", "hunter2"),
        ("TLS__SERVER_NAME", "host"),
    ]);
    let settings = settings.unwrap();
    assert!(!format!("{settings:?} {:?}", settings.broker()).contains("hunter2"));
}

#[test]
fn variables_and_serde_give_the_same_topology() {
    let from_vars = read(&[
        (
            "TOPOLOGY__QUEUES",
            r#"[{"name": "q", "dead_letter": true, "args": {"x-max-length": 5}}, {"name": "tmp", "auto_delete": true}]"#,
        ),
        ("TOPOLOGY__EXCHANGES", r#"[{"name": "shop"}]"#),
        ("TOPOLOGY__BINDINGS", r#"[{"queue": "q", "exchange": "shop", "routing_key": "order.*"}]"#),
        ("CONSUMER__RETRY__ENABLED", "1"),
        ("CONSUMER__RETRY__INITIAL_DELAY", "30"),
    ]);
    let from_serde: Settings = serde_json::from_value(serde_json::json!({
        "topology": {
            "queues": [{"name": "q", "dead_letter": true, "args": {"x-max-length": 5}}, {"name": "tmp", "auto_delete": true}],
            "exchanges": [{"name": "shop"}],
            "bindings": [{"queue": "q", "exchange": "shop", "routing_key": "order.*"}],
        },
        "consumer": {"retry": {"enabled": true, "initial_delay": 30}},
    }))
    .unwrap();

    let plan = from_vars.unwrap().topology().to_string();
    assert_eq!(plan, from_serde.topology().to_string());
    for step in [
        r#"topic exchange "shop""#,
        r#"classic queue "tmp""#,
        r#""q.dlq" x-max-length=5"#,
        "q.retry.30s",
        "q.retry.1m",
        "order.*",
    ] {
        assert!(plan.contains(step), "{step} is not in\n{plan}");
    }
}

#[test]
fn a_secret_in_the_wrong_variable_is_not_shown() {
    for name in [
        "PREFETCH",
        "CONFIRM_TIMEOUT",
        "FORMAT",
        "MAX_MESSAGE_SIZE",
        "CONSUMER",
        "CONSUMER__DECLARE",
        "TLS",
        "TLS__VERIFICATION",
        "TLS__CERTIFICATE_AUTHORITY",
        "TLS__CLIENT_CERTIFICATE",
        "TLS__CLIENT_KEY",
        "TOPOLOGY__QUEUES",
    ] {
        for value in
            ["hunter2", "\"hunter2\"", "amqp://me:Hunter2@host", "hunter2, expected hunter2"]
        {
            let shown = format!("{:?}", read(&[(name, value)]).map(|it| (it.broker(), it)));
            assert!(!shown.to_lowercase().contains("hunter2"), "{name}: {shown}");
        }
    }
}

#[test]
fn the_variables_that_kubernetes_makes_for_a_service_are_passed_over() {
    for service in ["ACEMQ", "ACEMQ_WORKER", "ACEMQ_CONSUMER"] {
        let injected = [
            ("SERVICE_HOST", "10.0.0.11"),
            ("SERVICE_PORT", "8080"),
            ("SERVICE_PORT_HTTP_METRICS", "8080"),
            ("PORT", "tcp://10.0.0.11:8080"),
            ("PORT_8080_TCP", "tcp://10.0.0.11:8080"),
            ("PORT_8080_TCP_PROTO", "tcp"),
            ("PORT_8080_TCP_PORT", "8080"),
            ("PORT_8080_TCP_ADDR", "10.0.0.11"),
        ];
        let with = |name: &str| {
            let injected = injected.map(|(suffix, value)| (format!("{service}_{suffix}"), value));
            Settings::from_vars(injected.into_iter().chain([(name.to_owned(), "8")]))
        };
        assert_eq!(with("ACEMQ_CONSUMER__CONCURRENCY").unwrap().concurrency(), 8);
        with("ACEMQ_CONSUMER_CONCURRENCY").unwrap_err();
    }
    read(&[("PORT", "5672")]).unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn one_setting_raises_the_size_limit_for_publishing_and_for_parking() {
    const LIMIT: usize = 17 << 20;
    for limit in ["17825792", "17MiB", "17 mib"] {
        let settings = read(&[("URL", "memory://"), ("MAX_MESSAGE_SIZE", limit)]).unwrap();
        let broker = settings.broker().connect(&Shutdown::new()).await.unwrap();
        broker.declare(Topology::new().work_queue("q", &once())).await.unwrap();
        let send =
            async |size| broker.publisher().send(Outgoing::to_queue("q", vec![7; size])).await;
        assert_eq!(send(LIMIT + 1).await.unwrap_err().kind(), PublishErrorKind::TooLarge);
        send(LIMIT).await.unwrap();

        let consumer = consume(&broker, full_stack(once(), 1, handler(|| async {})));
        let memory = broker.memory().unwrap();
        memory.settled().await;
        assert_eq!((memory.messages("q").len(), memory.messages("q.parked").len()), (0, 0));
        consumer.stop().await;
    }
    for bad in ["0", "-1", "lots"] {
        let error = read(&[("MAX_MESSAGE_SIZE", bad)]).unwrap_err().to_string();
        assert!(
            error.starts_with("ACEMQ_MAX_MESSAGE_SIZE: ") && error.contains("16MiB"),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_lower_size_limit_parks_nothing_that_is_already_queued() {
    let world = World::memory();
    let broker = Broker::builder(&world.url).max_message_size(10);
    let broker = broker.connect(&Shutdown::new()).await.unwrap();
    broker.declare(Topology::new().work_queue("q", &once())).await.unwrap();
    world.send([Outgoing::to_queue("q", vec![7; 11])]).await;
    let consumer = consume(&broker, full_stack(once(), 1, handler(|| async {})));
    broker.memory().unwrap().settled().await;
    assert_eq!(world.depth("q.parked").await, 0);
    consumer.stop().await;
}

#[test]
fn any_retry_setting_turns_retries_on_unless_they_are_turned_off() {
    let attempts = ("CONSUMER__RETRY__MAX_ATTEMPTS", "5");
    let policy = |vars: &[_]| read(vars).unwrap().retry_policy();
    assert_eq!(policy(&[attempts]), RetryPolicy::exponential(5, secs(1)).max_delay(secs(60)));
    assert_eq!(policy(&[("CONSUMER__RETRY__KIND", "fixed")]), RetryPolicy::fixed(3, secs(1)));
    assert_eq!(policy(&[attempts, ("CONSUMER__RETRY__ENABLED", "false")]).delay_after(1), None);
}

#[tokio::test]
async fn a_file_is_read_as_the_environment_is() {
    let memory = MemoryBroker::new();
    let file = serde_json::json!({
        "url": memory.url(),
        "prefetch": "10",
        "tls": null,
        "password_file": "",
        "max_message_size": " 1 MiB ",
        "consumer": {"concurrency": " 4", "auto_start": "no", "retry": {"enabled": 1, "initial_delay": null}},
        "topology": {"queues": null, "bindings": []},
    });
    let settings: Settings = serde_json::from_value(file).unwrap();
    assert_eq!((settings.concurrency(), settings.auto_start()), (4, false));
    assert_eq!(settings.retry_policy(), RetryPolicy::exponential(3, secs(1)).max_delay(secs(60)));
    let broker = settings.broker().connect(&Shutdown::new()).await.unwrap();
    assert_eq!(settings.consumer(&broker, "q").handle().status().prefetch, 10);

    for (file, named) in [
        (r#"{"consumer": {"prefetch": "many"}}"#, "consumer.prefetch: "),
        (r#"{"password": 739104}"#, "password: "),
        (r#"{"tls": {"client_key": "a.key"}}"#, "tls.client_key: "),
    ] {
        let error = serde_json::from_str::<Settings>(file).unwrap_err().to_string();
        assert!(error.starts_with(named), "{error}");
    }
}

#[test]
fn a_duration_or_a_size_that_could_mean_two_things_is_refused() {
    for (name, values) in [
        ("CONFIRM_TIMEOUT", &["1,500", "1,500s", "1M", "1:30", "1 month", "inf", "NaN"][..]),
        ("MAX_MESSAGE_SIZE", &["1,500", "16 Mbit", "1.500", "-1", "0"]),
    ] {
        let accepted: Vec<_> =
            values.iter().filter(|value| read(&[(name, value)]).is_ok()).collect();
        assert!(accepted.is_empty(), "{name}: {accepted:?}");
    }
    for (name, values) in [
        (
            "CONFIRM_TIMEOUT",
            &["90", "1.5m", "1m30s", "1 min 30 sec", "PT1M30S", "00:01:30", "90 Seconds"][..],
        ),
        ("MAX_MESSAGE_SIZE", &["16777216", "16MiB", "16 mib", "16Mi", "16MB", "1.5 MB"]),
    ] {
        values.iter().for_each(|value| drop(read(&[(name, value)]).expect(value)));
    }
}

#[tokio::test]
async fn a_password_file_is_read_as_it_was_saved_or_the_cause_is_named() {
    let (memory, file) = (MemoryBroker::new(), tempfile::NamedTempFile::new().unwrap());
    memory.set_password("pässword");
    let connect = async |content: Vec<u8>| {
        std::fs::write(&file, content).unwrap();
        let builder = Broker::builder(memory.url()).password_file(file.path());
        builder.login_wait(ms(0)).startup_wait(ms(0)).connect(&Shutdown::new()).await
    };
    let utf16 = || "\u{feff}pässword\r\n".encode_utf16();
    connect(utf16().flat_map(u16::to_le_bytes).collect()).await.unwrap();
    connect(utf16().flat_map(u16::to_be_bytes).collect()).await.unwrap();
    for (content, cause) in [
        ("pässword  \n".as_bytes(), "ends with a space"),
        ("pässword\nanother\n".as_bytes(), "several lines"),
        (b"p\xe4ssword", "UTF-8"),
    ] {
        let error = connect(content.to_vec()).await.unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("ssword\n"), "{error}");
    }
}
