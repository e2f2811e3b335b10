//! The queue pairs, and the requests in them. It keeps every queue from overflowing.
#![allow(unsafe_code)]

use std::{collections::VecDeque, io, time::Duration};

use rustc_hash::FxHashMap;

use super::transfer::Chunk;
use crate::{
    protocol::PeerId,
    rdma::nic::{Fault, MOST_RAILS, Nic, QueuePair, SEND_QUEUE, Work},
};

/// In a burst of frames, this many share a completion.
const SIGNAL_EVERY: u64 = 16;
/// The length of the frame that ends a lane, which is shorter than any other. It is always
/// signalled, since the peer would not acknowledge a later probe.
pub(super) const GOODBYE_LEN: u32 = 1;
/// Unless both ends have drained, a halted pair is kept this long. Destroying it drops its completions on some devices, and with
/// them frames that it has acknowledged, and their slots.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
pub(super) enum Posted {
    Frame(u32),
    Probe,
    /// A probe on a keepalive pair, which has an entry of the completion queue set aside for it.
    Keepalive,
    Chunk(Chunk),
}

impl Posted {
    /// What it takes of its rail's room.
    #[inline]
    fn room(self) -> usize {
        usize::from(!matches!(self, Self::Keepalive))
    }
}

#[derive(Debug, Default)]
struct Pair {
    peer: PeerId,
    link: usize,
    live: bool,
    is_keepalive: bool,
    /// A request had an access error, so the peer executed none after it.
    refused: bool,
    posted: VecDeque<Posted>,
    /// The id of the first in `posted`.
    first: u64,
    /// One more than the id of the last signalled request.
    signalled: u64,
    /// For `stalled_for`: the id of the oldest request, and when it was first seen to be that.
    oldest: Option<(u64, Duration)>,
}

#[derive(Debug)]
pub(super) struct Pairs {
    pub(super) nic: Box<dyn Nic>,
    pairs: FxHashMap<QueuePair, Pair>,
    /// By rail: how many more requests it can take.
    room: [usize; MOST_RAILS],
    /// A bit for each rail that has a pair.
    pub(super) in_use: u16,
    halted: VecDeque<(Duration, QueuePair)>,
}

impl Pairs {
    pub(super) fn new(nic: Box<dyn Nic>) -> Self {
        let room = std::array::from_fn(|rail| nic.rails().get(rail).map_or(0, |it| it.requests));
        let (pairs, halted) = (FxHashMap::default(), VecDeque::new());
        Self { nic, pairs, room, in_use: 0, halted }
    }

    pub(super) fn create(
        &mut self,
        peer: PeerId,
        link: usize,
        rail: u8,
        frames: bool,
    ) -> io::Result<QueuePair> {
        let pair = self.nic.create(rail, frames)?;
        self.pairs.insert(pair, Pair { peer, link, live: true, ..Pair::default() });
        self.in_use |= 1 << rail;
        Ok(pair)
    }

    /// Makes a pair that holds one [`Posted::Keepalive`] at a time, however full the rail is.
    pub(super) fn create_keepalive(
        &mut self,
        peer: PeerId,
        link: usize,
        rail: u8,
    ) -> io::Result<QueuePair> {
        let room = self.room[usize::from(rail)].checked_sub(1);
        let room = room.ok_or_else(|| io::Error::other("its completion queue is full"))?;
        let pair = self.create(peer, link, rail, false)?;
        self.pairs.entry(pair).and_modify(|state| state.is_keepalive = true);
        self.room[usize::from(rail)] = room;
        Ok(pair)
    }

    pub(super) fn serves(&self, peer: PeerId) -> bool {
        self.pairs.values().any(|pair| pair.peer == peer)
    }

    /// Its peer and link, and whether it has yet to be halted.
    #[inline]
    pub(super) fn owner(&self, pair: QueuePair) -> Option<(PeerId, usize, bool)> {
        self.pairs.get(&pair).map(|state| (state.peer, state.link, state.live))
    }

    /// False if there is no room.
    ///
    /// # Safety
    /// As for [`Nic::post`].
    #[inline]
    pub(super) unsafe fn post(
        &mut self,
        on: QueuePair,
        what: Posted,
        work: Work,
    ) -> io::Result<bool> {
        let room = &mut self.room[usize::from(on.rail)];
        let pair = self.pairs.get_mut(&on).ok_or(io::ErrorKind::NotFound)?;
        if *room < what.room() || pair.posted.len() == SEND_QUEUE {
            return Ok(false);
        }
        let id = pair.first + pair.posted.len() as u64;
        // Every pair with requests has a completion to come, so a full queue always drains.
        let signal = !matches!(what, Posted::Frame(_))
            || matches!(work, Work::Frame(bytes, _) if bytes.len == GOODBYE_LEN)
            || pair.signalled <= pair.first
            || id + 1 - pair.signalled >= SIGNAL_EVERY;
        // SAFETY: the caller's promise.
        unsafe { self.nic.post(on, id, signal, work)? };
        *room -= what.room();
        pair.posted.push_back(what);
        if signal {
            pair.signalled = id + 1;
        }
        Ok(true)
    }

    /// Removes the oldest request, if it is `id` or before it.
    #[inline]
    pub(super) fn pop_completed(&mut self, on: QueuePair, id: u64) -> Option<Posted> {
        let pair = self.pairs.get_mut(&on).filter(|pair| pair.first <= id)?;
        let posted = pair.posted.pop_front()?;
        pair.first += 1;
        self.room[usize::from(on.rail)] += posted.room();
        Some(posted)
    }

    /// Whether it is live and holds no signalled request, so that no completion will come.
    pub(super) fn has_no_signalled(&self, on: QueuePair) -> bool {
        self.pairs.get(&on).is_some_and(|pair| pair.live && pair.signalled <= pair.first)
    }

    #[inline]
    pub(super) fn has_unsignalled_tail(&self, on: QueuePair) -> bool {
        self.has_no_signalled(on) && !self.pairs[&on].posted.is_empty()
    }

    /// Whether it holds any frame or chunk.
    pub(super) fn is_working(&self, on: QueuePair) -> bool {
        self.pairs[&on].posted.iter().any(|posted| !matches!(posted, Posted::Probe))
    }

    pub(super) fn holds_frames(&self, on: QueuePair) -> bool {
        self.pairs[&on].posted.iter().any(|posted| matches!(posted, Posted::Frame(_)))
    }

    /// How long the same request has been its oldest, as far as calls to this function have seen.
    pub(super) fn stalled_for(&mut self, on: QueuePair, now: Duration) -> Duration {
        let Some(pair) = self.pairs.get_mut(&on) else { return Duration::ZERO };
        let known = pair.oldest.filter(|&(id, _)| id == pair.first);
        pair.oldest = known.or((!pair.posted.is_empty()).then_some((pair.first, now)));
        known.map_or(Duration::ZERO, |(_, since)| now - since)
    }

    /// Notes the first fault of a pair.
    pub(super) fn note_fault(&mut self, on: QueuePair, fault: Fault) {
        self.pairs.entry(on).and_modify(|pair| pair.refused = fault == Fault::Access);
    }

    /// Whether the requests that it flushes are certain not to have been carried out.
    pub(super) fn was_refused(&self, on: QueuePair) -> bool {
        self.pairs.get(&on).is_some_and(|pair| pair.refused)
    }

    /// Moves it to the error state, and returns the time at which it is to be destroyed.
    pub(super) fn halt(&mut self, pair: QueuePair, is_drained: bool) -> Duration {
        self.nic.halt(pair);
        self.pairs.entry(pair).and_modify(|state| state.live = false);
        let end = if is_drained { Duration::ZERO } else { self.nic.now() + GRACE };
        self.halted.insert(self.halted.partition_point(|&(other, _)| other <= end), (end, pair));
        end
    }

    /// Destroys a halted pair whose time has come. End its requests, and then [`forget`](Self::forget) it.
    pub(super) fn destroy_next(&mut self, now: Duration) -> Option<QueuePair> {
        let &(_, pair) = self.halted.front().filter(|(end, _)| *end <= now)?;
        self.halted.pop_front();
        self.nic.destroy(pair);
        Some(pair)
    }

    pub(super) fn forget(&mut self, pair: QueuePair) {
        let is_keepalive = self.pairs.remove(&pair).is_some_and(|state| state.is_keepalive);
        self.room[usize::from(pair.rail)] += usize::from(is_keepalive);
        if self.pairs.keys().all(|other| other.rail != pair.rail) {
            self.in_use &= !(1 << pair.rail);
        }
    }

    /// How many wait to be destroyed, on the rail that has most of those.
    pub(super) fn most_halted(&self) -> usize {
        let mut counts = [0; MOST_RAILS];
        self.halted.iter().for_each(|(_, pair)| counts[usize::from(pair.rail)] += 1);
        counts.into_iter().fold(0, usize::max)
    }

    pub(super) fn next_destruction(&self) -> Duration {
        self.halted.front().map_or(Duration::MAX, |&(end, _)| end)
    }
}
