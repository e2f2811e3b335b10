//! What changes at either end of a link: the state of a port, its LID, and which of its GIDs works.

use super::{Network, peer::Phase};
use crate::{address::Address, protocol::PeerId, rdma::rail};

/// After this many unanswered calls, each goes by the next pair of GIDs.
const PATIENCE: u32 = 4;

impl Network {
    pub(super) fn review_ports(&mut self) {
        self.ports_reviewed = self.last_tick;
        (0..self.own.rails.len() as u8).for_each(|rail| self.review_port(rail));
    }

    /// Asks our own port how it is, so that its faults are not blamed on a peer.
    pub(super) fn review_port(&mut self, rail: u8) {
        let (at, state) = (usize::from(rail), self.pairs.nic.port_state(rail));
        let fault = state.map(|lid| self.own.rails[at].lid = lid).err();
        if let (None, Some(fault)) = (&self.port_faults[at], &fault) {
            self.log.warn(format_args!("rail {}: {fault}", self.pairs.nic.rails()[at].name));
        }
        self.port_faults[at] = fault;
    }

    /// A subnet manager may renumber a port. The next datagram from it says so.
    pub(super) fn note_lids(&mut self, peer: PeerId, from: &Address) {
        let state = &mut self.peers[peer];
        for link in &mut state.links {
            let at = usize::from(link.path.their_rail);
            link.path.lid = from.rails.get(at).map_or(link.path.lid, |rail| rail.lid);
            state.address.rails[at].lid = link.path.lid;
        }
    }

    /// The paths that two paired rails could take, the first of which is `path`'s by default.
    pub(super) fn choices(&self, peer: PeerId, path: rail::Path) -> Vec<rail::Path> {
        let theirs = &self.peers[peer].address;
        rail::choices(path, &self.own.rails, &theirs.rails, self.own.worker < theirs.worker)
    }

    /// Two ports may share several subnets, of which only some pass RDMA.
    pub(super) fn vary_gids(&mut self, peer: PeerId, at: usize) {
        let link = &self.peers[peer].links[at];
        if matches!(link.phase, Phase::Connecting(_)) && link.attempts >= PATIENCE {
            self.choose_gids(peer, at, link.choice + 1);
        }
    }

    pub(super) fn choose_gids(&mut self, peer: PeerId, at: usize, choice: u8) {
        let choices = self.choices(peer, self.peers[peer].links[at].path);
        let link = &mut self.peers[peer].links[at];
        link.choice = choice % choices.len() as u8;
        link.path = choices[usize::from(link.choice)];
    }
}
