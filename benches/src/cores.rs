//! Gives the stand-in and the client a core each.

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use tower_rabbitmq::BoxError;

#[derive(Clone, Copy)]
pub enum Role {
    StandIn,
    Client,
}

/// Pins the calling thread, and so those that it starts.
pub fn pin(role: Role) -> Result<(), BoxError> {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread)?;
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    let mut own = CpuSet::new();
    own.set(cores.nth(role as usize).ok_or("the benchmark needs two cores")?)?;
    Ok(sched_setaffinity(this_thread, &own)?)
}
