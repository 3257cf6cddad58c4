use pkcs8::{LineEnding, PrivateKeyInfoRef};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tower_rabbitmq::*;

use crate::{
    support::{
        node::{Node, free_port},
        *,
    },
    turn,
};

pub(crate) fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn mutual_tls_works_and_a_wrong_authority_name_or_client_is_refused() {
    let (_turn, home) = turn().await;
    let file = |name: &str| home.path().join(name).to_str().unwrap().to_owned();
    let write = |name: &str, pem: &str| std::fs::write(file(name), pem).unwrap();
    let issuer = authority("ours");
    write("ca", &issuer.pem());
    write("other-ca", &authority("another").pem());
    for (role, name) in [("server", "broker.test"), ("client", "worker")] {
        let key = KeyPair::generate().unwrap();
        write(
            role,
            &CertificateParams::new([name.to_owned()])
                .unwrap()
                .signed_by(&key, &issuer)
                .unwrap()
                .pem(),
        );
        write(&format!("{role}.key"), &key.serialize_pem());
        let cheap = pkcs8::pkcs5::pbes2::Parameters::generate_pbkdf2_sha256_aes256cbc(
            1000,
            b"saltsalt",
            [7; 16],
        )
        .unwrap();
        let locked = PrivateKeyInfoRef::try_from(key.serialized_der())
            .unwrap()
            .encrypt_with_params(cheap, "sesame")
            .unwrap();
        write(
            &format!("{role}.locked"),
            &locked.to_pem("ENCRYPTED PRIVATE KEY", LineEnding::LF).unwrap(),
        );
    }

    let port = free_port();
    let configuration = format!(
        "listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.cacertfile = {}\nssl_options.certfile = {}\nssl_options.keyfile = {}\n\
         ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n",
        file("ca"),
        file("server"),
        file("server.key"),
    );
    let mut node = Node::new(home.path(), &configuration);
    node.start().await;
    let world = node.world().await;
    let url = world.url_at(&format!("127.0.0.1:{port}")).replace("amqp:", "amqps:");

    let locked = file("client.locked");
    let vars = [
        ("URL", url.as_str()),
        ("TLS__CERTIFICATE_AUTHORITY", &file("ca")),
        ("TLS__CLIENT_CERTIFICATE", &file("client")),
        ("TLS__CLIENT_KEY", &locked),
        ("TLS__CLIENT_KEY_PASSWORD", "sesame"),
        ("TLS__SERVER_NAME", "broker.test"),
    ];
    let settings =
        Settings::from_vars(vars.map(|(name, value)| (format!("ACEMQ_{name}"), value))).unwrap();
    let broker = settings.broker().connect(&Shutdown::new()).await.unwrap();
    broker.declare(Topology::new().queue("q")).await.unwrap();
    broker.publisher().send(Outgoing::to_queue("q", vec![7; 1 << 20])).await.unwrap();
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, service);
    assert_eq!(calls.next().await.ack().body().len(), 1 << 20);
    consumer.stop().await;

    let connect = async |tls| {
        Broker::builder(&url).startup_wait(ms(0)).tls(tls).connect(&Shutdown::new()).await
    };
    let anonymous = Tls::new().certificate_authority(file("ca")).server_name("broker.test");
    let good = anonymous.clone().client_certificate(file("client"), file("client.key"));
    connect(good.clone()).await.unwrap();
    connect(good.clone().server_name("other.test").danger_skip_verification()).await.unwrap();
    assert!(connect(anonymous).await.is_err());
    for (tls, kind, cause) in [
        (good.clone().certificate_authority(file("other-ca")), ErrorKind::Tls, "UnknownIssuer"),
        (good.clone().server_name("other.test"), ErrorKind::Tls, "not valid for name"),
        (good.clone().certificate_authority(file("absent")), ErrorKind::InvalidInput, "absent"),
        (
            good.clone().client_certificate(file("client"), locked).client_key_password("wrong"),
            ErrorKind::InvalidInput,
            "password",
        ),
    ] {
        let error = connect(tls).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
    }
    let plain = Broker::builder(&world.url).tls(good).connect(&Shutdown::new()).await.unwrap_err();
    assert!(plain.to_string().contains("amqps://"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_consumer_outlasts_the_rotation_of_its_certificate_key_and_authority() {
    let (_turn, home) = turn().await;
    let file = |name: &str| home.path().join(name);
    let write = |name: &str, pem: &str| std::fs::write(file(name), pem).unwrap();
    let issuer = authority("ours");
    let issue = |name: &str| {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        (params.signed_by(&key, &issuer).unwrap().pem(), key.serialize_pem())
    };
    for (stem, name) in [("server", "127.0.0.1"), ("client", "first")] {
        let (certificate, key) = issue(name);
        write(stem, &certificate);
        write(&format!("{stem}.key"), &key);
    }
    write("server-ca", &issuer.pem());
    write("ca", &issuer.pem());

    let port = free_port();
    let configuration = format!(
        "listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.cacertfile = {}\nssl_options.certfile = {}\nssl_options.keyfile = {}\n\
         ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n",
        file("server-ca").display(),
        file("server").display(),
        file("server.key").display(),
    );
    let mut node = Node::new(home.path(), &configuration);
    node.start().await;
    let world = node.world().await;
    let url = world.url_at(&format!("127.0.0.1:{port}")).replace("amqp:", "amqps:");
    let tls = Tls::new()
        .certificate_authority(file("ca"))
        .client_certificate(file("client"), file("client.key"));
    let broker = Broker::builder(&url).tls(tls).connect(&Shutdown::new()).await.unwrap();
    broker.declare(Topology::new().queue("q")).await.unwrap();
    let health = Health::new(&broker);
    let (service, mut calls) = scripted();
    let consumer = consume(&broker, service);
    broker.subscribed().await.unwrap();

    let (certificate, key) = issue("second");
    let half = |pem: &str| pem[..pem.len() / 2].to_owned();
    write("client", &half(&certificate));
    world.cut_connections().await;
    down_with(&health, "client\"").await;
    write("client", &certificate);
    down_with(&health, "client.key\"").await;
    write("ca", "");
    write("client.key", &key);
    down_with(&health, "ca\"").await;
    write("ca", &authority("another").pem());
    down_with(&health, "UnknownIssuer").await;
    write("ca", &issuer.pem());

    broker.publisher().send(Outgoing::to_queue("q", "body")).await.unwrap();
    assert!(!broker.shutdown().is_triggered(), "{:?}", consumer.task.await);
    calls.next().await.ack();
    let subjects = node.ctl(&["list_connections", "peer_cert_subject"]).await;
    assert_eq!(subjects.matches("CN=second").count(), 2, "{subjects}");
    consumer.stop().await;
}
