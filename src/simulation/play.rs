//! One run of a user's simulation, from its first message to its check.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tower_rabbitmq_layers::{BoxError, Message, Outgoing, Shutdown, format::describe};

use super::{
    case::{Case, Extent},
    cluster::Cluster,
    event::Event,
    fault::LONGEST_SPAN,
    pace::Pace,
    panics,
    queues::Queues,
    remote::Outside,
    run::Run,
    setup::RealIo,
    story::SENDER,
    world::World,
};
use crate::{broker::Broker, transport::memory::record::BrokerEvent};

/// Longer than any wait that a policy or a delay can ask for. Idle time costs nothing.
const PATIENCE: Duration = Duration::from_secs(400 * 24 * 3600);
/// Time for a fault to end, and then for a reconnect or a drain.
const RECOVERY: Duration = Duration::from_millis(LONGEST_SPAN + 35_000);
/// A task that publishes for ever would otherwise keep the run going.
const MOST_LINGERINGS: usize = 10;
const STEPS_OF_A_RUN: usize = 100_000;
const STEPS_OF_A_MESSAGE: usize = 1000;

pub(super) fn play<T: Send + 'static>(case: &Case<T>) -> (Run, Extent) {
    let mut extent = Extent::default();
    let pace = Arc::new(Pace::default());
    let mut run =
        Run::at_pace(case.seed, case.setup.real_io.as_ref().map(|_| pace.clone()), async |world| {
            script(case, &world, &pace, &mut extent).await;
        });
    run.allowed.clone_from(&case.setup.allowed);
    (run, extent)
}

async fn script<T: Send + 'static>(
    case: &Case<T>,
    world: &World,
    pace: &Pace,
    extent: &mut Extent,
) {
    let setup = &case.setup;
    let messages = (setup.messages)();
    extent.messages = messages.len();
    let default_steps = STEPS_OF_A_RUN + STEPS_OF_A_MESSAGE * messages.len();
    world.limit_steps(setup.most_steps.unwrap_or(default_steps));
    let sent = match send(case, world, messages).await {
        Ok(sent) => sent,
        Err(why) => return world.give_up(why),
    };

    let outside = Arc::new(Outside {
        state: Mutex::new((setup.state)()),
        latencies: case.timing.map(|timing| Mutex::new(Rng::with_seed(timing))),
    });
    if let Some(real_io) = &setup.real_io
        && let Err(error) = prepare(real_io, &outside, pace).await
    {
        return world.give_up(format_args!("the run cannot be prepared: {}", describe(&*error)));
    }
    world.memory().delay_confirms(outside.latency());
    world.memory().delay_acks(outside.latency());
    let mut cluster = Cluster::start(case, world, &outside);
    let is_finished = tokio::select! {
        biased;
        () = cluster.broken() => false,
        is_finished = finish_the_work(&cluster, world, setup.linger) => is_finished,
    };
    extent.awaits = world.awaits_with_traffic();
    if !is_finished {
        return;
    }
    extent.is_silent = !has_any_been_sent(world);
    if case.is_silent && extent.is_silent {
        return world.give_up("no message was sent, so nothing was tested");
    }
    if !sent.is_empty() && setup.clients.is_empty() && !has_any_moved(world) {
        return world.give_up("no message reached a consumer, so nothing was tested");
    }

    world.add(Event::Settled);
    cluster.shut_down().await;
    world.catch_up();
    let queues = Queues { memory: world.memory().clone(), sent };
    let checking = async {
        for check in &setup.checks {
            let rest = check(&outside.state.lock(), queues.clone());
            rest.await;
        }
    };
    if let Err(panic) = panics::catch_while_polled(checking).await {
        world.add(Event::CheckFailed(panic));
    }
}

async fn prepare<T: Send + 'static>(
    real_io: &RealIo<T>,
    outside: &Arc<Outside<T>>,
    pace: &Pace,
) -> Result<(), BoxError> {
    // The runtime keeps the pace, and a socket in the state keeps the runtime.
    let (watched, is_busy) = (Arc::downgrade(outside), real_io.is_busy);
    pace.follow(move || watched.upgrade().is_some_and(|it| is_busy(&it.state.lock())));
    let preparing = (real_io.prepare)(&outside.state.lock());
    preparing.await
}

/// Declares the topology and sends the case's messages, which it returns as the broker got them.
async fn send<T>(
    case: &Case<T>,
    world: &World,
    messages: Vec<Outgoing>,
) -> Result<Vec<Message>, String> {
    let sender = Broker::builder(world.memory().url()).name(SENDER).connect(&Shutdown::new()).await;
    let sender = sender.map_err(|error| error.to_string())?;
    let declared = sender.declare(case.setup.topology.clone()).await;
    declared.map_err(|error| format!("the topology cannot be declared: {error}"))?;
    let numbered = messages.into_iter().enumerate();
    for (_, message) in numbered.filter(|(place, _)| !case.left_out.contains(place)) {
        let confirmed = sender.publisher().send(message).await;
        confirmed.map_err(|error| format!("a message cannot be sent: {error}"))?;
    }
    // Not by `close`, which would delete the temporary queues that it has declared.
    world.memory().kill(SENDER);

    let published = |(_, event): &(Duration, Event)| match event {
        Event::Broker(BrokerEvent::Published { message, .. }) => Some(message.clone()),
        _ => None,
    };
    Ok(world.read(|events| events.iter().filter_map(published).collect()))
}

/// Whether the work got done. The queues must be empty after a lingering in which no fault struck.
async fn finish_the_work<T: Send + 'static>(
    cluster: &Cluster<T>,
    world: &World,
    linger: Duration,
) -> bool {
    // The processes make their consumers meanwhile.
    sleep(Duration::from_millis(1)).await;
    if !world
        .wait_while_work_goes_on(PATIENCE, "a client still waits", cluster.clients_returned())
        .await
        || !world.settle(PATIENCE).await
    {
        return false;
    }
    let mut faults = 0;
    let mut lingerings = 0;
    loop {
        let faults_before = std::mem::replace(&mut faults, cluster.faults_struck());
        sleep(if faults > faults_before { RECOVERY + linger } else { linger }).await;
        let lingered = Instant::now();
        if !world.settle(PATIENCE).await {
            return false;
        }
        lingerings += 1;
        // A timer takes a millisecond at least. Less than that passes while a real server is busy.
        let was_idle =
            lingered.elapsed() < Duration::from_millis(1) || lingerings >= MOST_LINGERINGS;
        if was_idle && cluster.faults_struck() == faults {
            return true;
        }
    }
}

fn has_any_been_sent(world: &World) -> bool {
    let is_a_publish = |(_, event): &(Duration, Event)| {
        matches!(event, Event::Broker(BrokerEvent::Published { .. }))
    };
    world.read(|events| events.iter().any(is_a_publish))
}

fn has_any_moved(world: &World) -> bool {
    let is_a_move = |(_, event): &(Duration, Event)| {
        matches!(event, Event::Broker(BrokerEvent::Delivered { .. } | BrokerEvent::GivenUp { .. }))
    };
    world.read(|events| events.iter().any(is_a_move))
}
