//! Disconnecting from a peer.

use super::{
    Network,
    datagram::{Body, Datagram},
    peer::{Link, PeerStatus},
};
use crate::{
    address::Address, error::Loss, protocol::PeerId, rdma::rail, secret::Purpose,
    shm::lane::CloseReason, transport::Event,
};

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

    /// The same on another lane's word. The frames that the peer sent before are still delivered.
    pub(crate) fn lose_now(&mut self, peer: PeerId, loss: Loss) {
        self.poll_all();
        self.lose(peer, loss);
    }

    /// Frees all that is kept of a peer that has been left. False if a queue pair or a transfer still needs it.
    pub(crate) fn release(&mut self, peer: PeerId) -> bool {
        let is_free = !(self.pairs.serves(peer) || self.transfers.involve(peer));
        if is_free {
            self.peers.remove(peer);
            self.ready.retain(|&other| other != peer);
            self.backlog.retain(|&other| other != peer);
        }
        is_free
    }

    /// Tells the peer on every rail that we will not talk to it.
    pub(super) fn reject(&mut self, peer: PeerId, reason: CloseReason, why: &str) {
        // If it is lost, the peer's next `Connect` gets another.
        self.send_control(peer, Body::Reject(reason, why.into()));
    }

    /// Sends a datagram on every rail that is paired with one of the peer's. False if none had room for it.
    pub(super) fn send_control(&mut self, peer: PeerId, body: Body) -> bool {
        let (theirs, bytes) = (&self.peers[peer].address, self.datagram_to(peer, body));
        let paths = rail::pair(&self.own.rails, &theirs.rails, self.own.worker < theirs.worker);
        let proven = |at| self.peers[peer].links.get(at).filter(|it: &&Link| it.their_epoch != 0);
        let ways =
            |(at, path)| proven(at).map_or_else(|| self.choices(peer, path), |it| vec![it.path]);
        let paths = Vec::from_iter(paths.into_iter().enumerate().flat_map(ways));
        paths.iter().filter(|path| self.pairs.nic.send_datagram(path, &bytes)).count() != 0
    }

    pub(super) fn datagram_to(&self, peer: PeerId, body: Body) -> Vec<u8> {
        let state = &self.peers[peer];
        let from = Address { ips: Vec::new(), ..self.own.public() };
        let (to, callee, has_lane) = (state.address.worker, state.their_number, state.remote);
        let mut bytes = Datagram {
            from,
            to,
            number: peer,
            callee,
            has_lane,
            has_detoured: state.fallback.was_taken,
            rests: state.rests,
            body,
        }
        .encode();
        bytes.extend(
            state.key.map(|key| key.prove(Purpose::Datagram, &[&bytes])).unwrap_or_default(),
        );
        bytes
    }

    pub(super) fn take_all_down(&mut self, peer: PeerId) {
        (0..self.peers[peer].links.len()).for_each(|link| self.take_down(peer, link));
        self.fail_transfers(peer);
    }
}
