//! Ids and dates that come out the same in every run of a simulation.

use std::{cell::RefCell, marker::PhantomData, time::SystemTime};

use tokio::time::Instant;
use uuid::Uuid;

struct Seeded {
    ids: fastrand::Rng,
    first_date: SystemTime,
    began: Instant,
}

thread_local! {
    static SEEDED: RefCell<Option<Seeded>> = const { RefCell::new(None) };
}

/// Until the guard is dropped, this thread's [ids](super::new_id) follow from `seed`, and its
/// [clock](super::now) runs with tokio's from `first_date`. It is for tests alone, since the same
/// seed gives the same ids.
#[must_use]
pub fn make_repeatable(seed: u64, first_date: SystemTime) -> impl Drop {
    /// It must be dropped on the thread that made it.
    struct Guard(PhantomData<*const ()>);

    impl Drop for Guard {
        fn drop(&mut self) {
            SEEDED.set(None);
        }
    }

    SEEDED.set(Some(Seeded {
        ids: fastrand::Rng::with_seed(seed),
        first_date,
        began: Instant::now(),
    }));
    Guard(PhantomData)
}

pub(super) fn id() -> Option<Uuid> {
    let bits = SEEDED.with_borrow_mut(|seeded| Some(seeded.as_mut()?.ids.u128(..)))?;
    Some(uuid::Builder::from_random_bytes(bits.to_be_bytes()).into_uuid())
}

pub(super) fn date() -> Option<SystemTime> {
    SEEDED.with_borrow(|seeded| seeded.as_ref().map(|it| it.first_date + it.began.elapsed()))
}
