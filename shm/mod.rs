//! Shared memory between the processes of one machine.
//!
//! Nothing here knows what a message is. A [`Link`](link::Link) is what two workers hold once the
//! [`handshake`] is over: a [`lane`] of frames each way, and access to each other's buffers.

pub(crate) mod alarm;
pub(crate) mod alias;
pub(crate) mod boards;
pub(crate) mod claim;
pub(crate) mod cma;
pub(crate) mod copy;
pub(crate) mod doorbell;
pub(crate) mod fence;
pub(crate) mod fork;
pub(crate) mod gate;
pub(crate) mod handshake;
pub(crate) mod heap;
pub(crate) mod lane;
pub(crate) mod life_lock;
pub(crate) mod link;
pub(crate) mod poller;
pub(crate) mod preempted;
pub(crate) mod racy;
pub mod ring;
pub(crate) mod segment;
pub(crate) mod signals;
pub(crate) mod socket;
pub(crate) mod xpmem;
pub(crate) mod yama;

mod free_list;

/// The unit in which cores exchange memory.
pub(crate) const LINE: usize = 64;
