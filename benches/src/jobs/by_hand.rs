//! The jobs as a careful user writes them on a bare client: the same decoding, envelope and confirms
//! as ours, no task for a message unless its handler waits, and one ack for all that has finished.

use std::{collections::HashMap, pin::pin, sync::Mutex};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;
use tower_rabbitmq::BoxError;
use uuid::Uuid;

use crate::{
    job::{
        DEAD_LETTERS, HANDLERS_WAIT, Job, OUTSTANDING, Order, QUEUE, WAITING_AT_ONCE, Work,
        now_micros,
    },
    meter::Meter,
};

const REPLIES: &str = "bench.replies";

/// A connection with one channel.
pub trait BareClient: Sized {
    type Properties;

    async fn connect(url: &str) -> Result<Self, BoxError>;
    async fn select_confirms(&self) -> Result<(), BoxError>;
    async fn consume(
        &self,
        queue: &str,
        prefetch: u16,
    ) -> Result<impl Stream<Item = Delivery<Self::Properties>>, BoxError>;
    async fn ack_up_to(&self, tag: u64) -> Result<(), BoxError>;
    /// Waits for the confirm.
    async fn publish(
        &self,
        queue: &str,
        body: Vec<u8>,
        properties: Self::Properties,
        is_mandatory: bool,
    ) -> Result<(), BoxError>;

    fn properties(envelope: &Envelope<'_>) -> Self::Properties;
    fn with_error(properties: Self::Properties, error: &str) -> Self::Properties;
    fn correlation_id(properties: &Self::Properties) -> Option<&str>;
    fn reply_to(properties: &Self::Properties) -> Option<&str>;
}

pub struct Delivery<P> {
    pub tag: u64,
    pub properties: P,
    pub body: Vec<u8>,
}

pub struct Envelope<'a> {
    pub id: String,
    pub correlation_id: Option<&'a str>,
    pub reply_to: Option<&'a str>,
    pub first_seen_millis: u64,
}

impl Envelope<'_> {
    pub fn new() -> Self {
        let id = Uuid::new_v4().to_string();
        Self { id, correlation_id: None, reply_to: None, first_seen_millis: now_micros() / 1000 }
    }

    pub fn correlation_id(&self) -> &str {
        self.correlation_id.unwrap_or(&self.id)
    }

    pub fn text_headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let always = [
            ("x-acemq-id", &*self.id),
            ("x-acemq-correlation", self.correlation_id()),
            ("x-acemq-type", QUEUE),
            ("x-acemq-origin", "acemq@host"),
        ];
        always.into_iter().chain(self.reply_to.map(|queue| ("acemq-reply-to", queue)))
    }
}

pub async fn run<C: BareClient>(meter: &'static Meter, url: &str) -> Result<(), BoxError> {
    let job = meter.job;
    let publishing = &C::connect(url).await?;
    publishing.select_confirms().await?;
    match job.work {
        Work::Publish => {
            meter.begin();
            let send = |id| publish_order(publishing, id, job.body_size, Envelope::new());
            let sends = stream::iter(0..job.messages).map(send).buffered(OUTSTANDING);
            sends.map_ok(|()| meter.tick()).try_collect().await
        }
        Work::DeadLetter => {
            let forward = async |delivery: Delivery<C::Properties>| {
                meter.handle(serde_json::from_slice(&delivery.body)?);
                let properties =
                    C::with_error(delivery.properties, "the handler rejected it: no stock");
                publishing.publish(DEAD_LETTERS, delivery.body, properties, true).await?;
                Ok(delivery.tag)
            };
            serve_side_by_side::<C>(job, url, forward).await
        }
        Work::ConsumeAndWait => {
            let consuming = C::connect(url).await?;
            let spawn = |Delivery { tag, body, .. }| {
                let handling = tokio::spawn(async move {
                    let order = serde_json::from_slice(&body)?;
                    tokio::time::sleep(HANDLERS_WAIT).await;
                    meter.handle(order);
                    Ok(tag)
                });
                async { handling.await? }
            };
            let deliveries = consuming.consume(QUEUE, job.prefetch).await?;
            ack_all(&consuming, deliveries.map(spawn).buffered(WAITING_AT_ONCE.into()), job).await
        }
        Work::RequestReply => {
            tokio::try_join!(respond(job, url, publishing), request(meter, url, publishing))?;
            Ok(())
        }
        _ => {
            let consuming = C::connect(url).await?;
            let handled = consuming.consume(QUEUE, job.prefetch).await?.map(|delivery| {
                meter.handle(serde_json::from_slice(&delivery.body)?);
                Ok(delivery.tag)
            });
            ack_all(&consuming, handled, job).await
        }
    }
}

pub async fn publish_order<C: BareClient>(
    client: &C,
    id: usize,
    body_size: usize,
    envelope: Envelope<'_>,
) -> Result<(), BoxError> {
    let body = serde_json::to_vec(&Order::new(id, body_size))?;
    client.publish(QUEUE, body, C::properties(&envelope), true).await
}

/// Half a window at most takes one ack, so that the broker has more to send meanwhile.
async fn ack_all(
    consuming: &impl BareClient,
    finished: impl Stream<Item = Result<u64, BoxError>>,
    job: Job,
) -> Result<(), BoxError> {
    let mut runs = pin!(finished.ready_chunks(usize::from(job.prefetch / 2)));
    while let Some(run) = runs.next().await {
        let last = run.into_iter().try_fold(0, |_, tag| tag)?;
        consuming.ack_up_to(last).await?;
    }
    Err("the deliveries ended".into())
}

async fn serve_side_by_side<C: BareClient>(
    job: Job,
    url: &str,
    work: impl AsyncFn(Delivery<C::Properties>) -> Result<u64, BoxError>,
) -> Result<(), BoxError> {
    let consuming = C::connect(url).await?;
    let deliveries = consuming.consume(QUEUE, job.prefetch).await?;
    let finished = deliveries.map(|delivery| work(delivery)).buffered(job.prefetch.into());
    ack_all(&consuming, finished, job).await
}

async fn respond<C: BareClient>(job: Job, url: &str, publishing: &C) -> Result<(), BoxError> {
    let reply = async |request: Delivery<C::Properties>| {
        let order: Order = serde_json::from_slice(&request.body)?;
        let caller = C::reply_to(&request.properties).ok_or("no reply address")?;
        let envelope =
            Envelope { correlation_id: C::correlation_id(&request.properties), ..Envelope::new() };
        let body = serde_json::to_vec(&order)?;
        publishing.publish(caller, body, C::properties(&envelope), false).await?;
        Ok(request.tag)
    };
    serve_side_by_side::<C>(job, url, reply).await
}

async fn request<C: BareClient>(meter: &Meter, url: &str, publishing: &C) -> Result<(), BoxError> {
    let job = meter.job;
    let calls = Mutex::new(HashMap::<String, oneshot::Sender<Vec<u8>>>::new());
    let consuming = C::connect(url).await?;
    let replies = consuming.consume(REPLIES, job.prefetch).await?.map(|reply| {
        let id = C::correlation_id(&reply.properties).ok_or("no correlation id")?;
        let call = calls.lock().unwrap().remove(id).ok_or("a reply to no call")?;
        let _ = call.send(reply.body);
        Ok(reply.tag)
    });
    let call = async |id| {
        let envelope = Envelope { reply_to: Some(REPLIES), ..Envelope::new() };
        let (answer, reply) = oneshot::channel();
        calls.lock().unwrap().insert(envelope.id.clone(), answer);
        publish_order(publishing, id, job.body_size, envelope).await?;
        meter.handle(serde_json::from_slice(&reply.await?)?);
        Ok::<_, BoxError>(())
    };
    meter.begin();
    let calling = stream::iter(0..job.messages).map(call).buffer_unordered(job.prefetch.into());
    tokio::try_join!(ack_all(&consuming, replies, job), calling.try_collect::<()>())?;
    Ok(())
}
