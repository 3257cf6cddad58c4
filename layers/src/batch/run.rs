//! The life of one batch, in a task of its own so that it outlives any one of its callers.

use std::{collections::BTreeMap, future::poll_fn, pin::pin, sync::Arc};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout},
};
use tower::{BoxError, timeout::error::Elapsed};

use super::{BatchOutput, Options, outer_timeout::OuterTimeout};
use crate::{Message, Outcome, catch_panic, hooks};

pub(super) struct Member {
    pub(super) message: Message,
    pub(super) reply: oneshot::Sender<Outcome>,
    pub(super) since: Instant,
    /// The largest batch that it may be in.
    pub(super) most: usize,
}

impl Member {
    /// Reads the function's result for this message.
    fn outcome_of(&self, result: Result<Outcome, BoxError>) -> Outcome {
        // It runs even in the drain, which is all that a refusal would say.
        let _ = self.message.try_start();
        Outcome::from_result(result, &self.message)
    }

    fn answer(self, result: Result<Outcome, BoxError>) {
        let outcome = self.outcome_of(result);
        let _ = self.reply.send(outcome);
    }

    /// Answers as the timeout further out is about to, which defers it into a smaller batch.
    fn time_out(self) {
        self.message.mark_unstarted();
        let _ = self.reply.send(Outcome::from_result(Err::<(), _>(Elapsed::new()), &self.message));
    }
}

type Extract<T> = dyn Fn(&Message) -> Result<T, BoxError> + Send + Sync;

pub(super) struct Run<F, T> {
    pub(super) function: Arc<F>,
    pub(super) extract: Box<Extract<T>>,
    pub(super) options: Options,
    pub(super) outer_timeout: Arc<OuterTimeout>,
}

impl<F, T, Fut> Run<F, T>
where
    F: Fn(Vec<T>) -> Fut,
    Fut: Future<Output: BatchOutput> + 'static,
{
    pub(super) async fn gather_and_run(
        self,
        first: Member,
        mut others: mpsc::UnboundedReceiver<Member>,
    ) {
        let wait = self.outer_timeout.wait_to_fill(self.options.max_wait);
        let due = timeout(wait, first.message.source().shutdown().draining());
        let mut members = vec![first];
        tokio::select! {
            biased;
            () = async { while others.recv_many(&mut members, usize::MAX).await > 0 {} } => {}
            _ = due => {}
        }
        others.close();
        while others.recv_many(&mut members, usize::MAX).await > 0 {}
        self.run(members).await;
    }

    pub(super) async fn run(self, members: Vec<Member>) {
        let mut calls: FuturesUnordered<_> =
            into_batches(members).into_iter().map(|batch| self.call(batch)).collect();
        while let Some(mut failed) = calls.next().await {
            if !failed.is_empty() {
                calls.push(self.call(failed.split_off(failed.len() / 2)));
                calls.push(self.call(failed));
            }
        }
    }

    /// Answers the members, or returns them if they are several and failed together.
    async fn call(&self, candidates: Vec<Member>) -> Vec<Member> {
        let (mut members, values) = self.extract_all(candidates);
        if members.is_empty() {
            return members;
        }

        let start = Instant::now();
        let messages: Vec<_> = members.iter().map(|member| member.message.clone()).collect();
        let results = tokio::select! {
            biased;
            results = hooks::sealed_like(&messages, self.call_function(values)) => Some(results),
            () = callers_leave(&mut members) => None,
        };
        match results {
            // To go on would write what a caller has already given up on, and that one will run again.
            None => members.into_iter().for_each(Member::time_out),
            Some(Ok(results)) => {
                self.outer_timeout.note_call(start.elapsed());
                members.into_iter().zip(results).for_each(|(member, result)| member.answer(result));
            }
            Some(Err(error)) => {
                let failure = members[0].outcome_of(Err(error));
                if members.len() > 1 && !self.is_outage(&failure) {
                    members[0].message.mark_unstarted();
                    return members;
                }
                members.into_iter().for_each(|member| member.answer(Ok(failure.clone())));
            }
        }
        Vec::new()
    }

    /// Answers those that cannot be in the call, and gives the rest with their values.
    fn extract_all(&self, candidates: Vec<Member>) -> (Vec<Member>, Vec<T>) {
        let mut members = Vec::new();
        let mut values = Vec::new();
        for member in candidates.into_iter().filter(|member| !member.reply.is_closed()) {
            if member.most > 1 && self.outer_timeout.is_nearly_up(member.since.elapsed()) {
                member.time_out();
                continue;
            }
            match catch_panic(|| (self.extract)(&member.message)).flatten() {
                Ok(value) => {
                    // A timeout is a message's own fault only if it neither waited nor had company.
                    if member.most > 1 || !member.message.try_start() {
                        member.message.mark_unstarted();
                    }
                    values.push(value);
                    members.push(member);
                }
                Err(error) => member.answer(Err(error)),
            }
        }
        (members, values)
    }

    async fn call_function(
        &self,
        values: Vec<T>,
    ) -> Result<Vec<Result<Outcome, BoxError>>, BoxError> {
        let count = values.len();
        let mut calling = pin!(async { (self.function)(values).await.into_results(count) });
        let calling = poll_fn(|cx| catch_panic(|| calling.as_mut().poll(cx))?);
        match self.options.timeout {
            Some(limit) => timeout(limit, calling).await.map_err(|_| Elapsed::new())?,
            None => calling.await,
        }
    }

    fn is_outage(&self, failure: &Outcome) -> bool {
        let is_outage = self.options.is_outage.as_ref();
        is_outage.is_some_and(|is_outage| catch_panic(|| is_outage(failure)).unwrap_or(false))
    }
}

/// As few batches as hold every member within its own limit.
fn into_batches(members: Vec<Member>) -> Vec<Vec<Member>> {
    let mut by_limit = BTreeMap::<usize, Vec<Vec<Member>>>::new();
    for member in members {
        let batches = by_limit.entry(member.most).or_default();
        match batches.last_mut() {
            Some(last) if last.len() < member.most => last.push(member),
            _ => batches.push(vec![member]),
        }
    }
    by_limit.into_values().flatten().collect()
}

/// Resolves when one caller times out, or when all have left for other reasons.
async fn callers_leave(members: &mut [Member]) {
    let leaving: FuturesUnordered<_> = members.iter_mut().map(timed_out).collect();
    leaving.any(std::future::ready).await;
}

/// Resolves when the member's caller leaves.
async fn timed_out(member: &mut Member) -> bool {
    member.reply.closed().await;
    !member.message.is_withdrawn()
}
