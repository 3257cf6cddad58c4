//! What becomes of a plan on a stream. A copy that went back there would reach every reader, and a
//! requeue would reach none. So what would come back runs again in place.

use std::time::Duration;

use tower_rabbitmq_layers::{
    Destination, Message, Outcome, Verdict,
    driver::{Driver, Stage},
    format::names,
    settle::{Plan, Then},
};

use super::{Forward, Halt};
use crate::{
    consumer::{Context, facts::Kind, stream::OnFailure},
    topology::SideQueues,
};

/// A wait in place holds up the stream, so health tells of one that is this long.
const NOTABLE_WAIT: Duration = Duration::from_secs(5);

/// The offset that a stream gave the message. A copy keeps it, so its queue may be no stream.
pub(in crate::consumer) fn offset_of(message: &Message) -> Option<u64> {
    message.properties().headers.get(names::STREAM_OFFSET)?.as_i64()?.try_into().ok()
}

impl Forward {
    /// Leaves a plan that does not lead back to the stream, or halts.
    pub(super) async fn keep_out_of_the_stream(&self, plan: &mut Plan) -> Result<(), Halt> {
        let on_failure = self.context.options.on_stream_failure;
        let copy = match plan.then() {
            Then::Ack => return Ok(()),
            // It has given up its key's turn, so the reader must start over from it.
            Then::HandBack if on_failure.is_some() && self.message.source().is_ordered() => {
                return Ok(());
            }
            Then::HandBack => return Err(self.wait_to_run_again(Plan::REQUEUE_PAUSE).await),
            Then::Republish(copy) => copy,
        };
        if copy.purpose.sets_aside() && on_failure == Some(OnFailure::Stop) {
            return Err(Halt::Stop);
        }
        if !self.leads_back(&copy.destination) {
            return Ok(());
        }
        if copy.purpose.sets_aside() || plan.outcome().verdict() == Verdict::Ack {
            let queue = self.message.source().queue();
            let destination = &copy.destination;
            tracing::warn!(
                queue,
                ?destination,
                "left out a destination that leads back to the stream"
            );
            *plan = Plan::of(plan.outcome().clone().without_destination(), &self.message);
            return Ok(());
        }

        let wait = plan.wait_in_place().unwrap_or(plan.wait().max(Plan::REQUEUE_PAUSE));
        if on_failure.is_some() {
            return Err(self.wait_to_run_again(wait).await);
        }
        // A plain consumer keeps no place, so it would never see the message again after its drain or
        // the consumer timeout.
        if wait <= self.context.options.longest_wait
            && matches!(self.wait_to_run_again(wait).await, Halt::RunInPlace)
        {
            return Err(Halt::RunInPlace);
        }
        let error = self.message.redacted(plan.outcome().error_text());
        let reason = format!("its stream's consumer could not wait to run it again: {error}");
        *plan = Plan::of(Outcome::reject("").into_fatal().with_reason(reason), &self.message);
        Ok(())
    }

    async fn wait_to_run_again(&self, wait: Duration) -> Halt {
        let _notice = (wait >= NOTABLE_WAIT).then(|| {
            let offset = offset_of(&self.message).unwrap_or_default();
            let attempt = self.message.envelope().attempt();
            let reason = format!("offset {offset} waits {wait:.0?} after attempt {attempt}");
            self.message.source().degrade(reason)
        });
        self.pause(wait, Stage::Draining).await.err().unwrap_or(Halt::RunInPlace)
    }

    /// AMQP cannot list bindings. A copy that comes back by one that this process did not declare
    /// arrives by that very route, and so is not copied there a second time.
    fn leads_back(&self, destination: &Destination) -> bool {
        let stream = self.message.source().queue();
        match destination {
            Destination::Queue(queue) => queue == stream,
            Destination::Exchange { name, routing_key } => {
                let key = routing_key.as_deref().unwrap_or(self.message.envelope().routing_key());
                (name.is_empty() && key == stream)
                    || Driver::route_of(&self.message) == (name, key)
                    || self.context.broker.declared().may_route(name, key, stream)
            }
            own => own.leads_back(),
        }
    }
}

impl Context {
    pub(in crate::consumer) fn is_on_a_stream(&self, message: &Message) -> bool {
        match self.control.facts().kind {
            _ if self.options.on_stream_failure.is_some() => true,
            Kind::Unknown => {
                offset_of(message).is_some() && !SideQueues::is_for_set_aside(self.source().queue())
            }
            kind => kind == Kind::Stream,
        }
    }
}
