//! Says what a command left out and where else to look, so that "nothing" can be believed.

use tower_rabbitmq::{
    __doctor::Whereabouts,
    Error, ErrorKind,
    replay::{Failures, Progress},
};

use crate::{Exit, Failed, commands::Session, selection::Selection, terminal::note};

impl Session {
    pub(crate) async fn select(&self, selection: &Selection) -> Result<Failures, Failed> {
        let failures = selection
            .holders
            .failures(&self.broker, selection.queue.as_deref())
            .assume_queue(selection.assume_queue)
            .filter(selection.filter())
            .limit(selection.limit.unwrap_or(u64::MAX))
            .risk_delivery_limit(selection.risk_delivery_limit);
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
            Ok(progress) if progress.interrupted => return Ok(progress),
            Ok(progress) => progress,
            Err(missing) if missing.kind() == ErrorKind::NotFound => {
                let hint = elsewhere(&self.whereabouts(selection, &read).await?);
                let text =
                    hint.iter().fold(missing.to_string(), |text, it| format!("{text}; {it}"));
                return Err(Failed(Exit::NoSuchQueue, text));
            }
            Err(error) => return Err(error.into()),
        };
        note_what_was_left(selection, progress);

        if progress.total > 0 {
            // Asking through AMQP puts errors in the broker's log, so it is kept for an empty result.
            if self.management.is_some()
                && let Some(hint) = elsewhere(&self.whereabouts(selection, &read).await?)
            {
                note(&format!("{hint}, which was not read"));
            }
            return Ok(progress);
        }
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

    async fn whereabouts(
        &self,
        selection: &Selection,
        read: &[String],
    ) -> Result<Whereabouts, Failed> {
        let Some(queue) = selection.queue.as_deref().filter(|_| !selection.parked) else {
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

fn note_what_was_left(selection: &Selection, progress: Progress) {
    let remedy = if selection.queue.is_some() { "" } else { "a QUEUE with " };
    for (count, why) in [
        (progress.of_other_queues, "that failed on other queues"),
        (progress.of_missing_queues, "whose queue is gone"),
        (progress.of_streams, "that failed on a stream, all of whose readers would get them again"),
        (
            progress.of_unknown_queues,
            &format!("that do not say where they failed; {remedy}--assume-queue takes them"),
        ),
    ] {
        if count > 0 {
            note(&format!("left out {count} {why}"));
        }
    }
}
