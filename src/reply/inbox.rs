//! One reply queue, and the calls that wait for a reply in it.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tower_rabbitmq_layers::{
    HeaderValue, Message, Outgoing,
    format::{names, new_id},
};

use super::{RequestError, RequestErrorKind};
use crate::{telemetry::DroppedReply, watched::Watched, wire::Error};

type Answer = Result<Message, RequestError>;

pub(super) struct Inbox {
    queue: String,
    /// By correlation id.
    waiting: Mutex<HashMap<String, oneshot::Sender<Answer>>>,
    lost: Watched<Option<Error>>,
}

/// A call's place in an [`Inbox`]. Dropping it frees the place.
pub(super) struct Slot {
    inbox: Arc<Inbox>,
    correlation_id: String,
    answer: oneshot::Receiver<Answer>,
}

impl Inbox {
    pub(super) fn new(queue: String) -> Arc<Self> {
        Arc::new(Self { queue, waiting: Mutex::default(), lost: Watched::new(None) })
    }

    pub(super) fn queue(&self) -> &str {
        &self.queue
    }

    /// A call takes its slot before it publishes, since the reply may overtake the confirm.
    pub(super) fn take_slot(self: Arc<Self>) -> Slot {
        let correlation_id = new_id().to_string();
        let (sender, answer) = oneshot::channel();
        self.waiting.lock().insert(correlation_id.clone(), sender);
        Slot { inbox: self, correlation_id, answer }
    }

    /// Hands `reply` to its call. `defect` is what could not be read of its properties.
    pub(super) fn deliver(
        &self,
        reply: Message,
        defect: Option<String>,
    ) -> Result<(), DroppedReply> {
        // AceMQ echoes the header and others the property. Either may fill the other with its own id.
        let properties = reply.properties();
        let header = properties.headers.text(names::CORRELATION);
        let ids = [header, properties.correlation_id.as_deref()];
        if ids == [None, None] {
            return Err(DroppedReply::Uncorrelated);
        }
        let call = ids.into_iter().flatten().find_map(|id| self.waiting.lock().remove(id));
        let answer = match (error_of(&reply), defect) {
            (Some(error), _) => Err(RequestError::new(RequestErrorKind::Failed, error)),
            (None, Some(defect)) => Err(RequestError::new(RequestErrorKind::Undecodable, defect)),
            (None, None) => Ok(reply),
        };
        call.and_then(|call| call.send(answer).ok()).ok_or(DroppedReply::Unawaited)
    }

    /// Fails the calls that wait, and any that takes a slot later.
    pub(super) fn lose(&self, cause: Error) {
        self.lost.update(|lost| *lost = Some(cause));
    }
}

impl Slot {
    /// Makes `request` ask for its reply here, in the ways of both AceMQ and plain AMQP.
    pub(super) fn mark(&self, request: &mut Outgoing) {
        let properties = request.properties_mut();
        properties.headers.insert(names::REPLY_TO, self.inbox.queue());
        properties.headers.insert(names::CORRELATION, self.correlation_id.as_str());
        properties.reply_to = Some(self.inbox.queue.clone());
        properties.correlation_id = Some(self.correlation_id.clone());
    }

    /// Dropping the future has no effect.
    pub(super) async fn answer(&mut self) -> Answer {
        tokio::select! {
            biased;
            Ok(answer) = &mut self.answer => answer,
            cause = self.inbox.lost.wait_for(Option::clone) => {
                Err(RequestError::new(RequestErrorKind::ConnectionLost, cause))
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.inbox.waiting.lock().remove(&self.correlation_id);
    }
}

/// The responder's failure. An empty one is none, as AceMQ's Python library reads it.
fn error_of(reply: &Message) -> Option<String> {
    match reply.properties().headers.get(names::REPLY_ERROR)? {
        HeaderValue::Void => None,
        HeaderValue::String(text) | HeaderValue::Bytes(text) => {
            (!text.is_empty()).then(|| String::from_utf8_lossy(text).into_owned())
        }
        other => Some(format!("{other:?}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_slot_leaves_nothing_behind() {
        let inbox = Inbox::new("replies".to_owned());
        let slot = inbox.clone().take_slot();
        assert_eq!(inbox.waiting.lock().len(), 1);
        drop(slot);
        assert!(inbox.waiting.lock().is_empty());
    }
}
