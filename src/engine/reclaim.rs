//! Giving the places of lost peers to new ones, so that a service that runs for months does not grow.
//!
//! The newest are kept whole, with their causes and counts. An older one is forgotten when a new peer needs a place,
//! unless a message or an operation of its is left.

use rustc_hash::FxHashSet;

use super::{parts::Engine, records::Graveyard};
use crate::protocol::PeerId;

const KEPT: usize = 512;
/// One look through the requests and the stored messages serves this many.
const BATCH: usize = 64;
/// What all the untrusted clients that have gone may leave behind.
const MOST_LEFT: u64 = 64 << 20;
const MOST_LEAVERS: usize = 4096;

impl Engine {
    pub(super) fn bury(&mut self, peer: PeerId) {
        let (graveyard, protocol) = (&mut self.graveyard, &self.base.protocol);
        graveyard.lost.extend((peer != PeerId::OWN).then_some(peer));
        if let bytes @ 1.. = protocol.untrusted_burden(peer) {
            graveyard.leavers.push_back((peer, bytes));
            graveyard.left += bytes;
        }
    }

    pub(super) fn reclaim(&mut self) {
        while let Graveyard { leavers, left, .. } = &mut self.graveyard
            && (*left > MOST_LEFT || leavers.len() > MOST_LEAVERS)
            && let Some((peer, bytes)) = leavers.pop_front()
        {
            *left -= bytes;
            if self.base.protocol.untrusted_burden(peer) != 0 {
                self.discard_from(peer);
            }
        }
        let (Graveyard { lost, stuck, places, .. }, roster) =
            (&self.graveyard, self.base.transport.roster());
        if lost.len() >= KEPT + BATCH.max(*stuck / 4) + stuck
            && roster.is_full()
            && roster.places() > *places
        {
            self.forget_oldest();
        }
    }

    #[cold]
    fn forget_oldest(&mut self) {
        let pending = self.base.requests.all_pending();
        let pending =
            pending.flat_map(|(_, it)| [it.peer.peer(), Some(it.message().source)]).flatten();
        let in_use = FxHashSet::from_iter(self.base.protocol.sources().chain(pending));
        let mut oldest =
            Vec::from_iter(self.graveyard.lost.drain(..self.graveyard.lost.len() - KEPT));
        oldest.retain(|&peer| in_use.contains(&peer) || !self.forget(peer));
        (self.graveyard.stuck, self.graveyard.places) =
            (oldest.len(), self.base.transport.roster().places());
        oldest.into_iter().rev().for_each(|peer| self.graveyard.lost.push_front(peer));
        // A batch that has freed enough is followed by the next as soon as that is needed.
        if !self.base.transport.roster().is_full() {
            self.graveyard.places = 0;
        }
    }

    fn forget(&mut self, peer: PeerId) -> bool {
        let is_free = !self.active.has_business(peer) && self.base.transport.release(peer);
        if is_free {
            self.base.peers.release(peer);
            self.base.protocol.release_peer(peer);
            self.rendezvous.release(peer);
            self.active.release(peer);
            self.rma.release(peer);
            self.lending.release(peer);
        }
        is_free
    }
}
