//! The receiver's part in the movers that copy: it sees that every chunk is copied, by one side.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::{Rendezvous, chunks::Chunks};
use crate::{
    engine::base::{Base, ROUND_BYTES},
    protocol::{
        Fetch, PeerId,
        wire::{Control, Header, Invitation},
    },
    route::Way,
    shm::{
        claim::{ClaimWord, Generation},
        lane::CLAIM_SLOTS,
    },
    transport::{Direction, MoveError},
};

/// No more transfers begin while this many, or this many bytes, have chunks left to copy. A change
/// of route takes effect only after them.
const MOST_COPYING: usize = 32;
const MOST_BYTES: usize = 8 << 20;
/// The receiver goes on to its own part of the next messages, up to this many bytes, before it
/// takes over a part that the helper has been slow to claim.
const LOOKAHEAD: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Copying,
    /// Every chunk is claimed, but the helper may still be copying its last.
    Settling,
    /// The mover failed, or the peer is lost. The claim word is closed.
    Aborting,
}

#[derive(Debug)]
struct Transfer {
    fetch: Fetch,
    way: Way,
    chunks: Chunks,
    /// Chunks that the receiver has copied, all from the front.
    copied: u32,
    /// Chunks that it may copy without claiming more.
    owned: u32,
    /// The claim word, if the sender was invited.
    slot: Option<u32>,
    stage: Stage,
}

impl Transfer {
    fn claim<'a>(&self, base: &'a Base) -> Option<ClaimWord<'a>> {
        base.transport.claim(self.fetch.arrival.source, self.slot?, Direction::FromPeer)
    }
}

#[derive(Debug, Default)]
pub(super) struct Copies {
    active: VecDeque<Transfer>,
    /// How many of them are copying.
    copying: usize,
    copying_bytes: usize,
}

impl Copies {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.active.len()
    }

    pub(super) fn has_room(&self) -> bool {
        self.copying < MOST_COPYING && self.copying_bytes < MOST_BYTES
    }

    fn set_stage(&mut self, at: usize, stage: Stage) {
        let transfer = &mut self.active[at];
        let was = usize::from(std::mem::replace(&mut transfer.stage, stage) == Stage::Copying);
        let (is, len) = (usize::from(stage == Stage::Copying), transfer.fetch.len);
        self.copying = self.copying + is - was;
        self.copying_bytes = self.copying_bytes + is * len - was * len;
    }
}

impl Rendezvous {
    #[inline(always)]
    pub(in crate::engine) fn is_copying(&self) -> bool {
        self.copies.copying != 0
    }

    pub(in crate::engine) fn any_aborting(&self) -> bool {
        self.copies.active.iter().any(|transfer| transfer.stage == Stage::Aborting)
    }

    /// Says whether anything was copied or finished, or is ready to be copied.
    pub(super) fn advance_copies(&mut self, base: &mut Base) -> bool {
        let (mut busy, mut copied) = (false, 0);
        while copied < ROUND_BYTES
            && let Some(at) = self.next_to_copy(base)
        {
            copied += self.copy_chunk(base, at);
            busy = true;
        }
        let mut at = 0;
        while at < self.copies.active.len() {
            let settled = self.settle(base, at);
            busy |= settled;
            at += usize::from(!settled);
        }
        // A chunk that the helper has given back brings no further news.
        busy || self.copies.copying != 0
    }

    pub(super) fn begin_copy(&mut self, base: &mut Base, fetch: Fetch, way: Way) {
        let chunks = if way.helped { Chunks::shared(fetch.len) } else { Chunks::alone(fetch.len) };
        let slot = if way.helped { self.invite(base, &fetch, chunks) } else { None };
        let owned = if slot.is_some() { chunks.kept() } else { chunks.count() };
        self.copies.copying += 1;
        self.copies.copying_bytes += fetch.len;
        let (copied, stage) = (0, Stage::Copying);
        self.copies.active.push_back(Transfer { fetch, way, chunks, copied, owned, slot, stage });
    }

    pub(super) fn abort_copies(&mut self, base: &mut Base, peer: PeerId) {
        for at in 0..self.copies.active.len() {
            if self.copies.active[at].fetch.arrival.source == peer {
                self.abort(base, at);
            }
        }
        self.forget_if_done(base, peer);
    }

    /// Opens a claim word and tells the sender, unless that would have to wait.
    fn invite(&mut self, base: &mut Base, fetch: &Fetch, chunks: Chunks) -> Option<u32> {
        let peer = fetch.arrival.source;
        let target = base.region_for(peer, *base.requests.slice(fetch.op));
        let state = self.peer(peer);
        let slot = Some(state.slots.trailing_ones()).filter(|&slot| slot < CLAIM_SLOTS)?;
        let generation = state.generation.wrapping_add(1);
        let word = base.transport.claim(peer, slot, Direction::FromPeer)?;
        word.open(Generation::new(generation), chunks.kept(), chunks.count());
        let invitation =
            Invitation { ticket: fetch.ticket, target, len: fetch.len, slot, generation };
        let head = Header::Control(Control::Help(invitation)).encode();
        base.transport.send(peer, &head, &[]).then_some(())?;
        state.slots |= 1 << slot;
        state.generation = generation;
        Some(slot)
    }

    /// A transfer whose next chunk is ours to copy.
    fn next_to_copy(&mut self, base: &Base) -> Option<usize> {
        loop {
            let (mut oldest, mut ahead) = (None, 0);
            let copying =
                self.copies.active.iter().enumerate().filter(|(_, t)| t.stage == Stage::Copying);
            for (at, transfer) in copying {
                ahead += transfer.fetch.len;
                if oldest.is_some() && ahead > LOOKAHEAD {
                    break;
                }
                if transfer.copied < transfer.owned {
                    return Some(at);
                }
                oldest.get_or_insert(at);
            }
            let at = oldest?;
            let transfer = &mut self.copies.active[at];
            let word = transfer.claim(base);
            if transfer.owned < transfer.chunks.count()
                && word.is_some_and(|word| word.claim_front())
            {
                transfer.owned += 1;
                return Some(at);
            }
            self.copies.set_stage(at, Stage::Settling);
        }
    }

    /// Returns the chunk's length.
    fn copy_chunk(&mut self, base: &mut Base, at: usize) -> usize {
        let Transfer { fetch, way, chunks, copied, .. } = &mut self.copies.active[at];
        let (peer, mover) = (fetch.arrival.source, way.mover);
        let chunk =
            chunks.chunk(*copied, mover, base.requests.slice(fetch.op).start(), fetch.region);
        // SAFETY: the receive is unfinished, and a fetch is no longer than its buffer.
        match unsafe { base.transport.copy(peer, chunk, Direction::FromPeer) } {
            Ok(()) => *copied += 1,
            Err(error) => {
                if let MoveError::Denied(error) = error {
                    base.report_denial(peer, mover, &error);
                    base.forbid(peer, mover);
                }
                self.abort(base, at);
            }
        }
        chunk.len
    }

    fn abort(&mut self, base: &Base, at: usize) {
        self.copies.active[at].claim(base).inspect(|word| word.close());
        self.copies.set_stage(at, Stage::Aborting);
    }

    /// Ends a transfer, if the direct mover has done all that it will. Says whether it did.
    fn settle(&mut self, base: &mut Base, at: usize) -> bool {
        let Transfer { ref fetch, chunks, copied, owned, slot, stage, .. } = self.copies.active[at];
        if stage == Stage::Copying && copied < owned {
            return false;
        }
        let peer = fetch.arrival.source;
        // The helper has copied the chunks from this one on.
        let helped_from = match self.copies.active[at].claim(base).map(|word| word.settled()) {
            None => chunks.count(),
            Some(Some(first)) => first.clamp(copied, chunks.count()),
            Some(None) if stage == Stage::Aborting && base.transport.is_silent(peer) => {
                chunks.count()
            }
            Some(None) => return false,
        };
        if helped_from > copied && stage != Stage::Aborting {
            // Some are unclaimed, or the helper has given one back.
            self.copies.set_stage(at, Stage::Copying);
            return false;
        }

        self.copies.set_stage(at, Stage::Settling);
        let Some(Transfer { fetch, way, .. }) = self.copies.active.remove(at) else {
            return false;
        };
        let missing = chunks.offset(copied)..chunks.offset(helped_from);
        self.peer(peer).slots &= !slot.map_or(0, |slot| 1 << slot);
        if let Some(link) = base.peers.link_mut(peer) {
            link.counters.note_move(way.mover, fetch.len - missing.len(), missing.is_empty());
            link.counters.helped_bytes += (fetch.len - missing.end) as u64;
            link.counters.fallbacks += u64::from(!missing.is_empty());
        }
        if missing.is_empty() {
            base.route_end(peer, fetch.class(), way, fetch.len);
            base.protocol.fetched(fetch, &mut base.requests);
        } else {
            base.protocol.pull(fetch, missing, &mut base.requests);
        }
        self.forget_if_done(base, peer);
        true
    }

    fn forget_if_done(&mut self, base: &mut Base, peer: PeerId) {
        if base.peers.loss(peer).is_some()
            && !base.in_handler
            && self.copies.active.iter().all(|t| t.fetch.arrival.source != peer)
        {
            base.transport.forget(peer);
        }
    }
}
