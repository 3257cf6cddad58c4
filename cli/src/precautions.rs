//! What a replay does not do unasked.

use std::sync::Arc;

use tower_rabbitmq::replay::{Failures, Filter, State};

use crate::{
    failed::{Failed, Result},
    selection::Selection,
    session::Session,
};

impl Session {
    pub(crate) async fn prepare_a_replay(&self, selection: &mut Selection) -> Result<Failures> {
        if selection.names_a_queue() && selection.spares_parked() {
            self.spare_parked(selection).await?;
        }
        let failures = self.select(selection).await?;
        if self.site.management.is_none() {
            return Ok(failures);
        }
        let (doctor, broker) = (Arc::new(self.site.doctor()?), self.broker.clone());
        Ok(failures.drops_shown_by(move |queue| {
            let (doctor, broker) = (doctor.clone(), broker.clone());
            async move {
                doctor.what_drops_from(&broker, &queue).await.map_err(|Failed(_, why)| why.into())
            }
        }))
    }

    async fn spare_parked(&self, selection: &mut Selection) -> Result<()> {
        let holders = selection.holders.failures(&self.broker, selection.queue.as_deref());
        let parked = holders.filter(Filter::new().state(State::Parked)).queues();
        if selection.holders.dead_letter_queue.as_ref().is_some_and(|dead| parked.contains(dead)) {
            return Err(Failed::bad_input(
                "parked messages are among these dead letters; to replay both, pass --dead --parked",
            ));
        }
        selection.dead = true;
        for queue in parked {
            if let (Some(messages @ 1..), _) = self.count(&queue, None).await {
                (self.note)(&format!(
                    "{queue:?} has {messages}, which may have killed a process; --parked replays those"
                ));
            }
        }
        Ok(())
    }
}
