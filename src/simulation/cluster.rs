//! Keeps a simulation's replicas running, as an orchestrator would, and aims the faults at them.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::{task::JoinSet, time::sleep};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    audit::Breach,
    case::Case,
    fault::Fault,
    process::{Exit, Life, Process},
    remote::{Outside, Remote},
    setup::{Main, Setup},
    world::World,
};

/// The default of a `Shutdown`.
const BOUND: Duration = Duration::from_secs(20);
/// How long a replica is missing after a deploy or a crash, in milliseconds.
const DOWNTIMES: [u64; 3] = [1, 50, 2000];
/// For a process that ends by itself. The pause doubles each time.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub(super) struct Cluster<T> {
    shared: Arc<ClusterInner<T>>,
    replicas: JoinSet<()>,
    clients: TaskTracker,
}

struct ClusterInner<T> {
    setup: Arc<Setup<T>>,
    world: World,
    outside: Arc<Outside<T>>,
    shutting_down: CancellationToken,
    /// A process has failed with no fault to explain it, and so would fail again and again.
    broken: CancellationToken,
    state: Mutex<Lives>,
}

struct Lives {
    rng: Rng,
    lives_begun: usize,
    running: Vec<Arc<Life>>,
    /// The last is the next to strike.
    faults_to_come: Vec<(usize, Fault)>,
    /// What is left of the faults that have struck.
    faults: JoinSet<()>,
}

impl<T: Send + 'static> Cluster<T> {
    pub(super) fn start(case: &Case<T>, world: &World, outside: &Arc<Outside<T>>) -> Self {
        let mut faults_to_come = case.faults.clone();
        faults_to_come.sort_by(|one, other| other.cmp(one));
        let shared = Arc::new(ClusterInner {
            setup: case.setup.clone(),
            world: world.clone(),
            outside: outside.clone(),
            shutting_down: CancellationToken::new(),
            broken: CancellationToken::new(),
            state: Mutex::new(Lives {
                rng: Rng::with_seed(case.timing.unwrap_or_default()).fork(),
                lives_begun: 0,
                running: Vec::new(),
                faults_to_come,
                faults: JoinSet::new(),
            }),
        });

        let mut replicas = JoinSet::new();
        for service in 0..case.setup.processes.len() {
            for _ in 0..case.replicas {
                replicas.spawn(shared.clone().keep_running(service));
            }
        }
        let clients = TaskTracker::new();
        for client in 0..case.setup.clients.len() {
            clients.spawn(shared.clone().run_client(client));
        }
        clients.close();
        Self { shared, replicas, clients }
    }
}

impl<T: Send + 'static> Cluster<T> {
    pub(super) async fn broken(&self) {
        self.shared.broken.cancelled().await;
    }

    pub(super) async fn clients_returned(&self) {
        self.clients.wait().await;
    }

    pub(super) fn faults_struck(&self) -> usize {
        self.shared.faults_struck()
    }

    pub(super) async fn shut_down(&mut self) {
        self.shared.shutting_down.cancel();
        let running = {
            let mut state = self.shared.state.lock();
            // Only those that still wait for an ack or a publish are left.
            state.faults.abort_all();
            state.running.clone()
        };
        running.iter().for_each(|life| life.tell_to_stop());
        while self.replicas.join_next().await.is_some() {}
    }
}

impl<T: Send + 'static> ClusterInner<T> {
    fn faults_struck(&self) -> usize {
        self.world.read(|events| events.iter().filter(|(_, event)| event.is_a_fault()).count())
    }

    /// Strikes with the next fault, if its await has come.
    fn strike(&self, number: usize, life: &Arc<Life>) {
        let mut state = self.state.lock();
        let Some(&(_, fault)) = state.faults_to_come.last().filter(|&&(at, _)| at <= number) else {
            return;
        };
        // A client is spared, so the fault waits for a replica's await.
        if fault.ends_a_process() && !state.running.iter().any(|it| Arc::ptr_eq(it, life)) {
            return;
        }
        state.faults_to_come.pop();
        let rest = fault.strike(life, state.rng.fork());
        state.faults.spawn(rest);
    }

    /// A `main` that panics before it has given its future has failed like any other.
    fn start(self: &Arc<Self>, process: &mut Process, main: &Main<T>) {
        let cluster = Arc::downgrade(self);
        process.life.listen_to_awaits(Box::new(move |number, life| {
            if let Some(cluster) = cluster.upgrade().filter(|it| !it.shutting_down.is_cancelled()) {
                cluster.strike(number, life);
            }
        }));
        let remote = Remote { outside: self.outside.clone(), life: process.life.clone() };
        let broker = process.broker().clone();
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| main(broker, remote))) {
            Ok(main) => process.start(main),
            Err(_) => process.start(async { Err::<(), _>("it panicked") }),
        }
    }

    async fn keep_running(self: Arc<Self>, service: usize) {
        let mut pause = FIRST_PAUSE;
        loop {
            let number = {
                let mut state = self.state.lock();
                state.lives_begun += 1;
                state.lives_begun
            };
            let connecting = self.world.connect(format!("worker {number}"), BOUND);
            let Some(mut process) = self.shutting_down.run_until_cancelled(connecting).await else {
                return;
            };
            self.state.lock().running.push(process.life.clone());
            self.start(&mut process, &self.setup.processes[service]);
            let exit = process.ended().await;
            self.state.lock().running.retain(|other| !Arc::ptr_eq(other, &process.life));
            process.release().await;

            let may_fail = self.setup.allowed.contains(&Breach::ProcessFailed);
            if exit == Exit::Failed && !may_fail && self.faults_struck() == 0 {
                return self.broken.cancel();
            }
            let downtime = if exit != Exit::Replaced {
                let next = LONGEST_PAUSE.min(pause * 2);
                std::mem::replace(&mut pause, next)
            } else {
                Duration::from_millis(self.state.lock().rng.choice(DOWNTIMES).unwrap_or_default())
            };
            if self.shutting_down.run_until_cancelled(sleep(downtime)).await.is_none() {
                return;
            }
        }
    }

    async fn run_client(self: Arc<Self>, index: usize) {
        let mut process = self.world.connect(format!("client {}", index + 1), BOUND).await;
        self.start(&mut process, &self.setup.clients[index]);
        process.ended().await;
        process.release().await;
    }
}
