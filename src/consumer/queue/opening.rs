//! What comes before each subscription: learning the queue, refusing one that cannot be consumed
//! safely, and declaring what stands beside it.

use std::sync::Arc;

use tower_rabbitmq_layers::{
    Observation,
    format::{limits::table_size, names},
};

use crate::{
    broker::check_queue_name,
    consumer::{
        Context,
        check::{check_at_start, refused_publishing},
        facts::{QueueFacts, QueueKind},
        settle::make_rung,
    },
    link::declaring::{declare, declare_available},
    topology::{Declaration, rung::inlet_of},
    transport::{Channel, Connection},
    wire::{Error, ErrorKind, Result},
};

pub(super) async fn open_channel(context: &Context, again: bool) -> Result<Box<dyn Channel>> {
    let queue = context.source().queue();
    check_queue_name(queue)?;
    context.side.check_names()?;
    table_size(&context.options.terms.arguments).map_err(Error::invalid)?;

    let connection = &*context.broker.consuming().connected().await?;
    find_queue(context, connection, again).await?;
    if context.options.reject_failures
        && let Some((_, refusal)) = context.broker.restorer().refusals().pop()
    {
        // A copy is confirmed, but a reject is not, and the broker drops one whose route is broken.
        return Err(Error::connection(refusal.context("its rejects may have no route")));
    }
    let facts =
        QueueFacts::learn(connection, queue, context.broker.declared().queue(queue)).await?;
    refuse_unfit_queue(context, &facts)?;
    *context.control.facts.lock() = Arc::new(facts);
    if !again {
        check_at_start(&context.broker, queue, &context.options).await?;
    } else if context.options.check_at_start
        && let Some(refusal) = refused_publishing(&context.broker).await
    {
        // Each subscription could cost a stuck message a return, so it waits for the permission.
        return Err(Error::connection(refusal));
    }
    context.rungs.forget();
    if context.options.declare {
        declare_side_queues(context, connection, again).await.map_err(|error| {
            match error.kind() {
                ErrorKind::AccessRefused => error.context(
                    "grant the permission, or have the side queues made and use `declare(false)`",
                ),
                _ => error,
            }
        })?;
    }

    let mut channel = connection.channel(queue).await?;
    channel.set_terms(context.options.terms.clone());
    Ok(channel)
}

async fn find_queue(context: &Context, connection: &dyn Connection, again: bool) -> Result<()> {
    let queue = context.source().queue();
    let may_have_expired =
        || context.broker.declared().queue(queue).is_some_and(|it| it.expires_soon());
    match connection.find_queue(queue).await {
        Err(missing) if missing.kind() == ErrorKind::NotFound && (again || may_have_expired()) => {
            context.broker.restorer().restore_missing(connection, queue).await?;
            connection.find_queue(queue).await
        }
        found => found,
    }
}

fn refuse_unfit_queue(context: &Context, facts: &QueueFacts) -> Result<()> {
    let terms = &context.options.terms;
    let why = match facts.kind {
        QueueKind::Stream if !terms.arguments.contains_key(names::STREAM_OFFSET) => {
            "it is a stream, in which a consumer keeps no place and would miss what is written while it is away; use `stream::Reader`, or name an `x-stream-offset` with `Consumer::argument`"
        }
        // Such a queue takes an exclusive consumer without complaint, and then takes others too.
        QueueKind::Quorum | QueueKind::Stream if terms.is_exclusive => {
            "only a classic queue can have an exclusive consumer; declare it with a single active consumer"
        }
        _ if facts.drops_at_the_first_return() && context.options.check_at_start => {
            "its delivery limit allows no return and it has no dead-letter exchange, so a restart would drop what the consumer holds; replace it with a queue that has a higher limit"
        }
        _ if context.options.must_be_alone && !terms.is_exclusive && facts.is_known_to_share() => {
            "it has no single active consumer, so two replicas would run one key at once; replace it with a queue that has one"
        }
        _ => return Ok(()),
    };
    Err(Error::invalid(why))
}

/// At every subscription, since a source queue that was made again has lost its bindings.
async fn declare_side_queues(
    context: &Context,
    connection: &dyn Connection,
    again: bool,
) -> Result<()> {
    // Once it has started it holds whatever it cannot copy, and its end would stop all other consumers.
    let unless_bearable = |declared: Result<()>| match declared {
        Err(refusal) if again && refusal.is_permanent() => {
            tracing::warn!(queue = context.source().queue(), %refusal, "going on without it");
            context.source().report(Observation::Trouble(refusal.public_text()));
            Ok(())
        }
        declared => declared,
    };
    let side = context.side_queues();
    let steps = [side.declare_set_aside(), side.declare_return_binding()].concat();
    steps.iter().try_for_each(Declaration::check)?;
    for step in steps {
        unless_bearable(declare_available(connection, &[step]).await)?;
    }
    context.rungs.note_bound();
    open_inlet(context, connection).await?;

    let delays = context.options.rungs.iter().map(|policy| side.rungs_of(policy));
    for delay in delays.collect::<Result<Vec<_>>>()?.concat() {
        unless_bearable(make_rung(context, connection, delay).await.map(drop))?;
    }
    Ok(())
}

/// A login that may not have an inlet does without, and its copies take the queue's name as their key.
async fn open_inlet(context: &Context, connection: &dyn Connection) -> Result<()> {
    let queue = context.source().queue();
    let is_wanted = context.control.facts().may_dead_letter_by_key()
        && !context.side.is_temporary
        && context.side.names.retry_exchange.is_none()
        && connection.can_refuse(queue);
    if !is_wanted {
        context.set_has_inlet(false);
        return Ok(());
    }
    for step in context.side.declare_inlet() {
        match declare(connection, &step).await {
            Err(refusal) if refusal.is_permanent() => {
                context.set_has_inlet(false);
                return Ok(());
            }
            declared => declared?,
        }
    }
    if let Some(answer) = context.broker.outbound().try_publishing(&inlet_of(queue)).await {
        context.set_has_inlet(answer.is_ok());
    }
    Ok(())
}
