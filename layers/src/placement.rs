//! The orders of this crate's layers that would do harm. Each is refused before a handler runs.
//!
//! A layer whose place matters says that the message [enters](enter) it, and so sees which others the
//! message has passed. Any order that is not listed here is harmless.

use crate::{Message, Outcome};

/// A layer whose place matters to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named for its layer")]
pub enum Kind {
    Body,
    Dedup,
    FromFn,
    /// A slip layer that has a next step for the handler's value.
    Hop,
    LimitByKey,
    OrderByKey,
    Reply,
    Router,
    SharedLimit,
    /// Any layer that gives the handler a transaction.
    Transaction,
}

/// The outer layer, the inner one, and what is wrong with that.
const HARMFUL: [(Kind, Kind, &str); 8] = {
    use Kind::*;
    [
        (
            Body,
            OrderByKey,
            "outside OrderByKeyLayer, a BodyLayer lets a small body overtake a large one; put OrderByKeyLayer outermost",
        ),
        (
            Dedup,
            OrderByKey,
            "outside OrderByKeyLayer, a DedupLayer lets messages overtake one another; put OrderByKeyLayer outermost",
        ),
        (
            FromFn,
            OrderByKey,
            "outside OrderByKeyLayer, a from_fn layer lets messages overtake one another; put OrderByKeyLayer outermost",
        ),
        (
            LimitByKey,
            OrderByKey,
            "outside OrderByKeyLayer, a limit by key defers messages out of their order; put OrderByKeyLayer outermost",
        ),
        (
            Router,
            OrderByKey,
            "outside OrderByKeyLayer, a Router defers messages out of their order; put OrderByKeyLayer outside the Router",
        ),
        (
            SharedLimit,
            OrderByKey,
            "outside OrderByKeyLayer, a SharedLimitLayer lets messages overtake one another; put OrderByKeyLayer outermost",
        ),
        (
            Transaction,
            OrderByKey,
            "outside OrderByKeyLayer, all attempts would share one transaction; put OrderByKeyLayer outermost",
        ),
        (
            Transaction,
            Dedup,
            "inside another layer's transaction, a DedupLayer could record work that is then rolled back; put that DedupLayer outside it",
        ),
    ]
};

/// Notes that `message` enters a layer of this kind, which must pass it on.
///
/// # Errors
/// The [refusal](refuse) to answer with, if that layer must not stand here.
pub fn enter(message: &mut Message, kind: Kind) -> Result<(), Outcome> {
    let is_here = |&&(outer, inner, _): &&_| inner == kind && has_passed(message, outer);
    if let Some((.., why)) = HARMFUL.iter().find(is_here) {
        return Err(refuse(message, why));
    }
    message.trail.layers |= 1 << kind as u8;
    Ok(())
}

/// Whether a layer of this kind stands further out.
pub fn has_passed(message: &Message, kind: Kind) -> bool {
    message.trail.layers & (1 << kind as u8) != 0
}

/// Stops the consumer, because its stack is built wrongly. `why` becomes its error, and should name the
/// remedy. The outcome hands the message back.
pub fn refuse(message: &Message, why: &str) -> Outcome {
    message.source().refuse(why);
    Outcome::requeue().with_error(why)
}
