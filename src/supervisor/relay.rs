//! The relay that comes with the delay queues.

use crate::{
    broker::Broker,
    delay::{QUEUE, Relay},
};

/// Awaits `work`, and relays meanwhile if the application has declared the queues and left that out.
pub(super) async fn beside_a_relay(broker: &Broker, work: impl Future<Output = ()>) {
    let has_one = || broker.registry().entries().iter().any(|entry| entry.queue == QUEUE);
    if broker.declared().queue(QUEUE).is_none() || has_one() {
        return work.await;
    }
    // The application did not ask for it, so its failure shows in health and stops nothing.
    let relay = Relay::new(broker);
    let consumer = relay.consumer().shutdown_on_failure(false).joining_late();
    let handle = consumer.handle();
    let working = async {
        work.await;
        handle.begin_to_stop();
    };
    let ((), _logged) = tokio::join!(biased; working, Box::pin(consumer.run(relay)));
}
