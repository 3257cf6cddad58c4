use serde_json::{Value, json};
use tower::{Layer, ServiceBuilder};
use tower_rabbitmq::{
    slip::{self, Itinerary, Pipeline, SlipLayer, Stop},
    *,
};

use crate::{
    support::{metric_names::Page, *},
    *,
};

on_both!(
    a_run_passes_through_every_step_and_keeps_what_belongs_to_it,
    an_itinerary_is_followed_and_records_its_stops,
    a_message_with_no_slip_starts_a_run_at_its_step,
    a_run_keeps_its_list_when_the_pipeline_changes,
    the_step_that_ends_a_run_counts_it,
    a_batch_gives_each_member_its_own_hop,
);

async fn a_run_passes_through_every_step_and_keeps_what_belongs_to_it(world: &World) {
    let broker = world.with(Topology::new().replicated_pipeline(&abc(), &once())).await;
    let (service, mut calls) = scripted();
    let steps = ["p.a", "p.b", "p.c"].map(|it| serve(&broker, it, step(once(), service.clone())));
    let first =
        abc().start("0").header("tenant", "north").header("stage", 0).version(3).priority(4);
    let first = with_headers(
        first.correlation_id("talk"),
        [("x-acemq-unknown", "kept".into()), ("x-acemq-first-seen", 1_700_000_000_000_i64.into())],
    );
    world.send([first]).await;

    let own = Outgoing::unaddressed(Json(1)).header("stage", 1);
    let a = calls.next().await.answer(Outcome::ack().and_publish(own));
    let own = Outgoing::unaddressed("2").message_type("priced");
    let b = calls.next().await.answer(Outcome::ack().and_publish(own));
    let c = calls.next().await.answer(output("dropped"));

    assert_eq!([&a, &b, &c].map(|it| it.source().queue()), ["p.a", "p.b", "p.c"]);
    assert_eq!([&a, &b, &c].map(text), ["0", "1", "2"]);
    assert_eq!([&a, &b, &c].map(|it| it.envelope().message_type()), ["a", "b", "priced"]);
    assert_eq!(b.properties().content_type.as_deref(), Some("application/json"));
    for (position, before, hop) in [(1, &a, &b), (2, &b, &c)] {
        let envelope = hop.envelope();
        assert_ne!(envelope.id(), before.envelope().id());
        assert_eq!(envelope.causation_id(), Some(before.envelope().id()));
        assert_eq!(envelope.correlation_id(), "talk");
        assert_eq!(envelope.first_seen(), a.envelope().first_seen());
        assert_eq!((envelope.attempt(), envelope.version()), (1, 1));
        assert_eq!(hop.properties().priority, Some(4));
        assert_eq!(header(hop, "stage"), &HeaderValue::I32(1));
        assert_eq!(header(hop, "x-acemq-route-position"), &HeaderValue::I32(position));
        for name in ["tenant", "x-acemq-unknown", "x-acemq-route", "x-acemq-route-id"] {
            assert_eq!(header(hop, name), header(&a, name));
        }
    }
    for step in steps {
        step.stop().await;
    }
    for queue in ["p.a", "p.b", "p.c", "p.c.dlq"] {
        assert_eq!(world.resting_depth(queue).await, 0);
    }
}

async fn an_itinerary_is_followed_and_records_its_stops(world: &World) {
    let topology = Topology::new().work_queue("pay", &once()).queue("mail");
    let topology = topology.exchange(Exchange::topic("shop")).bind("pay", "shop", "order.*");
    let broker = world.with(topology).await;
    let pass_on = handler(|message: Message| async move { slip::unchanged(&message) });
    let running = serve(&broker, "pay", SlipLayer::new().layer(pass_on));
    let itinerary = Itinerary::starting_at(Stop::exchange("shop", "order.pay").named("pay"))
        .then(Stop::queue("mail"));
    // The itinerary wins over a route.
    let route = [("x-acemq-route", "x,y".into())];
    world.send([with_headers(itinerary.start(Json(7)).version(2), route)]).await;

    let hop = world.take_one("mail").await;
    assert_eq!((text(&hop), hop.envelope().version()), ("7", 2));
    assert_eq!(hop.properties().content_type.as_deref(), Some("application/json"));
    let mut slip: Value =
        serde_json::from_str(header(&hop, "acemq-routing-slip").as_str().unwrap()).unwrap();
    let completed_at = slip["done"][0]["completedAt"].take();
    let shape = completed_at.as_str().unwrap().replace(|it: char| it.is_ascii_digit(), "0");
    assert_eq!(shape, "0000-00-00T00:00:00Z");
    let done =
        json!({"exchange": "shop", "routingKey": "order.pay", "name": "pay", "completedAt": null});
    assert_eq!(slip, json!({"steps": [{"exchange": "", "routingKey": "mail"}], "done": [done]}));
    running.stop().await;
}

async fn a_message_with_no_slip_starts_a_run_at_its_step(world: &World) {
    let broker = world.with(Topology::new().pipeline(&abc(), &once())).await;
    let running = serve(&broker, "p.b", step(once(), handler(|| async { Json("out") })));
    let message = Outgoing::to_queue("p.b", "in");
    world.send([message.clone(), message]).await;

    let hops = world.take("p.c", 2).await;
    assert_eq!(header(&hops[0], "x-acemq-route").as_str(), Some("a,b,c"));
    assert_eq!(header(&hops[0], "x-acemq-route-position").as_i64(), Some(2));
    assert_eq!(header(&hops[0], "x-acemq-route-id"), header(&hops[1], "x-acemq-route-id"));
    running.stop().await;
}

async fn a_run_keeps_its_list_when_the_pipeline_changes(world: &World) {
    let older = Pipeline::new("p", ["old-a", "c"]).unwrap();
    let topology = Topology::new().pipeline(&abc(), &once()).bind("p.a", "p", "old-a");
    let broker = world.with(topology).await;
    let running = serve(&broker, "p.a", step(once(), handler(|| async { Json("out") })));
    world.send([older.start("in")]).await;

    let hop = world.take_one("p.c").await;
    assert_eq!(header(&hop, "x-acemq-route").as_str(), Some("old-a,c"));
    running.stop().await;
}

async fn the_step_that_ends_a_run_counts_it(world: &World) {
    let name = world.unique("p");
    let pipeline = Pipeline::new(&name, ["first", "last"]).unwrap();
    let broker = world.with(Topology::new().pipeline(&pipeline, &once())).await;
    let work = handler(|message: Message| async move {
        if text(&message) == "stop" { slip::end_early() } else { output("on") }
    });
    let stack = SlipLayer::for_pipeline(&pipeline).layer(work);
    let steps = ["first", "last"].map(|it| serve(&broker, &pipeline.queue(it), stack.clone()));
    world.send(["stop", "on", "on"].map(|body| pipeline.start(body))).await;

    let count = |labels: &[&str]| metric("acemq_pipeline_run_duration_count", labels);
    eventually("three runs end", async || count(&[&name]) == 3.0).await;
    assert_eq!(metric("acemq_pipeline_run_total", &[&name, "first", "ended_early"]), 1.0);
    assert_eq!(metric("acemq_pipeline_run_total", &[&name, "last", "completed"]), 2.0);
    Page(&prometheus().render().replace(" summary\n", " histogram\n"))
        .assert_matches_the_manual(|name| name.starts_with("acemq_pipeline"));
    for step in steps {
        step.stop().await;
    }
}

async fn a_batch_gives_each_member_its_own_hop(world: &World) {
    let broker = world.with(Topology::new().pipeline(&abc(), &once())).await;
    world.send(["x", "y"].map(|id| abc().start(id).id(id).header("of", id))).await;
    let work = batch(|members: Vec<Message>| async move {
        members.iter().map(|member| output(text(member))).collect::<Vec<_>>()
    });
    let stack = ServiceBuilder::new().layer(SlipLayer::for_pipeline(&abc()));
    let running = serve(&broker, "p.a", stack.service(work.max_size(2)));

    for hop in world.take("p.b", 2).await {
        assert_eq!(hop.envelope().causation_id(), Some(text(&hop)));
        assert_eq!(hop.envelope().correlation_id(), text(&hop));
        assert_eq!(header(&hop, "of").as_str(), Some(text(&hop)));
    }
    running.stop().await;
}

#[test]
fn a_pipeline_that_a_slip_cannot_carry_is_refused() {
    let long = "s".repeat(254);
    let cases: [(&str, &[&str], &str); 6] = [
        ("", &["a"], "no name"),
        ("p", &[], "no steps"),
        ("p", &["a", ""], r#"step """#),
        ("p", &["a,b"], r#""a,b""#),
        ("p", &["a "], r#""a ""#),
        ("p", &[&long], "256 bytes"),
    ];
    for (name, steps, words) in cases {
        let error = Pipeline::new(name, steps.iter().copied()).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
