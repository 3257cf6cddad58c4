use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_rabbitmq::*;

use crate::support::{node::free_port, *};

on_rabbitmq!(
    a_refused_login_is_named_without_the_password,
    urls_work_as_people_write_them,
    a_dead_url_in_a_list_is_passed_over,
    the_connections_carry_the_name,
);

async fn failure(url: &str) -> Error {
    let builder = Broker::builder(url).startup_wait(ms(0));
    assert!(!format!("{builder:?}").contains("hunter2"));
    let error = builder.connect(&Shutdown::new()).await.unwrap_err();
    assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
    error
}

async fn assert_invalid(url: &str, explanation: &str) {
    let error = failure(url).await;
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains(explanation),
        "{url}: {error}"
    );
}

#[tokio::test]
async fn a_bad_url_is_explained_without_the_password() {
    for (url, explanation) in [
        ("", "must start with amqp://"),
        ("me:hunter2@127.0.0.1", "must start with amqp://"),
        ("http://me:hunter2@127.0.0.1", "must start with amqp://"),
        ("amqp://me:hunter2@127.0.0.1:port", "invalid port"),
        ("amqp://me:12/hunter2@127.0.0.1", "%2F"),
        ("amqp://me:hunter2#1@127.0.0.1", "%23"),
        ("amqp://me:hunter2@127.0.0.1,127.0.0.2", "its own amqp://"),
        ("amqp://127.0.0.1:1, amqp://me:hunter2@127.0.0.1:99999", "number 2"),
    ] {
        assert_invalid(url, explanation).await;
    }
}

#[tokio::test]
async fn urls_that_are_not_joined_by_commas_are_explained() {
    let url = "amqp://me:hunter2@127.0.0.1:1";
    for separator in [";", "; ", " ", "\n", "|"] {
        assert_invalid(&[url, url].join(separator), "commas between").await;
    }
    assert_invalid(&format!("{url};127.0.0.1:2"), "its own amqp://").await;
    assert_invalid(&format!("{url},127.0.0.1:2"), "its own amqp://").await;
    assert_invalid(&format!("\"{url}\""), "quotes").await;
}

#[tokio::test]
async fn a_parameter_that_is_unknown_or_wrong_is_named() {
    for (query, explanation) in [
        ("heartbeet=5", "\"heartbeet\""),
        ("heartbeat=5&cacertfle=hunter2", "\"cacertfle\""),
        ("hunter2", "no value"),
        ("heartbeat=hunter2", "heartbeat"),
        ("connection_timeout=5s", "connection_timeout"),
        ("verify=hunter2", "verify_peer"),
        ("keyfile=hunter2", "certfile"),
    ] {
        assert_invalid(&format!("amqps://127.0.0.1:1?{query}"), explanation).await;
    }
    assert_invalid("amqp://127.0.0.1:1?cacertfile=ca.pem", "amqps://").await;
}

#[tokio::test]
async fn a_parameter_of_another_client_is_passed_over_with_a_warning() {
    let url = format!("amqp://127.0.0.1:{}?connection_attempts=3&heartbeat=5&", free_port());
    let (error, warnings) = logs::with_warnings(failure(&url)).await;
    assert_eq!(error.kind(), ErrorKind::Connection);
    assert!(
        warnings.contains("connection_attempts") && !warnings.contains("heartbeat"),
        "{warnings}"
    );
}

#[tokio::test]
async fn the_urls_connection_timeout_holds_unless_the_builder_has_one() {
    let mute = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("amqp://{}?connection_timeout=70", mute.local_addr().unwrap());
    let builder = Broker::builder(&url).startup_wait(ms(0));
    for (builder, timeout) in [(builder.clone(), "70ms"), (builder.connect_timeout(ms(50)), "50ms")]
    {
        let error = builder.connect(&Shutdown::new()).await.unwrap_err();
        assert!(error.to_string().ends_with(&format!("no answer within {timeout}")), "{error}");
    }
}

#[tokio::test]
async fn an_unreachable_broker_is_named_without_the_password() {
    let port = free_port();
    let error = failure(&format!("amqp://me:hunter2@127.0.0.1:{port}")).await;
    assert_eq!(error.kind(), ErrorKind::Connection);
    assert!(
        error
            .to_string()
            .starts_with(&format!("cannot connect to amqp://127.0.0.1:{port}: Connection refused")),
        "{error}"
    );
}

#[tokio::test]
async fn a_server_that_never_answers_is_given_up_at_the_timeout_or_the_shutdown() {
    let mute = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let builder = Broker::builder(&format!("amqp://{}", mute.local_addr().unwrap()));
    let shutdown = Shutdown::new();

    let error = builder
        .clone()
        .connect_timeout(ms(50))
        .startup_wait(ms(0))
        .connect(&shutdown)
        .await
        .unwrap_err();
    assert!(error.to_string().ends_with("no answer within 50ms"), "{error}");

    let forever = std::time::Duration::MAX;
    let connecting = builder.connect_timeout(forever).startup_wait(forever).connect(&shutdown);
    let (result, ()) = tokio::join!(biased; connecting, async { shutdown.trigger() });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Shutdown);
}

#[tokio::test]
async fn another_product_is_refused_by_name_and_is_not_sent_the_password() {
    let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("amqp://user:hunter2@{}", server.local_addr().unwrap());
    let properties = [("product", "LavinMQ"), ("version", "2.9.0")]
        .map(|(name, value)| raw::entry(name, b'S', raw::long(value)));
    let arguments = [raw::long(properties.concat()), raw::long("PLAIN"), raw::long("en_US")];
    let start = [&[0, 10, 0, 10, 0, 9][..], &arguments.concat()].concat();
    let serving = async {
        let (mut socket, _) = server.accept().await.unwrap();
        socket.read_exact(&mut [0; 8]).await.unwrap();
        socket.write_all(&[&[1, 0, 0][..], &raw::long(start), &[0xce]].concat()).await.unwrap();
        let mut answer = Vec::new();
        let _ = socket.read_to_end(&mut answer).await;
        answer
    };

    let (error, answer) = tokio::join!(failure(&url), serving);
    assert!(error.to_string().contains("\"LavinMQ\""), "{error}");
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(!raw::contains(&answer, b"hunter2"));
}

#[tokio::test(start_paused = true)]
async fn the_first_connect_waits_for_a_broker_that_is_starting() {
    let (memory, shutdown) = (MemoryBroker::new(), Shutdown::new());
    memory.set_reachable(false);
    assert_eq!(
        Broker::connect(memory.url(), &shutdown).await.unwrap_err().kind(),
        ErrorKind::Connection
    );
    let starting = async {
        tokio::time::sleep(secs(2)).await;
        memory.set_reachable(true);
    };
    tokio::join!(Broker::connect(memory.url(), &shutdown), starting).0.unwrap();
    eventually("a dropped broker leaves no connection", async || memory.connections() == 0).await;
}

async fn a_refused_login_is_named_without_the_password(world: &World) {
    let error = failure(&world.url.replace(PASSWORD, "hunter2")).await;
    assert!(
        error.kind() == ErrorKind::AccessRefused && error.to_string().contains("ACCESS_REFUSED"),
        "{error}"
    );
    let error = failure(&format!("{}-other", world.url)).await;
    assert!(
        error.kind() == ErrorKind::AccessRefused && error.to_string().contains("not found"),
        "{error}"
    );
}

async fn urls_work_as_people_write_them(world: &World) {
    let (plain, shutdown) = (server("TEST_AMQP_URL"), Shutdown::new());
    for url in [
        format!("{plain}/"),
        format!(" {plain}/%2f\r\n"),
        plain.replace("amqp", "AMQP"),
        format!("{plain}, {plain},"),
    ] {
        Broker::connect(&url, &shutdown).await.unwrap();
    }
    let apart = Broker::builder(&format!("amqp://{}", world.address()))
        .username(&world.name)
        .password(PASSWORD);
    apart.virtual_host(&world.name).connect(&shutdown).await.unwrap();
}

async fn a_dead_url_in_a_list_is_passed_over(world: &World) {
    let urls = format!("{},{}", world.url_at(&format!("127.0.0.1:{}", free_port())), world.url);
    Broker::builder(&urls).startup_wait(ms(0)).connect(&Shutdown::new()).await.unwrap();
}

async fn the_connections_carry_the_name(world: &World) {
    let broker =
        Broker::builder(&world.url).name("billing").connect(&Shutdown::new()).await.unwrap();
    let listed = async || {
        world.manage(reqwest::Method::GET, "vhosts/$/connections", ().into()).await.to_string()
    };
    eventually("both are listed", async || {
        let list = listed().await;
        list.contains("billing (consuming)") && list.contains("billing (publishing)")
    })
    .await;
    broker.close().await.unwrap();
    eventually("both are gone", async || listed().await == "[]").await;
}
