//! One channel that publishes, and is opened again whenever the broker closes it.
//!
//! The broker refuses a publish by closing the channel. It does not say which one, and the confirms
//! of the earlier ones are lost. So a publish unlike any that it has [accepted](Accepted) is put on
//! trial: it waits for the earlier confirms, and goes alone, with a round trip behind it.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;
use tower_rabbitmq_layers::{PublishError, PublishErrorKind};

use super::{
    super::channels::Channels,
    accepted::{self, Accepted},
    unconfirmed::{Sent, Unconfirmed, Window},
};
use crate::{
    transport::{
        PublishRequest, Target,
        amqp::{
            errors::from_close,
            protocol::{BASIC_QOS_OK, CONFIRM_SELECT_OK},
            read::{Close, Confirm, Method},
            write::{self, Command},
        },
        request::not_sent_in_time,
    },
    wire::{Content, Error, refusal::not_sent},
};

/// How many bytes a channel writes before the others have their turn.
const BYTES_A_TURN: usize = 64 << 10;
/// How long a trial waits for an earlier confirm, which a stalled queue may never send.
const TRIAL_PATIENCE: Duration = Duration::from_secs(1);
/// After how many ticks an unused channel is closed.
const UNUSED_TICKS: u32 = 60;

#[derive(Default)]
enum Phase {
    #[default]
    Closed,
    Opening(u16),
    Open(u16),
    Trial(u16, Trial),
}

struct Trial {
    content: Arc<Content>,
    /// How many of the waiting publishes were made before it was written. Only for those does a
    /// refusal hold too: the exchange may have been declared since.
    waiting_before: usize,
}

#[derive(Default)]
pub(super) struct PublishChannel {
    phase: Phase,
    waiting: VecDeque<PublishRequest>,
    unconfirmed: Unconfirmed,
    /// At least those of the publishes in progress.
    targets: BTreeSet<Target>,
    /// Since the last confirm, or since it was last taken into use.
    quiet_ticks: u32,
}

impl PublishChannel {
    pub(super) fn id(&self) -> Option<u16> {
        match self.phase {
            Phase::Closed => None,
            Phase::Opening(id) | Phase::Open(id) | Phase::Trial(id, _) => Some(id),
        }
    }

    pub(super) fn serves(&self, target: Target) -> bool {
        self.targets.contains(&target)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.unconfirmed.len() == 0
    }

    pub(super) fn is_long_unused(&self) -> bool {
        self.is_idle() && self.quiet_ticks >= UNUSED_TICKS
    }

    pub(super) fn lacks_id(&self) -> bool {
        self.id().is_none() && !self.waiting.is_empty()
    }

    /// The least is the best to share: first whether it is slow to confirm, then how much it holds.
    pub(super) fn burden(&self) -> (u32, usize) {
        (self.quiet_ticks.saturating_sub(1), self.waiting.len() + self.unconfirmed.len())
    }

    pub(super) fn queue(&mut self, request: PublishRequest) {
        if self.is_idle() {
            self.targets.retain(|target| *target == request.target);
            self.quiet_ticks = 0;
        }
        self.targets.insert(request.target);
        request.mark_unwritten();
        self.waiting.push_back(request);
    }

    pub(super) fn open(&mut self, channels: &mut Channels) {
        if let Some(id) = channels.open() {
            channels.send(id, &Command::select_confirms());
            self.phase = Phase::Opening(id);
        }
    }

    pub(super) fn write(
        &mut self,
        now: Instant,
        window: Window,
        accepted: &Accepted,
        channels: &mut Channels,
    ) {
        let Phase::Open(id) = self.phase else { return };
        let Some(tuning) = channels.tuning() else { return };
        let Some(frames) = channels.frames(id) else { return };
        let end_of_turn = frames.len() + BYTES_A_TURN;

        while frames.len() < end_of_turn
            && let Some(request) = self.waiting.pop_front()
        {
            if let Some(refusal) = accepted.refusal(&request.content) {
                request.answer(Err(refusal));
                continue;
            }
            let needs_trial = !accepted.covers(&request.content);
            if !self.unconfirmed.has_room(window)
                || self.unconfirmed.could_be_confused_with(&request)
                || (needs_trial && self.expects_confirms(now))
            {
                return self.waiting.push_front(request);
            }
            if !request.claim_for_writing(now) {
                request.answer(Err(not_sent_in_time()));
                continue;
            }

            write::publish(frames, id, &request.content, request.is_mandatory, tuning.frame_size);
            let on_trial = needs_trial.then(|| request.content.clone());
            self.unconfirmed.push(request, now);
            if let Some(content) = on_trial {
                Command::round_trip().write(frames, id);
                let waiting_before = self.waiting.len();
                self.phase = Phase::Trial(id, Trial { content, waiting_before });
                return;
            }
        }
    }

    fn expects_confirms(&self, now: Instant) -> bool {
        self.unconfirmed.newest_written_at().is_some_and(|at| now < at + TRIAL_PATIENCE)
    }

    pub(super) fn tick(&mut self, now: Instant) {
        self.quiet_ticks = self.quiet_ticks.saturating_add(1);
        let overdue =
            self.refuse_waiting(&not_sent_in_time(), |_, request| request.deadline <= now);
        if let Phase::Trial(_, trial) = &mut self.phase {
            trial.waiting_before = trial.waiting_before.saturating_sub(overdue);
        }
        if self.is_idle() {
            self.unconfirmed.reset_window();
        }
        // A shared channel may never be idle, and targets can be computed without limit.
        if self.targets.len() > 1 {
            let in_progress = self.waiting.iter().chain(self.unconfirmed.requests());
            self.targets = in_progress.map(|request| request.target).collect();
        }
    }

    pub(super) fn on_confirm(&mut self, confirm: Confirm) {
        self.quiet_ticks = 0;
        let was_held_up = !self.waiting.is_empty() && !self.unconfirmed.has_room(Window::Safe);
        let oldest_confirmed = self.unconfirmed.confirm(confirm);
        if was_held_up {
            self.unconfirmed.grow_window(oldest_confirmed);
        }
    }

    pub(super) fn on_return(&mut self, returned: &Content, channels: &mut Channels) {
        if self.unconfirmed.mark_returned(returned).is_none()
            && let Some(id) = self.id()
        {
            // One of the acks to come would be false, and there is no telling which.
            channels.close(id, None);
            self.phase = Phase::Closed;
            self.give_up_unconfirmed(&Error::connection("the broker returned an unknown message"));
        }
    }

    pub(super) fn on_answer(&mut self, answer: &Method, accepted: &mut Accepted) {
        match (answer, &self.phase) {
            (Method::Other(CONFIRM_SELECT_OK), &Phase::Opening(id)) => self.phase = Phase::Open(id),
            (Method::Other(BASIC_QOS_OK), Phase::Trial(id, trial)) => {
                accepted.add(&trial.content);
                self.unconfirmed.mark_all_taken();
                self.phase = Phase::Open(*id);
            }
            _ => {}
        }
    }

    pub(super) fn on_close(&mut self, close: &Close, accepted: &mut Accepted) {
        let cause = from_close(close);
        let phase = std::mem::take(&mut self.phase);
        if let Phase::Opening(_) = phase {
            self.refuse_waiting(&not_sent(&cause), |_, _| true);
        }

        // The one that the broker refused is among the suspects. It took none that came after.
        let (taken, mut suspects) = std::mem::take(&mut self.unconfirmed).into_taken_and_rest();
        if let Some(limit) = accepted::size_limit(close) {
            accepted.set_size_limit(limit);
            self.send_again_from_oversized(&mut suspects, accepted);
        } else {
            suspects.iter().for_each(|sent| accepted.doubt(&sent.request.content));
            if suspects.len() == 1
                && let Some(refusal) = accepted::refusal(close)
                && let Some(refused) = suspects.pop_front()
            {
                refused.answer(Err(refusal.clone()));
                if let Phase::Trial(_, Trial { content, waiting_before }) = phase {
                    self.refuse_waiting(&refusal, |place, request| {
                        place < waiting_before
                            && accepted::holds_for(close, &content, &request.content)
                    });
                }
            }
        }
        answer_unknown(taken.into_iter().chain(suspects), &cause);
    }

    /// The broker stopped at the first that is too large, and dropped those behind it unread.
    fn send_again_from_oversized(&mut self, suspects: &mut VecDeque<Sent>, accepted: &Accepted) {
        let refusal = |sent: &Sent| accepted.refusal(&sent.request.content);
        let Some(first) = suspects.iter().position(|sent| refusal(sent).is_some()) else { return };
        for sent in suspects.drain(first..).rev() {
            match refusal(&sent) {
                Some(too_large) => sent.answer(Err(too_large)),
                None => {
                    sent.request.mark_unwritten();
                    self.waiting.push_front(sent.request);
                }
            }
        }
    }

    pub(super) fn end(mut self, cause: &Error) {
        self.give_up_unconfirmed(cause);
        self.refuse_waiting(&not_sent(cause), |_, _| true);
    }

    fn give_up_unconfirmed(&mut self, cause: &Error) {
        let (taken, rest) = std::mem::take(&mut self.unconfirmed).into_taken_and_rest();
        answer_unknown(taken.into_iter().chain(rest), cause);
    }

    /// Answers the waiting publishes that `is_refused` picks, by place or content, and counts them.
    fn refuse_waiting(
        &mut self,
        refusal: &PublishError,
        is_refused: impl Fn(usize, &PublishRequest) -> bool,
    ) -> usize {
        let before = self.waiting.len();
        for (place, request) in std::mem::take(&mut self.waiting).into_iter().enumerate() {
            if is_refused(place, &request) {
                request.answer(Err(refusal.clone()));
            } else {
                self.waiting.push_back(request);
            }
        }
        before - self.waiting.len()
    }
}

fn answer_unknown(unconfirmed: impl Iterator<Item = Sent>, cause: &Error) {
    let unknown = PublishError::new(PublishErrorKind::Unknown, cause);
    unconfirmed.for_each(|sent| sent.answer(Err(unknown.clone())));
}
