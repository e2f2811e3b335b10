//! Moving the bytes of an offer that a receive has matched. The receiver picks the mover.
//!
//! `copy` has the movers that copy between processes, `help` the sender's share of that, and `read` the
//! `rdma` mover. Whatever goes wrong with any of them, the rest is pulled through the lane.

mod chunks;
mod copy;
mod help;
mod read;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::base::Base;
use crate::{
    config::Config,
    mover::{Mover, Movers},
    protocol::{Fetch, Host, Outcome, PeerId, Region},
    route::Way,
    transport::network::Detour,
};
use copy::Copies;
use help::Job;
use read::{Reading, Reads};

/// No more long pulls from a peer begin while this many bytes are on their way.
const MOST_PULLING: usize = 8 << 20;
/// A longer message is never eager, so the end of one that came through the lane is a pull's.
const LONG_PULL: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Rendezvous {
    /// Fetches that have no mover yet.
    waiting: VecDeque<Fetch>,
    copies: Copies,
    reads: Reads,
    /// The sends that we have been invited to help with.
    jobs: VecDeque<Job>,
    /// How many sends their lanes hold.
    held: usize,
    peers: FxHashMap<PeerId, Peer>,
    /// Whether a local peer may read our buffers through an HCA.
    loopback: bool,
    allows_rdma: bool,
}

#[derive(Debug, Default)]
struct Peer {
    /// The movers with which we may still help it, once one has been denied.
    helps_with: Option<Movers>,
    /// The claim slots in use, a bit each.
    slots: u64,
    generation: u32,
    /// The bytes of its long pulls, its reads, and the fetches that wait for them.
    pulling: usize,
    reading: Reading,
    deferred: VecDeque<Fetch>,
}

impl Rendezvous {
    pub(super) fn new(config: &Config) -> Self {
        let allows_rdma = config.movers.contains(Mover::Rdma);
        Self { loopback: config.loopback, allows_rdma, ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.waiting.len() | self.copies.len() | self.reads.len() | self.jobs.len() | self.held != 0
    }

    pub(super) fn push(&mut self, fetch: Fetch) {
        self.waiting.push_back(fetch);
    }

    /// Says whether anything was copied or finished, or is ready to be copied.
    pub(super) fn advance(&mut self, base: &mut Base) -> bool {
        self.begin_fetches(base) | self.advance_copies(base) | self.help(base) | self.end_held(base)
    }

    pub(super) fn note_held(&mut self) {
        self.held += 1;
    }

    pub(super) fn release(&mut self, peer: PeerId) {
        self.peers.remove(&peer);
    }

    fn end_held(&mut self, base: &mut Base) -> bool {
        let before = self.held;
        while self.held != 0
            && let Some((peer, op, is_sent)) = base.transport.next_returned()
        {
            self.held -= 1;
            base.requests.finish(op, if is_sent { Outcome::Sent } else { Outcome::Lost(peer) });
        }
        self.held != before
    }

    /// Gives waiting fetches their movers. Says whether there were any.
    pub(super) fn begin_fetches(&mut self, base: &mut Base) -> bool {
        let mut any = false;
        while self.copies.has_room()
            && let Some(fetch) = self.waiting.pop_front()
        {
            any = true;
            let peer = fetch.arrival.source;
            let state = self.peer(peer);
            if state.reading.is_full() || (fetch.len > LONG_PULL && state.pulling >= MOST_PULLING) {
                state.deferred.push_back(fetch);
                continue;
            }
            let is_packed =
                fetch.region == Region::PACKED || base.requests.memory(fetch.op).start().is_none();
            let is_detoured =
                base.transport.rails().is_some_and(|it| it.detour(peer) == Detour::Taken);
            let way = if is_packed || is_detoured {
                Way::RING
            } else {
                base.route_begin(peer, fetch.class(), fetch.len)
            };
            let out_of_reach =
                matches!(way.mover, Mover::Cma | Mover::Xpmem) && fetch.region.address.is_none();
            if out_of_reach {
                base.forbid(peer, way.mover);
            }
            let is_lost = base.peers.loss(peer).is_some();
            match way {
                _ if way == Way::RING || out_of_reach || is_lost => self.pull_whole(base, fetch),
                Way::RDMA => self.begin_read(base, fetch),
                _ => self.begin_copy(base, fetch, way),
            }
        }
        any
    }

    /// A message of `len` bytes has come through the lane.
    pub(super) fn end_pull(&mut self, peer: PeerId, len: usize) {
        if len > LONG_PULL {
            let pulling = &mut self.peer(peer).pulling;
            *pulling = pulling.saturating_sub(len);
            self.resume_deferred(peer);
        }
    }

    /// Fails the fetches from a lost peer, each as soon as its helper or its HCA has let go.
    pub(super) fn lose(&mut self, base: &mut Base, peer: PeerId) {
        self.jobs.retain(|job| job.peer != peer);
        self.abort_reads(base, peer);
        if let Some(state) = self.peers.get_mut(&peer) {
            self.waiting.append(&mut state.deferred);
        }
        let lost: VecDeque<_>;
        (lost, self.waiting) = self.waiting.drain(..).partition(|it| it.arrival.source == peer);
        lost.into_iter().for_each(|fetch| self.pull_whole(base, fetch));
        self.abort_copies(base, peer);
    }

    fn peer(&mut self, peer: PeerId) -> &mut Peer {
        self.peers.entry(peer).or_default()
    }

    /// Has all of a message sent through the lane, or fails it if its sender is lost.
    fn pull_whole(&mut self, base: &mut Base, fetch: Fetch) {
        let (peer, whole) = (fetch.arrival.source, 0..fetch.len);
        if fetch.len > LONG_PULL && base.peers.loss(peer).is_none() {
            self.peer(peer).pulling += fetch.len;
        }
        base.protocol.pull(fetch, whole, &mut base.requests);
    }

    /// A pull or a read has ended, so fetches that waited for it may begin. While the end of another
    /// is to come, a few are enough, and a long queue is not gone through each time.
    fn resume_deferred(&mut self, peer: PeerId) {
        let Some(state) = self.peers.get_mut(&peer) else { return };
        let most = if state.pulling == 0 && state.reading.is_empty() { usize::MAX } else { 2 };
        let resumed = state.deferred.drain(..most.min(state.deferred.len()));
        resumed.rev().for_each(|fetch| self.waiting.push_front(fetch));
    }
}
