//! What a worker declares: its queue or its partitions, and their bindings.

use tower_rabbitmq_layers::RetryPolicy;

use crate::{
    broker::Broker,
    link::inspect::found_type,
    topology::{Binding, Exchange, Partitions, Queue, Topology},
    wire::{Error, ErrorKind, Result},
};

pub(super) struct OwnTopology {
    pub(super) queue: Queue,
    /// Whether a queue that exists will do, whatever it is like.
    is_plain_name: bool,
    /// Each is an exchange and a key.
    pub(super) bindings: Vec<(String, String)>,
}

impl OwnTopology {
    pub(super) fn of(queue: Queue) -> Self {
        Self { is_plain_name: queue == Queue::from(queue.name()), queue, bindings: Vec::new() }
    }

    pub(super) fn name(&self) -> &str {
        self.queue.name()
    }

    pub(super) fn bind(&mut self, exchange: String, key: String) {
        self.bindings.push((exchange, key));
    }

    pub(super) fn for_one_consumer(self) -> Self {
        Self { queue: self.queue.single_active_consumer(), ..self }
    }

    pub(super) async fn declare(
        &self,
        broker: &Broker,
        policy: &RetryPolicy,
        partitions: Option<Partitions>,
    ) -> Result<()> {
        match &partitions {
            Some(partitions) => self.declare_partitions(broker, partitions).await?,
            None => self.declare_queue(broker, policy).await?,
        }
        for (exchange, key) in &self.bindings {
            let binding = match partitions {
                Some(_) => Binding::exchange(self.name(), exchange),
                None => Binding::queue(self.name(), exchange),
            };
            bind(broker, binding.key(key), exchange, key).await?;
        }
        Ok(())
    }

    /// For a worker that declares nothing. Its consumer checks the rest.
    pub(super) async fn check(
        &self,
        broker: &Broker,
        partitions: Option<Partitions>,
    ) -> Result<()> {
        if !self.bindings.is_empty() {
            return Err(Error::invalid(
                "with `declare(false)` it cannot bind; have the binding made, and leave out `bind`",
            ));
        }
        let Some(wanted) = partitions else { return Ok(()) };
        self.refuse_a_whole_queue(broker).await?;
        match broker.find_partitions(self.name()).await?.map(|found| found.count()) {
            Some(found) if found != wanted.count() => Err(wanted.has_another_number()),
            _ => Ok(()),
        }
    }

    /// Where this makes no side queues, the consumer does.
    async fn declare_queue(&self, broker: &Broker, policy: &RetryPolicy) -> Result<()> {
        if let Some(found) = broker.find_partitions(self.name()).await? {
            let text = format_args!(
                "{:?} has partitions; add `partitions({})`",
                self.name(),
                found.count()
            );
            return Err(Error::new(ErrorKind::Conflict, text));
        }
        if self.queue.needs_a_dead_letter_route() {
            let work_queue = Topology::new().replicated_work_queue(self.queue.clone(), policy);
            match broker.declare(work_queue).await {
                Err(refusal) if is_anothers(&refusal) => {}
                declared => return declared,
            }
        }
        if self.is_plain_name && broker.has_queue(self.name()).await? {
            return Ok(());
        }
        broker.declare(Topology::new().queue(self.queue.clone())).await
    }

    async fn declare_partitions(&self, broker: &Broker, partitions: &Partitions) -> Result<()> {
        if self.bindings.iter().any(|(exchange, _)| exchange == self.name()) {
            return Err(Error::invalid(
                "the partitions are behind an exchange of the worker's name, so it cannot bind to one of that name; give the worker another",
            ));
        }
        self.refuse_a_whole_queue(broker).await?;
        let topology = Topology::new().partitioned_queue(self.queue.clone(), partitions.count());
        broker.declare(topology).await.map_err(|refusal| partitions.explain(refusal))
    }

    /// Its messages, and those that its bindings still bring, would wait there unseen.
    async fn refuse_a_whole_queue(&self, broker: &Broker) -> Result<()> {
        if !broker.is_seen_to_have(self.name()).await? {
            return Ok(());
        }
        let text = format_args!(
            "{:?} exists as one queue, which its partitions would leave unconsumed; let it run empty and delete it, or take another name",
            self.name()
        );
        Err(Error::new(ErrorKind::Conflict, text))
    }
}

/// The exchange is declared in the same call, so that the broker forgets it with the binding.
async fn bind(broker: &Broker, binding: Binding, exchange: &str, key: &str) -> Result<()> {
    let wanted =
        if key.is_empty() { Exchange::fanout(exchange) } else { Exchange::topic(exchange) };
    let is_pattern = key.split('.').any(|word| ["*", "#"].contains(&word));
    let bound = Topology::new().binding(binding);
    match broker.declare(bound.clone().exchange(wanted)).await {
        Err(refusal) if is_pattern && found_type(&refusal).as_deref() == Some("direct") => {
            let why = format_args!("a direct exchange would match {key:?} letter by letter");
            Err(refusal.context(why))
        }
        Err(refusal) if is_anothers(&refusal) => broker.declare(bound).await,
        declared => declared,
    }
}

fn is_anothers(refusal: &Error) -> bool {
    matches!(refusal.kind(), ErrorKind::Conflict | ErrorKind::AccessRefused)
}
