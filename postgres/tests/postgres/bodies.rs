//! Encoded bodies in the tables.

use tower::Layer;
use tower_rabbitmq::{body::*, *};
use tower_rabbitmq_postgres::outbox;

use crate::{
    database, record,
    support::{raw::contains, *},
};

on_rabbitmq!(a_row_of_the_outbox_holds_no_plaintext_and_its_message_is_read);

async fn a_row_of_the_outbox_holds_no_plaintext_and_its_message_is_read(world: &World) {
    let pool = database(world).await;
    let broker = world.with_queue(&once()).await;
    let bodies = BodyLayer::new()
        .compression(CompressionLayer::gzip())
        .encryption(EncryptionLayer::new(Keyring::new(Key::from_bytes("k", [7; 32]).unwrap())));
    let texts = ["card-4242".to_owned(), "card-4242".repeat(500)];
    for text in &texts {
        let message = bodies.encode(Outgoing::to_queue("q", text.as_str())).await.unwrap();
        record(&pool, [message]).await;
    }

    let rows = sqlx::query_scalar("SELECT body FROM tower_rabbitmq_outbox");
    let rows: Vec<Vec<u8>> = rows.fetch_all(&pool).await.unwrap();
    assert_eq!(rows.len(), 2);
    assert!(rows.iter().all(|body| body.len() < 200 && !contains(body, b"card")));

    tokio::spawn(outbox::Relay::new(pool, &broker).run());
    let (service, mut calls) = scripted();
    let _consumer = consume(&broker, bodies.layer(service));
    let mut read = [calls.next().await, calls.next().await].map(|it| text(&it.ack()).to_owned());
    read.sort();
    assert_eq!(read, texts);
}
