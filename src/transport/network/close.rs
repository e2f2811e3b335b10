//! Disconnecting from a peer.

use super::{
    Network,
    datagram::{Body, Datagram},
    peer::PeerStatus,
};
use crate::{error::Loss, protocol::PeerId, rdma::rail, shm::lane::CloseReason, transport::Event};

impl Network {
    /// Reports a remote peer as lost. For a local peer only HCA loopback is lost, and the next
    /// transfer reconnects it.
    #[cold]
    pub(super) fn lose(&mut self, peer: PeerId, loss: Loss) {
        let state = &mut self.peers[peer];
        if matches!(state.status, PeerStatus::Lost | PeerStatus::Left(_)) {
            return;
        }
        if state.remote {
            state.status = PeerStatus::Lost;
            self.report(Event::Lost(peer, loss));
        } else {
            self.log.info(format_args!("over HCA loopback, peer {} {loss}", peer.0));
            (state.wants_all, state.deadline) = (false, None);
            self.take_all_down(peer);
        }
    }

    /// Tells the peer on every rail that we will not talk to it.
    pub(super) fn reject(&mut self, peer: PeerId, reason: CloseReason, why: &str) {
        self.send_control(peer, Body::Reject(reason, why.into()));
    }

    /// Sends a datagram on every rail that is paired with one of the peer's.
    pub(super) fn send_control(&mut self, peer: PeerId, body: Body) {
        let (theirs, bytes) = (&self.peers[peer].address, self.datagram_to(peer, body));
        for path in rail::pair(&self.own.rails, &theirs.rails, self.own.worker < theirs.worker) {
            // If it is lost, the peer's next `Connect` gets another.
            self.pairs.nic.send_datagram(&path, &bytes);
        }
    }

    pub(super) fn datagram_to(&self, peer: PeerId, body: Body) -> Vec<u8> {
        Datagram { from: self.own.clone(), to: self.peers[peer].address.worker, body }.encode()
    }

    pub(super) fn take_all_down(&mut self, peer: PeerId) {
        (0..self.peers[peer].links.len()).for_each(|link| self.take_down(peer, link));
        self.fail_transfers(peer);
    }
}

pub(crate) fn loss_of(reason: CloseReason, why: &str) -> Loss {
    match reason {
        CloseReason::Closed => Loss::Closed,
        CloseReason::Panicked => Loss::Died,
        CloseReason::Overrun => Loss::overrun(),
        CloseReason::Failed if why.is_empty() => {
            Loss::Refused("it has given this worker up".into())
        }
        CloseReason::Failed => Loss::Refused(format!("on its side, {why}").into()),
    }
}
