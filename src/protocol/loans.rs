//! Senders that wait for credit, and loans to them. The engine decides when to lend.
//!
//! ```text
//! Starved ->    <- Credit, once enough has been received; or Loan, if the receiver cannot wait for that
//! ```

use super::{
    Host, Protocol,
    message::{PeerId, Source},
    wire::{Control, Violation},
};

/// A loan would have taken the sum of all loans past the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Overrun;

impl Protocol {
    /// The peers that have asked for credit, and perhaps some that have had it since.
    #[inline(always)]
    pub(crate) fn starved(&self) -> &[PeerId] {
        &self.starved
    }

    /// Leaves in [`starved`](Self::starved) only those that still wait.
    pub(crate) fn prune_starved(&mut self) {
        self.starved.retain(|peer| {
            let state = &self.peers[peer.index()];
            !state.lost && state.inbox.ledger.wanted.is_some()
        });
    }

    /// Changes whenever an eager message from `peer` is received.
    pub(crate) fn freed(&self, peer: PeerId) -> usize {
        self.peers[peer.index()].inbox.ledger.freed()
    }

    /// Whether a posted receive could accept a message from `peer`.
    pub(crate) fn has_posted_for(&self, peer: PeerId) -> bool {
        self.posted.any(|pattern| [Source::ANY, peer.into()].contains(&pattern.source))
    }

    /// The bytes that peers may make this worker hold beyond their budgets.
    pub(crate) fn lent(&self) -> usize {
        self.peers.iter().map(|state| state.inbox.ledger.debt()).sum()
    }

    /// How many loans this worker has been given.
    pub(crate) fn loans_taken(&self) -> u64 {
        self.loans_taken
    }

    /// Lets a peer that is starved send up to another budget, and keeps [`lent`](Self::lent) within `limit`.
    pub(crate) fn lend(
        &mut self,
        peer: PeerId,
        limit: usize,
        host: &mut impl Host,
    ) -> Result<(), Overrun> {
        let room = limit.saturating_sub(self.lent());
        let loan = self.peers[peer.index()].inbox.ledger.lend(room).ok_or(Overrun)?;
        self.send_control(peer, Control::Loan(loan), host);
        Ok(())
    }

    pub(super) fn on_starved(&mut self, peer: PeerId, len: usize) -> Result<(), Violation> {
        let state = &mut self.peers[peer.index()];
        if !state.outbox.may_wait(len) {
            return Err(Violation("a frame asks for credit for a message that may not wait"));
        }
        // Otherwise the credit is on its way, or is for the peer to earn.
        if !state.inbox.ledger.sender.covers(len) && !state.inbox.is_stranger {
            state.inbox.ledger.wanted = Some(len);
            if !self.starved.contains(&peer) {
                self.starved.push(peer);
            }
        }
        Ok(())
    }
}
