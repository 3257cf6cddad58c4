//! What a replay does not do unasked.

use tower_rabbitmq::replay::{Filter, State};

use crate::{
    failed::{Exit, Failed, Result},
    selection::Selection,
    session::Session,
};

impl Session {
    pub(crate) async fn prepare_a_replay(&self, selection: &mut Selection) -> Result<()> {
        if selection.names_a_queue() && selection.spares_parked() {
            self.spare_parked(selection).await?;
        }
        self.unless_interrupted(self.check_that_they_are_kept(selection)).await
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

    /// The broker confirms a message that pushes out another, or that expires a moment later.
    async fn check_that_they_are_kept(&self, selection: &Selection) -> Result<()> {
        let Some(queue) = &selection.queue else { return Ok(()) };
        let mut waiting = 0;
        for holder in selection
            .holders
            .failures(&self.broker, Some(queue))
            .filter(selection.filter())
            .queues()
        {
            waiting += self.count(&holder, None).await.0.unwrap_or(0);
        }
        let most = selection.limit.map_or(waiting, |limit| limit.min(waiting));
        let Some(drops) =
            self.doctor()?.what_drops_from(&self.broker, queue).await?.filter(|_| most > 0)
        else {
            return Ok(());
        };
        let (ready, consumers) = self.count(queue, None).await;
        let room = drops.past_length.map(|length| length.saturating_sub(ready.unwrap_or(0)));
        let why = match room {
            Some(room) if most > room => {
                format!("has room for {room}, and then drops its oldest; pass a --limit that fits")
            }
            _ if drops.past_size && selection.limit.is_none() => {
                "drops its oldest past a size in bytes; pass a --limit that fits".to_owned()
            }
            _ if drops.after_a_time && consumers == Some(0) => {
                "drops what has waited too long, and has no consumer; start one first".to_owned()
            }
            _ => return Ok(()),
        };
        Err(Failed(Exit::Refused, format!("{queue:?} {why}, or see `doctor` for the remedy")))
    }
}
