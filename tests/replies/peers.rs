//! The other side is a bare AMQP client, which speaks AceMQ's format or plain AMQP.

use futures_util::StreamExt;
use lapin::{
    BasicProperties,
    message::Delivery,
    options::BasicConsumeOptions,
    types::{AMQPValue, FieldTable, ShortString},
};
use tower_rabbitmq::replay::Failures;

use crate::*;

on_rabbitmq!(
    a_caller_in_acemqs_format_is_answered,
    a_plain_caller_is_answered,
    a_caller_with_direct_reply_to_is_answered_after_a_rung_and_a_replay,
    a_responder_in_acemqs_format_is_understood,
    a_plain_responder_is_understood,
    a_reply_whose_properties_are_not_text_is_undecodable,
);

const DIRECT: &str = "amq.rabbitmq.reply-to";

struct Peer {
    _connection: lapin::Connection,
    channel: lapin::Channel,
    deliveries: lapin::Consumer,
}

impl Peer {
    async fn reading(world: &World, queue: &str) -> Self {
        let connection = lapin::Connection::connect(&world.url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let consuming = channel.basic_consume(queue.into(), "".into(), no_ack, Default::default());
        let deliveries = consuming.await.unwrap();
        Self { _connection: connection, channel, deliveries }
    }

    async fn send(&self, queue: &str, properties: BasicProperties, body: &str) {
        let options = Default::default();
        let body = body.as_bytes();
        self.channel
            .basic_publish("".into(), queue.into(), options, body, properties)
            .await
            .unwrap();
    }

    async fn next(&mut self) -> Delivery {
        self.deliveries.next().await.unwrap().unwrap()
    }
}

fn headers(pairs: &[(&str, &str)]) -> BasicProperties {
    let mut table = FieldTable::default();
    for &(name, value) in pairs {
        table.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    BasicProperties::default().with_headers(table)
}

fn header(delivery: &Delivery, name: &str) -> Option<String> {
    let value = delivery.properties.headers().as_ref()?.inner().get(name)?;
    Some(value.as_long_string().expect("text is a long string").to_string())
}

fn property(value: &Option<ShortString>) -> Option<&str> {
    value.as_ref().map(ShortString::as_str)
}

async fn a_caller_in_acemqs_format_is_answered(world: &World) {
    let running = consume(&with_reply_queue(world, &once()).await, doubler());
    let mut caller = Peer::reading(world, "replies").await;
    let request = |call| {
        let envelope =
            [("x-acemq-id", "id"), ("x-acemq-correlation", call), ("acemq-reply-to", "replies")];
        headers(&envelope).with_reply_to("the header wins".into())
    };

    caller.send("q", request("first"), "21").await;
    let reply = caller.next().await;
    assert_eq!((&reply.data[..], reply.exchange.as_str()), (&b"42"[..], ""));
    assert_eq!(header(&reply, "x-acemq-correlation").unwrap(), "first");
    assert_eq!(header(&reply, "x-acemq-causation").unwrap(), "id");
    assert_eq!((header(&reply, "acemq-error"), header(&reply, "acemq-reply-to")), (None, None));
    assert_eq!(property(reply.properties.reply_to()), None);

    caller.send("q", request("second"), "{").await;
    let reply = caller.next().await;
    assert_eq!(header(&reply, "x-acemq-correlation").unwrap(), "second");
    assert_eq!(header(&reply, "x-acemq-causation").unwrap(), "id");
    assert!(header(&reply, "acemq-error").unwrap().starts_with("could not be decoded"));
    running.stop().await;
}

async fn a_plain_caller_is_answered(world: &World) {
    let stack = EnvelopeLayer::new().correlation_id_header("saga").layer(doubler());
    let running = consume(&with_reply_queue(world, &once()).await, stack);
    let mut caller = Peer::reading(world, "replies").await;
    let request = || headers(&[("saga", "other")]).with_reply_to("replies".into());

    caller.send("q", request().with_correlation_id("call".into()), "1").await;
    let reply = caller.next().await;
    assert_eq!(reply.data, b"2");
    assert_eq!(property(reply.properties.correlation_id()), Some("call"));

    caller.send("q", request().with_message_id("id".into()), "2").await;
    assert_eq!(property(caller.next().await.properties.correlation_id()), Some("id"));
    running.stop().await;
}

async fn a_caller_with_direct_reply_to_is_answered_after_a_rung_and_a_replay(world: &World) {
    let policy = RetryPolicy::fixed(2, ms(100)).rung_threshold(ms(100));
    let broker = world.with_queue(&policy).await;
    let (running, mut calls) = respond(&broker, policy);
    let mut caller = Peer::reading(world, DIRECT).await;
    // The broker rewrites only the property, so a header that repeats it leads nowhere.
    for request in [BasicProperties::default(), headers(&[("acemq-reply-to", DIRECT)])] {
        let request = request.with_reply_to(DIRECT.into()).with_correlation_id("call".into());
        caller.send("q", request, "1").await;
        calls.next().await.fail("once");
        calls.next().await.answer(Outcome::retry("twice"));
        let reply = caller.next().await;
        assert_eq!(header(&reply, "acemq-error").unwrap(), "exhausted 2 attempts: twice");
        assert_eq!(property(reply.properties.correlation_id()), Some("call"));

        world.wait_for_depth("q.dlq", 1).await;
        Failures::of(&broker, "q").replay().await.unwrap();
        calls.next().await.answer(value(7));
        let reply = caller.next().await;
        assert_eq!(reply.data, b"7");
        assert_eq!(property(reply.properties.correlation_id()), Some("call"));
    }

    caller.send("q", BasicProperties::default().with_reply_to(DIRECT.into()), "1").await;
    let orphan = calls.next().await;
    caller.channel.close(200, "done".into()).await.unwrap();
    orphan.answer(value(7));
    running.stop().await;
    assert_eq!((world.resting_depth("q").await, world.depth("q.dlq").await), (0, 0));
}

async fn a_responder_in_acemqs_format_is_understood(world: &World) {
    let requester = requester(&world.with_queue(&once()).await).await;
    let mut responder = Peer::reading(world, "q").await;
    let mut exchange = async |error: Option<&str>, body| {
        let answer = ask(&requester, request(1));
        let request = responder.next().await;
        let address = header(&request, "acemq-reply-to").unwrap();
        let call = header(&request, "x-acemq-correlation").unwrap();
        assert_eq!(property(request.properties.reply_to()), Some(&*address));
        assert!(call.parse::<uuid::Uuid>().is_ok());
        let mut envelope = vec![("x-acemq-correlation", &*call)];
        envelope.extend(error.map(|error| ("acemq-error", error)));
        responder.send(&address, headers(&envelope), body).await;
        answer.await.unwrap()
    };

    assert_eq!(exchange(None, "7").await.unwrap().0, 7);
    assert_eq!(exchange(Some(""), "8").await.unwrap().0, 8);
    // Go sends a zero value with its error, Python `null`, and Java no bytes.
    for body in ["0", "null", ""] {
        let error = exchange(Some("KeyError: tea"), body).await.unwrap_err();
        assert_eq!(error.reason(), Some("KeyError: tea"));
    }
}

async fn a_plain_responder_is_understood(world: &World) {
    let requester = requester(&world.with_queue(&once()).await).await;
    let mut responder = Peer::reading(world, "q").await;
    for reply in [BasicProperties::default(), headers(&[("x-acemq-correlation", "its own")])] {
        let answer = ask(&requester, request(1));
        let request = responder.next().await.properties;
        let reply = reply.with_correlation_id(request.correlation_id().clone().unwrap());
        responder.send(property(request.reply_to()).unwrap(), reply, "7").await;
        assert_eq!(number(answer).await, 7);
    }
}

async fn a_reply_whose_properties_are_not_text_is_undecodable(world: &World) {
    let answer = ask(&requester(&world.with_queue(&once()).await).await, request(1));
    let request = world.take_one("q").await;
    let properties =
        [raw::short(request.envelope().correlation_id()), raw::short(b"\xff")].concat();
    let flags = raw::CORRELATION_ID | raw::MESSAGE_ID;
    let mut responder = raw::RawClient::connect(world).await;
    responder.publish("", address(&request).as_bytes(), flags, &properties, b"7").await;

    let error = error(answer).await;
    assert_eq!(error.kind(), RequestErrorKind::Undecodable);
    assert!(error.to_string().contains("unreadable message_id"), "{error}");
}
