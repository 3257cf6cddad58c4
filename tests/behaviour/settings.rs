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
        ("CONSUMER__PREFETCH", "many", "many"),
        ("CONSUMER__PREFETCH", "70000", "70000"),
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
