//! A run that a requester starts, and whose end it hears.

use tower::{Layer, ServiceBuilder};
use tower_rabbitmq::{
    dedup::MemoryStore,
    reply::{ReplyLayer, RequestError, Requester},
    slip::{Itinerary, SlipLayer, Stop},
    *,
};

use crate::{support::*, *};

on_both!(
    a_reply_layer_inside_the_steps_answers_whoever_started_the_run,
    a_reply_layer_around_every_step_answers_however_the_run_ends,
    a_run_that_nobody_awaits_passes_through_reply_layers,
    the_last_stop_of_an_itinerary_answers_a_plain_caller,
);

/// Its calls do not time out, however slow the machine.
async fn requester(broker: &Broker) -> Requester {
    Requester::start(broker).await.unwrap().timeout(secs(24 * 3600))
}

/// Adds its queue's name to the body, or does what the body tells that queue to.
fn sign() -> impl Stack + Clone {
    handler(|message: Message| async move {
        let (body, here) = (text(&message), message.source().queue());
        let signed = Outgoing::unaddressed(format!("{body} {here}"));
        if body.starts_with(&format!("fail at {here}")) {
            Outcome::reject("as told")
        } else if body.starts_with(&format!("end at {here}")) {
            slip::end_early().and_publish(signed)
        } else {
            Outcome::ack().and_publish(signed)
        }
    })
}

async fn a_reply_layer_inside_the_steps_answers_whoever_started_the_run(world: &World) {
    let broker = world.with(Topology::new().pipeline(&abc(), &once())).await;
    let steps = [
        serve(&broker, "p.a", step(once(), sign())),
        serve(&broker, "p.b", step(once(), ReplyLayer::new().layer(sign()))),
        serve(&broker, "p.c", step(once(), ReplyLayer::new().layer(sign()))),
    ];
    let requester = requester(&broker).await;

    assert_eq!(requester.ask::<String>(abc().start("go")).await.unwrap(), "go p.a p.b p.c");
    let error = requester.ask::<String>(abc().start("fail at p.c")).await.unwrap_err();
    assert_eq!(error.reason(), Some("the handler rejected it: as told"));
    for step in steps {
        step.stop().await;
    }
}

async fn a_reply_layer_around_every_step_answers_however_the_run_ends(world: &World) {
    let broker = world.with(Topology::new().pipeline(&abc(), &once())).await;
    let stack = ServiceBuilder::new()
        .layer(ReplyLayer::new())
        .layer(DedupLayer::new(MemoryStore::new()))
        .service(step(once(), sign()));
    let steps = ["p.a", "p.b", "p.c"].map(|queue| serve(&broker, queue, stack.clone()));
    let requester = requester(&broker).await;
    let run = async |body: &str| -> Result<String, RequestError> {
        requester.ask(abc().start(body)).await
    };

    assert_eq!(run("go").await.unwrap(), "go p.a p.b p.c");
    assert_eq!(run("end at p.b").await.unwrap(), "end at p.b p.a p.b");
    let error = run("fail at p.b").await.unwrap_err();
    assert_eq!(error.reason(), Some("the handler rejected it: as told"));
    world.wait_for_depth("p.b.dlq", 1).await;
    for step in steps {
        step.stop().await;
    }
}

async fn a_run_that_nobody_awaits_passes_through_reply_layers(world: &World) {
    let broker = world.with(Topology::new().pipeline(&abc(), &once())).await;
    let (service, mut calls) = scripted();
    let stack = ReplyLayer::new().layer(step(once(), service));
    let steps = ["p.a", "p.b", "p.c"].map(|queue| serve(&broker, queue, stack.clone()));
    world.send([abc().start("0")]).await;

    for (given, returned) in [("0", "1"), ("1", "2"), ("2", "3")] {
        assert_eq!(text(&calls.next().await.answer(output(returned))), given);
    }
    for step in steps {
        step.stop().await;
    }
    assert_eq!((world.resting_depth("p.c").await, world.depth("p.c.dlq").await), (0, 0));
}

async fn the_last_stop_of_an_itinerary_answers_a_plain_caller(world: &World) {
    let topology = Topology::new().work_queue("x", &once()).work_queue("y", &once());
    let broker = world.with(topology.queue("replies")).await;
    let stack = ReplyLayer::new().layer(SlipLayer::new().layer(sign()));
    let stops = ["x", "y"].map(|queue| serve(&broker, queue, stack.clone()));
    let mut first = Itinerary::starting_at(Stop::queue("x")).then(Stop::queue("y")).start("go");
    first.properties_mut().reply_to = Some("replies".to_owned());
    first.properties_mut().correlation_id = Some("call".to_owned());
    world.send([first]).await;

    let reply = world.take_one("replies").await;
    assert_eq!(text(&reply), "go x y");
    assert_eq!(reply.properties().correlation_id.as_deref(), Some("call"));
    assert!(reply.header("acemq-routing-slip").is_none());
    for stop in stops {
        stop.stop().await;
    }
}
