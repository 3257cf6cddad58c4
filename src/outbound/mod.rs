//! The publishing connection, as publishers and the consumer's forwards share it.
//!
//! The waits that are rare are boxed, since every publish's future would otherwise have room for them.

mod cap;
mod decimals;

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};
use tower_rabbitmq_layers::{HeaderValue, PublishError, format::delay};

pub(crate) use self::cap::Reservation;
use self::{
    cap::{Cap, Permit},
    decimals::Decimals,
};
use crate::{
    link::Link,
    telemetry::{PublishMetrics, RequestMetrics},
    transport::{Confirm, Connection, Outstanding, PublishRequest, Target, Traffic},
    wire::{Content, Error, ErrorKind, direct_reply, refusal::not_sent},
};

/// Forwards have a cap of their own. A prefetch does not bound them, since one that is not confirmed
/// outlives its delivery's channel.
const MOST_OUTSTANDING_FORWARDS: usize = 1000;
/// A broker under an alarm answers no trial publish, and needs its consumers more than ever.
const TRIAL_PATIENCE: Duration = Duration::from_secs(5);
/// A publish that has waited this long for its confirm has been routed, so nothing can overtake it.
const ROUTED_WITHIN: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(crate) confirm_timeout: Duration,
    pub(crate) max_outstanding: usize,
    pub(crate) max_message_size: usize,
}

pub(crate) struct Outbound {
    pub(crate) link: Link,
    /// Calls of a publisher in progress, including those that wait for a permit.
    pub(crate) callers: TaskTracker,
    pub(crate) origin: HeaderValue,
    pub(crate) max_message_size: usize,
    pub(crate) metrics: PublishMetrics,
    /// All of a broker's requesters share these, and so one limit on labels.
    pub(crate) requests: RequestMetrics,
    pub(crate) has_sent_a_delay: AtomicBool,
    decimals: Decimals,
    user_cap: Arc<Cap>,
    forward_cap: Arc<Cap>,
    /// The user's publishes that the transport has. A forward's original is still on its queue.
    unconfirmed: TaskTracker,
    confirm_timeout: Duration,
}

/// Leave to send one message. The transport keeps it until the broker answers or the channel ends.
pub(crate) struct SendPermit {
    permit: Permit,
    traffic: Traffic,
    /// Keeps the broker from closing.
    unconfirmed: Option<TaskTrackerToken>,
    /// Keeps the connection from being replaced.
    in_use: Option<TaskTrackerToken>,
    _held: Box<dyn Send>,
}

impl Outbound {
    pub(crate) fn new(link: Link, service_name: &str, limits: &Limits) -> Self {
        // A closed tracker still hands out tokens, and its `wait` resolves whenever none is left.
        let closed_tracker = || {
            let tracker = TaskTracker::new();
            tracker.close();
            tracker
        };
        Self {
            link,
            callers: closed_tracker(),
            origin: format!("{service_name}@{}", gethostname::gethostname().display()).into(),
            max_message_size: limits.max_message_size,
            metrics: PublishMetrics::default(),
            requests: RequestMetrics::default(),
            has_sent_a_delay: AtomicBool::new(false),
            decimals: Decimals::default(),
            user_cap: Cap::new(limits.max_outstanding),
            forward_cap: Cap::new(MOST_OUTSTANDING_FORWARDS),
            unconfirmed: closed_tracker(),
            confirm_timeout: limits.confirm_timeout,
        }
    }

    pub(crate) fn confirm_timeout(&self) -> Duration {
        self.confirm_timeout
    }

    pub(crate) fn deadline(&self) -> Instant {
        Instant::now() + self.confirm_timeout
    }

    /// Whether the login may publish to `exchange`; `None` if the broker does not say.
    pub(crate) async fn try_publishing(&self, exchange: &str) -> Option<Result<(), Error>> {
        let connection = self.link.current().ok()?;
        tokio::select! {
            biased;
            _ = connection.status().wait_for(|status| status.blocked.clone()) => None,
            answer = timeout(TRIAL_PATIENCE, connection.try_publishing(exchange)) => match answer.ok()? {
                Err(error) if error.kind() != ErrorKind::AccessRefused => None,
                answer => Some(answer),
            },
        }
    }

    /// Sends a copy of a message that is still on its queue, and waits for the confirm. `make` is
    /// given the most bytes that the properties may take, which only a connection knows.
    pub(crate) async fn send<E: From<PublishError>>(
        &self,
        is_mandatory: bool,
        make: impl FnOnce(usize) -> Result<Content, E>,
    ) -> Result<(), E> {
        self.send_holding((), is_mandatory, make).await
    }

    /// As [`send`](Self::send), and keeps `held` for as long as the publish is outstanding. That may be
    /// past the deadline, and after the future is dropped.
    pub(crate) async fn send_holding<E: From<PublishError>>(
        &self,
        held: impl Send + 'static,
        is_mandatory: bool,
        make: impl FnOnce(usize) -> Result<Content, E>,
    ) -> Result<(), E> {
        let confirm = self.start_forward(held, is_mandatory, make).await?;
        Ok(confirm.wait().await?)
    }

    /// As [`send`](Self::send), for a mandatory copy whose confirm counts however late it comes.
    pub(crate) async fn send_patiently<E: From<PublishError>>(
        &self,
        make: impl FnOnce(usize) -> Result<Content, E>,
    ) -> Result<(), E> {
        let confirm = self.start_forward((), true, make).await?;
        Ok(confirm.wait_however_late().await?)
    }

    async fn start_forward<E: From<PublishError>>(
        &self,
        held: impl Send + 'static,
        is_mandatory: bool,
        make: impl FnOnce(usize) -> Result<Content, E>,
    ) -> Result<Confirm, E> {
        let deadline = self.deadline();
        let frame_size = self.connection(deadline).await?.frame_size();
        let content = Arc::new(make(frame_size)?);
        let admission = self.admit(&content, Traffic::Forward, None, deadline).await?;
        let admission = SendPermit { _held: Box::new(held), ..admission };
        Ok(self.submit(content, is_mandatory, admission, deadline).await?)
    }

    /// Waits for room for one of the user's publishes, wherever it will go.
    pub(crate) fn reserve(&self) -> impl Future<Output = Reservation> + Send + Sync + use<> {
        self.user_cap.clone().reserve()
    }

    /// Waits for room for `content`, unless the broker has said that none will come soon.
    pub(crate) async fn admit(
        &self,
        content: &Content,
        traffic: Traffic,
        reservation: Option<Reservation>,
        deadline: Instant,
    ) -> Result<SendPermit, PublishError> {
        let cap = match traffic {
            Traffic::User => &self.user_cap,
            Traffic::Forward => &self.forward_cap,
        };
        let mut acquiring = pin!(cap.acquire(Target::of(content, traffic), reservation));
        let permit = match acquiring.as_mut().now_or_never() {
            Some(permit) => permit,
            None => {
                self.refuse_if_blocked()?;
                Box::pin(timeout_at(deadline, acquiring))
                    .await
                    .map_err(|_| not_sent("too many publishes are waiting for their confirms"))?
            }
        };
        Ok(SendPermit { permit, traffic, unconfirmed: None, in_use: None, _held: Box::new(()) })
    }

    /// Hands `content` to the transport, as soon as there is a connection.
    pub(crate) async fn submit(
        &self,
        content: Arc<Content>,
        is_mandatory: bool,
        mut admission: SendPermit,
        deadline: Instant,
    ) -> Result<Confirm, PublishError> {
        let connection = self.connection(deadline).await?;
        content.check(connection.frame_size())?;
        direct_reply::check(&content, connection.version())?;
        let needs_a_trial = self.decimals.needs_a_trial(&content, &connection);
        admission.in_use = Some(self.link.in_use());
        if admission.traffic == Traffic::User {
            if needs_a_trial {
                let _ = Box::pin(timeout(ROUTED_WITHIN, self.unconfirmed.wait())).await;
            }
            if content.exchange.is_empty() && content.routing_key == delay::QUEUE {
                self.has_sent_a_delay.store(true, Relaxed);
            }
            admission.unconfirmed = Some(self.unconfirmed.token());
        }
        let publish = PublishRequest::new(content, is_mandatory, deadline, Box::new(admission));
        if needs_a_trial {
            return Box::pin(self.decimals.try_out(publish, &self.link, connection, deadline))
                .await;
        }
        connection.publish(publish.0);
        Ok(publish.1)
    }

    pub(crate) async fn close(&self) {
        tokio::join!(self.link.close(), self.decimals.close());
    }

    /// The connection, if it can take a publish before the deadline.
    async fn connection(&self, deadline: Instant) -> Result<Arc<dyn Connection>, PublishError> {
        let connection = match self.link.current() {
            Ok(connection) => connection,
            Err(_) => Box::pin(timeout_at(deadline, self.link.connected()))
                .await
                .unwrap_or_else(|_| self.link.current())
                .map_err(|cause| not_sent(cause.public_text()))?,
        };
        unless_blocked(&*connection)?;
        Ok(connection)
    }

    pub(crate) fn refuse_if_blocked(&self) -> Result<(), PublishError> {
        self.link.current().map_or(Ok(()), |connection| unless_blocked(&*connection))
    }

    pub(crate) async fn all_confirmed(&self) {
        self.callers.wait().await;
        self.unconfirmed.wait().await;
    }

    pub(crate) fn unconfirmed(&self) -> usize {
        self.unconfirmed.len()
    }
}

impl Outstanding for SendPermit {
    fn target(&self) -> Target {
        self.permit.target()
    }

    fn answered(self: Box<Self>) {
        self.permit.release_answered();
    }
}

fn unless_blocked(connection: &dyn Connection) -> Result<(), PublishError> {
    let reason = connection.status().read(|status| status.blocked.clone());
    reason.map_or(Ok(()), |reason| {
        Err(not_sent(format_args!("the broker has blocked this connection: {reason}")))
    })
}
