//! A broker to one test: a memory broker, or a virtual host and login of its own on RabbitMQ.

use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tower::ServiceBuilder;
use tower_rabbitmq::*;

use super::{eventually, prometheus, secs, server, within};

pub const PASSWORD: &str = "s3cr3t-pw";

pub struct World {
    pub url: String,
    /// The virtual host, and the login.
    pub name: String,
    pub memory: Option<MemoryBroker>,
    pub management: String,
    observer: OnceCell<Broker>,
}

impl World {
    fn new(
        url: impl FnOnce(&str) -> String,
        memory: Option<MemoryBroker>,
        management: &str,
    ) -> Self {
        prometheus();
        let name = uuid::Uuid::new_v4().simple().to_string();
        Self {
            url: url(&name),
            name,
            memory,
            management: management.to_owned(),
            observer: OnceCell::new(),
        }
    }

    pub fn memory() -> Self {
        let memory = MemoryBroker::new();
        Self::new(|_| memory.url().to_owned(), Some(memory.clone()), "")
    }

    pub async fn rabbitmq() -> Self {
        let url = server("TEST_AMQP_URL");
        Self::on_node(url.rsplit('@').next().unwrap(), &server("TEST_MANAGEMENT_URL")).await
    }

    pub async fn on_node(address: &str, management: &str) -> Self {
        let world = Self::new(
            |name| format!("amqp://{name}:{PASSWORD}@{address}/{name}"),
            None,
            management,
        );
        world.manage(Method::PUT, "vhosts/$", json!({})).await;
        world.manage(Method::PUT, "users/$", json!({"password": PASSWORD, "tags": ""})).await;
        world.permit_configuring(".*").await;
        world
    }

    pub async fn run(self, test: impl AsyncFnOnce(&World)) {
        // Under paused time a deadlock gets here at once.
        let limit = if self.memory.is_some() {
            secs(7 * 24 * 3600)
        } else {
            secs(super::size(300, 1800) as u64)
        };
        tokio::time::timeout(limit, test(&self)).await.expect("the test hangs");
        match &self.memory {
            Some(memory) => assert_eq!(memory.protocol_errors(), 0),
            None => drop(self.manage(Method::DELETE, "vhosts/$", json!({})).await),
        }
    }

    /// Calls the management API; `$` in the path is this world's name.
    pub async fn manage(&self, method: Method, path: &str, body: Value) -> Value {
        let url = format!("{}/api/{}", self.management, path.replace('$', &self.name));
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let response = client
            .request(method, url)
            .basic_auth("guest", Some("guest"))
            .json(&body)
            .send()
            .await
            .unwrap();
        response.error_for_status().unwrap().json().await.unwrap_or_default()
    }

    pub async fn permit_configuring(&self, pattern: &str) {
        self.manage(
            Method::PUT,
            "permissions/$/$",
            json!({"configure": pattern, "write": ".*", "read": ".*"}),
        )
        .await;
    }

    pub fn unique(&self, stem: &str) -> String {
        format!("{stem}-{}", self.name)
    }

    pub fn address(&self) -> &str {
        self.url.split(['@', '/']).nth(3).unwrap()
    }

    pub fn url_at(&self, address: &str) -> String {
        self.url.replace(self.address(), address)
    }

    /// Whether durations can be asserted, which they can only on a paused clock.
    pub fn is_paused(&self) -> bool {
        self.memory.is_some()
    }

    /// A connection that outlives the test's own.
    pub async fn observer(&self) -> &Broker {
        self.observer.get_or_init(|| self.connect(Shutdown::new())).await
    }

    pub async fn connect(&self, shutdown: Shutdown) -> Broker {
        Broker::connect(&self.url, &shutdown).await.unwrap()
    }

    /// A connection that has declared the work queue `q`.
    pub async fn with_queue(&self, policy: &RetryPolicy) -> Broker {
        self.with(Topology::new().work_queue("q", policy)).await
    }

    pub async fn with(&self, topology: Topology) -> Broker {
        let broker = self.connect(Shutdown::new()).await;
        broker.declare(topology).await.unwrap();
        broker
    }

    /// Has another program declare `queue`, and gives a connection that knows nothing of it.
    pub async fn with_foreign(&self, queue: Queue) -> Broker {
        self.with(Topology::new().queue(queue.as_written())).await.close().await.unwrap();
        self.connect(Shutdown::new()).await
    }

    pub async fn send(&self, messages: impl IntoIterator<Item = Outgoing>) {
        self.observer()
            .await
            .publisher()
            .send_all(messages)
            .await
            .into_iter()
            .for_each(Result::unwrap);
    }

    /// Sends the bodies `0`, `1` and so on.
    pub async fn send_numbers(&self, queue: &str, count: usize) {
        self.send((0..count).map(|number| Outgoing::to_queue(queue, Json(number)))).await;
    }

    pub async fn status(&self, queue: &str) -> Option<QueueStatus> {
        self.observer().await.queue_status(queue).await.unwrap()
    }

    pub async fn depth(&self, queue: &str) -> usize {
        self.status(queue).await.unwrap_or_else(|| panic!("no queue {queue}")).messages as usize
    }

    /// The depth once the queue has let go of its last consumer, and so has back what that held.
    pub async fn resting_depth(&self, queue: &str) -> usize {
        eventually("the consumers leave", async || {
            self.status(queue).await.unwrap().consumers == 0
        })
        .await;
        self.depth(queue).await
    }

    pub async fn wait_for_depth(&self, queue: &str, depth: usize) {
        eventually(&format!("{queue} holds {depth}"), async || self.holds(queue, depth).await)
            .await;
    }

    pub async fn wait_for_depth_within(&self, limit: Duration, queue: &str, depth: usize) {
        within(limit, &format!("{queue} holds {depth}"), async || self.holds(queue, depth).await)
            .await;
    }

    async fn holds(&self, queue: &str, depth: usize) -> bool {
        self.status(queue).await.is_some_and(|status| status.messages as usize == depth)
    }

    /// Waits until the queue holds exactly `count` messages, and takes them.
    pub async fn take(&self, queue: &str, count: usize) -> Vec<Message> {
        self.wait_for_depth(queue, count).await;
        let (sender, mut received) = tokio::sync::mpsc::unbounded_channel();
        let keep =
            handler(
                move |message: Message| async move { sender.send(message).map_err(|_| "too many") },
            );
        let broker = self.connect(Shutdown::new()).await;
        let consumer =
            Consumer::new(&broker, queue).declare(false).check_at_start(false).accept_replies(true);
        // What was looked at in a classic queue is copied before it runs, a prefetch for each sync of the disk.
        let consumer = if count > 1000 { consumer.prefetch(1000) } else { consumer };
        let consumer =
            tokio::spawn(consumer.run(ServiceBuilder::new().concurrency_limit(1).service(keep)));
        let mut messages = Vec::new();
        while messages.len() < count {
            messages.push(received.recv().await.unwrap());
        }
        broker.close().await.unwrap();
        consumer.await.unwrap().unwrap();
        messages
    }

    pub async fn take_one(&self, queue: &str) -> Message {
        self.take(queue, 1).await.remove(0)
    }

    /// Acks the first message of the queue, and none that arrives meanwhile.
    pub async fn take_only_the_first(&self, queue: &str) {
        let stop = handler(|shutdown: Shutdown| async move { shutdown.trigger() });
        let consumer = Consumer::new(self.observer().await, queue)
            .declare(false)
            .check_at_start(false)
            .prefetch(1);
        consumer.run(stop).await.unwrap();
    }

    pub async fn delete_queue(&self, queue: &str) {
        match &self.memory {
            Some(memory) => memory.delete_queue(queue),
            None => {
                drop(self.manage(Method::DELETE, &format!("queues/$/{queue}"), json!({})).await)
            }
        }
    }

    pub async fn delete_exchange(&self, exchange: &str) {
        match &self.memory {
            Some(memory) => memory.delete_exchange(exchange),
            None => drop(
                self.manage(Method::DELETE, &format!("exchanges/$/{exchange}"), json!({})).await,
            ),
        }
    }

    /// Grants everything but this. On RabbitMQ it holds for channels that are opened from now on.
    pub async fn refuse_access(&self, access: memory::Access, name: &str) {
        if let Some(memory) = &self.memory {
            return memory.refuse_access(access, name, true);
        }
        let mut permissions = json!({"configure": ".*", "write": ".*", "read": ".*"});
        permissions[format!("{access:?}").to_lowercase()] = json!(format!(r"^(?!\Q{name}\E$)"));
        self.manage(Method::PUT, "permissions/$/$", permissions).await;
    }

    /// Has a process take all `count` messages of the queue and die with them, so many times. It only
    /// looks at them, since a consumer would keep the broker's count from rising.
    pub async fn crash_with(&self, queue: &str, count: usize, times: usize) {
        for _ in 0..times {
            self.wait_for_depth(queue, count).await;
            assert_eq!(self.look_at(queue).await, count);
            self.wait_for_depth(queue, count).await;
        }
    }

    /// Takes every message of the queue and gives it back, and returns how many there were.
    pub async fn look_at(&self, queue: &str) -> usize {
        let names = topology::SideNames::new().dead_letter_queue(queue);
        let all = replay::Failures::of_any_queue(self.observer().await, names);
        all.risk_delivery_limit(true).for_each(|_| Ok(())).await.unwrap().matched as usize
    }

    /// Publishes until the queue refuses, and returns how many it took.
    pub async fn fill(&self, queue: &str) -> usize {
        let publisher = self.observer().await.publisher();
        let mut taken = 0;
        while publisher.send(Outgoing::to_queue(queue, "filler")).await.is_ok() {
            taken += 1;
        }
        taken
    }

    pub async fn cut_connections(&self) {
        match &self.memory {
            Some(memory) => memory.cut_connections(),
            None => drop(self.manage(Method::DELETE, "connections/username/$", json!({})).await),
        }
    }
}

/// A classic queue that nacks what would take it past `length`.
pub fn capped(name: &str, length: i32) -> Queue {
    Queue::classic(name).argument("x-max-length", length).argument("x-overflow", "reject-publish")
}

pub async fn down_with(health: &Health, words: &str) {
    eventually(&format!("health names {words:?}"), async || {
        let report = health.report().await;
        report.status() == HealthStatus::Down && report.detail().contains(words)
    })
    .await;
}

/// Waits until health is degraded with all these words, and returns its detail. A message counts as
/// stuck once a try fails 5 s after its first, and the tries are up to 10 s apart.
pub async fn degraded_with(health: &Health, words: &[&str]) -> String {
    let mut detail = String::new();
    within(secs(20), &format!("health names {words:?}"), async || {
        let report = health.report().await;
        detail = report.detail().to_owned();
        report.status() == HealthStatus::Degraded && words.iter().all(|word| detail.contains(word))
    })
    .await;
    detail
}
