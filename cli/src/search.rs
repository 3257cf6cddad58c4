//! Says what a command left out and where else to look, so that "nothing" can be believed.

use std::sync::atomic::Ordering::Relaxed;

use tower_rabbitmq::{
    Error, ErrorKind,
    inspect::Probe,
    replay::{Failures, Progress, State},
};

use crate::{
    doctor::Whereabouts,
    failed::{Exit, Failed},
    selection::Selection,
    session::Session,
};

impl Session {
    pub(crate) async fn select(&self, selection: &Selection) -> Result<Failures, Failed> {
        if !selection.names_a_queue() {
            return Err(Failed::bad_input(
                "name a QUEUE, or one with --dead-letter-queue or --parked-queue",
            ));
        }
        let failures = selection
            .holders
            .failures(&self.broker, selection.queue.as_deref())
            .assume_queue(selection.assume_queue)
            .filter(selection.filter())
            .limit(selection.limit.unwrap_or(u64::MAX))
            .risk_delivery_limit(selection.risk_delivery_limit);
        for queue in failures.queues() {
            if self
                .broker
                .queue_status(&queue)
                .await
                .ok()
                .flatten()
                .is_some_and(|it| it.consumers > 0)
            {
                (self.note)(&format!(
                    "{queue:?} has another reader, and what that holds is not seen here"
                ));
            }
        }
        self.unless_interrupted(self.doctor()?.inform(&self.broker, failures)).await
    }

    /// Adds notes to the result of an operation, and fails one that found nothing in the wrong place.
    pub(crate) async fn review(
        &self,
        selection: &Selection,
        result: Result<Progress, Error>,
    ) -> Result<Progress, Failed> {
        let is_named = selection.holders.dead_letter_queue.is_some();
        let failures = selection.holders.failures(&self.broker, selection.queue.as_deref());
        let read = failures.filter(selection.filter()).queues();
        let progress = match result {
            Ok(progress) if progress.interrupted => {
                self.note_what_was_left(selection, progress);
                return Ok(progress);
            }
            Ok(progress) => progress,
            Err(missing) if missing.kind() == ErrorKind::NotFound => {
                let hint = elsewhere(&self.whereabouts(selection, &read).await?);
                let text =
                    hint.iter().fold(missing.to_string(), |text, it| format!("{text}; {it}"));
                return Err(Failed(Exit::NoSuchQueue, text));
            }
            Err(error) => return Err(error.into()),
        };
        self.note_what_was_left(selection, progress);
        let note = &self.note;

        if progress.total > 0 {
            // Asking through AMQP puts errors in the broker's log, so it is kept for an empty result.
            if self.site.management.is_some()
                && let Some(hint) = elsewhere(&self.whereabouts(selection, &read).await?)
            {
                note(&format!("{hint}, which was not read"));
            }
            return Ok(progress);
        }
        self.note_what_is_hidden(&read).await?;
        let names: Vec<_> = read.iter().map(|name| format!("{name:?}")).collect();
        let nothing = format!("no message is waiting in {}", names.join(" or "));
        let whereabouts = self.whereabouts(selection, &read).await?;
        match (elsewhere(&whereabouts), whereabouts) {
            (Some(hint), _) if !is_named => {
                let text = format!(
                    "{nothing}, but {hint}; name the queue to read with --dead-letter-queue"
                );
                return Err(Failed(Exit::NoSuchQueue, text));
            }
            (Some(hint), Whereabouts::Queues(_)) => note(&format!("{nothing}, but {hint}")),
            (_, Whereabouts::Unknown) if !is_named => note(&format!(
                "{nothing}; a policy could send dead letters elsewhere, which --management would show"
            )),
            _ => note(&nothing),
        }
        Ok(progress)
    }

    /// AMQP counts only the messages that it could deliver now.
    async fn note_what_is_hidden(&self, read: &[String]) -> Result<(), Failed> {
        if self.site.management.is_none() && !Probe::new(&self.broker)?.version().is_before(4, 3) {
            (self.note)(
                "a delayed-retry policy hides messages for a while after a look, which --management would show",
            );
        }
        let queues = self.unless_interrupted(self.doctor()?.counted(&self.broker, read)).await?;
        for queue in queues.iter().filter(|it| read.contains(&it.name)) {
            let (name, hidden) =
                (&queue.name, queue.total.unwrap_or(0).saturating_sub(queue.ready.unwrap_or(0)));
            match queue.delayed_retry() {
                Some(origins) => (self.note)(&format!(
                    "{name:?} hides a message for a while after a look ({origins}), and now counts {hidden} that are not ready"
                )),
                None if hidden > 0 => (self.note)(&format!(
                    "{name:?} had {hidden} a moment ago that another reader was holding"
                )),
                None => {}
            }
        }
        Ok(())
    }

    pub(crate) fn note_what_was_left(&self, selection: &Selection, progress: Progress) {
        let remedy = if selection.queue.is_some() { "" } else { "a QUEUE with " };
        for (count, why) in [
            (progress.of_other_queues, "that failed on other queues"),
            (progress.of_missing_queues, "whose queue is gone"),
            (
                progress.of_streams,
                "that failed on a stream, all of whose readers would get them again",
            ),
            (
                progress.of_unknown_queues,
                &format!("that do not say where they failed; {remedy}--assume-queue takes them"),
            ),
            (
                selection.unreadable.swap(0, Relaxed),
                "whose bodies cannot be searched: they are encrypted, in a store, or damaged",
            ),
        ] {
            if count > 0 {
                (self.note)(&format!("left out {count} {why}"));
            }
        }
        if progress.moved > 0 {
            (self.note)(&format!(
                "moved {} to the back of their queue as copies, so that no delivery limit counts the look; --management can spare that",
                progress.moved
            ));
        }
        if progress.held > 0 {
            (self.note)(&format!(
                "{} that were looked at are not ready again yet; another reader has them, or a delayed-retry policy hides them for a while",
                progress.held
            ));
        }
    }

    async fn whereabouts(
        &self,
        selection: &Selection,
        read: &[String],
    ) -> Result<Whereabouts, Failed> {
        let Some(queue) =
            selection.queue.as_deref().filter(|_| selection.state() != Some(State::Parked))
        else {
            return Ok(Whereabouts::NowhereElse);
        };
        self.unless_interrupted(self.doctor()?.find_dead_letters(&self.broker, queue, read)).await
    }
}

fn elsewhere(whereabouts: &Whereabouts) -> Option<String> {
    let place = match whereabouts {
        Whereabouts::Queues(queues) => {
            queues.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(" and ")
        }
        Whereabouts::Exchange(exchange) => format!("the exchange {exchange:?}"),
        Whereabouts::NowhereElse | Whereabouts::Unknown => return None,
    };
    Some(format!("the broker sends this queue's dead letters to {place}"))
}
