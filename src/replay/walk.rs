//! One operation: it opens the queues, chooses among their messages, and acts on those.

use std::{collections::BTreeMap, io, num::NonZeroU32, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Interval, MissedTickBehavior, interval};
use tower_rabbitmq_layers::format::names;

use super::{
    Failure, Failures, Progress, missing,
    places::{Owner, nowhere_to_look},
    room::Rooms,
    safety::Safety,
    scan::{Scan, Seen},
};
use crate::{
    broker::{Broker, check_queue_name},
    topology::rung::inlet_of,
    wire::{Error, ErrorKind, Result},
};

pub(super) enum Action<'a> {
    Look(&'a mut (dyn FnMut(&Failure) -> io::Result<()> + Send)),
    Replay,
    DryRun,
    Discard,
}

impl Action<'_> {
    fn needs_a_destination(&self) -> bool {
        matches!(self, Self::Replay | Self::DryRun)
    }
}

/// Timers are no finer than a millisecond, so a high rate goes in steps of several.
struct Pace {
    step: usize,
    ticks: Interval,
}

impl Pace {
    fn new(per_second: NonZeroU32) -> Self {
        let step = per_second.get().div_ceil(100);
        let mut ticks = interval(Duration::from_secs(step.into()) / per_second.get());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { step: step as usize, ticks }
    }
}

struct Walk<'a, 'b> {
    failures: &'a Failures,
    action: Action<'b>,
    progress: Progress,
    /// Those of earlier queues that have not come back.
    absent: u64,
    /// By name, whether a queue that messages failed on still exists.
    destinations: BTreeMap<String, bool>,
    /// By name, whether it is a stream.
    streams: BTreeMap<String, bool>,
    /// By name, whether its consumers have made it an [inlet](crate::topology::rung) that we may use.
    inlets: BTreeMap<String, bool>,
    rooms: Rooms,
    /// Why it takes no more, once a message has not fitted.
    no_room: Option<Error>,
}

impl Failures {
    pub(super) async fn run(&self, action: Action<'_>) -> Result<Progress> {
        let _hold = self.broker.shutdown().hold();
        let mut failures = self.clone();
        failures.places.partitions = self.find_partitions().await?;
        failures.walk(action).await
    }

    async fn walk(&self, action: Action<'_>) -> Result<Progress> {
        if action.needs_a_destination() {
            self.require_source().await?;
        }
        let scans = self.prepare_scans().await?;
        let total = scans.iter().map(Scan::remaining).sum();
        let progress = Progress { total, ..Progress::default() };
        let mut walk = Walk {
            failures: self,
            action,
            progress,
            absent: 0,
            destinations: BTreeMap::new(),
            streams: BTreeMap::new(),
            inlets: BTreeMap::new(),
            rooms: Rooms::default(),
            no_room: None,
        };
        // Where it is known how many go where, a replay that does not fit is not begun.
        if let Some(source) = self.places.source().filter(|_| self.places.partitions.is_none())
            && walk.action.needs_a_destination()
            && self.filter.passes_all()
            && total > 0
        {
            walk.rooms.require(self, source, total.min(self.limit)).await?;
        }
        for mut scan in scans {
            let walked = walk.through(&mut scan).await;
            let returned = scan.give_back().await;
            walk.absent += walked.and(returned)?;
            walk.progress.held = walk.absent;
        }
        let done = walk.progress.matched;
        match walk.no_room {
            Some(refusal) if done > 0 => Err(refusal.context(format_args!("stopped after {done}"))),
            Some(refusal) => Err(refusal),
            None => Ok(walk.progress),
        }
    }

    async fn prepare_scans(&self) -> Result<Vec<Scan>> {
        let mut scans = Vec::new();
        for (state, queue) in self.places.to_read(&self.filter.states())? {
            let safety = Safety {
                accepts_risk: self.risk_delivery_limit,
                is_foreign: self.places.named(state).is_some(),
                shown: self.shown.get(&queue).copied(),
            };
            match Scan::prepare(&self.broker, state, &queue, safety).await? {
                None if safety.is_foreign => return Err(missing(&queue)),
                scan => scans.extend(scan),
            }
        }
        if let Some(side) = self.places.side().filter(|_| scans.is_empty()) {
            self.require_source().await?;
            // The filter may have left out the one that exists.
            if !self.may_exist(&side.dead_letter()).await?
                && !self.may_exist(&side.parked()).await?
            {
                return Err(nowhere_to_look(&side));
            }
        }
        Ok(scans)
    }
}

impl Walk<'_, '_> {
    fn wanted(&self) -> u64 {
        if self.no_room.is_some() { 0 } else { self.failures.limit - self.progress.matched }
    }

    async fn through(&mut self, scan: &mut Scan) -> Result<()> {
        let failures = self.failures;
        let mut pace =
            failures.rate.filter(|_| matches!(self.action, Action::Replay)).map(Pace::new);
        // Once some have gone to the back, the rest must follow, or the order would change.
        let mut has_moved_any = false;
        while (self.wanted() > 0 || has_moved_any) && scan.remaining() > 0 {
            let wanted = self.wanted();
            let at_most =
                if failures.filter.passes_all() && wanted > 0 { wanted } else { u64::MAX };
            let window = scan.next_window(at_most).await?;
            self.progress.seen += window.len() as u64;
            let dealt_with = self.deal_with(scan, &window, &mut pace).await;
            let to_move = scan.to_move(&window);
            has_moved_any |= !to_move.is_empty();
            dealt_with.and(self.move_to_the_back(scan, &to_move).await)?;
            self.report(scan);
            if failures.broker.shutdown().is_triggered() {
                self.progress.interrupted = true;
                break;
            }
        }
        Ok(())
    }

    async fn deal_with(
        &mut self,
        scan: &mut Scan,
        window: &[Seen],
        pace: &mut Option<Pace>,
    ) -> Result<()> {
        scan.check_alone()?;
        let wanted = self.wanted();
        let mut chosen = Vec::new();
        for seen in window {
            if (chosen.len() as u64) < wanted && self.takes(&seen.failure, scan.queue()).await? {
                if self.action.needs_a_destination() {
                    let to = self.failures.places.way_back(&seen.failure);
                    if let Err(refusal) = self.rooms.take_one(self.failures, &to).await {
                        self.no_room = Some(refusal);
                        break;
                    }
                }
                chosen.push(seen);
            }
        }
        for step in chosen.chunks(pace.as_ref().map_or(usize::MAX, |pace| pace.step)) {
            if let Some(pace) = pace {
                pace.ticks.tick().await;
            }
            if self.failures.broker.shutdown().is_triggered() {
                break;
            }
            self.act(scan, step).await?;
            self.progress.matched += step.len() as u64;
            self.report(scan);
        }
        Ok(())
    }

    async fn move_to_the_back(&mut self, scan: &mut Scan, messages: &[&Seen]) -> Result<()> {
        // What a closed channel held is back already.
        scan.check_channels()?;
        let copy = |seen: &&Seen| {
            let content = scan.copy_of(seen);
            self.failures.publish(|_| content)
        };
        let copies: Vec<_> = messages.iter().map(copy).collect();
        let results = join_all(copies).await;
        self.progress.moved += results.iter().filter(|it| it.is_ok()).count() as u64;
        remove_those_that_succeeded(scan, messages, results).map_err(|error| {
            error.context(format_args!(
                "a message of {:?} could not be moved to its back, so this look has counted as a delivery; give the command --management before you look again",
                scan.queue()
            ))
        })
    }

    fn report(&mut self, scan: &Scan) {
        self.progress.held = self.absent + scan.held();
        self.failures.report(self.progress);
    }

    /// Counts a message that passes the filter and is left all the same.
    async fn takes(&mut self, failure: &Failure, holder: &str) -> Result<bool> {
        let Failures { places, filter, .. } = self.failures;
        if !filter.passes(failure) {
            return Ok(false);
        }
        let needs_a_destination = self.action.needs_a_destination();
        let left = match places.owner(failure, holder) {
            Owner::Wanted(_) if !needs_a_destination || places.partitions.is_some() => None,
            Owner::Wanted(queue) if !self.exists(queue).await? => {
                Some(&mut self.progress.of_missing_queues)
            }
            Owner::Wanted(queue) if !self.is_stream(queue, failure).await? => None,
            Owner::Wanted(queue) if places.source().is_some() => {
                return Err(no_replay_to(queue, holder));
            }
            Owner::Wanted(_) => Some(&mut self.progress.of_streams),
            Owner::Other => Some(&mut self.progress.of_other_queues),
            Owner::Unknown if places.source().is_none() && !needs_a_destination => None,
            Owner::Unknown => Some(&mut self.progress.of_unknown_queues),
        };
        let Some(count) = left else { return Ok(true) };
        *count += 1;
        Ok(false)
    }

    async fn exists(&mut self, queue: &str) -> Result<bool> {
        if check_queue_name(queue).is_err() {
            return Ok(false);
        }
        if !self.destinations.contains_key(queue) {
            self.destinations.insert(queue.to_owned(), self.failures.may_exist(queue).await?);
        }
        Ok(self.destinations[queue])
    }

    /// The broker logs the question as an error, so it is asked only for a message that has an offset.
    async fn is_stream(&mut self, queue: &str, failure: &Failure) -> Result<bool> {
        let has_offset = failure.message.properties().headers.contains_key(names::STREAM_OFFSET);
        if has_offset && !self.streams.contains_key(queue) {
            let connection = self.failures.broker.consuming().connected().await?;
            let is_stream = !connection.can_refuse(queue)
                || connection.is_stream(queue).await.map_err(|cause| {
                    cause.context(format_args!("cannot tell whether {queue:?} is a stream"))
                })?;
            self.streams.insert(queue.to_owned(), is_stream);
        }
        Ok(self.streams.get(queue) == Some(&true))
    }

    async fn act(&mut self, scan: &mut Scan, step: &[&Seen]) -> Result<()> {
        let failures = self.failures;
        let results = match &mut self.action {
            Action::Look(look) => {
                let looked = step.iter().try_for_each(|seen| look(&seen.failure));
                return looked
                    .map_err(|error| Error::caused_by(ErrorKind::Transfer, "cannot write", error));
            }
            Action::DryRun => return Ok(()),
            Action::Discard => vec![Ok(()); step.len()],
            Action::Replay => {
                let from = scan.queue();
                let mut copies = Vec::new();
                for Seen { failure, .. } in step {
                    let to = failures.places.way_back(failure);
                    if !self.inlets.contains_key(&to) {
                        self.inlets.insert(to.clone(), has_inlet(&failures.broker, &to).await);
                    }
                    let has_inlet = self.inlets[&to];
                    copies.push(failures.publish(move |frame_size| {
                        failure.replayed(from, &to, has_inlet, frame_size)
                    }));
                }
                // A long list is polled in order, too.
                join_all(copies).await
            }
        };
        remove_those_that_succeeded(scan, step, results)
    }
}

fn remove_those_that_succeeded(
    scan: &mut Scan,
    messages: &[&Seen],
    results: Vec<Result<()>>,
) -> Result<()> {
    scan.remove(
        messages.iter().zip(&results).filter(|(_, result)| result.is_ok()).map(|(seen, _)| *seen),
    )?;
    results.into_iter().collect()
}

async fn has_inlet(broker: &Broker, queue: &str) -> bool {
    let inlet = inlet_of(queue);
    let Ok(connection) = broker.consuming().current() else { return false };
    check_queue_name(&inlet).is_ok()
        && connection.can_refuse(queue)
        && connection.find_exchange(&inlet).await.is_ok()
        && matches!(broker.outbound().try_publishing(&inlet).await, Some(Ok(())))
}

fn no_replay_to(stream: &str, holder: &str) -> Error {
    Error::invalid(format_args!(
        "{stream:?} is a stream, so a replay would append its messages for every reader; run a consumer with the reader's handler on {holder:?} instead"
    ))
}
