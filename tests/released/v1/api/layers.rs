//! The signatures, fields, variants and trait implementations of `tower-rabbitmq-layers`.

use super::*;

fn calls_batch<F: Fn(Vec<T>) -> Fut + Send + Sync + 'static, Fut: Future<Output: batch::BatchOutput> + Send + 'static, T: FromMessage<S>, S>(function: F) -> batch::Batch<F, T, S, ()> { batch::<F, Fut, T, S>(function) }
fn calls_catch_panic<T>(f: impl FnOnce() -> T) -> Result<T, BoxError> { catch_panic::<T>(f) }
fn calls_fatal(error: impl Into<BoxError>) -> MarkedError { fatal(error) }
fn calls_from_fn<F: FnMut(Message, Next) -> Fut + Clone, Fut: Future<Output: handler::HandlerOutput> + Send + 'static>(function: F) -> from_fn::FromFnLayer<F> { from_fn::<F, Fut>(function) }
fn calls_handler<F: handler::Handler<Args>, Args: FromMessage<S>, S>(function: F) -> handler::HandlerService<F, Args, S, ()> { handler::<F, Args, S>(function) }
fn calls_retry_after(error: impl Into<BoxError>, delay: Duration) -> MarkedError { retry_after(error, delay) }
fn calls_unreadable(error: impl Into<BoxError>) -> MarkedError { unreadable(error) }

mod circuit_breaker_layer_api {
    use super::*;
    fn new(is_outage: impl Fn(&Outcome) -> bool + Send + Sync + 'static) -> CircuitBreakerLayer { CircuitBreakerLayer::new(is_outage) }
    fn threshold(it: CircuitBreakerLayer, failures: u32) -> CircuitBreakerLayer { CircuitBreakerLayer::threshold(it, failures) }
    fn open_for(it: CircuitBreakerLayer, duration: Duration) -> CircuitBreakerLayer { CircuitBreakerLayer::open_for(it, duration) }
    implements!(CircuitBreakerLayer: [Send + Sync + Unpin + Clone + Debug]);
    implements!(for[S] CircuitBreakerLayer: [Layer<S, Service = breaker::CircuitBreaker<S>>]);
}

mod concurrency_limit_by_key_layer_api {
    use super::*;
    fn new<K: Hash + Eq + Clone + Send + 'static>(max: usize, key_of: impl Fn(&Message) -> K + Send + Sync + 'static) -> ConcurrencyLimitByKeyLayer<K> { <ConcurrencyLimitByKeyLayer<K>>::new(max, key_of) }
    fn max_wait<K: Hash + Eq + Clone + Send + 'static>(it: ConcurrencyLimitByKeyLayer<K>, wait: Duration) -> ConcurrencyLimitByKeyLayer<K> { <ConcurrencyLimitByKeyLayer<K>>::max_wait(it, wait) }
    inherits!(ConcurrencyLimitByKeyLayer[K]: Clone);
    implements!(for[K: Send] ConcurrencyLimitByKeyLayer<K>: [Send + Sync]);
    implements!(for[K] ConcurrencyLimitByKeyLayer<K>: [Unpin + Debug]);
    implements!(for[S, K] ConcurrencyLimitByKeyLayer<K>: [Layer<S, Service = keyed::ConcurrencyLimitByKey<S, K>>] where ConcurrencyLimitByKeyLayer<K>: Clone);
}

mod dead_letter_layer_api {
    use super::*;
    fn new() -> DeadLetterLayer { DeadLetterLayer::new() }
    fn destination(it: DeadLetterLayer, destination: Destination) -> DeadLetterLayer { DeadLetterLayer::destination(it, destination) }
    fn redact(it: DeadLetterLayer, redact: impl Fn(&str) -> String + Send + Sync + 'static) -> DeadLetterLayer { DeadLetterLayer::redact(it, redact) }
    fn inspect(it: DeadLetterLayer, inspect: impl Fn(&Message, &Outcome) + Send + Sync + 'static) -> DeadLetterLayer { DeadLetterLayer::inspect(it, inspect) }
    implements!(DeadLetterLayer: [Send + Sync + Unpin + Clone + Default + Debug]);
    implements!(for[S] DeadLetterLayer: [Layer<S, Service = dead_letter::DeadLetter<S>>] where DeadLetterLayer: Clone);
}

mod dedup_layer_api {
    use super::*;
    fn new<D: dedup::DedupStore>(store: D) -> DedupLayer<D> { <DedupLayer<D>>::new(store) }
    fn key<D: dedup::DedupStore>(it: DedupLayer<D>, key_of: impl Fn(&Message) -> String + Send + Sync + 'static) -> DedupLayer<D> { <DedupLayer<D>>::key(it, key_of) }
    fn lease<D: dedup::DedupStore>(it: DedupLayer<D>, lease: Duration) -> DedupLayer<D> { <DedupLayer<D>>::lease(it, lease) }
    fn defer_for<D: dedup::DedupStore>(it: DedupLayer<D>, pause: Duration) -> DedupLayer<D> { <DedupLayer<D>>::defer_for(it, pause) }
    implements!(for[D: Sync + Send] DedupLayer<D>: [Send + Sync]);
    implements!(for[D] DedupLayer<D>: [Unpin + Clone + Debug]);
    implements!(for[S, D] DedupLayer<D>: [Layer<S, Service = dedup::Dedup<S, D>>] where DedupLayer<D>: Clone);
}

mod degradation_api {
    use super::*;
    implements!(Degradation: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Debug]);
}

mod destination_api {
    use super::*;
    fn variants(it: Destination) -> Destination {
        match it {
            Destination::Source => Destination::Source,
            Destination::Rung(field0) => Destination::Rung(identity::<Duration>(field0)),
            Destination::DeadLetter => Destination::DeadLetter,
            Destination::Parked => Destination::Parked,
            Destination::Queue(field0) => Destination::Queue(identity::<String>(field0)),
            Destination::Exchange { name, routing_key } => Destination::Exchange { name: identity::<String>(name), routing_key: identity::<Option<String>>(routing_key) },
            other => other,
        }
    }
    implements!(Destination: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq + Eq]);
}

mod drain_guard_layer_api {
    use super::*;
    fn new() -> DrainGuardLayer { DrainGuardLayer::new() }
    fn interrupt(it: DrainGuardLayer, interrupt: bool) -> DrainGuardLayer { DrainGuardLayer::interrupt(it, interrupt) }
    implements!(DrainGuardLayer: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default]);
    implements!(for[S] DrainGuardLayer: [Layer<S, Service = drain_guard::DrainGuard<S>>] where DrainGuardLayer: Clone);
}

mod encode_api {
    use super::*;
    fn content_type<This: Encode>(it: &This) -> &str { <This as Encode>::content_type(it) }
    fn encode<This: Encode>(it: This) -> Result<Bytes, BoxError> { <This as Encode>::encode(it) }
    fn as_object(it: &dyn Encode) -> &str { it.content_type() }
    implements!(for[T: Serialize] Json<T>: [Encode]);
    implements!(for[T: prost::Message] Protobuf<T>: [Encode]);
    implements!(Bytes: [Encode]);
    implements!(Vec<u8>: [Encode]);
    implements!(String: [Encode]);
    implements!(&str: [Encode]);
}

mod envelope_api {
    use super::*;
    fn id(it: &Envelope) -> &str { Envelope::id(it) }
    fn message_type(it: &Envelope) -> &str { Envelope::message_type(it) }
    fn version(it: &Envelope) -> u32 { Envelope::version(it) }
    fn correlation_id(it: &Envelope) -> &str { Envelope::correlation_id(it) }
    fn causation_id(it: &Envelope) -> Option<&str> { Envelope::causation_id(it) }
    fn attempt(it: &Envelope) -> u32 { Envelope::attempt(it) }
    fn first_seen(it: &Envelope) -> SystemTime { Envelope::first_seen(it) }
    fn age(it: &Envelope) -> Duration { Envelope::age(it) }
    fn origin(it: &Envelope) -> Option<&str> { Envelope::origin(it) }
    fn error(it: &Envelope) -> Option<&str> { Envelope::error(it) }
    fn replay_count(it: &Envelope) -> u32 { Envelope::replay_count(it) }
    fn exchange(it: &Envelope) -> &str { Envelope::exchange(it) }
    fn routing_key(it: &Envelope) -> &str { Envelope::routing_key(it) }
    implements!(Envelope: [Send + Sync + Unpin + Clone + Debug]);
    implements!(for[S] Envelope: [FromMessage<S>]);
}

mod extension_api {
    use super::*;
    fn fields<T>(Extension(field0): Extension<T>) -> Extension<T> { Extension(identity::<T>(field0)) }
    inherits!(Extension[T]: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default);
    implements!(for[S, T: Clone + Send + Sync + 'static] Extension<T>: [FromMessage<S>]);
}

mod from_message_api {
    use super::*;
    fn from_message<S, This: FromMessage<S>>(message: &Message, state: &S) -> Result<This, BoxError> { <This as FromMessage<S>>::from_message(message, state) }
    implements!(for[S, This: FromMessage<S>] This: [Sized]);
    implements!(for[S: Clone] State<S>: [FromMessage<S>]);
    implements!(for[S] Message: [FromMessage<S>]);
    implements!(for[S] Shutdown: [FromMessage<S>]);
    implements!(for[S] Bytes: [FromMessage<S>]);
    implements!(for[S] String: [FromMessage<S>]);
    implements!(for[S] (): [FromMessage<S>]);
    implements!(for[S, A1: FromMessage<S>] (A1,): [FromMessage<S>]);
    implements!(for[S, A1: FromMessage<S>, A2: FromMessage<S>] (A1, A2): [FromMessage<S>]);
    implements!(for[S, A1: FromMessage<S>, A2: FromMessage<S>, A3: FromMessage<S>] (A1, A2, A3): [FromMessage<S>]);
    implements!(for[S, A1: FromMessage<S>, A2: FromMessage<S>, A3: FromMessage<S>, A4: FromMessage<S>] (A1, A2, A3, A4): [FromMessage<S>]);
    implements!(for[S, A1: FromMessage<S>, A2: FromMessage<S>, A3: FromMessage<S>, A4: FromMessage<S>, A5: FromMessage<S>] (A1, A2, A3, A4, A5): [FromMessage<S>]);
    implements!(for[S, A1: FromMessage<S>, A2: FromMessage<S>, A3: FromMessage<S>, A4: FromMessage<S>, A5: FromMessage<S>, A6: FromMessage<S>] (A1, A2, A3, A4, A5, A6): [FromMessage<S>]);
    implements!(for[S, A1: FromMessage<S>, A2: FromMessage<S>, A3: FromMessage<S>, A4: FromMessage<S>, A5: FromMessage<S>, A6: FromMessage<S>, A7: FromMessage<S>] (A1, A2, A3, A4, A5, A6, A7): [FromMessage<S>]);
    implements!(for[S, A1: FromMessage<S>, A2: FromMessage<S>, A3: FromMessage<S>, A4: FromMessage<S>, A5: FromMessage<S>, A6: FromMessage<S>, A7: FromMessage<S>, A8: FromMessage<S>] (A1, A2, A3, A4, A5, A6, A7, A8): [FromMessage<S>]);
    implements!(for[S, T: DeserializeOwned] Json<T>: [FromMessage<S>]);
    implements!(for[S, T: prost::Message + Default] Protobuf<T>: [FromMessage<S>]);
}

mod header_value_api {
    use super::*;
    fn variants(it: HeaderValue) -> HeaderValue {
        match it {
            HeaderValue::Void => HeaderValue::Void,
            HeaderValue::Bool(field0) => HeaderValue::Bool(identity::<bool>(field0)),
            HeaderValue::I8(field0) => HeaderValue::I8(identity::<i8>(field0)),
            HeaderValue::U8(field0) => HeaderValue::U8(identity::<u8>(field0)),
            HeaderValue::I16(field0) => HeaderValue::I16(identity::<i16>(field0)),
            HeaderValue::U16(field0) => HeaderValue::U16(identity::<u16>(field0)),
            HeaderValue::I32(field0) => HeaderValue::I32(identity::<i32>(field0)),
            HeaderValue::U32(field0) => HeaderValue::U32(identity::<u32>(field0)),
            HeaderValue::I64(field0) => HeaderValue::I64(identity::<i64>(field0)),
            HeaderValue::F32(field0) => HeaderValue::F32(identity::<f32>(field0)),
            HeaderValue::F64(field0) => HeaderValue::F64(identity::<f64>(field0)),
            HeaderValue::Decimal { scale, value } => HeaderValue::Decimal { scale: identity::<u8>(scale), value: identity::<u32>(value) },
            HeaderValue::Timestamp(field0) => HeaderValue::Timestamp(identity::<u64>(field0)),
            HeaderValue::String(field0) => HeaderValue::String(identity::<Bytes>(field0)),
            HeaderValue::Bytes(field0) => HeaderValue::Bytes(identity::<Bytes>(field0)),
            HeaderValue::Array(field0) => HeaderValue::Array(identity::<Vec<HeaderValue>>(field0)),
            HeaderValue::Table(field0) => HeaderValue::Table(identity::<Headers>(field0)),
            other => other,
        }
    }
    fn as_str(it: &HeaderValue) -> Option<&str> { HeaderValue::as_str(it) }
    fn as_i64(it: &HeaderValue) -> Option<i64> { HeaderValue::as_i64(it) }
    implements!(HeaderValue: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq + Serialize]);
    implements!(HeaderValue: [From<bool>]);
    implements!(HeaderValue: [From<i32>]);
    implements!(HeaderValue: [From<u32>]);
    implements!(HeaderValue: [From<i64>]);
    implements!(HeaderValue: [From<f64>]);
    implements!(HeaderValue: [From<String>]);
    implements!(HeaderValue: [From<Bytes>]);
    implements!(HeaderValue: [From<Vec<HeaderValue>>]);
    implements!(HeaderValue: [From<Headers>]);
    implements!(HeaderValue: [for<'a> From<&'a str>]);
    implements!(for['de] HeaderValue: [Deserialize<'de>]);
}

mod headers_api {
    use super::*;
    fn new() -> Headers { Headers::new() }
    fn get<'it>(it: &'it Headers, name: &str) -> Option<&'it HeaderValue> { Headers::get(it, name) }
    fn insert(it: &mut Headers, name: impl AsRef<str>, value: impl Into<HeaderValue>) -> Option<HeaderValue> { Headers::insert(it, name, value) }
    fn remove(it: &mut Headers, name: &str) -> Option<HeaderValue> { Headers::remove(it, name) }
    fn retain(it: &mut Headers, keep: impl FnMut(&str, &HeaderValue) -> bool) { Headers::retain(it, keep) }
    fn iter(it: &Headers) -> impl Send + Iterator<Item = (&str, &HeaderValue)> { Headers::iter(it) }
    fn is_empty(it: &Headers) -> bool { Headers::is_empty(it) }
    implements!(Headers: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default + PartialEq + Serialize]);
    implements!(for['de] Headers: [Deserialize<'de>]);
    implements!(for[K: AsRef<str>, V: Into<HeaderValue>] Headers: [FromIterator<(K, V)>]);
}

mod json_api {
    use super::*;
    fn fields<T>(Json(field0): Json<T>) -> Json<T> { Json(identity::<T>(field0)) }
    inherits!(Json[T]: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, PartialEq, Eq);
}

mod marked_error_api {
    use super::*;
    implements!(MarkedError: [Send + Sync + Unpin + Debug + Display + std::error::Error]);
}

mod message_api {
    use super::*;
    fn builder() -> MessageBuilder { Message::builder() }
    fn body(it: &Message) -> &Bytes { Message::body(it) }
    fn set_body(it: &mut Message, body: impl Into<Bytes>) { Message::set_body(it, body) }
    fn envelope(it: &Message) -> &Envelope { Message::envelope(it) }
    fn rerun_as(it: &mut Message, attempt: u32) { Message::rerun_as(it, attempt) }
    fn header<'it>(it: &'it Message, name: &str) -> Option<&'it HeaderValue> { Message::header(it, name) }
    fn headers(it: &Message) -> impl Send + Iterator<Item = (&str, &HeaderValue)> { Message::headers(it) }
    fn properties(it: &Message) -> &Properties { Message::properties(it) }
    fn redelivered(it: &Message) -> bool { Message::redelivered(it) }
    fn delivery_count(it: &Message) -> u32 { Message::delivery_count(it) }
    fn extension<T: Send + Sync + 'static>(it: &Message) -> Option<&T> { Message::extension::<T>(it) }
    fn insert_extension<T: Clone + Send + Sync + 'static>(it: &mut Message, value: T) { Message::insert_extension::<T>(it, value) }
    fn source(it: &Message) -> &Source { Message::source(it) }
    fn try_start(it: &Message) -> bool { Message::try_start(it) }
    fn is_withdrawn(it: &Message) -> bool { Message::is_withdrawn(it) }
    fn withdrawn(it: &Message) -> impl Send + Future<Output = ()> { Message::withdrawn(it) }
    fn settled(it: &Message) -> impl Send + Future<Output = ()> { Message::settled(it) }
    implements!(Message: [Send + Sync + Unpin + Clone + Debug]);
    implements!(for[F: Fn(Vec<T>) -> Fut + Send + Sync + 'static, Fut: Future<Output: batch::BatchOutput> + Send + 'static, T: FromMessage<S> + Send + 'static, S: Send + Sync + 'static] batch::Batch<F, T, S, S>: [Service<Message, Response = Outcome, Error = BoxError, Future = Boxed<Outcome, BoxError>>]);
    implements!(for[S: Stack] breaker::CircuitBreaker<S>: [Service<Message, Response = Outcome, Error = BoxError, Future = Boxed<Outcome, BoxError>>]);
    implements!(for[S: Service<Message>] dead_letter::DeadLetter<S>: [Service<Message, Response = Outcome, Error = BoxError, Future = dead_letter::ResponseFuture<<S as Service<Message>>::Future>>] where S::Response: Into<Outcome>, S::Error: Into<BoxError>);
    implements!(for[S: Stack + Clone, D: dedup::DedupStore] dedup::Dedup<S, D>: [Service<Message, Response = Outcome, Error = BoxError, Future = Boxed<Outcome, BoxError>>]);
    implements!(for[S: Service<Message>] drain_guard::DrainGuard<S>: [Service<Message, Response = Outcome, Error = BoxError, Future = drain_guard::ResponseFuture<<S as Service<Message>>::Future>>] where S::Response: Into<Outcome>, S::Error: Into<BoxError>);
    implements!(for[S: Service<Message, Response: Into<Outcome>, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static, F: FnMut(Message, Next) -> Fut, Fut: Future<Output: handler::HandlerOutput> + Send + 'static] from_fn::FromFn<S, F>: [Service<Message, Response = Outcome, Error = BoxError, Future = Boxed<Outcome, BoxError>>]);
    implements!(for[F: handler::Handler<Args>, Args: FromMessage<S>, S: Clone] handler::HandlerService<F, Args, S, S>: [Service<Message, Response = Outcome, Error = BoxError, Future = handler::ResponseFuture<F, Args, S>>]);
    implements!(for[S: Stack + Clone, K: Hash + Eq + Clone + Send + 'static] keyed::ConcurrencyLimitByKey<S, K>: [Service<Message, Response = Outcome, Error = BoxError, Future = Boxed<Outcome, BoxError>>]);
    implements!(for[S: Stack + Clone, K: Hash + Eq + Clone + Send + 'static] keyed::OrderByKey<S, K>: [Service<Message, Response = Outcome, Error = BoxError, Future = Boxed<Outcome, BoxError>>]);
    implements!(for[S: Stack + Clone, K: Clone + Send + 'static] keyed::RateLimitByKey<S, K>: [Service<Message, Response = Outcome, Error = BoxError, Future = Boxed<Outcome, BoxError>>]);
    implements!(for[S: Service<Message>] park::Park<S>: [Service<Message, Response = Outcome, Error = BoxError, Future = park::ResponseFuture<<S as Service<Message>>::Future>>] where S::Response: Into<Outcome>, S::Error: Into<BoxError>);
    implements!(for[S: Service<Message>] retry::RetryRung<S>: [Service<Message, Response = Outcome, Error = BoxError, Future = retry::ResponseFuture<<S as Service<Message>>::Future>>] where S::Response: Into<Outcome>, S::Error: Into<BoxError>);
    implements!(Router: [Service<Message, Response = Outcome, Error = BoxError, Future = Boxed<Outcome, BoxError>>]);
}

mod message_builder_api {
    use super::*;
    fn body(it: MessageBuilder, body: impl Into<Bytes>) -> MessageBuilder { MessageBuilder::body(it, body) }
    fn route(it: MessageBuilder, exchange: impl Into<String>, routing_key: impl Into<String>) -> MessageBuilder { MessageBuilder::route(it, exchange, routing_key) }
    fn redelivered(it: MessageBuilder, redelivered: bool) -> MessageBuilder { MessageBuilder::redelivered(it, redelivered) }
    fn properties(it: MessageBuilder, properties: Properties) -> MessageBuilder { MessageBuilder::properties(it, properties) }
    fn header(it: MessageBuilder, name: impl AsRef<str>, value: impl Into<HeaderValue>) -> MessageBuilder { MessageBuilder::header(it, name, value) }
    fn id(it: MessageBuilder, id: impl Into<String>) -> MessageBuilder { MessageBuilder::id(it, id) }
    fn message_type(it: MessageBuilder, message_type: impl Into<String>) -> MessageBuilder { MessageBuilder::message_type(it, message_type) }
    fn attempt(it: MessageBuilder, attempt: u32) -> MessageBuilder { MessageBuilder::attempt(it, attempt) }
    fn source(it: MessageBuilder, source: Source) -> MessageBuilder { MessageBuilder::source(it, source) }
    fn build(it: MessageBuilder) -> Message { MessageBuilder::build(it) }
    implements!(MessageBuilder: [Send + Sync + Unpin + Debug + Default]);
}

mod next_api {
    use super::*;
    fn run(it: Next, message: Message) -> impl Send + Future<Output = Outcome> { Next::run(it, message) }
    implements!(Next: [Send + Unpin + Debug]);
}

mod order_by_key_layer_api {
    use super::*;
    fn new<K: Hash + Eq + Clone + Send + 'static>(key_of: impl Fn(&Message) -> K + Send + Sync + 'static) -> OrderByKeyLayer<K> { <OrderByKeyLayer<K>>::new(key_of) }
    inherits!(OrderByKeyLayer[K]: Clone);
    implements!(for[K: Send] OrderByKeyLayer<K>: [Send + Sync]);
    implements!(for[K] OrderByKeyLayer<K>: [Unpin + Debug]);
    implements!(for[S, K] OrderByKeyLayer<K>: [Layer<S, Service = keyed::OrderByKey<S, K>>] where OrderByKeyLayer<K>: Clone);
}

mod outcome_api {
    use super::*;
    fn ack() -> Outcome { Outcome::ack() }
    fn retry(error: impl Into<BoxError>) -> Outcome { Outcome::retry(error) }
    fn defer() -> Outcome { Outcome::defer() }
    fn requeue() -> Outcome { Outcome::requeue() }
    fn reject(error: impl Into<BoxError>) -> Outcome { Outcome::reject(error) }
    fn park(error: impl Into<BoxError>) -> Outcome { Outcome::park(error) }
    fn from_result<T: Into<Outcome>, E: Into<BoxError>>(result: Result<T, E>, message: &Message) -> Outcome { Outcome::from_result::<T, E>(result, message) }
    fn verdict(it: &Outcome) -> Verdict { Outcome::verdict(it) }
    fn error(it: &Outcome) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> { Outcome::error(it) }
    fn find_error<E: std::error::Error + 'static>(it: &Outcome) -> Option<&E> { Outcome::find_error::<E>(it) }
    fn delay(it: &Outcome) -> Option<Duration> { Outcome::delay(it) }
    fn destination(it: &Outcome) -> Option<&Destination> { Outcome::destination(it) }
    fn header_edits(it: &Outcome) -> impl Send + Iterator<Item = (&str, Option<&HeaderValue>)> { Outcome::header_edits(it) }
    fn is_dead_letter(it: &Outcome) -> bool { Outcome::is_dead_letter(it) }
    fn reason(it: &Outcome) -> String { Outcome::reason(it) }
    fn with_verdict(it: Outcome, verdict: Verdict) -> Outcome { Outcome::with_verdict(it, verdict) }
    fn with_error(it: Outcome, error: impl Into<BoxError>) -> Outcome { Outcome::with_error(it, error) }
    fn with_reason(it: Outcome, reason: impl Into<String>) -> Outcome { Outcome::with_reason(it, reason) }
    fn with_delay(it: Outcome, delay: Duration) -> Outcome { Outcome::with_delay(it, delay) }
    fn with_destination(it: Outcome, destination: Destination) -> Outcome { Outcome::with_destination(it, destination) }
    fn with_header(it: Outcome, name: impl Into<String>, value: impl Into<HeaderValue>) -> Outcome { Outcome::with_header(it, name, value) }
    fn without_header(it: Outcome, name: impl Into<String>) -> Outcome { Outcome::without_header(it, name) }
    fn with_attempt(it: Outcome, attempt: u32) -> Outcome { Outcome::with_attempt(it, attempt) }
    implements!(Outcome: [Send + Sync + Unpin + batch::BatchOutput + handler::HandlerOutput + Clone + Debug]);
    implements!(Outcome: [From<()>]);
}

mod park_layer_api {
    use super::*;
    fn new() -> ParkLayer { ParkLayer::new() }
    fn destination(it: ParkLayer, destination: Destination) -> ParkLayer { ParkLayer::destination(it, destination) }
    fn max_body_size(it: ParkLayer, bytes: usize) -> ParkLayer { ParkLayer::max_body_size(it, bytes) }
    fn max_version(it: ParkLayer, version: u32) -> ParkLayer { ParkLayer::max_version(it, version) }
    fn max_deliveries(it: ParkLayer, deliveries: u32) -> ParkLayer { ParkLayer::max_deliveries(it, deliveries) }
    implements!(ParkLayer: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default]);
    implements!(for[S] ParkLayer: [Layer<S, Service = park::Park<S>>] where ParkLayer: Clone);
}

mod properties_api {
    use super::*;
    fn fields(Properties { content_type, content_encoding, delivery_mode, priority, correlation_id, reply_to, expiration, message_id, timestamp, kind, user_id, app_id, cluster_id, headers, .. }: Properties) -> Properties { identity::<Option<String>>(content_type); identity::<Option<String>>(content_encoding); identity::<Option<u8>>(delivery_mode); identity::<Option<u8>>(priority); identity::<Option<String>>(correlation_id); identity::<Option<String>>(reply_to); identity::<Option<String>>(expiration); identity::<Option<String>>(message_id); identity::<Option<u64>>(timestamp); identity::<Option<String>>(kind); identity::<Option<String>>(user_id); identity::<Option<String>>(app_id); identity::<Option<String>>(cluster_id); identity::<Headers>(headers); unimplemented!() }
    implements!(Properties: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default + PartialEq + Serialize]);
    implements!(for['de] Properties: [Deserialize<'de>]);
}

mod protobuf_api {
    use super::*;
    fn fields<T>(Protobuf(field0): Protobuf<T>) -> Protobuf<T> { Protobuf(identity::<T>(field0)) }
    inherits!(Protobuf[T]: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default, PartialEq, Eq);
}

mod rate_limit_by_key_layer_api {
    use super::*;
    fn new<K: Hash + Eq + Clone + Send + 'static>(count: u32, period: Duration, key_of: impl Fn(&Message) -> K + Send + Sync + 'static) -> RateLimitByKeyLayer<K> { <RateLimitByKeyLayer<K>>::new(count, period, key_of) }
    fn max_wait<K: Hash + Eq + Clone + Send + 'static>(it: RateLimitByKeyLayer<K>, wait: Duration) -> RateLimitByKeyLayer<K> { <RateLimitByKeyLayer<K>>::max_wait(it, wait) }
    inherits!(RateLimitByKeyLayer[K]: Clone);
    implements!(for[K] RateLimitByKeyLayer<K>: [Send + Sync + Unpin + Debug]);
    implements!(for[S, K] RateLimitByKeyLayer<K>: [Layer<S, Service = keyed::RateLimitByKey<S, K>>] where RateLimitByKeyLayer<K>: Clone);
}

mod retry_policy_api {
    use super::*;
    fn exponential(max_attempts: u32, initial: Duration) -> RetryPolicy { RetryPolicy::exponential(max_attempts, initial) }
    fn fixed(max_attempts: u32, delay: Duration) -> RetryPolicy { RetryPolicy::fixed(max_attempts, delay) }
    fn multiplier(it: RetryPolicy, multiplier: f64) -> RetryPolicy { RetryPolicy::multiplier(it, multiplier) }
    fn jitter(it: RetryPolicy, jitter: f64) -> RetryPolicy { RetryPolicy::jitter(it, jitter) }
    fn max_delay(it: RetryPolicy, cap: Duration) -> RetryPolicy { RetryPolicy::max_delay(it, cap) }
    fn max_age(it: RetryPolicy, limit: Duration) -> RetryPolicy { RetryPolicy::max_age(it, limit) }
    fn rung_threshold(it: RetryPolicy, threshold: Duration) -> RetryPolicy { RetryPolicy::rung_threshold(it, threshold) }
    fn delay_after(it: &RetryPolicy, attempt: u32) -> Option<Duration> { RetryPolicy::delay_after(it, attempt) }
    fn rungs(it: &RetryPolicy) -> impl Send + Iterator<Item = Duration> + '_ { RetryPolicy::rungs(it) }
    implements!(RetryPolicy: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq]);
}

mod retry_rung_layer_api {
    use super::*;
    fn new(policy: RetryPolicy) -> RetryRungLayer { RetryRungLayer::new(policy) }
    fn fatal_if(it: RetryRungLayer, test: impl Fn(&Outcome) -> bool + Send + Sync + 'static) -> RetryRungLayer { RetryRungLayer::fatal_if(it, test) }
    implements!(RetryRungLayer: [Send + Sync + Unpin + Clone + Debug]);
    implements!(for[S] RetryRungLayer: [Layer<S, Service = retry::RetryRung<S>>] where RetryRungLayer: Clone);
}

mod router_api {
    use super::*;
    fn new() -> Router { Router::new() }
    fn by_type(it: Router, message_type: &str, stack: impl Stack + Clone) -> Router { Router::by_type(it, message_type, stack) }
    fn by_key(it: Router, pattern: &str, stack: impl Stack + Clone) -> Router { Router::by_key(it, pattern, stack) }
    fn fallback(it: Router, stack: impl Stack + Clone) -> Router { Router::fallback(it, stack) }
    fn route_cap(it: Router, cap: u16) -> Router { Router::route_cap(it, cap) }
    implements!(Router: [Send + Unpin + Clone + Debug + Default]);
}

mod shutdown_api {
    use super::*;
    fn new() -> Shutdown { Shutdown::new() }
    fn on_signal() -> std::io::Result<Shutdown> { Shutdown::on_signal() }
    fn builder() -> ShutdownBuilder { Shutdown::builder() }
    fn trigger(it: &Shutdown) { Shutdown::trigger(it) }
    fn is_triggered(it: &Shutdown) -> bool { Shutdown::is_triggered(it) }
    fn is_draining(it: &Shutdown) -> bool { Shutdown::is_draining(it) }
    fn is_cancelled(it: &Shutdown) -> bool { Shutdown::is_cancelled(it) }
    fn draining(it: &Shutdown) -> impl Future<Output = ()> + Send + Sync + use<> { Shutdown::draining(it) }
    fn cancelled(it: &Shutdown) -> impl Future<Output = ()> + Send + Sync + use<> { Shutdown::cancelled(it) }
    fn hold(it: &Shutdown) -> ShutdownGuard { Shutdown::hold(it) }
    implements!(Shutdown: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Default + Debug]);
}

mod shutdown_builder_api {
    use super::*;
    fn bound(it: ShutdownBuilder, bound: impl Into<Option<Duration>>) -> ShutdownBuilder { ShutdownBuilder::bound(it, bound) }
    fn lead_time(it: ShutdownBuilder, lead_time: Duration) -> ShutdownBuilder { ShutdownBuilder::lead_time(it, lead_time) }
    fn build(it: ShutdownBuilder) -> Shutdown { ShutdownBuilder::build(it) }
    fn on_signal(it: ShutdownBuilder) -> std::io::Result<Shutdown> { ShutdownBuilder::on_signal(it) }
    implements!(ShutdownBuilder: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default]);
}

mod shutdown_guard_api {
    use super::*;
    implements!(ShutdownGuard: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Debug]);
}

mod source_api {
    use super::*;
    fn new(queue: impl Into<String>, prefetch: u16, shutdown: &Shutdown) -> Source { Source::new(queue, prefetch, shutdown) }
    fn queue(it: &Source) -> &str { Source::queue(it) }
    fn prefetch(it: &Source) -> u16 { Source::prefetch(it) }
    fn shutdown(it: &Source) -> &Shutdown { Source::shutdown(it) }
    fn keep_order(it: &Source) { Source::keep_order(it) }
    fn is_ordered(it: &Source) -> bool { Source::is_ordered(it) }
    fn degrade(it: &Source, reason: impl Into<String>) -> Degradation { Source::degrade(it, reason) }
    fn degradations(it: &Source) -> Vec<String> { Source::degradations(it) }
    implements!(Source: [Send + Sync + Unpin + Clone + Debug]);
}

mod stack_api {
    use super::*;
    implements!(for[This: Stack] This: [Service<Message, Response: Into<Outcome> + Send, Error: Into<BoxError> + Send, Future: Send + 'static> + Send + 'static]);
    implements!(for[S: Service<Message, Response: Into<Outcome> + Send, Error: Into<BoxError> + Send, Future: Send + 'static> + Send + 'static] S: [Stack]);
}

mod state_api {
    use super::*;
    fn fields<S>(State(field0): State<S>) -> State<S> { State(identity::<S>(field0)) }
    inherits!(State[S]: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Copy, Debug, Default);
}

mod verdict_api {
    use super::*;
    fn variants(it: Verdict) -> Verdict {
        match it {
            Verdict::Ack => Verdict::Ack,
            Verdict::Retry => Verdict::Retry,
            Verdict::Defer => Verdict::Defer,
            Verdict::Requeue => Verdict::Requeue,
            Verdict::Reject => Verdict::Reject,
            Verdict::Park => Verdict::Park,
            other => other,
        }
    }
    implements!(Verdict: [Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash]);
}

mod batch_batch_api {
    use super::*;
    fn with_state<F, T, S>(it: batch::Batch<F, T, S, ()>, state: S) -> batch::Batch<F, T, S, S> { <batch::Batch<F, T, S, ()>>::with_state(it, state) }
    fn max_size<F, T, N, S>(it: batch::Batch<F, T, N, S>, size: usize) -> batch::Batch<F, T, N, S> { <batch::Batch<F, T, N, S>>::max_size(it, size) }
    fn max_wait<F, T, N, S>(it: batch::Batch<F, T, N, S>, wait: Duration) -> batch::Batch<F, T, N, S> { <batch::Batch<F, T, N, S>>::max_wait(it, wait) }
    implements!(for[F: Sync + Send, T, NeedsState, HasState: Sync + Send] batch::Batch<F, T, NeedsState, HasState>: [Send + Sync]);
    implements!(for[F, T, NeedsState, HasState] batch::Batch<F, T, NeedsState, HasState>: [Unpin]);
    implements!(for[F, T, N, S] batch::Batch<F, T, N, S>: [Clone + Debug]);
}

mod batch_batch_output_api {
    use super::*;
    fn into_results<This: batch::BatchOutput>(it: This, count: usize) -> Result<Vec<Result<Outcome, BoxError>>, BoxError> { <This as batch::BatchOutput>::into_results(it, count) }
    implements!((): [batch::BatchOutput]);
    implements!(for[R: handler::HandlerOutput] Vec<R>: [batch::BatchOutput]);
    implements!(for[T: batch::BatchOutput, E: Into<BoxError>] Result<T, E>: [batch::BatchOutput]);
}

mod breaker_circuit_breaker_api {
    use super::*;
    fn get_ref<S>(it: &breaker::CircuitBreaker<S>) -> &S { <breaker::CircuitBreaker<S>>::get_ref(it) }
    fn get_mut<S>(it: &mut breaker::CircuitBreaker<S>) -> &mut S { <breaker::CircuitBreaker<S>>::get_mut(it) }
    fn into_inner<S>(it: breaker::CircuitBreaker<S>) -> S { <breaker::CircuitBreaker<S>>::into_inner(it) }
    inherits!(breaker::CircuitBreaker[S]: Send, Unpin, Clone);
    implements!(for[S] breaker::CircuitBreaker<S>: [Debug]);
}

mod dead_letter_dead_letter_api {
    use super::*;
    fn get_ref<S>(it: &dead_letter::DeadLetter<S>) -> &S { <dead_letter::DeadLetter<S>>::get_ref(it) }
    fn get_mut<S>(it: &mut dead_letter::DeadLetter<S>) -> &mut S { <dead_letter::DeadLetter<S>>::get_mut(it) }
    fn into_inner<S>(it: dead_letter::DeadLetter<S>) -> S { <dead_letter::DeadLetter<S>>::into_inner(it) }
    inherits!(dead_letter::DeadLetter[S]: Send, Sync, Unpin, Clone, Debug);
}

mod dead_letter_response_future_api {
    use super::*;
    inherits!(dead_letter::ResponseFuture[F]: Unpin);
    inherits!(dead_letter::ResponseFuture[F]: Send, Sync);
    implements!(for[F: Future<Output = Result<T, E>>, T: Into<Outcome>, E: Into<BoxError>] dead_letter::ResponseFuture<F>: [Future<Output = Result<Outcome, BoxError>>]);
    implements!(for[F] dead_letter::ResponseFuture<F>: [Debug]);
}

mod dedup_claim_api {
    use super::*;
    fn variants<T>(it: dedup::Claim<T>) -> dedup::Claim<T> {
        match it {
            dedup::Claim::Granted(field0) => dedup::Claim::Granted(identity::<T>(field0)),
            dedup::Claim::Held => dedup::Claim::Held,
            dedup::Claim::Done => dedup::Claim::Done,
            other => other,
        }
    }
    inherits!(dedup::Claim[T]: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Debug);
}

mod dedup_dedup_api {
    use super::*;
    fn get_ref<S, D>(it: &dedup::Dedup<S, D>) -> &S { <dedup::Dedup<S, D>>::get_ref(it) }
    fn get_mut<S, D>(it: &mut dedup::Dedup<S, D>) -> &mut S { <dedup::Dedup<S, D>>::get_mut(it) }
    fn into_inner<S, D>(it: dedup::Dedup<S, D>) -> S { <dedup::Dedup<S, D>>::into_inner(it) }
    implements!(for[S: Send, D: Sync + Send] dedup::Dedup<S, D>: [Send]);
    implements!(for[S: Sync, D: Sync + Send] dedup::Dedup<S, D>: [Sync]);
    implements!(for[S: Unpin, D] dedup::Dedup<S, D>: [Unpin]);
    implements!(for[S: Clone, D] dedup::Dedup<S, D>: [Clone]);
    implements!(for[S, D] dedup::Dedup<S, D>: [Debug]);
}

mod dedup_dedup_store_api {
    use super::*;
    implements!(for[This: dedup::DedupStore] This::Token: [Send]);
    fn claim<This: dedup::DedupStore>(it: &This, key: &str, lease: Duration, message: &mut Message) -> impl Future<Output = Result<dedup::Claim<This::Token>, BoxError>> + Send { <This as dedup::DedupStore>::claim(it, key, lease, message) }
    fn commit<This: dedup::DedupStore>(it: &This, token: This::Token) -> impl Future<Output = Result<(), BoxError>> + Send { <This as dedup::DedupStore>::commit(it, token) }
    fn release<This: dedup::DedupStore>(it: &This, token: This::Token) -> impl Future<Output = Result<(), BoxError>> + Send { <This as dedup::DedupStore>::release(it, token) }
    implements!(for[This: dedup::DedupStore] This: [Send + Sync + 'static]);
    implements!(dedup::MemoryStore: [dedup::DedupStore<Token = dedup::MemoryClaim>]);
}

mod dedup_memory_claim_api {
    use super::*;
    implements!(dedup::MemoryClaim: [Send + Sync + Unpin + Debug]);
}

mod dedup_memory_store_api {
    use super::*;
    fn new() -> dedup::MemoryStore { dedup::MemoryStore::new() }
    fn retention(it: dedup::MemoryStore, retention: Duration) -> dedup::MemoryStore { dedup::MemoryStore::retention(it, retention) }
    implements!(dedup::MemoryStore: [Send + Sync + Unpin + Clone + Debug + Default]);
}

mod drain_guard_drain_guard_api {
    use super::*;
    fn get_ref<S>(it: &drain_guard::DrainGuard<S>) -> &S { <drain_guard::DrainGuard<S>>::get_ref(it) }
    fn get_mut<S>(it: &mut drain_guard::DrainGuard<S>) -> &mut S { <drain_guard::DrainGuard<S>>::get_mut(it) }
    fn into_inner<S>(it: drain_guard::DrainGuard<S>) -> S { <drain_guard::DrainGuard<S>>::into_inner(it) }
    inherits!(drain_guard::DrainGuard[S]: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug);
}

mod drain_guard_response_future_api {
    use super::*;
    inherits!(drain_guard::ResponseFuture[F]: Send, Sync);
    implements!(for[F] drain_guard::ResponseFuture<F>: [Debug]);
    implements!(for[F: Future<Output = Result<T, E>>, T: Into<Outcome>, E: Into<BoxError>] drain_guard::ResponseFuture<F>: [Future<Output = Result<Outcome, BoxError>>]);
}

mod from_fn_from_fn_api {
    use super::*;
    fn get_ref<S, F>(it: &from_fn::FromFn<S, F>) -> &S { <from_fn::FromFn<S, F>>::get_ref(it) }
    fn get_mut<S, F>(it: &mut from_fn::FromFn<S, F>) -> &mut S { <from_fn::FromFn<S, F>>::get_mut(it) }
    fn into_inner<S, F>(it: from_fn::FromFn<S, F>) -> S { <from_fn::FromFn<S, F>>::into_inner(it) }
    inherits!(from_fn::FromFn[S, F]: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone);
    implements!(for[S, F] from_fn::FromFn<S, F>: [Debug]);
}

mod from_fn_from_fn_layer_api {
    use super::*;
    inherits!(from_fn::FromFnLayer[F]: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone);
    implements!(for[S, F] from_fn::FromFnLayer<F>: [Layer<S, Service = from_fn::FromFn<S, F>>] where from_fn::FromFnLayer<F>: Clone);
    implements!(for[F] from_fn::FromFnLayer<F>: [Debug]);
}

mod handler_handler_api {
    use super::*;
    implements!(for[Args, This: handler::Handler<Args>] This::Future: [Future<Output: handler::HandlerOutput> + Send + 'static]);
    fn call<Args, This: handler::Handler<Args>>(it: This, args: Args) -> This::Future { <This as handler::Handler<Args>>::call(it, args) }
    implements!(for[Args, This: handler::Handler<Args>] This: [Clone + Send + 'static]);
    implements!(for[F: FnOnce() -> Fut + Clone + Send + 'static, Fut: Future<Output: handler::HandlerOutput> + Send + 'static] F: [handler::Handler<(), Future = Fut>]);
    implements!(for[F: FnOnce(A1) -> Fut + Clone + Send + 'static, Fut: Future<Output: handler::HandlerOutput> + Send + 'static, A1] F: [handler::Handler<(A1,), Future = Fut>]);
    implements!(for[F: FnOnce(A1, A2) -> Fut + Clone + Send + 'static, Fut: Future<Output: handler::HandlerOutput> + Send + 'static, A1, A2] F: [handler::Handler<(A1, A2), Future = Fut>]);
    implements!(for[F: FnOnce(A1, A2, A3) -> Fut + Clone + Send + 'static, Fut: Future<Output: handler::HandlerOutput> + Send + 'static, A1, A2, A3] F: [handler::Handler<(A1, A2, A3), Future = Fut>]);
    implements!(for[F: FnOnce(A1, A2, A3, A4) -> Fut + Clone + Send + 'static, Fut: Future<Output: handler::HandlerOutput> + Send + 'static, A1, A2, A3, A4] F: [handler::Handler<(A1, A2, A3, A4), Future = Fut>]);
    implements!(for[F: FnOnce(A1, A2, A3, A4, A5) -> Fut + Clone + Send + 'static, Fut: Future<Output: handler::HandlerOutput> + Send + 'static, A1, A2, A3, A4, A5] F: [handler::Handler<(A1, A2, A3, A4, A5), Future = Fut>]);
    implements!(for[F: FnOnce(A1, A2, A3, A4, A5, A6) -> Fut + Clone + Send + 'static, Fut: Future<Output: handler::HandlerOutput> + Send + 'static, A1, A2, A3, A4, A5, A6] F: [handler::Handler<(A1, A2, A3, A4, A5, A6), Future = Fut>]);
    implements!(for[F: FnOnce(A1, A2, A3, A4, A5, A6, A7) -> Fut + Clone + Send + 'static, Fut: Future<Output: handler::HandlerOutput> + Send + 'static, A1, A2, A3, A4, A5, A6, A7] F: [handler::Handler<(A1, A2, A3, A4, A5, A6, A7), Future = Fut>]);
    implements!(for[F: FnOnce(A1, A2, A3, A4, A5, A6, A7, A8) -> Fut + Clone + Send + 'static, Fut: Future<Output: handler::HandlerOutput> + Send + 'static, A1, A2, A3, A4, A5, A6, A7, A8] F: [handler::Handler<(A1, A2, A3, A4, A5, A6, A7, A8), Future = Fut>]);
}

mod handler_handler_output_api {
    use super::*;
    fn into_result<This: handler::HandlerOutput>(it: This) -> Result<Outcome, BoxError> { <This as handler::HandlerOutput>::into_result(it) }
    implements!((): [handler::HandlerOutput]);
    implements!(for[T: handler::HandlerOutput, E: Into<BoxError>] Result<T, E>: [handler::HandlerOutput]);
}

mod handler_handler_service_api {
    use super::*;
    fn with_state<F, Args, S>(it: handler::HandlerService<F, Args, S, ()>, state: S) -> handler::HandlerService<F, Args, S, S> { <handler::HandlerService<F, Args, S, ()>>::with_state(it, state) }
    implements!(for[F: Send, Args, NeedsState, HasState: Send] handler::HandlerService<F, Args, NeedsState, HasState>: [Send]);
    implements!(for[F: Sync, Args, NeedsState, HasState: Sync] handler::HandlerService<F, Args, NeedsState, HasState>: [Sync]);
    implements!(for[F: Unpin, Args, NeedsState, HasState: Unpin] handler::HandlerService<F, Args, NeedsState, HasState>: [Unpin]);
    implements!(for[F: UnwindSafe, Args, NeedsState, HasState: UnwindSafe] handler::HandlerService<F, Args, NeedsState, HasState>: [UnwindSafe]);
    implements!(for[F: RefUnwindSafe, Args, NeedsState, HasState: RefUnwindSafe] handler::HandlerService<F, Args, NeedsState, HasState>: [RefUnwindSafe]);
    implements!(for[F: Clone, Args, N, S: Clone] handler::HandlerService<F, Args, N, S>: [Clone]);
    implements!(for[F, Args, N, S] handler::HandlerService<F, Args, N, S>: [Debug]);
}

mod handler_response_future_api {
    use super::*;
    implements!(for[F: handler::Handler<Args, Future: Unpin>, Args, S] handler::ResponseFuture<F, Args, S>: [Unpin]);
    implements!(for[F: handler::Handler<Args>, Args, S: Send] handler::ResponseFuture<F, Args, S>: [Send]);
    implements!(for[F: handler::Handler<Args> + Sync, Args, S: Sync] handler::ResponseFuture<F, Args, S>: [Sync] where <F as handler::Handler<Args>>::Future: Sync);
    implements!(for[F: handler::Handler<Args>, Args: FromMessage<S>, S] handler::ResponseFuture<F, Args, S>: [Future<Output = Result<Outcome, BoxError>>]);
    implements!(for[F: handler::Handler<Args>, Args, S] handler::ResponseFuture<F, Args, S>: [Debug]);
}

mod keyed_concurrency_limit_by_key_api {
    use super::*;
    fn get_ref<S, K>(it: &keyed::ConcurrencyLimitByKey<S, K>) -> &S { <keyed::ConcurrencyLimitByKey<S, K>>::get_ref(it) }
    fn get_mut<S, K>(it: &mut keyed::ConcurrencyLimitByKey<S, K>) -> &mut S { <keyed::ConcurrencyLimitByKey<S, K>>::get_mut(it) }
    fn into_inner<S, K>(it: keyed::ConcurrencyLimitByKey<S, K>) -> S { <keyed::ConcurrencyLimitByKey<S, K>>::into_inner(it) }
    inherits!(keyed::ConcurrencyLimitByKey[S, K]: Send, Clone);
    implements!(for[S: Sync, K: Send] keyed::ConcurrencyLimitByKey<S, K>: [Sync]);
    implements!(for[S: Unpin, K] keyed::ConcurrencyLimitByKey<S, K>: [Unpin]);
    implements!(for[S, K] keyed::ConcurrencyLimitByKey<S, K>: [Debug]);
}

mod keyed_order_by_key_api {
    use super::*;
    fn get_ref<S, K>(it: &keyed::OrderByKey<S, K>) -> &S { <keyed::OrderByKey<S, K>>::get_ref(it) }
    fn get_mut<S, K>(it: &mut keyed::OrderByKey<S, K>) -> &mut S { <keyed::OrderByKey<S, K>>::get_mut(it) }
    fn into_inner<S, K>(it: keyed::OrderByKey<S, K>) -> S { <keyed::OrderByKey<S, K>>::into_inner(it) }
    inherits!(keyed::OrderByKey[S, K]: Send, Clone);
    implements!(for[S: Sync, K: Send] keyed::OrderByKey<S, K>: [Sync]);
    implements!(for[S: Unpin, K] keyed::OrderByKey<S, K>: [Unpin]);
    implements!(for[S, K] keyed::OrderByKey<S, K>: [Debug]);
}

mod keyed_rate_limit_by_key_api {
    use super::*;
    fn get_ref<S, K>(it: &keyed::RateLimitByKey<S, K>) -> &S { <keyed::RateLimitByKey<S, K>>::get_ref(it) }
    fn get_mut<S, K>(it: &mut keyed::RateLimitByKey<S, K>) -> &mut S { <keyed::RateLimitByKey<S, K>>::get_mut(it) }
    fn into_inner<S, K>(it: keyed::RateLimitByKey<S, K>) -> S { <keyed::RateLimitByKey<S, K>>::into_inner(it) }
    inherits!(keyed::RateLimitByKey[S, K]: Clone);
    implements!(for[S: Send, K] keyed::RateLimitByKey<S, K>: [Send]);
    implements!(for[S: Sync, K] keyed::RateLimitByKey<S, K>: [Sync]);
    implements!(for[S: Unpin, K] keyed::RateLimitByKey<S, K>: [Unpin]);
    implements!(for[S, K] keyed::RateLimitByKey<S, K>: [Debug]);
}

mod park_park_api {
    use super::*;
    fn get_ref<S>(it: &park::Park<S>) -> &S { <park::Park<S>>::get_ref(it) }
    fn get_mut<S>(it: &mut park::Park<S>) -> &mut S { <park::Park<S>>::get_mut(it) }
    fn into_inner<S>(it: park::Park<S>) -> S { <park::Park<S>>::into_inner(it) }
    inherits!(park::Park[S]: Send, Sync, Unpin, UnwindSafe, RefUnwindSafe, Clone, Debug);
}

mod park_response_future_api {
    use super::*;
    inherits!(park::ResponseFuture[F]: Unpin);
    inherits!(park::ResponseFuture[F]: Send, Sync);
    implements!(for[F: Future<Output = Result<T, E>>, T: Into<Outcome>, E: Into<BoxError>] park::ResponseFuture<F>: [Future<Output = Result<Outcome, BoxError>>]);
    implements!(for[F] park::ResponseFuture<F>: [Debug]);
}

mod retry_response_future_api {
    use super::*;
    inherits!(retry::ResponseFuture[F]: Unpin);
    inherits!(retry::ResponseFuture[F]: Send, Sync);
    implements!(for[F: Future<Output = Result<T, E>>, T: Into<Outcome>, E: Into<BoxError>] retry::ResponseFuture<F>: [Future<Output = Result<Outcome, BoxError>>]);
    implements!(for[F] retry::ResponseFuture<F>: [Debug]);
}

mod retry_retry_rung_api {
    use super::*;
    fn get_ref<S>(it: &retry::RetryRung<S>) -> &S { <retry::RetryRung<S>>::get_ref(it) }
    fn get_mut<S>(it: &mut retry::RetryRung<S>) -> &mut S { <retry::RetryRung<S>>::get_mut(it) }
    fn into_inner<S>(it: retry::RetryRung<S>) -> S { <retry::RetryRung<S>>::into_inner(it) }
    inherits!(retry::RetryRung[S]: Send, Sync, Unpin, Clone, Debug);
}
