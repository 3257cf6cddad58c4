//! Certificates and keys as people have them, against a TLS server that speaks no AMQP.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::net::TcpListener;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        RootCertStore, ServerConfig, pki_types::PrivatePkcs8KeyDer, server::WebPkiClientVerifier,
    },
};
use tower_rabbitmq::*;

use crate::support::*;

const KEY: &str = include_str!("../fixtures/keys/plain.pem");
const AES_KEY: &str = include_str!("../fixtures/keys/aes.pem");
const DES_KEY: &str = include_str!("../fixtures/keys/3des.pem");
const SHA1_KEY: &str = include_str!("../fixtures/keys/sha1.pem");
const TRADITIONAL_KEY: &str = include_str!("../fixtures/keys/traditional.pem");

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// It is called `broker.test`, and demands a client certificate.
struct Server {
    acceptor: TlsAcceptor,
    authority: String,
    /// A certificate for [`KEY`].
    client: String,
    folder: tempfile::TempDir,
}

impl Server {
    fn new() -> Self {
        let issuer = authority("ours");
        let issue = |name: &str, key: &KeyPair| {
            CertificateParams::new([name.to_owned()]).unwrap().signed_by(key, &issuer).unwrap()
        };
        let mut roots = RootCertStore::empty();
        roots.add(issuer.der().clone()).unwrap();
        #[allow(deprecated, reason = "the library uses ring too")]
        let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let key = KeyPair::generate().unwrap();
        let chain = vec![issue("broker.test", &key).der().clone()];
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(clients.build().unwrap())
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())
            .unwrap();
        Self {
            acceptor: Arc::new(config).into(),
            authority: issuer.pem(),
            client: issue("worker", &KeyPair::from_pem(KEY).unwrap()).pem(),
            folder: tempfile::tempdir().unwrap(),
        }
    }

    /// Writes a new file, and returns its path.
    fn file(&self, content: impl AsRef<[u8]>) -> String {
        let path = self.folder.path().join(format!("a+{}", uuid::Uuid::new_v4()));
        std::fs::write(&path, content).unwrap();
        path.to_str().unwrap().to_owned()
    }

    /// Connects with this query and these `ACEMQ_TLS__` variables. `Ok` if the server saw the
    /// handshake through, and otherwise the client's error.
    async fn handshake(&self, query: &str, vars: &[(&str, &str)]) -> Result<(), String> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("amqps://{}?{query}", listener.local_addr().unwrap());
        let vars = vars.iter().map(|(name, value)| (format!("ACEMQ_TLS__{name}"), value));
        let settings = Settings::from_vars(vars.chain([("ACEMQ_URL".to_owned(), &&*url)])).unwrap();
        let builder = settings.broker().startup_wait(ms(0));
        let debug = format!("{settings:?} {builder:?}");

        let accepting = async { self.acceptor.accept(listener.accept().await?.0).await };
        let shutdown = Shutdown::new();
        let (result, shown) = tokio::select! {
            Ok(_) = accepting => (Ok(()), debug),
            Err(error) = builder.connect(&shutdown) => (Err(error.to_string()), format!("{debug} {error:?}")),
        };
        let secrets = KEY.lines().filter(|line| !line.starts_with('-')).chain(["sesame"]);
        secrets.for_each(|secret| assert!(!shown.contains(secret), "{shown}"));
        result
    }

    async fn with(
        &self,
        authority: &str,
        chain: &str,
        key: &str,
        password: &str,
    ) -> Result<(), String> {
        let vars = [
            ("SERVER_NAME", "broker.test"),
            ("CERTIFICATE_AUTHORITY", authority),
            ("CLIENT_CERTIFICATE", chain),
            ("CLIENT_KEY", key),
            ("CLIENT_KEY_PASSWORD", password),
        ];
        self.handshake("", &vars).await
    }
}

#[tokio::test]
async fn pem_text_is_taken_in_place_of_a_path() {
    let server = Server::new();
    for line_end in ["\n", "\r\n", "\\n", " "] {
        let text = |pem: &str| pem.replace('\n', line_end);
        let (authority, chain) = (text(&server.authority), text(&server.client));
        server.with(&authority, &chain, &text(KEY), "").await.unwrap();
        server.with(&authority, &(chain + &text(AES_KEY)), "", "sesame").await.unwrap();
    }
}

#[tokio::test]
async fn files_are_read_as_editors_save_them() {
    let server = Server::new();
    let savers: [fn(&str) -> Vec<u8>; 6] = [
        |pem| format!("\u{feff}{pem}").into(),
        |pem| format!("\u{feff}{pem}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |pem| pem.replace('\n', " \r\n\r\n").into(),
        |pem| format!("  {}", pem.replace('\n', "\n  ")).into(),
        |pem| format!("Bag Attributes\n    friendlyName: worker\n{pem}").into(),
        |pem| pem.trim_end().into(),
    ];
    for (number, save) in savers.iter().enumerate() {
        for (key, password) in [(KEY, ""), (AES_KEY, "sesame")] {
            let [authority, chain, key] =
                [&*server.authority, &server.client, key].map(|pem| server.file(save(pem)));
            assert_eq!(server.with(&authority, &chain, &key, password).await, Ok(()), "{number}");
        }
    }
}

#[tokio::test]
async fn no_certificate_of_a_bundle_is_skipped() {
    let server = Server::new();
    let (ours, other) = (&server.authority, authority("another").pem());
    let (chain, key) = (server.file(&server.client), server.file(KEY));
    for bundle in [
        format!("\u{feff}{ours}{other}"),
        format!("\u{feff}{other}\u{feff}{ours}"),
        format!("{}{ours}", other.trim_end()),
    ] {
        server.with(&server.file(bundle), &chain, &key, "").await.unwrap();
    }

    let commented_out = format!("{other}# {}", ours.replace('\n', "\n# "));
    let error = server.with(&server.file(commented_out), &chain, &key, "").await.unwrap_err();
    assert!(error.contains("UnknownIssuer"), "{error}");
}

#[tokio::test]
async fn encrypted_keys_are_read_alone_and_beside_their_certificate() {
    let server = Server::new();
    let (authority, chain) = (server.file(&server.authority), &server.client);
    for key in [AES_KEY, DES_KEY, SHA1_KEY, KEY] {
        server.with(&authority, &server.file(chain), &server.file(key), "sesame").await.unwrap();
        for both in [format!("{chain}{key}"), format!("{key}{chain}")] {
            server.with(&authority, &server.file(both), "", "sesame").await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_key_that_cannot_be_used_is_explained_and_not_shown() {
    let server = Server::new();
    let (authority, chain) = (server.file(&server.authority), server.file(&server.client));
    let without_markers: String = KEY.lines().filter(|line| !line.starts_with('-')).collect();
    for (key, password, cause) in [
        (without_markers, "", "neither PEM text nor the path of a file"),
        ("sesame".to_owned(), "", "neither PEM text nor the path of a file"),
        (KEY.replace('\n', ""), "", "line breaks"),
        (KEY.replacen('M', "?", 1), "", "damaged"),
        (KEY[..KEY.len() - 30].to_owned(), "", "cut short"),
        ("absent.key".to_owned(), "", "\"absent.key\": No such file"),
        (server.file(AES_KEY), "", "no password"),
        (server.file(DES_KEY), "wrong", "the password does not open it"),
        (server.file(TRADITIONAL_KEY), "sesame", "openssl pkcs8 -topk8"),
        (server.file(&server.client), "", "no PEM private key"),
        (server.file(KeyPair::generate().unwrap().serialize_pem()), "", "does not belong"),
    ] {
        let error = server.with(&authority, &chain, &key, password).await.unwrap_err();
        assert!(error.contains("the client key") && error.contains(cause), "{cause}: {error}");
    }
    let swapped = server.with(&authority, KEY, &server.client, "").await.unwrap_err();
    assert!(swapped.contains("no PEM certificate"), "{swapped}");
}

#[tokio::test]
async fn the_urls_tls_parameters_are_used_where_the_settings_have_none() {
    let server = Server::new();
    let (ours, other) = (server.file(&server.authority), server.file(authority("another").pem()));
    let (chain, key) = (server.file(&server.client), server.file(AES_KEY).replace('/', "%2F"));
    let identity = format!("certfile={chain}&keyfile={key}&server_name_indication=broker.test");
    let query = |rest: &str| format!("{identity}&password=sesame&{rest}");

    server.handshake(&query(&format!("cacertfile={ours}&verify=verify_peer")), &[]).await.unwrap();
    let unchecked = [("VERIFICATION", "nothing-at-all")];
    server
        .handshake(&query("verify=verify_none&fail_if_no_peer_cert=true"), &unchecked)
        .await
        .unwrap();
    let password = [("CLIENT_KEY_PASSWORD", "sesame")];
    server.handshake(&format!("{identity}&cacertfile={ours}"), &password).await.unwrap();

    let distrusting = [("CERTIFICATE_AUTHORITY", &*other)];
    for (rest, vars) in
        [(format!("cacertfile={other}"), &[][..]), (format!("cacertfile={ours}"), &distrusting)]
    {
        let error = server.handshake(&query(&rest), vars).await.unwrap_err();
        assert!(error.contains("UnknownIssuer"), "{rest}: {error}");
    }
}

#[tokio::test]
async fn a_certificate_that_rustls_refuses_comes_with_its_remedy() {
    let mut server = Server::new();
    let (ours, key) = (server.file(&server.authority), server.file(KEY));
    let version_1 = server.file(include_str!("../fixtures/keys/version-1.pem"));
    let error = server.with(&ours, &version_1, &key, "").await.unwrap_err();
    assert!(error.contains("version 3"), "{error}");

    let self_signed = authority("broker.test");
    #[allow(deprecated, reason = "the library uses ring too")]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(
            vec![self_signed.der().clone()],
            PrivatePkcs8KeyDer::from(self_signed.key().serialize_der()).into(),
        );
    server.acceptor = Arc::new(config.unwrap()).into();
    let error =
        server.with(&server.file(self_signed.pem()), &server.client, KEY, "").await.unwrap_err();
    assert!(error.contains("CA:FALSE"), "{error}");
}
