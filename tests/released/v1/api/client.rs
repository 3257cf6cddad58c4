//! The signatures, fields, variants and trait implementations of `tower-rabbitmq`.

use super::*;

mod blocked_api {
    use super::*;
    fn variants(it: Blocked) -> Blocked {
        match it {
            Blocked::Yes(field0) => Blocked::Yes(identity::<String>(field0)),
            Blocked::No => Blocked::No,
            Blocked::Unknown => Blocked::Unknown,
            other => other,
        }
    }
    implements!(Blocked: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq + Eq]);
}

mod broker_api {
    use super::*;
    fn connect(url: &str, shutdown: &Shutdown) -> impl Send + Future<Output = Result<Broker, Error>> { Broker::connect(url, shutdown) }
    fn builder(url: &str) -> BrokerBuilder { Broker::builder(url) }
    fn declare(it: &Broker, topology: impl Borrow<Topology>) -> impl Future<Output = Result<(), Error>> { Broker::declare(it, topology) }
    fn declare_is_send(it: &Broker, topology: impl Send + Borrow<Topology>) -> impl Send + Future<Output = Result<(), Error>> { Broker::declare(it, topology) }
    fn verify(it: &Broker, topology: impl Borrow<Topology>) -> impl Future<Output = Result<(), Error>> { Broker::verify(it, topology) }
    fn verify_is_send(it: &Broker, topology: impl Send + Borrow<Topology>) -> impl Send + Future<Output = Result<(), Error>> { Broker::verify(it, topology) }
    fn queue_status(it: &Broker, queue: &str) -> impl Send + Future<Output = Result<Option<QueueStatus>, Error>> { Broker::queue_status(it, queue) }
    fn publisher(it: &Broker) -> Publisher { Broker::publisher(it) }
    fn subscribed(it: &Broker) -> impl Send + Future<Output = Result<(), Error>> { Broker::subscribed(it) }
    fn events(it: &Broker) -> Events { Broker::events(it) }
    fn blocked(it: &Broker) -> Blocked { Broker::blocked(it) }
    fn shutdown(it: &Broker) -> &Shutdown { Broker::shutdown(it) }
    fn memory(it: &Broker) -> Option<&MemoryBroker> { Broker::memory(it) }
    fn close(it: &Broker) -> impl Send + Future<Output = Result<(), Error>> { Broker::close(it) }
    implements!(Broker: [Send + Sync + Unpin + Clone + Debug]);
}

mod broker_builder_api {
    use super::*;
    fn name(it: BrokerBuilder, name: impl Into<String>) -> BrokerBuilder { BrokerBuilder::name(it, name) }
    fn username(it: BrokerBuilder, username: impl Into<String>) -> BrokerBuilder { BrokerBuilder::username(it, username) }
    fn password(it: BrokerBuilder, password: impl Into<String>) -> BrokerBuilder { BrokerBuilder::password(it, password) }
    fn virtual_host(it: BrokerBuilder, virtual_host: impl Into<String>) -> BrokerBuilder { BrokerBuilder::virtual_host(it, virtual_host) }
    fn connect_timeout(it: BrokerBuilder, timeout: Duration) -> BrokerBuilder { BrokerBuilder::connect_timeout(it, timeout) }
    fn startup_wait(it: BrokerBuilder, wait: Duration) -> BrokerBuilder { BrokerBuilder::startup_wait(it, wait) }
    fn confirm_timeout(it: BrokerBuilder, timeout: Duration) -> BrokerBuilder { BrokerBuilder::confirm_timeout(it, timeout) }
    fn max_outstanding_publishes(it: BrokerBuilder, most: usize) -> BrokerBuilder { BrokerBuilder::max_outstanding_publishes(it, most) }
    fn max_message_size(it: BrokerBuilder, bytes: usize) -> BrokerBuilder { BrokerBuilder::max_message_size(it, bytes) }
    fn tls(it: BrokerBuilder, tls: Tls) -> BrokerBuilder { BrokerBuilder::tls(it, tls) }
    fn connect(it: BrokerBuilder, shutdown: &Shutdown) -> impl Send + Future<Output = Result<Broker, Error>> { BrokerBuilder::connect(it, shutdown) }
    implements!(BrokerBuilder: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug]);
}

mod connection_role_api {
    use super::*;
    fn variants(it: ConnectionRole) -> ConnectionRole {
        match it {
            ConnectionRole::Consuming => ConnectionRole::Consuming,
            ConnectionRole::Publishing => ConnectionRole::Publishing,
            other => other,
        }
    }
    implements!(ConnectionRole: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Display]);
}

mod consumer_api {
    use super::*;
    fn new(broker: &Broker, queue: impl Into<String>) -> Consumer { Consumer::new(broker, queue) }
    fn prefetch(it: Consumer, prefetch: u16) -> Consumer { Consumer::prefetch(it, prefetch) }
    fn declare(it: Consumer, declare: bool) -> Consumer { Consumer::declare(it, declare) }
    fn rungs(it: Consumer, policy: &RetryPolicy) -> Consumer { Consumer::rungs(it, policy) }
    fn drain_bound(it: Consumer, bound: Duration) -> Consumer { Consumer::drain_bound(it, bound) }
    fn wait_out_backoff(it: Consumer, wait: bool) -> Consumer { Consumer::wait_out_backoff(it, wait) }
    fn pause_after(it: Consumer, duration: Duration) -> Consumer { Consumer::pause_after(it, duration) }
    fn shutdown_on_failure(it: Consumer, trigger: bool) -> Consumer { Consumer::shutdown_on_failure(it, trigger) }
    fn run(it: Consumer, stack: impl Stack) -> impl Send + Future<Output = Result<Report, Error>> { Consumer::run(it, stack) }
    fn run_group(it: Consumer, subscriptions: usize, stack: impl Stack + Clone) -> impl Send + Future<Output = Result<Report, Error>> { Consumer::run_group(it, subscriptions, stack) }
    implements!(Consumer: [Send + Sync + Unpin + Debug]);
}

mod error_api {
    use super::*;
    fn kind(it: &Error) -> ErrorKind { Error::kind(it) }
    fn report(it: &Error) -> Option<&Report> { Error::report(it) }
    implements!(Error: [Send + Sync + Unpin + Clone + Display + Debug + std::error::Error]);
}

mod error_kind_api {
    use super::*;
    fn variants(it: ErrorKind) -> ErrorKind {
        match it {
            ErrorKind::InvalidInput => ErrorKind::InvalidInput,
            ErrorKind::Connection => ErrorKind::Connection,
            ErrorKind::Tls => ErrorKind::Tls,
            ErrorKind::AccessRefused => ErrorKind::AccessRefused,
            ErrorKind::NotFound => ErrorKind::NotFound,
            ErrorKind::Conflict => ErrorKind::Conflict,
            ErrorKind::Shutdown => ErrorKind::Shutdown,
            ErrorKind::Service => ErrorKind::Service,
            ErrorKind::DrainCutShort => ErrorKind::DrainCutShort,
            ErrorKind::DeliveryLimit => ErrorKind::DeliveryLimit,
            ErrorKind::Transfer => ErrorKind::Transfer,
            other => other,
        }
    }
    implements!(ErrorKind: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash]);
}

mod event_api {
    use super::*;
    fn variants(it: Event) -> Event {
        match it {
            Event::Disconnected { role, cause, .. } => { identity::<ConnectionRole>(role); identity::<Error>(cause); unimplemented!() },
            Event::Reconnected { role, .. } => { identity::<ConnectionRole>(role); unimplemented!() },
            Event::Refused { role, cause, .. } => { identity::<ConnectionRole>(role); identity::<Error>(cause); unimplemented!() },
            Event::Blocked { reason, .. } => { identity::<String>(reason); unimplemented!() },
            Event::Unblocked => Event::Unblocked,
            Event::SubscriptionLost { queue, cause, .. } => { identity::<String>(queue); identity::<Error>(cause); unimplemented!() },
            Event::Resubscribed { queue, .. } => { identity::<String>(queue); unimplemented!() },
            other => other,
        }
    }
    implements!(Event: [Send + Sync + Unpin + Clone + Debug]);
}

mod events_api {
    use super::*;
    fn recv(it: &mut Events) -> impl Send + Future<Output = Option<Event>> { Events::recv(it) }
    implements!(Events: [Send + Unpin + Debug]);
    implements!(Events: [Stream<Item = Event>]);
}

mod exchange_api {
    use super::*;
    fn new(name: impl Into<String>, kind: impl Into<String>) -> Exchange { Exchange::new(name, kind) }
    fn topic(name: impl Into<String>) -> Exchange { Exchange::topic(name) }
    fn direct(name: impl Into<String>) -> Exchange { Exchange::direct(name) }
    fn fanout(name: impl Into<String>) -> Exchange { Exchange::fanout(name) }
    fn argument(it: Exchange, name: impl AsRef<str>, value: impl Into<HeaderValue>) -> Exchange { Exchange::argument(it, name, value) }
    implements!(Exchange: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq]);
}

mod health_api {
    use super::*;
    fn metrics(it: Health, render: impl Fn() -> String + Send + Sync + 'static) -> Health { Health::metrics(it, render) }
    fn version(it: Health, version: impl Into<String>) -> Health { Health::version(it, version) }
    fn path(it: Health, path: impl Into<String>) -> Health { Health::path(it, path) }
    fn down_status(it: Health, status: StatusCode) -> Health { Health::down_status(it, status) }
    fn new(broker: &Broker) -> Health { Health::new(broker) }
    fn check<F: Future<Output: Into<HealthReport>> + Send + 'static>(it: Health, name: impl Into<String>, check: impl Fn() -> F + Send + Sync + 'static) -> Health { Health::check::<F>(it, name, check) }
    fn without(it: Health, name: &str) -> Health { Health::without(it, name) }
    fn timeout(it: Health, timeout: Duration) -> Health { Health::timeout(it, timeout) }
    fn report(it: &Health) -> impl Send + Future<Output = HealthReport> { Health::report(it) }
    fn is_ready(it: &Health) -> impl Send + Future<Output = bool> { Health::is_ready(it) }
    implements!(Health: [Send + Sync + Unpin + Clone + Debug]);
    implements!(for[B] Health: [Service<http::Request<B>, Response = http::Response<String>, Error = Infallible, Future = Boxed<http::Response<String>, Infallible>>]);
}

mod health_report_api {
    use super::*;
    fn new(status: HealthStatus, detail: impl Into<String>) -> HealthReport { HealthReport::new(status, detail) }
    fn status(it: &HealthReport) -> HealthStatus { HealthReport::status(it) }
    fn detail(it: &HealthReport) -> &str { HealthReport::detail(it) }
    fn part<'it>(it: &'it HealthReport, name: &str) -> Option<&'it HealthReport> { HealthReport::part(it, name) }
    implements!(HealthReport: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Serialize]);
    implements!(for[T, E: Into<BoxError>] HealthReport: [From<Result<T, E>>]);
}

mod health_status_api {
    use super::*;
    fn variants(it: HealthStatus) -> HealthStatus {
        match it {
            HealthStatus::Up => HealthStatus::Up,
            HealthStatus::Degraded => HealthStatus::Degraded,
            HealthStatus::Down => HealthStatus::Down,
        }
    }
    implements!(HealthStatus: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + PartialOrd + Ord + Hash + Serialize]);
}

mod memory_broker_api {
    use super::*;
    fn cut_connections(it: &MemoryBroker) { MemoryBroker::cut_connections(it) }
    fn set_reachable(it: &MemoryBroker, reachable: bool) { MemoryBroker::set_reachable(it, reachable) }
    fn refuse_publishes(it: &MemoryBroker, queue: &str, fault: Option<PublishFault>) { MemoryBroker::refuse_publishes(it, queue, fault) }
    fn delay_confirms(it: &MemoryBroker, delay: Duration) { MemoryBroker::delay_confirms(it, delay) }
    fn block(it: &MemoryBroker, reason: &str) { MemoryBroker::block(it, reason) }
    fn unblock(it: &MemoryBroker) { MemoryBroker::unblock(it) }
    fn cancel_consumers(it: &MemoryBroker, queue: &str) { MemoryBroker::cancel_consumers(it, queue) }
    fn delete_queue(it: &MemoryBroker, queue: &str) { MemoryBroker::delete_queue(it, queue) }
    fn connections(it: &MemoryBroker) -> usize { MemoryBroker::connections(it) }
    fn protocol_errors(it: &MemoryBroker) -> usize { MemoryBroker::protocol_errors(it) }
    fn new() -> MemoryBroker { MemoryBroker::new() }
    fn url(it: &MemoryBroker) -> &str { MemoryBroker::url(it) }
    fn queues(it: &MemoryBroker) -> Vec<String> { MemoryBroker::queues(it) }
    fn messages(it: &MemoryBroker, queue: &str) -> Vec<Message> { MemoryBroker::messages(it, queue) }
    fn unacked(it: &MemoryBroker, queue: &str) -> usize { MemoryBroker::unacked(it, queue) }
    fn settled(it: &MemoryBroker) -> impl Send + Future<Output = ()> { MemoryBroker::settled(it) }
    fn idle(it: &MemoryBroker) -> impl Send + Future<Output = ()> { MemoryBroker::idle(it) }
    fn expire_rungs(it: &MemoryBroker) -> usize { MemoryBroker::expire_rungs(it) }
    implements!(MemoryBroker: [Send + Sync + Unpin + Clone + Default + Debug]);
}

mod outgoing_api {
    use super::*;
    fn to_queue(queue: impl Into<String>, body: impl Encode) -> Outgoing { Outgoing::to_queue(queue, body) }
    fn to_exchange(exchange: impl Into<String>, routing_key: impl Into<String>, body: impl Encode) -> Outgoing { Outgoing::to_exchange(exchange, routing_key, body) }
    fn raw(exchange: impl Into<String>, routing_key: impl Into<String>, properties: Properties, body: impl Into<Bytes>) -> Outgoing { Outgoing::raw(exchange, routing_key, properties, body) }
    fn id(it: Outgoing, id: impl ToString) -> Outgoing { Outgoing::id(it, id) }
    fn message_type(it: Outgoing, message_type: impl Into<String>) -> Outgoing { Outgoing::message_type(it, message_type) }
    fn version(it: Outgoing, version: u16) -> Outgoing { Outgoing::version(it, version) }
    fn correlation_id(it: Outgoing, id: impl Into<String>) -> Outgoing { Outgoing::correlation_id(it, id) }
    fn caused_by(it: Outgoing, cause: &Message) -> Outgoing { Outgoing::caused_by(it, cause) }
    fn header(it: Outgoing, name: impl AsRef<str>, value: impl Into<HeaderValue>) -> Outgoing { Outgoing::header(it, name, value) }
    fn priority(it: Outgoing, priority: u8) -> Outgoing { Outgoing::priority(it, priority) }
    fn time_to_live(it: Outgoing, time_to_live: Duration) -> Outgoing { Outgoing::time_to_live(it, time_to_live) }
    fn into_parts(it: Outgoing) -> Result<(String, String, Properties, Bytes), PublishError> { Outgoing::into_parts(it) }
    implements!(Outgoing: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug]);
    implements!(Publisher: [Service<Outgoing, Response = (), Error = PublishError, Future = Boxed<(), PublishError>>]);
}

mod publish_error_api {
    use super::*;
    fn kind(it: &PublishError) -> PublishErrorKind { PublishError::kind(it) }
    implements!(PublishError: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Display + std::error::Error]);
}

mod publish_error_kind_api {
    use super::*;
    fn variants(it: PublishErrorKind) -> PublishErrorKind {
        match it {
            PublishErrorKind::Unroutable => PublishErrorKind::Unroutable,
            PublishErrorKind::Nacked => PublishErrorKind::Nacked,
            PublishErrorKind::TooLarge => PublishErrorKind::TooLarge,
            PublishErrorKind::Invalid => PublishErrorKind::Invalid,
            PublishErrorKind::NotSent => PublishErrorKind::NotSent,
            PublishErrorKind::Unknown => PublishErrorKind::Unknown,
            other => other,
        }
    }
    implements!(PublishErrorKind: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash]);
}

mod publish_fault_api {
    use super::*;
    fn variants(it: PublishFault) -> PublishFault {
        match it {
            PublishFault::Nack => PublishFault::Nack,
            PublishFault::Return => PublishFault::Return,
            other => other,
        }
    }
    implements!(PublishFault: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq]);
}

mod publisher_api {
    use super::*;
    fn send(it: &Publisher, message: Outgoing) -> impl Send + Future<Output = Result<(), PublishError>> { Publisher::send(it, message) }
    fn send_all(it: &Publisher, messages: impl IntoIterator<Item = Outgoing>) -> BoxFuture<'_, Vec<Result<(), PublishError>>> { Publisher::send_all(it, messages) }
    implements!(Publisher: [Send + Sync + Unpin + Debug + Clone]);
}

mod queue_api {
    use super::*;
    fn quorum(name: impl Into<String>) -> Queue { Queue::quorum(name) }
    fn classic(name: impl Into<String>) -> Queue { Queue::classic(name) }
    fn argument(it: Queue, name: impl AsRef<str>, value: impl Into<HeaderValue>) -> Queue { Queue::argument(it, name, value) }
    fn single_active_consumer(it: Queue) -> Queue { Queue::single_active_consumer(it) }
    fn exclusive(it: Queue) -> Queue { Queue::exclusive(it) }
    fn auto_delete(it: Queue) -> Queue { Queue::auto_delete(it) }
    implements!(Queue: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq]);
    implements!(Queue: [for<'a> From<&'a str>]);
    implements!(Queue: [for<'a> From<&'a String>]);
    implements!(Queue: [From<String>]);
}

mod queue_report_api {
    use super::*;
    fn fields(QueueReport { queue, finished, requeued, stranded, .. }: QueueReport) -> QueueReport { identity::<String>(queue); identity::<bool>(finished); identity::<usize>(requeued); identity::<usize>(stranded); unimplemented!() }
    implements!(QueueReport: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq + Eq]);
    implements!(Report: [From<QueueReport>]);
}

mod queue_status_api {
    use super::*;
    fn fields(QueueStatus { messages, consumers, .. }: QueueStatus) -> QueueStatus { identity::<u32>(messages); identity::<u32>(consumers); unimplemented!() }
    implements!(QueueStatus: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq]);
}

mod report_api {
    use super::*;
    fn queues(it: &Report) -> &[QueueReport] { Report::queues(it) }
    fn finished(it: &Report) -> bool { Report::finished(it) }
    fn requeued(it: &Report) -> usize { Report::requeued(it) }
    fn stranded(it: &Report) -> usize { Report::stranded(it) }
    implements!(Report: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default + PartialEq + Eq + Display]);
}

mod settings_api {
    use super::*;
    fn from_env() -> Result<Settings, Error> { Settings::from_env() }
    fn from_vars(vars: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> Result<Settings, Error> { Settings::from_vars(vars) }
    fn with_url(it: Settings, url: &str) -> Settings { Settings::with_url(it, url) }
    fn shutdown(it: &Settings) -> ShutdownBuilder { Settings::shutdown(it) }
    fn broker(it: &Settings) -> BrokerBuilder { Settings::broker(it) }
    fn consumer(it: &Settings, broker: &Broker, queue: impl Into<String>) -> Consumer { Settings::consumer(it, broker, queue) }
    fn retry_policy(it: &Settings) -> RetryPolicy { Settings::retry_policy(it) }
    fn concurrency(it: &Settings) -> usize { Settings::concurrency(it) }
    fn auto_start(it: &Settings) -> bool { Settings::auto_start(it) }
    fn topology(it: &Settings) -> Topology { Settings::topology(it) }
    fn health(it: &Settings, broker: &Broker) -> Health { Settings::health(it, broker) }
    implements!(Settings: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default]);
    implements!(for['de] Settings: [Deserialize<'de>]);
}

mod supervisor_api {
    use super::*;
    fn new(broker: &Broker) -> Supervisor { Supervisor::new(broker) }
    fn consumer(it: Supervisor, consumer: Consumer, stack: impl Stack) -> Supervisor { Supervisor::consumer(it, consumer, stack) }
    fn group(it: Supervisor, consumer: Consumer, subscriptions: usize, stack: impl Stack + Clone) -> Supervisor { Supervisor::group(it, consumer, subscriptions, stack) }
    fn task<T: IntoFuture<Output = Result<(), E>, IntoFuture: Send + 'static>, E: Into<BoxError>>(it: Supervisor, name: impl Into<String>, task: T) -> Supervisor { Supervisor::task::<T, E>(it, name, task) }
    fn run(it: Supervisor) -> impl Send + Future<Output = Result<Report, Error>> { Supervisor::run(it) }
    implements!(Supervisor: [Send + Unpin + Debug]);
}

mod tls_api {
    use super::*;
    fn new() -> Tls { Tls::new() }
    fn certificate_authority(it: Tls, path: impl Into<PathBuf>) -> Tls { Tls::certificate_authority(it, path) }
    fn client_certificate(it: Tls, chain: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Tls { Tls::client_certificate(it, chain, key) }
    fn client_key_password(it: Tls, password: impl Into<String>) -> Tls { Tls::client_key_password(it, password) }
    fn server_name(it: Tls, name: impl Into<String>) -> Tls { Tls::server_name(it, name) }
    fn danger_skip_verification(it: Tls) -> Tls { Tls::danger_skip_verification(it) }
    implements!(Tls: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default]);
}

mod topology_api {
    use super::*;
    fn new() -> Topology { Topology::new() }
    fn exchange(it: Topology, exchange: Exchange) -> Topology { Topology::exchange(it, exchange) }
    fn queue(it: Topology, queue: impl Into<Queue>) -> Topology { Topology::queue(it, queue) }
    fn bind(it: Topology, queue: impl Into<String>, exchange: impl Into<String>, routing_key: impl Into<String>) -> Topology { Topology::bind(it, queue, exchange, routing_key) }
    fn work_queue(it: Topology, queue: impl Into<Queue>, policy: &RetryPolicy) -> Topology { Topology::work_queue(it, queue, policy) }
    fn replicated_work_queue(it: Topology, queue: impl Into<Queue>, policy: &RetryPolicy) -> Topology { Topology::replicated_work_queue(it, queue, policy) }
    implements!(Topology: [Send + Sync + Unpin + Clone + Debug + Default + Display]);
}

mod replay_failure_api {
    use super::*;
    fn state(it: &replay::Failure) -> replay::State { replay::Failure::state(it) }
    fn message(it: &replay::Failure) -> &Message { replay::Failure::message(it) }
    fn reason(it: &replay::Failure) -> String { replay::Failure::reason(it) }
    fn message_type(it: &replay::Failure) -> &str { replay::Failure::message_type(it) }
    fn age(it: &replay::Failure) -> Option<Duration> { replay::Failure::age(it) }
    implements!(replay::Failure: [Send + Sync + Unpin + Clone + Debug]);
}

mod replay_failures_api {
    use super::*;
    fn export(it: &replay::Failures, output: impl Write + Send) -> impl Send + Future<Output = Result<replay::Progress, Error>> { replay::Failures::export(it, output) }
    fn import(it: &replay::Failures, input: impl BufRead + Seek + Send) -> impl Send + Future<Output = Result<replay::Progress, Error>> { replay::Failures::import(it, input) }
    fn of(broker: &Broker, queue: impl Into<String>) -> replay::Failures { replay::Failures::of(broker, queue) }
    fn filter(it: replay::Failures, filter: replay::Filter) -> replay::Failures { replay::Failures::filter(it, filter) }
    fn limit(it: replay::Failures, limit: u64) -> replay::Failures { replay::Failures::limit(it, limit) }
    fn rate(it: replay::Failures, per_second: NonZeroU32) -> replay::Failures { replay::Failures::rate(it, per_second) }
    fn risk_delivery_limit(it: replay::Failures, risk_delivery_limit: bool) -> replay::Failures { replay::Failures::risk_delivery_limit(it, risk_delivery_limit) }
    fn on_progress(it: replay::Failures, report: impl Fn(replay::Progress) + Send + Sync + 'static) -> replay::Failures { replay::Failures::on_progress(it, report) }
    fn status(it: &replay::Failures, policy: &RetryPolicy) -> impl Send + Future<Output = Result<Vec<(String, Option<QueueStatus>)>, Error>> { replay::Failures::status(it, policy) }
    fn for_each(it: &replay::Failures, look: impl FnMut(&replay::Failure) -> std::io::Result<()> + Send) -> impl Send + Future<Output = Result<replay::Progress, Error>> { replay::Failures::for_each(it, look) }
    fn replay(it: &replay::Failures) -> impl Send + Future<Output = Result<replay::Progress, Error>> { replay::Failures::replay(it) }
    fn discard(it: &replay::Failures) -> impl Send + Future<Output = Result<replay::Progress, Error>> { replay::Failures::discard(it) }
    implements!(replay::Failures: [Send + Sync + Unpin + Clone + Debug]);
}

mod replay_filter_api {
    use super::*;
    fn new() -> replay::Filter { replay::Filter::new() }
    fn state(it: replay::Filter, state: replay::State) -> replay::Filter { replay::Filter::state(it, state) }
    fn id(it: replay::Filter, id: impl Into<String>) -> replay::Filter { replay::Filter::id(it, id) }
    fn message_type(it: replay::Filter, message_type: impl Into<String>) -> replay::Filter { replay::Filter::message_type(it, message_type) }
    fn reason(it: replay::Filter, text: &str) -> replay::Filter { replay::Filter::reason(it, text) }
    fn older_than(it: replay::Filter, age: Duration) -> replay::Filter { replay::Filter::older_than(it, age) }
    fn newer_than(it: replay::Filter, age: Duration) -> replay::Filter { replay::Filter::newer_than(it, age) }
    implements!(replay::Filter: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default + PartialEq]);
}

mod replay_progress_api {
    use super::*;
    fn fields(replay::Progress { total, seen, matched, interrupted, .. }: replay::Progress) -> replay::Progress { identity::<u64>(total); identity::<u64>(seen); identity::<u64>(matched); identity::<bool>(interrupted); unimplemented!() }
    implements!(replay::Progress: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default + PartialEq + Eq]);
}

mod replay_state_api {
    use super::*;
    fn variants(it: replay::State) -> replay::State {
        match it {
            replay::State::Dead => replay::State::Dead,
            replay::State::Parked => replay::State::Parked,
            other => other,
        }
    }
    implements!(replay::State: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + PartialOrd + Ord + Hash + Serialize]);
    implements!(for['de] replay::State: [Deserialize<'de>]);
}
