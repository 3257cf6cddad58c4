//! gzip and zstd, by `content_encoding`.

mod algorithm;
mod encodings;

use std::{num::NonZero, sync::Arc};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::Semaphore;
use tower::Layer;

use self::{algorithm::Algorithm, encodings::Encodings};
use super::{
    Body, BodyError, BodyErrorKind, BodyLayer, DEFAULT_MAX_SIZE,
    blocking::{SMALL, by_size, on_a_thread},
    form,
    steps::{Codec, Coding},
};
use crate::{Message, Outgoing, format::names};

/// Each may unpack to the limit, so their number bounds the work that one message can cause.
const MOST_COMPRESSIONS: usize = 2;

/// Compresses what goes out, and names that in `content_encoding`. It reads both gzip and zstd,
/// whichever it writes. A body with another encoding, or with none, passes as it is.
///
/// To use it with encryption or a claim check, put them in one [`BodyLayer`].
///
/// ```
/// # use tower_rabbitmq_layers::body::CompressionLayer;
/// let compression = CompressionLayer::zstd().min_size(4096).max_size(8 << 20);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CompressionLayer {
    algorithm: Algorithm,
    min_size: usize,
    max_size: usize,
    /// One for each core. More at a time would be no faster, and each may take `max_size` bytes.
    turns: Arc<Semaphore>,
}

impl CompressionLayer {
    /// Writes gzip, which every language reads.
    pub fn gzip() -> Self {
        Self::writing(Algorithm::Gzip)
    }

    /// Writes zstd, which is faster.
    pub fn zstd() -> Self {
        Self::writing(Algorithm::Zstd)
    }

    fn writing(algorithm: Algorithm) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let turns = Arc::new(Semaphore::new(cores));
        Self { algorithm, min_size: 1024, max_size: DEFAULT_MAX_SIZE, turns }
    }

    /// Leaves a body of fewer bytes than this as it is; 1,024 by default. So is one that would not shrink.
    pub fn min_size(mut self, bytes: usize) -> Self {
        self.min_size = bytes;
        self
    }

    /// The most bytes that a body may decompress to; 64 MiB by default. Reading stops there. A
    /// larger body is not compressed either, but refused, since its readers would park it.
    pub fn max_size(mut self, bytes: usize) -> Self {
        self.max_size = bytes;
        self
    }

    async fn compress(&self, outgoing: &mut Outgoing) -> Result<(), BodyError> {
        let encodings = Encodings::of(outgoing.properties());
        let body = outgoing.body().clone();
        let size = body.len();
        if size < self.min_size || !encodings.compressions.is_empty() {
            return Ok(());
        }
        if size > self.max_size {
            let what = format!("the body, at {size} bytes,");
            return Err(BodyError::too_large(&what, self.max_size, "CompressionLayer"));
        }
        let algorithm = self.algorithm;
        let compressed = by_size(size, move || algorithm.compress(&body)).await;
        // With memory on both sides it can hardly fail, and the body is readable as it is.
        if let Some(compressed) = compressed.ok().filter(|compressed| compressed.len() < size) {
            outgoing.set_body(compressed);
            outgoing.properties_mut().content_encoding = Some(encodings.with(algorithm));
        }
        Ok(())
    }

    async fn decompress(&self, message: &mut Message) -> Result<(), BodyError> {
        let mut encodings = Encodings::of(message.properties());
        let by_celery = encodings::of_celery(message);
        encodings.compressions.extend(by_celery);
        if encodings.compressions.is_empty() {
            return Ok(());
        }
        if encodings.compressions.len() > MOST_COMPRESSIONS {
            let detail = format!("the body is compressed more than {MOST_COMPRESSIONS} times");
            return Err(BodyError::new(BodyErrorKind::Malformed, detail));
        }
        let mut body = message.body().clone();
        while let Some(&named) = encodings.compressions.first() {
            let outermost =
                encodings.take_outermost(&body).ok_or_else(|| mismatch(named, &body))?;
            body = self.unpack(outermost, body).await?.into();
        }
        message.set_body(body);
        if by_celery.is_some() {
            message.properties_mut().headers.remove(names::CELERY_COMPRESSION);
        }
        message.properties_mut().content_encoding = encodings.rest();
        Ok(())
    }

    async fn unpack(&self, algorithm: Algorithm, body: Bytes) -> Result<Vec<u8>, BodyError> {
        let limit = self.max_size;
        // A small body may unpack to a large one, which only trying can show.
        if body.len() <= SMALL {
            match algorithm.decompress(&body, limit.min(SMALL), limit) {
                Err(error) if error.kind() == BodyErrorKind::TooLarge && limit > SMALL => {}
                done => return done,
            }
        }
        let turn = self.turns.clone().acquire_owned().await;
        on_a_thread(move || {
            let _turn = turn;
            algorithm.decompress(&body, limit, limit)
        })
        .await
    }
}

fn mismatch(named: Algorithm, body: &[u8]) -> BodyError {
    let name = named.name();
    match form::missing_layer(body) {
        Some(hint) => {
            BodyError::new(BodyErrorKind::WrongOrder, format!("{name} cannot be undone: {hint}"))
        }
        None => {
            let detail = format!("its content_encoding says {name}, but the body is not {name}");
            BodyError::new(BodyErrorKind::Malformed, detail)
        }
    }
}

impl Codec for CompressionLayer {
    fn encode<'a>(&'a self, outgoing: &'a mut Outgoing) -> Coding<'a> {
        self.compress(outgoing).boxed()
    }

    fn decode<'a>(&'a self, message: &'a mut Message) -> Coding<'a> {
        self.decompress(message).boxed()
    }
}

impl<S> Layer<S> for CompressionLayer {
    type Service = Body<S>;

    fn layer(&self, inner: S) -> Body<S> {
        BodyLayer::new().compression(self.clone()).layer(inner)
    }
}
