//! Bodies as their handlers see them, as far as that takes no key and no store.

use std::{
    pin::pin,
    sync::LazyLock,
    task::{Context, Poll, Waker},
};

use tokio::{runtime::Handle, task::block_in_place};
use tower_rabbitmq::{
    Bytes, FromMessage, Message,
    body::{BodyLayer, CompressionLayer},
};

/// The most that RabbitMQ takes by default. A larger body counts as one that cannot be read.
const LARGEST_BODY: usize = 16 << 20;

static DECOMPRESSION: LazyLock<BodyLayer> =
    LazyLock::new(|| BodyLayer::new().compression(CompressionLayer::gzip().max_size(LARGEST_BODY)));

/// `None` if it is encrypted, is in a store, or cannot be decompressed.
pub(crate) fn readable_body(message: &Message) -> Option<Bytes> {
    let mut decoding = pin!(DECOMPRESSION.decode(message.clone()));
    // A filter cannot wait. Only a large body has to, since it is unpacked on another thread.
    let decoded = match decoding.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(decoded) => decoded,
        Poll::Pending => block_in_place(|| Handle::current().block_on(decoding)),
    };
    Bytes::from_message(&decoded.ok()?, &()).ok()
}

/// Of the body as it is stored.
pub(crate) fn body_hash(message: &Message) -> String {
    format!("{:08x}", tower_rabbitmq_layers::format::hash_of(0, &[message.body()]) >> 96)
}
