//! Where a source queue's dead letters go when it sets no key, so that each keeps its own.

use std::collections::BTreeSet;

use crate::{
    doctor::{
        Doctor,
        facts::{DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, DeadLetterRouting, Facts},
    },
    failed::Result,
};

/// Corrects the source's route, which so far is that of its own name.
pub(super) async fn follow(doctor: &Doctor, facts: &mut Facts) -> Result<()> {
    let workers_reject = facts.side.rejects();
    let source = facts.queues.iter_mut().find(|queue| queue.name == facts.side.source());
    let (Some(management), Some(source)) = (&doctor.management, source) else { return Ok(()) };
    let (Some(exchange), None) = (source.text(DEAD_LETTER_EXCHANGE), source.text(DEAD_LETTER_KEY))
    else {
        return Ok(());
    };
    let exchange = exchange.to_owned();

    let mut bindings = management.bindings_of(&source.name).await?;
    let has_inlet = bindings.remove(&(facts.side.inlet(), String::new()));
    let mut keys: BTreeSet<_> = bindings.into_iter().map(|(_, key)| key).collect();
    if has_inlet && keys.iter().any(|key| *key != source.name) {
        // Copies come back with their keys, so none has the queue's name.
        keys.remove(&source.name);
        source.route = DeadLetterRouting::To(BTreeSet::new());
    } else if !workers_reject {
        return Ok(());
    }

    if keys.iter().any(|key| key.is_empty() || key.contains(['*', '#'])) {
        let what =
            "whether the dead-letter exchange routes every key that the queue's bindings let in";
        facts.not_checked.push(format!("{what}; a dead-letter-routing-key would settle that"));
    }
    for key in keys {
        match (management.route(&source.name, &exchange, &key).await?, &mut source.route) {
            (DeadLetterRouting::To(more), DeadLetterRouting::To(queues)) => queues.extend(more),
            _ => source.route = DeadLetterRouting::Nowhere,
        }
    }
    Ok(())
}
