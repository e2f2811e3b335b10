//! What is particular to atomics among the transfers: all those on a word must go through one of its owner's cards.

use super::{Direction, Network, TransferError, peer::Link};
use crate::{protocol::PeerId, rdma::atomics::AtomicLoopback};

impl Network {
    /// On the nearest rail that has atomics and works.
    pub(crate) fn atomic_loopback(&self) -> Option<(u8, Box<dyn AtomicLoopback>)> {
        let nic = &self.pairs.nic;
        let mut rails = Vec::from_iter(0..self.own.rails.len() as u8);
        rails.retain(|&rail| nic.rails()[usize::from(rail)].has_atomics);
        rails.sort_by_key(|&rail| self.own.rails[usize::from(rail)].farness);
        rails.into_iter().find_map(|rail| Some((rail, nic.atomic_loopback(rail).ok()?)))
    }

    /// Our rail that can take an atomic to the peer's now.
    pub(crate) fn atomic_rail(&self, peer: PeerId, their_rail: u8) -> Option<u8> {
        let state = self.peers.get(peer).filter(|state| state.seat.may_post())?;
        let fits = |link: &&Link| link.path.their_rail == their_rail && link.open_pair().is_some();
        let rail = state.links.iter().find(fits)?.path.rail;
        self.pairs.nic.rails()[usize::from(rail)].has_atomics.then_some(rail)
    }

    /// Ends the atomics that wait for a link which has closed. They can take the lane, in their order.
    pub(super) fn withdraw_atomics(&mut self, peer: PeerId, rail: u8) {
        let state = &mut self.peers[peer];
        for chunk in std::mem::take(&mut state.pending) {
            let transfer = self.transfers.of(chunk);
            if matches!(transfer.direction, Direction::Atomic(_)) && transfer.rails == 1 << rail {
                state.pending_bytes -= transfer.len;
                self.transfers.settle(chunk, Err(TransferError::Withdrawn));
            } else {
                state.pending.push_back(chunk);
            }
        }
    }
}
