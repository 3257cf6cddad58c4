//! Every public path.

/// Each name is in both crates, and is the same item there: two globs that disagreed on a name would
/// make its import ambiguous.
macro_rules! in_both_crates {
    ($check:ident, $(::$module:ident)* { $($name:ident),* }) => {
        mod $check {
            mod client { pub use tower_rabbitmq$(::$module)*::{$($name),*}; }
            mod layers { pub use tower_rabbitmq_layers$(::$module)*::{$($name),*}; }
            mod merged { pub use super::{client::*, layers::*}; }
            use self::merged::{$($name),*};
        }
    };
}

in_both_crates!(in_root, {
    BoxError, Bytes, CircuitBreakerLayer, ConcurrencyLimitByKeyLayer, DeadLetterLayer, DedupLayer,
    Degradation, Destination, DrainGuardLayer, Encode, Envelope, Extension, FromMessage,
    HeaderValue, Headers, Json, MarkedError, Message, MessageBuilder, Next, OrderByKeyLayer,
    Outcome, ParkLayer, Properties, Protobuf, RateLimitByKeyLayer, RetryPolicy, RetryRungLayer,
    Router, Shutdown, ShutdownBuilder, ShutdownGuard, Source, Stack, State, Verdict, batch, breaker,
    catch_panic, dead_letter, dedup, drain_guard, extract, fatal, from_fn, handler, keyed, park,
    retry, retry_after, unreadable
});
in_both_crates!(in_batch, ::batch { Batch, BatchOutput, batch });
in_both_crates!(in_breaker, ::breaker { CircuitBreaker, CircuitBreakerLayer });
in_both_crates!(in_dead_letter, ::dead_letter { DeadLetter, DeadLetterLayer, ResponseFuture });
in_both_crates!(in_dedup, ::dedup {
    Claim, Dedup, DedupLayer, DedupStore, MemoryClaim, MemoryStore
});
in_both_crates!(in_drain_guard, ::drain_guard { DrainGuard, DrainGuardLayer, ResponseFuture });
in_both_crates!(in_extract, ::extract { Extension, FromMessage, State });
in_both_crates!(in_from_fn, ::from_fn { FromFn, FromFnLayer, Next, from_fn });
in_both_crates!(in_handler, ::handler {
    Handler, HandlerOutput, HandlerService, ResponseFuture, handler
});
in_both_crates!(in_keyed, ::keyed {
    ConcurrencyLimitByKey, ConcurrencyLimitByKeyLayer, OrderByKey, OrderByKeyLayer, RateLimitByKey,
    RateLimitByKeyLayer
});
in_both_crates!(in_park, ::park { Park, ParkLayer, ResponseFuture });
in_both_crates!(in_retry, ::retry { ResponseFuture, RetryPolicy, RetryRung, RetryRungLayer });

mod only_in_client {
    use tower_rabbitmq::{
        Blocked, Broker, BrokerBuilder, ConnectionRole, Consumer, Error, ErrorKind, Event, Events,
        Exchange, Health, HealthReport, HealthStatus, MemoryBroker, Outgoing, PublishError,
        PublishErrorKind, PublishFault, Publisher, Queue, QueueReport, QueueStatus, Report, Settings,
        Supervisor, Tls, Topology, guide, replay
    };
}
mod only_in_client_guide {
    use tower_rabbitmq::guide::{
        architecture, coming_from, guarantees, layers, lifecycle, operations, performance, publishing,
        replay, retries, testing, writing_a_layer
    };
}
mod only_in_client_replay {
    use tower_rabbitmq::replay::{ Failure, Failures, Filter, Progress, State };
}

mod only_in_postgres {
    use tower_rabbitmq_postgres::{ PgClaim, PgStore, Transaction, migrate, outbox };
}
mod only_in_postgres_outbox {
    use tower_rabbitmq_postgres::outbox::{ Relay, record };
}
