//! Where messages go that workers reject, and leave to the source's own dead-letter exchange.

use tower_rabbitmq::Broker;

use super::dead_letter_route;
use crate::{
    doctor::{
        Doctor,
        facts::{DeadLetterRouting, Facts, QueueFacts},
    },
    failed::Result,
};

/// Adds the queues at the end of the source's route, which must keep what they get.
pub(super) async fn follow(doctor: &Doctor, broker: &Broker, facts: &mut Facts) -> Result<()> {
    let source = facts.queue(facts.side.source());
    let (Some(management), Some(source)) = (&doctor.management, source) else {
        let what = "whether the messages that the workers reject reach a queue that keeps them";
        facts.not_checked.push(format!("{what}; that takes --management"));
        return Ok(());
    };

    let DeadLetterRouting::To(targets) = &source.route else { return Ok(()) };
    let mut names = Vec::from_iter(targets.iter().cloned());
    names.retain(|name| facts.queue(name).is_none());
    for queue in management.queues_named(facts.version, &names).await? {
        let route = dead_letter_route(doctor, broker, &queue).await?;
        facts.queues.push(QueueFacts { route, ..queue });
    }
    Ok(())
}
