//! Where messages go that workers reject, and leave to the source's own dead-letter exchange.

use super::dead_letter_route;
use crate::{
    doctor::{
        Doctor,
        facts::{DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, Facts, QueueFacts, Route},
    },
    transport::Connection,
    wire::Result,
};

/// Corrects the source's route, and adds the queues at its end, which must keep what they get.
pub(super) async fn follow(
    doctor: &Doctor,
    connection: &dyn Connection,
    facts: &mut Facts,
) -> Result<()> {
    let source = facts.queues.iter_mut().find(|queue| queue.name == facts.side.source);
    let (Some(management), Some(source)) = (&doctor.management, source) else {
        let what = "whether the messages that the workers reject reach a queue that keeps them";
        facts.not_checked.push(format!("{what}; that takes --management"));
        return Ok(());
    };

    // With no key set, a rejected message keeps the one that brought it to the queue.
    if let Some(exchange) = source.text(DEAD_LETTER_EXCHANGE).map(str::to_owned)
        && source.text(DEAD_LETTER_KEY).is_none()
    {
        let keys = management.binding_keys(&source.name).await?;
        if keys.iter().any(|key| key.is_empty() || key.contains(['*', '#'])) {
            let what = "whether the dead-letter exchange routes every key that the queue's bindings let in";
            facts.not_checked.push(format!("{what}; a dead-letter-routing-key would settle that"));
        }
        for key in keys {
            match (management.route(&source.name, &exchange, &key).await?, &mut source.route) {
                (Route::To(more), Route::To(queues)) => queues.extend(more),
                _ => source.route = Route::Nowhere,
            }
        }
    }

    let Route::To(targets) = &source.route else { return Ok(()) };
    let mut names = Vec::from_iter(targets.iter().cloned());
    names.retain(|name| facts.queue(name).is_none());
    for queue in management.queues_named(&names).await? {
        let route = dead_letter_route(doctor, connection, &queue).await?;
        facts.queues.push(QueueFacts { route, ..queue });
    }
    Ok(())
}
