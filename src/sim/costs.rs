//! How long things take in virtual time.
//!
//! The figures are round, and not those that routes start from, so that a tuner has work to do.

use std::time::Duration;

use crate::{mover::Mover, numa::Distance};

/// A call into a worker.
pub(super) const CALL: Duration = Duration::from_nanos(20);
/// From one card to another, for a packet with no payload.
pub(super) const WIRE: Duration = Duration::from_nanos(1500);
/// The most time that one fruitless poll stands for.
const LONGEST_SPIN: Duration = Duration::from_millis(1);

/// Nanoseconds for a cache line to change cores, and bytes per nanosecond for a stream of them.
fn link(distance: Distance) -> (u64, u64) {
    match distance {
        Distance::Core | Distance::Cache => (80, 20),
        Distance::Node => (140, 12),
        Distance::Socket | Distance::Unknown => (180, 10),
        Distance::Machine => (320, 6),
    }
}

/// From the end of a frame's writing to its arrival.
pub(super) fn latency(distance: Distance) -> Duration {
    Duration::from_nanos(link(distance).0)
}

/// How long a frame keeps its lane busy.
pub(super) fn frame(len: usize, distance: Distance) -> Duration {
    Duration::from_nanos(len as u64 / link(distance).1)
}

pub(super) fn chunk(mover: Mover, len: usize, distance: Distance) -> Duration {
    let (hop, rate) = link(distance);
    let (fixed, rate) = if mover == Mover::Cma { (hop + 700, rate.min(9)) } else { (hop, rate) };
    Duration::from_nanos(fixed + len as u64 / rate)
}

/// Polls that find nothing stand for ever more time, so that a long wait takes few steps.
pub(super) fn spin(count: u32) -> Duration {
    (CALL * (1 << count.min(16))).min(LONGEST_SPIN)
}

/// From a call for a rank's service to its start.
pub(super) const KNOCK: Duration = Duration::from_micros(200);
