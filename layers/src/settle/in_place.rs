//! Runs a message again in its own task, so that nothing overtakes it.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::{conclusion::unless_expired, plan::Plan};
use crate::{
    Message, Observation, Outcome, Verdict,
    format::{limits::LONGEST_WAIT, names},
    hooks,
    message::{Rerun, interrupted::NextRun},
};

/// Awaits `run` until its outcome no longer sends the message back to its queue. Each wait that a
/// retry, a deferral or a requeue would have made is made here instead, and the next run sees the
/// attempt and the headers that the copy would have had. No run starts in a pause.
///
/// If the message is withdrawn meanwhile, the outcome is a requeue. Should it then come back to the same
/// consumer, it goes on with its wait and its attempt. Dropping the future drops the run.
pub async fn run_in_place<F>(mut message: Message, mut run: impl FnMut(Message) -> F) -> Outcome
where
    F: Future<Output = Outcome>,
{
    let first_attempt = message.envelope().attempt();
    let mut next_run_at = resume(&mut message);
    loop {
        if let Some(at) = next_run_at {
            message.set_next_run(NextRun { attempt: message.envelope().attempt(), at });
            message.set_rerun(Some(Rerun::Awaited));
            if rest(&message, sleep_until(at)).await.is_none() {
                return interrupt(&message, at);
            }
            message.set_rerun(Some(Rerun::Began(Instant::now())));
            message.source().report(Observation::RunsAgain { message: &message });
        }
        if message.source().is_paused()
            && rest(&message, message.source().resumed()).await.is_none()
        {
            return interrupt(&message, Instant::now());
        }
        let began = Instant::now();
        let outcome = hooks::decide(unless_expired(run(message.clone()).await, &message), &message);
        let attempt = message.envelope().attempt();
        let (plan, wait) = match in_place(outcome, &message) {
            Ok(again) => again,
            Err(last) if attempt == first_attempt => return last,
            Err(last) => {
                return last
                    .with_header(names::ATTEMPT, i32::try_from(attempt).unwrap_or(i32::MAX));
            }
        };
        if message.is_withdrawn() {
            // Its failure may well be part of the fault that has cost it its channel.
            return interrupt(&message, Instant::now());
        }
        message.source().report(Observation::WaitsInPlace {
            message: &message,
            verdict: plan.outcome().verdict(),
            error_text: &plan.outcome().error_text(),
            wait,
            run_took: began.elapsed(),
        });
        plan.prepare_rerun(&mut message);
        next_run_at = Some(Instant::now() + wait.min(LONGEST_WAIT));
    }
}

fn interrupt(message: &Message, next_run_at: Instant) -> Outcome {
    let source = message.source();
    if message.rerun().is_some() && !source.shutdown().is_draining() {
        let next = NextRun { attempt: message.envelope().attempt(), at: next_run_at };
        source.interrupted_runs().keep(message.likeness(), next, source.prefetch().into());
    }
    Outcome::requeue()
}

/// When a message whose runs were interrupted is to run next.
fn resume(message: &mut Message) -> Option<Instant> {
    let of_an_earlier_delivery = || {
        let interrupted =
            Some(message.source().interrupted_runs()).filter(|_| message.redelivered())?;
        interrupted.take(|| message.likeness())
    };
    let NextRun { attempt, at } = message.next_run().or_else(of_an_earlier_delivery)?;
    message.rerun_as(attempt.max(message.envelope().attempt()));
    Some(at)
}

async fn rest(message: &Message, until: impl Future<Output = ()>) -> Option<()> {
    let _resting = message.rest();
    message.wait(until).await
}

/// The plan and its wait if all that `outcome` does is to bring the message back. Otherwise the outcome.
fn in_place(outcome: Outcome, message: &Message) -> Result<(Plan, Duration), Outcome> {
    // A plan for a failure that is set aside would run its hooks, which is for the consumer to do.
    let is_last = outcome.is_undecided() || outcome.is_final();
    if is_last || (outcome.verdict() == Verdict::Ack && outcome.destination().is_none()) {
        return Err(outcome);
    }
    let plan = Plan::of(outcome.clone(), message);
    let wait = plan.wait_in_place().ok_or(outcome)?;
    // A layer may have overturned an ack, whose claim the next run needs.
    hooks::drop_commits(message);
    Ok((plan, wait))
}
