//! Reads and writes of a peer's memory, cut into chunks and spread over the links.
//!
//! A link takes the next chunk when it has room, so a slow one takes fewer. A failed link's chunks
//! come back as its queue pair flushes them. Transfers are in no order among themselves, or with
//! frames.
#![allow(unsafe_code)]

use std::{collections::VecDeque, ops::Range, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;

use super::{
    Detour, Network,
    budget::{Caller, Seat},
    pairs::Posted,
    peer::{Link, Peer, PeerStatus},
    sentinel::Sentinel,
    throughput::LEAST_CHUNK,
};
use crate::{
    protocol::PeerId,
    rdma::{
        atomics::CardAtomic,
        nic::{Fault, QueuePair, Span, Work},
        registry::{Keys, Pinned},
    },
};

/// A link that is too slow to be worth a chunk still gets one, in case it has recovered, once it
/// has been idle for this many times as long as the chunk would take.
const IDLE_FACTOR: f64 = 30.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
    /// Our 8 bytes get the old value. It takes the one rail that is named, whose link must be open.
    Atomic(CardAtomic),
}

#[derive(Debug)]
pub(crate) struct Transfer {
    pub(crate) direction: Direction,
    /// The exposed address of our bytes, and a registration that covers them.
    pub(crate) ours: usize,
    pub(crate) pinned: Arc<Pinned>,
    pub(crate) theirs: Keys,
    pub(crate) len: usize,
    /// A bit for each of our rails that it should use. If none of those is open, any will do.
    pub(crate) rails: u16,
}

/// They count up, and are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TransferId(pub(crate) u64);

/// Why a transfer failed. Some of its bytes may have moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TransferError {
    /// The keys do not cover the bytes.
    Refused,
    /// A link failed under a write or an atomic, which may or may not have arrived. It cannot arrive later.
    Unknown,
    /// The peer has been left, or no rail reaches it.
    Unreachable,
    /// An atomic's link has closed, and it is certain not to have been carried out.
    Withdrawn,
}

/// Part of a transfer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Chunk {
    transfer: TransferId,
    offset: usize,
    len: usize,
    /// Set while a read through a software device is in flight.
    sentinel: Option<Sentinel>,
}

impl Chunk {
    fn addresses(&self, transfer: &Transfer) -> Range<usize> {
        transfer.ours + self.offset..transfer.ours + self.offset + self.len
    }
}

#[derive(Debug)]
struct Running {
    peer: PeerId,
    transfer: Transfer,
    /// The bytes of the chunks that are pending or in flight.
    unsettled: usize,
    error: Option<TransferError>,
}

#[derive(Debug, Default)]
pub(super) struct Transfers {
    running: FxHashMap<TransferId, Running>,
    /// Those that have ended, until they are asked for.
    ended: VecDeque<(TransferId, Result<(), TransferError>)>,
    count: u64,
    sentinels: u64,
}

impl Transfers {
    pub(super) fn involve(&self, peer: PeerId) -> bool {
        self.running.values().any(|running| running.peer == peer)
    }

    pub(super) fn of(&self, chunk: Chunk) -> &Transfer {
        &self.running[&chunk.transfer].transfer
    }

    pub(super) fn settle(&mut self, chunk: Chunk, result: Result<(), TransferError>) {
        let Some(running) = self.running.get_mut(&chunk.transfer) else { return };
        running.error = running.error.or(result.err());
        running.unsettled -= chunk.len;
        if running.unsettled == 0 {
            self.ended.push_back((chunk.transfer, running.error.map_or(Ok(()), Err)));
            self.running.remove(&chunk.transfer);
        }
    }
}

impl Network {
    /// Starts a transfer with a known peer. Its end comes from [`next_ended`](Self::next_ended).
    ///
    /// # Safety
    /// Until then our bytes stay valid, and for a read or an atomic, nothing else touches them unless they mean
    /// nothing. A read that fails may leave anything there.
    pub(crate) unsafe fn start(&mut self, peer: PeerId, transfer: Transfer) -> TransferId {
        self.transfers.count += 1;
        let id = TransferId(self.transfers.count);
        let chunk = Chunk { transfer: id, offset: 0, len: transfer.len, sentinel: None };
        let running = Running { peer, transfer, unsettled: chunk.len, error: None };
        self.transfers.running.insert(id, running);
        if chunk.len == 0 {
            self.transfers.settle(chunk, Ok(()));
            return id;
        }
        let (state, timeout) = (&self.peers[peer], self.timeout_for(peer));
        if state.fallback.detour == Detour::Taken {
            self.transfers.settle(chunk, Err(TransferError::Unreachable));
            return id;
        }
        let unreached = state.first_open().is_none();
        if unreached && state.deadline.is_none() {
            self.note_time();
            self.peers[peer].deadline = Some(self.last_tick + timeout);
            self.wake_at(self.last_tick);
        }
        let state = &mut self.peers[peer];
        state.pending.push_back(chunk);
        state.pending_bytes += chunk.len;
        state.last_used = self.last_tick;
        if state.seat == Seat::Resting {
            self.note_time();
            self.request_seat(peer, Caller::We);
        }
        if (unreached && self.peers[peer].rests == 0) || chunk.len > LEAST_CHUNK {
            self.want_all(peer);
        }
        if self.peers[peer].links.is_empty()
            || matches!(self.peers[peer].status, PeerStatus::Left(_))
        {
            self.fail_transfers(peer);
        }
        self.post_chunks(peer);
        id
    }

    /// A bit for each of our rails that has an open link to a known peer.
    pub(crate) fn open_rails(&self, peer: PeerId) -> u16 {
        let open = self.peers[peer].links.iter().filter(|link| link.open_pair().is_some());
        open.fold(0, |rails, link| rails | 1 << link.path.rail)
    }

    /// A transfer whose bytes no device of ours will touch again.
    pub(crate) fn next_ended(&mut self) -> Option<(TransferId, Result<(), TransferError>)> {
        self.transfers.ended.pop_front()
    }

    /// Fails all the transfers with a peer whose links have been taken down.
    pub(super) fn fail_transfers(&mut self, peer: PeerId) {
        for running in self.transfers.running.values_mut().filter(|running| running.peer == peer) {
            running.error.get_or_insert(TransferError::Unreachable);
        }
        let state = &mut self.peers[peer];
        state.pending_bytes = 0;
        for chunk in std::mem::take(&mut state.pending) {
            self.transfers.settle(chunk, Err(TransferError::Unreachable));
        }
        (0..self.peers[peer].links.len()).for_each(|at| self.await_expiry(peer, at));
    }

    pub(super) fn post_chunks(&mut self, peer: PeerId) {
        if self.peers[peer].pending.is_empty() || !self.peers[peer].seat.may_post() {
            return;
        }
        let now = self.pairs.nic.now();
        while let Some(&rest) = self.peers[peer].pending.front() {
            let state = &mut self.peers[peer];
            let Running { transfer, error, .. } = &self.transfers.running[&rest.transfer];
            if let Some(error) = *error {
                state.take_pending(rest.len);
                self.transfers.settle(rest, Err(error));
                continue;
            }
            let Some((at, pair, len)) = choose(state, transfer.rails, rest.len, now) else {
                return;
            };
            let mut chunk = Chunk { len, sentinel: None, ..rest };
            if transfer.direction != Direction::Write
                && self.pairs.nic.rails()[usize::from(pair.rail)].software
            {
                self.transfers.sentinels += 1;
                let number = self.own.worker.wrapping_add(self.transfers.sentinels);
                // SAFETY: by `start`, a read's bytes are ours to write.
                chunk.sentinel =
                    Some(unsafe { Sentinel::place(number, chunk.addresses(transfer)) });
            }
            let ours = transfer.pinned.span(pair.rail, transfer.ours + chunk.offset, len);
            let address = transfer.theirs.address.wrapping_add(chunk.offset as u64);
            let key = transfer.theirs.by_rail[usize::from(state.links[at].path.their_rail)];
            let work = match transfer.direction {
                Direction::Read => Work::Read(ours, Span { address, key, ..ours }),
                Direction::Atomic(atomic) => {
                    Work::Atomic(ours, Span { address, key, ..ours }, atomic)
                }
                Direction::Write => Work::Write(ours, Span { address, key, ..ours }),
            };
            // SAFETY: the transfer holds the registration, and by `start` the bytes, until every
            // chunk is over.
            match unsafe { self.pairs.post(pair, Posted::Chunk(chunk), work) } {
                Ok(true) => {
                    state.take_pending(len);
                    state.links[at].throughput.begin(len, now);
                }
                Ok(false) => return self.add_to_backlog(peer),
                Err(error) => self.fail_link(peer, at, &error.to_string()),
            }
        }
    }

    pub(super) fn end_chunk(
        &mut self,
        on: QueuePair,
        at: usize,
        chunk: Chunk,
        result: Result<(), Fault>,
    ) {
        let Running { peer, transfer, error, .. } = &self.transfers.running[&chunk.transfer];
        // SAFETY: by `start`, the bytes are valid until the chunk is settled.
        let is_unwritten =
            |sentinel: Sentinel| unsafe { sentinel.is_intact(chunk.addresses(transfer)) };
        let result = match result {
            Ok(()) if chunk.sentinel.is_some_and(is_unwritten) => {
                Err(Fault::Link("a read was empty"))
            }
            other => other,
        };
        let state = &mut self.peers[*peer];
        let link = &mut state.links[at];
        link.throughput.end(chunk.len, self.pairs.nic.now(), result.is_ok());
        let may_repeat = transfer.direction == Direction::Read || self.pairs.was_refused(on);
        let is_atomic = matches!(transfer.direction, Direction::Atomic(_));
        let (peer, may_land) = (*peer, !may_repeat && matches!(result, Err(Fault::Link(_))));
        let result = match (result, *error) {
            (Ok(()), _) => {
                link.counters.bytes += chunk.len as u64;
                (link.failure_streak, state.deadline) = (0, None);
                state.last_used = self.last_tick;
                Ok(())
            }
            (Err(_), Some(error)) => Err(error),
            (Err(Fault::Access), _) => Err(TransferError::Refused),
            (Err(Fault::Link(_)), _) if !may_repeat => Err(TransferError::Unknown),
            (Err(Fault::Link(_)), _) if is_atomic => Err(TransferError::Withdrawn),
            (Err(Fault::Link(_)), _) => {
                state.pending.push_front(chunk);
                state.pending_bytes += chunk.len;
                return;
            }
        };
        if !(may_land && self.hold_in_doubt(peer, at, chunk)) {
            self.transfers.settle(chunk, result);
        }
    }
}

impl Peer {
    /// Removes bytes from the front of the first pending chunk.
    fn take_pending(&mut self, len: usize) {
        self.pending_bytes -= len;
        let rest = &mut self.pending[0];
        (rest.offset, rest.len) = (rest.offset + len, rest.len - len);
        if rest.len == 0 {
            self.pending.pop_front();
        }
    }
}

/// The link that is to take the next of `rest` bytes, and how many of them.
fn choose(
    peer: &Peer,
    rails: u16,
    rest: usize,
    now: Duration,
) -> Option<(usize, QueuePair, usize)> {
    let open = || peer.links.iter().enumerate().filter(|(_, link)| link.open_pair().is_some());
    let is_wanted = |link: &Link| rails & 1 << link.path.rail != 0;
    let any_wanted = open().any(|(_, link)| is_wanted(link));
    let links = || open().filter(move |(_, link)| !any_wanted || is_wanted(link));

    let rate: f64 = links().map(|(_, link)| link.throughput.rate()).sum();
    let bytes = peer.pending_bytes
        + links().map(|(_, link)| link.throughput.bytes_in_flight).sum::<usize>();
    let len = |link: &Link| {
        // No more than its share of what is left, so that all finish together.
        let share = (bytes as f64 * link.throughput.rate() / rate) as usize;
        let share =
            (share.saturating_sub(link.throughput.bytes_in_flight) / 4096 * 4096).max(LEAST_CHUNK);
        let most = if rest < share + LEAST_CHUNK / 2 { rest } else { share };
        most.min(link.throughput.chunk())
    };
    let finish = |link: &Link| link.throughput.finish(len(link));
    // A link that would still be busy when the others had done everything only holds them up.
    let soonest = links().map(|(_, link)| finish(link)).min_by(f64::total_cmp)?;
    let latest = soonest.max(1.05 * bytes as f64 / rate);
    let is_overdue = |link: &Link| {
        finish(link) > latest && link.throughput.idle(now) > IDLE_FACTOR * finish(link)
    };
    let has_room = |link: &Link| {
        !link.throughput.is_full() && link.throughput.in_flight < usize::from(link.path.reads)
    };
    let (at, link) = links()
        .filter(|(_, link)| has_room(link) && finish(link) <= latest)
        .min_by(|(_, a), (_, b)| finish(a).total_cmp(&finish(b)))
        .filter(|_| rest < LEAST_CHUNK || !links().any(|(_, link)| is_overdue(link)))
        .or_else(|| links().find(|(_, link)| is_overdue(link)))?;
    Some((at, link.open_pair()?, len(link)))
}
