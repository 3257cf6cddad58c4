//! The AsyncAPI document, and what `@asyncapi/parser` makes of it.

mod support;

use std::{collections::BTreeMap, process::Command};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use support::{process::example, server};
use tower_rabbitmq::{
    Router,
    asyncapi::{AsyncApi, Messages},
    prelude::*,
    saga::{MemorySagas, Saga, SagaState},
};

#[derive(Deserialize, JsonSchema, Serialize)]
struct Line {
    cents: u64,
    parts: Vec<Line>,
}

#[derive(Deserialize, JsonSchema, Serialize)]
#[serde(tag = "by")]
enum Payment {
    Card { ending: String },
    Invoice,
}

#[derive(Deserialize, JsonSchema, Serialize)]
struct Placed {
    lines: BTreeMap<String, Line>,
    payment: Option<Payment>,
    place: (f64, f64),
    anything: Value,
}

impl Contract for Placed {
    const TYPE: &str = "order.placed";
    const VERSION: u16 = 2;
}

mod old {
    #[derive(serde::Deserialize, schemars::JsonSchema, serde::Serialize)]
    pub(super) struct Placed(u32);

    impl tower_rabbitmq::Contract for Placed {
        const TYPE: &str = "order.placed";
    }
}

impl SagaState for Line {
    const NAME: &str = "line";
}

fn idle(queue: &str) -> Worker<impl Stack + Clone> {
    Worker::new(queue, handler(async || {}))
}

fn follow<'a>(document: &'a Value, reference: &Value) -> &'a Value {
    document.pointer(&reference["$ref"].as_str().unwrap()[1..]).unwrap()
}

/// Each operation's action, its channel's address, and the names of its messages.
fn operations(document: &Value) -> Vec<String> {
    let describe = |operation: &Value| {
        let channel = follow(document, &operation["channel"]);
        let messages =
            operation["messages"].as_array().unwrap().iter().map(|it| follow(document, it));
        let names: Value = messages.map(|it| follow(document, it)["name"].clone()).collect();
        format!("{} {} {names}", operation["action"], channel["address"]).replace('"', "")
    };
    let mut all: Vec<_> =
        document["operations"].as_object().unwrap().values().map(describe).collect();
    all.sort();
    all
}

fn errors_of_the_parser(document: &Value) -> String {
    let program = "
        const { Parser } = require('@asyncapi/parser');
        new Parser().parse(process.argv[1]).then(({ diagnostics }) =>
            diagnostics.filter(it => it.severity === 0).forEach(it => console.log(it.path.join('/'), it.message)))";
    let mut node = Command::new("node");
    node.env("NODE_PATH", server("TEST_NODE_PATH")).args(["-e", program, &document.to_string()]);
    let output = node.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_worker_has_its_queue_its_bindings_and_the_schemas_of_each_version() {
    let messages = Messages::new().receives::<Placed>().publishes::<old::Placed>("legacy");
    let worker = idle("orders").bind("shop", "order.*");
    let document = AsyncApi::new("Orders", "3").worker(&worker, messages).to_json();
    assert_eq!(
        operations(&document),
        ["receive orders [order.placed]", "send order.placed [order.placed]"]
    );
    let channels = &document["channels"];
    assert_eq!(
        channels["orders"]["x-bound-to"],
        json!([{ "exchange": "shop", "routingKey": "order.*" }])
    );
    assert_eq!(channels["legacy.order.placed"]["bindings"]["amqp"]["exchange"]["name"], "legacy");
    let payload = |id: &str| follow(&document, &document["components"]["messages"][id]["payload"]);
    assert_eq!(payload("order.placed.v1")["type"], "integer");
    let line = follow(
        &document,
        &payload("order.placed.v2")["properties"]["lines"]["additionalProperties"],
    );
    assert_eq!(line["required"], json!(["cents", "parts"]));
}

#[test]
fn what_a_router_or_a_saga_takes_is_listed_unasked() {
    let router =
        Router::new().on(handler(async |_: Placed| {})).by_type("ping", handler(async || {}));
    let routed = Worker::new("routed", router).layer(tower::layer::util::Identity::new());
    let saga = Saga::<Line, _>::new(MemorySagas::new()).start(|_: &Placed| 0, handler(async || {}));
    let api = AsyncApi::new("", "")
        .worker(&routed, Messages::new().receives::<Placed>())
        .worker(&saga.worker("saga"), Messages::new());
    assert_eq!(
        operations(&api.to_json()),
        ["receive routed [order.placed,ping]", "receive saga [order.placed]"]
    );
}

#[test]
#[ignore = "needs @asyncapi/parser: run scripts/test"]
fn odd_names_and_rich_types_give_a_valid_document() {
    let messages =
        Messages::new().receives::<Placed>().receives::<old::Placed>().publishes::<Placed>("a b");
    let names = ["a/b", "a b", "a_b", "a b.order.placed", "größe~#?", "{tenant}"];
    let api = names
        .iter()
        .fold(AsyncApi::new("Odd", "1"), |api, name| api.worker(&idle(name), messages.clone()));
    let document = api.worker(&idle("parts").partitions(4), Messages::new()).to_json();
    assert_eq!(operations(&document).len(), 2 * names.len() + 1);
    assert_eq!(document["channels"].as_object().unwrap().len(), names.len() + 2);
    assert_eq!(errors_of_the_parser(&document), "");
}

#[test]
#[ignore = "needs @asyncapi/parser: run scripts/test"]
fn the_document_of_the_shop_is_valid_and_whole() {
    let printed = example("shop").into_std().arg("asyncapi").output().unwrap().stdout;
    let mut document: Value = serde_json::from_slice(&printed).unwrap();
    assert_eq!(errors_of_the_parser(&document), "");
    let messages = document["components"]["messages"].as_object().unwrap();
    assert!(messages.len() == 13 && messages.values().all(|it| it["payload"].is_object()));

    document["channels"]["stock"]["bindings"]["amqp"]["is"] = json!("stream");
    assert!(errors_of_the_parser(&document).contains("channels/stock/bindings"));
}

#[test]
fn each_worker_has_the_schema_of_what_it_really_reads_or_writes() {
    #[derive(Deserialize, JsonSchema, Serialize)]
    struct Whole {
        #[serde(rename(serialize = "written"))]
        read: u8,
    }
    #[derive(Deserialize, JsonSchema, Serialize)]
    struct Part {
        some: u8,
    }
    impl Contract for Whole {
        const TYPE: &str = "paid";
    }
    impl Contract for Part {
        const TYPE: &str = "paid";
    }
    let document = AsyncApi::new("", "")
        .worker(&idle("a"), Messages::new().receives::<Part>().publishes::<Part>("x"))
        .worker(&idle("b"), Messages::new().receives::<Whole>().publishes::<Whole>("x"))
        .to_json();
    let fields = ["a.receive", "a.send.paid", "b.receive", "b.send.paid"].map(|id| {
        let [listed] = &document["operations"][id]["messages"].as_array().unwrap()[..] else {
            panic!()
        };
        let message = follow(&document, follow(&document, listed));
        follow(&document, &message["payload"])["required"][0].clone()
    });
    assert_eq!(fields, ["some", "some", "read", "written"]);
}
