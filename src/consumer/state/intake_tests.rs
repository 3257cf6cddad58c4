//! The intake against a model of a channel, its handlers and a service, under any order of events.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;

const PREFETCH: u16 = 4;
const PAUSE_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
enum Happening {
    /// The broker answers a subscribe or a cancel.
    Answer,
    Deliver(Suspicion),
    Finish {
        succeeded: bool,
    },
    SetReady(bool),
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
    waiting: VecDeque<(Ticket, Suspicion, Instant)>,
    running: VecDeque<Running>,
    last_ticket: Ticket,
    is_ready: bool,
}

impl Model {
    fn new() -> Self {
        Self {
            intake: Intake::new(PREFETCH, PAUSE_AFTER),
            now: Instant::now(),
            subscription: Subscription::None,
            waiting: VecDeque::new(),
            running: VecDeque::new(),
            last_ticket: Ticket { session: 0, tag: 0 },
            is_ready: true,
        }
    }

    fn holdings(&self) -> Holdings {
        let on_channel = |it: &&Running| it.ticket.session == self.last_ticket.session;
        Holdings {
            first: self.waiting.front().map(|&(_, suspicion, _)| First {
                suspicion,
                goes_back_by_copy: suspicion != Suspicion::None,
                follows_unwritten_acks: false,
            }),
            waiting: self.waiting.len(),
            running: self.running.len(),
            unsettled: self.waiting.len() + self.running.iter().filter(on_channel).count(),
            is_ordered: false,
        }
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
            (Happening::Deliver(suspicion), Subscription::Open(_) | Subscription::Cancelled) => {
                self.last_ticket.tag += 1;
                self.waiting.push_back((self.last_ticket, suspicion, self.now));
            }
            (Happening::Finish { succeeded }, _) => {
                if let Some(finished) = self.running.pop_front() {
                    self.intake.finished(finished.ticket, succeeded);
                }
            }
            (Happening::SetReady(is_ready), _) => self.is_ready = is_ready,
            (Happening::Pass(seconds), _) => self.now += Duration::from_secs(seconds),
            (Happening::LoseChannel, _) => {
                self.subscription = Subscription::None;
                self.waiting.clear();
                self.last_ticket = Ticket { session: self.last_ticket.session + 1, tag: 0 };
                self.intake.new_channel();
            }
            _ => {}
        }
        self.take_steps();
    }

    fn take_steps(&mut self) {
        for _ in 0..1000 {
            let holdings = self.holdings();
            let step = match self.intake.next(&holdings, self.now) {
                Step::Offer if !self.is_ready => self.intake.unready(&holdings, self.now),
                step => step,
            };
            match step {
                Step::Subscribe { prefetch } => {
                    assert_eq!(self.subscription, Subscription::None);
                    self.subscription = Subscription::Asked(prefetch);
                }
                Step::Cancel => {
                    assert!(matches!(
                        self.subscription,
                        Subscription::Asked(_) | Subscription::Open(_)
                    ));
                    self.subscription = Subscription::Cancelled;
                }
                Step::HandBack { keep } => {
                    assert_eq!(
                        self.subscription,
                        Subscription::None,
                        "it would come straight back"
                    );
                    self.waiting.truncate(keep);
                }
                Step::Offer => self.start_first(),
                Step::Wait(until) => return self.check_wait(until),
            }
        }
        panic!("it spins: {:?}", self.intake);
    }

    fn start_first(&mut self) {
        let (ticket, suspicion, arrived) = self.waiting.pop_front().unwrap();
        let is_suspect = suspicion != Suspicion::None;
        let lost_patience = |since: Instant| self.now >= since + PATIENCE;
        for other in &self.running {
            assert!(!other.is_suspect || lost_patience(other.since), "it joined a suspect");
            assert!(
                !is_suspect || lost_patience(arrived) || lost_patience(other.since),
                "a suspect joined"
            );
        }
        if suspicion == Suspicion::PrimeSuspect
            && self.running.is_empty()
            && !lost_patience(arrived)
        {
            assert!(self.waiting.is_empty() && self.subscription == Subscription::None);
        }
        self.intake.started(ticket, suspicion, self.now);
        self.running.push_back(Running { ticket, is_suspect, since: self.now });
    }

    fn check_wait(&self, until: Option<Instant>) {
        assert!(self.subscription != Subscription::None || self.waiting.len() <= 1);
        assert!(until.is_none_or(|until| until > self.now));
        let is_open = matches!(self.subscription, Subscription::Open(_));
        let awaits_an_event = !self.running.is_empty()
            || matches!(self.subscription, Subscription::Asked(_) | Subscription::Cancelled)
            || (is_open && self.waiting.is_empty())
            || (!self.is_ready && self.intake.is_paused());
        assert!(until.is_some() || awaits_an_event, "it is stuck: {:?}", self.intake);
    }
}

fn happening() -> impl Strategy<Value = Happening> {
    prop_oneof![
        4 => Just(Happening::Answer),
        4 => Just(Happening::Deliver(Suspicion::None)),
        1 => Just(Happening::Deliver(Suspicion::Suspect)),
        1 => Just(Happening::Deliver(Suspicion::PrimeSuspect)),
        5 => any::<bool>().prop_map(|succeeded| Happening::Finish { succeeded }),
        2 => any::<bool>().prop_map(Happening::SetReady),
        2 => (0..20_u64).prop_map(Happening::Pass),
        1 => Just(Happening::LoseChannel),
    ]
}

proptest! {
    #[test]
    fn it_keeps_its_invariants_and_comes_back_to_its_full_prefetch(
        happenings in prop::collection::vec(happening(), 0..200),
    ) {
        let mut model = Model::new();
        happenings.into_iter().for_each(|happening| model.undergo(happening));

        model.undergo(Happening::SetReady(true));
        let succeed = Happening::Finish { succeeded: true };
        for _ in 0..200 {
            [Happening::Answer, succeed].into_iter().for_each(|happening| model.undergo(happening));
        }
        for happening in [Happening::Deliver(Suspicion::None), succeed, Happening::Answer, Happening::Answer] {
            model.undergo(happening);
        }
        prop_assert_eq!(model.subscription, Subscription::Open(PREFETCH));
        prop_assert!(model.waiting.is_empty() && model.running.is_empty());
    }
}
