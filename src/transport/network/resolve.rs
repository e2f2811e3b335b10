//! Address resolution: asking a peer for its rails, when only its brief address is known.
//!
//! Both ends must pair the same lists of rails, so no link is made until the answer has come. Any
//! datagram will do for that, since each holds its sender's whole address.

use std::{slice, time::Duration};

use itertools::Itertools;

use super::{
    Network,
    connect::{FIRST_WAIT, LONGEST_WAIT, mismatch},
    datagram::Body,
    peer::PeerStatus,
};
use crate::{address::Address, protocol::PeerId, rdma::rail};

impl Network {
    /// Asks from each of our rails at each that the address has, since any two may be wired together.
    pub(super) fn request_address(&mut self, peer: PeerId) {
        let (now, state) = (self.last_tick, &mut self.peers[peer]);
        if state.status != PeerStatus::Connecting {
            return;
        }
        if now >= state.next_probe {
            // Doubles the time waited so far.
            state.next_probe = now + (now - state.last_heard).clamp(FIRST_WAIT, LONGEST_WAIT);
            let bytes = self.datagram_to(peer, Body::AddressRequest);
            let contact = &self.peers[peer].address.rails;
            let paths = (0..).zip(&self.own.rails).cartesian_product(contact).filter_map(
                |((rail, ours), theirs)| {
                    let path =
                        rail::pair(slice::from_ref(ours), slice::from_ref(theirs), true).pop()?;
                    Some(rail::Path { rail, ..path })
                },
            );
            if paths.map(|path| self.pairs.nic.send_datagram(&path, &bytes)).count() == 0 {
                return self.strand(peer, mismatch(&self.own.rails, contact), true);
            }
        }
        self.wake_at(self.peers[peer].next_probe);
    }

    /// Notes the whole address, and connects if we were waiting for it.
    pub(super) fn finish_resolve(&mut self, peer: PeerId, whole: &Address) {
        let state = &mut self.peers[peer];
        if !state.address.is_brief() || whole.is_brief() {
            return;
        }
        (state.address, state.next_probe) = (whole.clone(), Duration::ZERO);
        if state.status == PeerStatus::Connecting {
            state.status = PeerStatus::Known;
            self.start_connecting(peer);
        }
    }
}
