//! A connect that fails says what is likely to be wrong.

use tower_rabbitmq::*;

use crate::support::*;

on_rabbitmq!(
    a_name_in_the_brokers_words_changes_nothing,
    a_login_that_the_broker_cuts_off_names_its_likely_cause,
);

async fn refusal(builder: BrokerBuilder) -> Error {
    builder.startup_wait(ms(0)).connect(&Shutdown::new()).await.unwrap_err()
}

async fn a_name_in_the_brokers_words_changes_nothing(world: &World) {
    for name in ["rate-limiter", "deprecated", "x: connection limit (1) is reached"] {
        let error = refusal(Broker::builder(&world.url).virtual_host(name)).await;
        assert_eq!(error.kind(), ErrorKind::AccessRefused, "{error}");
    }
}

async fn a_login_that_the_broker_cuts_off_names_its_likely_cause(world: &World) {
    let external =
        refusal(Broker::builder(&format!("{}?auth_mechanism=external", world.url))).await;
    assert!(external.to_string().contains("rabbitmq_auth_mechanism_ssl"), "{external}");
    let long = refusal(Broker::builder(&world.url).password("t".repeat(10_000))).await;
    assert!(long.to_string().contains("10000 bytes"), "{long}");
}
