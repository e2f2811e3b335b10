//! What each way is expected to cost, before anything has been measured.
//!
//! The figures are round ones from EPYC machines. They only need to pick a fair first way, and to
//! say which other is worth trying soonest. Times are nanoseconds, so rates are GB/s.

use super::Way;
use crate::{
    mover::Mover,
    numa::{Distance, Hca},
    protocol::{BufferKind, Class, EAGER_FLOOR},
};

/// What a pair of cores can copy between sockets, however they share the work.
const BETWEEN_SOCKETS: f64 = 16.0;
/// An offer and its receipt, between sockets. Nearer cores are charged as much: a hypervisor may have them far apart,
/// and a sender that rewrites a short buffer which has been read in place then loses more than a copy costs.
const BY_MAPPING: f64 = 700.0;
/// The share of a link's speed that is left for payload.
const PAYLOAD: f64 = 0.88;
/// What the kernel moves through a software device, at best.
const SOFTWARE: f64 = 1.0;
/// A port that does not give its speed is taken for 100 Gb/s.
const UNKNOWN_SPEED: f64 = 12.5e9;
/// One packet to a peer.
const WIRE: f64 = 1200.0;
/// What a core copies out of the frames of a queue pair.
const STAGING: f64 = 6.0;
/// Through two kernels and 25 Gb/s Ethernet: one message, and the rate.
const TCP: (f64, f64) = (15_000.0, 3.0);
/// Registering a plain buffer with one device: the call, and the rate at which pages are pinned.
const REGISTRATION: (f64, f64) = (20_000.0, 80.0);
/// Finding a plain buffer in the registration cache, at both ends. Each makes two short system calls.
const CACHE_HITS: f64 = 600.0;

/// The time for a cache line to change cores, and the rate of a stream of them.
fn link(distance: Distance) -> (f64, f64) {
    match distance {
        Distance::Core | Distance::Cache => (70.0, 24.0),
        Distance::Node | Distance::Socket | Distance::Unknown => (150.0, 22.0),
        Distance::Machine => (300.0, 14.0),
    }
}

/// The rate that a rail must beat to be of use between two local ranks.
pub(super) fn shared_memory_rate(distance: Distance) -> f64 {
    link(distance).1.max(BETWEEN_SOCKETS)
}

/// The time that CPUs take for the longest message of `class`.
pub(super) fn by_cpu(way: Way, class: Class, distance: Distance) -> f64 {
    let ((hop, stream), len) = (link(distance), class.longest());
    let (fixed, rate) = match way.mover {
        // A small message is offered only when it could not be eager, and must then be asked for.
        Mover::Ring if len <= EAGER_FLOOR => (3.0 * hop, stream),
        Mover::Mapped => (BY_MAPPING, 1.25 * stream),
        Mover::Xpmem => (BY_MAPPING + 200.0, 1.25 * stream),
        Mover::Cma => (2.0 * hop + 800.0, 10.0),
        _ => (hop, stream),
    };
    let (fixed, rate) = if way.helped { (fixed + 3.0 * hop, 1.8 * rate) } else { (fixed, rate) };
    let rate = if distance == Distance::Machine { rate.min(BETWEEN_SOCKETS) } else { rate };
    fixed + len as f64 / rate
}

pub(super) fn rail_rate(hca: &Hca) -> f64 {
    let rate = PAYLOAD * hca.speed.unwrap_or(UNKNOWN_SPEED) / 1e9;
    if hca.software { rate.min(SOFTWARE) } else { rate }
}

/// The same through the queue pair on `rail`.
pub(super) fn by_lane(class: Class, rail: &Hca) -> f64 {
    WIRE + class.longest() as f64 / rail_rate(rail).min(STAGING)
}

pub(super) fn by_tcp(class: Class) -> f64 {
    TCP.0 + class.longest() as f64 / TCP.1
}

/// The same by RDMA reads, on a number of `rails` that together have this `rate`. A plain buffer that
/// `is_cached` is taken to be used again and again.
pub(super) fn by_rdma(class: Class, rails: u32, rate: f64, is_cached: bool) -> f64 {
    let len = class.longest() as f64;
    let registration = match class.kind {
        BufferKind::Heap => 0.0,
        BufferKind::Private if is_cached => CACHE_HITS,
        BufferKind::Private => f64::from(rails) * (REGISTRATION.0 + len / REGISTRATION.1),
    };
    2.0 * WIRE + registration + len / rate
}
