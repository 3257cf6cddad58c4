//! The numbers of AMQP 0-9-1 that reading and writing share.

pub(super) use tower_rabbitmq_layers::format::limits::FRAME_OVERHEAD;

pub(super) const METHOD: u8 = 1;
pub(super) const CONTENT_HEADER: u8 = 2;
pub(super) const BODY: u8 = 3;
pub(super) const HEARTBEAT: u8 = 8;

/// The bytes of a frame's type, channel and size.
pub(super) const FRAME_HEAD: usize = FRAME_OVERHEAD - 1;
pub(super) const FRAME_END: u8 = 0xCE;
pub(super) const HEARTBEAT_FRAME: [u8; FRAME_OVERHEAD] = [HEARTBEAT, 0, 0, 0, 0, 0, 0, FRAME_END];

/// A class, and a method of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct MethodId(pub(super) u16, pub(super) u16);

pub(super) const CONNECTION_START: MethodId = MethodId(10, 10);
pub(super) const CONNECTION_CLOSE: MethodId = MethodId(10, 50);
pub(super) const CONNECTION_BLOCKED: MethodId = MethodId(10, 60);
pub(super) const CONNECTION_UNBLOCKED: MethodId = MethodId(10, 61);
pub(super) const CHANNEL_OPEN: MethodId = MethodId(20, 10);
pub(super) const CHANNEL_OPEN_OK: MethodId = MethodId(20, 11);
pub(super) const CHANNEL_CLOSE: MethodId = MethodId(20, 40);
pub(super) const CHANNEL_CLOSE_OK: MethodId = MethodId(20, 41);
pub(super) const EXCHANGE_DECLARE: MethodId = MethodId(40, 10);
pub(super) const EXCHANGE_DELETE: MethodId = MethodId(40, 20);
pub(super) const EXCHANGE_BIND: MethodId = MethodId(40, 30);
pub(super) const EXCHANGE_UNBIND: MethodId = MethodId(40, 40);
pub(super) const QUEUE_DECLARE: MethodId = MethodId(50, 10);
pub(super) const QUEUE_DECLARE_OK: MethodId = MethodId(50, 11);
pub(super) const QUEUE_BIND: MethodId = MethodId(50, 20);
pub(super) const QUEUE_PURGE: MethodId = MethodId(50, 30);
pub(super) const QUEUE_PURGE_OK: MethodId = MethodId(50, 31);
pub(super) const QUEUE_DELETE: MethodId = MethodId(50, 40);
pub(super) const QUEUE_DELETE_OK: MethodId = MethodId(50, 41);
pub(super) const QUEUE_UNBIND: MethodId = MethodId(50, 50);
pub(super) const BASIC_QOS: MethodId = MethodId(60, 10);
pub(super) const BASIC_QOS_OK: MethodId = MethodId(60, 11);
pub(super) const BASIC_CONSUME: MethodId = MethodId(60, 20);
pub(super) const BASIC_CONSUME_OK: MethodId = MethodId(60, 21);
pub(super) const BASIC_CANCEL: MethodId = MethodId(60, 30);
pub(super) const BASIC_CANCEL_OK: MethodId = MethodId(60, 31);
pub(super) const BASIC_PUBLISH: MethodId = MethodId(60, 40);
pub(super) const BASIC_RETURN: MethodId = MethodId(60, 50);
pub(super) const BASIC_DELIVER: MethodId = MethodId(60, 60);
pub(super) const BASIC_ACK: MethodId = MethodId(60, 80);
pub(super) const BASIC_NACK: MethodId = MethodId(60, 120);
pub(super) const CONFIRM_SELECT: MethodId = MethodId(85, 10);
pub(super) const CONFIRM_SELECT_OK: MethodId = MethodId(85, 11);
pub(super) const TX_SELECT: MethodId = MethodId(90, 10);
pub(super) const TX_SELECT_OK: MethodId = MethodId(90, 11);
pub(super) const TX_COMMIT: MethodId = MethodId(90, 20);
pub(super) const TX_ROLLBACK: MethodId = MethodId(90, 30);

pub(super) const REPLY_SUCCESS: u16 = 200;
pub(super) const ACCESS_REFUSED: u16 = 403;
pub(super) const NOT_FOUND: u16 = 404;
pub(super) const RESOURCE_LOCKED: u16 = 405;
pub(super) const PRECONDITION_FAILED: u16 = 406;
pub(super) const COMMAND_INVALID: u16 = 503;
pub(super) const NOT_ALLOWED: u16 = 530;
pub(super) const NOT_IMPLEMENTED: u16 = 540;

/// The length of the frame that `input` starts with, once its head is there.
pub(super) fn frame_length(input: &[u8]) -> Option<usize> {
    let &[_, _, _, size @ ..] = input.first_chunk::<FRAME_HEAD>()?;
    Some((u32::from_be_bytes(size) as usize).saturating_add(FRAME_OVERHEAD))
}
