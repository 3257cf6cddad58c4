//! What comes before each subscription: learning the queue, refusing one that cannot be consumed
//! safely, and declaring what stands beside it.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use tower_rabbitmq_layers::format::{limits::table_size, names};

use super::{
    Context,
    check::{check_at_start, refused_publishing},
    facts::{Kind, QueueFacts},
};
use crate::{
    broker::check_queue_name,
    link::declared::{declare, declare_available},
    topology::{Declaration, SideQueues, rung::inlet_of},
    transport::{Channel, Connection},
    wire::{Error, ErrorKind, Result},
};

impl Context {
    pub(super) async fn open_channel(&self, again: bool) -> Result<Box<dyn Channel>> {
        let queue = self.source().queue();
        check_queue_name(queue)?;
        self.side.check_names()?;
        table_size(&self.options.terms.arguments).map_err(Error::invalid)?;

        let connection = &*self.broker.consuming().connected().await?;
        self.find_queue(connection, again).await?;
        let facts =
            QueueFacts::learn(connection, queue, self.broker.declared().queue(queue)).await?;
        self.refuse_unfit_queue(&facts)?;
        *self.control.facts.lock() = Arc::new(facts);
        if !again {
            check_at_start(&self.broker, queue, &self.options).await?;
        } else if self.options.check_at_start
            && let Some(refusal) = refused_publishing(&self.broker).await
        {
            // Each subscription could cost a stuck message a return, so it waits for the permission.
            return Err(Error::connection(refusal));
        }
        self.rungs.forget();
        if self.options.declare {
            self.declare_side_queues(connection).await.map_err(|error| match error.kind() {
                ErrorKind::AccessRefused => error.context(
                    "grant the permission, or have the side queues made and use `declare(false)`",
                ),
                _ => error,
            })?;
        }

        let mut channel = connection.channel(queue).await?;
        channel.set_terms(self.options.terms.clone());
        Ok(channel)
    }

    async fn find_queue(&self, connection: &dyn Connection, again: bool) -> Result<()> {
        let queue = self.source().queue();
        let may_have_expired =
            || self.broker.declared().queue(queue).is_some_and(|it| it.expires_soon());
        match connection.queue_status(queue).await {
            Err(missing)
                if missing.kind() == ErrorKind::NotFound && (again || may_have_expired()) =>
            {
                self.broker.declared().restore(connection).await?;
                connection.queue_status(queue).await
            }
            found => found,
        }
        .map(drop)
    }

    fn refuse_unfit_queue(&self, facts: &QueueFacts) -> Result<()> {
        let terms = &self.options.terms;
        let why = match facts.kind {
            Kind::Stream if !terms.arguments.contains_key(names::STREAM_OFFSET) => {
                "it is a stream, in which a consumer keeps no place and would miss what is written while it is away; use `stream::Reader`, or name an `x-stream-offset` with `Consumer::argument`"
            }
            // Such a queue takes an exclusive consumer without complaint, and then takes others too.
            Kind::Quorum | Kind::Stream if terms.is_exclusive => {
                "only a classic queue can have an exclusive consumer; declare it with a single active consumer"
            }
            _ if facts.drops_at_the_first_return() && self.options.check_at_start => {
                "its delivery limit allows no return and it has no dead-letter exchange, so a restart would drop what the consumer holds; replace it with a queue that has a higher limit"
            }
            _ if self.options.must_be_alone && !terms.is_exclusive && facts.is_known_to_share() => {
                "it has no single active consumer, so two replicas would run one key at once; replace it with a queue that has one"
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(why))
    }

    /// At every subscription, since a source queue that was made again has lost its bindings.
    async fn declare_side_queues(&self, connection: &dyn Connection) -> Result<()> {
        let side = self.side_queues();
        let steps = [side.declare_set_aside(), side.declare_return_binding()].concat();
        steps.iter().try_for_each(Declaration::check)?;
        declare_available(connection, &steps).await?;
        self.rungs.note_bound();
        self.open_inlet(connection).await?;

        let delays = self.options.rungs.iter().map(|policy| side.rungs_of(policy));
        for delay in delays.collect::<Result<Vec<_>>>()?.concat() {
            self.make_rung(connection, delay).await?;
        }
        Ok(())
    }

    /// A login that may not have an inlet does without, and its copies take the queue's name as their key.
    async fn open_inlet(&self, connection: &dyn Connection) -> Result<()> {
        let queue = self.source().queue();
        let is_wanted = self.control.facts().may_dead_letter_by_key()
            && !self.side.is_temporary
            && self.side.names.retry_exchange.is_none()
            && connection.can_refuse(queue);
        if !is_wanted {
            self.has_inlet.store(false, Relaxed);
            return Ok(());
        }
        for step in self.side.declare_inlet() {
            match declare(connection, &step).await {
                Err(refusal) if refusal.is_permanent() => {
                    self.has_inlet.store(false, Relaxed);
                    return Ok(());
                }
                declared => declared?,
            }
        }
        if let Some(answer) = self.broker.outbound().try_publishing(&inlet_of(queue)).await {
            self.has_inlet.store(answer.is_ok(), Relaxed);
        }
        Ok(())
    }

    /// The side queues that suit what is now known of the queue.
    pub(super) fn side_queues(&self) -> SideQueues {
        let side = self.side.clone();
        let is_ours_to_choose =
            !side.is_shared && self.broker.declared().queue(&side.dead_letter()).is_none();
        SideQueues {
            replicated: side.replicated
                || (is_ours_to_choose && self.control.facts().is_replicated()),
            keeps_keys: self.has_inlet.load(Relaxed),
            ..side
        }
    }
}
