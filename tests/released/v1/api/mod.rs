//! Every public item, as rustdoc listed them for the release, except the hidden ones.
//!
//! Each function here has the signature and the bounds of the released function that it calls. It
//! stops compiling if that function goes, asks for more or gives less.

/// The type has these traits under these bounds, with no others needed.
macro_rules! implements {
    (for[$($generics:tt)*] $type:ty: [$($traits:tt)*] $($where_clause:tt)*) => {
        const _: () = {
            fn check<$($generics)*>(it: $type) -> impl $($traits)* $($where_clause)* { it }
        };
    };
    ($type:ty: $traits:tt) => { implements!(for[] $type: $traits); };
}

/// The type has each of these traits whenever all its parameters have that trait.
macro_rules! inherits {
    ($($path:ident)::+ [$($parameter:ident),+]: $trait:ident $(, $rest:ident)*) => {
        implements!(for[$($parameter: $trait),+] $($path)::+<$($parameter),+>: [$trait]);
        inherits!($($path)::+ [$($parameter),+]: $($rest),*);
    };
    ($($path:ident)::+ [$($parameter:ident),+]:) => {};
}

mod client;
mod layers;
mod own_impls;
mod paths;
mod postgres;

use std::{
    borrow::Borrow,
    convert::{Infallible, identity},
    fmt::{Debug, Display},
    hash::Hash,
    io::{BufRead, Seek, Write},
    num::NonZeroU32,
    ops::DerefMut,
    panic::{RefUnwindSafe, UnwindSafe},
    path::PathBuf,
    pin::Pin,
    time::{Duration, SystemTime},
};

use futures_util::{Stream, future::BoxFuture};
use http::StatusCode;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sqlx::{PgConnection, PgExecutor, PgPool, migrate::MigrateError};
use tower::{Layer, Service};
use tower_rabbitmq::*;
use tower_rabbitmq_postgres as pg;

type Boxed<T, E> = BoxFuture<'static, Result<T, E>>;

fn box_error_is_towers(error: BoxError) -> tower::BoxError { error }
fn bytes_is_that_of_the_bytes_crate(bytes: Bytes) -> ::bytes::Bytes { bytes }
