//! Which datagrams are believed, and whose they are.
//!
//! Each has a proof. Its key is the secret of the worker that was called, which both ends then have, or for a
//! listener's client, that of its TCP session.

use super::{Network, datagram::Datagram, peer::PeerStatus};
use crate::{protocol::PeerId, secret::Purpose, transport::Roster};

impl Network {
    /// Nothing is kept of one that is turned down, and it gets no answer.
    pub(super) fn admit(
        &mut self,
        bytes: &[u8],
        roster: &mut Roster,
    ) -> Option<(PeerId, Datagram)> {
        let (body, proof) = bytes.split_last_chunk()?;
        // Queue pair numbers are reused, so it may be meant for a worker that has gone.
        let is_ours = |it: &Datagram| it.to == self.own.worker && it.from.worker != it.to;
        let datagram = Datagram::decode(body).filter(is_ours)?;
        let Datagram { ref from, number, callee, .. } = datagram;

        let is_sender =
            |&peer: &PeerId| roster.knows(peer) && roster.address(peer).worker == from.worker;
        let known = callee.or_else(|| roster.find(from.worker)).filter(is_sender);
        let called =
            known.and_then(|peer| self.peers.get(peer)).filter(|it| it.status != PeerStatus::Known);
        let keys = self.own.secret.into_iter().chain(called.and_then(|state| state.key));
        keys.into_iter().find(|key| key.verifies(Purpose::Datagram, &[body], proof))?;

        let peer = match callee {
            Some(_) => known.filter(|&it| roster.their_number(it).is_none_or(|it| it == number))?,
            None => roster.answer(from, number)?,
        };
        roster.note_number(peer, number);
        self.introduce(peer, from, datagram.has_lane, roster);
        self.note_lids(peer, from);
        self.peers[peer].fallback.peer_has_taken |= datagram.has_detoured;
        Some((peer, datagram))
    }
}
