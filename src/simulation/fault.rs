//! The faults that a user can choose, and what each does.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use tokio::time::sleep;

use super::{event::Event, process::Life, text::time, world::World};
use crate::transport::memory::PublishFault;

/// How long a refusal or an outage lasts, in milliseconds. The longest outlasts the confirm timeout.
const SPANS: [u64; 5] = [20, 20, 1000, 5000, LONGEST_SPAN];
pub(super) const LONGEST_SPAN: u64 = 40_000;

/// Something that goes wrong, at an await that the seed picks.
///
/// They are in order from the mildest. Shrinking tries a milder one in the place of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Fault {
    /// The next ack never arrives, because its process's connections are cut. The message runs again.
    LostAck,
    /// The next publish is stored, and its process's connections are cut before the confirm.
    LostConfirm,
    /// From the next publish on, all queues or one of them refuse publishes, for up to 40 s.
    RefusedPublish,
    /// A process's connections are cut. Its handlers run on while their messages are delivered again.
    LostConnection,
    /// A process is shut down, and another takes its place.
    Deploy,
    /// A process is killed, and another takes its place.
    Crash,
    /// All connections are cut, and the broker is away for up to 40 s.
    Outage,
}

impl Fault {
    pub(super) const DEFAULT_WEIGHTS: [(Self, u32); 7] = [
        (Self::LostAck, 2),
        (Self::LostConfirm, 1),
        (Self::RefusedPublish, 2),
        (Self::LostConnection, 2),
        (Self::Deploy, 2),
        (Self::Crash, 4),
        (Self::Outage, 1),
    ];

    pub(super) fn ends_a_process(self) -> bool {
        matches!(self, Self::Deploy | Self::Crash)
    }

    /// Does at once what can be done at once, so that the process gets no further than its await.
    /// The future does the rest.
    pub(super) fn strike(self, life: &Arc<Life>, mut rng: Rng) -> impl Future<Output = ()> + use<> {
        let world = life.world.clone();
        let span = Duration::from_millis(rng.choice(SPANS).unwrap_or_default());
        match self {
            Self::LostAck | Self::LostConfirm | Self::RefusedPublish => {}
            Self::LostConnection => cut(&world, &life.name),
            Self::Deploy => life.tell_to_stop(),
            Self::Crash if rng.bool() => life.crash_after_its_publishes(),
            Self::Crash => life.crash(),
            Self::Outage => {
                world.add(Event::Fault(format!("the broker goes away for {}", time(span))));
                world.memory().set_reachable(false);
                world.memory().cut_connections();
            }
        }
        async move {
            let memory = world.memory();
            match self {
                Self::LostAck => cut(&world, &memory.ack_on_its_way().await),
                Self::LostConfirm => {
                    let process = memory.publish_on_its_way().await;
                    let words =
                        format!("{process} loses its connection, after its publish arrived");
                    world.add(Event::Fault(words));
                    memory.store_unanswered(&process);
                    memory.cut_connections_of(&process);
                }
                Self::RefusedPublish => refuse(&world, span, rng).await,
                Self::Outage => {
                    sleep(span).await;
                    memory.set_reachable(true);
                }
                Self::LostConnection | Self::Deploy | Self::Crash => {}
            }
        }
    }
}

fn cut(world: &World, process: &str) {
    world.add(Event::Fault(format!("{process} loses its connection")));
    world.memory().cut_connections_of(process);
}

async fn refuse(world: &World, span: Duration, mut rng: Rng) {
    let memory = world.memory();
    memory.publish_on_its_way().await;
    let mut queues = memory.queues();
    let mut who = "the broker".to_owned();
    // An exchange may lead to several queues, and then the others get the message again and again.
    if rng.u8(0..4) == 0
        && let Some(queue) = rng.choice(queues.clone())
    {
        who = format!("{queue:?}");
        queues = vec![queue];
    }
    world.add(Event::Fault(format!("{who} refuses publishes for {}", time(span))));
    queues.iter().for_each(|queue| memory.refuse_publishes(queue, Some(PublishFault::Nack)));
    sleep(span).await;
    queues.iter().for_each(|queue| memory.refuse_publishes(queue, None));
}
