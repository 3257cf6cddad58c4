//! What many queues cost. `docs/performance.md` has the method.

mod growth;
mod reconnect;
mod replicas;
#[path = "../../src/rounds.rs"]
mod rounds;
#[path = "../../src/slow_link.rs"]
mod slow_link;
#[path = "../../src/verdict.rs"]
#[allow(dead_code, reason = "the other benchmark uses the rest")]
mod verdict;

use tower_rabbitmq::BoxError;

use self::{
    rounds::{HEADING, row},
    verdict::Bound::{AtLeast, AtMost},
};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let rabbitmq =
        std::env::var("TEST_AMQP_URL").map_err(|_| "run it under scripts/with-servers")?;
    println!("{HEADING}");
    let reconnecting = async || reconnect::round(&rabbitmq).await;
    row("Reconnect of 50 work queues", "s", AtMost(0.2), reconnecting).await?;
    for (name, url) in [("memory", "memory://"), ("RabbitMQ", &rabbitmq)] {
        let cpu = async |queues| growth::cpu_millis_for_each(queues, url).await;
        let both = async || Ok((cpu(1500).await?, cpu(150).await?));
        row(&format!("CPU for each of 1,500 queues, on {name}"), "ms", AtMost(1.5), both).await?;
    }
    for partitions in [16, 48] {
        let rate =
            async |replicas| replicas::messages_a_second(replicas, partitions, &rabbitmq).await;
        let both = async || Ok((rate(4).await?, rate(1).await?));
        row(
            &format!("Ordered work by four replicas, in {partitions} partitions"),
            "/s",
            AtLeast(2.5),
            both,
        )
        .await?;
    }
    Ok(())
}
