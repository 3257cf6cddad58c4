use std::time::Duration;

use tower::ServiceBuilder;
use tower_rabbitmq::*;

#[derive(Clone)]
struct Tenant(String);

async fn tenancy(mut message: Message, next: Next) -> Outcome {
    let Some(tenant) = message.header("tenant").and_then(HeaderValue::as_str) else {
        return Outcome::park("no tenant");
    };
    message.insert_extension(Tenant(tenant.to_owned()));
    next.run(message).await
}

async fn bill(State(publisher): State<Publisher>, Extension(tenant): Extension<Tenant>, envelope: Envelope) -> Result<(), BoxError> {
    if envelope.attempt() < 3 {
        return Err("the ledger is busy".into());
    }
    Ok(publisher.send(Outgoing::to_queue("bills", tenant.0)).await?)
}

#[tokio::test(start_paused = true)]
async fn orders_are_billed_to_their_tenant() -> Result<(), BoxError> {
    let memory = MemoryBroker::new();
    let broker = Broker::connect(memory.url(), &Shutdown::new()).await?;
    let policy = RetryPolicy::fixed(3, Duration::from_secs(300));
    broker.declare(Topology::new().work_queue("orders", &policy).queue("bills")).await?;
    let order = Outgoing::to_queue("orders", Json(7));
    broker.publisher().send(order.clone().header("tenant", "north")).await?;
    broker.publisher().send(order).await?;

    let stack = ServiceBuilder::new()
        .layer(RetryRungLayer::new(policy))
        .layer(from_fn(tenancy))
        .service(handler(bill).with_state(broker.publisher()));
    tokio::spawn(Consumer::new(&broker, "orders").run(stack));
    memory.settled().await;

    assert_eq!(memory.messages("bills")[0].body(), "north");
    assert_eq!(memory.messages("orders.parked").len(), 1);
    Ok(())
}
