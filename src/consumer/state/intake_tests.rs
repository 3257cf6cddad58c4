//! The intake against a model of a channel, its handlers and a service, under any order of events.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::{
    super::{holdings::CancelCost, line::Line, replacements::Replacements, returns::Returns},
    *,
};

const PREFETCH: u16 = 4;
const PAUSE_AFTER: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
enum Happening {
    /// The broker answers a subscribe or a cancel.
    Answer,
    Deliver {
        is_suspect: bool,
    },
    Finish {
        succeeded: bool,
    },
    /// A handler returns, and its forward keeps failing.
    GetStuck,
    /// A handler returns, and its queue refuses the copy.
    RunInPlace,
    SetReady(bool),
    SetPaused(bool),
    SetPrefetch(u16),
    Pass(u64),
    LoseChannel,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Subscription {
    None,
    Asked(u16),
    Open(u16),
    Cancelled,
}

struct Running {
    ticket: Ticket,
    is_suspect: bool,
    since: Instant,
}

struct Model {
    intake: Intake,
    now: Instant,
    subscription: Subscription,
    line: Line,
    running: VecDeque<Running>,
    stuck: Vec<u64>,
    window_start: u64,
    last_ticket: Ticket,
    is_auto_delete: bool,
    is_ready: bool,
}

impl Model {
    fn new(is_auto_delete: bool) -> Self {
        Self {
            intake: Intake::new(PREFETCH, PAUSE_AFTER, LONGEST_WAIT),
            now: Instant::now(),
            subscription: Subscription::None,
            line: Line::default(),
            stuck: Vec::new(),
            window_start: 1,
            is_auto_delete,
            running: VecDeque::new(),
            last_ticket: Ticket { session: 0, tag: 0 },
            is_ready: true,
        }
    }

    fn next_step(&mut self) -> Step {
        let on_channel = |it: &&Running| it.ticket.session == self.last_ticket.session;
        let holdings = Holdings {
            line: &self.line,
            replacements: &Replacements::default(),
            returns: Returns::Harmless,
            first: self.line.first().copied(),
            has_unwritten_acks: false,
            last_return_settled: None,
            running: self.running.len(),
            orphans: self.running.len() - self.running.iter().filter(on_channel).count(),
            stuck: self.stuck.len(),
            stuck_in_window: self.stuck.iter().filter(|&&tag| tag >= self.window_start).count(),
            unsettled: self.line.len()
                + self.stuck.len()
                + self.running.iter().filter(on_channel).count(),
            is_ordered: false,
            queue_expires: false,
            cancel_cost: if self.is_auto_delete { CancelCost::Deletes } else { CancelCost::None },
        };
        match self.intake.next(&holdings, self.now) {
            Step::Offer if !self.is_ready => self.intake.unready(&holdings, self.now),
            step => step,
        }
    }

    /// The tag of the oldest handler, which has now returned, if its channel is still there.
    fn finish(&mut self, succeeded: bool) -> Option<u64> {
        let Running { ticket, .. } = self.running.pop_front()?;
        self.intake.finished(ticket, succeeded);
        (ticket.session == self.last_ticket.session).then_some(ticket.tag)
    }

    fn line_up(&mut self, tag: u64, is_suspect: bool, may_go_back: bool) {
        self.line.join(Waiter {
            tag,
            arrived: self.now,
            has_returned: is_suspect,
            is_suspect,
            returns: 0,
            body_size: 0,
            may_go_back,
        });
    }

    fn undergo(&mut self, happening: Happening) {
        match (happening, self.subscription) {
            (Happening::Answer, Subscription::Asked(prefetch)) => {
                self.subscription = Subscription::Open(prefetch);
                self.intake.subscribed();
            }
            (Happening::Answer, Subscription::Cancelled) => {
                self.subscription = Subscription::None;
                self.intake.cancelled();
            }
            (
                Happening::Deliver { is_suspect },
                Subscription::Open(_) | Subscription::Cancelled,
            ) => {
                self.last_ticket.tag += 1;
                self.line_up(self.last_ticket.tag, is_suspect, true);
            }
            (Happening::Finish { succeeded }, _) => drop(self.finish(succeeded)),
            (Happening::GetStuck, _) => {
                let tag = self.finish(false);
                self.stuck.extend(tag);
            }
            (Happening::RunInPlace, _) => {
                if let Some(tag) = self.finish(false) {
                    self.line_up(tag, false, false);
                }
            }
            (Happening::SetReady(is_ready), _) => self.is_ready = is_ready,
            (Happening::SetPaused(is_paused), _) => self.intake.set_paused(is_paused),
            (Happening::SetPrefetch(prefetch), _) => self.intake.set_prefetch(prefetch),
            (Happening::Pass(seconds), _) => self.now += Duration::from_secs(seconds),
            (Happening::LoseChannel, _) => {
                self.subscription = Subscription::None;
                self.line = Line::default();
                self.stuck.clear();
                self.last_ticket = Ticket { session: self.last_ticket.session + 1, tag: 0 };
                self.intake.new_channel();
            }
            _ => {}
        }
        self.take_steps();
    }

    fn take_steps(&mut self) {
        for _ in 0..1000 {
            match self.next_step() {
                Step::Subscribe { prefetch } => {
                    assert!(matches!(
                        self.subscription,
                        Subscription::None | Subscription::Open(_)
                    ));
                    self.subscription = Subscription::Asked(prefetch);
                    self.window_start = self.last_ticket.tag + 1;
                }
                Step::StartOver { .. } => panic!("no message here is heavy"),
                Step::Cancel => {
                    assert!(!self.is_auto_delete, "that deletes the queue");
                    assert!(matches!(
                        self.subscription,
                        Subscription::Asked(_) | Subscription::Open(_)
                    ));
                    self.subscription = Subscription::Cancelled;
                }
                Step::HandBack(selection) => {
                    self.line.take(selection);
                }
                Step::Offer => self.start_first(),
                Step::Wait(until) => return self.check_wait(until),
            }
        }
        panic!("it spins: {:?}", self.intake);
    }

    fn start_first(&mut self) {
        assert_ne!(self.intake.pause(), Some(Pause::ByUser));
        assert!(self.running.len() < self.intake.window.full().into(), "too many run");
        let waiter @ Waiter { tag, is_suspect, arrived, .. } = *self.line.first().unwrap();
        self.line.take_one(tag);
        let ticket = Ticket { tag, ..self.last_ticket };
        let lost_patience = |since: Instant| self.now >= since + PATIENCE;
        for other in &self.running {
            assert!(!other.is_suspect || lost_patience(other.since), "it joined a suspect");
            assert!(
                !is_suspect || lost_patience(arrived) || lost_patience(other.since),
                "a suspect joined"
            );
        }
        self.intake.started(ticket, &waiter, self.now);
        self.running.push_back(Running { ticket, is_suspect, since: self.now });
    }

    fn check_wait(&self, until: Option<Instant>) {
        if self.subscription == Subscription::None && self.intake.pause().is_some() {
            assert!(!self.line.has(Selection::BehindTheFirst));
        }
        if matches!(self.subscription, Subscription::None | Subscription::Open(_)) {
            let oldest = self.line.oldest_arrival();
            assert!(oldest.is_none_or(|arrived| self.now < arrived + LONGEST_WAIT));
        }
        if matches!(self.subscription, Subscription::Open(_))
            && self.intake.pause() != Some(Pause::ByUser)
            && self.running.is_empty()
            && self.line.len() == 0
        {
            assert!(self.stuck.iter().all(|&tag| tag < self.window_start), "one takes a slot");
        }
        assert!(until.is_none_or(|until| until > self.now));
        let is_open = matches!(self.subscription, Subscription::Open(_));
        let awaits_an_event = !self.running.is_empty()
            || matches!(self.subscription, Subscription::Asked(_) | Subscription::Cancelled)
            || (is_open && self.line.len() == 0)
            || (!self.is_ready && self.intake.pause().is_some())
            || self.intake.pause() == Some(Pause::ByUser);
        assert!(until.is_some() || awaits_an_event, "it is stuck: {:?}", self.intake);
    }
}

fn happening() -> impl Strategy<Value = Happening> {
    prop_oneof![
        4 => Just(Happening::Answer),
        4 => Just(Happening::Deliver { is_suspect: false }),
        2 => Just(Happening::Deliver { is_suspect: true }),
        5 => any::<bool>().prop_map(|succeeded| Happening::Finish { succeeded }),
        1 => Just(Happening::GetStuck),
        1 => Just(Happening::RunInPlace),
        2 => any::<bool>().prop_map(Happening::SetReady),
        1 => prop::bool::weighted(0.3).prop_map(Happening::SetPaused),
        1 => (1..8_u16).prop_map(Happening::SetPrefetch),
        2 => (0..20_u64).prop_map(Happening::Pass),
        1 => Just(Happening::LoseChannel),
    ]
}

proptest! {
    #[test]
    fn it_keeps_its_invariants_and_comes_back_to_its_full_prefetch(
        happenings in prop::collection::vec(happening(), 0..200),
        is_auto_delete in prop::bool::weighted(0.2),
    ) {
        let mut model = Model::new(is_auto_delete);
        happenings.into_iter().for_each(|happening| model.undergo(happening));

        model.undergo(Happening::SetReady(true));
        model.undergo(Happening::SetPaused(false));
        model.undergo(Happening::SetPrefetch(PREFETCH));
        let succeed = Happening::Finish { succeeded: true };
        for _ in 0..200 {
            for happening in [Happening::Answer, Happening::Pass(1), succeed] {
                model.undergo(happening);
            }
        }
        for _ in 0..10 {
            for happening in [Happening::Deliver { is_suspect: false }, succeed, Happening::Answer, Happening::Answer] {
                model.undergo(happening);
            }
        }
        prop_assert_eq!(model.subscription, Subscription::Open(PREFETCH));
        prop_assert!(model.line.len() == 0 && model.running.is_empty());
    }
}
