//! The interface between the network transport and a worker's rails: a thin layer over verbs.
//!
//! Real devices and the simulator's both stand behind [`Nic`], so connecting, replay and failover
//! are the same code on both.
#![allow(unsafe_code)]
#![cfg_attr(not(feature = "rdma"), allow(dead_code, reason = "only a device reads all of this"))]

use std::{fmt, io, sync::Arc, time::Duration};

use super::{
    atomics::{AtomicLoopback, CardAtomic},
    rail::{Path, RailAddress},
    registry::Registry,
};
pub(crate) use super::{rail::MOST_RAILS, registry::Span};

/// The room for one frame. The frame starts at [`FRAME_OFFSET`], so its payload starts on a cache
/// line.
pub(crate) const SLOT: usize = (8 << 10) + 128;
pub(crate) const FRAME_OFFSET: usize = 8;
pub(crate) const LONGEST_FRAME: usize = SLOT - FRAME_OFFSET;
/// A rail's receive slots come in slabs of this many, up to the most.
pub(crate) const SLAB: usize = 512;
pub(crate) const MOST_SLOTS: usize = 4096;
/// The least MTU that a rail may have.
pub(crate) const LONGEST_DATAGRAM: usize = 1024;
/// The requests that a queue pair holds. An unsignalled one counts until a later one completes.
pub(crate) const SEND_QUEUE: usize = 128;
/// What mlx5 pins for a queue pair, whose receives are in the shared queue.
pub(crate) const QUEUE_PAIR_BYTES: usize = 32 << 10;
/// The budget of queue pairs on a rail, where nothing makes it less.
pub(crate) const MOST_QUEUE_PAIRS: usize = 1024;
/// About how long a queue pair tries before it reports that its retries are exceeded.
pub(crate) const RETRY_SPAN: Duration = Duration::from_millis(4300);
/// No packet is taken to stay in the fabric for longer. On RoCE, Linux's connection manager assumes
/// about half of this (`CMA_IBOE_PACKET_LIFETIME`).
pub(crate) const PACKET_LIFETIME: Duration = Duration::from_secs(2);

/// The receive slots that a rail should have for so many queue pairs. Few slots stay in the CPU's cache, but many
/// senders need more.
pub(crate) fn slots_for(pairs: usize) -> usize {
    (8 * pairs).next_multiple_of(SLAB).min(MOST_SLOTS)
}

/// One port, as a worker holds it.
#[derive(Clone, Debug)]
pub(crate) struct Rail {
    /// Such as `mlx5_0:1`.
    pub(crate) name: String,
    pub(crate) address: RailAddress,
    /// The longest read or write.
    pub(crate) longest: usize,
    /// The requests that all its queue pairs may hold together. After a fault each of them
    /// completes, signalled or not, and the completion queue must have room.
    pub(crate) requests: usize,
    /// How many peers should have a queue pair on it at once. At least two.
    pub(crate) queue_pairs: usize,
    /// Bytes a second.
    pub(crate) speed: f64,
    /// It is emulated, and drops packets if it is given too many.
    pub(crate) software: bool,
    pub(crate) has_atomics: bool,
}

/// A reliable queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct QueuePair {
    pub(crate) rail: u8,
    pub(crate) number: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    /// A send, with its number as immediate data.
    Frame(Span, u32),
    /// An empty write, which the peer's hardware acknowledges by itself.
    Probe,
    /// Our bytes, and the peer's.
    Read(Span, Span),
    Write(Span, Span),
    /// Our bytes get the old value. It counts as a read among those that are outstanding.
    Atomic(Span, Span, CardAtomic),
}

/// Why a request failed. Its queue pair is then in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
pub(crate) enum Fault {
    /// A key does not cover the bytes.
    #[display("a key did not cover the bytes")]
    Access,
    /// The link is at fault, or an earlier request failed. It may still have been carried out.
    Link(&'static str),
}

/// A frame in a rail's slot, where it lies until it is [released](Nic::release).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arrived {
    pub(crate) rail: u8,
    pub(crate) slot: u32,
    pub(crate) len: u32,
}

#[derive(Debug)]
pub(crate) enum Completion {
    Datagram {
        rail: u8,
        bytes: Box<[u8]>,
    },
    Frame {
        on: QueuePair,
        frame: Arrived,
        number: u32,
    },
    /// The request `id` has completed, and so have those before it.
    Done {
        on: QueuePair,
        id: u64,
        result: Result<(), Fault>,
    },
}

pub(crate) trait Nic: Send + fmt::Debug {
    /// At most [`MOST_RAILS`], and always the same.
    fn rails(&self) -> &[Rail];
    fn registry(&self) -> &Arc<Registry>;
    fn now(&self) -> Duration;
    /// The port's LID as it is now, or what is wrong with it or its device, with the cure. It makes system calls.
    fn port_state(&self, rail: u8) -> Result<u16, String>;

    /// For a rail that has atomics. The result may outlive this.
    fn atomic_loopback(&self, rail: u8) -> io::Result<Box<dyn AtomicLoopback>>;

    /// Sends a datagram, which may be lost. False if it should be tried again in a moment.
    fn send_datagram(&mut self, path: &Path, bytes: &[u8]) -> bool;

    /// Makes a queue pair. With `frames`, it also makes sure that receive buffers are posted.
    fn create(&mut self, rail: u8, frames: bool) -> io::Result<QueuePair>;
    /// Moves it to RTS, connected to the peer's queue pair `theirs`. Both initial PSNs are `first`.
    fn connect(&mut self, ours: QueuePair, path: &Path, theirs: u32, first: u32) -> io::Result<()>;
    /// Puts it in the error state: it stops answering its peer, and flushes its requests.
    fn halt(&mut self, pair: QueuePair);
    /// On return it touches no memory. Completions that were not polled may be lost.
    fn destroy(&mut self, pair: QueuePair);

    /// The caller keeps within [`SEND_QUEUE`], [`Rail::requests`] and [`Path::reads`].
    ///
    /// # Safety
    /// The span stays registered, and a read's stays ours to write, until the request is over or
    /// the queue pair destroyed.
    unsafe fn post(&mut self, on: QueuePair, id: u64, signal: bool, work: Work) -> io::Result<()>;
    /// Appends some of a rail's completions. False if there were none, not even internal ones.
    fn poll(&mut self, rail: u8, into: &mut Vec<Completion>) -> bool;
    fn frame(&self, frame: Arrived) -> &[u8];
    fn release(&mut self, frame: Arrived);
    /// Requests an event for the next completion on any rail. Earlier ones raise none, so poll
    /// afterwards.
    fn arm(&mut self);
}
