use tower_rabbitmq::*;

#[tokio::test]
async fn an_encrypted_key_is_refused_with_the_feature_that_reads_it() {
    let certificate = rcgen::generate_simple_self_signed(["worker".to_owned()]).unwrap().cert.pem();
    let key = "-----BEGIN ENCRYPTED PRIVATE KEY-----\nAAAA\n-----END ENCRYPTED PRIVATE KEY-----\n";
    let tls = Tls::new().certificate_authority(&*certificate).client_certificate(&*certificate, key).client_key_password("sesame");
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("amqps://{}", listener.local_addr().unwrap());

    let error = Broker::builder(&url).tls(tls).connect(&Shutdown::new()).await.unwrap_err();
    assert!(error.to_string().contains("the feature `encrypted-keys`"), "{error}");
}
