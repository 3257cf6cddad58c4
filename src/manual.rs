//! The pages of `docs/`, as `build.rs` has copied them. Those that need the PostgreSQL crate are tested there.

macro_rules! pages {
    ($folder:literal: $($(#[$gate:meta])* $page:ident,)*) => {$(
        $(#[$gate])*
        #[doc = include_str!(concat!(env!("OUT_DIR"), "/", $folder, ".", stringify!($page), ".md"))]
        pub mod $page {}
    )*};
}

/// The guide, to be read in order. It begins with [a worker](guide::worker).
pub mod guide {
    pages! {
        "guide":
        worker,
        failures,
        publishing,
        #[cfg(not(doctest))] database,
        #[cfg(not(doctest))] saga,
        #[cfg(any(not(doctest), feature = "simulation"))] testing,
        deploying,
        paged,
    }
}

/// The reference, to be looked up. If you are new here, begin with the [`guide`].
pub mod reference {
    pages! {
        "reference":
        architecture,
        #[cfg(any(not(doctest), all(feature = "compression", feature = "encryption")))] bodies,
        brokers,
        #[cfg(any(not(doctest), feature = "compression"))] celery,
        coming_from,
        connecting,
        console,
        control,
        credentials,
        #[cfg(not(doctest))] database,
        delays,
        doctor,
        evidence,
        glossary,
        guarantees,
        layers,
        lifecycle,
        metrics,
        operations,
        order,
        other_dead_letters,
        other_producers,
        performance,
        permissions,
        pipelines,
        publishing,
        #[cfg(any(not(doctest), feature = "governor"))] recipes,
        replay,
        replies,
        retries,
        sagas,
        secrets,
        settings,
        #[cfg(any(not(doctest), feature = "simulation"))] simulation,
        streams,
        testing,
        topology,
        workers,
        writing_a_layer,
    }
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

#[cfg(doctest)]
#[doc = include_str!("../README.crate.md")]
mod crate_readme {}
