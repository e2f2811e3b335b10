//! Delivers frames in order and exactly once, while links fail and reconnect.
//!
//! Each frame has a sequence number, and is kept until the peer's HCA has acknowledged it. When its
//! link fails, all kept frames are resent on another. The receiver drops duplicates, and holds back
//! any frame that overtook one still in another rail's completion queue. So the two ends need not
//! agree on a link.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use super::{
    Network,
    budget::Caller,
    pairs::{GOODBYE_LEN, Posted},
    peer::{Peer, PeerStatus, Phase},
    pool::Slot,
};
use crate::{
    error::Loss,
    protocol::{PeerId, wire::Head},
    rdma::nic::{Arrived, QueuePair, Work},
    shm::{lane::CloseReason, ring::Corrupt},
    transport::{Event, Lanes, loss_of},
};

/// What may be unacknowledged at once. The rest of the send queue is for transfers.
const MOST_FRAMES: usize = 96;
const MOST_BYTES: usize = 1 << 20;
const MOST_SOFTWARE_BYTES: usize = 128 << 10;
/// Neither receive queues nor a detour hold this many frames, so none can be overtaken by more.
const FURTHEST_AHEAD: i32 = 1 << 24;

/// When a frame that has come by a detour is to be read.
pub(crate) enum Turn {
    /// It has come by a rail too.
    Past,
    Now,
    Later,
}

#[derive(Debug, Default)]
pub(super) struct Outbound {
    /// The unacknowledged frames, with their lengths.
    kept: VecDeque<(Slot, u32)>,
    bytes: usize,
    most_bytes: usize,
    /// The sequence number of the oldest kept frame.
    first: u32,
    /// How many of them have been posted on `link`.
    posted: usize,
    link: Option<usize>,
    /// Our goodbye, the frame that ends the lane, has been queued.
    ended: bool,
}

impl Outbound {
    pub(super) fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    /// Whether any but our goodbye has yet to be acknowledged.
    pub(super) fn has_messages(&self) -> bool {
        self.kept.len() > usize::from(self.ended)
    }

    /// So many frames have gone another way. None is kept.
    pub(super) fn skip(&mut self, frames: usize) {
        self.first = self.first.wrapping_add(frames as u32);
    }

    /// If the frames were posted on `link`, marks them all for resending.
    pub(super) fn lose_link(&mut self, link: usize) {
        if self.link == Some(link) {
            (self.link, self.posted) = (None, 0);
        }
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.kept.len() < MOST_FRAMES && self.bytes < self.most_bytes
    }
}

#[derive(Debug, Default)]
pub(super) struct Inbound {
    frames: VecDeque<Arrived>,
    /// How many have come in order. A frame's sequence number is the low 32 bits of its index.
    count: u64,
    early: BTreeMap<u64, Arrived>,
    /// The index of the frame that those were waiting for at the last probe.
    last_gap: Option<u64>,
    /// The detour's first frame has been counted, and goes before all in `frames`.
    is_claimed: bool,
    /// The engine knows the peer, and has not left it.
    announced: bool,
    /// It is in `Network::ready`.
    listed: bool,
}

impl Inbound {
    /// Whether later frames have been waiting for the same missing one since the last call.
    pub(super) fn is_stuck(&mut self) -> bool {
        let gap = (!self.early.is_empty()).then_some(self.count);
        std::mem::replace(&mut self.last_gap, gap) == gap && gap.is_some()
    }
}

impl Lanes for Network {
    fn dial(&mut self, peer: PeerId) {
        if self.peers[peer].status == PeerStatus::Known {
            self.note_time();
            self.start_connecting(peer);
            self.run_peer_timers(peer);
        }
    }

    /// Once this returns, the peer can reach none of our memory. Our transfers with it end as their
    /// chunks are flushed, and writes once they can no longer land.
    fn leave(&mut self, peer: PeerId, reason: CloseReason) {
        let Some(state) = self.peers.get(peer) else { return };
        let has_said_goodbye = state.outbound.ended && state.outbound.is_empty();
        if state.remote && state.is_active() && !has_said_goodbye {
            self.reject(peer, reason, "");
        }
        self.peers[peer].status = PeerStatus::Left(reason);
        self.take_all_down(peer);
        self.empty_lane(peer);
    }

    fn next_event(&mut self) -> Option<Event> {
        let event = self.events.pop_front()?;
        // Only now does the engine know the peer.
        if let Event::Opened(peer, ..) = event {
            self.announce(peer);
        }
        Some(event)
    }

    fn send_with(
        &mut self,
        peer: PeerId,
        head: &Head,
        len: usize,
        write: &mut dyn FnMut(&mut [u8]),
    ) -> bool {
        let Some(slot) = self.reserve(peer) else { return false };
        let head = head.bytes();
        let (start, payload) = self.pool.frame_mut(slot, head.len() + len).split_at_mut(head.len());
        write(payload);
        start.copy_from_slice(head);
        self.keep(peer, slot, head.len() + len);
        true
    }

    fn poll(&mut self) -> &[PeerId] {
        self.return_lent();
        self.poll_used();
        self.ready.retain(|&peer| {
            let inbound = &mut self.peers[peer].inbound;
            inbound.listed = !inbound.frames.is_empty();
            inbound.listed
        });
        if self.ready.len() > 1 {
            self.ready.rotate_left(1);
        }
        &self.ready
    }

    fn peek(&mut self, peer: PeerId) -> Result<Option<&[u8]>, Corrupt> {
        let Some(state) = self.peers.get(peer).filter(|state| state.inbound.announced) else {
            return Ok(None);
        };
        if state.inbound.frames.is_empty() {
            self.return_lent();
            self.poll_used();
        }
        let front = self.peers[peer].inbound.frames.front();
        Ok(front.map(|&frame| self.pairs.nic.frame(frame)))
    }

    fn take(&mut self, peer: PeerId, range: Range<usize>) -> &[u8] {
        self.return_lent();
        self.lent = self.peers[peer].inbound.frames.pop_front();
        self.lent.map_or(&[], |it| &self.pairs.nic.frame(it)[range])
    }

    fn prepare_sleep(&mut self, _: &[PeerId]) {
        self.return_lent();
        self.pairs.nic.arm();
        self.poll_all();
    }
}

impl Network {
    /// Whether the lane is open to the engine.
    pub(crate) fn is_announced(&self, peer: PeerId) -> bool {
        self.peers[peer].inbound.announced
    }

    /// Asks when the detour's first frame, which has this `number`, is due. It stays due until its claim is ended.
    pub(crate) fn claim(&mut self, peer: PeerId, number: u32) -> Turn {
        let inbound = &mut self.peers[peer].inbound;
        match number.wrapping_sub(inbound.count as u32) as i32 {
            _ if inbound.is_claimed => Turn::Now,
            ..0 => Turn::Past,
            0 if inbound.frames.is_empty() => {
                (inbound.is_claimed, inbound.count) = (true, inbound.count + 1);
                self.deliver_early(peer);
                Turn::Now
            }
            _ => Turn::Later,
        }
    }

    /// Says whether there was one.
    #[inline]
    pub(crate) fn end_claim(&mut self, peer: PeerId) -> bool {
        std::mem::take(&mut self.peers[peer].inbound.is_claimed)
    }

    /// Takes the kept frames from a peer whose queue pairs have been halted, with the number of the first.
    pub(super) fn take_unacknowledged(&mut self, peer: PeerId) -> (u32, Vec<Vec<u8>>) {
        let outbound = &mut self.peers[peer].outbound;
        (outbound.bytes, outbound.ended) = (0, false);
        let frames = outbound.kept.drain(..).map(|(slot, len)| {
            self.pool.give(slot);
            self.pool.frame_mut(slot, len as usize).to_vec()
        });
        (outbound.first, frames.collect())
    }

    #[inline]
    fn return_lent(&mut self) {
        if let Some(frame) = self.lent.take() {
            self.pairs.nic.release(frame);
        }
    }

    /// Opens the lane to the engine.
    fn announce(&mut self, peer: PeerId) {
        let state = &mut self.peers[peer];
        if self.closing.is_none() && !matches!(state.status, PeerStatus::Left(_)) {
            let software = self.pairs.nic.rails().iter().any(|rail| rail.software);
            state.outbound.most_bytes = if software { MOST_SOFTWARE_BYTES } else { MOST_BYTES };
            state.inbound.announced = true;
            self.list(peer);
        }
    }

    /// Closes the lane to the engine, and drops what the engine has not read.
    pub(super) fn stop_reading(&mut self, peer: PeerId) {
        let inbound = &mut self.peers[peer].inbound;
        inbound.announced = false;
        std::mem::take(&mut inbound.frames)
            .into_iter()
            .for_each(|frame| self.pairs.nic.release(frame));
    }

    /// Frees all the slots of a peer whose queue pairs have been halted.
    fn empty_lane(&mut self, peer: PeerId) {
        self.stop_reading(peer);
        let Peer { inbound, outbound, .. } = &mut self.peers[peer];
        std::mem::take(outbound).kept.into_iter().for_each(|(slot, _)| self.pool.give(slot));
        std::mem::take(&mut inbound.early)
            .into_values()
            .for_each(|frame| self.pairs.nic.release(frame));
    }

    /// Ends the lane with a frame of one byte.
    pub(super) fn say_goodbye(&mut self, peer: PeerId, reason: CloseReason) {
        if let Some(slot) = self.pool.take_or_grow(&*self.pairs.nic) {
            self.pool.frame_mut(slot, 1)[0] = reason as u8;
            self.peers[peer].outbound.ended = true;
            self.keep(peer, slot, 1);
        }
    }

    #[inline(never)]
    fn reserve(&mut self, peer: PeerId) -> Option<Slot> {
        let state = self.peers.get(peer).filter(|state| state.inbound.announced)?;
        if !state.seat.may_post() {
            // Its frames would pin the pool for as long as it waits.
            self.note_time();
            self.request_seat(peer, Caller::We);
            if !self.peers[peer].seat.may_post() {
                self.poll_used();
                return None;
            }
        }
        if self.peers[peer].outbound.has_room()
            && let Some(slot) = self.pool.take()
        {
            return Some(slot);
        }
        // A sender that never waits would otherwise never poll for acknowledgements.
        self.poll_used();
        self.peers[peer].outbound.has_room().then(|| self.pool.take_or_grow(&*self.pairs.nic))?
    }

    #[inline(never)]
    fn keep(&mut self, peer: PeerId, slot: Slot, len: usize) {
        let Peer { outbound, last_used, .. } = &mut self.peers[peer];
        *last_used = self.last_tick;
        if outbound.kept.is_empty() {
            // With nothing in flight the lane is free to move, perhaps back to a nearer rail.
            outbound.link = None;
        }
        outbound.kept.push_back((slot, len as u32));
        outbound.bytes += len;
        self.post_frames(peer);
    }

    pub(super) fn post_frames(&mut self, peer: PeerId) {
        while let state = &mut self.peers[peer]
            && state.seat.may_post()
        {
            let Some(&(slot, len)) = state.outbound.kept.get(state.outbound.posted) else { return };
            // A link that keeps failing is the last choice.
            let open = (0..state.links.len()).filter(|&at| state.links[at].open_pair().is_some());
            let penalty = |&at: &usize| state.links[at].failure_streak.min(2) / 2;
            let link = state.outbound.link.or_else(|| open.min_by_key(penalty));
            let Some((link, pair)) = link.and_then(|at| Some((at, state.links[at].open_pair()?)))
            else {
                return;
            };
            state.outbound.link = Some(link);
            let number = state.outbound.first.wrapping_add(state.outbound.posted as u32);
            let work = Work::Frame(self.pool.span(slot, len as usize, pair.rail), number);
            // SAFETY: the pool stays registered for longer than any queue pair lasts.
            match unsafe { self.pairs.post(pair, Posted::Frame(number), work) } {
                Ok(true) => state.outbound.posted += 1,
                Ok(false) => return self.add_to_backlog(peer),
                Err(error) => self.fail_link(peer, link, &error.to_string()),
            }
        }
    }

    /// The frame `number`, which is the oldest that is kept, has reached the peer.
    #[inline]
    pub(super) fn acknowledge(&mut self, peer: PeerId, number: u32) {
        let Peer { outbound, deadline, links, .. } = &mut self.peers[peer];
        debug_assert_eq!(number, outbound.first);
        let (Some((slot, len)), Some(link)) = (outbound.kept.pop_front(), outbound.link) else {
            return;
        };
        self.pool.give(slot);
        outbound.first = number.wrapping_add(1);
        outbound.bytes -= len as usize;
        outbound.posted -= 1;
        (*deadline, links[link].failure_streak) = (None, 0);
        self.due |= self.closing.is_some();
    }

    #[inline]
    pub(super) fn on_frame(&mut self, on: QueuePair, frame: Arrived, number: u32) {
        let owner = self.pairs.owner(on).filter(|&(peer, ..)| self.peers[peer].is_active());
        let Some((peer, link, _)) = owner.filter(|&(peer, ..)| self.peers[peer].remote) else {
            return self.pairs.nic.release(frame);
        };
        self.peers[peer].last_used = self.last_tick;
        self.peers[peer].links[link].counters.frames += 1;
        if self.peers[peer].links[link].phase == Phase::Bound(on) {
            // A frame proves that the peer is bound, so its `Connect` is late or lost.
            self.open_link(peer, link);
        }
        let inbound = &mut self.peers[peer].inbound;
        let ahead = number.wrapping_sub(inbound.count as u32) as i32;
        if ahead == 0 {
            inbound.count += 1;
            self.deliver(peer, frame);
            self.deliver_early(peer);
        } else if !(1..FURTHEST_AHEAD).contains(&ahead) {
            self.pairs.nic.release(frame);
            if ahead.unsigned_abs() >= FURTHEST_AHEAD as u32 {
                self.lose(peer, Loss::Corrupt("a frame has a number far out of turn"));
            }
        } else if let Some(duplicate) = inbound.early.insert(inbound.count + ahead as u64, frame) {
            self.pairs.nic.release(duplicate);
        }
    }

    /// Delivers the frames that were waiting for the last.
    #[inline]
    fn deliver_early(&mut self, peer: PeerId) {
        while let inbound = &mut self.peers[peer].inbound
            && let Some(frame) = inbound.early.remove(&inbound.count)
        {
            inbound.count += 1;
            self.deliver(peer, frame);
        }
    }

    #[inline]
    fn deliver(&mut self, peer: PeerId, frame: Arrived) {
        if frame.len == GOODBYE_LEN {
            // The peer may still be waiting for the ACK, which a halted queue pair will not resend.
            self.reject(peer, CloseReason::Closed, "");
            let reason = CloseReason::from_repr(self.pairs.nic.frame(frame)[0].into());
            let garbled = Loss::Corrupt("a goodbye is garbled");
            self.lose(peer, reason.map_or(garbled, |it| loss_of(it, "")));
        }
        // A peer that is lost may still have frames that waited for those of its detour.
        if frame.len == GOODBYE_LEN
            || self.closing.is_some()
            || matches!(self.peers[peer].status, PeerStatus::Left(_))
        {
            return self.pairs.nic.release(frame);
        }
        self.peers[peer].inbound.frames.push_back(frame);
        self.list(peer);
    }

    #[inline]
    fn list(&mut self, peer: PeerId) {
        let inbound = &mut self.peers[peer].inbound;
        if inbound.announced && !std::mem::replace(&mut inbound.listed, true) {
            self.ready.push(peer);
        }
    }
}
