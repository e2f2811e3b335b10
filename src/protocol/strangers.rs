//! What an untrusted peer may make a worker hold, besides the bytes that its credit covers.

use super::{Protocol, credit::OVERHEAD, message::PeerId};

/// Of its offers that no receive has matched, and of our answers that it has yet to take.
pub(crate) const MOST_WAITING: usize = 16 << 10;
/// About what a stored offer takes.
const OFFER_BYTES: usize = 4 * OVERHEAD;

/// It changes whenever a transfer has made fair progress.
pub(crate) type Mark = (u64, usize);

impl Protocol {
    /// For its unfinished eager message, and for the oldest one that we have asked for.
    pub(crate) fn inbound_marks(&self, peer: PeerId) -> [Option<Mark>; 2] {
        let (inbox, step) = (&self.peers[peer.index()].inbox, 64 << 10);
        let assembly =
            inbox.assembly.as_ref().map(|it| (inbox.counts.eager_messages, it.filled / step));
        [
            assembly,
            inbox.pulls.front().map(|it| (inbox.counts.pulled_messages, it.rest.start / step)),
        ]
    }

    /// Whether something of ours waits for the peer to take it.
    pub(crate) fn awaits_taking(&self, peer: PeerId) -> bool {
        self.peers[peer.index()].outbox.awaits_peer()
    }

    pub(crate) fn is_stranger(&self, peer: PeerId) -> bool {
        self.peers[peer.index()].inbox.is_stranger
    }

    pub(crate) fn is_trusted(&self, peer: PeerId) -> bool {
        let state = &self.peers[peer.index()];
        state.outbox.is_open() && !state.inbox.is_stranger
    }

    #[inline]
    pub(crate) fn is_flooding(&self, peer: PeerId) -> bool {
        let state = &self.peers[peer.index()];
        state.inbox.is_stranger && state.inbox.offers + state.outbox.control.len() > MOST_WAITING
    }

    /// About how many bytes its stored messages take. Zero for a trusted peer.
    pub(crate) fn untrusted_burden(&self, peer: PeerId) -> u64 {
        let state =
            Some(&self.peers[peer.index()]).filter(|it| it.id == peer && it.inbox.is_stranger);
        state.map_or(0, |it| (it.inbox.offers * OFFER_BYTES + it.inbox.ledger.held()) as u64)
    }
}
