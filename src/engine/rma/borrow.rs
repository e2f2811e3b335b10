//! The words of a peer's windows that this worker changes by the card, and asking for those that it often changes.

use rustc_hash::FxHashMap;

use super::{Remote, Rma, lent::native, transmit::Transmit};
use crate::{
    engine::base::Base,
    mover::Mover,
    protocol::{
        PeerId,
        rma::{Access, Action, Frame, Lease, Spot},
    },
    rdma::{atomics::CardAtomic, registry::Keys},
};

/// A word is asked for at this use, and again at twice as many each time, since a refusal has no answer.
const FIRST_REQUEST: u32 = 4;
/// Past this many words the counts start again, so atomics that are scattered never borrow.
const MOST_COUNTED: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Borrowed {
    uses: FxHashMap<Spot, u32>,
    leases: FxHashMap<Spot, Lease>,
}

impl Borrowed {
    pub(super) fn forget(&mut self, spot: Spot) {
        self.leases.remove(&spot);
    }

    /// Whether it is time to ask for the word.
    fn count(&mut self, spot: Spot) -> bool {
        if self.uses.len() == MOST_COUNTED {
            self.uses.clear();
        }
        let uses = self.uses.entry(spot).or_default();
        *uses = uses.saturating_add(1);
        *uses >= FIRST_REQUEST && uses.is_power_of_two()
    }
}

/// An atomic that can go by the card now.
#[derive(Clone, Copy, Debug)]
pub(super) struct Loan {
    pub(super) atomic: CardAtomic,
    pub(super) theirs: Keys,
    /// Ours.
    pub(super) rail: u8,
}

impl Transmit<'_> {
    /// A signal must wake the owner, so it always takes the lane.
    pub(super) fn loan(&self, access: &Access<Remote>) -> Option<Loan> {
        let (Action::Atomic(update) | Action::Fetch(update)) = access.action else { return None };
        let &Lease { address, key, rail } =
            self.hca.borrowed(self.ends.peer)?.leases.get(&access.spot)?;
        let ours = self.transport.rails()?.atomic_rail(self.ends.peer, rail)?;
        Some(Loan {
            atomic: native(update)?,
            theirs: Keys::on_rail(address, rail, key)?,
            rail: ours,
        })
    }
}

impl Rma {
    /// For each access to a remote peer that is queued.
    pub(super) fn consider_borrowing(&mut self, base: &mut Base, access: &Access<Remote>) {
        let (peer, spot) = (access.window.peer, access.spot);
        let is_native =
            matches!(access.action, Action::Atomic(it) | Action::Fetch(it) if native(it).is_some());
        let may_borrow = is_native
            && access.window.layout.rails.is_some()
            && self.links[peer.index()].movers.contains(Mover::Rdma)
            && base.transport.rails().is_some_and(|it| it.carries(peer));
        let Some(network) = base.transport.rails_mut().filter(|_| may_borrow) else { return };
        let borrowed = self.hca.borrowed_mut(peer);
        match borrowed.leases.get(&spot) {
            // The lane may be on another rail.
            Some(lease) if network.atomic_rail(peer, lease.rail).is_none() => {
                network.want_all(peer)
            }
            Some(_) => {}
            None => {
                if borrowed.count(spot) && base.protocol.frame_payload(peer) != 0 {
                    base.transport.send(peer, &Frame::Borrow(spot).encode(0), &[]);
                }
            }
        }
    }

    /// Neither frame is in any order with the accesses, and either may be left out when the lane is full.
    pub(super) fn take_lease_frame(&mut self, base: &mut Base, peer: PeerId, frame: Frame) {
        let Some(network) = base.transport.rails().filter(|it| it.carries(peer)) else {
            return;
        };
        match frame {
            Frame::Borrow(spot) => {
                if let Some(lease) = self.table.lend(spot, network, self.has_neighbours) {
                    base.transport.send(peer, &Frame::Lent(spot, lease).encode(0), &[]);
                }
            }
            Frame::Lent(spot, lease) => {
                let leases = &mut self.hca.borrowed_mut(peer).leases;
                // Those of windows that have closed would pile up.
                if leases.len() == MOST_COUNTED {
                    leases.clear();
                }
                leases.insert(spot, lease);
            }
            _ => {}
        }
    }
}
