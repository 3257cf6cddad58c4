use std::{future::ready, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::Instant;

use super::{
    Access, MemoryBroker, Version,
    publishing::Unconfirmed,
    record::{BrokerEvent, CloseCause},
    state::VirtualHost,
};
use crate::{
    credentials::Credentials,
    secret::Secret,
    topology::{Declaration, QueueStatus, Removal},
    transport::{Channel, Config, Connection, ConnectionRole, PublishRequest, Status, Transport},
    watched::Watched,
    wire::{Error, ErrorKind, Result, refusal},
};

/// RabbitMQ's default.
const FRAME_SIZE: usize = 131_072;
/// How long RabbitMQ waits for the node of a classic queue.
const DEAD_NODE_WAIT: Duration = Duration::from_secs(63);

pub(super) struct ConnectionState {
    pub(super) client: u64,
    pub(super) status: Arc<Watched<Status>>,
}

/// One [`Broker`](crate::Broker)'s way in.
pub(crate) struct Client {
    broker: MemoryBroker,
    id: u64,
    password: Option<Secret>,
    /// Only its name: a memory broker has one set of queues.
    virtual_host: String,
}

impl MemoryBroker {
    pub(crate) fn client(&self, config: &Config) -> Client {
        let id = self.change(|state| {
            let id = state.clients_made;
            state.clients_made += 1;
            state.clients.insert(id, config.name.clone());
            id
        });
        let virtual_host = config.virtual_host.clone().unwrap_or_else(|| "/".to_owned());
        Client { broker: self.clone(), id, password: config.password.clone(), virtual_host }
    }
}

impl Transport for Client {
    fn virtual_host(&self) -> &str {
        &self.virtual_host
    }

    fn connect<'a>(
        &'a self,
        role: ConnectionRole,
        credentials: Option<&'a Credentials>,
    ) -> BoxFuture<'a, Result<Arc<dyn Connection>>> {
        let password = credentials.map(|it| &it.secret).or(self.password.as_ref());
        let connection = self.broker.change(|state| {
            if state.faults.unreachable
                || state.faults.is_stopped
                || !state.clients.contains_key(&self.id)
            {
                return Err(Error::connection(format_args!(
                    "cannot reach {}: connection refused",
                    self.broker.url()
                )));
            }
            if state.faults.refuses_logins || !state.accepts_password(password) {
                return Err(Error::new(
                    ErrorKind::AccessRefused,
                    "ACCESS_REFUSED - Login was refused",
                ));
            }
            let id = state.next_id();
            let version = state.faults.version.into();
            let status = Arc::new(Watched::new(Status { version, ..Status::default() }));
            state
                .connections
                .insert(id, ConnectionState { client: self.id, status: status.clone() });
            let client = &state.clients[&self.id];
            state.record.add(|| BrokerEvent::Connected {
                connection: id,
                role,
                client: client.clone(),
            });
            Ok(Arc::new(MemoryConnection { broker: self.broker.clone(), id, status }) as _)
        });
        ready(connection).boxed()
    }
}

struct MemoryConnection {
    broker: MemoryBroker,
    id: u64,
    status: Arc<Watched<Status>>,
}

impl MemoryConnection {
    fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut VirtualHost) -> Result<T>,
    ) -> BoxFuture<'static, Result<T>> {
        ready(self.broker.change(|state| self.lost().map_or_else(|| call(state), Err))).boxed()
    }

    /// This is no change, so it wakes nobody who waits for one.
    fn look_at(&self, queue: &str) -> Result<QueueStatus> {
        self.lost().map_or(Ok(()), Err)?;
        self.broker.0.state.read(|state| {
            if state.faults.version == Version::V4_3 {
                let check = |access| state.check_access(access, queue);
                check(Access::Read).or(check(Access::Write)).or(check(Access::Configure))?;
            }
            state.check_lock(queue, self.id)?;
            let queue = state.find_queue(queue)?;
            Ok(match &queue.log {
                // RabbitMQ does not count a stream's consumers here.
                Some(log) => QueueStatus { messages: log.entries().count() as u32, consumers: 0 },
                // Nor those that stand by on a quorum queue.
                None if queue.declared.is_quorum() && queue.has_single_active_consumer() => {
                    QueueStatus {
                        messages: queue.ready.len() as u32,
                        consumers: (!queue.consumers.is_empty()).into(),
                    }
                }
                None => QueueStatus {
                    messages: queue.ready.len() as u32,
                    consumers: queue.consumers.len() as u32,
                },
            })
        })
    }

    fn lost(&self) -> Option<Error> {
        self.status.read(|status| status.lost.clone())
    }

    fn release(&self) {
        self.broker.change(|state| {
            state.close_connection(
                self.id,
                CloseCause::Client,
                &Error::connection("the connection is closed"),
            )
        });
    }
}

impl Connection for MemoryConnection {
    fn status(&self) -> &Watched<Status> {
        &self.status
    }

    fn frame_size(&self) -> usize {
        FRAME_SIZE
    }

    fn declare<'a>(&'a self, step: &'a Declaration) -> BoxFuture<'a, Result<()>> {
        self.call(|state| {
            state.check_may_declare(step, self.id)?;
            if state.faults.is_metadata_stalled && matches!(step, Declaration::Binding(_)) {
                let lost =
                    Error::connection("INTERNAL_ERROR - Could not add binding due to timeout");
                state.close_connection(self.id, CloseCause::ConnectionCut, &lost);
                return Err(lost);
            }
            if state.faults.version == Version::V4_3
                && matches!(step, Declaration::Queue(queue) if queue.is_transient())
            {
                let words = "INTERNAL_ERROR - Feature `transient_nonexcl_queues` is deprecated";
                let lost = Error::connection(words);
                state.close_connection(self.id, CloseCause::ConnectionCut, &lost);
                return Err(refusal::transient_queue(words));
            }
            state.declare(step, self.id)
        })
    }

    fn remove<'a>(&'a self, removal: &'a Removal) -> BoxFuture<'a, Result<u32>> {
        self.call(|state| {
            state.check_may_remove(removal, self.id)?;
            state.remove(removal)
        })
    }

    fn find_queue<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<()>> {
        ready(self.look_at(queue).map(drop)).boxed()
    }

    fn queue_status<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<QueueStatus>> {
        match (self.look_at(queue), self.broker.0.state.read(|state| state.check_node(queue))) {
            (Ok(_), Err(refusal)) => {
                tokio::time::sleep(DEAD_NODE_WAIT).map(|()| Err(refusal)).boxed()
            }
            (status, _) => ready(status).boxed(),
        }
    }

    fn find_exchange<'a>(&'a self, exchange: &'a str) -> BoxFuture<'a, Result<()>> {
        self.call(|state| state.find_exchange(exchange))
    }

    fn try_publishing<'a>(&'a self, exchange: &'a str) -> BoxFuture<'a, Result<()>> {
        self.call(|state| state.check_access(Access::Write, exchange))
    }

    fn is_classic<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<bool>> {
        self.call(|state| Ok(state.queue(queue)?.declared.is_classic()))
    }

    fn is_stream<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<bool>> {
        self.call(|state| {
            state.check_access(Access::Read, queue)?;
            Ok(state.queue(queue)?.declared.is_stream())
        })
    }

    fn update_secret<'a>(&'a self, secret: &'a Secret) -> BoxFuture<'a, Result<()>> {
        let update = |state: &mut VirtualHost| {
            if state.accepts_password(Some(secret)) {
                return Ok(());
            }
            let words = "NOT_ALLOWED - New secret was refused by one of the backends";
            state.close_connection(self.id, CloseCause::ConnectionCut, &Error::connection(words));
            Err(Error::new(ErrorKind::AccessRefused, words))
        };
        async move {
            self.ping().await?;
            self.call(update).await
        }
        .boxed()
    }

    fn ping(&self) -> BoxFuture<'_, Result<()>> {
        async {
            tokio::time::sleep(self.broker.0.state.read(|state| state.faults.confirm_delay)).await;
            let answer = |status: &Status| {
                status.lost.clone().map(Err).or(status.blocked.is_none().then_some(Ok(())))
            };
            self.status.wait_for(answer).await
        }
        .boxed()
    }

    fn channel<'a>(&'a self, queue: &'a str) -> BoxFuture<'a, Result<Box<dyn Channel>>> {
        self.call(|state| {
            let open = || state.channels.values().filter(|it| it.connection == self.id).count();
            if state.faults.max_channels.is_some_and(|most| open() >= most) {
                let lost = Error::connection("NOT_ALLOWED - user limit of channels is reached");
                state.close_connection(self.id, CloseCause::ConnectionCut, &lost);
                return Err(lost);
            }
            Ok(Box::new(state.open_channel(&self.broker, self.id, queue)) as _)
        })
    }

    fn publish(&self, request: PublishRequest) {
        self.broker.change(|state| {
            if let Some(cause) = self.lost() {
                return request.answer(Err(refusal::before_sending(&cause)));
            }
            // As on RabbitMQ, a connection learns of an alarm only by publishing.
            if let Some(reason) = &state.faults.blocked {
                self.status.update(|status| status.blocked = Some(reason.clone()));
                state.record.add(|| BrokerEvent::Blocked { connection: self.id });
            }
            let number = state.next_id();
            state.record.add_publish(number, self.id, &request);
            if state.crashes_a_stream(&request.content) {
                state.record.add(|| BrokerEvent::Abandoned { publish: number });
                let lost = Error::connection("INTERNAL_ERROR");
                return state.close_connection(self.id, CloseCause::ConnectionCut, &lost);
            }
            let due = Instant::now() + state.faults.confirm_delay;
            state.unconfirmed.push_back(Unconfirmed { number, connection: self.id, due, request });
        });
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        async { self.release() }.boxed()
    }
}

impl Drop for MemoryConnection {
    fn drop(&mut self) {
        self.release();
    }
}
